"""A user's own `gymnasium.vector.VectorEnv`, or an id's, behind the `Envs` interface."""

import re
from collections.abc import Mapping
from contextlib import closing
from copy import deepcopy
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv, VectorEnv, VectorWrapper
from torch.utils.data import default_convert

from lightning_rl.envs import wrappers
from lightning_rl.envs.building import as_declared
from lightning_rl.envs.reading import MASK_KEY, MASK_METHOD, Reading, describe_spaces, unread_parts
from lightning_rl.envs.vector import Envs, GymEnvs, InfoReader, Outcome, layers_of
from lightning_rl.errors import ConfigurationError
from lightning_rl.spaces import Spaces
from lightning_rl.types import Array

_FIX = "Remove native_vector."
_REUSES_ARRAYS = (
    "The vector env resets in the same step and reuses its arrays, so each final observation is "
    "overwritten by the next start. Let step() return copies, or use another autoreset_mode."
)


class UsersVectorEnv(Envs):
    """In any autoreset mode. Its envs are seeded together, once."""

    resets_singly = False

    def __init__(self, env: VectorEnv[Any, Any, Any], reading: Reading) -> None:
        self._env: Any = env
        self._takes_tensors = "NumpyToTorch" in wrappers.names_of(*layers_of(env))
        self.num_envs = env.num_envs
        spaces = env.single_observation_space, env.single_action_space
        self.spaces = Spaces(describe_spaces(*spaces, reading))
        self.left_out = unread_parts(env.single_observation_space)
        self._infos = InfoReader(self.spaces, reading, env.num_envs)
        _refuse_wrong_scores(env)
        clips = [layer for layer in layers_of(env) if wrappers.names_of(layer) & wrappers.CLIP]
        self._meter: _Meter | None = None
        if clips:
            clips[-1].env = self._meter = _Meter(clips[-1].env)
        # `metadata` may be shared by all instances of a class.
        declared = env.metadata.get("autoreset_mode", AutoresetMode.NEXT_STEP)
        self._mode = AutoresetMode(getattr(env.unwrapped, "autoreset_mode", declared))
        # Others may ignore a `reset_mask`. So does an async env's worker without shared memory.
        self._is_stock = type(env) is SyncVectorEnv or (
            type(env) is AsyncVectorEnv and env.shared_memory
        )
        self.restarts_late = self._mode is AutoresetMode.NEXT_STEP and not self._is_stock
        has_mask_method = isinstance(env.unwrapped, SyncVectorEnv | AsyncVectorEnv) and all(
            env.unwrapped.call("has_wrapper_attr", MASK_METHOD)
        )
        self._calls_for_masks = reading.obeys_masks and has_mask_method
        if self._mode is AutoresetMode.SAME_STEP:
            self._protect_final_observations(env.unwrapped, reading)

    def _protect_final_observations(self, env: VectorEnv[Any, Any, Any], reading: Reading) -> None:
        """Gymnasium resets an env without copying its final observation."""
        if isinstance(env, SyncVectorEnv):
            env.envs = [_CopiesFinal(each) for each in env.envs]
        elif isinstance(env, AsyncVectorEnv):  # Its envs are out of reach, so we try one more.
            with closing(GymEnvs([one := env.env_fns[0]()], reading)) as trial:
                trial.reset({0: 0})
                action = one.action_space.sample()
                if trial.action_mask is not None:
                    action = trial.spaces.each_env_action(trial.spaces.best(trial.action_mask))[0]
                final = one.step(action)[0]
                kept = trial.spaces.encode(final).copy()
                _refuse_shared_arrays(trial.spaces, final, one.reset(seed=1)[0])
                if not np.array_equal(kept, trial.spaces.encode(final), equal_nan=True):
                    raise ConfigurationError(_REUSES_ARRAYS)

    def _reset(self, seeds: Mapping[int, int]) -> None:
        seed = [seeds[index] for index in range(self.num_envs)] if self._is_stock else seeds[0]
        self.observation, self.action_mask = self._read(*self._env.reset(seed=seed))

    def step(self, actions: Array) -> Outcome:
        given = self.spaces.env_actions(actions)
        seen, reward, terminated, truncated, info = self._env.step(
            default_convert(given) if self._takes_tensors else given
        )
        terminated, truncated = (
            np.array(flags, bool).reshape(-1) for flags in (terminated, truncated)
        )
        reward = np.array(reward, float).reshape(self.num_envs)
        after, masks = self.observation, self.action_mask = self._read(seen, info)
        ended, final_info = terminated | truncated, None
        if ended.any():
            after, masks = after.copy(), None if masks is None else masks.copy()
        for index in np.flatnonzero(ended).tolist():
            last: Any = _row(info, index)
            if self._mode is AutoresetMode.SAME_STEP:
                final, last = last["final_obs"], last.get("final_info")
                _refuse_shared_arrays(self.spaces, final, seen)
                after[index] = self.spaces.encode(final)
                masks = self._infos.with_mask(masks, index, self._found(final, last, None))
            final_info = self._infos.with_final(final_info, index, last)
        if ended.any() and self._mode is not AutoresetMode.SAME_STEP:
            self._restart(ended)
        paid, learnt = (reward, None) if self._meter is None else (self._meter.paid, reward)
        return Outcome(after, paid, terminated, truncated, None, masks, final_info, learnt)

    def _restart(self, ended: Array) -> None:
        fresh, masks = self.observation, None
        if not self.restarts_late:
            fresh, masks = self._read(*self._env.reset(options={"reset_mask": ended.copy()}))
        rows = ended.reshape(-1, *[1] * (fresh.ndim - 1))
        self.observation = np.where(rows, fresh, self.observation)
        if masks is not None or self.action_mask is not None:
            new, old = (True if each is None else each for each in (masks, self.action_mask))
            self.action_mask = np.where(ended[:, None], new, old)

    def _read(self, seen: Any, info: Any) -> tuple[Array, Array | None]:
        rows, masks = self.spaces.rows_of(seen), None
        called = self._env.unwrapped.call(MASK_METHOD) if self._calls_for_masks else None
        if called or self.spaces.mask_key or isinstance(info, list) or MASK_KEY in info:
            for index, row in enumerate(rows):
                found = self._found(row, _row(info, index), called and called[index])
                masks = self._infos.with_mask(masks, index, found)
        return np.stack([self.spaces.encode(row) for row in rows]), masks

    def _found(self, observation: Any, info: Any, called: Any) -> Any:
        return self._infos.with_found_mask(info, observation, lambda: called)

    def _close(self) -> None:
        self._env.close()


