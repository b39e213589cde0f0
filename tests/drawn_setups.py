"""Draws a set-up and a way to stop it, and compares the resumed run with the unbroken one."""

import contextlib
import io
import random
import signal
from functools import partial

import gymnasium as gym
import lightning as L
import numpy as np
import torch
from lightning.pytorch.callbacks import EarlyStopping
from torch import nn
from torch.optim import lr_scheduler
from torchrl.collectors import Collector
from torchrl.data import LazyTensorStorage, ReplayBuffer, SamplerWithoutReplacement, SliceSampler
from torchrl.envs import RewardScaling

from lightning_rl import (
    DQN,
    EpisodeLimit,
    EpsilonDecay,
    OuterLoopDiagnostics,
    RunCheckpoints,
    TargetUpdate,
)
from lightning_rl.data import PrioritySampler
from lightning_rl.distributions import Categorical, Quantiles
from tests.helpers import assert_same, lean_data, make_trainer


class Trap:
    """Springs at the `count`-th event of its kind, once. It is no part of a run's state."""

    kind, count = None, 0

    @classmethod
    def passes(cls, kind):
        cls.count -= kind == cls.kind
        return kind == cls.kind and cls.count == 0


class Trapped(gym.Wrapper):
    def step(self, action):
        observation, reward, *rest = self.env.step(action)
        if Trap.passes("env raises"):
            raise ConnectionError("the simulator has gone")
        return observation, np.nan if Trap.passes("NaN reward") else reward, *rest


class Springs(L.Callback):
    def on_train_batch_start(self, trainer, *_):
        if Trap.passes("SIGTERM"):
            signal.raise_signal(signal.SIGTERM)
        if Trap.passes("callback raises"):
            raise ConnectionError("the dashboard has gone")


class GlobalNoise(gym.RewardWrapper):
    def reward(self, reward):
        return reward + np.random.normal()


class ShakesWeights(L.Callback):
    """Draws from each global generator, also when a fit starts."""

    def on_train_start(self, trainer, module):
        random.random(), np.random.random(), torch.rand(1)

    def on_train_batch_end(self, trainer, module, *_):
        shake = random.random() + np.random.random() + torch.rand(()).item()
        next(module.network.parameters()).data += 1e-4 * shake


class Mindful(L.Callback):
    batches = 0

    def on_train_batch_end(self, trainer, module, *_):
        self.batches += 1
        next(module.network.parameters()).data += 1e-5 * self.batches

    def state_dict(self):
        return {"batches": self.batches}

    def load_state_dict(self, state):
        self.batches = state["batches"]


class CentresInABuffer(nn.Module):
    def __init__(self):
        super().__init__()
        self.mean = nn.Buffer(torch.zeros(()))

    def forward(self, batch):
        self.mean += 0.1 * (batch["next", "reward"].mean() - self.mean)
        return batch.set(("next", "reward"), batch["next", "reward"] - self.mean)


def stateful_network(shape, outputs):
    layers = nn.Linear(int(np.prod(shape)), 16), nn.BatchNorm1d(16), nn.ReLU(), nn.Dropout(0.2)
    return nn.Sequential(nn.Flatten(), *layers, nn.Linear(16, outputs))


def plain_network(shape, outputs):
    return nn.Sequential(nn.Flatten(), nn.Linear(int(np.prod(shape)), 16), nn.Linear(16, outputs))


