"""A `config.yaml` that the user did not name may build the parts of a run, and nothing else."""

import inspect
import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import gymnasium as gym
import torch
from jsonargparse import Namespace
from lightning.pytorch import Callback, LightningDataModule, plugins
from lightning.pytorch.accelerators import Accelerator
from lightning.pytorch.loggers import Logger
from lightning.pytorch.profilers import Profiler
from lightning.pytorch.strategies import Strategy
from torchrl.collectors import BaseCollector
from torchrl.data import ReplayBuffer, Storage, Writer
from torchrl.data.replay_buffers import Sampler

from lightning_rl._utils.config_files import leaves
from lightning_rl.checkpoints import specs, trust
from lightning_rl.cli.command_line import read_settings
from lightning_rl.data import TableOptions
from lightning_rl.data.fixed_policies import require_harmless
from lightning_rl.distributions import ReturnDistribution
from lightning_rl.envs import AtariOptions, Process
from lightning_rl.envs.saved import require_only_envs
from lightning_rl.errors import CheckpointError, ConfigurationError
from lightning_rl.q_learning import Augmentation, Munchausen

_PARTS = (
    *(torch.nn.Module, torch.optim.Optimizer, torch.optim.lr_scheduler.LRScheduler),
    *(Callback, LightningDataModule, Logger, Profiler, Strategy, Accelerator),
    *(plugins.Precision, plugins.ClusterEnvironment, plugins.CheckpointIO, plugins.LayerSync),
    *(gym.Env, gym.Space, BaseCollector, ReplayBuffer, Sampler, Storage, Writer),
    *(AtariOptions, TableOptions, Process, torch.Tensor),
    *(ReturnDistribution, Munchausen, Augmentation),
)
# The parser reads none of these as a config.
_FILE_KEYS = (
    "data.env_kwargs.",
    "data.eval_env_kwargs.",
    "data.wrappers.",
    "data.demonstrations",
    "data.source",
    "data.policy",
    "initial_weights",
    "ckpt_path",
)


def require_no_code(path: Path) -> None:
    """Check the file before it is parsed, as the parser imports names and opens other configs."""
    trust.require_no_code_beside(path, settings := read_settings(path))
    for key, value in leaves(settings):
        is_file = isinstance(value, str) and os.path.isfile(path.parent / value)
        if is_file and not key.startswith(_FILE_KEYS):
            raise _refusal(path, f"its {key} is the file {value}.")


def require_only_parts(settings: Namespace, path: Path, typed: list[str]) -> None:
    """Check the parsed settings before anything is built. What the user has `typed` passes."""
    try:
        _check("", settings, {word for text in typed for word in re.findall(r"[\w.:/-]+", text)})
    except CheckpointError as error:
        raise _refusal(path, str(error)) from None


def _refusal(path: Path, reason: str) -> ConfigurationError:
    return ConfigurationError(
        f"{path} is not used, as it could run code: {reason} If you trust it, add --trust, or "
        f"name it: --config {path}"
    )


def _check(key: str, value: Any, typed: set[str]) -> None:
    if isinstance(value, Namespace | Mapping):
        for name, entry in (vars(value) if isinstance(value, Namespace) else value).items():
            _check(str(name), entry, typed)
    elif isinstance(value, list | tuple | set):
        for entry in value:
            _check(key, entry, typed)
    elif isinstance(value, str | Path):
        if str(value) not in typed:
            _check_name(key, str(value))
    elif callable(value):
        _check_part(value, typed)


def _check_name(key: str, name: str) -> None:
    if key in ("env", "eval_env", "wrappers"):
        require_only_envs(name)
    elif key == "policy":
        require_harmless(name)
    elif key == "class_path":
        try:
            _check_part(specs.import_object(name), set())
        except (ImportError, AttributeError) as error:
            raise CheckpointError(f"{name} cannot be imported ({error}).") from error


def _check_part(part: Any, typed: set[str]) -> None:
    name = getattr(part, "__qualname__", type(part).__qualname__)
    is_own_class = inspect.isclass(part) and specs.is_users_own(part)
    is_typed = any(word.endswith(f".{name}") for word in typed)
    if not (is_own_class or is_typed or specs.builds(part, _PARTS)):
        raise CheckpointError(
            f"{getattr(part, '__module__', '')}.{name} is no part of a run, nor a function that "
            "builds one."
        )
