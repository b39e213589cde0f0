"""One env, from the names and the arguments that a user wrote."""

import importlib
import inspect
import re
import warnings
from collections.abc import Callable, Mapping
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.envs.registration import load_env_creator

from lightning_rl.checkpoints.specs import import_object
from lightning_rl.errors import ConfigurationError, require_extra, suggestion

Wrapper = str | dict[str, Any] | Callable[[Any], Any]
REJECTIONS = (TypeError, ValueError, LookupError, AssertionError, OSError, gym.error.Error)
"""What a constructor raises for arguments that it does not take."""
_TAKES_A_LIST = re.compile(r"\b(list|sequence|iterable|collection|arraylike)\b", re.IGNORECASE)


def factory_named(name: str) -> Callable[..., Any]:
    """What builds the env named by an id, by `module:id`, or by the path of a class or function."""
    module, _, env_id = name.rpartition(":")
    if module:
        try:
            imported = importlib.import_module(module)
        except ImportError as error:
            raise _unimportable(module, error) from error
        if env_id not in gym.registry and hasattr(imported, env_id):
            return getattr(imported, env_id)
    elif "." in name and all(word.isidentifier() for word in name.split(".")):
        return _imported(name)
    if env_id not in gym.registry and env_id.startswith("MinAtar/"):
        require_extra("minatar", "minatar", env_id)
        importlib.import_module("minatar.gym").register_envs()
    if env_id not in gym.registry and env_id.startswith("MiniGrid-"):
        require_extra("minigrid", "minigrid", env_id)
        importlib.import_module("minigrid")
    if env_id not in gym.registry:
        raise ConfigurationError(
            f"There is no env with the id {env_id!r}.{suggestion(env_id, gym.registry)} For an env "
            "that another package registers, write `package:id`."
        )

    def make(**kwargs: Any) -> gym.Env[Any, Any]:
        if kwargs and (creator := gym.spec(env_id).entry_point):
            kwargs = as_declared(creator, kwargs)
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", message=".*is out of date")
            # The checker warns of the loose types that `GymEnvs` accepts.
            return gym.make(env_id, **{"disable_env_checker": True, **kwargs})

    return make


def wrap(env: Any, wrapper: Wrapper) -> Any:
    if callable(wrapper):
        return wrapper(env)
    spec: dict[str, Any] = {"class_path": wrapper} if isinstance(wrapper, str) else wrapper
    if "class_path" not in spec or set(spec) - {"class_path", "init_args"}:
        raise ConfigurationError(f"The wrapper {spec} must have class_path and may have init_args.")
    build = _imported(spec["class_path"])
    try:
        return build(env, **as_declared(build, spec.get("init_args") or {}))
    except REJECTIONS as error:
        raise ConfigurationError(
            f"The wrapper {spec} cannot be built ({type(error).__name__}: {error}). Fix its "
            "init_args."
        ) from error


def _imported(path: str) -> Callable[..., Any]:
    try:
        return import_object(path)
    except (ImportError, AttributeError) as error:
        raise _unimportable(path, error) from error


def _unimportable(path: str, error: Exception) -> ConfigurationError:
    return ConfigurationError(
        f"{path} cannot be imported ({error}). Check the spelling, and install its package or add "
        "its folder to PYTHONPATH."
    )


def as_declared(factory: str | Callable[..., Any], arguments: Mapping[str, Any]) -> dict[str, Any]:
    """YAML can write only lists. The parameter's annotation or its default says what is meant."""
    factory = load_env_creator(factory) if isinstance(factory, str) else factory
    try:
        parameters = inspect.signature(factory).parameters
    except (ValueError, TypeError):  # Some built-in functions have no signature.
        return dict(arguments)
    return {
        name: _converted(value, parameters[name]) if name in parameters else value
        for name, value in arguments.items()
    }


def _converted(value: Any, parameter: inspect.Parameter) -> Any:
    # As text, since annotations often name types that are imported only for type checkers.
    declared = str(parameter.annotation).lower()
    if not isinstance(value, list) or _TAKES_A_LIST.search(declared.partition("[")[0]):
        return value
    if "ndarray" in declared or isinstance(parameter.default, np.ndarray):
        return np.array(value)
    if "tuple" in declared or isinstance(parameter.default, tuple):
        return _as_tuples(value)
    return value


def _as_tuples(value: Any) -> Any:
    return tuple(map(_as_tuples, value)) if isinstance(value, list) else value