# Each choice builds its part anew. A name that ends in "!" cannot resume exactly, and must say so.
CHOICES = {
    "env": {name: lambda name=name: name for name in ("CartPole-v1", "Taxi-v4", "FrozenLake-v1")},
    "wrapper": {
        "none": list,
        "limit": lambda: [partial(gym.wrappers.TimeLimit, max_episode_steps=7)],
        "statistics": lambda: [gym.wrappers.RecordEpisodeStatistics],
        "stack": lambda: [partial(gym.wrappers.FrameStackObservation, stack_size=2)],
        "global noise!": lambda: [GlobalNoise],
    },
    "replay": {
        "uniform": dict,
        "small": lambda: {"buffer_size": 37},
        "held warm-up": lambda: {"warmup_hold": 6, "cut_at_exploration": True},
        "priorities": lambda: {"sampler": PrioritySampler(), "buffer_size": 90},
        "no replacement": lambda: {"sampler": SamplerWithoutReplacement()},
        "slices": lambda: {"sampler": SliceSampler(slice_len=2, strict_length=False)},
        "own buffer": lambda: {"replay_buffer": ReplayBuffer(storage=LazyTensorStorage(90))},
        "scaled": lambda: {"transform": RewardScaling(0, 0.5, in_keys=[("next", "reward")])},
        "centred": lambda: {"transform": CentresInABuffer()},
        "stock collector!": lambda: {"collector": Collector},
    },
    "scheduler": {
        "default": dict,
        "constant": lambda: {"optimizer": partial(torch.optim.RMSprop, lr=1e-3)},
        "cosine": lambda: {"lr_scheduler": partial(lr_scheduler.CosineAnnealingLR, T_max=20)},
        "plateau": lambda: {
            "lr_scheduler": partial(lr_scheduler.ReduceLROnPlateau, patience=0, factor=0.9)
        },
    },
    "learner": {
        "plain": lambda: {"network": plain_network},
        "noisy": lambda: {"network": plain_network, "noisy_std": 0.5},
        "batch norm": lambda: {"network": stateful_network, "act_with": "target"},
        "categorical": lambda: {"network": plain_network, "distribution": Categorical},
        "quantiles": lambda: {"network": plain_network, "distribution": Quantiles},
    },
    "callback": {
        "none": list,
        "early stopping": lambda: [EarlyStopping("val/return", mode="max", patience=3)],
        "episode limit": lambda: [EpisodeLimit(9)],
        "diagnostics": lambda: [OuterLoopDiagnostics()],
        "global chance": lambda: [ShakesWeights()],
        "mindful": lambda: [Mindful()],
    },
    "trainer": {
        "plain": dict,
        "float64": lambda: {"precision": "64-true"},
        "bfloat16": lambda: {"precision": "bf16-mixed"},
        "accumulating": lambda: {"accumulate_grad_batches": 3, "log_every_n_steps": 1},
        "epochs": lambda: {"limit_train_batches": 6, "max_epochs": 4},
        "max_steps": lambda: {"max_steps": 13, "num_sanity_val_steps": 1},
    },
}
# Before these events a sanity check may still run, or no update is whole: there is nothing to save.
EARLIEST = {"SIGTERM": 1, "env raises": 21, "NaN reward": 21, "callback raises": 4}


def draw(seed):
    rng = random.Random(seed)
    setup = {
        kind: rng.choices(list(choices), [0.3 if "!" in name else 1 for name in choices])[0]
        for kind, choices in CHOICES.items()
    }
    setup["counts"] = {
        "seed": seed,
        "num_envs": rng.choice([1, 1, 3]),
        "n_step": rng.choice([1, 3]),
        "updates_per_collect": rng.choice([1, 2]),
        "warmup_env_steps": rng.choice([20, 41]),
    }
    setup["validates_every"] = rng.choice([2, 3, 6])
    (trap,) = rng.choices(list(EARLIEST), [4, 4, 2, 1])
    return setup | {"trap": (trap, rng.randrange(10**6))}


def run(setup, folder, ckpt_path=None):
    L.seed_everything(setup["counts"]["seed"] + bool(ckpt_path), verbose=False)
    part = {kind: choices[setup[kind]]() for kind, choices in CHOICES.items()}
    data = lean_data(
        part["env"],
        wrappers=[*part["wrapper"], Trapped],
        **{"total_env_steps": 240, "batch_size": 8, **setup["counts"], **part["replay"]},
        **{"val_episodes": 2, "max_eval_episode_steps": 9},
    )
    model = DQN(data.observation_shape, data.num_actions, **part["learner"], **part["scheduler"])
    callbacks = TargetUpdate(4, 0.5), EpsilonDecay(env_steps=150), Springs(), *part["callback"]
    options = {"val_check_interval": setup["validates_every"], "log_every_n_steps": 2}
    trainer = make_trainer(*callbacks, RunCheckpoints(folder), **options | part["trainer"])
    trainer.fit(model, data, ckpt_path=ckpt_path)
    best = torch.load(f"{folder}/best.ckpt")["state_dict"]
    return [model.state_dict(), trainer.optimizers[0].state_dict(), best, data.env_steps]


def outcome(setup, folder):
    """`identical`, or `announced` where the set-up or the failure rules that out."""
    kind, place = setup["trap"]
    Trap.kind, Trap.count = kind, -1
    expected = run(setup, f"{folder}/unbroken")
    events, earliest = -1 - Trap.count, EARLIEST[kind]
    Trap.count = (
        place if earliest <= place <= events else earliest + place % (events - earliest + 1)
    )
    with contextlib.redirect_stdout(io.StringIO()) as said:
        try:
            resumed = run(setup, f"{folder}/broken")
            # An evaluation env that waits for the others' episodes to end gives unused rewards.
            assert kind == "NaN reward"
        except (SystemExit, ConnectionError, FloatingPointError):
            Trap.kind = None
            resumed = run(setup, f"{folder}/broken", f"{folder}/broken/last.ckpt")
    if "not exact" not in said.getvalue():
        assert_same(resumed, expected)
        return "identical"
    is_excused = any(str(choice).endswith("!") for choice in setup.values())
    assert is_excused or setup["trap"][0] == "callback raises", said.getvalue()
    return "announced"
