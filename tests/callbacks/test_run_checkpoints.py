import os
import resource
import shlex
import shutil
import signal
from functools import partial
from pathlib import Path

import lightning as L
import pytest
import torch
from torch import nn
from torchrl.collectors import Collector
from torchrl.data import LazyTensorStorage, ReplayBuffer

from lightning_rl import DQN, EpsilonDecay, RunCheckpoints, TargetUpdate
from lightning_rl.cli import main
from lightning_rl.errors import CheckpointError
from tests.helpers import (
    AfterUpdate,
    assert_same,
    fit,
    frozen_dqn,
    lean_data,
    read_scalars,
    run_python,
)
from tests.toy_envs import Counter, Unrepeatable

CARTPOLE = ["-c", "dqn/cartpole", "--data.total_env_steps=1040", "--data.val_episodes=2"]
CARTPOLE.append("--seed_everything=0")
LAST = "runs/cartpole-0/last.ckpt"


class SignalAt(L.Callback):
    """Signals this process in the middle of the updates named by the variable SIGNAL_AT."""

    def on_before_backward(self, trainer, pl_module, loss):
        if str(trainer.global_step + 1) in os.environ.get("SIGNAL_AT", "").split():
            for name in os.environ.get("SIGNALS", "SIGTERM").split():
                signal.raise_signal(getattr(signal, name))

    def on_train_batch_start(self, trainer, pl_module, batch, batch_idx):
        if not pl_module.automatic_optimization:
            self.on_before_backward(trainer, pl_module, None)


SIGNALLED = f"--trainer.callbacks+={__name__}.SignalAt"


def whole_state(folder):
    last, best = (
        torch.load(Path(folder, n), weights_only=True) for n in ("last.ckpt", "best.ckpt")
    )
    (side_file,) = Path(folder).glob("state-*/rank0.pt")
    kept = [last[key] for key in ("state_dict", "optimizer_states", "lr_schedulers", "global_step")]
    return [*kept, best["state_dict"], torch.load(side_file, weights_only=True)["data"]]


@pytest.mark.filterwarnings("ignore:Evaluation stopped an episode")
@pytest.mark.parametrize(
    ("settings", "moments"),
    [
        ([*CARTPOLE, "--data.updates_per_collect=3", "--data.buffer_size=301"], "1 17 30 31 119"),
        pytest.param(
            shlex.split(
                "-c dqn/pong --data.total_env_steps=320 --data.warmup_env_steps=128 "
                "--data.num_envs=2 --data.atari.sticky_action_probability=0.25 "
                "--data.max_eval_episode_steps=20 --data.val_episodes=1 --data.buffer_size=200"
            ),
            "7 12",
            marks=pytest.mark.slow,
        ),
        (["-c", "dqn/cartpole_rainbow", *CARTPOLE[2:], "--data.buffer_size=301"], "4 15"),
        ([*CARTPOLE, "--trainer.precision=64-true"], "4"),
        (["-c", "td/sphere", "--data.total_env_steps=2000", "--data.sampling=markov"], "2 5"),
        (
            ["-c", "td/frozenlake", "--data.total_env_steps=1920", "--data.warmup_env_steps=640"],
            "3 10",
        ),
    ],
    ids=["cartpole", "pong", "rainbow", "float64", "sphere", "frozenlake"],
)
def test_a_stopped_run_ends_bit_identical(settings, moments, monkeypatch, capsys):
    fit_command = ["fit", *settings, SIGNALLED, "--trainer.val_check_interval=0.25"]
    fit_command.append("--seed_everything=0")
    main([*fit_command, "--trainer.default_root_dir=straight"])
    monkeypatch.setenv("SIGNAL_AT", moments)
    for _ in moments.split():
        with pytest.raises(SystemExit) as stop:
            main(fit_command)
        assert stop.value.code == 143
        fit_command = shlex.split(
            capsys.readouterr().out.partition("lightning-rl ")[2].splitlines()[0]
        )
    main(fit_command)

    (straight,), (resumed,) = Path("straight").iterdir(), Path("runs").iterdir()
    assert_same(whole_state(resumed), whole_state(straight))
    curves = (
        ["val/return", "train/loss"] if "dqn" in settings[1] else ["val/error", "train/td_error"]
    )
    for name in curves:
        assert read_scalars(resumed)[name] == read_scalars(straight)[name]


@pytest.mark.slow
def test_killed_runs_resume_to_the_same_result():
    assert "4 of 4" in run_python("-m", "tests.kill_and_resume", 4, 1).stdout


@pytest.mark.slow
def test_ctrl_c_saves_and_a_second_exits_at_once(monkeypatch):
    monkeypatch.setenv("SIGNAL_AT", "3")
    monkeypatch.setenv("SIGNALS", "SIGINT")
    with pytest.raises(SystemExit) as stop:
        main(["fit", *CARTPOLE, SIGNALLED])
    assert (stop.value.code, torch.load(LAST)["global_step"]) == (130, 3)
    monkeypatch.setenv("SIGNAL_AT", "5")
    monkeypatch.setenv("SIGNALS", "SIGINT SIGINT")
    run_python("-m", "lightning_rl", "fit", "--ckpt_path", LAST, status=130)
    assert torch.load(LAST)["global_step"] == 3


