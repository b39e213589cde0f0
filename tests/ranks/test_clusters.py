"""The launcher decides the ranks, and a cluster's file system serves. SLURM is only imitated."""

import errno
import os
import stat
from pathlib import Path

import pytest
import torch

from lightning_rl import RunCheckpoints
from lightning_rl._lightning import launchers
from lightning_rl.cli import main
from lightning_rl.errors import ConfigurationError
from tests.helpers import fit, lean_data, run_python
from tests.jobs import Job

FIT = ["fit", "-c", "dqn/cartpole", "--data.total_env_steps=860", "--data.val_episodes=2"]
FIT += ["--trainer.val_check_interval=1.0"]


def assert_one_run_on_two_ranks():
    assert os.listdir("runs") == ["cartpole-0"]
    assert torch.load("runs/cartpole-0/last.ckpt")["lightning_rl"]["side_files"]["ranks"] == 2


def without_flags(*arguments):
    main(list(arguments))


def test_the_variables_of_torchrun_make_one_run():
    Job(2, *FIT, work=without_flags).output()
    assert_one_run_on_two_ranks()


@pytest.mark.slow
def test_torchrun_itself_makes_one_run():
    launch = ["-m", "torch.distributed.run", "--standalone", "--local_addr=127.0.0.1"]
    run_python(*launch, "--nproc_per_node=2", "-m", "lightning_rl", *FIT)
    assert_one_run_on_two_ranks()


def as_a_task(*arguments):
    rank = os.environ["RANK"]
    for name in ("RANK", "LOCAL_RANK", "NODE_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE"):
        del os.environ[name]
    os.environ.update(SLURM_PROCID=rank, SLURM_LOCALID=rank, SLURM_NODEID="0", SLURM_NNODES="1")
    main(list(arguments))


@pytest.mark.parametrize("name", ["job", "interactive"])
def test_the_tasks_of_srun_make_one_run(name):
    slurm = {"SLURM_NTASKS": 2, "SLURM_JOB_ID": 7, "SLURM_JOB_NAME": name}
    Job(2, *FIT, work=as_a_task, variables=slurm).output()
    assert_one_run_on_two_ranks()


@pytest.mark.parametrize(
    ("variables", "expected"),
    [
        ("SLURM_NTASKS=4", (1, 1)),  # The shell of salloc
        ("SLURM_NTASKS=4 SLURM_PROCID=0 ENVIRONMENT=BATCH SLURM_NNODES=2", (1, 1)),
        ("SLURM_STEP_NUM_TASKS=4 ENVIRONMENT=BATCH SLURM_STEP_NUM_NODES=2", (4, 2)),
        ("SLURM_STEP_NUM_TASKS=2 WORLD_SIZE=8 LOCAL_WORLD_SIZE=4", (8, 2)),  # srun torchrun
    ],
)
def test_only_started_processes_count(variables, expected, monkeypatch):
    for variable in variables.split():
        monkeypatch.setenv(*variable.split("="))
    assert launchers.launched() == expected


def test_the_shell_of_an_interactive_job_is_one_process(monkeypatch):
    monkeypatch.setenv("SLURM_STEP_NUM_TASKS", "4")
    monkeypatch.setenv("SLURM_PTY_PORT", "1234")
    monkeypatch.setattr("psutil.Process.terminal", lambda _: "/dev/pts/0")
    assert launchers.launched() == (1, 1)


def test_a_program_that_would_run_twice_is_refused(monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "2")
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "2")
    with pytest.raises(ConfigurationError, match="devices=2 and num_nodes=1"):
        fit(lean_data("CartPole-v1", total_env_steps=40))


@pytest.mark.parametrize("code", [errno.ENOSYS, errno.ENOLCK])
def test_a_file_system_with_no_locks_and_no_sync_of_folders(code, monkeypatch):
    def refuse(*_):
        raise OSError(code, os.strerror(code))

    def sync_files_only(descriptor, sync=os.fsync):
        if stat.S_ISDIR(os.fstat(descriptor).st_mode):
            raise OSError(errno.EINVAL, "Invalid argument")
        sync(descriptor)

    monkeypatch.setattr("fcntl.flock", refuse)
    monkeypatch.setattr(os, "fsync", sync_files_only)
    fit(lean_data("CartPole-v1", total_env_steps=40), RunCheckpoints("run"))
    Path("run/.lock").write_text("12345\nanother-node\n")
    data = lean_data("CartPole-v1", total_env_steps=80)
    fit(data, RunCheckpoints("run"), ckpt_path="run/last.ckpt")
    assert torch.load("run/last.ckpt")["OnlineDataModule"]["env_steps"] == 80
