"""A TorchRL env behind the `Envs` interface."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from tensordict import TensorDictBase
from torchrl.data import Categorical, OneHot
from torchrl.envs import EnvBase, SerialEnv

from lightning_rl.envs import checks
from lightning_rl.envs.describe import describe_spaces
from lightning_rl.envs.reading import Reading
from lightning_rl.envs.vector import Envs, Outcome
from lightning_rl.errors import ConfigurationError
from lightning_rl.spaces import Spaces
from lightning_rl.types import Array


class TorchRLEnvs(Envs):
    """Copies of an unbatched TorchRL env, or one that is batched already.

    The observation is the entry `observation`, else `pixels`, else all entries joined.
    """

    resets_singly = False

    def __init__(
        self, first: EnvBase, make: Callable[[], EnvBase], num_envs: int, reading: Reading
    ) -> None:
        if not first.batch_size:
            first.close(raise_if_closed=False)
            first = SerialEnv(num_envs, make)
        if len(first.batch_size) != 1:
            raise ConfigurationError(
                f"The TorchRL env has batch size {tuple(first.batch_size)}. Give it one dimension."
            )
        self._env = first
        self.num_envs = first.batch_size[0]
        entries = first.observation_spec
        keys = [key for key in entries.keys(True, True) if key != "action_mask"]
        self._keys = next(([key] for key in ("observation", "pixels") if key in keys), keys)
        self._is_masked = reading.obeys_masks and "action_mask" in entries.keys(True, True)
        self._action_spec = first.full_action_spec[first.action_key]
        parts = spaces.Tuple([_as_space(entries[key]) for key in self._keys])
        action_space = _as_space(self._action_spec, is_action=True)
        description = describe_spaces(parts if len(parts) > 1 else parts[0], action_space, reading)
        description["observation"]["keys"] = self._keys  # For `as_actor`
        self.spaces = Spaces(description)

    def reset(self, seeds: Mapping[int, int]) -> None:
        self._chance = torch.Generator().manual_seed(seeds[0]).get_state()
        with self._own_generator():
            self._env.set_seed(seeds[0])
            self._move_to(self._env.reset())

    @contextmanager
    def _own_generator(self) -> Iterator[None]:
        """Many TorchRL envs seed and draw from the global generator, which is the network's."""
        networks = torch.get_rng_state()
        torch.set_rng_state(self._chance)
        try:
            yield
        finally:
            self._chance = torch.get_rng_state()
            torch.set_rng_state(networks)

    def step(self, actions: Array) -> Outcome:
        action, spec = torch.as_tensor(actions, device=self._env.device), self._action_spec
        if isinstance(spec, OneHot):
            action = torch.nn.functional.one_hot(action, spec.n)
        self._state.set(self._env.action_key, action.to(spec.dtype).reshape(spec.shape))
        with self._own_generator():
            stepped, following = self._env.step_and_maybe_reset(self._state)
        after = stepped["next"]
        reward, terminated, done = (
            after[key].reshape(-1).cpu().numpy().copy()
            for key in (self._env.reward_key, "terminated", "done")
        )
        if reward.size != self.num_envs:
            checks.as_number(reward.reshape(self.num_envs, -1)[0], "reward")
        observation, mask = self._read(after)
        self._move_to(following)
        return Outcome(
            observation, reward.astype(float), terminated, done & ~terminated, None, mask
        )

    def _move_to(self, state: TensorDictBase) -> None:
        self._state = state
        self.observation, self.action_mask = self._read(state)

    def _read(self, state: TensorDictBase) -> tuple[Array, Array | None]:
        rows = zip(*(state[key].cpu().numpy() for key in self._keys), strict=True)
        observation = np.stack([self.spaces.encode(row if row[1:] else row[0]) for row in rows])
        mask = state["action_mask"].cpu().numpy().astype(bool) if self._is_masked else None
        return observation, mask

    def close(self) -> None:
        self._env.close(raise_if_closed=False)


def _as_space(spec: Any, *, is_action: bool = False) -> spaces.Space[Any]:
    shape = tuple(spec.shape[1:])
    if isinstance(spec, OneHot) and is_action:
        return spaces.Discrete(spec.n)
    if isinstance(spec, Categorical) and shape in ((), (1,)):
        return spaces.Discrete(spec.n)
    if spec.dtype == torch.uint8:
        return spaces.Box(0, 255, shape, np.uint8)
    if is_action and hasattr(spec.space, "low"):
        return spaces.Box(spec.space.low[0].cpu().numpy(), spec.space.high[0].cpu().numpy())
    return spaces.Box(-np.inf, np.inf, shape)
