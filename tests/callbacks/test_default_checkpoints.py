"""`RunCheckpoints` with nothing set, as a module supplies it."""

import shutil
from functools import partial
from pathlib import Path

import lightning as L
import pytest
import torch
from lightning.pytorch.loggers import CSVLogger, Logger

from lightning_rl import DQN, RunCheckpoints
from lightning_rl._utils import files
from lightning_rl.errors import CheckpointError, ConfigurationError
from lightning_rl.networks import MLP
from tests.helpers import lean_data, run_python
from tests.toy_envs import Counter


def parts(budget=80, module=DQN, **options):
    data = lean_data(Counter, total_env_steps=budget, warmup_env_steps=40, val_episodes=1)
    return module((1,), 2, network=partial(MLP, hidden_sizes=(4,)), **options), data


def run(*callbacks, budget=80, ckpt_path=None, made=None, **options):
    quiet = {"enable_progress_bar": False, "enable_model_summary": False, "accelerator": "cpu"}
    trainer = L.Trainer(callbacks=[*callbacks], **quiet | options)
    trainer.fit(*(made or parts(budget)), ckpt_path=ckpt_path)
    return trainer


def best_of(trainer):
    return Path(trainer.checkpoint_callback.best_model_path).resolve().relative_to(Path.cwd())


def contents(folder):
    return {path: path.read_bytes() for path in Path(folder).rglob("*.*pt")}


class Store(Logger):
    """Like MLflow's, it keeps all runs in one place."""

    name, version, save_dir = "store", 0, "store"

    def __init__(self):
        super().__init__()
        self.uploads = []

    def log_hyperparams(self, *_, **__): ...

    def log_metrics(self, *_, **__): ...

    def after_save_checkpoint(self, callback):
        paths = (callback.best_model_path, callback.last_model_path)
        self.uploads.append([Path(path).name for path in paths if Path(path).is_file()])


@pytest.mark.parametrize(
    ("options", "first", "second"),
    [
        (dict, "lightning_logs/version_0", "lightning_logs/version_1"),
        (lambda: {"logger": False}, "runs/run-0", "runs/run-1"),
        (lambda: {"logger": Store()}, "runs/run-0", "runs/run-1"),
        (lambda: {"logger": CSVLogger("logs", "", "mine")}, "logs/mine", "logs/mine/run-0"),
        (lambda: {"logger": CSVLogger("memory://logs")}, "runs/run-0", "runs/run-1"),
        (lambda: {"logger": False, "default_root_dir": "memory://a"}, "runs/run-0", "runs/run-1"),
    ],
    ids=["tensorboard", "no logger", "a store", "a fixed version", "a URL", "a URL as the root"],
)
@pytest.mark.filterwarnings("ignore:Experiment logs directory")
def test_each_run_has_a_folder_of_its_own(options, first, second):
    assert best_of(run(**options())) == Path(first, "best.ckpt")
    before = contents(first)
    assert best_of(run(**options())) == Path(second, "best.ckpt")
    assert before.items() <= contents(first).items()
    assert not Path("store").exists()


def test_a_resume_goes_on_in_its_own_folder_unless_that_is_in_use():
    run(logger=False)
    shutil.move("runs/run-0", "moved")
    assert best_of(run(budget=96, ckpt_path="moved/last.ckpt")) == Path("moved/best.ckpt")
    assert torch.load("moved/last.ckpt")["global_step"] == 7
    before, lock = contents("moved"), files.claim(Path("moved"))
    branch = run(budget=112, ckpt_path="moved/last.ckpt", logger=False)
    lock.close()
    assert (best_of(branch), branch.global_step) == (Path("runs/run-0/best.ckpt"), 9)
    assert contents("moved") == before


def test_best_and_last_are_found_by_name():
    trainer = run(logger=False, made=(made := parts()))
    (scores,) = trainer.test(datamodule=made[1], ckpt_path="best", verbose=False)
    assert (scores["test/return"], Path(trainer.ckpt_path).name) == (3, "best.ckpt")
    assert best_of(run(RunCheckpoints(), budget=96, ckpt_path="last", logger=False)) == best_of(
        trainer
    )
    assert torch.load("runs/run-0/last.ckpt")["global_step"] == 7


