"""Our policies in TorchRL's envs and collectors, and a user's own collector in our datamodule."""

from functools import partial

import gymnasium as gym
import lightning as L
import pytest
import torch
from gymnasium import spaces
from tensordict import TensorDict
from tensordict.nn import TensorDictModule, TensorDictSequential
from torchrl.collectors import Collector, MultiSyncCollector
from torchrl.envs import GymEnv, GymWrapper, SerialEnv, StepCounter, TransformedEnv
from torchrl.modules import EGreedyModule, QValueActor

from lightning_rl import NeuralTD
from lightning_rl.data import as_actor
from lightning_rl.envs import describe_spaces
from lightning_rl.errors import ConfigurationError
from tests.helpers import (
    Table,
    assert_same,
    fit,
    frozen_dqn,
    lean_data,
    lean_dqn,
    make_trainer,
    motionless,
)
from tests.toy_envs import Counter, Stamped


def met(env):
    """A DQN that knows the env's spaces."""
    return fit(lean_data(env, total_env_steps=20))


def balancing():
    """Pushes towards the side to which the pole is falling."""
    network = torch.nn.Linear(4, 2, bias=False)
    network.weight.data = torch.tensor([[0.0, 0, -1, -1], [0, 0, 1, 1]])
    return lean_dqn((4,), 2, network=network)


@pytest.mark.parametrize("categorical", [False, True])
@pytest.mark.parametrize("batched", [False, True])
@pytest.mark.parametrize("collects", [False, True])
def test_the_actor_plays_greedily_in_the_envs_own_encoding(categorical, batched, collects):
    make = partial(GymEnv, "CartPole-v1", categorical_action_encoding=categorical)
    env, model = SerialEnv(2, make) if batched else make(), balancing()
    env.set_seed(0)
    actor = as_actor(model)
    assert isinstance(actor, TensorDictModule)
    if collects:
        steps = next(iter(Collector(env, actor, frames_per_batch=60 * (1 + batched))))
    else:
        steps = env.rollout(60, actor)
    assert steps.shape == ((2, 60) if batched else (60,))
    assert not steps["next", "done"].any()  # Always pushing one way falls within a dozen steps.
    action = steps["action"] if categorical else steps["action"].argmax(-1)
    assert torch.equal(action, model(steps["observation"].reshape(-1, 4)).argmax(1).view_as(action))


class Dice(gym.Env):
    observation_space = spaces.Dict(red=spaces.Discrete(6), blue=spaces.Discrete(6))
    action_space = spaces.Discrete(9)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return self.step(0)[0], {}

    def step(self, action):
        red, blue = self.np_random.integers(6, size=2)
        return {"red": red, "blue": blue}, 0.0, False, False, {}


@pytest.mark.parametrize("categorical", [False, True])
@pytest.mark.parametrize("make", [partial(gym.make, "FrozenLake-v1"), Dice])
def test_the_actor_reads_discrete_and_dict_observations(make, categorical):
    model, env = met(make), GymWrapper(make(), categorical_action_encoding=categorical)
    env.set_seed(0)
    steps = env.rollout(20, as_actor(model), break_when_any_done=False)
    for step in steps.select("observation", "red", "blue", "action", strict=False):
        index = {key: int(entry if categorical else entry.argmax()) for key, entry in step.items()}
        assert index["action"] == model.act(index.get("observation", index))


def test_the_actor_joins_the_entries_that_it_was_trained_on():
    def make():
        return TransformedEnv(GymWrapper(Dice()), StepCounter(5))

    model = met(make)
    steps = make().rollout(5, as_actor(model))
    seen = {"0": steps["red"], "1": steps["blue"], "2": steps["step_count"]}
    assert torch.equal(steps["action"].argmax(1), model(seen).argmax(1))


def test_the_actor_obeys_a_mask_and_follows_the_weights():
    model = frozen_dqn([[1, 9, 3]])
    actor, state = as_actor(model), TensorDict(observation=torch.zeros(1))
    assert actor(state)["action"] == 1
    assert actor(state.set("action_mask", torch.tensor([True, False, True])))["action"] == 2
    model.network.rows.data[0, 0] = 5
    assert actor(state)["action"] == 0


def stamped_env(seed=0):
    env = GymWrapper(Stamped())
    env.set_seed(seed)
    return env


