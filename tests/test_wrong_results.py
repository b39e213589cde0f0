"""Inputs that could give a wrong result without a word are refused, or get a warning."""

import re
import warnings
from functools import partial

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.plugins import MixedPrecision
from tensordict import TensorDict
from torchrl.collectors import Collector
from torchrl.data import Categorical, Composite, LazyTensorStorage, ReplayBuffer, Unbounded
from torchrl.envs import EnvBase

from lightning_rl import NeuralTD, ProcessDataModule
from lightning_rl.data import as_actor
from lightning_rl.envs import Ring, TabularMDP
from lightning_rl.errors import ConfigurationError, NonFiniteError
from tests.helpers import (
    AfterUpdate,
    assert_same,
    fit,
    frozen_dqn,
    lean_data,
    lean_dqn,
    make_trainer,
)
from tests.toy_envs import Counter


def short(env, **options):
    return lean_data(env, **{"total_env_steps": 80, "warmup_env_steps": 16, **options})


class Returns(Counter):
    """A `Counter` whose second step returns other things."""

    def __init__(self, space=Counter.observation_space, **changes):
        super().__init__()
        self.observation_space, self.changes = space, changes

    def reset(self, **options):
        super().reset(**options)
        return np.zeros(self.observation_space.shape, self.observation_space.dtype), {}

    def step(self, action):
        count, reward, terminated, truncated, info = super().step(action)
        seen = np.zeros(self.observation_space.shape, self.observation_space.dtype)
        usual = {"seen": seen, "reward": reward, "over": terminated, "cut": truncated, "info": info}
        return tuple((usual | (self.changes if count[0] == 2 else {})).values())


PIXELS = spaces.Box(0, 255, (1, 12, 12), np.uint8)


@pytest.mark.parametrize("collector", [None, Collector])
@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"space": PIXELS, "seen": np.full(PIXELS.shape, 0.5)}, r"Box\(0, 255, .*uint8\).* 0\.5"),
        ({"space": PIXELS, "seen": np.full(PIXELS.shape, 999)}, r"Box\(0, 255, .*uint8\).* 999"),
        ({"info": {"action_mask": [0, 0]}}, "allows no action after step 2"),
        ({"info": {"action_mask": [0, -np.inf]}}, "1 for a legal action"),
        ({"reward": np.ones(2)}, "`reward`, which must be one number"),
        ({"over": np.ones(2, bool)}, "`terminated`, which must be one number"),
    ],
    ids=["fractions", "too large", "no action", "logits", "two rewards", "two flags"],
)
def test_what_an_env_returns_is_checked(changes, message, collector):
    data = short(partial(Returns, **changes), collector=collector)
    network = torch.nn.Sequential(
        torch.nn.Flatten(), torch.nn.Linear(np.prod(data.observation_shape), 2)
    )
    with pytest.raises(ConfigurationError, match=message):
        fit(data, model=lean_dqn(data.observation_shape, 2, network=network))


def test_an_evaluation_checks_the_same():
    data = short(partial(Returns, info={"action_mask": [0, 0]}))
    with pytest.raises(ConfigurationError, match="after step 2 of an evaluation episode"):
        make_trainer().test(lean_dqn((1,), 2), data)


def test_a_policy_refuses_nan_and_a_mask_that_allows_nothing():
    model, rows = lean_dqn((4,), 2), torch.tensor([[0.0] * 4, [0, np.nan, 0, 0]])
    for use in (model.act, NeuralTD((4,)).value):
        with pytest.raises(NonFiniteError, match="The observation holds NaN"):
            use([np.nan] * 4)
    with pytest.raises(NonFiniteError, match="Row 1 "):
        make_trainer().predict(model, iter([rows]))
    with pytest.raises(NonFiniteError, match="Row 1 "):
        as_actor(model)(TensorDict(observation=rows, batch_size=2))
    with pytest.raises(ConfigurationError, match="allows no action"):
        model.act([0] * 4, action_mask=[False, False])


def warnings_of(work, pattern):
    with warnings.catch_warnings(record=True, action="always") as caught:
        work()
    return [str(each.message) for each in caught if re.search(pattern, str(each.message))]


def test_q_far_beyond_the_rewards_stops_the_run():
    def run(later_q):
        swell = AfterUpdate(lambda _, model, __: model.network.rows.data.fill_(later_q))
        fit(short(Counter, n_step=1), swell, model=frozen_dqn([[0, 0]]), log_every_n_steps=1)

    run(900)
    with pytest.raises(NonFiniteError, match=r"to 1e.06, where the rewards allow 100"):
        run(1e6)


