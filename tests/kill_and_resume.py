"""Ends runs at random moments, in four ways, and checks what is left of each.

Each must name the cause as it stops, unless it is killed, and resume to the unbroken run's weights.

Usage: python -m tests.kill_and_resume [ROUNDS [RANKS ...]]
"""

import contextlib
import itertools
import logging
import multiprocessing
import os
import random
import resource
import signal
import socket
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

import gymnasium as gym
import psutil
import torch

import lightning_rl.cli.trainer_cli  # noqa: F401  (imported once, for all the forks)
from lightning_rl.cli import main
from tests.helpers import assert_same, read_scalars

# Saves are so frequent that many kills fall inside one.
FIT = ["fit", "--config=dqn/cartpole", "--data.total_env_steps=1400", "--data.val_episodes=2"]
FIT += ["--checkpoints.every_n_updates=3", "--trainer.log_every_n_steps=5"]
FIT += ["--data.warmup_env_steps=400", "--data.wrappers=[tests.kill_and_resume.Crashes]"]
CAUSES = {"SIGKILL": "", "SIGTERM": "Stopped and saved", "disk": "File too large", "env": "crashed"}


class Crashes(gym.Wrapper):
    """Raises once the file named by the variable CRASH_IF exists."""

    def step(self, action):
        if os.path.exists(os.environ.get("CRASH_IF", "")):
            raise ConnectionError("the simulator crashed")
        return self.env.step(action)


class Job:
    """One process a rank, as a cluster's launcher starts them."""

    def __init__(self, root, ranks, *arguments):
        self.root, self.run = root, root / "cartpole-0"
        with socket.socket() as free:
            free.bind(("127.0.0.1", 0))
            port = free.getsockname()[1]
        fork = multiprocessing.get_context("fork")
        self._output, writer = os.pipe()  # Not a file, which a full disk would cut short.
        self.ranks = [
            fork.Process(target=self._be_rank, args=(rank, ranks, port, writer, arguments))
            for rank in range(ranks)
        ]
        for process in self.ranks:
            process.start()
        os.close(writer)

    def _be_rank(self, rank, ranks, port, output, arguments):
        from lightning.pytorch.utilities import rank_zero_only

        os.dup2(output, 1), os.dup2(output, 2)
        sys.stdout, sys.stderr = (os.fdopen(number, "w", 1) for number in (1, 2))
        os.environ["CRASH_IF"] = str(self.root / f"crash{rank}")
        if ranks > 1:
            places = {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": ranks, "MASTER_PORT": port}
            os.environ.update({name: str(value) for name, value in places.items()})
            os.environ.update(MASTER_ADDR="127.0.0.1", GLOO_SOCKET_IFNAME="lo")
            rank_zero_only.rank = rank
            arguments += (f"--trainer.devices={ranks}", "--trainer.strategy=ddp")
        main(list(arguments))

    def wait_for_first_save(self):
        while not (self.run / "last.ckpt").exists() and self.ranks[0].is_alive():
            time.sleep(0.005)

    def end(self, way, rng):
        rank = rng.randrange(len(self.ranks))
        if way == "env":
            (self.root / f"crash{rank}").touch()
            return
        with contextlib.suppress(psutil.NoSuchProcess):
            process = psutil.Process(self.ranks[rank].pid)
            if way == "disk":
                size = rng.choice([0, 1_000, 10_000, 100_000])
                process.rlimit(resource.RLIMIT_FSIZE, (size, size))
            else:
                process.send_signal(getattr(signal, way))

    def finish(self):
        """The exit statuses, and all that was printed."""
        for process in self.ranks:
            process.join(120)
            assert process.exitcode is not None, "A rank hangs."
        with os.fdopen(self._output) as output:
            return [process.exitcode for process in self.ranks], output.read()


def outcome(run):
    last, best = (torch.load(run / name, weights_only=True) for name in ("last.ckpt", "best.ckpt"))
    curve = read_scalars(run)["val/return"]
    return [last["state_dict"], last["optimizer_states"], best["state_dict"]], curve


def start(root, ranks):
    job = Job(root, ranks, *FIT, f"--trainer.default_root_dir={root}")
    job.wait_for_first_save()
    return job


def kill_and_resume(rounds, ranks, folder):
    job, began = start(folder / "straight", ranks), time.monotonic()
    statuses, said = job.finish()
    assert not any(statuses), said
    seconds, (weights, curve) = time.monotonic() - began, outcome(job.run)
    rng, tally = random.Random(ranks), Counter()
    for way in itertools.islice(itertools.cycle(CAUSES), rounds):
        statuses = [0]
        while not any(statuses):  # The run may be over before its end comes.
            job = start(Path(tempfile.mkdtemp(dir=folder)), ranks)
            time.sleep(rng.uniform(0, seconds))
            job.end(way, rng)
            statuses, said = job.finish()
        is_over = "The run's files are in" in said or "1400/1400" in said
        assert CAUSES[way] in said or is_over, said
        assert way != "disk" or (set(statuses) <= {0, 2} and "Traceback" not in said), said
        tally["during a save"] += len([*job.run.glob("state-*"), *job.run.glob(".*.partial")]) > 1
        for crash in job.root.glob("crash*"):
            crash.unlink()
        statuses, said = Job(job.root, ranks, "fit", f"--ckpt_path={job.run}/last.ckpt").finish()
        assert not any(statuses), said
        assert "not exact" not in said, said
        assert_same(outcome(job.run)[0], weights)
        assert way == "disk" or outcome(job.run)[1] == curve, way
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
