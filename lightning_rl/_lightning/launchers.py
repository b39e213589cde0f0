"""What torchrun and SLURM say through the environment, and SLURM's requeue."""

import os
import subprocess
from typing import Any

import psutil
from lightning.pytorch import Trainer
from lightning.pytorch.plugins.environments import SLURMEnvironment

from lightning_rl.errors import ConfigurationError, warn

_COUNTS = ("LOCAL_WORLD_SIZE", "SLURM_STEP_NUM_TASKS", "SLURM_NTASKS")


def launched() -> tuple[int, int]:
    """The processes that a launcher has started for this command, and their nodes."""
    told = os.environ
    if "LOCAL_WORLD_SIZE" in told:
        ranks = int(told.get("WORLD_SIZE", 1))
        return ranks, -(-ranks // int(told["LOCAL_WORLD_SIZE"]))
    if "SLURM_PTY_PORT" in told and psutil.Process().terminal():  # The shell of `srun --pty`
        return 1, 1
    # A batch script and salloc's shell hear of the job's tasks too, but are one process.
    is_a_task = "SLURM_PROCID" in told and told.get("ENVIRONMENT") != "BATCH"
    ranks = int(told.get("SLURM_STEP_NUM_TASKS") or (is_a_task and told.get("SLURM_NTASKS")) or 1)
    return ranks, min(ranks, int(told.get("SLURM_STEP_NUM_NODES") or told.get("SLURM_NNODES") or 1))


def join_the_tasks(per_node: int) -> None:
    """Lightning passes over srun's tasks without these, or in a job that is named like a shell."""
    if "LOCAL_WORLD_SIZE" not in os.environ:
        os.environ.setdefault("SLURM_NTASKS_PER_NODE", str(per_node))
        if not SLURMEnvironment.detect():
            os.environ["SLURM_JOB_NAME"] = "lightning-rl"


def act_alone() -> None:
    for name in _COUNTS:
        os.environ.pop(name, None)


def require_all_ranks(trainer: Trainer) -> None:
    ranks, nodes = launched()
    if ranks > trainer.world_size == 1:
        raise ConfigurationError(
            f"A launcher has started {ranks} processes, and each would make a run of its own. Give "
            f"the Trainer devices={-(-ranks // nodes)} and num_nodes={nodes}. For separate runs, "
            "use a job array or a study."
        )


def requeue_signal(trainer: Any) -> int | None:
    cluster = trainer._accelerator_connector.cluster_environment
    is_on = isinstance(cluster, SLURMEnvironment) and cluster.auto_requeue
    return cluster.requeue_signal if is_on else None


def job_id() -> str | None:
    """For one task of an array, the plain id would name the whole array."""
    if array := os.environ.get("SLURM_ARRAY_JOB_ID"):
        return f"{array}_{os.environ['SLURM_ARRAY_TASK_ID']}"
    return os.environ.get("SLURM_JOB_ID")


def requeue() -> None:
    """Lightning's own handler saves no replay, and does so within an update."""
    try:
        subprocess.run(["scontrol", "requeue", job_id() or ""], check=True, timeout=60)
    except (OSError, subprocess.SubprocessError) as error:
        warn(f"The job was not requeued: {error} The run is saved, so submit the job again.")