def with_dropout(shape, actions):
    return nn.Sequential(nn.Linear(*shape, 16), nn.Dropout(0.3), nn.Linear(16, actions))


def fit_to(total_env_steps, folder, env="CartPole-v1", resume=False, **options):
    torch.manual_seed(resume)  # A resumed run must not depend on it.
    data = lean_data(
        env, total_env_steps=total_env_steps, warmup_env_steps=40, seed=0, n_step=3, **options
    )
    model = DQN(
        data.observation_shape,
        data.num_actions,
        network=with_dropout,
        optimizer=torch.optim.Adam,
        lr_scheduler=partial(torch.optim.lr_scheduler.ExponentialLR, gamma=0.99),
    )
    callbacks = (RunCheckpoints(folder), TargetUpdate(7), EpsilonDecay(env_steps=1500))
    last = f"{folder}/last.ckpt" if resume else None
    fit(data, *callbacks, model=model, ckpt_path=last)
    stored = data.replay_buffer[:]
    stored = stored._asdict() if isinstance(stored, tuple) else stored.to_dict()
    return model.state_dict(), model.epsilon, model.trainer.optimizers[0].state_dict(), stored


@pytest.mark.parametrize(
    "options",
    [
        lambda: {"buffer_size": 300},
        lambda: {"replay_buffer": ReplayBuffer(storage=LazyTensorStorage(300))},
    ],
    ids=["default", "own"],
)
@pytest.mark.slow
def test_raising_the_budget_five_times_in_moved_folders_equals_one_run(options):
    fit_to(200, "0", **options())
    for number, budget in enumerate([400, 1000, 1000, 1600, 2000], 1):
        shutil.move(str(number - 1), str(number))
        extended = fit_to(budget, str(number), resume=True, **options())
    assert_same(extended, fit_to(2000, "straight", **options()))


def test_a_longer_budget_stretches_the_step_size_and_says_so(capsys):
    main(["fit", *CARTPOLE])
    longer = ["--data.total_env_steps=1280", "--trainer.max_steps=60"]
    main(["fit", f"--ckpt_path={LAST}", *longer])
    assert "Schedules tied to it are recomputed" in capsys.readouterr().out
    assert torch.load(LAST)["lr_schedulers"][0]["updates"] == 60


@pytest.mark.parametrize(("size", "kept"), [(50, 50), (1000, 108)])
def test_a_buffer_of_another_size_keeps_what_fits(size, kept):
    before = fit_to(200, "run", buffer_size=100)[-1]["observation"]
    after = fit_to(208, "run", resume=True, buffer_size=size)[-1]["observation"]
    assert len(after) == kept
    assert sum(row in before.tolist() for row in after.tolist()) == kept - 8


@pytest.mark.parametrize(
    "options", [{"env": Unrepeatable}, {"env": Counter, "collector": Collector}]
)
def test_envs_that_cannot_be_restored_restart_and_the_replay_stays(options, capsys):
    before = fit_to(200, "run", **options)[-1]
    after = fit_to(240, "run", resume=True, **options)[-1]
    assert "cannot be restored" in capsys.readouterr().out
    assert torch.equal(after["observation"][:198], before["observation"])
    assert len(after["observation"]) == 238
    assert (after["next_observation"] > after["observation"]).all()


def test_a_stock_checkpoint_resumes_its_clocks_and_refills(capsys):
    options = {"warmup_env_steps": 40, "seed": 0}
    first = fit(lean_data("CartPole-v1", total_env_steps=120, **options))
    first.trainer.save_checkpoint("plain.ckpt")
    data = lean_data("CartPole-v1", total_env_steps=240, **options)
    assert fit(data, ckpt_path="plain.ckpt").trainer.global_step == 20
    assert data.env_steps == 240
    assert "refills the buffer" in capsys.readouterr().out


def test_best_holds_the_best_of_the_whole_run_and_last_the_latest():
    class PaysTheAction(Counter):
        def step(self, action):
            return self._observation, action, True, False, {}

    def prefer(trainer, model, batch):
        model.network.rows.data = torch.eye(10)[[[1, 9, 2][trainer.global_step - 1]]]

    for budget, last in [(16, None), (24, "run/last.ckpt")]:
        data = lean_data(
            partial(PaysTheAction, actions=10), total_env_steps=budget, warmup_env_steps=0, n_step=1
        )
        callbacks = (AfterUpdate(prefer), RunCheckpoints("run"))
        fit(data, *callbacks, model=frozen_dqn([[0] * 10]), val_check_interval=1, ckpt_path=last)
    best, last = (
        torch.load(f"run/{name}.ckpt")["state_dict"]["network.rows"] for name in ("best", "last")
    )
    assert (best.argmax(), last.argmax()) == (9, 2)


