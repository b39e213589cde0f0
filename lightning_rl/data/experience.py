"""One rank's side of a run: steps go from a source to a feed, and come back as batches."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, cast

from lightning_rl._lightning.collectives import sum_over_ranks
from lightning_rl._lightning.metrics import announce
from lightning_rl._utils import seams
from lightning_rl._utils.seams import Feed, Source, State
from lightning_rl._utils.seeds import Stream, derive_seed
from lightning_rl.checkpoints import exactness
from lightning_rl.data.collecting import Collecting
from lightning_rl.data.evaluation.episodes import Scoreboard
from lightning_rl.data.evaluation.final_info import FinalInfo
from lightning_rl.data.pace import Pace
from lightning_rl.data.sources.exploration import held
from lightning_rl.data.stream import StreamDataModule
from lightning_rl.envs import checks
from lightning_rl.steps import Steps
from lightning_rl.types import Policy

# Steps are stored in pieces of about this size, so that a long warm-up needs no more memory.
_BYTES_PER_PIECE = 4_000_000
# The ranks compare notes after a collection only if it serves this many updates.
_UPDATES_WORTH_A_VOTE = 32


class Policies(NamedTuple):
    usual: Policy
    warmup: Policy
    greedy: Policy | None = None
    are_fixed: bool = False


class Experience:
    """One rank's source, feed and scores. It advances the `env_steps` of `data`."""

    def __init__(
        self, data: StreamDataModule, recipe: Collecting, pace: Pace, policies: Policies, feed: Feed
    ) -> None:
        self._data, self._trainer, self.recipe = data, data.trainer, recipe
        self.pace, self._policies, self._seed = pace, policies, data.rank_seed()
        self.env_steps_per_row = recipe.num_envs * self._trainer.world_size
        self.source: Source | None = None
        self._needs_source, self._source_is_ahead, self._has_drawn = True, False, False
        self.feed = feed
        self.scoreboard = Scoreboard(recipe.num_envs)
        self._final_info = FinalInfo(recipe.env.reading.final_keys)
        row = recipe.num_envs * recipe.spaces.observation_bytes
        self._rows_per_piece = min(1024, max(1, _BYTES_PER_PIECE // row))

    def rows_left(self) -> int:
        """The vector steps that the budget still allows."""
        spent, budget = self._data.env_steps, self._data.total_env_steps
        return max(0, -((spent - budget) // self.env_steps_per_row))

    def next_batch(self) -> Any:
        """The next update's batch, after the warm-up or the collection that is due first."""
        pace, data = self.pace, self._data
        self.feed.settle()
        # The clocks move only afterwards, so that a resume from here finds the same ε.
        due = pace.steps_due(self.rows_left())
        while (stored := pace.steps_stored) < due:
            if stored < pace.warmup_steps_left:
                self._warm_up(pace.warmup_steps_left - stored)
            else:
                self._collect_piece(due - stored, self._policies.usual)
        data.env_steps += pace.count_stored_steps() * self.env_steps_per_row
        batch = self.feed.next_batch(
            pace.updates_left_in_round, data.env_steps / data.total_env_steps
        )
        pace.updates_left_in_round -= 1
        self._has_drawn = True
        return batch

    def _warm_up(self, rows_due: int) -> None:
        policy, hold = self._policies.warmup, self.recipe.warmup_hold
        if hold > 1:
            spell, rows_held = divmod(self.pace.steps_stored, hold)
            policy = held(policy, derive_seed(self._data.rank_seed(), Stream.POLICY, 1 + spell))
            rows_due = min(rows_due, hold - rows_held)
        self._collect_piece(rows_due, policy)

    def _open_unless_restored(self, seed: int) -> None:
        """Every rank calls this, though only some may have lost their envs in a resume."""
        if self.source is None:
            self._open(seed)

    def _open(self, seed: int) -> Source:
        source = self.recipe.new_source([*self._policies[:2]], seed, self.pace, self.rows_left())
        self._seed, self.source = seed, seams.require(source, Source, "OnlineDataModule")
        return self.source

    def _collect_piece(self, rows_due: int, policy: Policy) -> None:
        data, per_row, rows = (
            self._data,
            self.env_steps_per_row,
            min(rows_due, self._rows_per_piece),
        )
        before = data.env_steps + self.pace.steps_stored * per_row
        if self._needs_source:  # Not built in `setup`, where the module is not yet on its device.
            data.supervisor.attempt(lambda: self._open_unless_restored(data.rank_seed(before)))
            self._needs_source = False
        source = cast(Source, self.source)

        def collect() -> Steps:
            steps = source.collect(rows, policy)
            checks.require_finite(steps, before, per_row)
            return steps

        source.mark()
        self._source_is_ahead = True
        is_routine = self._has_drawn and self.pace.updates_per_collect < _UPDATES_WORTH_A_VOTE
        attempt = data.supervisor.attempt_alone if is_routine else data.supervisor.attempt
        if (steps := attempt(collect, undo=self._rewind)) is None:
            self._source_is_ahead = False
        else:
            self._store(steps, policy)
        self.pace.steps_stored += rows

    def _store(self, steps: Steps, policy: Policy) -> None:
        self.scoreboard.add(steps)
        if steps.final_info is not None:
            self._final_info.add(steps.final_info)
        self.feed.add(steps, is_random=policy is not self._policies.usual)
        self._source_is_ahead = False

    def give_up_envs(self) -> None:
        """Close them, so that others may exist. The next collection starts new episodes."""
        if self.source is not None:
            self.source.shutdown()
            self.feed.interrupt()
            self.scoreboard.forget_running_episodes()
        self.source, self._needs_source = None, True

    def _rewind(self) -> None:
        cast(Source, self.source).rewind()
        self._source_is_ahead = False

    def scalars(self) -> dict[str, float]:
        """What to log. Every rank must call this at the same update."""
        mine = [*self.scoreboard.take_totals(), *self._final_info.take_totals()]
        episodes, score, length, *final = sum_over_ranks(self._trainer, mine)
        scalars = self.feed.scalars()
        if episodes:
            scalars |= {"train/return": score / episodes, "train/episode_length": length / episodes}
            scalars |= self._final_info.means(final, "train", episodes)
            self._trainer.progress_bar_metrics["train/return"] = score / episodes
        return scalars

    def state_dict(self) -> State:
        source = None if self._source_is_ahead else self.source
        return {
            **self.feed.state_dict(),
            "scoreboard": self.scoreboard.state_dict(),
            "collector": None if source is None else source.state_dict(),
            "has_envs": self.source is not None,
            "final_info": self._final_info.state_dict(),
            "seed": self._seed,
        }

    def restore(self, states: Sequence[State], pace: Mapping[str, int]) -> None:
        """Go on from the states of all saved ranks: exactly if possible, else keeping what fits."""
        rank, ranks = self._trainer.global_rank, self._trainer.world_size
        self.feed.restore(states, rank, ranks)
        if len(states) != ranks:
            announce(
                self._trainer,
                f"The resume is not exact: the run was saved on {len(states)} rank(s) and resumes "
                f"on {ranks}. Any replay is shared out anew, the envs start new episodes, and the "
                "random streams differ.",
            )
        (starved,) = sum_over_ranks(self._trainer, [self.feed.is_empty])
        has_learnt = bool(starved and self._data.env_steps)
        self.pace.resume_full(pace, refill_steps=self.feed.rows_for_a_batch if has_learnt else 0)
        if starved and not self.feed.rows_for_a_batch:
            self.pace.drop_round()
        restored = len(states) == ranks and self._restore_source(states[rank])
        if not restored:
            self.feed.interrupt()
        if rank < len(states):
            self.scoreboard.load_state_dict(states[rank]["scoreboard"], episodes_go_on=restored)
            self._final_info.load_state_dict(states[rank].get("final_info", {}))

    def _restore_source(self, state: State) -> bool:
        if (saved := state["collector"]) is not None:
            if (source := self._open(state["seed"])).load_state_dict(saved):
                return True
            source.shutdown()
            self.source = None  # The next has a new seed, so that no episode is played twice.
        if state.get("has_envs", True):
            is_ours = self.recipe.parts.collector is None
            why = (
                "" if is_ours else ", as the collector in data.collector does not keep their state"
            )
            exactness.say_inexact(
                f"the envs of rank {self._trainer.global_rank} cannot be restored{why}. They start "
                "new episodes; the weights, clocks, ε and replay are as saved."
            )
        return False
