"""Whatever ends a run, its last whole update is saved."""

import ctypes
import os
import resource
import signal
import subprocess
import sys
import time
from functools import partial
from pathlib import Path

import gymnasium as gym
import lightning as L
import numpy as np
import psutil
import pytest
import torch
from torch.utils.data import DataLoader

from lightning_rl import DQN, OnlineDataModule, RunCheckpoints
from lightning_rl.cli import main
from lightning_rl.errors import CheckpointError, LightningRLError, NonFiniteError
from tests.helpers import AfterUpdate, assert_same, fit, lean_data, run_python
from tests.jobs import Job
from tests.toy_envs import BreaksAt, Counter

CARTPOLE = ["-c", "dqn/cartpole", "--data.total_env_steps=1040", "--data.val_episodes=2"]
CARTPOLE.append("--seed_everything=0")
LAST = "runs/cartpole-0/last.ckpt"


class Stalls(gym.Wrapper):
    """At the step in STALL_AT, counted over all envs, it gets a SIGTERM and does not return."""

    steps = 0

    def step(self, action):
        Stalls.steps += 1
        if str(Stalls.steps) == os.environ.get("STALL_AT"):
            os.kill(os.getpid(), signal.SIGTERM)
            if os.environ.get("STALL_IN_C"):
                lock, libc = ctypes.create_string_buffer(64), ctypes.CDLL(None)
                libc.pthread_mutex_lock(lock), libc.pthread_mutex_lock(lock)
            time.sleep(600)
        return self.env.step(action)


STALLING = [*CARTPOLE, f"--data.wrappers=[{__name__}.Stalls]", "--trainer.val_check_interval=10"]


def result(folder):
    return [torch.load(f"{folder}/{name}.ckpt")["state_dict"] for name in ("last", "best")]


@pytest.mark.parametrize(
    ("step", "updates"),
    [(500, 0), (830, 4), (885, 10)],
    ids=["warm-up", "collection", "validation"],
)
@pytest.mark.slow
def test_sigterm_ends_a_hung_step_and_the_resume_is_exact(step, updates, monkeypatch, capsys):
    main(["fit", *STALLING, "--trainer.default_root_dir=straight"])
    monkeypatch.setenv("STALL_AT", str(Stalls.steps + step))
    with pytest.raises(SystemExit, match="143"):
        main(["fit", *STALLING])
    assert torch.load(LAST)["global_step"] == updates
    main(["fit", f"--ckpt_path={LAST}"])
    assert_same(result("runs/cartpole-0"), result("straight/cartpole-0"))
    assert "not exact" not in capsys.readouterr().out


@pytest.mark.skipif(sys.platform != "linux", reason="It hangs on a lock of Linux's C library.")
@pytest.mark.parametrize(
    ("ranks", "step", "updates"), [(1, 130, 3), pytest.param(2, 75, 6, marks=pytest.mark.slow)]
)
@pytest.mark.slow
def test_sigterm_ends_an_env_that_hangs_in_compiled_code(ranks, step, updates):
    flags = [*STALLING, "--data.warmup_env_steps=100", "--checkpoints.every_n_updates=3"]
    job = Job(ranks, "fit", *flags, variables={"STALL_AT": step, "STALL_IN_C": 1})
    assert "An env hangs" in job.output(143)
    assert torch.load(LAST)["global_step"] == updates


def test_a_long_warm_up_keeps_its_stored_steps(monkeypatch):
    flags = [*STALLING, "--data.warmup_env_steps=3000", "--data.total_env_steps=3080"]
    main(["fit", *flags, "--trainer.default_root_dir=straight"])
    monkeypatch.setenv("STALL_AT", str(Stalls.steps + 2500))
    with pytest.raises(SystemExit, match="143"):
        main(["fit", *flags])
    (side_file,) = Path(LAST).parent.glob("state-*/rank0.pt")
    assert torch.load(side_file)["data"]["replay"]["storage"]["steps_written"] == 2048
    main(["fit", f"--ckpt_path={LAST}"])
    assert_same(result("runs/cartpole-0"), result("straight/cartpole-0"))


def test_sigterm_ends_a_test(monkeypatch):
    main(["fit", *STALLING])
    monkeypatch.setenv("STALL_AT", str(Stalls.steps + 5))
    with pytest.raises(SystemExit, match="143"):
        main(["test", f"--ckpt_path={LAST}"])


def counting(env, *callbacks, **options):
    data = lean_data(env, total_env_steps=400, warmup_env_steps=40, seed=0)
    torch.manual_seed(0)
    return fit(data, RunCheckpoints(options.pop("folder", "run")), *callbacks, **options)


