"""Kills runs at random moments and checks that each resumes to the uninterrupted result.

Usage: python -m tests.kill_and_resume [ROUNDS]
"""

import logging
import multiprocessing
import os
import random
import sys
import tempfile
import time
from pathlib import Path

import torch

import lightning_rl.cli.trainer_cli  # noqa: F401  (imported once, for all the forks)
from lightning_rl.cli import main
from tests.helpers import assert_same, read_scalars

# Saves are so frequent that many kills fall inside one.
FIT = ["fit", "--config=dqn/cartpole", "--data.total_env_steps=1400", "--data.val_episodes=2"]
FIT += ["--checkpoints.every_n_updates=3", "--trainer.log_every_n_steps=5"]


def start(*arguments):
    def quietly():
        os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
        main(list(arguments))

    process = multiprocessing.get_context("fork").Process(target=quietly)
    process.start()
    return process


def start_new(root):
    process, last = start(*FIT, f"--trainer.default_root_dir={root}"), root / "cartpole-0/last.ckpt"
    while not last.exists() and process.is_alive():
        time.sleep(0.005)
    return process, last.parent


def outcome(run):
    last, best = (torch.load(run / name, weights_only=True) for name in ("last.ckpt", "best.ckpt"))
    curve = read_scalars(run)["val/return"]
    return [last["state_dict"], last["optimizer_states"], best["state_dict"], curve]


def kill_and_resume(rounds, folder):
    """Returns how many of the kills fell inside a save."""
    process, run = start_new(folder / "straight")
    began = time.monotonic()
    process.join()
    seconds, expected = time.monotonic() - began, outcome(run)
    rng, killed, during_a_save = random.Random(0), 0, 0
    while killed < rounds:
        process, run = start_new(Path(tempfile.mkdtemp(dir=folder)))
        time.sleep(rng.uniform(0, seconds))
        process.kill()
        process.join()
        if process.exitcode == 0:
            continue
        killed += 1
        during_a_save += len([*run.glob("state-*"), *run.glob(".*.partial")]) > 1
        resumed = start("fit", f"--ckpt_path={run / 'last.ckpt'}")
        resumed.join()
        assert resumed.exitcode == 0
        assert_same(outcome(run), expected)
    return during_a_save


if __name__ == "__main__":
    logging.getLogger("tensorboard").setLevel(logging.ERROR)
    count = int(sys.argv[1]) if len(sys.argv) > 1 else 30
    with tempfile.TemporaryDirectory() as scratch:
        saves = kill_and_resume(count, Path(scratch))
    print(f"{count} of {count} killed runs resumed to the same result; {saves} died during a save")
