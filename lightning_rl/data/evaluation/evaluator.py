"""Validation and test of an acting module, on envs and seeds of their own."""

from dataclasses import dataclass, field

from lightning.pytorch import Trainer

from lightning_rl._lightning.ranks import sum_over_ranks
from lightning_rl._utils.seeds import Stream, chance_of_its_own, derive_seed
from lightning_rl._utils.sizes import require_size
from lightning_rl.data.evaluation.episodes import play_episodes
from lightning_rl.data.evaluation.policy_values import exact_values, monte_carlo_values
from lightning_rl.data.evaluation.scores import FinalInfo
from lightning_rl.envs.source import EnvSource
from lightning_rl.envs.vector import Envs
from lightning_rl.errors import ConfigurationError, require_between
from lightning_rl.types import Episodes, KnownValues, Policy

_MOST_ENVS = 10
_LIMITS = dict.fromkeys(("val_episodes", "test_episodes", "probe_states"), "episodes")
_LIMITS |= {"max_eval_episode_steps": "total_env_steps", "rollouts_per_probe": "num_envs"}
_TRIAL_EPISODE_STEPS = 10


@dataclass
class Evaluator:
    source: EnvSource
    clip_rewards: bool
    val_episodes: int
    test_episodes: int
    max_eval_episode_steps: int
    probe_states: int = 1
    rollouts_per_probe: int = 1
    single_instance: bool = False
    epsilon: float = 0.0
    _envs: Envs | None = None
    _values: dict[Stream, KnownValues] = field(default_factory=dict)

    def __post_init__(self) -> None:
        for name, limit in _LIMITS.items():
            setattr(self, name, require_size(name, getattr(self, name), limit))
        self.epsilon = require_between("eval_epsilon", self.epsilon, 0, 1)
        self.final_info = FinalInfo(self.source.reading.final_keys)

    @property
    def counts(self) -> dict[str, int]:
        names = "val_episodes", "test_episodes", "max_eval_episode_steps"
        return {name: getattr(self, name) for name in names}

    def play(self, trainer: Trainer, policy: Policy, seed: int, cap: int | None = None) -> Episodes:
        """This rank's share of the episodes. Each has its own seed, whichever rank plays it."""
        stream, episodes = self._stage(trainer)
        mine = range(trainer.global_rank, episodes, trainer.world_size)
        seeds = [derive_seed(seed, stream, episode) for episode in mine]
        is_trial = trainer.sanity_checking or trainer.fast_dev_run  # type: ignore[attr-defined]
        steps = _TRIAL_EPISODE_STEPS if is_trial else cap or self.max_eval_episode_steps
        with chance_of_its_own(derive_seed(seed, stream, episodes, trainer.global_rank)):
            if self._envs is None:
                most = 1 if self.single_instance else self.source.most_envs(_MOST_ENVS)
                self._envs = self.source.make(max(1, min(len(mine), most)))
            played = play_episodes(
                self._envs,
                policy,
                seeds,
                max_steps=steps,
                epsilon=self.epsilon,
                warn_if_cut=not is_trial,
                final_info=self.final_info,
            )
            if self.single_instance:
                self.close()
        return played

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
        stream, episodes = self._stage(trainer)
        if stream not in self._values:
            seed = derive_seed(seed, stream)
            states = 2 if trainer.fast_dev_run else self.probe_states  # type: ignore[attr-defined]
            with chance_of_its_own(seed):
                exact = None if self.clip_rewards else exact_values(self.source, policy, gamma)
                values = exact or monte_carlo_values(self, policy, gamma, episodes, states, seed)
            self._values[stream] = values
        return self._values[stream]

    def _stage(self, trainer: Trainer) -> tuple[Stream, int]:
        if trainer.testing:
            return Stream.TEST, self.test_episodes
        return Stream.VALIDATION, self.val_episodes

    def close(self) -> None:
        if self._envs is not None:
            self._envs.close()
        self._envs, self._values = None, {}