class Mendable(BreaksAt):
    """Breaks at its 300th step for as long as the variable BREAKS names a fault."""

    def __init__(self):
        super().__init__(300, None)

    def step(self, action):
        self.what = os.environ.get("BREAKS")
        return super().step(action)


@pytest.mark.parametrize(
    ("fault", "error"),
    [("raise", OSError), ("reward", NonFiniteError), ("observation", NonFiniteError)],
)
def test_a_failing_env_leaves_the_last_whole_update(fault, error, monkeypatch):
    expected = counting(Mendable, folder="straight").state_dict()
    monkeypatch.setenv("BREAKS", fault)
    for ckpt_path in (None, "run/last.ckpt"):  # Once more, before it is mended
        with pytest.raises(error):
            counting(Mendable, ckpt_path=ckpt_path)
        assert torch.load("run/last.ckpt")["global_step"] == (296 - 40) / 8
    monkeypatch.delenv("BREAKS")
    assert_same(counting(Mendable, ckpt_path="run/last.ckpt").state_dict(), expected)


class Poisons(L.Callback):
    def on_train_batch_start(self, trainer, module, batch, batch_idx):
        if trainer.global_step == 7:
            batch.reward.fill_(np.nan)


def test_a_nan_loss_saves_the_weights_from_before_it(capsys):
    watch = AfterUpdate(lambda _, model, __: {k: v.clone() for k, v in model.state_dict().items()})
    with pytest.raises(NonFiniteError, match="at update 8"):
        counting(Counter, watch, Poisons())
    assert_same(torch.load("run/last.ckpt")["state_dict"], watch.seen[6])
    counting(Counter, ckpt_path="run/last.ckpt")
    assert "not exact: the run failed within an update" in capsys.readouterr().out


def test_a_failure_within_an_update_does_not_replace_an_exact_checkpoint():
    data = lean_data(Counter, total_env_steps=400, warmup_env_steps=40)
    with pytest.raises(NonFiniteError):
        fit(data, RunCheckpoints("run", every_n_updates=5), Poisons())
    saved = [torch.load(f"run/{name}.ckpt")["global_step"] for name in ("last", "interrupted")]
    assert saved == [5, 7]
    data = lean_data(Counter, total_env_steps=400, warmup_env_steps=40)
    fit(data, RunCheckpoints("run"), ckpt_path="run/interrupted.ckpt")
    assert sorted(path.name for path in Path("run").glob("[!.]*")) == ["last.ckpt", "state-44-0"]


def test_nan_weights_are_never_saved():
    def ruin(trainer, model, batch):
        if trainer.global_step == 7:
            next(model.network.parameters()).data.fill_(np.nan)

    data = lean_data(Counter, total_env_steps=400, warmup_env_steps=40)
    with pytest.raises(NonFiniteError):
        fit(data, AfterUpdate(ruin), RunCheckpoints("run", every_n_updates=1))
    assert [path.name for path in Path("run").glob("*.ckpt")] == ["last.ckpt"]
    assert torch.load("run/last.ckpt")["global_step"] == 6


@pytest.mark.slow
def test_a_folder_has_one_owner_and_its_lock_dies_with_it(capsys):
    main(["fit", *CARTPOLE])
    before = sorted(Path(LAST).parent.rglob("*"))
    hold = "from lightning_rl._utils.files import claim; import pathlib, time; "
    hold += "lock = claim(pathlib.Path('runs/cartpole-0')); print(flush=True); time.sleep(600)"
    longer = ["fit", f"--ckpt_path={LAST}", "--data.total_env_steps=1080"]
    with subprocess.Popen([sys.executable, "-c", hold], stdout=subprocess.PIPE) as owner:
        try:
            owner.stdout.readline()
            with pytest.raises(SystemExit, match="2"):
                main(longer)
            with pytest.raises(CheckpointError, match="Another process is running"):
                counting(Counter, folder="runs/cartpole-0")
        finally:
            owner.kill()
    assert "Another process is running in runs/cartpole-0" in capsys.readouterr().err
    assert sorted(Path(LAST).parent.rglob("*")) == before
    main(longer)
    assert torch.load(LAST)["global_step"] == 47


def test_a_running_fit_holds_its_folder():
    def try_again(trainer, model, batch):
        with pytest.raises(CheckpointError, match="Another process is running"):
            counting(Counter)

    assert counting(Counter, AfterUpdate(try_again), max_steps=1).trainer.global_step == 1


class FillsTheDisk(L.Callback):
    def on_train_batch_start(self, trainer, *_):
        if trainer.global_step == 5:
            resource.setrlimit(resource.RLIMIT_FSIZE, (10, 10))


