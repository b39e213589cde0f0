"""Acting and learning follow the network that the module has now."""

import copy
from functools import partial

import numpy as np
import pytest
import torch
from lightning.pytorch.plugins import TorchSyncBatchNorm
from torch import nn
from torch.nn.utils import parametrizations

from lightning_rl import DQN, NeuralTD, ProcessDataModule, Transition
from lightning_rl.distributions import Categorical
from lightning_rl.envs import Ring
from lightning_rl.errors import CheckpointError, ConfigurationError
from lightning_rl.networks import MLP, ConvNet, TwoLayerReLU
from tests.helpers import assert_same, fit, lean_data, lean_dqn, make_trainer


def cartpole():
    return lean_data("CartPole-v1", total_env_steps=300, seed=0)


def negated(module, inputs, output):
    return -output


def replace(index, layer):
    return lambda model: model.network.layers.__setitem__(index, layer())


CHANGES = {
    "last layer": replace(-1, lambda: nn.Linear(128, 5)),
    "no bias": replace(-1, lambda: nn.Linear(128, 5, bias=False)),
    "activation": replace(2, nn.Tanh),
    "dropout": replace(1, lambda: nn.Dropout(0.9)),
    "plain norm": replace(1, lambda: nn.LayerNorm(128, elementwise_affine=False)),
    "first relu": lambda model: model.network.layers.insert(0, nn.ReLU()),
    "appended": lambda model: model.network.layers.append(nn.Softmin(1)),
    "epsilon of a norm": lambda model: setattr(model.network.layers[1], "eps", 100.0),
    "new weight": lambda model: setattr(
        model.network.layers[0], "weight", nn.Parameter(torch.randn(128, 4))
    ),
    "weights in place": lambda model: model.network.layers[0].weight.data.neg_(),
    "assigned": lambda model: model.load_state_dict(lean_dqn((4,), 5).state_dict(), assign=True),
    "float64": lambda model: model.double().network.layers[0].weight.data.neg_(),
    "parametrised": lambda model: parametrizations.orthogonal(model.network.layers[-1]),
    "hook on a layer": lambda model: model.network.layers[0].register_forward_hook(negated),
    "hook on the layers": lambda model: model.network.layers.register_forward_hook(negated),
    "hook on the network": lambda model: model.network.register_forward_hook(negated),
    "own forward": lambda model: setattr(model.network.layers[2], "forward", torch.cos),
    "whole network": lambda model: setattr(model, "network", MLP((4,), 5, hidden_sizes=[9])),
}


def assert_acts_as_it_computes(model):
    observations = torch.randn(100, 4)
    before = observations.clone()
    actions = [model.act(row) for row in observations]
    assert model.behaviour_policy.greedy(observations[:50].numpy()).tolist() == actions[:50]
    assert actions == model.eval()(before).argmax(1).tolist()
    assert torch.equal(observations, before)


@pytest.mark.parametrize("change", CHANGES)
@pytest.mark.parametrize("copied", [False, True])
def test_acting_follows_a_change_made_after_acting(change, copied):
    model = lean_dqn((4,), 5)
    assert_acts_as_it_computes(model)
    model = copy.deepcopy(model.train()) if copied else model.train()
    CHANGES[change](model)
    assert_acts_as_it_computes(model)


def test_acting_runs_a_global_hook():
    model, calls = lean_dqn((4,), 5), []
    with nn.modules.module.register_module_forward_hook(lambda layer, *_: calls.append(layer)):
        model.act(np.zeros(4))
    assert calls[-1] is model.network


@pytest.mark.parametrize(
    "change",
    [
        lambda layers: layers.register_forward_hook(negated),
        lambda layers: layers.__setitem__(0, nn.Conv2d(4, 32, 8, 4, padding=1)),
        lambda layers: layers.__setitem__(0, nn.Conv2d(4, 32, 8, 4, groups=2)),
    ],
)
def test_the_convolution_shortcut_steps_aside(change):
    network, pixels = ConvNet((4, 84, 84), 6), torch.randint(256, (8, 4, 84, 84))
    change(network.convolutions)
    torch.testing.assert_close(network(pixels.byte()), network(pixels.float()))


def small():
    return nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 2))


@pytest.mark.parametrize(
    "parts", [{}, {"act_with": "target"}, {"noisy_std": 0.5, "distribution": Categorical}]
)
def test_a_network_assigned_before_a_fit_trains_as_if_it_had_been_given(parts):
    network, model = small(), lean_dqn((4,), 2, loss="huber", **parts)
    given = lean_dqn(
        (4,), 2, network=copy.deepcopy(network), act_with=parts.get("act_with", "online")
    )
    model.network = network
    assert_same(*(fit(cartpole(), model=each).state_dict() for each in (model, given)))

    model.trainer.save_checkpoint("model.ckpt")
    with pytest.raises(CheckpointError, match="network="):
        DQN.load_from_checkpoint("model.ckpt")
    loaded = DQN.load_from_checkpoint("model.ckpt", network=small())
    assert_same(loaded.state_dict(), model.state_dict())


