"""TensorDict batches, out of our datamodule and into our modules."""

import copy
from functools import partial
from pathlib import Path

import pytest
import torch
from tensordict import TensorDict
from torch.testing import assert_close
from torch.utils.data import DataLoader
from torchrl.collectors import Collector
from torchrl.data import Categorical, LazyTensorStorage, ReplayBuffer, TensorDictReplayBuffer
from torchrl.envs import Compose, GymEnv, ObservationNorm, RewardScaling
from torchrl.modules import MLP as TorchRLMLP
from torchrl.modules import DistributionalQValueActor, QValueActor
from torchrl.objectives import DistributionalDQNLoss, DQNLoss, HardUpdate

from examples.torchrl_dqn_loss import TorchRLDQN
from examples.torchrl_sac_loss import SAC
from lightning_rl import (
    DQN,
    NeuralTD,
    OuterLoopDiagnostics,
    RunCheckpoints,
    TargetUpdate,
    Transition,
)
from lightning_rl.cli import main
from lightning_rl.data import PrioritySampler
from lightning_rl.errors import ConfigurationError
from lightning_rl.q_learning import QLearning
from tests.helpers import (
    AfterUpdate,
    assert_same,
    batches_of,
    fit,
    frozen_dqn,
    lean_data,
    lean_dqn,
    make_trainer,
    read_scalars,
)
from tests.toy_envs import Counter, Masked, Stamped


def test_a_tensordict_holds_the_n_step_transition_in_torchrls_layout():
    data = lean_data(Stamped, total_env_steps=200, num_envs=2, as_tensordict=True)
    batch = torch.cat(batches_of(data, model=lean_dqn((2,), 2, gamma=0.5)))
    for row in batch.unbind(0)[::7]:
        stamp, age = row["observation"].long().tolist()
        length = 5 + stamp % 4
        steps = min(3, length - age)
        ends = age + steps == length
        assert row["next", "observation"].tolist() == [stamp, age + steps]
        assert row["next", "reward"].tolist() == [sum(0.5**k * (age + k + 1) for k in range(steps))]
        assert (row["steps_to_next_obs"], row["gamma"]) == (steps, 0.5**steps)
        flags = [row["next", key].tolist() for key in ("done", "terminated", "truncated")]
        assert flags == [[ends], [ends and stamp % 3 > 0], [ends and stamp % 3 == 0]]
    assert batch["next", "truncated"].any()
    assert isinstance(data.replay_buffer.sample(2), TensorDict)


@pytest.mark.parametrize(
    "options",
    [
        lambda: {"env": "CartPole-v1", "updates_per_collect": 3},
        lambda: {"env": Masked, "sampler": PrioritySampler()},
        lambda: {"env": Stamped, "batch_size": None, "buffer_size": None, "updates_per_collect": 2},
        lambda: {"env": Stamped, "replay_buffer": ReplayBuffer(storage=LazyTensorStorage(99))},
    ],
    ids=["uniform", "priorities", "whole", "own"],
)
@pytest.mark.parametrize("route", [{"as_tensordict": True}, {"transform": Compose()}], ids=str)
def test_the_torchrl_route_trains_to_the_same_weights(options, route):
    def weights(**route):
        torch.manual_seed(0)
        data = lean_data(total_env_steps=200, **options(), **route)
        return fit(data, OuterLoopDiagnostics()).state_dict()

    assert_same(weights(**route), weights())


@pytest.mark.parametrize("double", [False, True])
def test_dqn_loss_and_ours_agree_on_a_batch_of_the_datamodule(double):
    data = lean_data("CartPole-v1", total_env_steps=400, as_tensordict=True)
    batch, network = batches_of(data)[-1], lean_dqn((4,), 2).network
    assert batch["steps_to_next_obs"].unique().tolist() == [1, 2, 3]
    actor = QValueActor(network, in_keys=["observation"], spec=Categorical(2))
    theirs = DQNLoss(actor, double_dqn=double, loss_function="smooth_l1")
    theirs.make_value_estimator(gamma=0.99)
    HardUpdate(theirs, value_network_update_interval=1)
    rule = "double" if double else "max"
    ours = QLearning(network, copy.deepcopy(network), target_rule=rule, loss="huber")
    with torch.no_grad():  # Both targets keep the old weights.
        for weight in network.parameters():
            weight.add_(0.1 * torch.randn_like(weight))
    losses = [ours(batch).loss, theirs(batch)["loss"]]
    assert_close(*losses)
    assert_close(*(torch.autograd.grad(loss, list(network.parameters())) for loss in losses))


