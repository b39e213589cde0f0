"""The vector version that an env's id has registered."""

from collections.abc import Mapping
from typing import Any

import gymnasium as gym
from gymnasium.envs.registration import load_env_creator

from lightning_rl.envs.arguments import as_declared
from lightning_rl.envs.reading import Reading
from lightning_rl.envs.users_vector import UsersVectorEnv
from lightning_rl.envs.vector import Envs
from lightning_rl.errors import ConfigurationError

_MEND = "Remove native_vector."


def make(env: object, num_envs: int, kwargs: Mapping[str, Any], reading: Reading) -> Envs:
    spec = gym.registry.get(env.rpartition(":")[2]) if isinstance(env, str) else None
    if spec is None or (creator := spec.vector_entry_point) is None:
        raise ConfigurationError(f"The env is no id with a vector_entry_point. {_MEND}")
    declared = as_declared(creator if callable(creator) else load_env_creator(creator), {**kwargs})
    try:
        vector = gym.make_vec(spec.id, num_envs, "vector_entry_point", **declared)
    except TypeError as error:
        raise ConfigurationError(
            f"The vector version of {spec.id} cannot be built with env_kwargs={kwargs} ({error}). "
            f"{_MEND}"
        ) from error
    return UsersVectorEnv(vector, reading)


def require_alike(name: str, plain: Envs, vector: Envs) -> None:
    """The one is evaluated on, and the other trained on."""
    for envs in (plain, vector):
        envs.reset({0: 0})
    if plain.spaces.description != vector.spaces.description:
        raise ConfigurationError(f"The vector version of {name} has other spaces. {_MEND}")
    if (plain.action_mask is None) != (vector.action_mask is None):
        raise ConfigurationError(
            f"Only one of {name} and its vector version gives an action mask. Have both give "
            "info['action_mask'], or remove native_vector."
        )
