"""Every large allocation is sized here against what is free, before it is made."""

import contextlib
import math
import os
import shutil
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import psutil
import torch

from lightning_rl._utils.files import nearest_existing
from lightning_rl.errors import ConfigurationError

_CGROUP, _OWN_GROUPS = Path("/sys/fs/cgroup"), Path("/proc/self/cgroup")
# By the controller that a line of `_OWN_GROUPS` names: none in version 2.
_LIMIT_FILES = {"": "memory.max", "memory": "memory.limit_in_bytes"}


def _group_limits() -> Iterator[int]:
    """Those of this process's cgroup and of each one above it, as a job's limit may be on any."""
    for line in _OWN_GROUPS.read_text().splitlines() if _OWN_GROUPS.exists() else ():
        _, controllers, path = line.split(":", 2)
        for controller in _LIMIT_FILES.keys() & controllers.split(","):
            own = Path(path.lstrip("/"))
            for group in (own, *own.parents):
                with contextlib.suppress(OSError, ValueError):
                    yield int((_CGROUP / controller / group / _LIMIT_FILES[controller]).read_text())


def free_memory() -> int:
    """Bytes of RAM still to be had, within a container's limit and that of `ulimit -v`."""
    process = psutil.Process()
    used, free = process.memory_info(), [psutil.virtual_memory().available]
    free += [limit - used.rss for limit in _group_limits()]
    if sys.platform == "linux" and (limit := process.rlimit(psutil.RLIMIT_AS)[0]) > 0:
        free.append(limit - used.vms)
    return max(0, int(min(free)))


def gigabytes(size: float) -> str:
    return f"{size / 1e9:,.1f} GB"


class Place(NamedTuple):
    """RAM, a folder or a device. The ranks of a node share the first two."""

    directory: Path | None = None
    device: torch.device = torch.device("cpu")
    ranks_on_node: int = 1

    @property
    def is_ram(self) -> bool:
        return self.directory is None and self.device.type != "cuda"

    def require_room(self, needed: int, what: str, setting: str, fix: str, gap: str = " ") -> None:
        """Refuse `what` if its bytes do not fit. `setting` is what makes it so large."""
        ranks, where = self.ranks_on_node, ""
        if self.directory is not None:
            free = shutil.disk_usage(nearest_existing(self.directory)).free
            where = f" in {self.directory}"
        elif self.device.type == "cuda":
            free, where, ranks = torch.cuda.mem_get_info(self.device)[0], f" on {self.device}", 1
        else:
            free = free_memory()
        if needed * ranks > free:
            each = f" on each of {ranks} ranks" if ranks > 1 else ""
            raise ConfigurationError(
                f"{what} needs {gigabytes(needed * ranks)} ({setting}{each}) but "
                f"{gigabytes(free)} are free{where}.{gap}{fix}"
            )

    def require_room_for_replay(self, needed: int, setting: str) -> None:
        other = "keep the buffer on disk (data.buffer_dir=...)"
        if not self.is_ram:
            in_ram = "keep the buffer in RAM (data.buffer_on_device=false)"
            other = "free some disk" if self.directory else in_ram
        self.require_room(
            needed, "The replay buffer", setting, f"Lower data.buffer_size or {other}.", "\n"
        )

    def receive(self, tensor: torch.Tensor) -> torch.Tensor:
        """Only CUDA has read a temporary by the time that a copy which does not block returns."""
        return tensor.to(self.device, non_blocking=self.device.type == "cuda")

    def allocate(self, shape: tuple[int, ...], dtype: np.dtype[Any]) -> Any:
        """An array, or on a device a tensor. RAM is not touched until it is written to."""
        if self.device.type != "cpu":
            return torch.empty(shape, dtype=getattr(torch, dtype.name), device=self.device)
        if self.directory is None:
            return np.empty(shape, dtype)
        self.directory.mkdir(parents=True, exist_ok=True)
        # A file with no name: its space is freed however the process ends.
        with tempfile.TemporaryFile(dir=self.directory) as file:
            if hasattr(os, "posix_fallocate"):  # Else a full disk kills the process at some write.
                os.posix_fallocate(file.fileno(), 0, math.prod(shape) * dtype.itemsize)
            return np.asarray(np.memmap(file, dtype, "r+", shape=shape))


RAM = Place()
