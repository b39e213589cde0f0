"""Trains five short configs at an earlier commit and in this checkout, and compares the weights.

Usage: python -m tests.release.same_weights [COMMIT]
"""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

import torch

ROOT = Path(__file__).parents[2]
RELEASE = "35f4833"
RUNS = {
    "Double DQN, 5-step returns": "-c dqn/cartpole --data.total_env_steps=4000",
    "Rainbow with Munchausen targets": "-c dqn/cartpole_rainbow --data.total_env_steps=3000 "
    "--model.munchausen.temperature=0.03",
    "Masks, TorchRL's collector": "-c dqn/taxi --data.total_env_steps=6400 --data.val_episodes=2 "
    "--data.warmup_env_steps=1600 --data.collector=torchrl.collectors.Collector",
    "Pong: frames, priorities, C51": "-c dqn/pong --data.total_env_steps=1600 "
    "--data.warmup_env_steps=640 --data.val_episodes=1 --data.max_eval_episode_steps=20",
    "Neural TD on a fixed policy": "-c td/frozenlake --data.total_env_steps=6400 "
    "--data.warmup_env_steps=640",
}


def trained_weights(checkout, flags):
    command = [sys.executable, "-m", "lightning_rl", "fit", *flags.split()]
    command += ["--seed_everything=5", "--threads=1", "--trainer.accelerator=cpu"]
    with tempfile.TemporaryDirectory() as folder:
        environment = {**os.environ, "PYTHONPATH": str(checkout)}
        result = subprocess.run(command, cwd=folder, env=environment, capture_output=True)
        if result.returncode:
            sys.exit(result.stderr.decode())
        (last,) = Path(folder).glob("runs/*/last.ckpt")
        checkpoint = torch.load(last)
    return checkpoint["global_step"], checkpoint["state_dict"]


def main(commit=RELEASE):
    differing = 0
    with tempfile.TemporaryDirectory() as earlier:
        archive = subprocess.check_output(["git", "archive", commit], cwd=ROOT)
        subprocess.run(["tar", "-x"], input=archive, cwd=earlier, check=True)
        for title, flags in RUNS.items():
            (_, then), (updates, now) = (trained_weights(at, flags) for at in (earlier, ROOT))
            gap = max((now[name] - weight).abs().max().item() for name, weight in then.items())
            verdict = "the same to the bit" if gap == 0 else f"differ by up to {gap:.3g}"
            print(f"{title:<34}{updates:>4} updates: {verdict}", flush=True)
            differing += gap != 0
    sys.exit(differing)


if __name__ == "__main__":
    main(*sys.argv[1:])
