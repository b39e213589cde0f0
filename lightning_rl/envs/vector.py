"""Several envs stepped as one, behind one interface for Gymnasium, ale-py and TorchRL."""

import contextlib
import sys
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np
from gymnasium import wrappers

from lightning_rl.envs import checks
from lightning_rl.envs.reading import MASK_KEY, MASK_METHOD, Reading, describe_spaces, unread_parts
from lightning_rl.errors import ConfigurationError
from lightning_rl.spaces import Spaces
from lightning_rl.types import Array

_NUMBERS, _FLAGS = {float, int, np.float64, np.float32}, {bool, np.bool_}
_STEPS_THAT_PASS_OBSERVATIONS_ON = [
    wrapper.step
    for wrapper in (
        *(gym.Wrapper, gym.ActionWrapper, gym.RewardWrapper),
        *(wrappers.TimeLimit, wrappers.OrderEnforcing, wrappers.PassiveEnvChecker),
        *(wrappers.RecordEpisodeStatistics, wrappers.RecordVideo, wrappers.RenderCollection),
    )
]


class Outcome(NamedTuple):
    """What one step did in each env."""

    next_observation: Array
    """Where the step led: at the end of an episode its final observation, never the next start."""
    reward: Array
    terminated: Array
    truncated: Array
    life_lost: Array | None = None
    """Ends the episode for the learner, while the game and its score go on."""
    next_action_mask: Array | None = None
    final_info: Array | None = None
    """The `Reading.final_keys` of each episode that ended here, and NaN for all else."""
    learnt_reward: Array | None = None
    """What the learner gets in place of `reward`, where a wrapper changes it."""


class Envs(ABC):
    """Envs that restart by themselves within the step that ends an episode.

    Observations are encoded, and an action is an index from 0 or a row of the env's own numbers.
    An array once handed out is never changed.
    """

    num_envs: int
    spaces: Spaces
    observation: Array
    """What the next action answers: after an episode's end, the start of the next."""
    action_mask: Array | None = None
    frame_stack: int = 1
    """Above 1, an observation is this many latest frames along its first axis."""
    resets_singly: bool = True
    """Whether one env can be reset while the others go on."""
    left_out: Sequence[str] = ()
    """The parts of the observation that are not read."""
    restarts_late: bool = False
    """If so, the step after an episode's end only restarts that env, and is no transition."""
    is_untried_beside_others: bool = False
    """If so, a failure of the next reset is put down to there being several envs."""
    is_open: bool = True
    can_rest: bool = False
    resting: Collection[int] = ()
    """If they `can_rest`, the envs that `step` leaves as they are."""

    def reset(self, seeds: Mapping[int, int]) -> None:
        """Restart the envs whose indices are the keys, each from its own seed."""
        is_trial, self.is_untried_beside_others = self.is_untried_beside_others, False
        with checks.beside_another_env() if is_trial else contextlib.nullcontext():
            self._reset(seeds)

    def close(self) -> None:
        self.is_open = False
        self._close()

    @abstractmethod
    def step(self, actions: Array) -> Outcome: ...

    @abstractmethod
    def _reset(self, seeds: Mapping[int, int]) -> None: ...

    @abstractmethod
    def _close(self) -> None: ...

    @property
    def first(self) -> object:
        """The user's own object behind the first env, if there is one."""
        return None

    def render(self) -> Any:
        """An image of the first env, or `None`. See `EnvSource.make_filmed`."""
        return None

    def lift_time_limit(self) -> None:  # noqa: B027
        """Let episodes run on past the limit, as far as the envs allow."""

    def branch(self, seeds: Sequence[int]) -> None:  # noqa: B027
        """Give each env new chance from here on without changing its state, if the envs allow."""


class InfoReader:
    """Reads masks, and the values to log, from what a Gymnasium env returns."""

    def __init__(self, spaces: Spaces, reading: Reading, num_envs: int) -> None:
        self._spaces, self._reading, self._num_envs = spaces, reading, num_envs

    def with_found_mask(self, info: Any, observation: Any, call: Callable[[], Any]) -> Any:
        """An `info` with the first mask of three: its own, the observation's, and the method's."""
        if info and info.get(MASK_KEY) is not None:
            return info
        return {MASK_KEY: observation[key] if (key := self._spaces.mask_key) else call()}

    def with_mask(self, masks: Array | None, index: int, info: Any) -> Array | None:
        mask = info.get(MASK_KEY) if info and self._reading.obeys_masks else None
        if (size := self._spaces.mask_size) is None or (mask is None and masks is None):
            return None
        if masks is None:
            masks = np.ones((self._num_envs, size), bool)
        masks[index] = True if mask is None else self._spaces.mask(mask, "The env's action_mask")
        return masks

    def with_final(self, values: Array | None, index: int, info: Any) -> Array | None:
        keys = self._reading.final_keys
        for column, key in enumerate(keys if info else ()):
            if (value := info.get(key)) is not None:
                if values is None:
                    values = np.full((self._num_envs, len(keys)), np.nan)
                try:
                    values[index, column] = checks.as_number(value, f"info[{key!r}]")
                except ConfigurationError:
                    if key in self._reading.info_keys:  # Nobody has asked for any other.
                        raise
        return values


