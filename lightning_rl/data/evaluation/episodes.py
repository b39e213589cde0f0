"""Keeping score: of the episodes met in training, and of those played to evaluate."""

from collections.abc import Callable, Sequence
from contextlib import closing
from typing import Any

import gymnasium as gym
import numpy as np
import torch

from lightning_rl._utils.seeds import Stream, chance_of_its_own
from lightning_rl.data.actors import actor_for
from lightning_rl.data.evaluation.final_info import FinalInfo
from lightning_rl.envs import checks
from lightning_rl.envs.source import EnvSource
from lightning_rl.envs.vector import Envs
from lightning_rl.errors import ConfigurationError, require_extra, warn
from lightning_rl.steps import Steps
from lightning_rl.types import Array, Episodes, Policy


class Scoreboard:
    """Adds up the env's own rewards over the training episodes."""

    def __init__(self, num_envs: int) -> None:
        self._score, self._length = [0.0] * num_envs, [0] * num_envs
        self._finished = [0.0, 0.0, 0.0]
        self.scores: list[float] = []

    def add(self, steps: Steps) -> None:
        score, length, envs = self._score, self._length, range(len(self._score))
        ended = (steps.terminated | steps.truncated).tolist()
        for rewards, ends in zip(steps.reward.tolist(), ended, strict=True):
            for env in envs:
                score[env] += rewards[env]
                length[env] += 1
                if ends[env]:
                    self.scores.append(score[env])
                    count, total, steps_taken = self._finished
                    self._finished = [count + 1, total + score[env], steps_taken + length[env]]
                    score[env], length[env] = 0.0, 0

    def forget_running_episodes(self) -> None:
        self._score, self._length = [0.0] * len(self._score), [0] * len(self._score)

    def take_totals(self) -> list[float]:
        """The number, total score and total length of the episodes finished since the last call."""
        totals, self._finished = self._finished, [0.0, 0.0, 0.0]
        return totals

    def state_dict(self) -> dict[str, Any]:
        running = {"score": list(self._score), "length": list(self._length)}
        scores = torch.tensor(self.scores, dtype=torch.float64)
        return {**running, "finished": list(self._finished), "scores": scores}

    def load_state_dict(self, state: dict[str, Any], *, episodes_go_on: bool) -> None:
        if episodes_go_on:
            self._score[:], self._length[:] = state["score"], state["length"]
        self._finished, self.scores = list(state["finished"]), state["scores"].tolist()


def play_episodes(
    envs: Envs,
    policy: Policy,
    seeds: Sequence[int],
    *,
    max_steps: int,
    epsilon: float = 0.0,
    warn_if_cut: bool = True,
    final_info: FinalInfo | None = None,
    before_step: Callable[[], None] = lambda: None,
) -> Episodes:
    """Play one whole episode from each seed, acting at random with the chance `epsilon`.

    Each env plays exactly one episode a wave. Taking the first episodes to finish instead would
    favour the short ones.
    """
    scores, lengths, cut = [], [], 0
    for first in range(0, len(seeds), envs.num_envs):
        wave = seeds[first : first + envs.num_envs]
        envs.reset({index: wave[index % len(wave)] for index in range(envs.num_envs)})
        actor = actor_for(policy, np.random.default_rng(wave))
        coins = [np.random.default_rng([seed, Stream.POLICY]) for seed in wave if epsilon]
        playing = np.arange(envs.num_envs) < len(wave)
        score, length = np.zeros(envs.num_envs), np.zeros(envs.num_envs)
        checks.require_playable(envs.observation, envs.action_mask, score, 0)
        for step in range(1, max_steps + 1):
            before_step()
            actions = actor.act(envs)
            for env, coin in enumerate(coins):
                if coin.random() < epsilon:
                    actions[env] = _random_action(envs, env, coin)
                    actor.overrule(actions)
            outcome = envs.step(actions)
            score += np.where(playing, outcome.reward, 0)
            length += playing
            if final_info is not None and outcome.final_info is not None:
                final_info.add(outcome.final_info[playing])
            checks.require_playable(envs.observation, envs.action_mask, score, step)
            playing &= ~(outcome.terminated | outcome.truncated)
            if not playing.any():
                break
        cut += int(playing.sum())
        scores += score[: len(wave)].tolist()
        lengths += length[: len(wave)].tolist()
    if cut and warn_if_cut:
        warn(
            f"Evaluation stopped an episode at the cap of {max_steps:,} env steps, and counts its "
            "score so far. The cap is data.max_eval_episode_steps."
        )
    return Episodes(torch.tensor(scores), torch.tensor(lengths))


def _random_action(envs: Envs, env: int, rng: np.random.Generator) -> int:
    if envs.action_mask is None:
        return int(rng.integers(envs.spaces.require_discrete_actions()))
    return int(rng.choice(np.flatnonzero(envs.action_mask[env])))


def film_episode(source: EnvSource, policy: Policy, seed: int, *, max_steps: int) -> list[Array]:
    """A picture for each step of one episode."""
    frames: list[Array] = []

    def film() -> None:
        try:
            frame = envs.render()
        except gym.error.DependencyNotInstalled as error:
            require_extra("render", "pygame", f"A clip of {source.name}")
            raise ConfigurationError(f"{source.name} cannot render: {error}") from error
        if frame is None:
            raise ConfigurationError(
                f"{source.name} gives no pictures. For a clip, let it take render_mode='rgb_array' "
                "and return an image from render()."
            )
        frames.append(np.array(frame))

    with chance_of_its_own(seed), closing(source.make_filmed()) as envs:
        play_episodes(
            envs, policy, [seed], max_steps=max_steps, warn_if_cut=False, before_step=film
        )
    return frames
