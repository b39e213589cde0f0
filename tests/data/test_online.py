from collections import Counter as Tally
from functools import partial

import gymnasium as gym
import lightning as L
import numpy as np
import pytest
import torch
from gymnasium.envs.registration import EnvSpec
from gymnasium.spaces import Box
from torchrl.data import LazyTensorStorage, ReplayBuffer

from lightning_rl import EpsilonDecay
from lightning_rl.errors import ConfigurationError, LightningRLError, NonFiniteError
from tests.helpers import (
    AfterUpdate,
    assert_same,
    batches_of,
    fit,
    frozen_dqn,
    lean_data,
    lean_dqn,
    read_scalars,
)
from tests.toy_envs import BreaksAt, Counter, Masked, Stamped

STORAGE_MODES = {
    "ram": dict,
    "disk": lambda: {"buffer_dir": "frames"},
    "device": lambda: {"buffer_on_device": True},
    "own": lambda: {"replay_buffer": ReplayBuffer(storage=LazyTensorStorage(1000))},
}


def targets_from_the_start(data, model):
    """The targets of all sampled transitions that begin an episode."""
    watch = AfterUpdate(lambda _, m, batch: m.targets(batch)[batch.observation[:, 0] == 0])
    fit(data, watch, model=model)
    return set(torch.cat(watch.seen).tolist())


@pytest.mark.parametrize("mode", STORAGE_MODES)
@pytest.mark.parametrize(("ending", "expected"), [("truncated", 5.5), ("terminated", 1.0)])
def test_a_time_limit_bootstraps_from_the_final_observation(mode, ending, expected):
    env = partial(Counter, [1], ending)
    data = lean_data(env, total_env_steps=40, **STORAGE_MODES[mode]())
    assert targets_from_the_start(data, frozen_dqn([[100, 0], [5, 0]], gamma=0.9)) == {expected}


@pytest.mark.parametrize("mode", ["ram", "own"])
@pytest.mark.parametrize("per_collect", [1, 2, 7])
@pytest.mark.parametrize(
    ("rewards", "ending", "expected"),
    [([1, 2, 3, 9], "terminated", 3.75), ([1, 2], "truncated", 4.0), ([1, 2], "terminated", 2.0)],
)
def test_n_step_targets_ignore_the_collection_size(mode, per_collect, rewards, ending, expected):
    data = lean_data(
        partial(Counter, rewards, ending),
        total_env_steps=30,
        n_step=3,
        warmup_env_steps=0,
        env_steps_per_collect=per_collect,
        **STORAGE_MODES[mode](),
    )
    assert targets_from_the_start(data, frozen_dqn([[8, 0]], gamma=0.5)) == {expected}


def test_rewards_are_clipped_step_by_step_and_scores_are_not():
    env = partial(Counter, [4, 7])
    data = lean_data(env, total_env_steps=40, n_step=2, clip_rewards=True)
    model = frozen_dqn([[0, 0]], gamma=1.0)
    assert targets_from_the_start(data, model) == {2.0}
    assert model.trainer.callback_metrics["train/return"] == 11


@pytest.mark.parametrize("num_envs", [1, 3])
def test_no_transition_crosses_the_end_of_an_episode(num_envs):
    data = lean_data(Counter, total_env_steps=90, num_envs=num_envs, n_step=1)
    fit(data)
    stored = data.replay_buffer[:]
    pairs = zip(
        stored.observation[:, 0].tolist(), stored.next_observation[:, 0].tolist(), strict=True
    )
    assert Tally(pairs) == {(0, 1): 30, (1, 2): 30, (2, 3): 30}


def test_the_budget_is_exact_and_evaluation_has_envs_of_its_own(tmp_path):
    log = []
    data = lean_data(
        lambda: Counter(log=log), total_env_steps=1000, env_steps_per_collect=7, warmup_env_steps=50
    )
    logger = L.pytorch.loggers.TensorBoardLogger(tmp_path, name="", version="")
    model = fit(data, val_check_interval=0.25, logger=logger)
    assert Tally(env for env, _ in log)[data.collector.envs.envs[0]] == 1000 == data.env_steps
    assert model.trainer.global_step == 136  # 950 / 7, rounded up
    scalars = read_scalars(tmp_path)
    assert [scalars[tag][-1] for tag in ("train/return", "val/return")] == [(1000, 3), (1000, 3)]
    assert len(scalars["val/return"]) == 4