def test_initial_weights_start_a_fresh_run_with_its_own_epsilon():
    main(["fit", *CARTPOLE])
    fresh = ["--epsilon.start=0.1", "--data.warmup_env_steps=0", "--model.optimizer.lr=0"]
    main(
        [
            "fit",
            *CARTPOLE,
            f"--initial_weights={LAST}",
            *fresh,
            "--trainer.max_steps=1",
            "--trainer.log_every_n_steps=1",
        ]
    )
    assert read_scalars("runs/cartpole-1")["train/epsilon"][0][1] == pytest.approx(0.1)
    assert_same(*(torch.load(f"runs/cartpole-{n}/last.ckpt")["state_dict"] for n in (0, 1)))


def test_a_full_disk_leaves_the_last_checkpoint_whole():
    fit_to(200, "run")
    before = {path: path.read_bytes() for path in Path("run").rglob("*.*")}
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (30_000, limits[1]))
    try:
        with pytest.raises(
            CheckpointError, match=r"File too large\. The previous checkpoint is intact"
        ):
            fit_to(2000, "run", resume=True)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert {path: path.read_bytes() for path in Path("run").rglob("*.*")} == before


def test_another_runs_folder_is_not_overwritten():
    fit_to(200, "run")
    with pytest.raises(CheckpointError, match="checkpoints of another run"):
        fit_to(200, "run")


def files_in(folder):
    return {p.relative_to(folder).as_posix() for p in Path(folder).rglob("*") if p.is_file()}


def test_only_what_the_run_wrote_is_ever_removed():
    mine = ["state-2024-01-survey/answers.csv", "state-34-0.backup/rank0.pt", "state-7-0/rank0.pt"]
    mine += ["interrupted-1-2/rank0.pt", "interrupted.ckpt", ".x.partial", "state-20-1/notes.txt"]
    for name in mine[:-1]:
        Path("run", name).parent.mkdir(parents=True, exist_ok=True)
        Path("run", name).write_text(name)
    fit_to(200, "run")
    (side,) = {name for name in files_in("run") if name.endswith(".pt")} - {*mine}
    mine[-1] = side.replace("rank0.pt", "notes.txt")
    Path("run", mine[-1]).write_text(mine[-1])
    fit_to(240, "run", resume=True)
    assert [Path("run", name).read_text() for name in mine] == mine
    assert files_in("run") - {*mine, ".lock", "best.ckpt"} == {"last.ckpt", "state-25-0/rank0.pt"}


@pytest.mark.parametrize("renames", [0, 1, 2])
def test_what_a_killed_save_left_is_removed_by_the_resume(renames, monkeypatch):
    fit_to(200, "run")
    rename, done = Path.replace, []

    def copy_the_moment(draft, target):
        if len(done) == renames:
            shutil.copytree("run", "killed")
        done.append(rename(draft, target))
        if len(done) == renames == 2:
            shutil.copytree("run", "killed")
            done.append(None)

    with monkeypatch.context() as patch:
        patch.setattr(Path, "replace", copy_the_moment)
        fit_to(240, "run", resume=True)
    for draft in Path("killed").rglob("*.partial"):  # As if of another process.
        draft.rename(str(draft).replace(str(os.getpid()), "1"))
    record = Path("killed/.leftovers")
    record.write_text(record.read_text().replace(str(os.getpid()), "1"))
    assert len(files_in("killed")) > len(files_in("run")) + 1
    fit_to(280, "killed", resume=True)
    assert files_in("killed") - {".lock", "best.ckpt"} == {"last.ckpt", "state-30-0/rank0.pt"}
    assert len(list(Path("killed").glob("state-*"))) == 1


def test_conflicts_and_damage_are_named_and_change_nothing(capsys):
    main(["fit", *CARTPOLE])
    run = Path(LAST).parent
    before = {name: (run / name).read_bytes() for name in ("last.ckpt", "best.ckpt", "config.yaml")}

    def refusal(*flags):
        with pytest.raises(SystemExit):
            main(["fit", f"--ckpt_path={LAST}", *flags])
        return capsys.readouterr().err

    assert "model.optimizer is" in refusal("--model.optimizer.eps=0.5")
    assert "model.gamma is 0.5, but the saved run has" in refusal("--model.gamma=0.5")
    assert "data.n_step is 2" in refusal("--data.n_step=2")
    assert "seed_everything is 7" in refusal("--seed_everything=7")
    assert "observation_shape=(4,), but this run has (6,)" in refusal("--data.env=Acrobot-v1")
    assert "has already taken 1,040" in refusal("--data.total_env_steps=900")
    assert "holds weights only" in refusal(f"--ckpt_path={run / 'best.ckpt'}")
    (side_file,) = run.glob("state-*/rank0.pt")
    side_file.write_bytes(side_file.read_bytes()[:999])
    assert "rank0.pt cannot be read: it is truncated" in refusal()
    side_file.unlink()
    assert "rank0.pt is missing" in refusal()
    assert {name: (run / name).read_bytes() for name in before} == before


def test_a_resume_under_another_collector_plays_new_episodes():
    fit_to(200, "run")
    observations = fit_to(400, "run", resume=True, collector=Collector)[-1]["observation"]
    assert len(observations.unique(dim=0)) == len(observations) == 398