@pytest.mark.parametrize("as_tensordict", [False, True])
def test_a_transform_changes_each_batch_and_not_the_replay(as_tensordict):
    shift = ObservationNorm(1.0, 1.0, in_keys=[("next", "observation")])
    transform = Compose(RewardScaling(0.0, 10.0, in_keys=[("next", "reward")]), shift)
    data = lean_data(
        partial(Counter, [2], "truncated"),
        total_env_steps=40,
        transform=transform,
        as_tensordict=as_tensordict,
    )
    watch = AfterUpdate(lambda _, model, batch: model.targets(batch))
    fit(data, watch, model=frozen_dqn([[0, 0], [1, 1], [8, 8]], gamma=0.5))
    assert torch.cat(watch.seen).unique().tolist() == [20 + 0.5 * 8]
    stored = data.replay_buffer[:]
    assert (stored["next", "reward"] if as_tensordict else stored.reward).unique().tolist() == [2]


@pytest.mark.parametrize(
    ("transform", "message"),
    [
        (RewardScaling, "must be a built one"),
        (lambda batch: batch["pixels"], "Set its in_keys"),
        (lambda batch: None, "return the TensorDict"),
    ],
)
def test_a_transform_that_cannot_work_is_named(transform, message):
    with pytest.raises(ConfigurationError, match=message):
        fit(lean_data(Counter, total_env_steps=40, transform=transform))


def rollouts(categorical=False):
    env = GymEnv("CartPole-v1", categorical_action_encoding=categorical)
    env.set_seed(0)
    steps = env.rollout(96, break_when_any_done=False)
    after = steps["next"]
    action = steps["action"] if categorical else steps["action"].argmax(-1)
    columns = (steps["observation"], action, after["reward"], after["observation"])
    return steps, Transition(*columns, after["terminated"])


def each_of(batches):
    return DataLoader(list(batches), batch_size=None, collate_fn=lambda batch: batch)


def trained(module, loader, **options):
    torch.manual_seed(0)
    model = module((4,), 2) if module is DQN else module((4,), width=8, step_size=0.01)
    callbacks = [TargetUpdate(2)] if module is DQN else []
    make_trainer(*callbacks, max_epochs=1, **options).fit(model, loader)
    return model


LOADERS = {
    "split": lambda steps: each_of(steps.split(16)),
    "two dimensions": lambda steps: each_of(steps.reshape(6, 2, 8).unbind(0)),
    "dataloader": lambda steps: DataLoader(steps, batch_size=16, collate_fn=lambda batch: batch),
    "dicts": lambda steps: DataLoader([row.to_dict() for row in steps], batch_size=16),
}


@pytest.mark.filterwarnings("ignore:A feature vector has norm")
@pytest.mark.parametrize("module", [DQN, NeuralTD])
@pytest.mark.parametrize("loader", LOADERS)
@pytest.mark.parametrize("categorical", [False, True])
def test_our_modules_train_from_any_loader_of_tensordicts(module, loader, categorical):
    steps, transitions = rollouts(categorical)
    plain = [Transition(*(c[rows] for c in transitions[:5])) for rows in torch.arange(96).split(16)]
    plain = each_of(plain)
    model = trained(module, LOADERS[loader](steps))
    assert_same(model.state_dict(), trained(module, plain).state_dict())
    quiet = make_trainer(limit_val_batches=1.0)
    assert quiet.validate(model, LOADERS[loader](steps)) == quiet.validate(model, plain)
    (outputs,) = quiet.predict(model, each_of([steps]))
    assert_same(next(iter(outputs.values())), model(transitions.observation))


