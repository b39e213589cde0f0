"""Measurements of this library alone. Each runs in a process of its own and prints one number.

Usage: python -m benchmarks.costs NAME [SIZE]
"""

import dataclasses
import resource
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from statistics import median
from typing import Any

import lightning as L
import numpy as np
import torch

from benchmarks.workloads import PLAIN_DQN, WORKLOADS
from lightning_rl import DQN, NeuralTD, OnlineDataModule, ProcessDataModule
from lightning_rl.checkpoints import storing
from lightning_rl.data import LeanCollector, PrioritySampler, StepStorage
from lightning_rl.data.replay.replay import Replay
from lightning_rl.envs import Sphere
from lightning_rl.envs.source import EnvSource
from lightning_rl.networks import MLP, ConvNet
from lightning_rl.policies import Uniform


def _peak_bytes() -> int:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (
        1 if sys.platform == "darwin" else 1024
    )


def _full_pong_replay(size: int) -> Replay:
    """One real game of Pong at random, stored over and over: the emulator would take minutes."""
    envs = EnvSource("ALE/Pong-v5").make(1)
    steps = LeanCollector(envs, Uniform(6), frames_per_batch=1, seed=0).collect(1200)
    game = steps.between(0, int(steps.terminated.argmax()) + 1)
    storage = StepStorage(size, frame_stack=4)
    replay = Replay(storage, batch_size=32, seed=0)
    while len(storage) < size:
        replay.add(game)
    return replay


def peak_bytes_with_replay(size: int) -> float:
    _full_pong_replay(size)
    return _peak_bytes()


def peak_growth_when_saving(size: int) -> float:
    replay = _full_pong_replay(size)
    before = _peak_bytes()
    with tempfile.TemporaryDirectory() as folder:
        storing.write_file(replay.state_dict(), Path(folder, "replay.pt"))
    return _peak_bytes() / before - 1


def update_time_ratio(size: int) -> float:
    """Sampling and updating with `size` steps stored, against a tenth of that, taking turns."""
    replays = [_full_pong_replay(size), _full_pong_replay(size // 10)]
    model = DQN((4, 84, 84), 6, network=ConvNet, **PLAIN_DQN | {"target_rule": "double"})
    optimizer = torch.optim.Adam(model.network.parameters(), 1e-4, fused=True)

    def seconds(replay: Replay) -> float:
        start, batch = time.perf_counter(), replay.sample()
        values = model(batch.observation).gather(1, batch.action[:, None])[:, 0]
        optimizer.zero_grad()
        torch.nn.functional.huber_loss(values, model.targets(batch)).backward()
        optimizer.step()
        return time.perf_counter() - start

    return median(seconds(replays[0]) / seconds(replays[1]) for _ in range(60))


def priority_seconds(size: int) -> float:
    sampler, rng = PrioritySampler(), np.random.default_rng(0)
    sampler.extend(torch.arange(size))
    sampler.update_priority(np.arange(size), rng.exponential(size=size))

    def seconds(errors: torch.Tensor) -> float:
        start = time.perf_counter()
        sampler.update_priority(sampler.sample(None, 32)[0], errors)
        return time.perf_counter() - start

    return median(map(seconds, torch.rand(2000, 32)))


def pong_samples_per_second(ranks: int) -> float:
    from benchmarks.contenders import lightning_rl

    work = dataclasses.replace(WORKLOADS["pong"], timed_env_steps=640)
    with tempfile.TemporaryDirectory() as folder:
        env_steps = lightning_rl(work, Path(folder), devices=ranks)
    return env_steps * work.batch_size * work.updates_per_collect / work.env_steps_per_collect


def slow_env_steps_per_second(workers: int) -> float:
    """The whole of training on eight envs, with an update after each of their steps."""
    from benchmarks.contenders import Stopwatch

    data = OnlineDataModule(
        "benchmarks.problems.slow_cartpole",
        total_env_steps=800,
        num_envs=8,
        env_workers=workers,
        warmup_env_steps=80,
        updates_per_collect=1,
        n_step=3,
        cut_at_exploration=False,
    )
    stopwatch = Stopwatch(160)
    quiet: Any = {"logger": False, "enable_checkpointing": False, "limit_val_batches": 0}
    trainer = L.Trainer(accelerator="cpu", callbacks=[stopwatch], **quiet)
    rule = PLAIN_DQN | {"target_rule": "double"}
    trainer.fit(DQN(data.observation_shape, data.num_actions, network=MLP, **rule), data)
    return stopwatch.env_steps_per_second


def td_speedup(width: int) -> float:
    """Algorithm 1 through a Trainer with `sequential=True`, against a plain autograd loop."""

    def ours(samples: int = 40_000) -> float:
        data = ProcessDataModule(Sphere(), total_env_steps=samples, batch_size=200)
        model = NeuralTD((4,), width=width, gamma=0.5, sequential=True)
        with tempfile.TemporaryDirectory() as folder:
            trainer = L.Trainer(
                accelerator="cpu",
                default_root_dir=folder,
                limit_val_batches=0,
                enable_checkpointing=False,
                enable_progress_bar=False,
                enable_model_summary=False,
            )
            start = time.perf_counter()
            trainer.fit(model, data)
            return samples / (time.perf_counter() - start)

    def autograd(samples: int = 3000) -> float:
        rng, sphere, network = (
            np.random.default_rng(0),
            Sphere(),
            NeuralTD((4,), width=width).network,
        )
        states = sphere.draw_states(samples, rng)
        successors = sphere.step(states, rng)
        x, next_x = (
            torch.tensor(sphere.features(s)).float()[:, None] for s in (states, successors)
        )
        (weight,) = network.parameters()
        mean, start = weight.detach().clone(), time.perf_counter()
        for t, reward in enumerate(sphere.rewards(states, successors, 0.5).tolist()):
            q = network(x[t])
            (gradient,) = torch.autograd.grad(q, weight)
            with torch.no_grad():
                weight += 0.5 * (reward + 0.5 * network(next_x[t]) - q) * gradient
                mean.lerp_(weight, 1 / (t + 2))
        return samples / (time.perf_counter() - start)

    return median(ours() / autograd() for _ in range(3))


_COSTS: list[Callable[[int], float]] = [
    peak_bytes_with_replay,
    peak_growth_when_saving,
    update_time_ratio,
    priority_seconds,
    pong_samples_per_second,
    slow_env_steps_per_second,
    td_speedup,
]

if __name__ == "__main__":
    torch.set_num_threads(1)
    L.seed_everything(0, verbose=False)
    result = {cost.__name__: cost for cost in _COSTS}[sys.argv[1]](int(sys.argv[2]))
    print(f"\nresult {result}")