@pytest.mark.parametrize(("num_envs", "env_steps", "updates"), [(3, 102, 39), (16, 112, 42)])
def test_the_replay_ratio_holds_for_any_number_of_envs(num_envs, env_steps, updates):
    data = lean_data(
        Counter,
        total_env_steps=100,
        num_envs=num_envs,
        warmup_env_steps=0,
        env_steps_per_collect=8,
        updates_per_collect=3,
        n_step=1,
    )
    assert (fit(data).trainer.global_step, data.env_steps) == (updates, env_steps)


def test_one_seed_gives_one_run():
    def weights(seed):
        torch.manual_seed(0)
        return fit(lean_data("CartPole-v1", total_env_steps=300, seed=seed)).state_dict()

    assert_same(weights(1), weights(1))
    with pytest.raises(AssertionError):
        assert_same(weights(1), weights(2))


def test_the_warm_up_is_uniform_whatever_epsilon_is():
    data = lean_data(Counter, total_env_steps=1008, warmup_env_steps=1000, n_step=1)
    fit(data, EpsilonDecay(0, 0), model=frozen_dqn([[1, 0]]))
    actions = data.replay_buffer[:].action
    assert 450 < actions[:1000].sum() < 550
    assert actions[1000:].sum() == 0


def test_each_env_tosses_its_own_coin():
    env = partial(Counter, actions=1000)
    data = lean_data(
        env,
        total_env_steps=2000,
        num_envs=200,
        env_steps_per_collect=200,
        warmup_env_steps=0,
        n_step=1,
    )
    fit(data, EpsilonDecay(0.5, 0.5), model=frozen_dqn([[1] + [0] * 999]))
    explored = (data.replay_buffer[:].action != 0).view(10, 200).float().mean(dim=1)
    assert ((explored - 0.5).abs() < 0.12).all()


def test_actions_reach_the_env_with_their_offset():
    log = []
    data = lean_data(lambda: Counter(actions=3, start=-1, log=log), total_env_steps=100)
    model = fit(data, EpsilonDecay(1, 1), model=frozen_dqn([[1, 0, 0]]))
    assert {action for _, action in log} == {-1, 0, 1}
    assert model.act([0.0]) == -1


def test_a_masked_action_is_never_taken_nor_bootstrapped_from():
    data = lean_data(Masked, total_env_steps=200, n_step=1)
    watch = AfterUpdate(lambda _, model, batch: model.targets(batch))
    model = frozen_dqn([[1, 100, 3]], gamma=1.0)
    fit(data, watch, EpsilonDecay(1, 0, env_steps=150), model=model, val_check_interval=0.5)
    assert set(torch.cat(watch.seen).tolist()) == {4.0, 1.0}
    assert model.act([0], action_mask=[1, 0, 1]) == 2


def test_gymnasium_frame_stacks_are_stored_once_and_come_back_whole():
    stack = {
        "class_path": "gymnasium.wrappers.FrameStackObservation",
        "init_args": {"stack_size": 3},
    }
    copied = partial(gym.wrappers.TransformObservation, func=np.copy, observation_space=None)
    data = lean_data(
        partial(Counter, [1] * 5), wrappers=[copied, stack], total_env_steps=20, n_step=1
    )
    fit(data)
    assert data.replay_buffer.storage.frame_stack == 3
    stacks = data.replay_buffer[:6].observation[..., 0].tolist()
    assert stacks == [[0, 0, 0], [0, 0, 1], [0, 1, 2], [1, 2, 3], [2, 3, 4], [0, 0, 0]]


@pytest.mark.parametrize("what", ["reward", "observation"])
def test_a_nan_from_the_env_stops_the_run_at_its_step(what):
    data = lean_data(partial(BreaksAt, 137, what), total_env_steps=500)
    with pytest.raises(NonFiniteError, match=f"{what} at env step 137\\."):
        fit(data)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"env": "CartPol-v1"}, "Did you mean 'CartPole-v1'"),
        ({"env": "nowhere:Thing-v0"}, "nowhere cannot be imported"),
        ({"env": gym.make("CartPole-v1")}, "callable that returns a new env"),
        ({"env_kwargs": {"colour": 1}}, "colour"),
        ({"num_envs": 10**9}, "num_envs"),
        ({"batch_size": 0}, "batch_size must be a whole number of at least 1"),
        ({"n_step": 1.5}, "n_step"),
        ({"warmup_env_steps": 100}, "Raise the budget or shorten the warm-up"),
        ({"buffer_size": 10**13}, r"needs 480,000.0 GB .*\n.*keep the buffer on disk"),
        ({"buffer_size": 10**13, "buffer_dir": "frames"}, "are free in frames"),
    ],
)
def test_bad_settings_are_refused_before_training(options, message):
    with pytest.raises(ConfigurationError, match=message):
        fit(lean_data(**{"env": "CartPole-v1", "total_env_steps": 100, **options}))