def test_a_buffer_and_a_collector_serve_as_loaders():
    steps, _ = rollouts()
    buffer = TensorDictReplayBuffer(storage=LazyTensorStorage(96), batch_size=96)
    buffer.extend(steps)
    untrained = trained(DQN, each_of([steps]), max_steps=0)
    assert make_trainer(limit_val_batches=1).validate(untrained, iter(buffer))[0]["val/loss"] > 0
    collector = Collector(GymEnv("CartPole-v1"), frames_per_batch=8, total_frames=24)
    for loader in (buffer, collector):
        model = trained(DQN, loader, max_steps=3)
        assert model.global_step == 3
        assert model(steps["observation"]).mean() > untrained(steps["observation"]).mean()


def test_the_padding_of_short_slices_is_not_learnt_from():
    steps, _ = rollouts()
    padded = steps.clone().set(("collector", "mask"), torch.arange(96) < 50)
    assert_same(*(trained(DQN, each_of([each])).state_dict() for each in (padded, steps[:50])))


def test_a_missing_entry_is_named():
    with pytest.raises(ConfigurationError, match="has no 'reward'"):
        trained(DQN, each_of([rollouts()[0].exclude(("next", "reward"))]))


def test_continuous_actions_reach_sac_loss_as_the_env_took_them():
    data = lean_data("Pendulum-v1", total_env_steps=80, n_step=1, as_tensordict=True)
    watch = AfterUpdate(lambda _, __, batch: batch)
    make_trainer(watch).fit(SAC(3, 1, 2.0), data)
    batch = watch.seen[-1]
    cos, sin, speed = batch["observation"].unbind(1)
    cost = torch.atan2(sin, cos) ** 2 + 0.1 * speed**2 + 0.001 * batch["action"][:, 0] ** 2
    assert_close(batch["next", "reward"][:, 0], -cost)
    assert 1 < batch["action"].abs().max() <= 2


def test_distributional_dqn_loss_discounts_each_row_by_its_own_steps():
    data = lean_data("CartPole-v1", total_env_steps=400, as_tensordict=True)
    batch, support = batches_of(data)[-1], torch.linspace(0, 10, 11)
    network = TorchRLMLP(4, (11, 2), num_cells=[8])
    actor = DistributionalQValueActor(
        network, support, in_keys=["observation"], spec=Categorical(2)
    )
    loss = DistributionalDQNLoss(actor, gamma=0.99, delay_value=False, reduction="none")
    whole = loss(batch.clone())["loss"].flatten()
    for steps in (1, 2, 3):
        rows = batch["steps_to_next_obs"].flatten() == steps
        alone = DistributionalDQNLoss(actor, gamma=0.99**steps, delay_value=False, reduction="none")
        assert_close(whole[rows], alone(batch[rows].exclude("steps_to_next_obs"))["loss"].flatten())


@pytest.mark.parametrize(
    ("env", "module"),
    [("CartPole-v1", partial(TorchRLDQN, (4,), 2)), ("Pendulum-v1", partial(SAC, 3, 1, 2.0))],
)
def test_a_module_with_a_torchrl_loss_resumes_exactly(env, module):
    def run(folder, last=None, **limits):
        torch.manual_seed(0)
        model, data = module(), lean_data(env, total_env_steps=80, as_tensordict=True)
        make_trainer(RunCheckpoints(folder), **limits).fit(model, data, ckpt_path=last)
        return [weight.detach() for weight in model.parameters()]

    run("stopped", max_steps=4)
    assert_same(run("stopped", "stopped/last.ckpt"), run("straight"))


def test_a_config_names_a_transform_with_nested_keys():
    Path("scaled.yaml").write_text("""
data:
  init_args:
    total_env_steps: 812
    val_episodes: 1
    transform:
      class_path: torchrl.envs.RewardScaling
      init_args: {loc: 1000.0, scale: 0.0, in_keys: [[next, reward]]}
""")
    main(["fit", "--config=dqn/cartpole", "--config=scaled.yaml"])
    main(["fit", "--ckpt_path=runs/cartpole-0/last.ckpt", "--data.total_env_steps=824"])
    losses = [value for _, value in read_scalars("runs/cartpole-0")["train/loss"]]
    assert losses == pytest.approx([1000, 1000], abs=3)