def fit_on(collector, model=None, *callbacks, **options):
    data = lean_data(Stamped, total_env_steps=60, collector=collector, n_step=1, **options)
    fit(data, *callbacks, model=model)
    return data


@pytest.mark.parametrize("frames_per_batch", [1, 7, 100])
def test_a_users_collector_fills_the_replay_with_its_own_steps(frames_per_batch):
    model = lean_dqn((2,), 2, network=Table([[0, 1]]), optimizer=motionless)
    collector = Collector(stamped_env(), as_actor(model), frames_per_batch=frames_per_batch)
    data = fit_on(collector, model)
    expected = stamped_env().rollout(60, as_actor(model), break_when_any_done=False)
    after, batch = expected["next"], data.replay_buffer[:]
    assert (data.collector, data.env_steps) == (collector, 60)
    assert_same(batch[:2], (expected["observation"], torch.ones(60, dtype=torch.long)))
    assert_same(
        batch[2:5], (after["reward"][:, 0], after["observation"], after["terminated"][:, 0])
    )
    assert next(iter(collector)).numel() == frames_per_batch  # It is still its owner's to use.


@pytest.mark.slow
def test_a_users_workers_get_the_new_weights():
    model = lean_dqn(
        (2,), 2, network=torch.nn.Linear(2, 2), optimizer=partial(torch.optim.SGD, lr=0)
    )
    model.network.weight.data.zero_()
    model.network.bias.data = torch.tensor([1.0, 0])
    envs = [partial(stamped_env, seed) for seed in (0, 1)]
    collector = MultiSyncCollector(envs, as_actor(model), frames_per_batch=8, cat_results="stack")

    class Swap(L.Callback):
        def on_train_batch_end(self, trainer, *_):
            model.network.bias.data.copy_(torch.tensor([0.0, 1]))

    try:
        data = fit_on(collector, model, Swap(), num_envs=2, warmup_env_steps=0)
    finally:
        collector.shutdown()
    assert data.replay_buffer[:].action.tolist() == [0] * 8 + [1] * 52


def test_a_users_collector_explores_by_its_own_policy():
    model, env = lean_dqn((2,), 2), stamped_env()
    policy = TensorDictSequential(as_actor(model), EGreedyModule(env.action_spec, 1.0, 1.0))
    data = fit_on(Collector(env, policy, frames_per_batch=4), model)
    assert 15 < data.replay_buffer[:].action.sum() < 45


@pytest.mark.parametrize(
    ("env", "options", "message"),
    [
        (stamped_env, {"total_frames": 8}, "total_frames=-1"),
        (stamped_env, {"reset_at_each_iter": True}, "does not start where"),
        (lambda: SerialEnv(2, stamped_env), {}, "num_envs is 1. Set it to 2"),
        (lambda: GymEnv("CartPole-v1"), {}, "does not fit the observation space"),
    ],
)
def test_a_collector_that_would_spoil_the_replay_is_refused(env, options, message):
    with pytest.raises(ConfigurationError, match=message):
        fit_on(Collector(env(), frames_per_batch=4, **options))


def test_a_torchrl_actor_can_be_the_policy_to_evaluate():
    network = frozen_dqn([[0, 1, 0]]).network
    actor = QValueActor(network, in_keys=["observation"], action_space="one_hot")
    data = lean_data(partial(Counter, actions=3), total_env_steps=20, policy=actor)
    make_trainer().fit(NeuralTD((1,), network=torch.nn.Linear(1, 1), step_size=0.01), data)
    assert data.replay_buffer[:].action.unique().tolist() == [1]


def test_an_untrained_actor_is_told_the_spaces():
    model, env = lean_dqn({"red": (6,), "blue": (6,)}, 9), GymWrapper(Dice())
    with pytest.raises(ConfigurationError, match="set_spaces"):
        env.rollout(1, as_actor(model))
    model.set_spaces(describe_spaces(Dice.observation_space, Dice.action_space))
    (step,) = env.rollout(1, as_actor(model))
    assert step["action"].argmax() == model.act({k: step[k].argmax() for k in ("red", "blue")})


@pytest.mark.parametrize(
    ("options", "message"),
    [({"actions": 3}, "has 2 discrete actions"), ({"start": -1}, "start at -1")],
)
def test_an_env_whose_actions_the_actor_cannot_write_is_refused(options, message):
    with pytest.raises(ConfigurationError, match=message):
        GymWrapper(Counter(**options)).rollout(1, as_actor(met(partial(Counter, start=-1))))
