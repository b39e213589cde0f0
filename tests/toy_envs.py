"""Envs whose right transitions can be written down."""

import gymnasium as gym
import numpy as np
from gymnasium import spaces


class Counter(gym.Env):
    """Observes its step count. Step k pays `rewards[k]`; the episode ends when they run out."""

    observation_space = spaces.Box(-np.inf, np.inf, (1,))

    def __init__(self, rewards=(1, 1, 1), ending="terminated", actions=2, start=0, log=None):
        self.rewards, self.ending, self.log = rewards, ending, log
        self.action_space = spaces.Discrete(actions, start=start)
        self._observation = np.zeros(1, np.float32)  # Reused, as some envs do.

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self._observation[0] = 0
        return self._observation, {}

    def step(self, action):
        assert self.action_space.contains(action)
        if self.log is not None:
            self.log.append((self, action))
        reward = self.rewards[int(self._observation[0]) % len(self.rewards)]
        self._observation += 1
        ended = self._observation[0] == len(self.rewards)
        terminated, truncated = (ended and self.ending == e for e in ("terminated", "truncated"))
        return self._observation, reward, terminated, truncated, {}


class Masked(Counter):
    """Action 1 of 3 is illegal; at the end nothing is legal."""

    def __init__(self):
        super().__init__(actions=3)

    def reset(self, **kwargs):
        return super().reset(**kwargs)[0], {"action_mask": np.array([1, 0, 1], np.int8)}

    def step(self, action):
        assert action != 1
        *result, _ = super().step(action)
        return *result, {"action_mask": [0, 0, 0] if result[2] else [1, 0, 1]}


class BreaksAt(Counter):
    """Gives a NaN reward or observation, or raises, at its `step`-th step."""

    def __init__(self, step, what):
        super().__init__()
        self.steps_left, self.what = step, what

    def step(self, action):
        observation, reward, *rest = super().step(action)
        self.steps_left -= 1
        if self.steps_left == 0:
            if self.what == "raise":
                raise OSError("the simulator lost its licence")
            observation = observation * (np.nan if self.what == "observation" else 1)
            reward = np.nan if self.what == "reward" else reward
        return observation, reward, *rest


class Unrepeatable(Counter):
    """Ignores its seed."""

    def step(self, action):
        observation, *rest = super().step(action)
        return observation + np.random.default_rng().random(1, np.float32), *rest

    def reset(self, **kwargs):
        return super().reset(**kwargs)[0] + np.random.default_rng().random(1, np.float32), {}


class Stamped(gym.Env):
    """Observes a number drawn for the episode, and its step count. Step k pays k + 1."""

    observation_space, action_space = spaces.Box(0, np.inf, (2,)), spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.stamp, self.age = self.np_random.integers(2**20), 0
        return np.array([self.stamp, 0], np.float32), {}

    def step(self, action):
        self.age += 1
        ended = self.age == 5 + self.stamp % 4
        ending = (ended and self.stamp % 3 > 0, ended and self.stamp % 3 == 0)
        return np.array([self.stamp, self.age], np.float32), float(self.age), *map(bool, ending), {}
