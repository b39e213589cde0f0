"""A TorchRL env behind the `Envs` interface."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from tensordict import TensorDictBase
from torchrl.data import Categorical, OneHot
from torchrl.envs import EnvBase, SerialEnv

from lightning_rl._base.spaces import Spaces
from lightning_rl.envs.describe import describe_spaces
from lightning_rl.envs.vector import Envs, Outcome
from lightning_rl.errors import ConfigurationError
from lightning_rl.types import Array


class TorchRLEnvs(Envs):
    """Copies of an unbatched TorchRL env, or one that is batched already.

    The observation is the entry `observation`, else `pixels`, else all entries joined.
    """

    resets_singly = False

    def __init__(self, first: EnvBase, make: Callable[[], EnvBase], num_envs: int) -> None:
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
        self._is_masked = "action_mask" in entries.keys(True, True)
        self._action_spec = first.full_action_spec[first.action_key]
        parts = spaces.Tuple([_as_space(entries[key]) for key in self._keys])
        action_space = _as_space(self._action_spec, is_action=True)
        description = describe_spaces(parts if len(parts) > 1 else parts[0], action_space)
        description["observation"]["keys"] = self._keys  # For `as_actor`
        self.spaces = Spaces(description)

    def reset(self, seeds: Mapping[int, int]) -> None:
        # Many TorchRL envs seed the global generator, which belongs to the network.
        with torch.random.fork_rng(devices=[]):
            self._env.set_seed(seeds[0])
            self._move_to(self._env.reset())

    def step(self, actions: Array) -> Outcome:
        action, spec = torch.as_tensor(actions, device=self._env.device), self._action_spec
        if isinstance(spec, OneHot):
            action = torch.nn.functional.one_hot(action, spec.n)
        self._state.set(self._env.action_key, action.to(spec.dtype).reshape(spec.shape))
        stepped, following = self._env.step_and_maybe_reset(self._state)
        after = stepped["next"]
        reward, terminated, done = (
            after[key].reshape(-1).cpu().numpy().copy()
            for key in (self._env.reward_key, "terminated", "done")
        )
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
        return observation, state["action_mask"].cpu().numpy().copy() if self._is_masked else None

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
