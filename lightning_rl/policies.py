"""Policies: encoded observations in, actions out, as NumPy arrays."""

from typing import TYPE_CHECKING

import numpy as np
from torch import nn

from lightning_rl.networks.inference import ArrayInference
from lightning_rl.networks.noisy import Noise
from lightning_rl.types import Array, Policy

if TYPE_CHECKING:
    from lightning_rl.envs.vector import Envs

__all__ = ["EpsilonGreedy", "Uniform"]


class Uniform:
    """Takes each legal action with the same probability."""

    def __init__(self, num_actions: int) -> None:
        self.num_actions = num_actions

    def __call__(
        self, observations: Array, rng: np.random.Generator, action_mask: Array | None = None
    ) -> Array:
        draws = rng.random((len(observations), self.num_actions))
        return (draws if action_mask is None else draws + action_mask).argmax(axis=1)

    def probabilities(self, observations: Array) -> Array:
        return np.full((len(observations), self.num_actions), 1 / self.num_actions)


class EpsilonGreedy:
    """Takes a uniform action with probability `epsilon`, else the one with the highest Q-value.

    Each env of a batch tosses its own coin. With `noisy`, it also draws its own noise for the
    network's noisy layers.
    """

    def __init__(
        self, network: nn.Module, num_actions: int, epsilon: float = 0.0, *, noisy: bool = False
    ) -> None:
        self.noisy = noisy
        self.network = network
        self.epsilon = epsilon
        self._q_values = ArrayInference()
        self._uniform = Uniform(num_actions)

    def __call__(
        self, observations: Array, rng: np.random.Generator, action_mask: Array | None = None
    ) -> Array:
        if not self.noisy:
            return self._choose(observations, rng, action_mask)
        with Noise(self.network)(rng):
            return self._choose(observations, rng, action_mask)

    def _choose(
        self, observations: Array, rng: np.random.Generator, action_mask: Array | None
    ) -> Array:
        if self.epsilon == 0:
            return self.greedy(observations, action_mask)
        draws = rng.random(len(observations)).tolist()
        if min(draws, default=1) >= self.epsilon:
            return self.greedy(observations, action_mask)
        uniform = self._uniform(observations, rng, action_mask)
        if max(draws) < self.epsilon:
            return uniform
        explores = np.less(draws, self.epsilon)
        return np.where(explores, uniform, self.greedy(observations, action_mask))

    def greedy(self, observations: Array, action_mask: Array | None = None) -> Array:
        q = self._q_values(self.network, observations)
        return (q if action_mask is None else np.where(action_mask, q, -np.inf)).argmax(axis=1)

    def probabilities(self, observations: Array) -> Array:
        greedy = self.greedy(observations)[:, None] == np.arange(self._uniform.num_actions)
        return (1 - self.epsilon) * greedy + self.epsilon / self._uniform.num_actions


class UniformInBox:
    """Draws continuous actions uniformly between two bounds."""

    def __init__(self, low: Array, high: Array) -> None:
        self.low, self.high = low, high

    def __call__(
        self, observations: Array, rng: np.random.Generator, action_mask: Array | None = None
    ) -> Array:
        shape = (len(observations), *self.low.shape)
        return rng.uniform(self.low, self.high, shape).astype(np.float32)


class TablePolicy:
    """Looks up the action probabilities `(S, A)` of each of finitely many observations."""

    def __init__(self, observations: Array, probabilities: Array) -> None:
        self._states = {row.tobytes(): state for state, row in enumerate(observations)}
        self._probabilities = probabilities

    def __call__(
        self, observations: Array, rng: np.random.Generator, action_mask: Array | None = None
    ) -> Array:
        chances = self.probabilities(observations)
        cumulative = (chances if action_mask is None else chances * action_mask).cumsum(axis=1)
        draws = rng.random((len(observations), 1)) * cumulative[:, -1:]
        return (cumulative > draws).argmax(axis=1)

    def probabilities(self, observations: Array) -> Array:
        return self._probabilities[[self._states[row.tobytes()] for row in observations]]


class PolicyActor:
    """The `Actor` of a policy, whose only state is its random stream."""

    def __init__(self, policy: Policy, rng: np.random.Generator) -> None:
        self.policy, self.rng = policy, rng

    def act(self, envs: "Envs") -> Array:
        return self.policy(envs.observation, self.rng, envs.action_mask)
