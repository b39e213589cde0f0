"""The default agent and Stable-Baselines3's default DQN, given only an env and a budget.

Usage: python -m benchmarks.any_env {ours,sb3} [--problems NAME ...] [--seeds N ...]

Each score is added to `any_env.jsonl`, and one that is there already is not measured again.
"""

import argparse
import contextlib
import io
import json
import pkgutil
import statistics
import tempfile
import time
import warnings
from pathlib import Path
from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np
import torch

from benchmarks.problems import TwoShops

TEST_SEED = 10**6


class Problem(NamedTuple):
    env: str
    env_steps: int
    episodes: int = 100
    unit: float = 1.0
    """What one point of the published score is in the env's own rewards."""


PROBLEMS = {
    "cartpole": Problem("CartPole-v1", 60_000),
    "cartpole-units": Problem("benchmarks.problems.cartpole_in_other_units", 60_000, unit=1000),
    "cartpole-tiny": Problem("benchmarks.problems.cartpole_with_tiny_rewards", 60_000, unit=0.001),
    "acrobot": Problem("Acrobot-v1", 100_000),
    "mountaincar": Problem("MountainCar-v0", 200_000),
    "lunarlander": Problem("LunarLander-v3", 300_000),
    "taxi": Problem("Taxi-v4", 150_000, 1000),
    "cliff": Problem("benchmarks.problems.limited_cliff", 50_000, 10),
    "frozenlake": Problem("FrozenLake-v1", 100_000, 1000),
    "minigrid": Problem("minigrid:MiniGrid-Empty-8x8-v0", 100_000, 10),
    "minatar": Problem("MinAtar/Breakout-v1", 500_000),
    "colour-and-flag": Problem("benchmarks.problems.ColourAndFlag", 10_000, unit=10),
    "two-shops": Problem("benchmarks.problems.TwoShops", 60_000),
}
CONTROL = {
    "pendulum": Problem("Pendulum-v1", 30_000),
    "mountaincar-continuous": Problem("MountainCarContinuous-v0", 100_000),
    "lunarlander-continuous": Problem("LunarLanderContinuous-v3", 300_000),
    "bipedalwalker": Problem("BipedalWalker-v3", 500_000, 20),
    "halfcheetah": Problem("HalfCheetah-v5", 1_000_000, 20),
    "hopper": Problem("Hopper-v5", 1_000_000, 20),
    "dosing": Problem("benchmarks.problems.Dosing", 50_000, unit=20),
    "rota": Problem("benchmarks.problems.Rota", 50_000, unit=100),
}
"""Those with factored actions. The last two are scored as a share of their optimum."""
ALL = PROBLEMS | CONTROL


def make(problem: Problem) -> gym.Env[Any, Any]:
    if problem.env.startswith("benchmarks."):
        return pkgutil.resolve_name(problem.env)()
    if problem.env.startswith("MinAtar/") and problem.env not in gym.registry:
        pkgutil.resolve_name("minatar.gym:register_envs")()
    return gym.make(problem.env)


def ours(problem: Problem, seed: int) -> Any:
    import lightning as L

    from lightning_rl import DQN, OnlineDataModule

    with tempfile.TemporaryDirectory() as root, contextlib.redirect_stdout(io.StringIO()):
        L.seed_everything(seed, verbose=False)
        data = OnlineDataModule(problem.env, total_env_steps=problem.env_steps)
        trainer = L.Trainer(default_root_dir=root, enable_progress_bar=False)
        trainer.fit(DQN(data.observation_shape, data.num_actions), data)
        model = DQN.load_from_checkpoint(trainer.checkpoint_callback.best_model_path)
    return lambda observation, info: model.act(observation, action_mask=info.get("action_mask"))


def sb3(problem: Problem, seed: int) -> Any:
    """It gets the least help that lets it run: flat actions, no text, and small grids flattened."""
    from stable_baselines3 import DQN

    env = make(problem)
    actions, observe = None, lambda observation: observation
    if isinstance(space := env.action_space, gym.spaces.MultiDiscrete):
        actions = list(np.ndindex(*space.nvec))
        env = gym.wrappers.TransformAction(
            env, actions.__getitem__, gym.spaces.Discrete(len(actions))
        )
    if "MiniGrid" in problem.env:
        kept = gym.wrappers.FilterObservation(env, ["image", "direction"])
        env = flat = gym.wrappers.FlattenObservation(kept)
        observe = lambda observation: flat.observation(kept.observation(observation))  # noqa: E731
    is_dict = isinstance(env.observation_space, gym.spaces.Dict)
    model = DQN("MultiInputPolicy" if is_dict else "MlpPolicy", env, seed=seed, device="cpu")
    model.learn(problem.env_steps)

    def act(observation: Any, info: Any) -> Any:
        action = int(model.predict(observe(observation), deterministic=True)[0])
        return action if actions is None else actions[action]

    return act


def score(problem: Problem, act: Any) -> float:
    """The mean return of new episodes in the bare env. For `TwoShops` it is exact, and a share."""
    env, total = make(problem), 0.0
    if isinstance(env, TwoShops):

        def chosen(q: Any, stocks: Any, day: int) -> Any:
            orders = np.array([act(np.array([*(100.0 * stock), day]), {}) for stock in stocks])
            return q[np.arange(len(q)), orders @ [4, 1]]

        best = env.exact_value(lambda q, *_: q.max(1))
        chance = env.exact_value(lambda q, *_: q.mean(1))
        return (env.exact_value(chosen) - chance) / (best - chance)
    for episode in range(problem.episodes):
        observation, info = env.reset(seed=TEST_SEED + episode)
        for _ in range(27_000):
            observation, reward, terminated, truncated, info = env.step(act(observation, info))
            total += float(reward)
            if terminated or truncated:
                break
    return total / problem.episodes / problem.unit


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("contender", choices=["ours", "sb3"])
    parser.add_argument("--problems", nargs="+", default=list(PROBLEMS), choices=list(ALL))
    parser.add_argument("--seeds", nargs="+", type=int, default=[301, 302, 303])
    parser.add_argument("--out", type=Path, default=Path("any_env.jsonl"))
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    options.out.touch()
    for name in options.problems:
        scores = []
        for seed in options.seeds:
            key, began = [options.contender, name, seed], time.process_time()
            known = [json.loads(line) for line in options.out.read_text().splitlines()]
            if (row := next((row for row in known if row["run"] == key), None)) is None:
                act = (ours if options.contender == "ours" else sb3)(ALL[name], seed)
                seconds = round(time.process_time() - began)
                row = {"run": key, "score": score(ALL[name], act), "seconds": seconds}
                with options.out.open("a") as file:
                    print(json.dumps(row), file=file)
            scores.append(row["score"])
        each = ", ".join(f"{each:.4g}" for each in scores)
        print(f"{name}: median {statistics.median(scores):.4g} of {each}", flush=True)


if __name__ == "__main__":
    main()
