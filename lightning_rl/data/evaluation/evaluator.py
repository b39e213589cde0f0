"""Validation and test of an acting module, on envs and seeds of their own."""

import math
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from lightning.pytorch import Trainer

from lightning_rl._lightning.internals import is_fitting
from lightning_rl._lightning.ranks import gather_rows, sum_over_ranks
from lightning_rl._utils.seeds import Stream, chance_of_its_own, derive_seed
from lightning_rl._utils.sizes import require_size
from lightning_rl.data.evaluation.episodes import Played, play_episodes
from lightning_rl.data.evaluation.policy_values import exact_values, monte_carlo_values
from lightning_rl.data.evaluation.scores import FinalInfo
from lightning_rl.data.evaluation.spending import Allowance
from lightning_rl.envs.source import EnvSource
from lightning_rl.envs.vector import Envs
from lightning_rl.errors import ConfigurationError, require_between
from lightning_rl.types import Auto, Episodes, KnownValues, Policy

_MOST_ENVS, _ATARI_ENVS = 10, 3
_TEST_EPISODES, _ATARI_TEST_EPISODES, _STEPS_OF_A_TEST = 100, 30, 20_000
_LIMITS = dict.fromkeys(("val_episodes", "test_episodes", "probe_states"), "episodes")
_LIMITS |= {"max_eval_episode_steps": "total_env_steps", "rollouts_per_probe": "num_envs"}
_TRIAL_EPISODE_STEPS = 10


@dataclass
class Evaluator:
    source: EnvSource
    clip_rewards: bool
    val_episodes: int | Auto
    test_episodes: int | Auto
    max_eval_episode_steps: int
    probe_states: int = 1
    rollouts_per_probe: int = 1
    single_instance: bool = False
    epsilon: float = 0.0
    latest: Played | None = None
    _envs: Envs | None = None
    _values: dict[Stream, KnownValues] = field(default_factory=dict)

    def __post_init__(self) -> None:
        for name, limit in _LIMITS.items():
            if not (name.endswith("episodes") and getattr(self, name) == "auto"):
                setattr(self, name, require_size(name, getattr(self, name), limit))
        self.epsilon = require_between("eval_epsilon", self.epsilon, 0, 1)
        self.final_info = FinalInfo(self.source.reading.final_keys)

    @property
    def counts(self) -> dict[str, int]:
        names = "val_episodes", "test_episodes", "max_eval_episode_steps"
        return {name: getattr(self, name) for name in names}

    def play(
        self, trainer: Trainer, policy: Policy, seed: int, cap: int | None = None, budget: int = 0
    ) -> Episodes:
        """This rank's share of a validation's or a test's episodes. `latest` then has them all."""
        stream, count = self._stage(trainer)
        is_trial = trainer.sanity_checking or trainer.fast_dev_run  # type: ignore[attr-defined]
        allowance = Allowance.for_validation(budget)
        if not is_fitting(trainer):
            wanted = _ATARI_TEST_EPISODES if self.source.is_atari else _TEST_EPISODES
            allowance = Allowance(_STEPS_OF_A_TEST, wanted, math.inf)
        wanted_now = count if count != "auto" else 1 if is_trial else allowance
        options = {"warn_if_cut": not is_trial, "final_info": self.final_info}
        cap = _TRIAL_EPISODE_STEPS if is_trial else cap
        mine, self.latest = self._waves(policy, seed, stream, wanted_now, cap, trainer, options)
        return mine.episodes

    def play_alone(
        self, policy: Policy, seed: int, wanted: int | Allowance, cap: int | None
    ) -> Played:
        """Episodes that no validation has seen, on this rank only."""
        options = {"warn_if_cut": False}
        return self._waves(policy, seed, Stream.VERDICT, wanted, cap, None, options)[0]

    def _waves(
        self,
        policy: Policy,
        seed: int,
        stream: Stream,
        wanted: int | Allowance,
        cap: int | None,
        trainer: Trainer | None,
        options: dict[str, Any],
    ) -> tuple[Played, Played]:
        """This rank's episodes, and all. Each has its own seed, whichever rank plays it."""
        rank, ranks = (trainer.global_rank, trainer.world_size) if trainer else (0, 1)
        options |= {"max_steps": cap or self.max_eval_episode_steps, "epsilon": self.epsilon}
        mine = everyones = np.zeros((0, len(Played._fields)))
        wave = wanted if isinstance(wanted, int) else 1
        with chance_of_its_own(derive_seed(seed, stream, wave, rank)):
            envs = self._open_envs(-(-wave // ranks) if isinstance(wanted, int) else None)
            while wave:
                if not envs.can_rest and not isinstance(wanted, int):  # The others would idle.
                    wave += -wave % envs.num_envs
                numbers = range(len(everyones) + rank, len(everyones) + wave, ranks)
                seeds = [derive_seed(seed, stream, number) for number in numbers]
                new = np.transpose(play_episodes(envs, policy, seeds, **options))
                shared = gather_rows(trainer, [torch.tensor(new)])[0].numpy() if trainer else new
                mine, everyones = np.vstack([mine, new]), np.vstack([everyones, shared])
                if isinstance(wanted, int):
                    break
                wave = wanted.next_wave(everyones[:, :3], everyones[:, 3].sum())
            if self.single_instance:
                self.close()
        return Played(*mine.T), Played(*everyones.T)

    def _open_envs(self, count: int | None) -> Envs:
        if self._envs is None:
            usual = _ATARI_ENVS if self.source.is_atari else _MOST_ENVS
            most = 1 if self.single_instance else self.source.most_envs(_MOST_ENVS)
            self._envs = self.source.make(min(count or max(usual, self.source.workers), most))
        return self._envs

    def extras(self, trainer: Trainer, score: float, episodes: float) -> dict[str, float]:
        """What to log beside the mean `score` of the latest episodes. Every rank must call this."""
        means = self.final_info.means(
            sum_over_ranks(trainer, self.final_info.take_totals()), episodes
        )
        share = self.source.human_normalised(score)
        return means if share is None else {**means, "human_normalised": share}

    def require_envs_of_its_own(self) -> None:
        if self.source.repeats_an_env:
            raise ConfigurationError(
                f"{self.source.name} returns the same env object at each call, so a validation "
                "would step the training env behind its back. Let it build a new env at each "
                "call, or set data.single_instance=true."
            )

    def values(self, trainer: Trainer, policy: Policy, seed: int, gamma: float) -> KnownValues:
        """A fixed policy's true values. They are found once, and are the same on every rank."""
        stream, count = self._stage(trainer)
        episodes = count if count != "auto" else _TEST_EPISODES if trainer.testing else _MOST_ENVS
        if stream not in self._values:
            seed = derive_seed(seed, stream)
            states = 2 if trainer.fast_dev_run else self.probe_states  # type: ignore[attr-defined]
            with chance_of_its_own(seed):
                exact = None if self.clip_rewards else exact_values(self.source, policy, gamma)
                values = exact or monte_carlo_values(self, policy, gamma, episodes, states, seed)
            self._values[stream] = values
        return self._values[stream]

    def _stage(self, trainer: Trainer) -> tuple[Stream, int | Auto]:
        if trainer.testing:
            return Stream.TEST, self.test_episodes
        return Stream.VALIDATION, self.val_episodes

    def close(self) -> None:
        if self._envs is not None:
            self._envs.close()
        self._envs, self._values = None, {}
