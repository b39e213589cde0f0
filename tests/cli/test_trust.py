"""A run folder from a stranger runs no code unless the user says so."""

import os
import shutil
import subprocess
import sys
import types
from importlib.machinery import PathFinder
from pathlib import Path

import pytest
import torch
import yaml

from lightning_rl import DQN, OnlineDataModule
from lightning_rl.checkpoints import trust
from lightning_rl.cli import main
from lightning_rl.errors import CheckpointError
from tests.helpers import run_python
from tests.toy_envs import Counter

PLANTED = """
import pathlib
from lightning_rl.networks import MLP
from tests.toy_envs import Counter

pathlib.Path("ran").touch()

class Net(MLP): ...
class Env(Counter): ...
"""
TEST = ["test", "--ckpt_path=best.ckpt"]


def own_env():
    return Counter()


def own_network(shape, actions) -> torch.nn.Module:
    return torch.nn.Linear(*shape, actions)


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    root = tmp_path_factory.mktemp("trained")
    parts = [f"--data.env={__name__}.own_env", f"--model.network={__name__}.own_network"]
    brief = ["--data.total_env_steps=812", f"--trainer.default_root_dir={root}"]
    main(["fit", "-c", "dqn/cartpole", *parts, *brief])
    return root / "cartpole-0"


@pytest.fixture(autouse=True)
def in_the_run_folder(trained, isolated, monkeypatch):
    shutil.copytree(trained, ".", dirs_exist_ok=True)
    Path("planted.py").write_text(PLANTED)
    monkeypatch.syspath_prepend(os.getcwd())
    yield
    sys.modules.pop("planted", None)


def change_config(changes):
    config = yaml.safe_load(Path("config.yaml").read_text())
    for key, value in changes.items():
        *parents, last = key.split(".")
        place = config
        for parent in parents:
            place = place[parent]
        place[last] = value
    Path("config.yaml").write_text(yaml.safe_dump(config))


def change_checkpoint(section, **changes):
    checkpoint = torch.load("best.ckpt")
    checkpoint[section].update(changes)
    torch.save(checkpoint, "best.ckpt")


def refusal(arguments, capsys):
    with pytest.raises(SystemExit, match="2"):
        main(arguments)
    assert not Path("ran").exists()
    return capsys.readouterr().err


def test_the_users_own_parts_from_elsewhere_need_no_flag(capsys):
    main(TEST)
    main(["play", "--ckpt_path=best.ckpt"])
    main(["fit", "--ckpt_path=last.ckpt", "--data.total_env_steps=818"])
    assert "test/return" in capsys.readouterr().out


MAKES_RAN = {"class_path": "logging.FileHandler", "init_args": {"filename": "ran"}}
DATA = "data.init_args"


@pytest.mark.parametrize(
    "changes",
    [
        {f"{DATA}.env": "os.mkdir", f"{DATA}.env_kwargs": {"path": "ran"}},
        {f"{DATA}.env": "os:mkdir", f"{DATA}.env_kwargs": {"path": "ran"}},
        {f"{DATA}.env": "torch.save", f"{DATA}.env_kwargs": {"obj": 1, "f": "ran"}},
        {f"{DATA}.env_kwargs": {"log": MAKES_RAN}},
        {f"{DATA}.wrappers": [{"class_path": "torch.save", "init_args": {"f": "ran"}}]},
        {f"{DATA}.wrappers": ["builtins.print"]},
        {f"{DATA}.policy": "builtins.print"},
        {f"{DATA}.transform": "builtins.print"},
        {
            "trainer.callbacks": [
                {
                    "class_path": "lightning.pytorch.callbacks.LambdaCallback",
                    "init_args": {"setup": "builtins.print"},
                }
            ]
        },
        {f"{DATA}.env": "planted.Env"},
        {f"{DATA}.env": "planted:Anything-v0"},
        {"model.init_args.network": {"class_path": "planted.Net"}},
    ],
    ids=lambda changes: str(next(iter(changes.items())))[:60],
)
def test_a_config_that_the_user_did_not_name_is_guarded(changes, capsys):
    change_config(changes)
    assert "--trust" in refusal(TEST, capsys)


def test_a_named_config_is_trusted():
    change_config({f"{DATA}.env": "planted.Env"})
    main([*TEST, "--config=config.yaml"])
    assert Path("ran").exists()


@pytest.mark.parametrize("command", ["play", "export --output=policy.pt2"])
def test_a_module_that_the_checkpoint_names_is_not_imported(command, capsys):
    change_checkpoint("hyper_parameters", network={"class_path": "planted.Net", "init_args": {}})
    assert "--trust" in refusal([*command.split(), "--ckpt_path=best.ckpt"], capsys)


def test_nor_is_it_in_python_or_through_a_package():
    Path("nested").mkdir()
    shutil.copy("planted.py", "nested")
    for path in ("planted.Net", "nested.planted.Net"):
        change_checkpoint("hyper_parameters", network={"class_path": path, "init_args": {}})
        with pytest.raises(CheckpointError, match="lies in the run's own folder"):
            DQN.load_from_checkpoint("best.ckpt")
    change_checkpoint("datamodule_hyper_parameters", env="os.mkdir", env_kwargs={"path": "ran"})
    with pytest.raises(CheckpointError, match=r"os\.mkdir is not a kind of Env"):
        OnlineDataModule.load_from_checkpoint("best.ckpt")
    assert not Path("ran").exists()


