"""Playing whole episodes: to score a policy, to film it, or to keep them."""

from collections.abc import Iterator, Sequence
from contextlib import closing
from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np
import torch
from numpy.random import Generator

from lightning_rl._utils.seeds import Stream, chance_of_its_own
from lightning_rl.data.evaluation.scores import FinalInfo
from lightning_rl.data.fixed_policies import uniform_policy
from lightning_rl.envs import checks
from lightning_rl.envs.source import EnvSource
from lightning_rl.envs.vector import Envs, Outcome
from lightning_rl.errors import ConfigurationError, require_extra, warn
from lightning_rl.policies import Actor
from lightning_rl.types import Array, Episodes, Policy


class Step(NamedTuple):
    observation: Array
    action: Array
    outcome: Outcome


def play(
    envs: Envs, actor: Actor, max_steps: int, coins: Sequence[Generator] = (), epsilon: float = 0.0
) -> Iterator[Step]:
    """The steps of envs that are reset already. Each env with a coin may act at random."""
    for step in range(1, max_steps + 1):
        observation, masks = envs.observation, envs.action_mask
        checks.require_playable(observation, masks, np.zeros(1), step - 1)
        actions = actor.act(observation, masks)
        for env, coin in enumerate(coins):
            if coin.random() < epsilon:
                actions[env] = _random_action(envs, env, coin)
                actor.overrule(actions)
        outcome = envs.step(actions)
        checks.require_playable(envs.observation, None, outcome.reward, step)
        yield Step(observation, actions, outcome)


def play_one(envs: Envs, actor: Actor, seed: int, max_steps: int) -> list[Step]:
    """One episode of the first env. All the envs start from `seed`."""
    envs.reset(dict.fromkeys(range(envs.num_envs), seed))
    steps = []
    for step in play(envs, actor, max_steps):
        steps.append(step)
        if step.outcome.terminated[0] or step.outcome.truncated[0]:
            break
    return steps


class Played(NamedTuple):
    """Whole episodes, one entry each."""

    score: Array
    length: Array
    start: Array
    """The sum of the first observation, which tells whether seeds give different starts."""
    env_steps: Array
    """What it cost. Some envs step on until the last of those beside them has ended."""

    @property
    def episodes(self) -> Episodes:
        return Episodes(torch.tensor(self.score.tolist()), torch.tensor(self.length.tolist()))


def play_episodes(
    envs: Envs,
    policy: Policy,
    seeds: Sequence[int],
    *,
    max_steps: int,
    epsilon: float = 0.0,
    warn_if_cut: bool = True,
    final_info: FinalInfo | None = None,
) -> Played:
    """Play one whole episode from each seed, acting at random with the probability `epsilon`.

    Each env plays exactly one episode a wave. Taking the first episodes to finish instead would
    favour the short ones.
    """
    waves, cut = [np.zeros((4, 0))], 0
    for first in range(0, len(seeds), envs.num_envs):
        wave = seeds[first : first + envs.num_envs]
        envs.reset({index: wave[index % len(wave)] for index in range(envs.num_envs)})
        actor = Actor(policy, np.random.default_rng(wave))
        coins = [np.random.default_rng([seed, Stream.POLICY]) for seed in wave if epsilon]
        playing, envs.resting = (
            np.arange(envs.num_envs) < len(wave),
            range(len(wave), envs.num_envs),
        )
        score, length = np.zeros((2, envs.num_envs))
        start = envs.observation.reshape(envs.num_envs, -1).sum(1, dtype=float)
        for _, _, outcome in play(envs, actor, max_steps, coins, epsilon):
            score += np.where(playing, outcome.reward, 0)
            length += playing
            if final_info is not None and outcome.final_info is not None:
                final_info.add(outcome.final_info[playing])
            if (ended := outcome.terminated | outcome.truncated).any():
                playing &= ~ended
                envs.resting = set(np.flatnonzero(~playing).tolist())
                if not playing.any():
                    break
        cut, envs.resting = cut + int(playing.sum()), ()
        cost = (
            length
            if envs.can_rest
            else np.full_like(length, length.max() * len(length) / len(wave))
        )
        waves.append(np.stack([score, length, start, cost])[:, : len(wave)])
    if cut and warn_if_cut:
        warn(
            f"Evaluation stopped an episode at the cap of {max_steps:,} env steps, and counts its "
            "score so far. To raise the cap, set data.max_eval_episode_steps."
        )
    return Played(*np.hstack(waves))


def _random_action(envs: Envs, env: int, rng: Generator) -> Any:
    masks = None if envs.action_mask is None else envs.action_mask[env, None]
    return uniform_policy(envs.spaces)(envs.observation[:1], rng, masks)[0]


def film_episode(
    source: EnvSource, policy: Policy, seed: int, *, max_steps: int, epsilon: float = 0.0
) -> list[Array]:
    """An image for each step of one episode."""
    with chance_of_its_own(seed), closing(source.make_filmed()) as envs:
        envs.reset(dict.fromkeys(range(envs.num_envs), seed))
        frames = [_frame(source, envs)]
        actor = Actor(policy, np.random.default_rng([seed]))
        coins = [np.random.default_rng([seed, Stream.POLICY])]
        for *_, outcome in play(envs, actor, max_steps - 1, coins, epsilon):
            if outcome.terminated[0] or outcome.truncated[0]:
                break
            frames.append(_frame(source, envs))
    return frames


def _frame(source: EnvSource, envs: Envs) -> Array:
    try:
        frame = envs.render()
    except gym.error.DependencyNotInstalled as error:
        require_extra("render", "pygame", f"A clip of {source.name}")
        raise ConfigurationError(f"{source.name} cannot render: {error}") from error
    if frame is None:
        raise ConfigurationError(
            f"{source.name} gives no images. For a clip, let it take render_mode='rgb_array' "
            "and return an image from render()."
        )
    return np.array(frame)
