"""The env that a checkpoint was trained on."""

import importlib
import sys
from collections.abc import Mapping, Sequence
from typing import Any

import gymnasium as gym
from torchrl.envs import EnvBase

from lightning_rl.checkpoints import specs
from lightning_rl.envs.atari import AtariOptions
from lightning_rl.envs.reading import Reading
from lightning_rl.envs.source import EnvSource
from lightning_rl.errors import CheckpointError


def saved_source(settings: Mapping[str, Any], env: str | None = None) -> EnvSource:
    """From a datamodule's hyperparameters. `env` replaces the saved env and its wrappers.

    What the checkpoint names must be an env or a wrapper: a checkpoint must not run other code.
    """
    saved, wrappers = settings.get("env"), settings.get("wrappers") or []
    if env is not None:
        atari = settings.get("atari") if EnvSource(env).is_atari else None
        return EnvSource(env, atari=atari and AtariOptions(**atari), reading=Reading.of(settings))
    fix = "Pass --env with an id, or the dotted path of a function that builds the whole env."
    if not isinstance(saved, str) or "'<" in repr([saved, wrappers, settings["env_kwargs"]]):
        raise CheckpointError(f"The checkpoint does not say how to build its env. {fix}")
    try:
        require_only_envs(saved, wrappers)
    except CheckpointError as error:
        raise CheckpointError(f"Cannot rebuild the env: {error} {fix}") from error
    atari = settings["atari"] and AtariOptions(**settings["atari"])
    return EnvSource(saved, settings["env_kwargs"], wrappers, atari, Reading.of(settings))


def for_evaluation(settings: Mapping[str, Any]) -> dict[str, Any]:
    """A datamodule's hyperparameters, with the env of its validations in place of its own."""
    kwargs = (settings.get("env_kwargs") or {}) | (settings.get("eval_env_kwargs") or {})
    return {
        **settings,
        "env": settings.get("eval_env") or settings.get("env"),
        "env_kwargs": kwargs,
    }


def require_only_envs(env: str, wrappers: Sequence[Any] = ()) -> None:
    """Refuse any of these names that stands for something other than an env or a wrapper."""
    paths = [each if isinstance(each, str) else each["class_path"] for each in wrappers]
    module, _, name = env.rpartition(":")
    if "." in env and all(word.isidentifier() for word in env.split(".")):
        paths.append(env)
    if module.partition(".")[0] in sys.stdlib_module_names or "__main__" in module:
        raise CheckpointError(f"{module} is not a package of envs.")
    try:
        if module and hasattr(importlib.import_module(module), name) and name not in gym.registry:
            paths.append(f"{module}.{name}")
    except (ImportError, TypeError) as error:
        raise CheckpointError(f"{module} cannot be imported ({error}).") from error
    for path in paths:
        specs.import_allowed(path, gym.Env, gym.vector.VectorEnv, EnvBase)