def test_the_user_can_vouch_for_a_module(capsys):
    change_checkpoint("datamodule_hyper_parameters", env="planted.Env")
    assert "--trust" in refusal(["play", "--ckpt_path=best.ckpt"], capsys)
    main(["play", "--ckpt_path=best.ckpt", "--trust"])
    assert "Mean score: 3" in capsys.readouterr().out


@pytest.mark.slow
def test_a_module_named_like_an_optional_package_is_not_imported():
    for name in ("ray", "_winapi", "cupy", "omegaconf", "wandb", "jax", "habana_frameworks"):
        Path(f"{name}.py").write_text("open('ran', 'w')")
    Path("plugin-1.dist-info").mkdir()
    Path("plugin-1.dist-info/METADATA").write_text("Name: plugin")
    entry_point = "[lightning.pytorch.callbacks_factory]\nplugin = os:abort"
    Path("plugin-1.dist-info/entry_points.txt").write_text(entry_point)
    assert "test/return" in run_python("-m", "lightning_rl", *TEST).stdout
    assert not Path("ran").exists()


def test_a_library_function_with_no_source_is_not_the_users_own(monkeypatch):
    code = compile("def touch(*_): open('ran', 'w')", "<string>", "exec")
    touch = types.FunctionType(code.co_consts[0], vars(torch.utils))
    monkeypatch.setattr(torch.utils, "touch", touch, raising=False)
    change_checkpoint("hyper_parameters", network={"class_path": "torch.utils.touch"})
    with pytest.raises(CheckpointError, match="nor a function that builds one"):
        DQN.load_from_checkpoint("best.ckpt")
    assert not Path("ran").exists()


def test_a_checkpoint_in_a_subfolder_guards_the_whole_run(capsys):
    change_checkpoint("datamodule_hyper_parameters", env="planted.Env")
    Path("checkpoints").mkdir()
    shutil.copy("best.ckpt", "checkpoints")
    assert "--trust" in refusal(["play", "--ckpt_path=checkpoints/best.ckpt"], capsys)


def test_an_optimiser_is_not_imported_later_either():
    change_checkpoint("hyper_parameters", optimizer={"class_path": "planted.Adam"})
    with pytest.raises(CheckpointError, match="lies in the run's own folder"):
        DQN.load_from_checkpoint("best.ckpt")
    DQN.load_from_checkpoint("best.ckpt", optimizer=torch.optim.Adam).configure_optimizers()
    assert not Path("ran").exists()


def test_a_run_below_the_working_folder_is_no_package():
    shutil.copytree(".", "runs/theirs", ignore=shutil.ignore_patterns("runs"))
    for name in ("config.yaml", "hparams.yaml"):
        Path(name).unlink()
    trust.require_no_code_beside("runs/theirs/best.ckpt", {"env": "planted.Env"})
    for name in ("runs.theirs.planted.Env", "runs.theirs.planted:Env-v0"):
        with pytest.raises(CheckpointError, match="lies in the run's own folder"):
            trust.require_no_code_beside("runs/theirs/best.ckpt", {"wrappers": [name]})
    assert not Path("ran").exists()


@pytest.mark.slow
def test_the_working_folder_is_importable_unless_it_is_an_untrusted_run(trained):
    def is_found(stored, **options):
        with trust.users_modules(stored, **options):
            child = subprocess.run([sys.executable, "-c", "import planted"], capture_output=True)
            return PathFinder.find_spec("planted") is not None, child.returncode == 0

    assert is_found(["best.ckpt"]) == is_found(["."]) == (False, False)
    assert not Path("ran").exists()
    assert is_found(["best.ckpt"], trusted=True) == (True, True)
    assert is_found([]) == is_found([trained / "best.ckpt"]) == (True, True)


def test_a_module_in_the_working_folder_serves_the_runs_below_it(tmp_path_factory, monkeypatch):
    monkeypatch.chdir(tmp_path_factory.mktemp("project"))
    Path("my_env.py").write_text("from tests.toy_envs import Counter\nclass MyEnv(Counter): ...")
    for command in (
        "fit --data.env my_env.MyEnv --data.total_env_steps 40 --run_folder runs/x",
        "play --ckpt_path runs/x/best.ckpt",
        "fit --ckpt_path runs/x/last.ckpt --data.total_env_steps 48",
    ):
        main(command.split())
        del sys.modules["my_env"]
    assert torch.load("runs/x/last.ckpt")["OnlineDataModule"]["env_steps"] == 48


def starts_a_child():
    """Like PyTorch's compiler, whose workers get this process's path."""
    variables = {**os.environ, "PYTHONPATH": os.pathsep.join(sys.path)}
    subprocess.run([sys.executable, "-c", "import json"], env=variables, check=True)
    return Counter()


@pytest.mark.parametrize("names_a_config", [False, True])
def test_no_child_process_imports_from_the_runs_folder(names_a_config):
    for name in ("sitecustomize", "json"):
        Path(f"{name}.py").write_text("open('ran', 'w')")
    shutil.copy("config.yaml", elsewhere := Path("..", f"{Path.cwd().name}.yaml"))
    flags = [f"--config={elsewhere}"] * names_a_config
    main([*TEST, *flags, f"--data.env={__name__}.starts_a_child"])
    assert not Path("ran").exists()
    main([*TEST, *flags, f"--data.env={__name__}.starts_a_child", "--trust"])
    assert Path("ran").exists()
