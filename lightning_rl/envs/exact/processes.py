"""Markov reward processes with an exact value function, for testing policy evaluation."""

import bisect
import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any

import numpy as np

from lightning_rl.envs.exact.tabular import discounted_values, stationary_law
from lightning_rl.errors import ConfigurationError
from lightning_rl.networks.papers import CONSTANT, RADIUS
from lightning_rl.types import Array


class Process(ABC):
    """A Markov reward process. States travel in arrays, one a row."""

    @abstractmethod
    def draw_states(self, count: int, rng: np.random.Generator) -> Array:
        """Independent draws from the stationary law."""

    @abstractmethod
    def step(self, states: Array, rng: np.random.Generator) -> Array:
        """A successor of each state."""

    @abstractmethod
    def features(self, states: Array) -> Array: ...

    @abstractmethod
    def rewards(self, states: Array, successors: Array, gamma: float) -> Array: ...

    @abstractmethod
    def solution(self, gamma: float) -> tuple[Array, Array, Array]:
        """States, their exact values, and their shares of the stationary law."""

    def is_terminal(self, states: Array) -> Array:
        return np.zeros(len(states), bool)

    def walk(
        self, state: Array, count: int, rng: np.random.Generator
    ) -> tuple[Array, Array, Array]:
        """One trajectory from `state`: its states, their successors, and where it goes on from."""
        path = [state]
        for _ in range(count):
            path.append(self.step(path[-1][None], rng)[0])
        return np.array(path[:-1]), np.array(path[1:]), path[-1]


def _on_sphere(directions: Array) -> Array:
    return np.column_stack([RADIUS * directions, np.full(len(directions), CONSTANT)])


def _arcsine_value(features: Array) -> Array:
    """A function in the kernel space of the paper's Assumption 2, with ν̄ = 2√2."""
    return 0.5 + 2 / math.pi * features[:, 0] * np.arcsin(features[:, 0])


class Sphere(Process):
    """Unit vectors in three dimensions: a step rotates the coordinates or, as often, draws anew.

    The features of u are x = (√3/2·u, ½), and the rewards make V = ½ + (2/π)·x₁·arcsin x₁. It is
    not reversible, so a learner that swaps a state with its successor gives visibly wrong values.
    """

    _MEAN_VALUE = 0.5 + 1 / (6 * math.sqrt(3)) + 1 / (4 * math.pi)
    _PROBES = 2048

    def draw_states(self, count: int, rng: np.random.Generator) -> Array:
        directions = rng.normal(size=(count, 3))
        return directions / np.linalg.norm(directions, axis=1, keepdims=True)

    def step(self, states: Array, rng: np.random.Generator) -> Array:
        rotates = rng.random((len(states), 1)) < 0.5
        return np.where(rotates, states[:, [1, 2, 0]], self.draw_states(len(states), rng))

    def features(self, states: Array) -> Array:
        return _on_sphere(states)

    def rewards(self, states: Array, successors: Array, gamma: float) -> Array:
        expected = (_arcsine_value(_on_sphere(states[:, [1, 2, 0]])) + self._MEAN_VALUE) / 2
        return _arcsine_value(_on_sphere(states)) - gamma * expected

    def solution(self, gamma: float) -> tuple[Array, Array, Array]:
        # A Fibonacci lattice covers the sphere far more evenly than random points do.
        place = np.arange(self._PROBES) + 0.5
        height, angle = 1 - 2 * place / self._PROBES, math.pi * (1 + math.sqrt(5)) * place
        ring = np.sqrt(1 - height**2)
        states = np.column_stack([ring * np.cos(angle), ring * np.sin(angle), height])
        return states, _arcsine_value(_on_sphere(states)), np.full(self._PROBES, 1 / self._PROBES)


