"""What the datamodules that act in envs share: the envs, the evaluation and the resume."""

import contextlib
import dataclasses
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any, Self

from lightning_rl._lightning.collectives import sum_over_ranks
from lightning_rl._lightning.internals import is_fitting
from lightning_rl._lightning.metrics import announce
from lightning_rl._torchrl.actors import as_policy
from lightning_rl._utils import seams
from lightning_rl._utils.seeds import Stream, derive_seed
from lightning_rl._utils.sizes import require_size
from lightning_rl.checkpoints import storing, trust
from lightning_rl.checkpoints.exactness import say_inexact
from lightning_rl.checkpoints.saved_arguments import saved_arguments
from lightning_rl.data.counts import Counts
from lightning_rl.data.evaluation.episodes import film_episode
from lightning_rl.data.evaluation.evaluator import Evaluator
from lightning_rl.data.experience import Experience, Policies
from lightning_rl.data.saved import rebuilt_arguments
from lightning_rl.data.sources.fixed_policies import uniform_policy
from lightning_rl.data.stream import StreamDataModule
from lightning_rl.envs.source import EnvSource
from lightning_rl.errors import ConfigurationError, NotYetError, require_count
from lightning_rl.theory.truth import Solution
from lightning_rl.types import Agent, Array, Episodes, KnownValues, Policy


