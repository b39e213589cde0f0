"""A vector env under each of Gymnasium's vector wrappers gives the steps of the plain env."""

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import wrappers
from gymnasium.vector import AutoresetMode, SyncVectorEnv
from gymnasium.wrappers import vector

from lightning_rl.data import LeanCollector
from lightning_rl.data.collector import LateRestartCollector
from lightning_rl.envs.source import EnvSource
from lightning_rl.policies import Uniform


class Greys(gym.Env):
    """Three steps, each of which shows and pays its number."""

    observation_space = gym.spaces.Box(0, 255, (4, 4, 3), np.uint8)
    action_space = gym.spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        self.count = 0
        return np.zeros((4, 4, 3), np.uint8), {}

    def step(self, action):
        assert action in (0, 1)
        self.count += 1
        return np.full((4, 4, 3), self.count, np.uint8), self.count, self.count == 3, False, {}


def in_a_dict(env):
    space = gym.spaces.Dict(kept=env.single_observation_space)
    named = vector.VectorizeTransformObservation(
        env, wrappers.TransformObservation, func=lambda x: {"kept": x}, observation_space=space
    )
    return vector.FlattenObservation(vector.FilterObservation(named, ["kept"]))


WRAPPERS = {
    "DictInfoToList": vector.DictInfoToList,
    "RecordEpisodeStatistics": vector.RecordEpisodeStatistics,
    "both": lambda env: vector.DictInfoToList(vector.RecordEpisodeStatistics(env)),
    "TransformObservation": lambda env: vector.TransformObservation(env, np.copy),
    "FilterObservation": in_a_dict,
    "FlattenObservation": vector.FlattenObservation,
    "ResizeObservation": lambda env: vector.ResizeObservation(env, (2, 2)),
    "ReshapeObservation": lambda env: vector.ReshapeObservation(env, (16, 3)),
    "DtypeObservation": lambda env: vector.DtypeObservation(env, np.float64),
    "TransformAction": lambda env: vector.TransformAction(env, lambda action: 1 - action),
    "TransformReward": lambda env: vector.TransformReward(env, np.copy),
    "ClipReward": lambda env: vector.ClipReward(env, -1, 1),
    "NumpyToTorch": lambda env: vector.NumpyToTorch(env),
}


# Gymnasium's own conversions refuse the same-step mode.
CASES = [
    (name, mode)
    for name in WRAPPERS
    for mode in AutoresetMode
    if mode is not AutoresetMode.SAME_STEP or not name.endswith(("Observation", "Torch"))
]


@pytest.mark.parametrize(("name", "mode"), CASES)
def test_the_steps_are_those_of_the_plain_env(name, mode):
    def make():
        return WRAPPERS[name](SyncVectorEnv([Greys] * 2, autoreset_mode=mode))

    envs = EnvSource(make).make(2)
    kind = LateRestartCollector if envs.restarts_late else LeanCollector
    steps = kind(envs, Uniform(2), frames_per_batch=2, seed=0).collect(6)
    assert steps.reward[:, 0].tolist() == [1, 2, 3] * 2
    assert steps.observation.reshape(6, -1).max(1).tolist() == [0, 1, 2] * 2
    assert steps.next_observation.reshape(6, -1).max(1).tolist() == [1, 2, 3] * 2
