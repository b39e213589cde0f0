"""SLURM's requeue. Lightning's own handler saves no replay, and does so within an update."""

import os
import subprocess
from typing import Any

from lightning.pytorch.plugins.environments import SLURMEnvironment

from lightning_rl.errors import warn


def requeue_signal(trainer: Any) -> int | None:
    cluster = trainer._accelerator_connector.cluster_environment
    is_on = isinstance(cluster, SLURMEnvironment) and cluster.auto_requeue
    return cluster.requeue_signal if is_on else None


def job_id() -> str | None:
    """Each task of a job array has one of its own."""
    return os.environ.get("SLURM_JOB_ID")


def requeue() -> None:
    try:
        subprocess.run(["scontrol", "requeue", job_id() or ""], check=True, timeout=60)
    except (OSError, subprocess.SubprocessError) as error:
        warn(f"The job was not requeued: {error} The run is saved, so submit the job again.")
