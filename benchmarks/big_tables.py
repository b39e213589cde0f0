"""The time and memory of loading a big CSV file. Usage: python -m benchmarks.big_tables [ROWS …]"""

import resource
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl

from lightning_rl import OfflineDataModule

_STEPS_IN_AN_EPISODE = 50


def write(path: Path, rows: int) -> None:
    """Twenty columns, of which thirteen are measured numbers and two are categories."""
    rng, (episode, step) = np.random.default_rng(0), np.divmod(range(rows), _STEPS_IN_AN_EPISODE)
    columns = {
        "episode": episode,
        "step": step,
        **{f"x{n}": rng.normal(size=rows).round(4) for n in range(13)},
        **{
            name: pl.Series(["north", "south", "east", "west"]).gather(rng.integers(4, size=rows))
            for name in ("region", "wind", "action")
        },
        "reward": rng.normal(size=rows).round(2),
        "terminated": (step == _STEPS_IN_AN_EPISODE - 1) & (episode % 2 == 0),
    }
    pl.DataFrame(columns).write_csv(path)


def cost(read: Any, path: Path) -> tuple[float, float]:
    """The seconds, and the rise of the peak memory in GB."""
    before, start = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss, time.perf_counter()
    read(path)
    seconds = time.perf_counter() - start
    return seconds, (resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before) / 1e6


def in_a_new_process(*call: Any) -> Any:
    with ProcessPoolExecutor(1, get_context("spawn")) as pool:
        return pool.submit(*call).result()


if __name__ == "__main__":
    for rows in map(int, sys.argv[1:] or (1_000_000, 10_000_000)):
        with tempfile.TemporaryDirectory() as folder:
            in_a_new_process(write, path := Path(folder) / "log.csv", rows)
            bare, _ = in_a_new_process(cost, pl.read_csv, path)
            seconds, peak = in_a_new_process(cost, OfflineDataModule, path)
            print(
                f"{rows:,} rows, {path.stat().st_size / 1e9:.2f} GB: {seconds:.1f} s, which is "
                f"{seconds / bare:.1f} × Polars's bare read, and {peak:.2f} GB at the peak",
                flush=True,
            )