class GymEnvs(Envs):
    """Gymnasium envs in a plain loop.

    `SyncVectorEnv` spends several times a CartPole step on merging infos, and its final
    observation is overwritten by an env that reuses its array.
    """

    can_rest = True

    def __init__(self, envs: Sequence[gym.Env[Any, Any]], reading: Reading | None = None) -> None:
        self.envs = envs
        self.num_envs = len(envs)
        first, reading = envs[0], reading or Reading()
        self.spaces = Spaces(describe_spaces(first.observation_space, first.action_space, reading))
        self._infos = InfoReader(self.spaces, reading, self.num_envs)
        self.left_out = unread_parts(first.observation_space)
        method = first.has_wrapper_attr(MASK_METHOD) and first.get_wrapper_attr(MASK_METHOD)
        self._finds_masks = reading.obeys_masks and bool(self.spaces.mask_key or callable(method))
        self._shape = (self.num_envs, *self.spaces.observation_shape)
        self.observation = np.zeros(self._shape, self.spaces.observation_dtype)
        self._no_ends = np.zeros(self.num_envs, bool)
        leaf = self.spaces.leaves[0]
        moves_first_axis = leaf.channels_last and len(leaf.shape) == 3
        if not (self.spaces.has_parts or leaf.choices or moves_first_axis):
            self.frame_stack = _stack_size(first)

    @property
    def first(self) -> object:
        return self.envs[0]

    def _reset(self, seeds: Mapping[int, int | None]) -> None:
        self._start_episodes(seeds)

    def _start_episodes(self, seeds: Mapping[int, int | None]) -> None:
        self.observation = self.observation.copy()
        if self.action_mask is not None:
            self.action_mask = self.action_mask.copy()
        for index, seed in seeds.items():
            result = self.envs[index].reset(seed=seed)
            if not (isinstance(result, tuple) and len(result) == 2):
                raise checks.old_api_error("reset() does not return (observation, info)")
            self.observation[index] = self.spaces.encode(result[0])
            info = self._with_found_mask(index, *result) if self._finds_masks else result[1]
            self.action_mask = self._infos.with_mask(self.action_mask, index, info)

    def step(self, actions: Array) -> Outcome:
        count, encode = self.num_envs, self.spaces.encode
        observation = np.empty(self._shape, self.spaces.observation_dtype)
        reward, terminated, truncated = np.empty(count), self._no_ends, self._no_ends
        mask = None if self.action_mask is None else np.ones_like(self.action_mask)
        ended: dict[int, None] = {}
        final_info = None
        for index, action in enumerate(self.spaces.each_env_action(actions)):
            if index in self.resting:
                observation[index], reward[index] = self.observation[index], 0
                continue
            result = self.envs[index].step(action)
            if len(result) != 5:
                raise checks.old_api_error(f"step() returns {len(result)} values and not 5")
            seen, gain, is_over, is_cut, info = result
            observation[index] = encode(seen)
            reward[index] = gain if type(gain) in _NUMBERS else checks.as_number(gain, "reward")
            if not (type(is_over) in _FLAGS and type(is_cut) in _FLAGS):
                is_over = is_over is not None and checks.as_number(is_over, "terminated") != 0
                is_cut = is_cut is not None and checks.as_number(is_cut, "truncated") != 0
            if is_over or is_cut:
                terminated, truncated = terminated.copy(), truncated.copy()
                terminated[index], truncated[index] = is_over, is_cut
                ended[index], final_info = None, self._infos.with_final(final_info, index, info)
            if self._finds_masks and not is_over:
                info = self._with_found_mask(index, seen, info)
            if info:
                mask = self._infos.with_mask(mask, index, info)
        self.observation, self.action_mask = observation, mask
        if ended:
            self._start_episodes(ended)
        return Outcome(observation, reward, terminated, truncated, None, mask, final_info)

    def _with_found_mask(self, index: int, observation: Any, info: Any) -> Any:
        env = self.envs[index]
        return self._infos.with_found_mask(
            info, observation, lambda: env.get_wrapper_attr(MASK_METHOD)()
        )

    def render(self) -> Any:
        with contextlib.suppress(NotImplementedError):
            return self.envs[0].render() if self.envs[0].render_mode == "rgb_array" else None

    def lift_time_limit(self) -> None:
        for env in self.envs:
            for layer in layers_of(env):
                if isinstance(layer, wrappers.TimeLimit):
                    layer._max_episode_steps = sys.maxsize  # noqa: SLF001 (It has no setter.)

    def branch(self, seeds: Sequence[int]) -> None:
        for env, seed in zip(self.envs, seeds, strict=True):
            env.unwrapped.np_random = np.random.default_rng(seed)

    def _close(self) -> None:
        for env in self.envs:
            env.close()


def layers_of(env: Any) -> list[Any]:
    """The wrappers of a Gymnasium env or vector env, outermost first."""
    layers = []
    while isinstance(env, gym.Wrapper | gym.vector.VectorWrapper):
        layers.append(env)
        env = env.env
    return layers


def _stack_size(env: Any) -> int:
    """That of a frame stack whose observations reach us unchanged, one step at a time."""
    while type(env).step in _STEPS_THAT_PASS_OBSERVATIONS_ON:
        env = env.env
    return env.stack_size if isinstance(env, wrappers.FrameStackObservation) else 1
