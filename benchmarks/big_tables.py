"""The time and memory that big CSV files take.

python -m benchmarks.big_tables [ROWS …]     loads them
python -m benchmarks.big_tables fit          learns from a million rows, and from 1,000 actions
"""

import contextlib
import io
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
from lightning_rl.cli import main
from lightning_rl.offline.commands import estimate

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


def write_many_actions(path: Path, rows: int) -> None:
    """One-off decisions among 1,000 actions, of which every tenth pays."""
    rng = np.random.default_rng(0)
    x, action = rng.normal(size=(10, rows)).round(4), rng.integers(1000, size=rows)
    columns = {"action": action, "reward": rng.normal(x[0] + (action % 10 == 0)).round(2)}
    pl.DataFrame({f"x{n}": each for n, each in enumerate(x)} | columns).write_csv(path)


def fit_and_estimate(path: Path) -> str:
    """With the seconds of processor time, and the peak memory of the whole process."""
    run = path.with_name("run")
    with contextlib.redirect_stdout(io.StringIO()):
        flags = "--trainer.enable_progress_bar=false", "--seed_everything=0"
        main(["fit", f"--data.source={path}", f"--run_folder={run}", *flags])
        fitted = time.process_time()
        found = estimate(str(run / "best.ckpt"), str(path))
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6
    seconds = f"fit {fitted:.0f} s, estimate {time.process_time() - fitted:.0f} s"
    gain = f"a gain of {found.gain_low:.3g} to {found.gain_high:.3g}"
    return f"{seconds}, {peak:.2f} GB at the peak; {gain}"


def cost(read: Any, path: Path) -> tuple[float, float]:
    """The seconds, and the rise of the peak memory in GB."""
    before, start = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss, time.perf_counter()
    read(path)
    seconds = time.perf_counter() - start
    return seconds, (resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before) / 1e6


def in_a_new_process(*call: Any) -> Any:
    with ProcessPoolExecutor(1, get_context("spawn")) as pool:
        return pool.submit(*call).result()


if __name__ == "__main__" and sys.argv[1:] == ["fit"]:
    for writer, rows in (write_many_actions, 20_000), (write, 1_000_000):
        with tempfile.TemporaryDirectory() as folder:
            in_a_new_process(writer, path := Path(folder) / "log.csv", rows)
            print(f"{rows:,} rows: {in_a_new_process(fit_and_estimate, path)}", flush=True)
elif __name__ == "__main__":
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
