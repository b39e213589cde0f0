"""What a fixed policy is really worth: from the env's table if it has one, else by rollouts."""

import math
from contextlib import closing
from typing import TYPE_CHECKING

import numpy as np

from lightning_rl.data.evaluation.episodes import play, play_one
from lightning_rl.envs.source import EnvSource
from lightning_rl.envs.vector import Envs
from lightning_rl.errors import ConfigurationError, warn
from lightning_rl.policies import Actor
from lightning_rl.types import Array, KnownValues, Policy

if TYPE_CHECKING:
    from lightning_rl.data.evaluation.evaluator import Evaluator

NEGLIGIBLE_DISCOUNT = 0.01


def horizon(gamma: float, cap: int) -> int:
    """The steps after which the discount is negligible, or `cap` if that is sooner."""
    if gamma in (0, 1):
        return cap if gamma else 1
    return min(cap, math.ceil(math.log(NEGLIGIBLE_DISCOUNT) / math.log(gamma)))


def exact_values(source: EnvSource, policy: Policy, gamma: float) -> KnownValues | None:
    if (mdp := source.table) is None or not hasattr(policy, "probabilities"):
        return None
    with closing(source.make(1)) as envs:
        envs.reset({0: 0})
        if envs.action_mask is not None:  # The table does not say what is legal.
            return None
    chances = policy.probabilities(mdp.observations)
    visits = mdp.visits(chances)
    seen = visits > 1e-12
    values = mdp.values(chances, gamma)
    return KnownValues.from_arrays(mdp.observations[seen], values[seen], visits[seen])


def monte_carlo_values(
    settings: "Evaluator", policy: Policy, gamma: float, episodes: int, states: int, seed: int
) -> KnownValues:
    """Mean discounted returns from states that the policy visits.

    A state is reached again by its episode's seed and actions. From there each rollout has chance
    of its own and no time limit, since a return cut short is not the state's value.
    """
    source, max_steps = settings.source, settings.max_eval_episode_steps
    rng, steps = np.random.default_rng(seed), horizon(gamma, max_steps)
    actor = Actor(policy, rng)
    with closing(source.make(1)) as envs:
        starts = (int(rng.integers(2**31)) for _ in range(episodes))
        played = [
            (s, [step.action[0] for step in play_one(envs, actor, s, max_steps)]) for s in starts
        ]
    visits = [(start, actions, step) for start, actions in played for step in range(len(actions))]
    observations, values = [], []
    with closing(source.make(settings.rollouts_per_probe)) as envs:
        envs.lift_time_limit()
        for visit in rng.choice(len(visits), min(states, len(visits)), replace=False):
            start, actions, step = visits[visit]
            envs.reset(dict.fromkeys(range(envs.num_envs), start))
            for action in actions[:step]:
                envs.step(np.stack([action] * envs.num_envs))
            observation = envs.observation[0]
            if not (envs.observation == observation).all():
                raise ConfigurationError(
                    f"Copies of {source.name} with one seed and the same actions reach different "
                    "states, so rollouts cannot share a start. Make the env draw from its own "
                    "np_random, or turn validation off with limit_val_batches=0."
                )
            envs.branch(rng.integers(2**31, size=envs.num_envs).tolist())
            returns = _returns(envs, actor, gamma, steps, settings.clip_rewards)
            if returns is not None:
                observations.append(observation)
                values.append(returns.mean())
    if not values:
        raise ConfigurationError(
            f"{source.name} cut every rollout short, so no Monte Carlo value is known. Leave the "
            "time limit to gymnasium's TimeLimit, lower gamma, or set limit_val_batches=0."
        )
    if left_out := min(states, len(visits)) - len(values):
        warn(f"{left_out} probe states are left out, as the env cut their rollouts short.")
    shares = np.full(len(values), 1 / len(values))
    return KnownValues.from_arrays(np.stack(observations), np.array(values), shares)


def _returns(envs: Envs, actor: Actor, gamma: float, steps: int, clip: bool) -> Array | None:
    returns, discount = np.zeros(envs.num_envs), np.ones(envs.num_envs)
    for _, _, outcome in play(envs, actor, steps):
        reward = outcome.reward if outcome.learnt_reward is None else outcome.learnt_reward
        returns += discount * (reward.clip(-1, 1) if clip else reward)
        ended = outcome.terminated | (False if outcome.life_lost is None else outcome.life_lost)
        discount *= gamma * ~ended
        if (discount[outcome.truncated] > NEGLIGIBLE_DISCOUNT).any():
            return None
        if not discount.any():
            break
    return returns
