"""Envs as users bring them, for the benchmarks."""

import itertools
import time
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import spaces, wrappers


def cartpole_in_other_units() -> gym.Env[Any, Any]:
    units, space = np.array([1000, 0.001, 50, 1]), spaces.Box(-np.inf, np.inf, (4,), np.float64)
    env = wrappers.TransformObservation(gym.make("CartPole-v1"), lambda x: x * units + 300, space)
    return wrappers.TransformReward(env, lambda reward: 1000 * float(reward))


def cartpole_with_tiny_rewards() -> gym.Env[Any, Any]:
    return wrappers.TransformReward(gym.make("CartPole-v1"), lambda reward: float(reward) / 1000)


def slow_cartpole() -> gym.Env[Any, Any]:
    def wait(reward: Any) -> Any:
        time.sleep(0.02)
        return reward

    return wrappers.TransformReward(gym.make("CartPole-v1"), wait)


def limited_cliff() -> gym.Env[Any, Any]:
    return gym.make("CliffWalking-v1", max_episode_steps=200)


class ColourAndFlag(gym.Env[Any, Any]):
    """A red, green or blue square lies somewhere in a noisy picture, ten times an episode.

    Naming its colour pays 1, or naming the next colour if the flag is up. The optimum is 10.
    """

    def __init__(self) -> None:
        picture = spaces.Box(0, 255, (40, 40, 3), np.uint8)
        self.observation_space = spaces.Dict(picture=picture, flag=spaces.Discrete(2))
        self.action_space = spaces.Discrete(3)

    def _draw(self) -> dict[str, Any]:
        colour, flag, row, column = self.np_random.integers([3, 2, 32, 32])
        picture = self.np_random.integers(64, size=(40, 40, 3), dtype=np.uint8)
        picture[row : row + 8, column : column + 8, colour] = 255
        self._answer = (colour + flag) % 3
        return {"picture": picture, "flag": flag}

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        super().reset(seed=seed)
        self._steps = 0
        return self._draw(), {}

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        reward, self._steps = float(action == self._answer), self._steps + 1
        return self._draw(), reward, self._steps == 10, False, {}


class TwoShops(gym.Env[Any, Any]):
    """Each day for a month, order up to three crates for each of two shops that share a lorry."""

    DAYS, ROOM, DEMAND = 30, 8, ((0.3, 0.4, 0.2, 0.1), (0.1, 0.2, 0.4, 0.3))

    def __init__(self) -> None:
        self.observation_space = spaces.Box(0, np.array([800, 800, self.DAYS]), dtype=np.float64)
        self.action_space = spaces.MultiDiscrete([4, 4])

    @classmethod
    def day(cls, stock: Any, order: Any, demand: Any) -> tuple[Any, Any]:
        """The next stock, and the reward. The last axis of each argument counts the shops."""
        left = np.minimum(stock + order, cls.ROOM) - demand
        crates = 1000 * order + 200 * left.clip(min=0) - 5000 * left.clip(max=0)
        return left.clip(min=0), -(crates.sum(-1) + 3000 * order.any(-1))

    def _observe(self) -> Any:
        return np.array([*(100.0 * self._stock), self._day])

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        super().reset(seed=seed)
        self._stock, self._day = np.zeros(2, int), 0
        return self._observe(), {}

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        demand = np.array([self.np_random.choice(4, p=chances) for chances in self.DEMAND])
        self._stock, reward = self.day(self._stock, np.asarray(action), demand)
        self._day += 1
        return self._observe(), float(reward), self._day == self.DAYS, False, {}

    @classmethod
    def exact_value(cls, choose: Any) -> float:
        """By backward induction. `choose(q, stocks, day)` gives each stock's value from its Q."""
        stocks = np.array(list(itertools.product(range(cls.ROOM + 1), repeat=2)))
        pairs = np.array(list(itertools.product(range(4), repeat=2)))
        after, reward = cls.day(stocks[:, None, None], pairs[:, None], pairs)
        value, chances = np.zeros(len(stocks)), np.outer(*cls.DEMAND).ravel()
        for day in reversed(range(cls.DAYS)):
            value = choose((reward + value[after @ [cls.ROOM + 1, 1]]) @ chances, stocks, day)
        return float(value[0])


def cartpole_without_velocities() -> gym.Env[Any, Any]:
    space = spaces.Box(-np.inf, np.inf, (2,))
    return wrappers.TransformObservation(gym.make("CartPole-v1"), lambda x: x[::2], space)


class Cue(gym.Env[Any, Any]):
    """Shows one of two cues once. Naming it `delay` steps later pays 1."""

    def __init__(self, delay: int = 20) -> None:
        self.delay, self.action_space = delay, spaces.Discrete(2)
        self.observation_space = spaces.Discrete(4)  # The two cues, a blank, and the question.

    def reset(self, *, seed: int | None = None, options: Any = None) -> Any:
        super().reset(seed=seed)
        self.cue, self.steps = int(self.np_random.integers(2)), 0
        return self.cue, {}

    def step(self, action: Any) -> Any:
        is_asked, self.steps = self.steps == self.delay, self.steps + 1
        reward = float(is_asked and action == self.cue)
        return 3 if self.steps == self.delay else 2, reward, is_asked, False, {}


class Dosing(gym.Env[Any, Any]):
    """Four dials with unlike bounds. Each pays only near a setting that depends on the state.

    A dial that is off by a tenth of its range earns 0.61 of its most. The best score is 20.
    """

    observation_space = spaces.Box(-1, 1, (3,))
    action_space = spaces.Box(np.float32([0, -0.02, 5, -3]), np.float32([100, 0.02, 7, 1]))
    _MIX = np.array([[1.2, 0.0, 0.5], [-0.7, 0.9, 0.0], [0.0, 0.6, -1.1], [0.5, 0.5, 0.5]])

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, Any]:
        super().reset(seed=seed)
        self._steps = 0
        return self._new_state(), {}

    def _new_state(self) -> Any:
        self._state = self.np_random.uniform(-1, 1, 3).astype(np.float32)
        return self._state

    def step(self, action: Any) -> Any:
        low, high = self.action_space.low, self.action_space.high
        best = 0.5 + 0.4 * np.sin(self._MIX @ self._state + np.arange(4))
        errors = ((action - low) / (high - low) - best) / 0.1
        self._steps += 1
        return self._new_state(), np.exp(-0.5 * errors**2).mean(), False, self._steps == 20, {}


class Rota(gym.Env[Any, Any]):
    """Ten jobs each go to one of five machines: 9,765,625 combinations.

    A job pays 1 on the machine that is nearest to its size, and less further off. A machine that
    gets more than four jobs pays for only four. With two jobs of each size, the best score is 100.
    """

    observation_space = spaces.Box(0, 4, (10,))
    action_space = spaces.MultiDiscrete([5] * 10)

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, Any]:
        super().reset(seed=seed)
        self._steps = 0
        return self._new_jobs(), {}

    def _new_jobs(self) -> Any:
        self._sizes = self.np_random.permutation(np.arange(10) // 2)
        return self._sizes.astype(np.float32)

    def step(self, action: Any) -> Any:
        fits = 0.5 ** np.abs(action - self._sizes)
        reward = (fits * np.minimum(1, 4 / np.bincount(action)[action])).sum()
        self._steps += 1
        return self._new_jobs(), reward, False, self._steps == 10, {}
