"""One rank's side of a run: steps go from a source to a storage, and come back as batches."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from lightning_rl._base import seams
from lightning_rl._base.seams import Source, State
from lightning_rl._base.seeds import Stream, derive_seed
from lightning_rl._lightning.metrics import announce, sum_over_ranks
from lightning_rl.data.evaluation.episodes import Scoreboard
from lightning_rl.data.pace import Pace
from lightning_rl.data.recipe import Recipe
from lightning_rl.data.stream import StreamDataModule
from lightning_rl.envs import checks
from lightning_rl.types import Policy

# Steps are stored in pieces of about this size, so that a long warm-up needs no more memory.
_BYTES_PER_PIECE = 4_000_000


class Policies(NamedTuple):
    usual: Policy
    warmup: Policy


class Experience:
    """One rank's source, replay and scores. It advances the `env_steps` of `data`."""

    def __init__(
        self, data: StreamDataModule, recipe: Recipe, pace: Pace, policies: Policies, gamma: float
    ) -> None:
        self._data, self._trainer, self._recipe = data, data.trainer, recipe
        self.pace, self._policies, self._seed = pace, policies, data.rank_seed()
        self.env_steps_per_row = recipe.num_envs * self._trainer.world_size
        self.source: Source | None = None
        self.replay = recipe.new_replay(data.trainer, gamma, derive_seed(self._seed, Stream.REPLAY))
        self.scoreboard = Scoreboard(recipe.num_envs)
        self._anneal = recipe.annealing(self._trainer)
        row = recipe.num_envs * recipe.spaces.observation_bytes
        self._rows_per_piece = min(1024, max(1, _BYTES_PER_PIECE // row))

    def rows_left(self) -> int:
        """The vector steps that the budget still allows."""
        spent, budget = self._data.env_steps, self._data.total_env_steps
        return max(0, -((spent - budget) // self.env_steps_per_row))

    def next_batch(self) -> Any:
        """The next update's batch, after the warm-up or the collection that is due first."""
        pace = self.pace
        self._settle_priorities()
        # Not built in `setup`, where the module is not yet on its device.
        source = self._open(self._data.rank_seed()) if self.source is None else self.source
        if pace.warmup_steps_left or pace.fill_steps_left:
            self._collect(source, pace.warmup_steps_left, self._policies.warmup)
            self._collect(source, pace.fill_steps_left, self._policies.usual)
            pace.warmup_steps_left = pace.fill_steps_left = 0
        if pace.updates_left_in_round == 0:
            self._collect(source, pace.start_round(self.rows_left()), self._policies.usual)
        self._anneal(self._data.env_steps / self._data.total_env_steps)
        batch = self.replay.next_batch(batches_left_in_round=pace.updates_left_in_round)
        pace.updates_left_in_round -= 1
        return batch

    def _open(self, seed: int) -> Source:
        source = self._recipe.new_source([*self._policies], seed, self.pace, self.rows_left())
        self._seed, self.source = seed, seams.require(source, Source, "OnlineDataModule")
        return self.source

    def _collect(self, source: Source, rows: int, policy: Policy) -> None:
        per_row, before = self.env_steps_per_row, self._data.env_steps
        for done in range(0, rows, self._rows_per_piece):
            steps = source.collect(min(rows - done, self._rows_per_piece), policy)
            checks.require_finite(steps, before + done * per_row, per_row)
            self.scoreboard.add(steps)
            self.replay.storage.add(steps.for_learning(clip_rewards=self._recipe.clip_rewards))
        self._data.env_steps += rows * per_row

    def _settle_priorities(self) -> None:
        errors = getattr(self._trainer.lightning_module, "latest_priorities", None)
        self.replay.settle_priorities(errors)

    def scalars(self) -> dict[str, float]:
        """What to log. Every rank must call this at the same update."""
        episodes, score, length = sum_over_ranks(self._trainer, self.scoreboard.take_totals())
        buffer = self.replay.buffer
        scalars = {"train/buffer_fill": len(buffer) / buffer.storage.max_size}
        if episodes:
            scalars |= {"train/return": score / episodes, "train/episode_length": length / episodes}
            self._trainer.progress_bar_metrics["train/return"] = score / episodes
        return scalars

    def state_dict(self) -> State:
        self._settle_priorities()
        return {
            "replay": self.replay.state_dict(),
            "scoreboard": self.scoreboard.state_dict(),
            "collector": None if self.source is None else self.source.state_dict(),
            "seed": self._seed,
        }

    def restore(self, states: Sequence[State]) -> None:
        """Go on from the states of all saved ranks: exactly if possible, else keeping what fits."""
        rank, ranks = self._trainer.global_rank, self._trainer.world_size
        if len(states) == ranks:
            self.replay.load_state_dict(states[rank]["replay"])
        else:
            for state in states:
                self.replay.storage.take_share(state["replay"], rank, ranks)
            announce(
                self._trainer,
                f"The run was saved on {len(states)} rank(s) and resumes on {ranks}. The replay is "
                "shared out anew, the envs start new episodes, and the random streams differ.",
            )
        restored = len(states) == ranks and self._restore_source(states[rank])
        if not restored:
            self.replay.storage.steps.interrupt()
        if rank < len(states):
            self.scoreboard.load_state_dict(states[rank]["scoreboard"], episodes_go_on=restored)
        (starved,) = sum_over_ranks(self._trainer, [len(self.replay.buffer) == 0])
        self.pace.fill_steps_left = self._recipe.n_step if starved else 0

    def _restore_source(self, state: State) -> bool:
        saved, reason = state["collector"], "only the default collector keeps their state"
        if saved is not None:
            if (source := self._open(state["seed"])).load_state_dict(saved):
                return True
            source.shutdown()
            self.source = None  # The next has a new seed, so that no episode is played twice.
            reason = "the collector is another, or the same seed and actions led elsewhere"
        print(
            f"The envs of rank {self._trainer.global_rank} cannot be restored: {reason}. They "
            "start new episodes; the weights, clocks, ε and replay are as saved."
        )
        return False
