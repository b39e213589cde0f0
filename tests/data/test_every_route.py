"""Every collector and buffer stores what a drawn env really did."""

import random

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces
from torchrl.collectors import Collector
from torchrl.data import LazyTensorStorage, ListStorage, ReplayBuffer

from lightning_rl._torchrl.layout import as_transition
from lightning_rl.data import PrioritySampler
from tests.helpers import assert_same, fit, lean_data, lean_dqn, motionless

SPACES = [
    lambda: spaces.Box(-1, 1, (3,), np.float64),
    lambda: spaces.Box(0, 255, (2, 2), np.uint8),
    lambda: spaces.Discrete(7, start=-2),
    lambda: spaces.MultiDiscrete([3, 2]),
    lambda: spaces.MultiBinary(3),
    lambda: spaces.Dict(a=spaces.Box(0, 1, (2,)), b=spaces.Discrete(3)),
    lambda: spaces.Tuple([spaces.Discrete(2), spaces.Box(0, 1, ()), spaces.Discrete(4)]),
]
MASKED = {
    "never": lambda steps, age: False,
    "always": lambda steps, age: True,
    "not at a reset": lambda steps, age: age > 0,
    "only at a reset": lambda steps, age: age == 0,
    "now and then": lambda steps, age: steps % 3 == 1,
    "late": lambda steps, age: steps > 25,
}
WRAPPERS = [
    [],
    [lambda env: gym.wrappers.TimeLimit(env, 3)],
    [gym.wrappers.FlattenObservation, lambda env: gym.wrappers.FrameStackObservation(env, 3)],
    [gym.wrappers.RecordEpisodeStatistics],
]
ROUTES = {
    "stock collector": lambda: {"collector": Collector},
    "on disk": lambda: {"buffer_dir": "frames"},
    "priorities": lambda: {"sampler": PrioritySampler()},
    "tensordicts": lambda: {"as_tensordict": True},
    "own buffer": lambda: {"replay_buffer": ReplayBuffer(storage=LazyTensorStorage(200))},
    "own list": lambda: {
        "replay_buffer": ReplayBuffer(storage=ListStorage(200), collate_fn=torch.stack)
    },
    "all of TorchRL": lambda: {
        "collector": Collector,
        "as_tensordict": True,
        "replay_buffer": ReplayBuffer(storage=LazyTensorStorage(200)),
    },
}


class Drawn(gym.Env):
    """Observes and pays at random, and refuses an action that its latest mask forbade."""

    def __init__(self, space, masked, start):
        self.observation_space, self.action_space = SPACES[space](), spaces.Discrete(4, start=start)
        self.is_masked, self.steps = MASKED[masked], 0

    def _show(self):
        self.observation_space.seed(int(self.np_random.integers(2**31)))
        self.mask, info = np.ones(4, np.int8), {}
        if self.is_masked(self.steps, self.age):
            info["action_mask"] = self.mask = self.np_random.permutation([1, 1, 0, 0])
        return self.observation_space.sample(), info

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.age = 0
        return self._show()

    def step(self, action):
        assert self.mask[action - self.action_space.start]
        self.steps, self.age = self.steps + 1, self.age + 1
        (observation, info), ending = self._show(), self.np_random.integers(12)
        return observation, self.np_random.normal() + action, ending == 0, ending == 1, info


class Notes(gym.Wrapper):
    def __init__(self, env, rewards):
        super().__init__(env)
        self.rewards = rewards

    def step(self, action):
        self.rewards.append((result := self.env.step(action))[1])
        return result


def stored(settings, **route):
    data = lean_data(Drawn, total_env_steps=120, warmup_env_steps=24, **settings, **route)
    torch.manual_seed(0)
    model = lean_dqn(data.observation_shape, data.num_actions, optimizer=motionless)
    fit(data, model=model)
    rows = data.replay_buffer[:]
    rows = as_transition(rows, torch.float32, model.gamma)
    masks = (
        torch.ones(len(rows.reward), 4) if rows.next_action_mask is None else rows.next_action_mask
    )
    return [*rows[:6], masks.bool()]


def test_a_drawn_env(drawn_seed):
    rng, paid = random.Random(drawn_seed), []
    masked = list(MASKED)[drawn_seed % len(MASKED)]
    settings = {
        "env_kwargs": {
            "space": rng.randrange(len(SPACES)),
            "masked": masked,
            "start": rng.choice([0, -1]),
        },
        "wrappers": [*rng.choice(WRAPPERS), lambda env: Notes(env, paid)],
        "num_envs": rng.choice([1, 2]),
        "n_step": rng.choice([1, 1, 3]),
        "seed": drawn_seed,
    }
    expected = stored(settings)
    if settings["n_step"] == 1:
        assert expected[2].tolist() == pytest.approx(paid, rel=1e-6)
    for route in ROUTES.values():
        assert_same(stored(settings, **route()), expected)
