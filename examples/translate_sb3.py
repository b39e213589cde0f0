"""Turns the settings of Stable-Baselines3's DQN into a config that makes as many updates.

python examples/translate_sb3.py theirs.yaml ours.yaml
"""

import math
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import yaml


def translate(
    env: str,
    total_timesteps: int,
    *,
    n_envs: int = 1,
    net_arch: Sequence[int] = (64, 64),
    learning_rate: float = 1e-4,
    gamma: float = 0.99,
    batch_size: int = 32,
    buffer_size: int = 1_000_000,
    learning_starts: int = 100,
    train_freq: int = 4,
    gradient_steps: int = 1,
    n_steps: int = 1,
    target_update_interval: int = 10_000,
    tau: float = 1.0,
    exploration_initial_eps: float = 1.0,
    exploration_final_eps: float = 0.05,
    exploration_fraction: float = 0.1,
    max_grad_norm: float = 10,
) -> dict[str, Any]:
    """From the keywords for an `MlpPolicy`, with `net_arch` taken out of `policy_kwargs`."""
    collect = train_freq * n_envs  # It finishes its last collection, even beyond the budget.
    updates = collect if gradient_steps == -1 else gradient_steps
    warmup = learning_starts // collect * collect  # It trains after the one that passes this.
    wait = max(0, (n_steps - 1) * n_envs - warmup)  # For the first whole n-step return
    interval = max(1, target_update_interval // n_envs) * n_envs
    network = {"hidden_sizes": list(net_arch), "layer_norm": False}
    model = {
        "network": {"class_path": "lightning_rl.networks.MLP", "init_args": network},
        "gamma": gamma,
        "target_rule": "max",
        "loss": "huber",
        "dueling": False,
        "scale_observations": False,
        "scale_rewards": False,
        "lr_scheduler": None,
        "optimizer": {"class_path": "torch.optim.Adam", "init_args": {"lr": learning_rate}},
    }
    data = {
        "env": env,
        "total_env_steps": math.ceil(total_timesteps / collect) * collect + wait,
        "num_envs": n_envs,
        "batch_size": batch_size,
        "buffer_size": max(1, buffer_size // n_envs) * n_envs,
        "warmup_env_steps": warmup,
        "env_steps_per_collect": collect,
        "updates_per_collect": updates,
        "n_step": n_steps,
        "cut_at_exploration": False,
        "warmup_hold": 1,
        "action_masks": "none",
    }
    return {
        "model": {"class_path": "lightning_rl.DQN", "init_args": model},
        "data": {"class_path": "lightning_rl.OnlineDataModule", "init_args": data},
        "target_update": {
            "every_n_updates": round(updates * max(1, interval / collect)),
            "tau": 1 - (1 - tau) ** max(1, collect / interval),
            "copy_buffers": True,
        },
        "epsilon": {
            "start": exploration_initial_eps,
            "end": exploration_final_eps,
            "env_steps": max(1, round(exploration_fraction * total_timesteps)),
        },
        "trainer": {"gradient_clip_val": max_grad_norm},
    }


if __name__ == "__main__":
    theirs, ours = map(Path, sys.argv[1:])
    config = translate(**yaml.safe_load(theirs.read_bytes()))
    with ours.open("x", encoding="utf-8") as file:
        yaml.safe_dump(config, file)
