"""Turns the settings of Stable-Baselines3's DQN into a config that makes as many updates."""

import argparse
import math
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


def from_the_zoo(
    *, policy: str = "MlpPolicy", policy_kwargs: dict[str, Any] | None = None, **settings: Any
) -> dict[str, Any]:
    """As `translate`, from settings as SB3 and RL Zoo write them."""
    if policy != "MlpPolicy":
        raise ValueError(f"only an MlpPolicy is translated, and not a {policy}")
    if not isinstance(policy_kwargs or {}, dict):
        raise ValueError("write policy_kwargs as a mapping, such as {net_arch: [64, 64]}")
    if "n_timesteps" in settings:
        settings["total_timesteps"] = settings.pop("n_timesteps")
    for name in settings.keys() - {"env", "net_arch"}:  # YAML takes 5e4 for text.
        number = float(settings[name])
        settings[name] = int(number) if number.is_integer() else number
    return translate(**settings, **policy_kwargs or {})


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("theirs", type=Path)
    parser.add_argument("ours", type=Path)
    files = parser.parse_args()
    try:
        config = from_the_zoo(**yaml.safe_load(files.theirs.read_bytes()))
        with files.ours.open("x", encoding="utf-8") as file:
            yaml.safe_dump(config, file)
    except (OSError, TypeError, ValueError, yaml.YAMLError) as error:
        parser.error(str(error))
