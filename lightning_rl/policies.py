"""Policies: encoded observations in, actions out, as NumPy arrays."""

from typing import Any

import numpy as np
import torch
from torch import nn

from lightning_rl.errors import ConfigurationError
from lightning_rl.networks.inference import evaluating, first_weight
from lightning_rl.networks.noisy import Noise
from lightning_rl.networks.numpy_route import Preferences
from lightning_rl.networks.recurrent import Recurrent
from lightning_rl.spaces import Spaces
from lightning_rl.spaces.actions import Dimensions
from lightning_rl.types import Array, NumActions, Policy

__all__ = ["EpsilonGreedy", "Uniform"]

Choices = NumActions | Dimensions

NEEDS_MASK = (
    "This model has learnt under action masks, so its best action may be illegal. Give it the "
    "env's action_mask beside each observation."
)
NEEDS_MEMORY = (
    "This model has memory, so one observation alone does not decide its action. Call "
    "`action, memory = model.act_with_memory(observation, memory)`, with None at the first step."
)


class Uniform:
    """Takes each legal action with the same probability."""

    def __init__(self, num_actions: Choices) -> None:
        self.num_actions = _choices(num_actions)

    def __call__(
        self, observations: Array, rng: np.random.Generator, action_mask: Array | None = None
    ) -> Array:
        choices = self.num_actions
        count = len(choices.table) if isinstance(choices, Dimensions) else choices
        return _best(rng.random((len(observations), count)), action_mask, choices)

    def probabilities(self, observations: Array) -> Array:
        return np.full((len(observations), self.num_actions), 1 / self.num_actions)  # type: ignore[operator, type-var]


def _choices(given: Choices) -> int | Dimensions:
    factors = Spaces.of_floats((1,), given).factors if isinstance(given, tuple) else None
    return factors or given  # type: ignore[return-value]


def _best(scores: Array, action_mask: Array | None, choices: int | Dimensions) -> Array:
    legal = scores if action_mask is None else np.where(action_mask, scores, -np.inf)
    return choices.best(legal) if isinstance(choices, Dimensions) else legal.argmax(axis=1)


class EpsilonGreedy:
    """Takes a uniform action with probability `epsilon`, else the one with the highest Q-value.

    Each env of a batch tosses its own coin, for each dimension of a factored action. With `noisy`,
    it also draws its own noise for the network's noisy layers.
    """

    def __init__(
        self, network: nn.Module, num_actions: Choices, epsilon: float = 0.0, *, noisy: bool = False
    ) -> None:
        self.noisy = noisy
        self.network = network
        self.epsilon = epsilon
        self.latest_greedy: Array | None = None
        """What `greedy` last returned."""
        self._preferences = Preferences()
        self.uniform = Uniform(num_actions)

    def __call__(
        self, observations: Array, rng: np.random.Generator, action_mask: Array | None = None
    ) -> Array:
        if not self.noisy:
            return self._choose(observations, rng, action_mask)
        with Noise(self.network)(rng, num_envs=len(observations)):
            return self._choose(observations, rng, action_mask)

    def _choose(
        self, observations: Array, rng: np.random.Generator, action_mask: Array | None
    ) -> Array:
        if self.epsilon == 0:
            return self.greedy(observations, action_mask)
        each = getattr(self.uniform.num_actions, "shape", ())
        draws = rng.random((len(observations), *each))
        if draws.item(draws.argmin()) >= self.epsilon:  # `min` takes five times as long.
            return self.greedy(observations, action_mask)
        uniform = self.uniform(observations, rng, action_mask)
        if draws.item(draws.argmax()) < self.epsilon:
            return uniform
        return np.where(draws < self.epsilon, uniform, self.greedy(observations, action_mask))

    def greedy(self, observations: Array, action_mask: Array | None = None) -> Array:
        q = self._preferences(self.network, observations)
        self.latest_greedy = best = _best(q, action_mask, self.uniform.num_actions)
        return best

    def probabilities(self, observations: Array) -> Array:
        uniform = self.uniform.probabilities(observations)
        greedy = self.greedy(observations)[:, None] == np.arange(uniform.shape[1])
        return (1 - self.epsilon) * greedy + self.epsilon * uniform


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


