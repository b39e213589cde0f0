"""The score against processor time, for the default agent and Stable-Baselines3's tuned ones.

Usage: python -m benchmarks.curves PROBLEM [--contenders NAME ...] [--seeds N ...] [--minutes M]

Each run is a process of its own, whose imports and compiling count. It is scored on the same new
episodes twenty times in its budget, off the clock, and ends once it has reached the problem's mark.
The runs are kept in `curves.jsonl`, and drawn in `curves.png`.
"""

import argparse
import contextlib
import json
import math
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from statistics import median
from typing import Any

from benchmarks.any_env import ALL, score

MARKS = {"cartpole": 475, "lunarlander": 200, "pendulum": -160, "lunarlander-continuous": 250}
_EPISODES = {"pendulum": 100}  # Its starts differ so much that fewer would move the mark.
_POINTS = 20


def _falling(rate: float) -> Callable[[float], float]:
    return lambda left: left * rate


# The figures of hyperparams/*.yml in DLR-RM/rl-baselines3-zoo.
_ZOO: dict[tuple[str, str], dict[str, Any]] = {
    ("cartpole", "DQN"): {
        **{"steps": 50_000, "learning_rate": 2.3e-3, "batch_size": 64, "buffer_size": 100_000},
        **{"learning_starts": 1000, "target_update_interval": 10, "train_freq": 256},
        **{"gradient_steps": 128, "exploration_fraction": 0.16, "exploration_final_eps": 0.04},
        "policy_kwargs": {"net_arch": [256, 256]},
    },
    ("lunarlander", "DQN"): {
        **{"steps": 100_000, "learning_rate": 6.3e-4, "batch_size": 128, "buffer_size": 50_000},
        **{"learning_starts": 0, "target_update_interval": 250, "train_freq": 4},
        **{"gradient_steps": -1, "exploration_fraction": 0.12, "exploration_final_eps": 0.1},
        "policy_kwargs": {"net_arch": [256, 256]},
    },
    ("pendulum", "SAC"): {"steps": 20_000, "learning_rate": 1e-3},
    ("pendulum", "PPO"): {
        **{"steps": 100_000, "envs": 4, "n_steps": 1024, "gamma": 0.9, "learning_rate": 1e-3},
        **{"use_sde": True, "sde_sample_freq": 4},
    },
    ("lunarlander-continuous", "SAC"): {
        **{"steps": 500_000, "learning_rate": _falling(7.3e-4), "tau": 0.01},
        **{"learning_starts": 10_000, "policy_kwargs": {"net_arch": [400, 300]}},
    },
    ("lunarlander-continuous", "PPO"): {
        **{"steps": 1_000_000, "envs": 16, "n_steps": 1024, "gae_lambda": 0.98, "gamma": 0.999},
        **{"n_epochs": 4, "ent_coef": 0.01},
    },
}


class Curve:
    def __init__(self, name: str, budget: int, most_seconds: float) -> None:
        self._problem = ALL[name]._replace(episodes=_EPISODES.get(name, 20))
        self._mark, self._every, self._most_seconds = MARKS[name], budget // _POINTS, most_seconds
        self._off_the_clock = 0.0
        self.points: list[tuple[float, int, float]] = []

    def goes_on(self, env_steps: int, act: Any) -> bool:
        if env_steps < self._every * (len(self.points) + 1):
            return True
        began, times = time.process_time(), os.times()
        seconds = began + times.children_user + times.children_system - self._off_the_clock
        self.points.append((round(seconds, 1), env_steps, score(self._problem, act)))
        self._off_the_clock += time.process_time() - began
        return self.points[-1][2] < self._mark and seconds < self._most_seconds