class FiniteProcess(Process):
    """A process given by its matrices.

    Args:
        transitions: Row s holds the probabilities of the successors of state s.
        rewards: One for each state that is left, or a matrix with one for each move.
        features: A row for each state. By default one-hot, in the unit ball with a constant.
        terminal_states: States that end an episode when entered.
        start: The probability that an episode starts in each state. By default uniform.
    """

    def __init__(
        self,
        transitions: Sequence[Sequence[float]],
        rewards: Sequence[float] | Sequence[Sequence[float]],
        *,
        features: Sequence[Sequence[float]] | None = None,
        terminal_states: Sequence[int] = (),
        start: Sequence[float] | None = None,
    ) -> None:
        size = len(transitions)
        matrix = _array("transitions", transitions, (size, size))
        self._transitions = _probabilities("transitions", matrix)
        by_move = _array("rewards", rewards, (size,), (size, size)).reshape(size, -1)
        self._rewards = np.broadcast_to(by_move, (size, size))
        self._features = _on_sphere(np.eye(size))
        if features is not None:
            self._features = _array("features", features, (size, np.size(features[0])))
        if not set(terminal_states) < set(range(size)):
            raise ConfigurationError(f"terminal_states must be some, not all, of 0 to {size - 1}.")
        self._is_terminal = np.isin(np.arange(size), terminal_states)
        self._start = ~self._is_terminal / (size - self._is_terminal.sum())
        if start is not None:
            self._start = _probabilities("start", _array("start", start, (size,)))
        if self._start[self._is_terminal].any():
            raise ConfigurationError("start must give the terminal states probability 0.")
        self._chain = self._transitions * np.outer(~self._is_terminal, ~self._is_terminal)
        self._law = stationary_law(self._chain, self._start)
        self._cumulative = self._transitions.cumsum(axis=1)[:, :-1]

    def draw_states(self, count: int, rng: np.random.Generator) -> Array:
        return rng.choice(len(self._law), count, p=self._law)

    def step(self, states: Array, rng: np.random.Generator) -> Array:
        return (self._cumulative[states] <= rng.random((len(states), 1))).sum(axis=1)

    def walk(
        self, state: Array, count: int, rng: np.random.Generator
    ) -> tuple[Array, Array, Array]:
        current, moves = int(state), []
        restarts = rng.choice(len(self._start), count, p=self._start).tolist()
        for draw, restart in zip(rng.random(count).tolist(), restarts, strict=True):
            successor = bisect.bisect(self._cumulative[current], draw)
            moves.append((current, successor))
            current = restart if self._is_terminal[successor] else successor
        states, successors = np.array(moves).T
        return states, successors, np.array(current)

    def features(self, states: Array) -> Array:
        return self._features[states]

    def rewards(self, states: Array, successors: Array, gamma: float) -> Array:
        return self._rewards[states, successors]

    def is_terminal(self, states: Array) -> Array:
        return self._is_terminal[states]

    def solution(self, gamma: float) -> tuple[Array, Array, Array]:
        rewards = self.rewards(*np.indices(self._chain.shape), gamma=gamma)  # type: ignore[misc]
        values = discounted_values(self._chain, (self._transitions * rewards).sum(axis=1), gamma)
        states = np.flatnonzero(~self._is_terminal)
        return states, values[states], self._law[states]


class Ring(FiniteProcess):
    """Sixteen points on a circle, with the features and values of `Sphere`.

    A step goes back, stays or goes on, with probabilities 0.1, 0.3 and 0.6.
    """

    def __init__(self) -> None:
        stay, angles = np.eye(16), np.arange(16) * math.pi / 8
        transitions = 0.1 * np.roll(stay, -1, axis=1) + 0.3 * stay + 0.6 * np.roll(stay, 1, axis=1)
        features = _on_sphere(np.column_stack([np.cos(angles), np.sin(angles)]))
        super().__init__(transitions.tolist(), [0.0] * 16, features=features.tolist())

    def rewards(self, states: Array, successors: Array, gamma: float) -> Array:
        values = _arcsine_value(self._features)
        return (values - gamma * self._transitions @ values)[states]


class RandomWalk(FiniteProcess):
    """Five states in a row between two ends; the right end pays 1. With γ = 1, V is 1/6 … 5/6."""

    def __init__(self) -> None:
        transitions, rewards = (np.eye(7, k=1) + np.eye(7, k=-1)) / 2, np.zeros((7, 7))
        transitions[[0, 6]], rewards[5, 6] = np.eye(7)[[0, 6]], 1
        start = np.eye(7)[3].tolist()
        matrices = transitions.tolist(), rewards.tolist()
        super().__init__(*matrices, terminal_states=(0, 6), start=start)


def _array(name: str, values: Any, *shapes: tuple[int, ...]) -> Array:
    try:
        array = np.array(values, dtype=float)
    except (ValueError, TypeError):
        array = np.array(np.nan)
    if array.shape not in shapes or not array.size or not np.isfinite(array).all():
        raise ConfigurationError(
            f"{name} must be finite numbers in the shape {' or '.join(map(str, shapes))}."
        )
    return array


def _probabilities(name: str, array: Array) -> Array:
    for number, row in enumerate(np.atleast_2d(array)):
        if row.min() < 0 or abs(row.sum() - 1) > 1e-6:
            which = f"Row {number} of {name}" if array.ndim == 2 else name
            raise ConfigurationError(
                f"{which} sums to {row.sum():.8g} and its least entry is {row.min():g}. "
                "Probabilities must be non-negative and sum to 1."
            )
    return array / array.sum(axis=-1, keepdims=True)
