"""Refuses what cannot fit before the run starts, not hours into it."""

from pathlib import Path

import psutil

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
