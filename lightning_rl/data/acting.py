"""What the datamodules that act in envs share: collecting, evaluating and resuming."""

import copy
import dataclasses
import sys
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any, Self

from lightning_rl._lightning.internals import is_fitting
from lightning_rl._lightning.metrics import announce
from lightning_rl._lightning.ranks import sum_over_ranks
from lightning_rl._torchrl.actors import as_policy
from lightning_rl._utils import protocols
from lightning_rl._utils.seeds import Stream, derive_seed
from lightning_rl._utils.sizes import require_size
from lightning_rl.checkpoints.loading import load_datamodule
from lightning_rl.checkpoints.specs import plain_or_named
from lightning_rl.checkpoints.supervision import say_inexact
from lightning_rl.data.collector import LateRestartCollector, LeanCollector
from lightning_rl.data.evaluation.curve import Curve
from lightning_rl.data.evaluation.episodes import film_episode
from lightning_rl.data.evaluation.evaluator import Evaluator
from lightning_rl.data.evaluation.judging import Judging, Ledger
from lightning_rl.data.evaluation.scores import FinalInfo, Scoreboard
from lightning_rl.data.fixed_policies import uniform_policy
from lightning_rl.data.pace import Pace
from lightning_rl.data.saved import rebuilt_arguments
from lightning_rl.data.stream import StreamDataModule
from lightning_rl.envs import checks
from lightning_rl.envs.source import EnvSource
from lightning_rl.errors import ConfigurationError, NotYetError
from lightning_rl.policies import Held
from lightning_rl.spaces import Spaces
from lightning_rl.steps import Steps
from lightning_rl.theory.truth import Solution
from lightning_rl.types import Agent, Array, Episodes, KnownValues, NumActions, Policy, State

if TYPE_CHECKING:
    from lightning_rl.data.replay.replay import Replay
    from lightning_rl.data.rollout import LatestRollout

# Steps are stored in pieces of about this size, so that a long warm-up needs no more memory.
_BYTES_PER_PIECE = 4_000_000


