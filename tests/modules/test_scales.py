"""Learnt scales, and n-step returns that end where the policy explored."""

from functools import partial

import gymnasium as gym
import lightning as L
import numpy as np
import pytest
import torch
from torch import nn

from lightning_rl import DQN, PQN, EpsilonDecay, OnlineDataModule, RolloutDataModule, RunCheckpoints
from lightning_rl.data import StepStorage
from lightning_rl.distributions import ImplicitQuantiles, Quantiles
from lightning_rl.networks import MLP
from lightning_rl.networks.scales import ObservationScale, RewardScale
from lightning_rl.steps import Steps
from tests.helpers import (
    AfterUpdate,
    fit,
    frozen_dqn,
    lean_data,
    lean_dqn,
    make_trainer,
    motionless,
)
from tests.toy_envs import Counter


def seen(scale, rows):
    scale.learn(torch.tensor(rows, dtype=torch.float32))
    return scale.center.flatten().tolist(), scale.gain.flatten().tolist()


def test_worked_values():
    scale = ObservationScale((4,))  # A number, a flag, and two that are constant so far
    first = [[300, 0, 7, 0], [298, 1, 7, 0], [302, 0, 7, 0], [298, 0, 7, 0], [302, 1, 7, 0]]
    first += [[298, 0, 7, 0], [302, 1, 7, 0], [9999, 9999, 7, 0]]
    assert seen(scale, first) == ([300, 0, 7, 0], pytest.approx([3**-0.5, 1, 0, 0]))
    later = [[0, 1, 7.5, 0], [900, 1, 6.5, 0]]
    assert seen(scale, later) == ([300, 0, 7, 0], pytest.approx([3**-0.5, 1, 6**0.5, 0]))
    # Beyond 4, a scaled number z becomes 4·(1 + ln(z / 4)).
    far = scale(torch.tensor([[300, 4 * np.e, -3e38, 5.0]]))[0].tolist()
    assert far == pytest.approx([0, 8, -4 * (1 + np.log(1e12)), 0])


def test_each_channel_of_a_picture_is_scaled_by_its_range():
    picture = [[[[10, 10], [10, 70]], [[0, 1], [0, 0]]]]
    assert seen(ObservationScale((2, 2, 2)), picture) == ([17.5, 0], pytest.approx([1 / 52.5, 1]))


def test_a_grid_is_scaled_at_once_and_its_constant_cells_like_the_others():
    scale = ObservationScale((1, 2))
    assert seen(scale, [[[10, 7]], [[40, 7]]]) == ([20, 7], pytest.approx([1 / 15] * 2))
    assert scale.is_settled


@pytest.mark.parametrize("rows", [[0] * 99 + [9999], [0] * 254 + [9999, -9999], [0] * 15 + [9999]])
def test_an_error_code_in_a_constant_does_not_become_its_scale(rows):
    scale, rows = ObservationScale((1,)), [[each] for each in rows]
    assert [seen(scale, rows)[1] for _ in range(8)] == [[0]] * 7 + [[1]]


def test_a_unit_of_reward_follows_a_lasting_change_and_no_outlier():
    scale = RewardScale()

    def units(rewards, batches):
        for _ in range(batches):
            yield scale.spread.mul_(scale.learn(torch.tensor(rewards))).item()

    assert [*units([2.0] * 100, 4), *units([2.0] * 99 + [1e5], 1)] == [2] * 5
    assert [*units([2.0] * 100, 64), *units([2000.0] * 100, 4)] == [2] * 67 + [2048]
    assert [*units([2.0] * 100, 64)] == [2048] * 63 + [2]


def test_a_rare_goal_sets_the_unit_and_not_a_small_cost_of_each_step():
    scale, costs = RewardScale(), [-0.001] * 100
    for number in range(50):
        scale.spread.mul_(scale.learn(torch.tensor(costs if number % 10 else [*costs[1:], 100])))
    assert 5 < scale.spread < 20  # The root mean square of a batch with a goal is 10.


class Signs(gym.Env):
    """One decision, which pays if it is the sign of the first number. A twist sets in later."""

    observation_space = gym.spaces.Box(-np.inf, np.inf, (3,), np.float32)
    action_space = gym.spaces.Discrete(2)

    def __init__(self, *, after=0, pay=(1, 1), code_rate=0.0, cue=(1, 1), one_code=False):
        self.after, self.pay, self.cue, self.steps = after, pay, cue, 0
        self.code_rate, self.one_code = code_rate, one_code

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.state = self.np_random.normal(size=3)
        shown = self.state * [self.cue[self.steps >= self.after], 1, 1]
        is_the_one = self.one_code and self.steps == self.after
        if self.np_random.random() < self.code_rate or is_the_one:
            shown[:] = 1e5
        return shown.astype(np.float32), {}

    def step(self, action):
        self.steps += 1
        pay = self.pay[self.steps > self.after] * float(action == (self.state[0] > 0))
        return np.zeros(3, np.float32), pay, True, False, {}


