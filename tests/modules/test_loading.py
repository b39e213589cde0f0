import json
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

from lightning_rl import DQN, OnlineDataModule
from lightning_rl.checkpoints import specs
from lightning_rl.cli import main
from lightning_rl.errors import CheckpointError
from lightning_rl.networks import MLP
from tests.helpers import fit, run_python


class Custom(nn.Sequential):
    def __init__(self, observation_shape, num_actions, width: int = 4):
        super().__init__(
            nn.Linear(*observation_shape, width), nn.Tanh(), nn.Linear(width, num_actions)
        )


def custom(observation_shape, num_actions):
    return Custom(observation_shape, num_actions, 6)


def saved(path="dqn.ckpt", **options):
    model = fit(OnlineDataModule("CartPole-v1", total_env_steps=50), model=DQN((4,), 2, **options))
    model.trainer.save_checkpoint(path)
    return model


LOAD = """
import json, sys, torch
from lightning_rl import DQN
models = [DQN.load_from_checkpoint(path) for path in sys.argv[1:]]
assert all(model.act([1, 1, 1, 1]) in (0, 1) for model in models)
assert not {"torchrl", "gymnasium", "ale_py"} & set(sys.modules)
print(json.dumps([model(torch.ones(1, 4)).tolist() for model in models]))
"""


@pytest.mark.slow
def test_an_importable_network_loads_in_a_fresh_process_by_either_route():
    Path("mine.py").write_text(
        "from torch import nn\n"
        "class Net(nn.Linear):\n"
        "    def __init__(self, observation_shape, num_actions, bias: bool = True):\n"
        "        super().__init__(*observation_shape, num_actions, bias)\n"
    )
    network = {"class_path": "mine.Net", "init_args": {"bias": False}}
    config = json.dumps({"model": {"init_args": {"network": network}}})
    main(["fit", "-c", "dqn/cartpole", "-c", config, "--data.total_env_steps=812"])
    weight = torch.load("runs/cartpole-0/last.ckpt", weights_only=True)["state_dict"][
        "network.weight"
    ]
    import mine

    from_python = saved(network=partial(mine.Net, bias=False))
    result = run_python("-c", LOAD, "runs/cartpole-0/last.ckpt", "dqn.ckpt")
    expected = torch.stack([weight.sum(1)[None], from_python(torch.ones(1, 4))])
    torch.testing.assert_close(torch.tensor(json.loads(result.stdout)), expected)

    np.save("ones.npy", np.ones((1, 4)))
    main(["predict", "--ckpt_path=dqn.ckpt", "--observations=ones.npy"])
    np.testing.assert_allclose(np.load("predictions.npz")["q_values"], expected[1].detach())


@pytest.mark.parametrize("network", [None, Custom, custom, partial(Custom, width=9)])
def test_importable_factories_reload_by_themselves(network):
    model, probe = saved(network=network), torch.randn(3, 4)
    assert torch.equal(DQN.load_from_checkpoint("dqn.ckpt")(probe), model(probe))


@pytest.mark.parametrize("network", [lambda shape, n: Custom(shape, n), Custom((4,), 2)])
def test_any_other_network_is_asked_for(network):
    model, probe = saved(network=network), torch.randn(3, 4)
    with pytest.raises(CheckpointError, match=r"network=\.\.\."):
        DQN.load_from_checkpoint("dqn.ckpt")
    with pytest.raises(CheckpointError, match="do not fit the network"):
        DQN.load_from_checkpoint("dqn.ckpt", network=custom)
    assert torch.equal(DQN.load_from_checkpoint("dqn.ckpt", network=Custom)(probe), model(probe))


def test_a_lambda_optimiser_is_asked_for_only_to_train():
    saved(optimizer=lambda parameters: torch.optim.SGD(parameters, lr=0.1))
    model = DQN.load_from_checkpoint("dqn.ckpt")
    assert model.act([0, 0, 0, 0]) in (0, 1)
    with pytest.raises(CheckpointError, match=r"optimizer=\.\.\."):
        model.configure_optimizers()


def with_defaults(observation_shape=(4,), num_actions=2, width=3, activation=nn.Tanh):
    return nn.Sequential(Custom(observation_shape, num_actions, width), activation())


def test_a_part_is_stored_with_its_defaults_and_outlives_a_change_of_them(monkeypatch):
    model, probe = saved(network=with_defaults), torch.randn(3, 4)
    monkeypatch.setattr(with_defaults, "__defaults__", ((4,), 2, 9, nn.Tanh))
    assert torch.equal(DQN.load_from_checkpoint("dqn.ckpt")(probe), model(probe))


def test_our_parts_are_stored_by_their_public_paths():
    assert specs.describe(partial(MLP, hidden_sizes=[3]), nn.Module) == {
        "class_path": "lightning_rl.networks.MLP",
        "init_args": {"hidden_sizes": (3,), "layer_norm": True},
    }


def test_specs_are_alike_if_they_build_the_same():
    stated = specs.describe(partial(MLP, hidden_sizes=(3,)), nn.Module)
    brief = {"class_path": f"{MLP.__module__}.MLP", "init_args": {"hidden_sizes": [3]}}
    assert specs.alike(stated, brief)
    assert not specs.alike(stated, {"class_path": stated["class_path"]})
    adam = specs.describe(torch.optim.Adam, torch.optim.Optimizer)
    assert specs.alike(adam, {"class_path": "torch.optim.Adam", "init_args": {"lr": 1e-3}})
    assert not specs.alike(adam, {"class_path": "torch.optim.Adam", "init_args": {"lr": 1e-2}})
    assert specs.alike({"sizes": (1, 2)}, {"sizes": [1, 2]})


def rewrite(change):
    saved()
    checkpoint = torch.load("dqn.ckpt", weights_only=True)
    change(checkpoint)
    torch.save(checkpoint, "dqn.ckpt")


@pytest.mark.parametrize(
    "path", ["os.mkdir", "torch.save", "numpy.zeros", "lightning.Trainer", "pip.__main__.x"]
)
def test_a_checkpoint_can_name_only_networks(path):
    rewrite(lambda checkpoint: checkpoint["hyper_parameters"].update(network={"class_path": path}))
    with pytest.raises(CheckpointError, match=r"is not a kind of Module|a program and no part"):
        DQN.load_from_checkpoint("dqn.ckpt")


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda c: c["lightning_rl"].update(format_version=99), "version 99, newer"),
        (lambda c: c.pop("lightning_rl"), "another program wrote it"),
        (lambda c: c.update(extra=Path("x")), "pickled objects"),
    ],
)
def test_foreign_checkpoints_are_refused(change, message):
    rewrite(change)
    with pytest.raises(CheckpointError, match=message):
        DQN.load_from_checkpoint("dqn.ckpt")


@pytest.mark.parametrize("share", [0.0, 0.5, 0.999])
def test_a_truncated_checkpoint_is_named(share):
    saved()
    content = Path("dqn.ckpt").read_bytes()
    Path("dqn.ckpt").write_bytes(content[: int(share * len(content))])
    with pytest.raises(CheckpointError, match="truncated"):
        DQN.load_from_checkpoint("dqn.ckpt")
