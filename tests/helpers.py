import subprocess
import sys
from functools import partial
from pathlib import Path

import lightning as L
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch import nn

from lightning_rl import DQN, OnlineDataModule, TargetUpdate
from lightning_rl.networks import MLP

ROOT = Path(__file__).parent.parent


def lean_data(env, *, total_env_steps, **options):
    """One env and few updates, with no derived count, for tests that follow each step."""
    lean = {
        "num_envs": 1,
        "batch_size": 128,
        "buffer_size": 100_000,
        "warmup_env_steps": min(1000, total_env_steps // 10),
        "warmup_hold": 1,
        "env_steps_per_collect": 8,
        "updates_per_collect": 1,
        "n_step": 3,
        "cut_at_exploration": False,
        "sampler": None,
        "val_episodes": 10,
        "test_episodes": 20,
    }
    data = OnlineDataModule(env, total_env_steps=total_env_steps, **{**lean, **options})
    if "warmup_env_steps" not in options:  # A resume with another budget keeps the first.
        data._derived.append("warmup_env_steps")
    return data


def lean_dqn(observation_shape, num_actions, **options):
    """A bare network, with no head or scale around it that was not asked for."""
    lean = dict.fromkeys(("dueling", "scale_observations", "scale_rewards"), False)
    lean |= {"distribution": None, "augmentation": None, "gamma": 0.99, "cql_alpha": 0.0}
    if "distribution" not in options:
        lean["loss"] = "huber"
    if "optimizer" in options:
        lean["lr_scheduler"] = None
    else:
        lean["optimizer"] = partial(torch.optim.Adam, lr=2e-3)
    is_vector = not isinstance(observation_shape, dict) and len(observation_shape) < 3
    if is_vector and not options.get("scale_observations"):
        lean["network"] = MLP
    return DQN(observation_shape, num_actions, **{**lean, **options})


def make_trainer(*callbacks, **options):
    quiet = {
        "accelerator": "cpu",
        "logger": False,
        "enable_checkpointing": any(
            isinstance(c, L.pytorch.callbacks.Checkpoint) for c in callbacks
        ),
        "enable_progress_bar": False,
        "enable_model_summary": False,
        "num_sanity_val_steps": 0,
        "limit_val_batches": 1.0 if "val_check_interval" in options else 0,
    }
    return L.Trainer(callbacks=list(callbacks), **{**quiet, **options})


def fit(data, *callbacks, model=None, ckpt_path=None, **options):
    """Fit a lean DQN, with a `TargetUpdate` unless one is given."""
    model = model or lean_dqn(data.observation_shape, data.num_actions)
    if not any(isinstance(callback, TargetUpdate) for callback in callbacks):
        callbacks = (TargetUpdate(10), *callbacks)
    make_trainer(*callbacks, **options).fit(model, data, ckpt_path=ckpt_path)
    return model


class AfterUpdate(L.Callback):
    """Collects `observe(trainer, module, batch)` after each batch."""

    def __init__(self, observe):
        self.observe, self.seen = observe, []

    def on_train_batch_end(self, trainer, pl_module, outputs, batch, batch_idx):
        self.seen.append(self.observe(trainer, pl_module, batch))


class Table(nn.Module):
    """Row i of a table as the Q-values of the observation [i]."""

    def __init__(self, rows):
        super().__init__()
        self.rows = nn.Parameter(torch.tensor(rows, dtype=torch.float32))

    def forward(self, observations):
        return self.rows[observations[:, 0].long().clamp(max=len(self.rows) - 1)]


def frozen_dqn(rows, **options):
    """A DQN on a table that training leaves as it is."""
    return lean_dqn((1,), len(rows[0]), network=Table(rows), optimizer=motionless, **options)


def motionless(parameters):
    return torch.optim.SGD(parameters, lr=0.0)


def assert_same(first, second):
    """Equal to the bit, through any nesting of dicts, lists and tensors."""
    if isinstance(first, dict):
        assert first.keys() == second.keys()
        first, second = list(first.values()), [second[key] for key in first]
    if isinstance(first, list | tuple):
        for one, other in zip(first, second, strict=True):
            assert_same(one, other)
    elif isinstance(first, torch.Tensor):
        assert torch.equal(first, second)
    else:
        assert first == second


def read_scalars(folder):
    """Each TensorBoard scalar as a list of (step, value)."""
    events = EventAccumulator(str(folder), size_guidance={"scalars": 0}).Reload()
    return {
        tag: [(e.step, e.value) for e in events.Scalars(tag)] for tag in events.Tags()["scalars"]
    }


def run_python(*args, status=0):
    result = subprocess.run(
        [sys.executable, *map(str, args)], capture_output=True, text=True, timeout=400
    )
    assert result.returncode == status, result.stdout + result.stderr
    return result


def batches_of(data, **options):
    """The batches of one fit."""
    watch = AfterUpdate(lambda _, __, batch: batch)
    fit(data, watch, **options)
    return watch.seen