def test_a_model_for_another_env_is_refused():
    with pytest.raises(ConfigurationError, match=r"built for \(4,\) and 3"):
        fit(lean_data("CartPole-v1", total_env_steps=100), model=lean_dqn((4,), 3))


def test_numpy_integers_and_whole_floats_are_counts():
    data = lean_data(Counter, total_env_steps=1e2, batch_size=np.int64(4))
    assert (data.total_env_steps, type(data.batch_size)) == (100, int)


def test_a_buffer_of_no_size_keeps_a_whole_collection():
    options = {"num_envs": 16, "env_steps_per_collect": 8, "buffer_size": None, "batch_size": None}
    data = lean_data(Stamped, total_env_steps=64, warmup_env_steps=0, n_step=1, **options)
    assert [len(batch.observation.unique(dim=0)) for batch in batches_of(data)] == [16] * 8


def stacked():
    return gym.wrappers.FrameStackObservation(gym.make("CartPole-v1"), 3)


class Twice(gym.Wrapper):
    def step(self, action):
        result = self.env.step(action)
        return result if result[2] or result[3] else self.env.step(action)


@pytest.mark.parametrize(
    ("wrapper", "stack"),
    [
        (partial(gym.wrappers.TimeLimit, max_episode_steps=7), 3),
        (gym.wrappers.RecordEpisodeStatistics, 3),
        (partial(gym.wrappers.ClipReward, max_reward=0.5), 3),
        (
            partial(
                gym.wrappers.TransformObservation,
                func=np.cumsum,
                observation_space=Box(-99, 99, (12,)),
            ),
            1,
        ),
        (Twice, 1),
    ],
)
def test_a_frame_stack_is_found_under_wrappers_that_pass_it_on(wrapper, stack, monkeypatch):
    monkeypatch.setitem(
        gym.registry, "Stacked-v0", EnvSpec("Stacked-v0", stacked, max_episode_steps=9)
    )

    def stored(*wrappers):
        options = {"total_env_steps": 100, "warmup_env_steps": 90, "seed": 0}
        data = lean_data("Stacked-v0", wrappers=wrappers, **options)
        fit(data, EpsilonDecay(1, 1))
        return data.replay_buffer.storage.frame_stack, data.replay_buffer[:][:6]

    opaque = partial(gym.wrappers.TransformObservation, func=np.copy, observation_space=None)
    assert_same(stored(wrapper), (stack, stored(wrapper, opaque)[1]))


def test_the_buffer_and_the_collector_work_or_name_the_cause():
    data = lean_data(Counter, total_env_steps=20, n_step=1)
    for name in ("replay_buffer", "collector", "episode_scores", "policy_starts_at"):
        with pytest.raises(LightningRLError, match="made by a fit"):
            getattr(data, name)
    model = fit(data)
    assert_same(data.replay_buffer[-1], data.replay_buffer[19])
    assert data.replay_buffer[[-2, -20]].observation.tolist() == [[0], [0]]
    with pytest.raises(IndexError, match="holds 20"):
        data.replay_buffer[-21]
    data.collector.update_policy_weights_()
    with pytest.raises(ConfigurationError, match="module's own network"):
        data.collector.update_policy_weights_(model.state_dict())


def test_the_replay_ratio_may_be_set_after_construction():
    data = lean_data(Counter, total_env_steps=40, warmup_env_steps=0, n_step=1)
    data.env_steps_per_collect, data.updates_per_collect = 10, 3
    assert fit(data).global_step == 12


def test_the_warm_up_holds_each_envs_action_and_then_lets_go():
    sizes = {"total_env_steps": 208, "warmup_env_steps": 200, "num_envs": 2, "n_step": 1}
    fit(data := lean_data("MountainCar-v0", **sizes, warmup_hold=10))
    spells = data.replay_buffer[:200].action.view(10, 10, 2)
    assert (spells == spells[:, :1]).all()
    assert spells.unique().tolist() == [0, 1, 2]
    assert (spells[..., 0] != spells[..., 1]).any()
