"""Atari games on ale-py's native vector env, with every choice of preprocessing spelt out."""

import csv
import importlib
import importlib.util
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from importlib import resources
from typing import Any

import gymnasium as gym
import numpy as np
import torch
from gymnasium.vector import AutoresetMode

from lightning_rl.envs.reading import describe_spaces
from lightning_rl.envs.vector import Envs, Outcome
from lightning_rl.errors import (
    ConfigurationError,
    optional_count,
    require_between,
    require_count,
    require_extra,
)
from lightning_rl.spaces import Spaces
from lightning_rl.types import Array

_FULL_SCREEN: dict[str, Any] = {"img_height": 210, "img_width": 160}
_ATARI_ID = re.compile(r"ALE/.*|.*NoFrameskip-v\d")
_DEFAULTS_OF_AN_ID: dict[str, Any] = {
    "repeat_action_probability": 0.25,
    "full_action_space": False,
    "max_num_frames_per_episode": None,
}
_HONOURED = ("game", *_DEFAULTS_OF_AN_ID)
_HARMLESS: dict[str, tuple[Any, ...]] = {
    "obs_type": ("rgb", "grayscale"),
    "render_mode": ("rgb_array",),
    "continuous": (False,),
    "sound_obs": (False,),
}
_STOCK_FRAME_SKIPS = (1, 4, (2, 5))
_STOCK_GAME_FRAMES = 108_000
_LIMITS = {
    "frame_skip": 1000,
    "screen_size": 1000,
    "frame_stack": 1000,
    "max_noop_frames": 100_000,
    "max_game_frames": 2**31 - 1,
}


@dataclass
class AtariOptions:
    """How the emulator's screens become observations. Screens are always grey.

    Args:
        sticky_action_probability: How often an emulator frame repeats the previous action.
            By default the id's own: 0.25 for `ALE/...-v5`, 0 for `...NoFrameskip-v4`.
        frame_skip: Emulator frames in one env step, whatever the id says.
        max_pool: Whether a screen is the maximum of the last two emulator frames.
        screen_size: The side of the square screen, in pixels.
        frame_stack: Screens in one observation.
        max_noop_frames: A game starts with a random number of idle emulator frames, up to this.
        fire_on_reset: Whether to press FIRE at the start of a game.
        terminal_on_life_loss: Whether the learner sees a lost life as the end. The game goes on.
        full_action_space: Whether to offer all 18 actions, or only those the game uses.
        max_game_frames: Emulator frames after which a game is cut off.
        serve_after_steps: If given, FIRE replaces the action once so many env steps have passed
            without FIRE, a point or a lost life, so that no game waits for ever for a serve.
    """

    sticky_action_probability: float | None = None
    frame_skip: int = 4
    max_pool: bool = True
    screen_size: int = 84
    frame_stack: int = 4
    max_noop_frames: int = 30
    fire_on_reset: bool = True
    terminal_on_life_loss: bool = False
    full_action_space: bool = False
    max_game_frames: int = 108_000
    serve_after_steps: int | None = None

    def __post_init__(self) -> None:
        if self.sticky_action_probability is not None:
            require_between("sticky_action_probability", self.sticky_action_probability, 0, 1)
        for name, most in _LIMITS.items():
            least = 0 if name == "max_noop_frames" else 1
            count = require_count(name, getattr(self, name), minimum=least, maximum=most)
            setattr(self, name, count)
        self.serve_after_steps = optional_count("serve_after_steps", self.serve_after_steps)


def registered_game(env_id: str, options: AtariOptions) -> dict[str, Any] | None:
    """The arguments of an id that runs on ale-py, or `None` for any other id."""
    module, _, env_id = env_id.rpartition(":")
    if env_id not in gym.registry:
        if _ATARI_ID.fullmatch(env_id):
            require_extra("atari", "ale_py", env_id)
        if module in ("", "ale_py") and importlib.util.find_spec("ale_py"):
            importlib.import_module("ale_py")  # Registers the games.
    spec = gym.registry.get(env_id) if module in ("", "ale_py") else None
    if spec is None or not str(spec.entry_point).startswith("ale_py"):
        return None
    given = {**spec.kwargs, "max_episode_steps": spec.max_episode_steps}
    given["additional_wrappers"] = spec.additional_wrappers or None
    for name, value in given.items():
        is_skip = name == "frameskip" and value in (*_STOCK_FRAME_SKIPS, options.frame_skip)
        if not (name in _HONOURED or is_skip or value in (None, *_HARMLESS.get(name, ()))):
            fix = "Set data.atari.frame_skip to it, or pass" if name == "frameskip" else "Pass"
            raise ConfigurationError(
                f"{env_id} is registered with {name}={value!r}, which ale-py's vector env would "
                f"drop. {fix} a function that builds the env with gymnasium.make."
            )
    return {**_DEFAULTS_OF_AN_ID, **spec.kwargs}


def human_normalised(game: str, score: float) -> float | None:
    """0 for random play and 1 for a games tester, by the figures in DeepMind's DQN Zoo."""
    with resources.files(__package__).joinpath("atari_scores.csv").open(encoding="utf-8") as file:
        known = next((row for row in csv.DictReader(file) if row["game"] == game), None)
    if known is None:
        return None
    random, human = float(known["random"]), float(known["human"])
    return (score - random) / (human - random)


