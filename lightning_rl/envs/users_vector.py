"""A user's own `gymnasium.vector.VectorEnv` behind the `Envs` interface."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv, VectorEnv

from lightning_rl.envs.describe import describe_spaces
from lightning_rl.envs.reading import MASK_KEY, MASK_METHOD, Reading
from lightning_rl.envs.vector import Envs, InfoReader, Outcome
from lightning_rl.spaces import Spaces
from lightning_rl.types import Array


class UsersVectorEnv(Envs):
    """In any autoreset mode. Its envs are seeded together, once."""

    resets_singly = False

    def __init__(self, env: VectorEnv[Any, Any, Any], reading: Reading) -> None:
        self._env: Any = env
        self.num_envs = env.num_envs
        spaces = env.single_observation_space, env.single_action_space
        self.spaces = Spaces(describe_spaces(*spaces, reading))
        self._infos = InfoReader(self.spaces, reading, env.num_envs)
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

    def reset(self, seeds: Mapping[int, int]) -> None:
        seed = [seeds[index] for index in range(self.num_envs)] if self._is_stock else seeds[0]
        self.observation, self.action_mask = self._read(*self._env.reset(seed=seed))

    def step(self, actions: Array) -> Outcome:
        given = (
            actions.copy() if self.spaces.num_actions is None else self.spaces.env_actions(actions)
        )
        seen, reward, terminated, truncated, info = self._env.step(given)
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
                after[index] = self.spaces.encode(final)
                masks = self._infos.with_mask(masks, index, self._found(final, last, None))
            final_info = self._infos.with_final(final_info, index, last)
        if ended.any() and self._mode is not AutoresetMode.SAME_STEP:
            self._restart(ended)
        return Outcome(after, reward, terminated, truncated, None, masks, final_info)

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
        if called or self.spaces.mask_key or MASK_KEY in info:
            for index, row in enumerate(rows):
                found = self._found(row, _row(info, index), called and called[index])
                masks = self._infos.with_mask(masks, index, found)
        return np.stack([self.spaces.encode(row) for row in rows]), masks

    def _found(self, observation: Any, info: Any, called: Any) -> Any:
        return self._infos.with_found_mask(info, observation, lambda: called)

    def close(self) -> None:
        self._env.close()


def _row(info: Mapping[str, Any], index: int) -> dict[str, Any]:
    """One env's entries. `_key` says which envs have given `key`."""
    return {
        key: _row(values, index) if isinstance(values, Mapping) else values[index]
        for key, values in info.items()
        if (isinstance(values, Mapping) or np.ndim(values))
        and info.get(f"_{key}", {index: True})[index]
    }
