"""Learnt scales, and n-step returns that end where the policy explored."""

from functools import partial

import gymnasium as gym
import numpy as np
import pytest
import torch

from lightning_rl import DQN, EpsilonDecay, RunCheckpoints
from lightning_rl.data import StepStorage
from lightning_rl.networks.q_network import Scale
from lightning_rl.steps import Steps
from tests.helpers import fit, frozen_dqn, lean_data, lean_dqn
from tests.toy_envs import Counter


def seen(scale, rows):
    scale.learn(torch.tensor(rows, dtype=torch.float32))
    return scale.center.flatten().tolist(), scale.spread.flatten().tolist()


def test_worked_values():
    scale = Scale((4,))  # A number, a flag, and two that are constant so far
    assert seen(scale, [[298, 0, 7, 0], [302, 1, 7, 0]]) == ([300, 0, 7, 0], [2, 1, 1, 1])
    assert seen(scale, [[290, 1, 7.5, 0], [310, 1, 6.5, 0]]) == ([300, 0, 7, 0], [2, 1, 0.5, 1])
    assert seen(scale, [[280, 0, 7, 0], [320, 0, 7, 0]]) == ([300, 0, 7, 0], [20, 1, 0.5, 1])
    picture = [[[[10, 10], [10, 50]], [[0, 1], [0, 0]]]]
    assert seen(Scale((2, 2, 2)), picture) == ([20, 0], [30, 1])


def test_a_reward_scale_waits_for_the_first_reward():
    scale = Scale((), is_reward=True)
    assert seen(scale, [0, 0, 0, 0]) == ([0], [1])
    assert seen(scale, [0, 0, 0, 2**-9]) == ([0], [2**-10])


def test_other_units_give_the_same_run_in_those_units():
    """Powers of two, so that nothing rounds differently."""

    def run(length, pay):
        units = np.float32([length, 1 / length, 1, length])
        wrappers = [
            lambda env: gym.wrappers.TransformObservation(env, lambda x: x * units, None),
            lambda env: gym.wrappers.TransformReward(env, lambda reward: reward * pay),
        ]
        data = lean_data("CartPole-v1", total_env_steps=400, wrappers=wrappers, seed=0)
        torch.manual_seed(0)
        model = lean_dqn((4,), 2, scale_observations=True, scale_rewards=True, dueling=True)
        fit(data, EpsilonDecay(1, 1), RunCheckpoints(f"run{pay}"), model=model)
        stored = data.replay_buffer[:]
        q = DQN.load_from_checkpoint(f"run{pay}/last.ckpt")(stored.observation)
        return [
            q / pay,
            model.targets(stored) / pay,
            stored.observation / torch.tensor(units),
            stored.reward / pay,
        ]

    for ours, plain in zip(run(1024, 4096), run(1, 1), strict=True):
        assert torch.equal(ours, plain)


@pytest.mark.parametrize(
    ("explored", "target"), [([1, 0, 0], 5), ([0, 0, 1], 6), ([0, 1, 0], 9), ([0, 1, 1], 9)]
)
def test_watkinss_worked_values(explored, target):
    storage = StepStorage(8, n_step=3, gamma=0.5)
    zeros, never = np.zeros((3, 1, 1), np.float32), np.zeros((3, 1), bool)
    steps = Steps(zeros, never * 1, zeros, np.array([[1.0], [2], [4]]), never, never)
    storage.append(steps._replace(explored=np.array(explored, bool)[:, None]))
    assert frozen_dqn([[16, 16]], gamma=0.5).targets(storage.get([0])).item() == target


@pytest.mark.parametrize("collect", [1, 8])
def test_returns_end_before_an_action_that_was_not_the_best_legal_one(collect):
    class Forbids(Counter):
        def step(self, action):
            *result, _ = super().step(action)
            return *result, {"action_mask": [1, 1, result[0][0] % 2]}

    env = partial(Forbids, rewards=(1,) * 9, actions=3, log=(log := []))
    options = {"warmup_env_steps": 0, "env_steps_per_collect": collect, "cut_at_exploration": True}
    data = lean_data(env, total_env_steps=90, n_step=3, **options)
    fit(data, EpsilonDecay(0.6, 0.6), model=frozen_dqn([[0, 1, 2]], gamma=1))
    actions, expected = [action for _, action in log], []
    for step in range(88):
        length = 1
        while length < 3 and (age := (step + length) % 9) and actions[step + length] == 1 + age % 2:
            length += 1
        expected.append(length)
    assert data.replay_buffer[:].reward.tolist() == expected
    assert set(expected) == {1, 2, 3}
