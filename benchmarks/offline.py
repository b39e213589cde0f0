"""Measures CQL on a log of CartPole, beside d3rlpy."""

import argparse
import contextlib
import io
import subprocess
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import gymnasium as gym
import lightning as L
import numpy as np
import torch

from lightning_rl import DQN, OfflineDataModule
from lightning_rl.cli import main as lightning_rl

_D3RLPY = Path(__file__).parent.parent / ".venv-d3rlpy/bin/python"


class UpdateTimes(L.Callback):
    """Keeps how long each update took, without the validations in between."""

    seconds: list[float] = []  # noqa: RUF012

    def on_train_start(self, *_: Any) -> None:
        self.seconds.clear()
        self.on_validation_end()

    def on_train_batch_end(self, *_: Any) -> None:
        self.seconds.append(time.perf_counter() - self._since)
        self.on_validation_end()

    def on_validation_end(self, *_: Any) -> None:
        self._since = time.perf_counter()


def quietly(*args: str) -> None:
    with contextlib.redirect_stdout(io.StringIO()):
        lightning_rl(list(args))


def train(source: Path, folder: Path, seed: int, *flags: str) -> DQN:
    fit = ["fit", "--config=offline/cql", f"--data.source={source}", f"--run_folder={folder}"]
    quietly(*fit, f"--seed_everything={seed}", "--trainer.enable_progress_bar=false", *flags)
    return DQN.load_from_checkpoint(folder / "best.ckpt")


def cartpole(seed: int, folder: Path, *flags: str) -> str:
    """From 50,000 steps of a solved policy at ε = 0.5, beside d3rlpy if its venv is there."""
    teacher, log = folder / "teacher", folder / "log.csv"
    bar = "--trainer.enable_progress_bar=false"
    quietly("fit", "-c=pqn/cartpole", f"--run_folder={teacher}", f"--seed_everything={seed}", bar)
    logging = "--env_steps=50000", "--epsilon=0.5", f"--seed={seed}"
    quietly("record", f"--ckpt_path={teacher}/best.ckpt", f"--output={log}", *logging)
    start = time.perf_counter()
    model = train(log, folder / "run", seed, f"--trainer.callbacks+={__name__}.UpdateTimes", *flags)
    rate, whole = 1 / np.mean(UpdateTimes.seconds[1:]), time.perf_counter() - start
    score = cartpole_score(lambda seen: model(seen).argmax())
    report = f"scores {score:g}; {rate:.0f} updates/s; {whole:.0f} s with the validations"
    if not _D3RLPY.exists():
        return report
    policy, their_rate = train_d3rlpy(log, folder, seed)
    return f"{report}; d3rlpy scores {cartpole_score(policy):g}; {rate / their_rate:.2f} × its rate"


def cartpole_score(policy: Callable[[torch.Tensor], torch.Tensor], episodes: int = 100) -> float:
    env, steps = gym.make("CartPole-v1"), 0
    for episode in range(episodes):
        seen, is_over = env.reset(seed=episode)[0], False
        while not is_over:
            seen, _, terminated, truncated, _ = env.step(int(policy(torch.from_numpy(seen)[None])))
            steps, is_over = steps + 1, terminated or truncated
    return steps / episodes


def train_d3rlpy(source: Path, folder: Path, seed: int) -> tuple[Any, float]:
    """Its policy, and its updates a second."""
    log = OfflineDataModule(source).log
    steps, timeouts = log.transitions(np.arange(len(log))), np.zeros(len(log))
    timeouts[log.bounds[1:] - 1] = log.is_cut
    np.savez(
        folder / "log.npz",
        observations=steps.observation,
        actions=steps.action,
        rewards=steps.reward,
        terminals=steps.terminated,
        timeouts=timeouts,
    )
    command = [_D3RLPY, Path(__file__).with_name("d3rlpy_cql.py"), folder, str(seed)]
    output = subprocess.run(command, check=True, capture_output=True, text=True).stdout
    return torch.jit.load(folder / "policy.pt"), float(output.split()[-1])


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.offline", description=__doc__)
    parser.add_argument("--seeds", nargs="+", type=int, default=[101, 102, 103])
    options, flags = parser.parse_known_args()
    torch.set_num_threads(1)
    for seed in options.seeds:
        with tempfile.TemporaryDirectory() as folder:
            print(seed, cartpole(seed, Path(folder), *flags), flush=True)


if __name__ == "__main__":
    main()