class SignsInADict(gym.ObservationWrapper):
    def __init__(self, **twist):
        super().__init__(Signs(**twist))
        boxes = [gym.spaces.Box(-np.inf, np.inf, (size,), np.float32) for size in (2, 1)]
        self.observation_space = gym.spaces.Dict(dict(zip("ab", boxes, strict=True)))

    def observation(self, observation):
        return {"a": observation[1:], "b": observation[:1]}


def accuracy(**twist):
    L.seed_everything(0, verbose=False)
    counts = {"total_env_steps": 6000, "updates_per_collect": 1}
    data = OnlineDataModule(partial(Signs, **twist), **counts)
    make_trainer().fit(model := DQN((3,), 2), data)
    states = np.random.default_rng(1).normal(size=(2000, 3)) * [twist.get("cue", (1, 1))[1], 1, 1]
    return np.mean(model.act_batch(states) == (states[:, 0] > 0))


@pytest.mark.parametrize(
    "twist",
    [
        {"code_rate": 1 / 500},
        {"after": 600, "one_code": True},
        {"after": 200, "cue": (0, 1e-4)},
        {"after": 200, "cue": (0, 1e4), "code_rate": 1 / 500},
        {"after": 200, "pay": (1, 1000)},
        {"after": 200, "pay": (0, 1e-4)},
    ],
    ids=str,
)
@pytest.mark.slow
def test_odd_numbers_cost_no_accuracy(twist):
    assert accuracy(**twist) > 0.98


def test_a_bonus_in_the_targets_is_learnt_where_the_env_pays_nothing():
    def with_bonus(batch, discount, online, frozen):
        return batch.reward + 0.1

    data = OnlineDataModule(partial(Signs, pay=(0, 0)), total_env_steps=2000, updates_per_collect=4)
    make_trainer().fit(model := DQN((3,), 2, target_rule=with_bonus), data)
    assert model(torch.zeros(1, 3))[0].tolist() == pytest.approx([0.1, 0.1], abs=0.03)


def own_network(shape, outputs):
    return nn.Sequential(nn.Linear(3, 8), nn.Tanh(), nn.Linear(8, outputs))


@pytest.mark.parametrize(
    ("module", "env", "pay", "options"),
    [
        (DQN, Signs, (1, 1000), {}),
        (DQN, SignsInADict, (0, 0.001), {}),
        (DQN, Signs, (1000, 1), {"network": MLP, "noisy_std": 0.5}),
        (DQN, Signs, (1, 1000), {"network": own_network, "distribution": Quantiles}),
        (DQN, Signs, (1, 1000), {"distribution": ImplicitQuantiles}),
        (PQN, Signs, (1, 1000), {}),
        (PQN, SignsInADict, (1, 1000), {"memory_size": 8}),
    ],
)
def test_no_change_of_scale_alters_an_output(module, env, pay, options, monkeypatch):
    monkeypatch.setattr("lightning_rl.networks.scales._BATCHES_KEPT", 4)
    env, budget = partial(env, after=40, pay=pay, cue=(0, 50)), {"total_env_steps": 1280}
    if module is DQN:
        counts = {"updates_per_collect": 1, "batch_size": 32, "buffer_size": 64}
        data = OnlineDataModule(env, warmup_env_steps=64, **counts, **budget)
    else:
        data = RolloutDataModule(env, num_envs=8, rollout_steps=8, epochs=1, **budget)
    model = module(data.observation_shape, 2, optimizer=motionless, **options)
    model.set_spaces(data.spaces.description)
    space = env().observation_space
    space.seed(0)
    states = torch.tensor(np.vstack([model.encode(space.sample()) for _ in range(20)]))

    @torch.no_grad()
    def observe(*_):
        network, has_memory = model.network, "memory_size" in options
        both = network, getattr(model, "target_network", network)
        outputs = [each(states)[0] if has_memory else each(states) for each in both]
        gains = [each.gain for each in network.modules() if isinstance(each, ObservationScale)]
        return torch.stack(outputs), network.reward_scale.spread.item(), torch.cat(gains).all()

    make_trainer(watch := AfterUpdate(observe)).fit(model, data)
    (first, unit, has_all), *_, (_, last_unit, has_all_at_last) = watch.seen
    assert abs(np.log(last_unit / unit)) > 5
    assert (has_all, has_all_at_last) == (False, True)
    for outputs, *_ in watch.seen:
        assert (outputs - first).abs().max() <= 1e-5 * first.abs().max()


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