class _Meter(VectorWrapper):
    """Keeps the latest rewards, as they were before the wrappers above it."""

    def step(self, actions: Any) -> Any:
        result = self.env.step(actions)
        self.paid = np.array(result[1], float).reshape(self.num_envs)
        return result


class _CopiesFinal(gym.Wrapper[Any, Any, Any, Any]):
    def step(self, action: Any) -> Any:
        seen, reward, terminated, truncated, info = self.env.step(action)
        seen = deepcopy(seen) if terminated or truncated else seen
        return seen, reward, terminated, truncated, info


def _refuse_shared_arrays(spaces: Spaces, final: Any, start: Any) -> None:
    for leaf in spaces.leaves:
        one, other = leaf.part_of(final), leaf.part_of(start)
        if isinstance(one, np.ndarray) and np.shares_memory(one, other):
            raise ConfigurationError(_REUSES_ARRAYS)


def _refuse_wrong_scores(env: VectorEnv[Any, Any, Any]) -> None:
    wrappers.refuse_statistics(wrappers.names_of(*layers_of(env)))
    inner, names = env.unwrapped, set()
    if isinstance(inner, SyncVectorEnv):
        names = wrappers.names_of(*(layer for each in inner.envs for layer in layers_of(each)))
    elif isinstance(inner, AsyncVectorEnv):  # An env prints as the names of its layers.
        names = set(re.findall(r"\w+", " ".join(inner.call("__str__"))))
        option = wrappers.LIFE_OPTION
        if all(inner.call("has_wrapper_attr", option)) and any(inner.get_attr(option)):
            names.add(option)
    elif "AtariVectorEnv" in wrappers.names_of(inner):
        raise ConfigurationError(
            "ale-py's vector env clips the score unless told otherwise, and does not say whether "
            "it does. Give `env` the game's id, which runs on it too, and set the atari options."
        )
    wrappers.refuse_out_of_reach(names, "inside a vector env")


def _row(info: Mapping[str, Any] | list[Any], index: int) -> dict[str, Any]:
    """One env's entries. `_key` says which envs have given `key`."""
    if isinstance(info, list):  # As `DictInfoToList` gives it
        return info[index]
    return {
        key: _row(values, index) if isinstance(values, Mapping) else values[index]
        for key, values in info.items()
        if (isinstance(values, Mapping) or np.ndim(values))
        and info.get(f"_{key}", {index: True})[index]
    }


def native_vector(env: object, num_envs: int, kwargs: Mapping[str, Any], reading: Reading) -> Envs:
    """The vector version that an env's id has registered."""
    spec = gym.registry.get(env.rpartition(":")[2]) if isinstance(env, str) else None
    if spec is None or (creator := spec.vector_entry_point) is None:
        raise ConfigurationError(f"The env is no id with a vector_entry_point. {_FIX}")
    declared = as_declared(creator, kwargs)
    try:
        vector = gym.make_vec(spec.id, num_envs, "vector_entry_point", **declared)
    except TypeError as error:
        raise ConfigurationError(
            f"The vector version of {spec.id} cannot be built with env_kwargs={kwargs} ({error}). "
            f"{_FIX}"
        ) from error
    return UsersVectorEnv(vector, reading)


def require_alike(name: str, plain: Envs, vector: Envs) -> None:
    """The one is evaluated on, and the other trained on."""
    for envs in (plain, vector):
        envs.reset({0: 0})
    if plain.spaces.description != vector.spaces.description:
        raise ConfigurationError(f"The vector version of {name} has other spaces. {_FIX}")
    if (plain.action_mask is None) != (vector.action_mask is None):
        raise ConfigurationError(
            f"Only one of {name} and its vector version gives an action mask. Have both give "
            "info['action_mask'], or remove native_vector."
        )