@pytest.mark.parametrize("wider", [False, True])
def test_the_target_follows_a_layer_replaced_before_a_fit(wider):
    model = lean_dqn((4,), 2)
    if wider:
        model.network.layers[-1] = nn.Sequential(nn.Linear(128, 9), nn.Linear(9, 2))
    else:
        model.network.layers[0] = nn.Linear(4, 128)
    given = lean_dqn((4,), 2, network=copy.deepcopy(model.network))
    assert_same(*(fit(cartpole(), model=each).state_dict() for each in (model, given)))
    assert ("class_path" in model.hparams["network"]) != wider


def test_a_target_of_ones_own_is_kept_and_acted_with():
    model, target = lean_dqn((4,), 2, act_with="target"), MLP((4,), 2)
    model.target_network = target
    assert fit(cartpole(), model=model).behaviour_policy.network is target


def test_a_network_with_other_outputs_is_refused():
    with pytest.raises(ConfigurationError, match="last layer 3 outputs"):
        lean_dqn((4,), 3).network = small()


def test_neural_td_averages_the_network_that_it_has_now():
    network, model = TwoLayerReLU((3,), width=6), NeuralTD((3,), gamma=0.5)
    given = NeuralTD((3,), gamma=0.5, network=copy.deepcopy(network))
    model.network = network
    for each in (model, given):
        make_trainer().fit(each, ProcessDataModule(Ring(), total_env_steps=20, seed=0))
    assert_same(model.state_dict(), given.state_dict())


@pytest.mark.parametrize("module", [DQN, NeuralTD])
def test_a_layer_in_eval_mode_stays_frozen(module):
    frozen, live = nn.BatchNorm1d(4).eval(), nn.BatchNorm1d(4)
    network = nn.Sequential(frozen, live, nn.Linear(4, 2 if module is DQN else 1))
    if module is DQN:
        options = {"val_check_interval": 0.5, "num_sanity_val_steps": 1}
        train = partial(fit, cartpole(), model=lean_dqn((4,), 2, network=network), **options)
    else:
        data = lean_data("CartPole-v1", total_env_steps=300, policy="uniform")
        train = partial(make_trainer().fit, NeuralTD((4,), network=network, step_size=1e-3), data)
    with pytest.warns(UserWarning, match=r"Found 1 module\(s\) in eval mode"):
        train()
    assert (frozen.num_batches_tracked, live.num_batches_tracked) == (0, 34)


def test_a_compiled_network_still_learns_its_distribution():
    model = lean_dqn((4,), 2, distribution=Categorical)
    batch = Transition(
        torch.ones(3, 4), torch.zeros(3), torch.ones(3), torch.ones(3, 4), torch.zeros(3)
    )
    before = model.targets(batch)
    model.network = torch.compile(model.network, backend="eager")
    assert_same(model.targets(batch), before)


def test_a_target_assigned_after_a_layer_is_kept():
    model = lean_dqn((4,), 2)
    model.network.layers[-1] = nn.Linear(128, 2)
    model.target_network = target = MLP((4,), 2)
    assert fit(cartpole(), model=model).target_network is target


@pytest.mark.parametrize("part", ["network", "network.body"])
def test_a_compiled_network_is_saved_like_any_other(part):
    graphs, model = [], DQN((4,), 2)

    def backend(graph, _):
        graphs.append(graph)
        return graph

    model.set_submodule(part, torch.compile(model.get_submodule(part), backend=backend))
    fit(lean_data("CartPole-v1", total_env_steps=60), model=model)
    model.trainer.save_checkpoint("compiled.ckpt")
    states = torch.randn(5, 4)
    torch.testing.assert_close(DQN.load_from_checkpoint("compiled.ckpt")(states), model(states))
    assert graphs


def with_batch_norm(shape, outputs=1):
    return nn.Sequential(nn.Linear(shape[0], 4), nn.BatchNorm1d(4), nn.Linear(4, outputs))


@pytest.mark.parametrize("copy", ["target_network", "averaged_network"])
def test_syncing_batch_norm_keeps_the_copy_of_the_network(copy):
    sizes = [(4,), 2] if copy == "target_network" else [(4,)]
    model = (DQN if copy == "target_network" else NeuralTD)(*sizes, network=with_batch_norm)
    weight = next(model.get_submodule(copy).parameters()).detach().fill_(7)
    for swap in (TorchSyncBatchNorm().apply, TorchSyncBatchNorm().revert):
        swap(model).configure_optimizers()
        assert torch.equal(next(model.get_submodule(copy).parameters()), weight)
