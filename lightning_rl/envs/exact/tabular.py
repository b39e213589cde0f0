"""Exact answers for any env with a transition table, such as FrozenLake, CliffWalking or Taxi."""

from dataclasses import dataclass
from typing import Any, Self

import gymnasium as gym
import numpy as np

from lightning_rl._utils.memory import RAM
from lightning_rl.envs.reading import Reading, describe_spaces
from lightning_rl.errors import ConfigurationError
from lightning_rl.spaces import Spaces
from lightning_rl.types import Array

_MOST_SWEEPS = 100_000
_MATRICES_TO_SOLVE = 4
_TOO_LARGE = "Put the env in a wrapper, such as gymnasium.Wrapper, and its table is not used."


@dataclass(frozen=True)
class TabularMDP:
    """A finite MDP. Time limits are no part of it."""

    transitions: Array
    """`(S, A, S)`: the chance to go on in each state. What a row lacks of 1 ends the episode."""
    rewards: Array
    """`(S, A)`: the expected reward."""
    start: Array
    observations: Array
    """The encoded observation of each state."""

    @classmethod
    def from_env(cls, env: gym.Env[Any, Any], reading: Reading | None = None) -> Self | None:
        """Read the table `env.unwrapped.P`, in the format of Gymnasium's toy-text envs."""
        inner: Any = env.unwrapped
        if not (
            isinstance(getattr(inner, "P", None), dict) and hasattr(inner, "initial_state_distrib")
        ):
            return None
        # The table's keys count as the spaces do, or from 0.
        lowest, states = min(inner.P), len(inner.P)
        actions = len(inner.P[lowest])
        needed, setting = 8 * states * states * (actions + _MATRICES_TO_SOLVE), f"{states:,} states"
        RAM.require_room(needed, "The exact solution", setting, _TOO_LARGE)
        transitions, rewards = np.zeros((states, actions, states)), np.zeros((states, actions))
        for state in range(states):
            row = inner.P[lowest + state]
            for action, key in enumerate(sorted(row) if isinstance(row, dict) else range(actions)):
                for chance, successor, reward, terminated in row[key]:
                    rewards[state, action] += chance * reward
                    if not terminated:
                        transitions[state, action, successor - lowest] += chance
        spaces = Spaces(describe_spaces(inner.observation_space, inner.action_space, reading))
        offset = spaces.description["observation"].get("start", lowest) - lowest
        observe = getattr(inner, "observe", lambda key: key + offset)
        observations = np.stack([spaces.encode(observe(key)) for key in sorted(inner.P)])
        return cls(transitions, rewards, np.asarray(inner.initial_state_distrib), observations)

    def optimal_q(self, gamma: float) -> Array:
        """Q* `(S, A)`, by value iteration."""
        q = np.zeros_like(self.rewards)
        for _ in range(_MOST_SWEEPS):
            q, previous = self.rewards + gamma * (self.transitions @ q.max(axis=1)), q
            if np.abs(q - previous).max() < 1e-12:
                return q
        raise _diverges(gamma)

    def values(self, policy: Array, gamma: float) -> Array:
        """V `(S,)` of the policy with these action probabilities `(S, A)`."""
        return discounted_values(self._chain(policy), (policy * self.rewards).sum(axis=1), gamma)

    def visits(self, policy: Array) -> Array:
        """The long-run share of steps that the policy spends in each state."""
        return stationary_law(self._chain(policy), self.start)

    def reachable(self) -> Array:
        """Which states an episode can be in."""
        leads_to, reached = self.transitions.max(axis=1) > 0, self.start > 0
        while not np.array_equal(wider := reached | leads_to[reached].any(axis=0), reached):
            reached = wider
        return reached

    def _chain(self, policy: Array) -> Array:
        return np.einsum("sa,sat->st", policy, self.transitions)


def discounted_values(chain: Array, rewards: Array, gamma: float) -> Array:
    """The solution of V = r + γ·P·V."""
    system = np.eye(len(chain)) - gamma * chain
    if gamma == 1 and np.linalg.matrix_rank(system) < len(chain):
        raise _diverges(gamma)
    return np.linalg.solve(system, rewards)


def stationary_law(chain: Array, start: Array) -> Array:
    """The long-run law of a chain that begins in `start` and begins there again when it ends."""
    restarting = chain + np.outer((1 - chain.sum(axis=1)).clip(min=0), start)
    # Staying put half the time leaves the law as it is and removes any period.
    power = (restarting + np.eye(len(chain))) / 2
    for _ in range(40):
        power = power @ power
        power /= power.sum(axis=1, keepdims=True)
    return start @ power


def _diverges(gamma: float) -> ConfigurationError:
    return ConfigurationError(
        f"With gamma={gamma} the values are not finite, as episodes need not end. Lower gamma."
    )
