"""Measures the default recipe for a log, and its estimate on that same log."""

import argparse
import contextlib
import io
import logging
import time
import warnings
from pathlib import Path
from typing import Any

import lightning as L
import numpy as np
import polars as pl
import torch

from benchmarks import public_logs
from benchmarks.known_logs import PROBLEMS
from benchmarks.small_logs import OneStep, Sequential
from lightning_rl import DQN, OfflineDataModule
from lightning_rl.offline.estimates import UPDATES, Appraisal, appraise


def learn(source: Any, seed: int, **table: Any) -> tuple[DQN, Appraisal, float]:
    """With the CPU seconds of the fit. Validations choose nothing, so there are none."""
    L.seed_everything(seed, verbose=False)
    start = time.process_time()
    with contextlib.redirect_stdout(io.StringIO()), warnings.catch_warnings(action="ignore"):
        data = OfflineDataModule(source, table=table)
        model = DQN(data.observation_shape, data.num_actions)
        L.Trainer(barebones=True, limit_val_batches=0).fit(model, data)
    seconds = time.process_time() - start
    return model, appraise(data.log, model, 0, UPDATES), seconds


def _in_words(found: Appraisal, seconds: float) -> str:
    gain = "a gain of {:.4g} ({:.4g} to {:.4g})".format(*found.policy.gain)
    return f"{gain}, {len(found.doubts)} doubt(s), {seconds:.0f} s"


def known(names: list[str], seeds: list[int], data: Path) -> None:
    """Problems in which any policy's true value can be computed."""
    for name in names or [*PROBLEMS, "sepsis", "ihdp1", "ihdp2"]:
        for seed in seeds:
            table: dict[str, Any] = {}
            if problem := PROBLEMS.get(name):
                source: Any = pl.DataFrame(list(problem.log(3000, seed)))
                value_of, logged, best = (
                    problem.value_of,
                    problem.value(problem.habits),
                    problem.best_value(),
                )
            elif name == "sepsis":
                ward = public_logs.Sepsis()
                source, value_of, logged, best = (
                    ward.log(10_000, seed),
                    ward.value_of,
                    ward.logged,
                    ward.best,
                )
            else:
                file, table = public_logs.TABLES[name]
                value_of, logged, best = public_logs.ihdp_truth(source := data / file)
            model, *found = learn(source, seed, **table)
            gain = value_of(model) - logged
            truth = (
                f"worth {logged + gain:.4g}, a gain of {gain:.4g} ({gain / (best - logged):.1%})"
            )
            print(f"{name} {seed}: {truth}; estimated {_in_words(*found)}", flush=True)


def public(names: list[str], seeds: list[int], data: Path) -> None:
    for name in names or public_logs.TABLES:
        file, table = public_logs.TABLES[name]
        for seed in seeds:
            _, found, seconds = learn(data / file, seed, **table)
            print(f"{name} {seed}: {_in_words(found, seconds)}", flush=True)
            values = {"policy": found.policy, **dict(list(found.constants.items())[:4])}
            for label, each in values.items():
                print(f"  {label}:", "{:.4g} ({:.4g} to {:.4g})".format(*each.value), flush=True)


def shuffled(names: list[str], seeds: list[int], data: Path) -> None:
    """With the rewards in a random order, no policy gains anything."""
    for name in names or ["actg175", "obd-random"]:
        file, table = public_logs.TABLES[name]
        rows = pl.read_csv(
            data / file, separator=" " if file.endswith(".txt") else ",", infer_schema=False
        )
        claims = spans = 0
        for seed in seeds:
            mixed = rows.with_columns(pl.col(table["reward"]).shuffle(seed))
            found = learn(mixed, seed, **table)[1]
            spans += found.policy.gain.low > 0
            claims += found.policy.gain.low > 0 and not found.doubts
        print(
            f"{name}: {claims} of {len(seeds)} claim a gain; {spans} intervals are above 0",
            flush=True,
        )


def coverage(names: list[str], seeds: list[int], data: Path) -> None:
    """Even seeds give one-off decisions, and odd ones episodes."""
    holds, ratios = [], []
    for seed in seeds:
        problem = Sequential(seed) if seed % 2 else OneStep(seed)
        model, found, seconds = learn(problem.table, seed)
        gain, interval = problem.gain_of(model), found.policy.gain
        holds.append(interval.low <= gain <= interval.high)
        ratios.append(2 * interval.margin / problem.width_by_importance_sampling(model))
        truth = f"truth {gain:.4g}, held {holds[-1]}, width ratio {ratios[-1]:.2f}"
        print(
            f"{seed}{' rare' * problem.is_rare}: {_in_words(found, seconds)}; {truth}", flush=True
        )
    print(
        f"{sum(holds)} of {len(seeds)} intervals hold the true gain. Their median width is "
        f"{np.median(ratios):.2f} of importance sampling's, and "
        f"{np.sum(np.array(ratios) > 1)} are wider."
    )


def main() -> None:
    measures = {each.__name__: each for each in (known, public, shuffled, coverage)}
    parser = argparse.ArgumentParser(prog="python -m benchmarks.decisions", description=__doc__)
    parser.add_argument("measure", choices=measures)
    parser.add_argument("names", nargs="*")
    parser.add_argument("--first-seed", type=int, default=401)
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--data", type=Path, default=Path(), help="The folder of the public logs")
    options = parser.parse_args()
    torch.set_num_threads(1)
    logging.disable(logging.INFO)
    seeds = list(range(options.first_seed, options.first_seed + options.seeds))
    measures[options.measure](options.names, seeds, options.data)


if __name__ == "__main__":
    main()
