"""Policies: encoded observations in, actions out, as NumPy arrays."""

import numpy as np
from torch import nn

from lightning_rl.networks.inference import Inference
from lightning_rl.types import Array


class Uniform:
    """Takes each legal action with the same probability."""

    def __init__(self, num_actions: int) -> None:
        self.num_actions = num_actions

    def __call__(
        self, observations: Array, rng: np.random.Generator, action_mask: Array | None = None
    ) -> Array:
        draws = rng.random((len(observations), self.num_actions))
        return (draws if action_mask is None else draws + action_mask).argmax(axis=1)


class EpsilonGreedy:
    """Takes a uniform action with probability `epsilon`, else the one with the highest Q-value.

    Each env of a batch tosses its own coin.
    """

    def __init__(self, network: nn.Module, num_actions: int, epsilon: float = 0.0) -> None:
        self.network = network
        self.epsilon = epsilon
        self._q_values = Inference(network)
        self._uniform = Uniform(num_actions)

    def __call__(
        self, observations: Array, rng: np.random.Generator, action_mask: Array | None = None
    ) -> Array:
        if self.epsilon == 0:
            return self.greedy(observations, action_mask)
        explores = rng.random(len(observations)) < self.epsilon
        explorers = np.count_nonzero(explores)
        if explorers == 0:
            return self.greedy(observations, action_mask)
        uniform = self._uniform(observations, rng, action_mask)
        if explorers == len(observations):
            return uniform
        return np.where(explores, uniform, self.greedy(observations, action_mask))

    def greedy(self, observations: Array, action_mask: Array | None = None) -> Array:
        q = self._q_values.from_numpy(observations)
        return (q if action_mask is None else np.where(action_mask, q, -np.inf)).argmax(axis=1)
