"""Measures learning and judging from logs whose truth is known."""

import argparse
import contextlib
import io
import tempfile
from pathlib import Path
from typing import Any

import lightning as L
import numpy as np
import torch

from benchmarks.known_logs import PROBLEMS
from lightning_rl import DQN, OfflineDataModule
from lightning_rl.cli import main as lightning_rl


class TrueValues(L.Callback):
    """Pairs each validation's estimate with the policy's exact value."""

    pairs: list[tuple[float, float]] = []  # noqa: RUF012

    def __init__(self, problem: str) -> None:
        self._problem = PROBLEMS[problem]
        self.pairs.clear()

    def on_validation_end(self, trainer: L.Trainer, pl_module: Any) -> None:
        estimate = float(trainer.callback_metrics["val/estimate"])
        self.pairs.append((estimate, self._problem.value_of(pl_module)))


def train(source: Path, folder: Path, seed: int, *flags: str) -> DQN:
    fit = ["fit", "--config=offline/cql", f"--data.source={source}", f"--run_folder={folder}"]
    with contextlib.redirect_stdout(io.StringIO()):
        lightning_rl(
            [*fit, f"--seed_everything={seed}", "--trainer.enable_progress_bar=false", *flags]
        )
    return DQN.load_from_checkpoint(folder / "best.ckpt")


def gain(name: str, seed: int, folder: Path, *flags: str) -> str:
    problem, log = PROBLEMS[name], folder / "log.csv"
    problem.write(log, seed=seed)
    watch = f"--trainer.callbacks+={__name__}.TrueValues", f"--trainer.callbacks.problem={name}"
    model = train(log, folder / "run", seed, *watch, *flags)
    logged, best, truth = (
        problem.value(problem.habits),
        problem.best_value(),
        problem.value_of(model),
    )
    estimates, truths = (np.array(TrueValues.pairs).T - logged) / (best - logged)
    found = OfflineDataModule(log, seed=seed).estimate(model)
    return (
        f"gains {(truth - logged) / (best - logged):.1%} (logged {logged:.4g}, best {best:.4g}); "
        f"estimate {found.value / truth - 1:+.1%} ± {(found.high - found.value) / abs(truth):.1%}"
        f", logged {found.logged_value / logged - 1:+.1%}, {len(found.warnings)} warning(s)\n"
        f"  validations' gains, estimated: {estimates.round(2)}\n"
        f"  validations' gains, true:      {truths.round(2)}"
    )


def coverage(name: str, seed: int, folder: Path, *flags: str) -> str:
    """One policy, judged on 40 fresh logs."""
    problem, log = PROBLEMS[name], folder / "log.csv"
    problem.write(log, seed=seed)
    truth = problem.value_of(model := train(log, folder / "run", seed, *flags))
    found = []
    for fresh in range(1000 * seed + 1, 1000 * seed + 41):
        problem.write(log, seed=fresh)
        found.append(OfflineDataModule(log, seed=0).estimate(model))
    errors = np.array([each.value / truth - 1 for each in found])
    return (
        f"{sum(each.low <= truth <= each.high for each in found)} of 40 intervals hold the truth; "
        f"errors {errors.mean():+.2%} ± {errors.std():.2%}, at most {np.abs(errors).max():.1%}; "
        f"{sum(bool(each.warnings) for each in found)} warned"
    )


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.offline", description=__doc__)
    parser.add_argument("measure", choices=("gain", "coverage"))
    parser.add_argument("--problems", nargs="+", choices=PROBLEMS, default=list(PROBLEMS))
    parser.add_argument("--seeds", nargs="+", type=int, default=[101, 102, 103])
    options, flags = parser.parse_known_args()
    torch.set_num_threads(1)
    measure = {"gain": gain, "coverage": coverage}[options.measure]
    for name in options.problems:
        for seed in options.seeds:
            with tempfile.TemporaryDirectory() as folder:
                print(name, seed, measure(name, seed, Path(folder), *flags), flush=True)


if __name__ == "__main__":
    main()