class _Server:
    """Presses FIRE in a game where nothing has happened for `patience` steps, if it has a FIRE."""

    def __init__(self, buttons: Sequence[str], patience: int | None, num_envs: int) -> None:
        self._patience = patience if "FIRE" in buttons else None
        self._fire = buttons.index("FIRE") if "FIRE" in buttons else 0
        self._fires = np.array(["FIRE" in each for each in buttons])
        self._idle_steps = np.zeros(num_envs, int)

    def pressed(self, actions: Array) -> Array:
        if self._patience is None:
            return actions
        return np.where(self._idle_steps >= self._patience, self._fire, actions)

    def count(self, pressed: Array, has_event: Array) -> None:
        self._idle_steps += 1
        self.wake(has_event | self._fires[pressed])

    def wake(self, envs: Array | list[int]) -> None:
        self._idle_steps[envs] = 0


class AtariEnvs(Envs):
    """One game in several emulators. `registered` holds the arguments of its Gymnasium id."""

    def __init__(self, registered: Mapping[str, Any], options: AtariOptions, num_envs: int) -> None:
        from ale_py.vector_env import AtariVectorEnv

        sticky = options.sticky_action_probability
        frames, own_limit = options.max_game_frames, registered["max_num_frames_per_episode"]
        if own_limit not in (None, _STOCK_GAME_FRAMES):
            frames = own_limit if frames == _STOCK_GAME_FRAMES else min(frames, own_limit)
        self._make_emulators = partial(
            AtariVectorEnv,
            registered["game"],
            num_envs,
            num_threads=min(num_envs, torch.get_num_threads()),
            autoreset_mode=AutoresetMode.SAME_STEP,
            repeat_action_probability=(
                registered["repeat_action_probability"] if sticky is None else sticky
            ),
            frameskip=options.frame_skip,
            maxpool=options.max_pool,
            img_height=options.screen_size,
            img_width=options.screen_size,
            stack_num=options.frame_stack,
            noop_max=options.max_noop_frames,
            use_fire_reset=options.fire_on_reset,
            full_action_space=options.full_action_space or registered["full_action_space"],
            max_num_frames_per_episode=frames,
            grayscale=True,
            # Scores must stay true, and ale-py's `episodic_life` restarts the whole game.
            reward_clipping=False,
            episodic_life=False,
            life_loss_info=False,
        )
        self._emulators = self._make_emulators()
        self.num_envs = num_envs
        self.frame_stack = options.frame_stack
        description = describe_spaces(
            self._emulators.single_observation_space, self._emulators.single_action_space
        )
        description["observation"]["channels_last"] = False
        self.spaces = Spaces(description)
        self.observation = np.zeros((num_envs, *self.spaces.observation_shape), np.uint8)
        self._reports_lives = options.terminal_on_life_loss
        self._lives = np.zeros(num_envs, np.int32)
        buttons = [action.name for action in self._emulators.ale.get_action_set()]
        self._server = _Server(buttons, options.serve_after_steps, num_envs)

    def _reset(self, seeds: Mapping[int, int]) -> None:
        indices = sorted(seeds)
        observation, info = self._emulators.reset(
            seed=np.array([seeds[index] for index in indices]),
            options={"reset_mask": np.isin(np.arange(self.num_envs), indices)},
        )
        self.observation = self.observation.copy()
        self.observation[indices] = observation[indices]
        self._lives[indices] = info["lives"][indices]
        self._server.wake(indices)

    def step(self, actions: Array) -> Outcome:
        observation: Array
        actions = self._server.pressed(actions)
        observation, reward, terminated, truncated, info = self._emulators.step(actions)
        ended = terminated | truncated
        self._server.count(actions, ended | (reward != 0) | (info["lives"] != self._lives))
        next_observation = observation
        if ended.any():
            next_observation = np.where(ended[:, None, None, None], info["final_obs"], observation)
        life_lost = (info["lives"] < self._lives) & ~ended if self._reports_lives else None
        self.observation, self._lives = observation, info["lives"]
        return Outcome(next_observation, reward.astype(float), terminated, truncated, life_lost)

    def _close(self) -> None:
        self._emulators.close()


class FilmedAtariEnv(AtariEnvs):
    """The vector env cannot render, so a twin in full colour is given the same seed and actions."""

    def __init__(self, registered: Mapping[str, Any], options: AtariOptions) -> None:
        super().__init__(registered, options, 1)
        self._twin = self._make_emulators(grayscale=False, stack_num=1, **_FULL_SCREEN)

    def _reset(self, seeds: Mapping[int, int]) -> None:
        super()._reset(seeds)
        self._screens = self._twin.reset(seed=np.array([seeds[0]]))[0]

    def step(self, actions: Array) -> Outcome:
        self._screens = self._twin.step(self._server.pressed(actions))[0]
        return super().step(actions)

    def render(self) -> Array:
        return self._screens[0, 0]

    def _close(self) -> None:
        super()._close()
        self._twin.close()
