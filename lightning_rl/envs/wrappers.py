"""Wrappers that would make a result wrong: the score is taken beneath them, or they are refused."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.wrappers import AtariPreprocessing

from lightning_rl.envs.checks import as_number
from lightning_rl.envs.reading import Reading
from lightning_rl.envs.vector import GymEnvs, Outcome, layers_of
from lightning_rl.errors import ConfigurationError
from lightning_rl.types import Array

# By name, as Stable-Baselines3's and CleanRL's are not ours to import.
_KEEP_STATISTICS = {"NormalizeObservation", "NormalizeReward", "VecNorm", "VecNormV2"}
CLIP = {"ClipRewardEnv", "ClipReward", "RewardClipping", "SignTransform", "BinarizeReward"}
LIFE_OPTION = "terminal_on_life_loss"
_CHANGE_THE_SCORE = {*CLIP, "EpisodicLifeEnv", LIFE_OPTION}


def names_of(*layers: object) -> set[str]:
    """Those of the layers' classes, and of the option that ends an episode at a lost life."""
    names = {kind.__name__ for layer in layers for kind in type(layer).__mro__}
    has_option = any(isinstance(x, AtariPreprocessing) and x.terminal_on_life_loss for x in layers)
    return names | {LIFE_OPTION} if has_option else names


def refuse_statistics(names: Iterable[str]) -> None:
    if found := _KEEP_STATISTICS.intersection(names):
        raise ConfigurationError(
            f"{min(found)} keeps statistics in each env, which evaluation, resuming, `act` and "
            "`export` would lack. Remove it: the model learns the scales, by scale_observations "
            "and scale_rewards. A fixed scale, such as RescaleObservation, is fine too."
        )


def refuse_out_of_reach(names: set[str], place: str) -> None:
    """For the layers beneath which no score can be taken."""
    refuse_statistics(names)
    if found := names & _CHANGE_THE_SCORE:
        raise ConfigurationError(
            f"{min(found)} changes the score, and {place} the env's own cannot be read. Remove it "
            "and set data.clip_rewards, which changes only what is learnt from. Or let `env` build "
            "one Gymnasium env with its wrappers, and set num_envs."
        )


def gym_envs(envs: Sequence[gym.Env[Any, Any]], reading: Reading) -> GymEnvs:
    layers = layers_of(envs[0])
    refuse_statistics(names := names_of(*layers))
    is_metered = names & _CHANGE_THE_SCORE or any(isinstance(each, _Meter) for each in layers)
    return (_MeteredEnvs if is_metered else GymEnvs)(envs, reading)


class _Meter(gym.Wrapper[Any, Any, Any, Any]):
    """Adds up the rewards that pass, from a `start` up to any reset."""

    def __init__(self, env: gym.Env[Any, Any], above: Sequence[Any]) -> None:
        super().__init__(env)
        self.life_wrappers = [each for each in above if "EpisodicLifeEnv" in names_of(each)]
        self._emulators = []
        for layer in above:
            if LIFE_OPTION in names_of(layer):
                # Its reset restarts the whole game, so we count the lives in its place.
                layer.terminal_on_life_loss = False
                self._emulators.append(layer.ale)
        self.start()

    def start(self) -> None:
        self.paid, self.was_reset, self._lives = 0.0, False, self._lives_left()

    def _lives_left(self) -> int:
        return sum(emulator.lives() for emulator in self._emulators)

    def has_lost_a_life(self) -> bool:
        return self._lives_left() < self._lives

    def step(self, action: Any) -> Any:
        result = self.env.step(action)
        if not self.was_reset:
            self.paid += as_number(result[1], "reward")
        return result

    def reset(self, **options: Any) -> Any:
        self.was_reset = True
        return self.env.reset(**options)


def _meter_in(env: gym.Env[Any, Any]) -> _Meter:
    """The one beneath all layers that change the score. It is put there if it is not yet."""
    layers = layers_of(env)
    if meters := [layer for layer in layers if isinstance(layer, _Meter)]:
        return meters[0]
    innermost = [layer for layer in layers if names_of(layer) & _CHANGE_THE_SCORE][-1]
    innermost.env = meter = _Meter(innermost.env, layers)
    return meter


class _MeteredEnvs(GymEnvs):
    """An episode lasts until a reset reaches the meter. An end before that is a lost life."""

    def __init__(self, envs: Sequence[gym.Env[Any, Any]], reading: Reading) -> None:
        super().__init__(envs, reading)
        self._meters = [_meter_in(env) for env in envs]

    def _reset(self, seeds: Mapping[int, int | None]) -> None:
        for index in seeds:
            for wrapper in self._meters[index].life_wrappers:
                wrapper.was_real_done = True  # Else its reset would go on with the game.
        self._start_episodes(seeds)

    def step(self, actions: Array) -> Outcome:
        for meter in self._meters:
            meter.start()
        seen = super().step(actions)
        readings = [(each.paid, each.was_reset, each.has_lost_a_life()) for each in self._meters]
        paid, was_reset, has_lost_a_life = map(np.array, zip(*readings, strict=True))
        if (is_cut_above := seen.truncated & ~was_reset).any():
            self._reset(dict.fromkeys(np.flatnonzero(is_cut_above).tolist()))
        life_lost = (seen.terminated | has_lost_a_life) & ~was_reset & ~seen.truncated
        if seen.final_info is not None:
            seen.final_info[life_lost] = np.nan
        return seen._replace(
            reward=paid,
            terminated=seen.terminated & ~life_lost,
            life_lost=life_lost,
            learnt_reward=seen.reward,
        )