class ActingDataModule(StreamDataModule):
    """The base of `OnlineDataModule` and `RolloutDataModule`."""

    spaces: Spaces
    num_envs: int
    warmup_hold: int
    acts_with_module = True
    """Whether the module's `behaviour_policy` collects the steps."""
    _evaluator: Evaluator
    _policy: Policy
    _warmup_policy: Policy
    _store: "Replay | LatestRollout"
    _rows_for_a_batch = 0
    """The vector steps that an empty store needs, or 0 if each round has only its own."""
    _pace: Pace | None = None
    _collector: Any = None
    _saved_pace: Any = None
    """That of a resumed run, until its envs and stored steps are back too."""

    def _use_envs(self, env: EnvSource, clip_rewards: bool | None) -> None:
        self._env, self.kind = env, "atari" if env.is_atari else "env"
        self.clip_rewards = env.is_atari if clip_rewards is None else clip_rewards

    def _use_eval_env(self, env: Any, kwargs: dict[str, Any] | None) -> dict[str, Any]:
        """Returns the two arguments as plain data."""
        self._eval_env = self._env.for_evaluation(env, kwargs, self.spaces)
        name = None if env is None else self._eval_env.name
        return {"eval_env": name, "eval_env_kwargs": plain_or_named(kwargs)}

    @property
    def _form_of_actions(self) -> dict[str, str]:
        return {"actions": "factored" if self.spaces.factors else "joint"}

    def _use_count_of_envs(self, num_envs: int, workers: int) -> None:
        self.num_envs = require_size("num_envs", num_envs)
        if self.num_envs > self.total_env_steps:
            raise ConfigurationError(f"num_envs={num_envs} is above total_env_steps. Lower it.")
        if (workers := require_size("env_workers", workers, minimum=0)) > self.num_envs:
            raise ConfigurationError(
                f"env_workers={workers} is above num_envs={self.num_envs}, so some workers would "
                "have no env. Raise num_envs."
            )
        self._env.use_workers(workers, one_env_each=workers == self.num_envs)

    @property
    def observation_shape(self) -> Any:
        """The shape of one encoded observation, or for a tree a dict of its leaves' shapes."""
        return self.spaces.network_shape

    @property
    def num_actions(self) -> NumActions:
        """The number of actions, or for factored actions the values in each dimension."""
        return self.spaces.network_actions

    @property
    def pace(self) -> Pace:
        if self._pace is None:
            raise NotYetError(
                "The replay buffer, the collector and the scores are made by a fit, as they depend "
                "on the module. Read them after `trainer.fit`, or in a callback."
            )
        return self._pace

    @property
    def policy_starts_at(self) -> int:
        return self.env_steps + self.pace.warmup_steps_left * self._env_steps_per_row

    @property
    def episode_scores(self) -> list[float]:
        """The score of each training episode that this rank has finished."""
        return self._scoreboard.scores if self.pace else []

    def solution(self) -> Solution | None:
        """The env's exact Q* under the module's γ, if the env has a transition table."""
        return self._env.solution(self._gamma)

    # Setting up

    def setup(self, stage: str) -> None:
        self._meet_module(self.spaces.description)
        self._saved_pace = self._evaluator.latest = None
        self._choose_policies()
        self._eval_env.use_workers(
            self._env.workers, one_env_each=self._env.workers == self.num_envs
        )
        super().setup(stage)
        if stage == "fit":
            self._ledger, self._usual_interval, self._has_trained = Ledger(), 0.0, False

    @property
    def _starts_warm(self) -> bool:
        return self.acts_with_module and getattr(
            self.trainer.lightning_module, "starts_warm", False
        )

    @property
    def _gamma(self) -> float:
        return self.trainer.lightning_module.gamma  # type: ignore[return-value]

    def _choose_policies(self) -> None:
        raise NotImplementedError

    def _envs_on_this_rank(self) -> int:
        """Envs that come as a batch stay whole."""
        return self.num_envs if self._env.is_batch else -(-self.num_envs // self._sharing_ranks)

    def _start_collecting(self, pace: Pace) -> None:
        self._pace, self._collector_seed = pace, self.rank_seed()
        self._env_steps_per_row = pace.num_envs * self.trainer.world_size
        row_bytes = pace.num_envs * self.spaces.observation_bytes
        self._rows_per_piece = min(1024, max(1, _BYTES_PER_PIECE // row_bytes))
        self._collector, self._collector_is_ahead = None, False
        self._scoreboard = Scoreboard(pace.num_envs)
        self._final_info = FinalInfo(self._env.reading.final_keys)

    def _new_collector(self, seed: int, kind: type[LeanCollector] = LeanCollector) -> Any:
        envs, pace = self._env.make_for_training(self.pace.num_envs), self.pace
        steps = -(-pace.env_steps_per_collect // pace.sharing_ranks)
        kind = LateRestartCollector if envs.restarts_late else kind
        return kind(envs, self._policy, frames_per_batch=steps, seed=seed)

    def _close(self) -> None:
        if self._collector is not None:
            self._collector.shutdown()
        self._evaluator.close()

    # Collecting

    def _rows_left(self) -> int:
        """The vector steps that the budget still allows."""
        return max(0, -((self.env_steps - self.total_env_steps) // self._env_steps_per_row))

    def _batches_left(self) -> int:
        return self.pace.updates_left(self._rows_left())

    def _collections_due(self) -> Iterator[tuple[Policy, int]]:
        """The policy and the vector steps of each collection that comes before the next update.

        The clocks move only after the last, so that a resume from in between finds the same ε.
        """
        pace = self.pace
        due = pace.steps_due(self._rows_left())
        while (stored := pace.steps_stored) < due:
            policy, rows = self._policy, due - stored
            if stored < pace.warmup_steps_left and not self._starts_warm:
                policy, rows = self._warmup_policy, pace.warmup_steps_left - stored
                if self.warmup_hold > 1:
                    spell, rows_held = divmod(stored, self.warmup_hold)
                    policy = Held(policy, derive_seed(self.rank_seed(), Stream.POLICY, 1 + spell))
                    rows = min(rows, self.warmup_hold - rows_held)
            yield policy, (rows := min(rows, self._rows_per_piece))
            pace.steps_stored += rows
            self._collector_is_ahead = False
        self.env_steps += pace.count_stored_steps() * self._env_steps_per_row
        pace.updates_left_in_round -= 1
        self._pace_validations()

    def _collect(self, policy: Policy, rows: int) -> Steps:
        """If this fails, the run can be saved as it was before."""
        before = self.env_steps + self.pace.steps_stored * self._env_steps_per_row
        if self._collector is None:  # Not in `setup`, where the module is not yet on its device.
            self._collector_seed = self.rank_seed(before)
            self._collector = self.supervisor.attempt(
                lambda: self._new_collector(self._collector_seed)
            )

        def collect() -> Steps:
            steps = self._collector.collect(rows, policy)
            checks.require_finite(steps, before, self._env_steps_per_row)
            return steps

        def undo() -> None:
            self._collector.rewind()
            self._collector_is_ahead = False

        self._collector.mark()
        self._collector_is_ahead = True
        steps = self.supervisor.attempt(collect, undo)
        self._scoreboard.add(steps)
        if steps.final_info is not None:
            self._final_info.add(steps.final_info)
        return steps

    def _scalars(self) -> dict[str, float]:
        mine = [*self._scoreboard.take_totals(), *self._final_info.take_totals()]
        episodes, score, length, *final = sum_over_ranks(self.trainer, mine)
        if not episodes:
            return {}
        self._ledger.curve.add_training(self.env_steps, self.total_env_steps, episodes, score)
        self.trainer.progress_bar_metrics["train/return"] = score / episodes
        means = {"return": score / episodes, "episode_length": length / episodes}
        means |= self._final_info.means(final, episodes, warns=True)
        return {f"train/{name}": value for name, value in means.items()}

    # Evaluating

    def _evaluation_batch(self) -> Episodes | KnownValues:
        trainer = self.trainer
        self._keep_off_training_envs()
        if protocols.fits(module := trainer.lightning_module, Agent):
            greedy = as_policy(module.greedy_policy, self.spaces, explores=False)
            mine = self._evaluator.play(
                trainer, greedy, self.seed, self._episode_cap(), self.first_budget
            )
            if is_fitting(trainer) and not trainer.sanity_checking and self._evaluator.latest:
                self._ledger.add(self._evaluator.latest, self.env_steps)
            return mine
        return self._evaluator.values(trainer, self._policy, self.seed, self._gamma)

    def _pace_validations(self) -> None:
        """Leave out those that cannot be afforded, unless the user has set a count."""
        trainer, self._has_trained = self.trainer, True
        if self._validates_by_default and self._evaluator.val_episodes == "auto":
            self._usual_interval = self._usual_interval or trainer.val_check_batch or 0
            is_watched = any(each.reduce_on_plateau for each in trainer.lr_scheduler_configs)
            is_due = is_watched or self._ledger.can_afford(self.env_steps)
            interval = self._usual_interval if is_due else sys.maxsize
            trainer.val_check_batch = 1 if self._is_worth_validating() else interval

    def _is_worth_validating(self) -> bool:
        """After the batch that is being made, whatever the interval."""
        return False

    def give_verdict(self) -> None:
        """Say how the module's policy compares with a random one, at the end of a fit or a test."""
        trainer, module = self.trainer, self.trainer.lightning_module
        if not trainer.is_global_zero or trainer.fast_dev_run or not protocols.fits(module, Agent):  # type: ignore[attr-defined]
            return
        judging = Judging(
            trainer, self._evaluator, self.seed, uniform_policy(self.spaces), self._episode_cap()
        )
        if not is_fitting(trainer):
            judging.after_test()
        elif self._ledger.curve.validation and self._has_trained:
            self._keep_off_training_envs()
            greedy = as_policy(module.greedy_policy, self.spaces, explores=False)
            judging.after_fit(greedy, self._ledger, self.env_steps, self.episode_scores)

    def _episode_cap(self) -> int | None:
        """One below the evaluator's own, if any."""
        return None

    def evaluation_extras(self, score: float, episodes: float) -> dict[str, float]:
        """What the module logs beside the mean `score`. Every rank must call this."""
        return self._evaluator.extras(self.trainer, score, episodes)

    def film(self, policy: Policy, max_env_steps: int) -> list[Array]:
        """An image for each step of the first validation episode."""
        seed = derive_seed(self.seed, Stream.VALIDATION, 0)
        policy = as_policy(policy, self.spaces, explores=False)
        self._keep_off_training_envs()
        film = partial(film_episode, self._eval_env, policy, seed, max_steps=max_env_steps)
        return self.supervisor.attempt(film)

    def _keep_off_training_envs(self) -> None:
        if not is_fitting(self.trainer) or self._collector is None:
            return
        if self._evaluator.single_instance:  # The next collection starts new episodes.
            if self.trainer.sanity_checking:
                say_inexact("the sanity check ends the episode. Set num_sanity_val_steps=0.")
            self._collector.shutdown()
            self._collector = None
            self._store.interrupt()
            self._scoreboard.forget_running_episodes()
        elif not self.budget_is_spent:
            self._evaluator.require_envs_of_its_own()

    # Resuming

    @classmethod
    def load_from_checkpoint(cls, *args: Any, **kwargs: Any) -> Self:
        """One with the saved run's data and counts. Keywords replace saved arguments."""
        return load_datamodule(cls, rebuilt_arguments, *args, **kwargs)

    def state_dict(self) -> State:
        parts: State = {} if self._pace is None else {"pace": self._pace, "ledger": self._ledger}
        return super().state_dict() | {name: dataclasses.asdict(p) for name, p in parts.items()}

    def _compare_settings(self, saved: Mapping[str, Any]) -> None:
        """Where the form of the actions matters, the module finds that its weights do not fit."""
        super()._compare_settings({name: v for name, v in saved.items() if name != "actions"})

    def _restart_streams(self, saved: Mapping[str, Any]) -> None:
        self._saved_pace, ledger = saved["pace"], copy.deepcopy(saved["ledger"])
        self._ledger = Ledger(**ledger | {"curve": Curve(**ledger["curve"])})
        self.pace.resume_empty(saved["pace"], self._rows_for_a_batch, self._rows_left())
        if not self._rows_for_a_batch:
            self.pace.drop_round()

    def train_dataloader(self) -> Any:
        if self._saved_pace is not None and self._batches_left():
            loss = "no replay and no env state, so the policy first refills the buffer"
            if not self._rows_for_a_batch:
                loss = "no rollout and no env state, so it goes on with the next rollout"
            announce(
                self.trainer,
                f"The resume is not exact: it has {loss}. For an exact one, add the RunCheckpoints "
                "callback and use its last.ckpt.",
            )
        self._saved_pace = None
        return super().train_dataloader()

    def rank_state(self) -> State:
        """What `RunCheckpoints` keeps in this rank's side file."""
        collector = None if self._collector_is_ahead else self._collector
        return {
            **self._store.state_dict(),
            "scoreboard": self._scoreboard.state_dict(),
            "collector": None if collector is None else collector.state_dict(),
            "has_envs": self._collector is not None,
            "final_info": self._final_info.state_dict(),
            "seed": self._collector_seed,
        }

    def load_rank_states(self, states: Sequence[State]) -> None:
        """Go on from the states of all saved ranks: exactly if possible, else keeping what fits."""
        rank, ranks = self.trainer.global_rank, self.trainer.world_size
        self._store.restore(states, rank, ranks)
        if len(states) != ranks:
            announce(
                self.trainer,
                f"The resume is not exact: the run was saved on {len(states)} rank(s) and resumes "
                f"on {ranks}. Any replay is shared out anew, the envs start new episodes, and the "
                "random streams differ.",
            )
        (starved,) = sum_over_ranks(self.trainer, [self._store.is_empty])
        refill = self._rows_for_a_batch if starved and self.env_steps else 0
        self.pace.resume_full(self._saved_pace, refill_steps=refill)
        self._saved_pace = None
        if starved and not self._rows_for_a_batch:
            self.pace.drop_round()
        restored = len(states) == ranks and self._restore_collector(states[rank])
        if not restored:
            self._store.interrupt()
        if rank < len(states):
            self._scoreboard.load_state_dict(states[rank]["scoreboard"], episodes_go_on=restored)
            self._final_info.load_state_dict(states[rank]["final_info"])

    def _restore_collector(self, state: State) -> bool:
        if (saved := state["collector"]) is not None:
            self._collector_seed, self._collector = (
                state["seed"],
                self._new_collector(state["seed"]),
            )
            if self._collector.load_state_dict(saved):
                return True
            self._collector.shutdown()
            self._collector = None  # The next has a new seed, so that no episode is played twice.
        if state["has_envs"]:
            why = "" if saved else ", as data.collector did not keep their state"
            say_inexact(
                f"the envs of rank {self.trainer.global_rank} cannot be restored{why}. They start "
                "new episodes; the weights, clocks, ε and replay are as saved."
            )
        return False