def ours(name: str, seed: int, most_seconds: float) -> Curve:
    import lightning as L

    from lightning_rl import DQN, OnlineDataModule

    curve = Curve(name, ALL[name].env_steps, most_seconds)

    class Scores(L.Callback):
        def on_train_batch_end(self, trainer: Any, model: Any, *_: Any) -> None:
            if not curve.goes_on(data.env_steps, lambda observation, _: model.act(observation)):
                raise SystemExit

    L.seed_everything(seed)
    data = OnlineDataModule(ALL[name].env, total_env_steps=ALL[name].env_steps)
    with tempfile.TemporaryDirectory() as root, contextlib.suppress(SystemExit):
        trainer = L.Trainer(default_root_dir=root, enable_progress_bar=False, callbacks=[Scores()])
        trainer.fit(DQN(data.observation_shape, data.num_actions), data)
    return curve


def theirs(name: str, algorithm: str, seed: int, most_seconds: float) -> Curve:
    import stable_baselines3 as sb3
    from stable_baselines3.common.env_util import make_vec_env

    settings = dict(_ZOO[name, algorithm])
    curve = Curve(name, budget := settings.pop("steps"), most_seconds)
    env = make_vec_env(ALL[name].env, settings.pop("envs", 1))
    model = getattr(sb3, algorithm)("MlpPolicy", env, seed=seed, device="cpu", **settings)

    def act(observation: Any, _: Any) -> Any:
        return model.predict(observation, deterministic=True)[0]

    model.learn(budget, callback=lambda *_: curve.goes_on(model.num_timesteps, act))
    return curve


def draw(rows: list[dict[str, Any]], path: Path) -> None:
    from matplotlib.figure import Figure

    names, contenders = ([*dict.fromkeys(row["run"][i] for row in rows)] for i in (0, 1))
    figure = Figure(figsize=(4.2 * len(names), 3.4), layout="constrained")
    for name, axes in zip(names, figure.subplots(1, len(names), squeeze=False)[0], strict=True):
        lines = {}
        for row in (row for row in rows if row["run"][0] == name):
            seconds, _, scores = zip(*row["points"], strict=True)
            colour = f"C{contenders.index(who := row['run'][1])}"
            (lines[who],) = axes.plot(seconds, scores, ".-", color=colour)
        axes.axhline(MARKS[name], color="0.5", linestyle="--")
        axes.set(title=ALL[name].env, xlabel="processor seconds", ylabel="return")
        axes.legend(lines.values(), lines.keys(), frameon=False)
    figure.savefig(path)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("problem", choices=list(MARKS))
    parser.add_argument("--contenders", nargs="+", choices=["ours", "DQN", "SAC", "PPO"])
    parser.add_argument("--seeds", nargs="+", type=int, default=[501, 502, 503])
    parser.add_argument("--minutes", type=float, default=math.inf, help="the most for one run")
    parser.add_argument("--out", type=Path, default=Path("curves.jsonl"))
    parser.add_argument("--here", action="store_true", help="make one run in this process")
    options = parser.parse_args()
    name, seconds = options.problem, 60 * options.minutes
    contenders = options.contenders or ["ours", *(who for on, who in _ZOO if on == name)]
    if options.here:
        (who,), (seed,) = contenders, options.seeds
        curve = ours(name, seed, seconds) if who == "ours" else theirs(name, who, seed, seconds)
        with options.out.open("a") as file:
            print(json.dumps({"run": [name, who, seed], "points": curve.points}), file=file)
        return

    def rows() -> list[dict[str, Any]]:
        return [json.loads(line) for line in options.out.read_text().splitlines()]

    options.out.touch()
    for seed in options.seeds:
        for who in (
            who for who in contenders if [name, who, seed] not in [r["run"] for r in rows()]
        ):
            one = [*sys.argv[1:], "--here", "--contenders", who, "--seeds", str(seed)]
            command = [sys.executable, "-m", "benchmarks.curves", *one]
            subprocess.run(
                command, check=True, capture_output=True, env=os.environ | {"OMP_NUM_THREADS": "1"}
            )
    for who in contenders:
        ends = [row["points"][-1] for row in rows() if row["run"][:2] == [name, who]]
        times = [spent if reached >= MARKS[name] else math.inf for spent, _, reached in ends]
        print(f"{who}: a median of {median(times):.0f} s to {MARKS[name]}; the runs end at {ends}")
    draw(rows(), options.out.with_suffix(".png"))


if __name__ == "__main__":
    main()
