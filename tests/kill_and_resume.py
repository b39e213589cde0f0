"""Ends runs at random moments, in four ways, and checks what is left of each.

Each must name the cause as it stops, unless it is killed, and resume to the unbroken run's weights.

Usage: python -m tests.kill_and_resume [ROUNDS [RANKS ...]]
"""

import contextlib
import itertools
import logging
import os
import random
import resource
import signal
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

import gymnasium as gym
import psutil
import torch

from tests.helpers import assert_same, read_scalars
from tests.jobs import Job

# Saves are so frequent that many kills fall inside one.
FIT = ["fit", "--config=dqn/cartpole", "--data.total_env_steps=1040", "--data.val_episodes=2"]
FIT += ["--checkpoints.every_n_updates=3", "--trainer.log_every_n_steps=5"]
FIT += ["--data.warmup_env_steps=400", "--trainer.val_check_interval=0.2"]
FIT += ["--data.wrappers=[tests.kill_and_resume.Crashes]", "--seed_everything=0"]
CAUSES = {"SIGKILL": "", "SIGTERM": "Stopped and saved", "disk": "File too large", "env": "crashed"}


class Crashes(gym.Wrapper):
    """Raises once there is a file named by the variable CRASH_IF and the rank."""

    def step(self, action):
        if os.path.exists(os.environ["CRASH_IF"] + os.environ.get("RANK", "0")):
            raise ConnectionError("the simulator crashed")
        return self.env.step(action)


def end(job, root, way, rng):
    rank = rng.randrange(len(job.ranks))
    if way == "env":
        (root / f"crash{rank}").touch()
        return
    with contextlib.suppress(psutil.NoSuchProcess):
        process = psutil.Process(job.ranks[rank].pid)
        if way == "disk":
            size = rng.choice([0, 1_000, 10_000, 100_000])
            process.rlimit(resource.RLIMIT_FSIZE, (size, size))
        else:
            process.send_signal(getattr(signal, way))


def outcome(run):
    last, best = (torch.load(run / name, weights_only=True) for name in ("last.ckpt", "best.ckpt"))
    curve = read_scalars(run)["val/return"]
    return [last["state_dict"], last["optimizer_states"], best["state_dict"]], curve


def start(root, ranks):
    flags, trap = [*FIT, f"--run_folder={root}/run"], {"CRASH_IF": root / "crash"}
    return Job(ranks, *flags, variables=trap).wait_for(root / "run/last.ckpt")


def kill_and_resume(rounds, ranks, folder):
    job, began = start(folder, ranks), time.monotonic()
    job.output()
    seconds, (weights, curve) = time.monotonic() - began, outcome(folder / "run")
    rng, tally = random.Random(ranks), Counter()
    for way in itertools.islice(itertools.cycle(CAUSES), rounds):
        statuses = [0]
        while not any(statuses):  # The run may be over before its end comes.
            job = start(root := Path(tempfile.mkdtemp(dir=folder)), ranks)
            time.sleep(rng.uniform(0, seconds))
            end(job, root, way, rng)
            statuses, said = job.finish()
        run, is_over = root / "run", "The run's files are in" in said or "1040/1040" in said
        assert CAUSES[way] in said or is_over, said
        assert way != "disk" or (set(statuses) <= {0, 2} and "Traceback" not in said), said
        tally["during a save"] += len([*run.glob("state-*"), *run.glob(".leftovers")]) > 1
        for crash in root.glob("crash*"):
            crash.unlink()
        said = start(root, ranks).output()
        assert "not exact" not in said, said
        assert_same(outcome(run)[0], weights)
        assert way == "disk" or outcome(run)[1] == curve, way
        assert (len([*run.glob("state-*")]), [*run.rglob("*.partial")]) == (1, []), way
        tally[way] += 1
    return tally


if __name__ == "__main__":
    logging.getLogger("tensorboard").setLevel(logging.ERROR)
    torch.set_num_threads(1)
    count, *rank_counts = map(int, sys.argv[1:] or ["200"])
    for ranks in (rank_counts := rank_counts or [1, 2]):
        with tempfile.TemporaryDirectory() as scratch:
            tally = kill_and_resume(share := count // len(rank_counts), ranks, Path(scratch))
        print(
            f"{share} of {share} runs on {ranks} rank(s) resumed to the same result: {dict(tally)}"
        )
