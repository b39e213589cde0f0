"""Refuses what cannot fit before the run starts, not hours into it."""

import math
import shutil
from collections.abc import Sequence
from pathlib import Path

import psutil
import torch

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


def require_room_for_replay(
    buffer_size: int,
    step_bytes: int,
    directory: Path | None,
    device: torch.device,
    ranks_on_node: int,
) -> None:
    """Refuse a buffer that would run out of room once full."""
    needed = buffer_size * step_bytes
    if directory is not None:
        existing = next(filter(Path.exists, (directory, *directory.absolute().parents)))
        free, place, mend = shutil.disk_usage(existing).free, f" in {directory}", "free some disk"
    elif device.type == "cuda":
        free, place = torch.cuda.mem_get_info(device)[0], f" on {device}"
        mend, ranks_on_node = "keep the buffer in RAM (data.buffer_on_device=false)", 1
    else:
        free, place, mend = free_memory(), "", "keep the buffer on disk (data.buffer_dir=...)"
    if needed * ranks_on_node > free:
        ranks = f" on each of {ranks_on_node} ranks" if ranks_on_node > 1 else ""
        raise ConfigurationError(
            f"The replay buffer needs {gigabytes(needed * ranks_on_node)} (buffer_size="
            f"{buffer_size}{ranks}) but {gigabytes(free)} are free{place}.\n"
            f"Lower data.buffer_size or {mend}."
        )
