"""The env of the run `trees`: a Dict of a picture, a code and numbers, with a mask inside."""

import gymnasium as gym
import numpy as np
from gymnasium import spaces


class Shelves(gym.Env):
    def __init__(self):
        self.action_space = spaces.Discrete(3)
        self.observation_space = spaces.Dict(
            {
                "view": spaces.Box(0, 255, (5, 5, 3), np.uint8),
                "shelf": spaces.Discrete(5),
                "load": spaces.Box(0, 100, (2,)),
                "action_mask": spaces.MultiBinary(3),
            }
        )

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.shelf, self.steps = int(self.np_random.integers(4)), 0
        return self.observe(), {}

    def step(self, action):
        assert self.observe()["action_mask"][action]
        self.shelf, self.steps = self.shelf + int(action) - 1, self.steps + 1
        is_there = self.shelf == 4
        return self.observe(), 10.0 if is_there else -1.0, is_there, self.steps == 7, {}

    def observe(self):
        view = np.zeros((5, 5, 3), np.uint8)
        view[self.shelf, self.steps % 5] = (255, 128, 30)
        return {
            "view": view,
            "shelf": self.shelf,
            "load": np.array([10 * self.steps, 3 + self.shelf], np.float32),
            "action_mask": np.array([self.shelf > 0, 1, self.shelf < 4], np.int8),
        }
