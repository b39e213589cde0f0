"""One command starts a run, and goes on with it wherever and however it was stopped."""

import os
import re
import shutil
import signal
import sys
import time
from pathlib import Path

import lightning as L
import pytest
import torch

from lightning_rl.cli import main
from tests.helpers import assert_same, read_scalars
from tests.jobs import Job
from tests.toy_envs import BreaksAt

SHORT = ["--data.total_env_steps=1700", "--data.val_episodes=3", "--trainer.val_check_interval=0.5"]
SEED = "--seed_everything=0"
CARTPOLE = ["fit", "-c", "dqn/cartpole", *SHORT, SEED]
RAINBOW = ["fit", "-c", "dqn/cartpole_rainbow", *SHORT, SEED, "--data.warmup_env_steps=800"]
RING = ["fit", "-c", "td/ring", "--model.sequential=false", "--data.batch_size=8"]
RING += ["--data.sampling=markov", "--data.total_env_steps=1600", SHORT[-1], SEED]


class Signals(L.Callback):
    """Obeys the variable SEND, which holds a rank, an update and a signal."""

    def on_train_batch_end(self, trainer, *_):
        rank, update, name = os.environ.get("SEND", "- - -").split()
        if (rank, update) == (str(trainer.global_rank), str(trainer.global_step)):
            signal.raise_signal(getattr(signal, name))


SIGNALS = f"--trainer.callbacks+={__name__}.Signals"


def result(run):
    return [torch.load(f"{run}/{name}.ckpt")["state_dict"] for name in ("last", "best")]


def updates(run):
    return torch.load(f"{run}/last.ckpt")["global_step"]


@pytest.mark.slow
def test_a_finished_run_says_so_and_other_settings_are_refused_by_name(capsys):
    main([*CARTPOLE, "--run_folder=run"])
    before = Path("run/last.ckpt").read_bytes()
    main([*CARTPOLE, "--run_folder=run"])
    assert "The run is finished" in capsys.readouterr().out
    for change in ("model.gamma=0.5", "data.n_step=2", "seed_everything=3"):
        with pytest.raises(SystemExit, match="2"):
            main([*CARTPOLE, "--run_folder=run", f"--{change}"])
        assert change.partition("=")[0] in capsys.readouterr().err
    assert Path("run/last.ckpt").read_bytes() == before
    main(["fit", "--run_folder=run", "--data.total_env_steps=1760"])
    assert (updates("run"), os.listdir()) == (160, ["run"])


def test_the_folders_config_stays_the_record_of_what_was_trained(capsys):
    command = ["fit", "--data.env=CartPole-v1", "--data.total_env_steps=80", "--run_folder=run"]
    command += ["--data.updates_per_collect=1", "--trainer.val_check_interval=1.0"]
    main([*command, "--model.gamma=0.5"])
    record = Path("run/config.yaml").read_text()
    main([*command, "--model.gamma=0.5", "--epsilon.end=0.5"])
    with pytest.raises(SystemExit, match="2"):
        main([*command, "--model.gamma=0.9"])
    assert "model.gamma is 0.9, but the saved run has 0.5" in capsys.readouterr().err
    assert Path("run/config.yaml").read_text() == record


def test_a_users_own_config_in_the_folder_is_kept(capsys):
    Path("config.yaml").write_text("gravity: 3.7")
    with pytest.raises(SystemExit, match="2"):
        main([*CARTPOLE, "--run_folder=."])
    assert "no run wrote" in capsys.readouterr().err
    assert Path("config.yaml").read_text() == "gravity: 3.7"


@pytest.mark.slow
def test_a_run_that_died_before_its_first_save_starts_again_in_its_folder():
    main([*CARTPOLE, "--run_folder=straight"])
    command = [*CARTPOLE, "--run_folder=run", SIGNALS]
    Job(1, *command, variables={"SEND": "0 120 SIGKILL"}).output(-signal.SIGKILL)
    assert "model.gamma" in Job(1, *command, "--model.gamma=0.5").output(2)
    time.sleep(1)  # TensorBoard orders event files by the second in which each began.
    main(command)
    assert_same(result("run"), result("straight"))
    assert read_scalars("run")["val/return"] == read_scalars("straight")["val/return"]


@pytest.mark.parametrize(
    ("settings", "rank"),
    [
        (CARTPOLE, 0),
        pytest.param(RAINBOW, 1, marks=pytest.mark.slow),
        pytest.param(RING, 1, marks=pytest.mark.slow),
    ],
    ids=["dqn", "rainbow", "td"],
)
def test_sigterm_to_one_rank_stops_both_and_the_run_ends_bit_identical(settings, rank):
    Job(2, *settings, "--run_folder=straight").output()
    command = [*settings, "--run_folder=run", SIGNALS]
    said = Job(2, *command, variables={"SEND": f"{rank} 9 SIGTERM"}).output(143)
    assert said.count("lightning-rl fit --ckpt_path") == 1
    assert 9 <= updates("run") <= 9 + 64 < updates("straight")
    assert "not exact" not in Job(2, *command).output()
    assert_same(result("run"), result("straight"))