@pytest.mark.slow
def test_a_disk_that_fills_under_tensorboard_gets_one_message():
    flags = [f"--trainer.callbacks+={__name__}.FillsTheDisk", "--trainer.log_every_n_steps=1"]
    flags.append("--checkpoints.every_n_updates=4")
    error = run_python("-m", "lightning_rl", "fit", *CARTPOLE, *flags, status=2).stderr
    assert error.count("\n") == 1
    assert "File too large" in error
    assert torch.load(LAST)["global_step"] == 4


@pytest.mark.parametrize(
    "limit",
    [
        {"max_steps": 7},
        {"limit_train_batches": 7, "max_epochs": 1, "check_val_every_n_epoch": None},
        {"limit_train_batches": 0.16, "check_val_every_n_epoch": 3, "val_check_interval": 1.0},
    ],
    ids=lambda limit: next(iter(limit)),
)
def test_a_run_that_a_limit_ends_has_a_best_checkpoint(limit):
    bar = {"enable_progress_bar": True}
    counting(Counter, **{"val_check_interval": 20, **limit, **bar})
    assert torch.load("run/best.ckpt")["global_step"] == 7
    counting(Counter, folder="off", max_steps=7)
    assert not Path("off/best.ckpt").exists()


def mapped():
    return [each.path for each in psutil.Process().memory_maps() if os.getcwd() in each.path]


class Looks(L.Callback):
    def on_train_start(self, trainer, module):
        assert not mapped()


@pytest.mark.skipif(sys.platform != "linux", reason="It reads Linux's table of mapped files.")
def test_nothing_stays_mapped_after_a_resume():
    sampler = "--data.sampler=torchrl.data.SamplerWithoutReplacement"
    main(["fit", *CARTPOLE, sampler, "--trainer.max_steps=3"])
    main(
        [
            "fit",
            f"--ckpt_path={LAST}",
            "--trainer.max_steps=4",
            f"--trainer.callbacks+={__name__}.Looks",
        ]
    )
    model = DQN.load_from_checkpoint(LAST)
    assert (model.num_actions, mapped()) == (2, [])


class KeepsAnArray(L.Callback):
    def __init__(self, from_update=0):
        self.from_update, self.state = from_update, {}

    def on_train_batch_start(self, trainer, *_):
        self.state = {"history": np.zeros(2)} if trainer.global_step >= self.from_update else {}

    def state_dict(self):
        return self.state if self.from_update else {"history": np.zeros(2)}


def test_a_state_that_could_not_be_read_back_is_refused_before_any_update():
    watch = AfterUpdate(lambda *_: None)
    with pytest.raises(CheckpointError, match=r"ndarray at .*\['KeepsAnArray'\]\['history'\]"):
        counting(Counter, KeepsAnArray(), watch)
    assert not watch.seen
    assert not list(Path("run").glob("*.ckpt"))


def test_a_state_that_becomes_unreadable_does_not_replace_a_checkpoint():
    data = lean_data(Counter, total_env_steps=400, warmup_env_steps=40)
    with pytest.raises(CheckpointError, match="cannot hold the ndarray"):
        fit(data, KeepsAnArray(from_update=7), RunCheckpoints("run", every_n_updates=5))
    assert torch.load("run/last.ckpt", weights_only=True)["global_step"] == 5


def sigterm_at(update):
    def send(trainer, *_):
        if trainer.global_step == update:
            signal.raise_signal(signal.SIGTERM)

    return AfterUpdate(send)


def test_two_savers_are_refused():
    with pytest.raises(LightningRLError, match="two RunCheckpoints"):
        counting(Counter, RunCheckpoints("copy"))


def test_a_subclass_with_a_loader_of_its_own_still_stops():
    class Listed(OnlineDataModule):
        def train_dataloader(self):
            return DataLoader([next(iter(super().train_dataloader()))] * 50, batch_size=None)

    with pytest.raises(SystemExit, match="143"):
        fit(Listed(Counter, total_env_steps=400, num_envs=1), sigterm_at(5), RunCheckpoints("run"))
    assert torch.load("run/last.ckpt")["global_step"] == 5


def test_an_env_that_exits_or_pays_beyond_float32_fails_the_run():
    class Leaves(Counter):
        def step(self, action):
            sys.exit(0)

    with pytest.raises(LightningRLError, match=r"called sys\.exit\(0\)"):
        counting(Leaves)
    with pytest.raises(NonFiniteError, match="infinite reward at env step 2"):
        counting(partial(Counter, rewards=(1, 1e39)), folder="other")