def test_one_callback_serves_a_second_trainer():
    saver = RunCheckpoints()
    assert [best_of(run(saver, logger=False)).parent.name for _ in range(2)] == ["run-0", "run-1"]


def test_a_trial_run_leaves_nothing():
    assert run(fast_dev_run=True).global_step == 1
    quiet = {"enable_progress_bar": None, "enable_model_summary": None}
    assert run(barebones=True, **quiet).global_step == 5
    assert not contents(".")


def test_a_place_that_cannot_be_written_stops_no_run(monkeypatch, tmp_path):
    Path("runs").symlink_to("a disk that is not mounted")
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    assert best_of(run(logger=False)).is_file()
    assert not Path("runs").exists()


def test_loggers_hear_of_each_save():
    assert run(logger=Store()).logger.uploads[-1] == ["best.ckpt", "last.ckpt"]


class WithAnObject(DQN):
    def on_save_checkpoint(self, checkpoint):
        super().on_save_checkpoint(checkpoint)
        checkpoint["notes"] = {"where": Path("x")}


def test_state_that_no_checkpoint_can_hold_stops_no_run_that_did_not_ask_for_one():
    made = parts(module=WithAnObject)
    with pytest.warns(UserWarning, match=r"cannot be resumed.*Path at \['notes'\]") as said:
        trainer = run(made=made, logger=False, val_check_interval=2)
    assert sum("cannot be resumed" in str(each.message) for each in said) == 1
    assert [path.name for path in contents(".")] == ["best.ckpt"]
    loaded, probe = WithAnObject.load_from_checkpoint(best_of(trainer)), torch.ones(1, 1)
    assert torch.equal(loaded(probe), made[0](probe))


class Logs(L.Callback):
    def on_validation_epoch_end(self, trainer, module):
        score = [5.0, 1.0, 9.0, 4.0, 6.0][trainer.global_step - 1]
        module.log_dict(dict.fromkeys(["val/error", "val/my_loss", "val/wins"], score))


@pytest.mark.parametrize(
    ("monitor", "mode", "updates"),
    [
        ("val/error", None, 2),
        ("val/my_loss", None, 2),
        ("val/wins", "max", 3),
        ("val/error", "max", 3),
    ],
)
def test_the_mode_follows_the_monitor(monitor, mode, updates):
    trainer = run(Logs(), RunCheckpoints(monitor=monitor, mode=mode), val_check_interval=1)
    assert torch.load(best_of(trainer))["global_step"] == updates


def test_a_monitor_of_unknown_direction_is_refused():
    with pytest.raises(ConfigurationError, match="whether more of the monitor 'val/wins'"):
        run(Logs(), RunCheckpoints(monitor="val/wins"))


@pytest.mark.parametrize("name", ["last.ckpt", "state-5-0/rank0.pt"])
def test_a_damaged_tensor_is_refused(name):
    run(logger=False)
    path = Path("runs/run-0", name)
    saved = torch.load(path)
    tensor = saved["random"]["cpu"] if "random" in saved else [*saved["state_dict"].values()][-2]
    content = path.read_bytes()
    place = content.index(tensor.numpy().tobytes())
    path.write_bytes(content[:place] + bytes([content[place] ^ 1]) + content[place + 1 :])
    torch.load(path)
    with pytest.raises(CheckpointError, match=f"{path.name} cannot be read: .* damaged"):
        run(budget=96, ckpt_path="runs/run-0/last.ckpt")


@pytest.mark.slow
def test_the_best_checkpoint_comes_back_from_spawned_ranks():
    script = f"""
from {__name__} import best_of, run
assert str(best_of(run(strategy="ddp_spawn", devices=2, logger=False))) == "runs/run-0/best.ckpt"
"""
    run_python("-c", script)
    assert len(list(Path("runs/run-0").glob("state-*/rank*.pt"))) == 2