class ActingDataModule(StreamDataModule):
    """The base of `OnlineDataModule` and `RolloutDataModule`. Each run has one `Experience`."""

    _evaluator: Evaluator
    _policies: Policies

    def __init__(
        self, total_env_steps: int, seed: int | None, counts: Counts | None, num_envs: int
    ) -> None:
        super().__init__(total_env_steps, seed, counts)
        if require_count("num_envs", num_envs) > self.total_env_steps:
            raise ConfigurationError(f"num_envs={num_envs} is above total_env_steps. Lower it.")
        self.num_envs = require_size("num_envs", num_envs)
        self._run: Experience | None = None
        self._saved_pace: Any = None
        """That of a resumed run, until its envs and stored steps are back too."""

    def _use_envs(
        self, env: EnvSource, workers: int, single_instance: bool, clip_rewards: bool | None
    ) -> None:
        workers = require_size("env_workers", workers, minimum=0)
        if workers > self.num_envs:
            raise ConfigurationError(
                f"env_workers={workers} is above num_envs={self.num_envs}, so some workers would "
                "have no env. Raise num_envs."
            )
        if single_instance and self.num_envs > 1:
            raise ConfigurationError("single_instance allows one env. Set num_envs to 1.")
        env.use_workers(workers, one_env_each=workers == self.num_envs)
        self._env = env
        self.clip_rewards = env.is_atari if clip_rewards is None else clip_rewards
        self.spaces, self._frame_stack = env.layout(self.num_envs)

    @property
    def observation_shape(self) -> Any:
        """The shape of one encoded observation, or for a tree a dict of its leaves' shapes."""
        return self.spaces.network_shape

    @property
    def num_actions(self) -> int:
        """The number of discrete actions."""
        self.spaces.require_discrete_actions()
        return self.spaces.num_actions  # type: ignore[return-value]

    @property
    def _experience(self) -> Experience:
        if self._run is None:
            raise NotYetError(
                "The replay buffer, the collector and the scores are made by a fit, as they depend "
                "on the module. Read them after `trainer.fit`, or in a callback."
            )
        return self._run

    @property
    def policy_starts_at(self) -> int:
        run = self._experience
        return self.env_steps + run.pace.warmup_steps_left * run.env_steps_per_row

    @property
    def episode_scores(self) -> list[float]:
        """The score of each training episode that this rank has finished."""
        return self._experience.scoreboard.scores

    def solution(self) -> Solution | None:
        """The env's exact Q* under the module's γ, if the env has a transition table."""
        return self._env.solution(self._gamma)

    def film(self, policy: Policy, max_env_steps: int) -> list[Array]:
        """A picture for each step of the first validation episode."""
        seed = derive_seed(self.seed, Stream.VALIDATION, 0)
        policy = as_policy(policy, self.spaces, explores=False)
        self._keep_off_training_envs()
        film = partial(film_episode, self._env, policy, seed, max_steps=max_env_steps)
        is_alone = is_fitting(self.trainer) and self.trainer.world_size == 1
        return self.supervisor.attempt(film) if is_alone else film()  # Only rank 0 films.

    # Setting up

    def setup(self, stage: str) -> None:
        self._gamma = self._meet_module(self.spaces.description)
        self._saved_pace = None
        self._policies = self._choose_policies()
        super().setup(stage)

    def _choose_policies(self) -> Policies:
        raise NotImplementedError

    def _close(self) -> None:
        if self._run is not None and self._run.source is not None:
            self._run.source.shutdown()
        self._evaluator.close()

    # Training

    def _batches_left(self) -> int:
        return self._experience.pace.updates_left(self._experience.rows_left())

    def _next_batch(self) -> Any:
        return self._experience.next_batch()

    def _scalars(self) -> dict[str, float]:
        return self._experience.scalars()

    # Evaluating

    def _evaluation_batch(self) -> Episodes | KnownValues:
        trainer, seed = self.trainer, self.seed
        self._keep_off_training_envs()
        if seams.fits(module := trainer.lightning_module, Agent):
            greedy = as_policy(module.greedy_policy, self.spaces, explores=False)
            return self._evaluator.play(trainer, greedy, seed)
        return self._evaluator.values(trainer, self._policies.usual, seed, self._gamma)

    def _keep_off_training_envs(self) -> None:
        is_training = is_fitting(self.trainer) and self._experience.source is not None
        if is_fitting(self.trainer) and self._evaluator.single_instance:
            if is_training and self.trainer.sanity_checking:
                say_inexact("the sanity check ends the episode. Set num_sanity_val_steps=0.")
            self._experience.give_up_envs()
        elif is_training and not self.budget_is_spent:
            self._evaluator.require_envs_of_its_own()

    def final_info_means(self, stage: str, episodes: float) -> dict[str, float]:
        """Of the latest evaluation, for the module to log. Every rank must call this."""
        info = self._evaluator.final_info
        return info.means(sum_over_ranks(self.trainer, info.take_totals()), stage, episodes)

    def human_normalised(self, score: float) -> float | None:
        """For an Atari game, the score on a scale from random play at 0 to a human at 1."""
        return self._env.human_normalised(score)

    # Resuming

    @classmethod
    def load_from_checkpoint(
        cls,
        checkpoint_path: Any,
        map_location: Any = None,
        hparams_file: Any = None,
        weights_only: bool | None = None,
        **overrides: Any,
    ) -> Self:
        """One with the saved run's env and counts. Keywords replace saved arguments."""
        saved = saved_arguments(cls, storing.read_file(checkpoint_path), hparams_file)
        with trust.no_imports_beside(checkpoint_path):
            needed = {name: value for name, value in saved.items() if name not in overrides}
            return cls(**rebuilt_arguments(needed), **overrides)

    def state_dict(self) -> dict[str, Any]:
        state = super().state_dict()
        if self._run is not None:
            state["pace"] = dataclasses.asdict(self._run.pace)
        return state

    def _restart_streams(self, saved: Mapping[str, Any]) -> None:
        self._saved_pace, run = saved["pace"], self._experience
        run.pace.resume_empty(saved["pace"], run.feed.rows_for_a_batch, run.rows_left())
        if not run.feed.rows_for_a_batch:
            run.pace.drop_round()

    def train_dataloader(self) -> Any:
        if self._saved_pace is not None and self._batches_left():
            loss = "no replay and no env state, so the policy first refills the buffer"
            if not self._experience.feed.rows_for_a_batch:
                loss = "no rollout and no env state, so it goes on with the next rollout"
            announce(
                self.trainer,
                f"The resume is not exact: it has {loss}. For an exact one, add the RunCheckpoints "
                "callback and use its last.ckpt.",
            )
        self._saved_pace = None
        return super().train_dataloader()

    def rank_state(self) -> dict[str, Any]:
        """What `RunCheckpoints` keeps in this rank's side file."""
        return self._experience.state_dict()

    def load_rank_states(self, states: Sequence[dict[str, Any]]) -> None:
        self._experience.restore(states, self._saved_pace)
        self._saved_pace = None
        is_agent = not self._policies.are_fixed
        if self.trainer.is_global_zero and self.trainer.enable_validation and is_agent:
            with contextlib.suppress(Exception):  # A failure of the env shows once it is used.
                self._evaluator.say_if_unrepeatable(uniform_policy(self.spaces))
