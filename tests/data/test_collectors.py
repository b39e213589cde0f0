from functools import partial

import pytest
import torch
from torchrl.collectors import BaseCollector, Collector, MultiAsyncCollector, MultiSyncCollector
from torchrl.data import LazyTensorStorage, ReplayBuffer
from torchrl.envs import GymEnv, GymWrapper, SerialEnv, StepCounter, TransformedEnv

from lightning_rl import EpsilonDecay, Transition
from lightning_rl.data import LeanCollector
from lightning_rl.envs.source import EnvSource
from lightning_rl.errors import ConfigurationError
from lightning_rl.policies import Uniform
from tests.helpers import AfterUpdate, assert_same, fit, frozen_dqn, lean_data, lean_dqn, motionless
from tests.toy_envs import Counter, Masked

FIELDS = Transition._fields[:6]


def collected(env="CartPole-v1", epsilon=0.0, warmup=0, **options):
    torch.manual_seed(0)
    data = lean_data(
        env, total_env_steps=200, num_envs=2, n_step=3, warmup_env_steps=warmup, seed=0, **options
    )
    model = lean_dqn(data.observation_shape, data.num_actions, optimizer=motionless)
    fit(data, EpsilonDecay(epsilon, epsilon), model=model)
    assert isinstance(data.collector, options.get("collector", BaseCollector))
    assert isinstance(data.replay_buffer, ReplayBuffer)
    stored = model.transitions(data.replay_buffer[:])
    return [getattr(stored, name) for name in FIELDS]


@pytest.mark.parametrize("env", ["CartPole-v1", Masked, partial(Counter, ending="truncated")])
def test_the_stock_collector_delivers_the_same_transitions(env):
    options = {"env": env, "epsilon": 0.5, "warmup": 20}
    assert_same(collected(collector=Collector, **options), collected(**options))


@pytest.mark.slow
def test_workers_deliver_the_same_transitions():
    assert_same(collected(collector=MultiSyncCollector), collected())


def test_a_buffer_of_ones_own_gets_the_same_transitions():
    own = ReplayBuffer(storage=LazyTensorStorage(500))
    assert_same(collected(replay_buffer=own, epsilon=0.5), collected(epsilon=0.5))


def wrapped(categorical):
    return GymWrapper(Counter([1, 2, 3, 4]), categorical_action_encoding=categorical)


@pytest.mark.parametrize("collector", [LeanCollector, Collector])
@pytest.mark.parametrize(
    "env",
    [partial(wrapped, True), partial(wrapped, False), lambda: SerialEnv(2, partial(wrapped, True))],
)
def test_a_torchrl_env_delivers_the_same_transitions(collector, env):
    expected = collected(partial(Counter, [1, 2, 3, 4]), epsilon=0.5)
    assert_same(collected(env, epsilon=0.5, collector=collector), expected)


def test_a_torchrl_time_limit_is_not_a_termination():
    *_, terminated, discount = collected(
        lambda: TransformedEnv(GymEnv("CartPole-v1"), StepCounter(4))
    )
    assert not terminated.any()
    assert discount.unique().tolist() == pytest.approx([0.99**3, 0.99**2, 0.99])


@pytest.mark.parametrize(
    "collector", [None, Collector, pytest.param(MultiSyncCollector, marks=pytest.mark.slow)]
)
def test_the_next_collection_uses_new_weights_and_new_epsilon(collector):
    def change(trainer, model, batch):
        if trainer.global_step == 1:
            model.network.rows.data.neg_()
        if trainer.global_step == 2:
            model.epsilon = 1.0

    data = lean_data(
        Counter,
        total_env_steps=120,
        num_envs=2,
        warmup_env_steps=0,
        env_steps_per_collect=40,
        n_step=1,
        collector=collector,
    )
    model = frozen_dqn([[1, 0]])
    model.epsilon = 0.0
    fit(data, AfterUpdate(change), model=model)
    first, second, third = data.replay_buffer[:].action.view(3, 20, 2)
    assert (first == 0).all()
    assert (second == 1).all()
    assert 8 < third.sum() < 32
    assert not torch.equal(third[:, 0], third[:, 1])


def test_the_lean_collector_yields_torchrl_batches():
    collector = LeanCollector(EnvSource(Counter).make(2), Uniform(2), frames_per_batch=8, seed=0)
    batch = next(iter(collector))
    assert batch.shape == (2, 4)
    assert batch["observation"][0, :, 0].tolist() == [0, 1, 2, 0]
    assert batch["next", "observation"][0, :, 0].tolist() == [1, 2, 3, 1]
    assert batch["next", "done"][0, :, 0].tolist() == [False, False, True, False]


def test_a_collector_that_mixes_the_order_is_refused():
    with pytest.raises(ConfigurationError, match="steps in order"):
        lean_data(Counter, total_env_steps=10, collector=MultiAsyncCollector)
