"""Refuses what cannot fit before the run starts, not hours into it."""

import math
from collections.abc import Sequence
from pathlib import Path

import psutil

from lightning_rl.errors import ConfigurationError

_CGROUP = Path("/sys/fs/cgroup")


def free_memory() -> int:
    """Bytes of RAM still to be had, within the limit of the container if there is one."""
    free = int(psutil.virtual_memory().available)
    try:
        limit = int((_CGROUP / "memory.max").read_text())
    except (OSError, ValueError):
        return free
    return min(free, limit - int(psutil.Process().memory_info().rss))


def gigabytes(size: float) -> str:
    return f"{size / 1e9:,.1f} GB"


def require_room_for_batch(batch_size: int, observation_shape: Sequence[int]) -> None:
    needed, free = batch_size * 2 * 4 * math.prod(observation_shape), free_memory()
    if needed > free:
        raise ConfigurationError(
            f"One batch needs {gigabytes(needed)} (batch_size={batch_size}) but {gigabytes(free)} "
            "are free. Lower data.batch_size."
        )
