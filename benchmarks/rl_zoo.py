"""RL Zoo's DQN recipes in Stable-Baselines3, and here as examples/translate_sb3.py translates them.

python -m benchmarks.rl_zoo

The status is 1 unless each run of ours makes as many updates and target moves as Stable-Baselines3,
and scores between its lowest and its highest score.
"""

import argparse
import json
import logging
import sys
import tempfile
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from statistics import fmean
from typing import Any

import gymnasium as gym
import lightning as L
import torch
from stable_baselines3 import DQN as SB3DQN
from stable_baselines3.common.env_util import make_vec_env
from torch import Tensor, nn
from torch.nn.utils import parameters_to_vector

from examples.translate_sb3 import translate
from lightning_rl.cli.trainer_cli import TrainerCLI

_EVALUATION_SEEDS = range(10_000, 10_020)

# The figures of hyperparams/dqn.yml in DLR-RM/rl-baselines3-zoo, at commit 22e3ff2.
_ENVS = ("CartPole-v1", "Acrobot-v1", "MountainCar-v0")
_SETTINGS = {
    "total_timesteps": (50_000, 100_000, 120_000),
    "learning_starts": (1000, 0, 1000),
    "train_freq": (256, 4, 16),
    "gradient_steps": (128, -1, 8),
    "target_update_interval": (10, 250, 600),
    "batch_size": (64, 128, 128),
    "buffer_size": (100_000, 50_000, 10_000),
    "learning_rate": (2.3e-3, 6.3e-4, 4e-3),
    "gamma": (0.99, 0.99, 0.98),
    "exploration_fraction": (0.16, 0.12, 0.2),
    "exploration_final_eps": (0.04, 0.1, 0.07),
}
RECIPES: dict[str, dict[str, Any]] = {
    env: {"env": env, "net_arch": [256, 256]} | {key: row[i] for key, row in _SETTINGS.items()}
    for i, env in enumerate(_ENVS)
}


@dataclass
class Move:
    """A change of the target network between two updates."""

    after_update: int
    share: float
    """How much of the way to the online weights it went."""
    copied_statistics: bool


@dataclass
class Run:
    """What the updates of a run met. It is read from the weights, alike in both libraries."""

    act: Callable[[Any], int] = field(init=False)
    buffer_size: int = field(init=False)
    updates: int = 0
    moves: list[Move] = field(default_factory=list)
    epsilons: dict[int, float] = field(default_factory=dict)
    """ε at the first update of each round, by the env steps taken until then."""
    _target: Tensor | None = None

    @property
    def moved_after(self) -> list[int]:
        return [move.after_update for move in self.moves]

    @torch.no_grad()
    def before_update(self, online: nn.Module, target: nn.Module, steps: int, eps: float) -> None:
        self.epsilons.setdefault(steps, eps)
        before, now = self._target, parameters_to_vector(target.parameters())
        if before is not None and not torch.equal(before, now):
            way = parameters_to_vector(online.parameters()) - before
            buffers = zip(online.buffers(), target.buffers(), strict=True)
            copied = all(torch.equal(a, b) for a, b in buffers if a.is_floating_point())
            self.moves.append(Move(self.updates, float((now - before) @ way / (way @ way)), copied))
        self._target = now

    def after_update(self) -> None:
        self.updates += 1

    def score(self, env_id: str) -> float:
        """The mean return of greedy episodes, whose starts are the same for every run."""
        total = 0.0
        with gym.make(env_id) as env:
            for seed in _EVALUATION_SEEDS:
                (observation, _), ended = env.reset(seed=seed), False
                while not ended:
                    observation, reward, terminated, truncated, _ = env.step(self.act(observation))
                    total, ended = total + float(reward), terminated or truncated
        return total / len(_EVALUATION_SEEDS)


def run_sb3(recipe: dict[str, Any], seed: int, **policy_kwargs: Any) -> Run:
    run, settings = Run(), dict(recipe)
    env = make_vec_env(settings.pop("env"), settings.pop("n_envs", 1))
    budget, policy_kwargs["net_arch"] = settings.pop("total_timesteps"), settings.pop("net_arch")
    model = SB3DQN(
        "MlpPolicy", env, policy_kwargs=policy_kwargs, seed=seed, device="cpu", **settings
    )
    online, target = model.q_net, model.q_net_target
    # An update calls the target once, before the online network renews its statistics.
    target.register_forward_pre_hook(
        lambda *_: run.before_update(online, target, model.num_timesteps, model.exploration_rate)
    )
    model.policy.optimizer.register_step_post_hook(lambda *_: run.after_update())
    model.learn(budget)
    env.close()
    run.act = lambda observation: int(model.predict(observation, deterministic=True)[0])
    run.buffer_size = model.replay_buffer.buffer_size * model.n_envs
    return run


def run_ours(config: dict[str, Any], seed: int) -> Run:
    run = Run()

    class Watch(L.Callback):
        def on_train_batch_start(self, trainer: Any, model: Any, *_: Any) -> None:
            steps = trainer.datamodule.env_steps
            run.before_update(model.network, model.target_network, steps, model.epsilon)

        def on_train_batch_end(self, trainer: Any, *_: Any) -> None:
            run.updates = trainer.global_step

    class WatchedCLI(TrainerCLI):
        def after_instantiate_classes(self) -> None:
            self.trainer.callbacks.append(Watch())

    with tempfile.TemporaryDirectory() as folder:
        (path := Path(folder, "config.yaml")).write_text(json.dumps(config), encoding="utf-8")
        trainer = {"default_root_dir": folder, "accelerator": "cpu", "limit_val_batches": 0}
        trainer |= dict.fromkeys(("logger", "enable_checkpointing", "enable_progress_bar"), False)
        flags = [f"--trainer.{key}={value}" for key, value in trainer.items()]
        cli = WatchedCLI(["fit", f"--config={path}", f"--seed_everything={seed}", *flags])
    run.act, run.buffer_size = cli.model.act, cli.datamodule.replay_buffer.storage.max_size
    return run


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("env", nargs="?", choices=RECIPES, default="CartPole-v1")
    parser.add_argument("--seeds", type=int, nargs="+", default=range(5))
    args = parser.parse_args()
    torch.set_num_threads(1)
    for name in ("lightning.pytorch", "lightning.fabric"):
        logging.getLogger(name).setLevel(logging.WARNING)
    recipe = RECIPES[args.env]
    config = translate(**recipe)
    their_scores, our_scores, same_counts = [], [], 0
    print("| Seed | Library | Updates | Target moves | At SB3's updates | Score |")
    print("| --- " * 6 + "|")
    for seed in args.seeds:
        theirs, ours = run_sb3(recipe, seed), run_ours(config, seed)
        their_scores.append(theirs.score(args.env))
        our_scores.append(ours.score(args.env))
        same_counts += (ours.updates, len(ours.moves)) == (theirs.updates, len(theirs.moves))
        for name, run, scores in ("SB3", theirs, their_scores), ("Ours", ours, our_scores):
            shared = set(run.moved_after) & set(theirs.moved_after)
            cells = seed, name, run.updates, len(run.moves), len(shared), scores[-1]
            print("|", " | ".join(map(str, cells)), "|", flush=True)
    in_range = sum(min(their_scores) <= score <= max(their_scores) for score in our_scores)
    print(f"\nMean score: {fmean(their_scores):.1f} for SB3, {fmean(our_scores):.1f} for ours.")
    print(f"Of {len(args.seeds)} runs, {same_counts} have its counts and {in_range} its range.")
    sys.exit(0 if same_counts == in_range == len(args.seeds) else 1)


if __name__ == "__main__":
    main()
