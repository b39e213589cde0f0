"""Runs the benchmarks and prints their medians. Use a quiet machine."""

import argparse
import contextlib
import dataclasses
import io
import logging
import os
import subprocess
import sys
import tempfile
import time
import warnings
from functools import partial
from pathlib import Path
from statistics import median
from typing import Any
from unittest import mock

os.environ["OMP_NUM_THREADS"] = "1"  # Read when PyTorch and NumPy load.

import lightning as L
from lightning.pytorch import LightningModule
from torch.optim import Adam

from benchmarks import contenders
from benchmarks.races import race, whole_run
from benchmarks.workloads import WORKLOADS
from lightning_rl._lightning import update
from lightning_rl._lightning.update import LowOverheadModule


def shortcuts(repeats: int) -> str:
    """What each shortcut through Lightning or Adam is worth. One below 5% should go."""
    work = dataclasses.replace(WORKLOADS["cartpole-wide"], timed_env_steps=512)

    def speed() -> float:
        L.seed_everything(0)
        with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(io.StringIO()):
            return contenders.lightning_rl(work, Path(folder))

    def gain(removal: Any) -> float:
        with_it = speed()
        with removal:
            return with_it / speed() - 1

    removals = {
        name: mock.patch.object(LowOverheadModule, name, getattr(LightningModule, name))
        for name in ("__setattr__", "clip_gradients")
    }
    removals["Adam"] = mock.patch.object(update, "_step", Adam.step)
    gains = {k: median(gain(each) for _ in range(5 * repeats)) for k, each in removals.items()}
    return "; ".join(f"{name} {gain:+.1%}" for name, gain in gains.items())


def cost(name: str, size: int) -> float:
    command = [sys.executable, "-m", "benchmarks.costs", name, str(size)]
    output = subprocess.run(command, check=True, capture_output=True, text=True).stdout
    return float(output.rpartition("result ")[2].split()[0])


def memory(repeats: int) -> str:
    growth = cost("peak_bytes_with_replay", 500_000) - cost("peak_bytes_with_replay", 50_000)
    return f"{growth / 450_000:,.0f} bytes for each stored Atari step"


def saving(repeats: int) -> str:
    return f"{cost('peak_growth_when_saving', 100_000):.1%} more peak memory to save 100,000 steps"


def big_replay(repeats: int) -> str:
    ratio = cost("update_time_ratio", 1_000_000)
    return f"{ratio:.3f} × the time of an update, with 1,000,000 steps stored against 100,000"


def priorities(repeats: int) -> str:
    seconds = cost("priority_seconds", 1_000_000)
    return f"{seconds * 1e3:.2f} ms to sample 32 of 1,000,000 and update their priorities"


def two_ranks(repeats: int) -> str:
    speed = partial(cost, "pong_samples_per_second")
    ratios = sorted(speed(2) / speed(1) for _ in range(repeats))
    return f"{median(ratios):.2f} × one rank's Pong samples/s ({ratios[0]:.2f} to {ratios[-1]:.2f})"


def neural_td(repeats: int) -> str:
    return f"{cost('td_speedup', 256):.1f} × the samples/s of a plain autograd loop"


def workers(repeats: int) -> str:
    speed = partial(cost, "slow_env_steps_per_second")
    ratio = median(speed(8) / speed(0) for _ in range(repeats))
    return f"{ratio:.1f} × one process's env steps/s, with 8 workers and 20 ms a step"


def start_up(repeats: int) -> str:
    def seconds(*arguments: str) -> float:
        start = time.perf_counter()
        subprocess.run([sys.executable, *arguments], check=True, capture_output=True)
        return time.perf_counter() - start

    helping, importing = ("-m", "lightning_rl", "--help"), ("-c", "import torch")
    ratio = median(seconds(*helping) / seconds(*importing) for _ in range(repeats))
    return f"--help takes {ratio:.2f} × the time of `import torch`"


def main() -> None:
    benchmarks = {name: partial(race, name) for name in WORKLOADS}
    costs = (memory, saving, big_replay, priorities, two_ranks, neural_td, workers, start_up)
    for benchmark in (whole_run, *costs, shortcuts):
        benchmarks[benchmark.__name__.replace("_", "-")] = partial(benchmark)
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("names", nargs="*", help=f"any of {', '.join(benchmarks)}; by default all")
    parser.add_argument("--repeats", type=int, default=5, help="turns for each timed contender")
    options = parser.parse_args()
    if unknown := set(options.names) - set(benchmarks):
        parser.error(f"there is no benchmark {', '.join(unknown)}")
    logging.disable(logging.INFO)
    warnings.simplefilter("ignore")
    for name in options.names or benchmarks:
        print(f"{name:<15} {benchmarks[name](options.repeats)}", flush=True)


if __name__ == "__main__":
    main()
