"""A TorchRL env behind the `Envs` interface."""

import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from tensordict import TensorDictBase
from torchrl.data import Categorical, Composite, MultiCategorical, OneHot, Unbounded
from torchrl.envs import Compose, EnvBase, GymWrapper, SerialEnv, Transform, TransformedEnv

from lightning_rl.envs import checks, wrappers
from lightning_rl.envs.reading import Reading, describe_spaces
from lightning_rl.envs.vector import Envs, Outcome, layers_of
from lightning_rl.errors import ConfigurationError
from lightning_rl.spaces import Spaces
from lightning_rl.types import Array

_PAID = "reward_before_clipping"


class TorchRLEnvs(Envs):
    """Copies of an unbatched TorchRL env, or one that is batched already.

    The observation is the entry `observation`, else `pixels`, else all entries joined.
    """

    resets_singly = False

    def __init__(
        self, first: EnvBase, make: Callable[[], EnvBase], num_envs: int, reading: Reading
    ) -> None:
        first = _metered(first)
        if not first.batch_size:
            first.close(raise_if_closed=False)
            first = SerialEnv(num_envs, lambda: _metered(make()))
        if len(first.batch_size) != 1:
            raise ConfigurationError(
                f"The TorchRL env has batch size {tuple(first.batch_size)}. Give it one dimension."
            )
        self._env = first
        self.num_envs = first.batch_size[0]
        entries = first.observation_spec
        keys = [key for key in entries.keys(True, True) if key not in ("action_mask", _PAID)]
        self._keys = next(([key] for key in ("observation", "pixels") if key in keys), keys)
        self._is_masked = reading.obeys_masks and "action_mask" in entries.keys(True, True)
        self._action_spec = first.full_action_spec[first.action_key]
        parts = spaces.Tuple([_as_space(entries[key]) for key in self._keys])
        action_space = _as_space(self._action_spec, is_action=True)
        description = describe_spaces(parts if len(parts) > 1 else parts[0], action_space, reading)
        description["observation"]["keys"] = self._keys  # For `as_actor`
        self.spaces = Spaces(description)

    def _reset(self, seeds: Mapping[int, int]) -> None:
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
        if self.spaces.joint_actions:
            action = torch.as_tensor(self.spaces.env_actions(actions), device=action.device)
        elif isinstance(spec, OneHot):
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
        outcome = Outcome(
            observation, reward.astype(float), terminated, done & ~terminated, None, mask
        )
        if (paid := after.get(_PAID, None)) is None:
            return outcome
        paid = paid.reshape(-1).cpu().numpy().astype(float)
        return outcome._replace(reward=paid, learnt_reward=outcome.reward)

    def _move_to(self, state: TensorDictBase) -> None:
        self._state = state
        self.observation, self.action_mask = self._read(state)

    def _read(self, state: TensorDictBase) -> tuple[Array, Array | None]:
        rows = zip(*(state[key].cpu().numpy() for key in self._keys), strict=True)
        observation = np.stack([self.spaces.encode(row if row[1:] else row[0]) for row in rows])
        mask = state["action_mask"].cpu().numpy().astype(bool) if self._is_masked else None
        if mask is not None and self.spaces.dimensions:
            mask = np.stack([self.spaces.mask(row, "action_mask") for row in mask]).astype(bool)
        return observation, mask

    def _close(self) -> None:
        self._env.close(raise_if_closed=False)


class _Meter(Transform):  # type: ignore[misc]
    """Adds the reward to the observation's entries, where the transforms after it leave it be."""

    def _step(self, _: TensorDictBase, after: TensorDictBase) -> TensorDictBase:
        return after.set(_PAID, after[self.parent.reward_key].clone())

    def _reset(self, _: TensorDictBase, start: TensorDictBase) -> TensorDictBase:
        return start.set(_PAID, self.parent.reward_spec.zero())

    def transform_observation_spec(self, entries: Composite) -> Composite:
        reward = self.parent.reward_spec
        entries[_PAID] = Unbounded(reward.shape, dtype=reward.dtype, device=reward.device)
        return entries


def _metered(env: EnvBase) -> EnvBase:
    """With a meter before the first transform that clips the reward."""
    is_transformed = isinstance(env, TransformedEnv)
    base = env.base_env if is_transformed else env
    # A batch of envs prints the transforms of its members. A sign may be that of an observation.
    names = set(re.findall(r"\w+", re.sub(r"SignTransform\((?![^)]*reward)", "", str(base))))
    if isinstance(base, GymWrapper):
        names |= wrappers.names_of(*layers_of(base._env))
    wrappers.refuse_out_of_reach(names, "inside a TorchRL env")
    layers = list(env.transform.modules()) if is_transformed else []
    wrappers.refuse_statistics(wrappers.names_of(*layers))
    clips = [
        x for x in layers if wrappers.names_of(x) & wrappers.CLIP and env.reward_key in x.out_keys
    ]
    if not clips or _PAID in env.observation_spec:
        return env
    chain = list(env.transform) if isinstance(env.transform, Compose) else [env.transform]
    place = next(index for index, each in enumerate(chain) if clips[0] in each.modules())
    env.insert_transform(place, _Meter())
    skips_later = any(
        "FrameSkipTransform" in wrappers.names_of(*x.modules()) for x in chain[place:]
    )
    if skips_later or _PAID not in env.observation_spec:
        wrappers.refuse_out_of_reach(wrappers.names_of(*clips), "under the transforms after it")
    return env


def _as_space(spec: Any, *, is_action: bool = False) -> spaces.Space[Any]:
    shape = tuple(spec.shape[1:])
    if isinstance(spec, OneHot) and is_action:
        return spaces.Discrete(spec.n)
    if isinstance(spec, MultiCategorical) and is_action:
        return spaces.MultiDiscrete(spec.nvec[0].cpu().numpy())
    if isinstance(spec, Categorical) and shape in ((), (1,)):
        return spaces.Discrete(spec.n)
    if spec.dtype == torch.uint8:
        return spaces.Box(0, 255, shape, np.uint8)
    if is_action and hasattr(spec.space, "low"):
        return spaces.Box(spec.space.low[0].cpu().numpy(), spec.space.high[0].cpu().numpy())
    return spaces.Box(-np.inf, np.inf, shape)