@pytest.mark.parametrize("precision", ["bf16-true", "16-true"])
def test_true_half_precision_is_refused(precision):
    with pytest.raises(ConfigurationError, match="Use 'bf16-mixed'"):
        fit(short(Counter), precision=precision)
    with pytest.raises(ConfigurationError, match="Use 'bf16-mixed'"):
        make_trainer(precision=precision).test(lean_dqn((1,), 2), short(Counter))


def test_sequential_td_refuses_a_gradient_scaler():
    scaled = MixedPrecision("16-mixed", "cpu", torch.amp.GradScaler("cpu"))
    with pytest.raises(ConfigurationError, match="sequential=True"):
        make_trainer(plugins=[scaled]).fit(
            NeuralTD((3,), sequential=True), ProcessDataModule(Ring(), total_env_steps=9)
        )


def test_a_checkpoint_after_each_validation_is_allowed():
    saver = ModelCheckpoint(monitor="val/return", mode="max", save_on_train_epoch_end=False)
    fit(short(Counter), saver, val_check_interval=2)
    assert saver.best_model_score == 3


class SeedsTorch(EnvBase):
    def __init__(self):
        super().__init__()
        self.observation_spec = Composite(observation=Unbounded((1,)))
        self.action_spec, self.reward_spec = Categorical(2), Unbounded((1,))

    def _set_seed(self, seed):
        torch.manual_seed(seed)

    def _reset(self, tensordict):
        return TensorDict(observation=torch.rand(1))

    def _step(self, tensordict):
        return TensorDict(observation=torch.rand(1), reward=torch.rand(1), done=torch.rand(1) < 0.2)


class DrawsFromNumPy(Counter):
    def step(self, action):
        observation, _, *rest = super().step(action)
        return observation, np.random.random(), *rest


def rewards(env, seed, **options):
    np.random.seed(0)
    fit(data := short(env, seed=seed, val_episodes=2), model=frozen_dqn([[0, 0]]), **options)
    return data.replay_buffer[:].reward


def test_a_torchrl_env_that_seeds_torch_follows_the_data_seed():
    assert_same(rewards(SeedsTorch, 1), rewards(SeedsTorch, 1))
    assert not torch.equal(rewards(SeedsTorch, 1), rewards(SeedsTorch, 2))


@pytest.mark.parametrize("env", [SeedsTorch, DrawsFromNumPy])
def test_validating_leaves_the_training_data_alone(env):
    assert_same(rewards(env, 1, val_check_interval=2), rewards(env, 1))


def test_a_second_fit_says_that_the_buffer_is_not_empty(capsys):
    data = short(Counter, n_step=1, replay_buffer=ReplayBuffer(storage=LazyTensorStorage(500)))
    fit(data)
    assert "already holds" not in capsys.readouterr().out
    fit(data)
    assert capsys.readouterr().out.count("already holds 80 transitions") == 1


def test_an_atari_ids_own_options_are_honoured_or_refused(monkeypatch):
    def register(name, **options):
        spec = gym.envs.registration.EnvSpec(
            name, "ale_py.env:AtariEnv", kwargs={"game": "pong", **options}
        )
        monkeypatch.setitem(gym.registry, name, spec)
        return name

    assert short(register("ALE/Wide-v0", full_action_space=True)).num_actions == 18
    brief = short(register("Brief-v0", max_num_frames_per_episode=200), test_episodes=1)
    model = lean_dqn(brief.observation_shape, brief.num_actions)
    assert make_trainer().test(model, brief, verbose=False)[0]["test/episode_length"] <= 50
    with pytest.raises(ConfigurationError, match="mode=1"):
        short(register("ALE/Doubles-v0", mode=1))


def test_a_transition_table_may_count_from_anywhere():
    class Corridor(gym.Env):
        observation_space, action_space = spaces.Discrete(3, start=5), spaces.Discrete(2, start=-1)

        def __init__(self):
            self.initial_state_distrib = np.array([1.0, 0, 0])
            self.P = {
                state: {
                    -1: [(1.0, state, 0.0, False)],
                    0: [(1.0, min(state + 1, 7), float(state == 6), state >= 6)],
                }
                for state in (5, 6, 7)
            }

    assert TabularMDP.from_env(Corridor()).optimal_q(0.5)[:2].tolist() == [[0.25, 0.5], [0.5, 1.0]]
