"""The contenders take turns, so that a busy moment spoils one ratio and not one contender."""

import contextlib
import dataclasses
import io
import os
import tempfile
import time
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path
from statistics import median
from unittest import mock

import lightning as L

from benchmarks import contenders
from benchmarks.workloads import WORKLOADS, Workload

Entrant = Callable[[Workload, Path], float]


def take_turns(
    entrants: Mapping[str, Entrant], work: Workload, repeats: int
) -> tuple[dict[str, list[float]], dict[str, list[float]]]:
    """Each turn's steady env steps a second, and its seconds with the set-up."""
    speeds: dict[str, list[float]] = {name: [] for name in entrants}
    seconds: dict[str, list[float]] = {name: [] for name in entrants}
    for seed in range(repeats):
        L.seed_everything(seed)
        with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(io.StringIO()):
            for name, entrant in entrants.items():
                start = time.perf_counter()
                speeds[name].append(entrant(work, Path(folder)))
                seconds[name].append(time.perf_counter() - start)
    return speeds, seconds


def _ratio(above: Sequence[float], below: Sequence[float]) -> str:
    ratios = sorted(one / other for one, other in zip(above, below, strict=True))
    return f"{median(ratios):.2f} × SB3 ({ratios[0]:.2f} to {ratios[-1]:.2f})"


def race(name: str, repeats: int) -> str:
    work = WORKLOADS[name]
    entrants: dict[str, Entrant] = {
        "plain": contenders.lightning_rl,
        "SB3": contenders.stable_baselines3,
        "compiled": partial(contenders.lightning_rl, compiled=True),
    }
    if work.num_envs == 1:
        entrants["bare loop"] = contenders.bare_loop
    else:
        alone = dataclasses.replace(work, num_envs=1)
        entrants["SB3 with one env"] = lambda _, folder: contenders.stable_baselines3(alone, folder)
    rejax = contenders.Rejax()
    if rejax.takes(work):
        entrants["Rejax"] = rejax
    with (
        tempfile.TemporaryDirectory() as empty,
        mock.patch.dict(os.environ, TORCHINDUCTOR_CACHE_DIR=empty),
    ):
        speeds, seconds = take_turns(entrants, work, repeats)
    lines = {
        who: f"{who} {_ratio(speeds[who], speeds['SB3'])}, {median(speeds[who]):,.0f} env steps/s"
        for who in entrants
        if who != "SB3"
    }
    first, *later = (
        whole - work.timed_env_steps / speed
        for whole, speed in zip(seconds["compiled"], speeds["compiled"], strict=True)
    )
    lines["compiled"] += f", after {first:.0f} s of set-up"
    lines["compiled"] += f" ({median(later):.0f} s from the cache)" if later else ""
    if "Rejax" in lines:
        lines["Rejax"] += f", after {rejax.seconds_to_compile:.0f} s of compiling"
    return "; ".join(lines.values())


def whole_run(repeats: int) -> str:
    """20,000 env steps, from building the env and the model to the end. Imports are left out."""
    work = WORKLOADS["cartpole-small"]
    work = dataclasses.replace(work, timed_env_steps=20_000 - work.untimed_env_steps)
    entrants: dict[str, Entrant] = {
        "ours": contenders.lightning_rl,
        "SB3": contenders.stable_baselines3,
    }
    _, seconds = take_turns(entrants, work, repeats)
    return f"{_ratio(seconds['SB3'], seconds['ours'])}, in {median(seconds['ours']):.1f} s"