class RecurrentEpsilonGreedy:
    """`EpsilonGreedy` for a `Recurrent` network, whose memory the caller carries."""

    def __init__(self, network: Recurrent, num_actions: Choices, epsilon: float = 0.0) -> None:
        self.network, self.epsilon = network, epsilon
        self.uniform = Uniform(num_actions)

    def __call__(
        self, observations: Array, rng: np.random.Generator, action_mask: Array | None = None
    ) -> Array:
        return self.greedy(observations, action_mask)

    def greedy(self, observations: Array, action_mask: Array | None = None) -> Array:
        raise ConfigurationError(NEEDS_MEMORY)

    def step(
        self,
        observations: Array,
        memory: Array | None,
        rng: np.random.Generator | None = None,
        action_mask: Array | None = None,
    ) -> tuple[Array, Array]:
        """The actions, and the memory for the next step. Without `rng` they are greedy."""
        network, weight = self.network, first_weight(self.network)
        with evaluating(network):
            seen = torch.from_numpy(observations).to(weight.device)
            before = None if memory is None else torch.tensor(memory).to(weight)
            q, hidden = network(seen, before, relative=True)
        actions = _best(q.cpu().numpy(), action_mask, self.uniform.num_actions)
        if rng is not None and self.epsilon:
            explores = rng.random(actions.shape) < self.epsilon
            actions = np.where(explores, self.uniform(observations, rng, action_mask), actions)
        return actions, self.memory_after(hidden.cpu().numpy(), actions)

    def memory_after(self, memory: Array, actions: Array) -> Array:
        """What `step` would have returned as its `memory`, had it chosen `actions`."""
        hidden, choices = torch.from_numpy(memory[:, : self.network.size]), self.uniform.num_actions
        indices = choices.indices(actions) if isinstance(choices, Dimensions) else actions
        return self.network.memory_after(hidden, torch.from_numpy(indices)).numpy()


class Held:
    """Makes the same draws at every step, so a random action stays for as long as it is legal."""

    def __init__(self, policy: Policy, seed: int) -> None:
        self._policy, self._seed = policy, seed

    def __call__(
        self, observations: Array, rng: np.random.Generator, action_mask: Array | None = None
    ) -> Array:
        return self._policy(observations, np.random.default_rng(self._seed), action_mask)


class Actor:
    """A policy over the steps of a set of envs. It carries each env's memory, if there is any.

    Args:
        state: That of the actor before, or `None` if all episodes start now.
    """

    def __init__(self, policy: Any, rng: np.random.Generator, state: Any = None) -> None:
        self._policy, self._rng = policy, rng
        self.has_memory = isinstance(policy, RecurrentEpsilonGreedy)
        self._memory: Any = state[0] if state else None
        self._has_ended: Any = state[1] if state else False
        self._earlier: list[Array] = []

    @property
    def state(self) -> Any:
        return (self._memory, self._has_ended) if self.has_memory else None

    @property
    def memories(self) -> Array | None:
        """What it had before each step that `note_ends` has heard of."""
        return np.array(self._earlier) if self.has_memory else None

    def act(self, observations: Array, masks: Array | None) -> Array:
        if not self.has_memory:
            return self._policy(observations, self._rng, masks)
        self._before = self._memory
        actions, self._memory = self._policy.step(observations, self._before, self._rng, masks)
        return actions

    def overrule(self, actions: Array) -> None:
        """Hear that these are taken in place of what `act` chose."""
        if self.has_memory:
            self._memory = self._policy.memory_after(self._memory, actions)

    def note_ends(self, ended: Array, restarts_late: bool) -> None:
        """An episode's end clears that env's memory."""
        self._earlier.append(np.zeros_like(self._memory) if self._before is None else self._before)
        self._memory[ended | (self._has_ended & restarts_late)] = 0
        self._has_ended = ended