@pytest.mark.slow
def test_nodes_with_folders_of_their_own_go_on_after_one_is_killed():
    command = [*CARTPOLE, "--run_folder=run", "--checkpoints.every_n_updates=40", SIGNALS]
    Job(2, *command).output()
    job = Job(2, *command, folders=["a", "b"], variables={"SEND": "1 100 SIGKILL"})
    assert 0 not in job.finish()[0]
    assert updates("a/run") == 80
    assert "not exact" not in Job(2, *command, folders=["a", "b"]).output()
    assert_same(result("a/run"), result("run"))
    shutil.rmtree("b")
    assert "Only some nodes" in Job(2, *command, folders=["a", "b"]).output(2)


@pytest.mark.parametrize("folders", [None, ["a", "b"]], ids=["one node", "two nodes"])
@pytest.mark.slow
def test_ranks_that_start_apart_share_one_fresh_seed(folders):
    command = [each for each in CARTPOLE if each != SEED]
    said = Job(2, *command, "--run_folder=run", folders=folders).output()
    (seed,) = re.findall(r"The seed is (\d+)", said)
    Job(2, *command, "--run_folder=again", f"--seed_everything={seed}").output()
    assert_same(result("a/run" if folders else "run"), result("again"))


def breaks_on_rank_1():
    return BreaksAt(450 if os.environ.get("BREAKS") == os.environ["RANK"] else -1, "raise")


@pytest.mark.slow
def test_a_rank_whose_env_fails_ends_the_job_and_the_periodic_checkpoint_resumes_exactly():
    command = [*CARTPOLE, f"--data.env={__name__}.breaks_on_rank_1", "--seed_everything=0"]
    Job(2, *command, "--run_folder=straight").output()
    command += ["--run_folder=run", "--checkpoints.every_n_updates=5"]
    statuses, said = Job(2, *command, variables={"BREAKS": 1}).finish()
    assert 0 not in statuses
    assert "the simulator lost its licence" in said
    assert updates("run") == 15
    assert "not exact" not in Job(2, *command).output()
    assert_same(result("run"), result("straight"))


@pytest.mark.parametrize("folder", [["--run_folder=runs/cartpole-0"], []], ids=["named", "chosen"])
@pytest.mark.slow
def test_slurms_requeue_signal_saves_and_the_requeued_job_goes_on(folder):
    main([*CARTPOLE, "--run_folder=straight"])
    Path("scontrol").write_text(f"#!{sys.executable}\nimport sys; print('Asked to', *sys.argv[1:])")
    Path("scontrol").chmod(0o755)
    slurm = {"SLURM_JOB_ID": 7, "SLURM_JOB_NAME": "job", "SLURM_NTASKS": 1, "PATH": Path.cwd()}
    slurm |= dict.fromkeys(("SLURM_PROCID", "SLURM_LOCALID", "SLURM_NODEID"), 0)
    slurm |= {} if folder else {"SLURM_ARRAY_JOB_ID": 7, "SLURM_ARRAY_TASK_ID": 3}
    command = [*CARTPOLE, *folder, SIGNALS]
    job = Job(1, *command, variables=slurm | {"SEND": "0 30 SIGUSR1"})
    assert f"Asked to requeue {'7' if folder else '7_3'}\n" in job.output(128 + signal.SIGUSR1)
    assert updates("runs/cartpole-0") == 30
    Job(1, *command, variables=slurm | {"SLURM_RESTART_COUNT": 1}).output()
    assert os.listdir("runs") == ["cartpole-0"]
    assert_same(result("runs/cartpole-0"), result("straight"))


def stored_steps(run):
    states = [torch.load(path)["data"]["replay"] for path in sorted(Path(run).glob("state-*/*"))]
    return [state["storage"]["steps_written"] for state in states]


@pytest.mark.slow
def test_another_number_of_ranks_keeps_the_clocks_and_the_replay(capsys):
    main([*CARTPOLE, "--run_folder=run"])
    said = Job(2, "fit", "--run_folder=run", "--data.total_env_steps=1820").output()
    assert "not exact: the run was saved on 1 rank(s) and resumes on 2" in said
    assert stored_steps("run") == [910, 910]
    main([*CARTPOLE, "--run_folder=run", "--data.total_env_steps=1880"])
    assert "saved on 2 rank(s) and resumes on 1" in capsys.readouterr().out
    assert (stored_steps("run"), updates("run")) == ([1880], 180)


def test_a_checkpoint_from_a_cluster_is_used_on_what_is_here(capsys):
    main([*CARTPOLE, "--run_folder=run"])
    config = Path("run/config.yaml")
    places = {"num_nodes: 1": "num_nodes: 2", "devices: 1": "devices: 4"}
    places |= {"accelerator: cpu": "accelerator: gpu", "strategy: auto": "strategy: ddp"}
    for here, there in places.items():
        assert here in config.read_text()
        config.write_text(config.read_text().replace(here, there))
    main(["test", "--ckpt_path=run/best.ckpt"])
    assert "test/return" in capsys.readouterr().out
    main(["export", "--ckpt_path=run/best.ckpt", "--output=q.pt2"])
    assert torch.export.load("q.pt2").module()(torch.zeros(2, 4)) is not None
    with pytest.raises(SystemExit, match="2"):
        main(["fit", "--run_folder=run", "--trainer.accelerator=cpu"])
    assert "nothing has started the other nodes" in capsys.readouterr().err
