"""The env that a checkpoint was trained on."""

import importlib
import sys
from collections.abc import Mapping
from typing import Any

import gymnasium as gym

from lightning_rl._base import specs
from lightning_rl.envs.atari import AtariOptions
from lightning_rl.envs.source import EnvSource
from lightning_rl.errors import CheckpointError


def saved_source(settings: Mapping[str, Any], env: str | None = None) -> EnvSource:
    """From a datamodule's hyperparameters. `env` replaces the saved env and its wrappers.

    What the checkpoint names must be an env or a wrapper: a checkpoint must not run other code.
    """
    saved, wrappers = settings.get("env"), settings.get("wrappers") or []
    if env is not None:
        atari = settings.get("atari") if EnvSource(env).is_atari else None
        return EnvSource(env, atari=atari and AtariOptions(**atari))
    mend = "Pass --env with an id, or the dotted path of a function that builds the whole env."
    if not isinstance(saved, str) or "'<" in repr([saved, wrappers, settings["env_kwargs"]]):
        raise CheckpointError(f"The checkpoint does not say how to build its env. {mend}")
    paths = [each if isinstance(each, str) else each["class_path"] for each in wrappers]
    module, _, name = saved.rpartition(":")
    if "." in saved and all(word.isidentifier() for word in saved.split(".")):
        paths.append(saved)
    try:
        if module.partition(".")[0] in sys.stdlib_module_names or "__main__" in module:
            raise CheckpointError(f"{module} is not a package of envs.")
        if module and hasattr(importlib.import_module(module), name) and name not in gym.registry:
            paths.append(f"{module}.{name}")
        for path in paths:
            specs.import_allowed(path, gym.Env)
    except (CheckpointError, ImportError) as error:
        raise CheckpointError(f"Cannot rebuild the env: {error} {mend}") from error
    atari = settings["atari"] and AtariOptions(**settings["atari"])
    return EnvSource(saved, settings["env_kwargs"], wrappers, atari)
