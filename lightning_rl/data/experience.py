"""One rank's side of a run: collecting steps, storing them, and drawing batches."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch import Trainer
from torch import Tensor
from torchrl.collectors import BaseCollector, Collector, MultiSyncCollector
from torchrl.data import ReplayBuffer
from torchrl.data.replay_buffers import Sampler

from lightning_rl.data.collector import LeanCollector
from lightning_rl.data.episodes import Scoreboard
from lightning_rl.data.pace import Pace
from lightning_rl.data.priorities import PrioritySampler
from lightning_rl.data.replay import Replay, require_room_for_replay
from lightning_rl.data.stock_collectors import StockCollection
from lightning_rl.data.storage import StepStorage
from lightning_rl.envs.source import EnvSource
from lightning_rl.errors import ConfigurationError
from lightning_rl.memory import require_room_for_batch
from lightning_rl.metrics import announce, sum_over_ranks
from lightning_rl.seeds import Stream, derive_seed
from lightning_rl.spaces import Spaces
from lightning_rl.types import Policy, Transition

# Steps are stored in pieces of about this size, so that a long warm-up needs no more memory.
_BYTES_PER_PIECE = 4_000_000
# With a buffer of the user's own, steps only pass through our storage, to become transitions.
_ROWS_IN_PASSING = 64


@dataclass(frozen=True)
class Recipe:
    """The arguments of `OnlineDataModule` that say how experience is gathered and kept."""

    source: EnvSource
    spaces: Spaces
    frame_stack: int
    num_envs: int
    batch_size: int | None
    buffer_size: int
    n_step: int
    clip_rewards: bool
    collector: type[BaseCollector]
    replay_buffer: ReplayBuffer | None
    sampler: Sampler | None
    buffer_dir: Path | None
    buffer_on_device: bool

    def __post_init__(self) -> None:
        ordered = (LeanCollector, Collector, MultiSyncCollector)
        if not (isinstance(self.collector, type) and issubclass(self.collector, ordered)):
            raise ConfigurationError(
                "collector must be Collector or MultiSyncCollector of torchrl.collectors, "
                f"or a subclass, but is {self.collector!r}. Replay needs each env's steps in order."
            )
        if (self.replay_buffer is not None) + bool(self.buffer_dir) + self.buffer_on_device > 1:
            raise ConfigurationError(
                "replay_buffer, buffer_dir and buffer_on_device each place the buffer. Keep one."
            )
        if not isinstance(self.sampler, Sampler | None):
            raise ConfigurationError(
                f"sampler must be a built one, such as PrioritySampler(), but is {self.sampler!r}."
            )
        require_room_for_batch(self.batch_size or 1, self.spaces.observation_shape)
        if self.sampler is not None and self.replay_buffer is not None:
            raise ConfigurationError("A replay_buffer has its own sampler. Give the sampler to it.")
        if self.sampler is not None and self.batch_size is None:
            raise ConfigurationError(
                "batch_size=None takes the whole buffer, so a sampler has no say. Remove either."
            )


class Experience:
    """One rank's collector, replay and scores. `policies` are the usual and the warm-up one."""

    def __init__(
        self, recipe: Recipe, trainer: Trainer, policies: list[Policy], gamma: float, seed: int
    ) -> None:
        self._recipe, self._trainer, self._policies = recipe, trainer, policies
        self.scoreboard = Scoreboard(recipe.num_envs)
        self.replay = Replay(
            self._new_storage(gamma),
            recipe.replay_buffer,
            batch_size=recipe.batch_size,
            spaces=recipe.spaces,
            seed=derive_seed(seed, Stream.REPLAY),
            sampler=recipe.sampler,
        )
        sampler = self.replay.buffer.sampler
        self._priorities = sampler if isinstance(sampler, PrioritySampler) else None
        self._latest_index: Tensor | None = None
        if self._priorities and not hasattr(trainer.lightning_module, "latest_priorities"):
            raise ConfigurationError(
                f"PrioritySampler reads `latest_priorities`, which "
                f"{type(trainer.lightning_module).__name__} lacks. Set it to each sample's error "
                "in training_step, or remove the sampler."
            )
        spaces = recipe.spaces
        row = (
            recipe.num_envs
            * math.prod(spaces.observation_shape)
            * spaces.observation_dtype.itemsize
        )
        self._rows_per_piece = min(1024, max(1, _BYTES_PER_PIECE // row))
        self._seed = seed
        self._pins_memory = trainer.strategy.root_device.type == "cuda"
        self.collection: LeanCollector | StockCollection | None = None

    def _new_storage(self, gamma: float) -> StepStorage:
        recipe, trainer = self._recipe, self._trainer
        device = trainer.strategy.root_device if recipe.buffer_on_device else torch.device("cpu")
        size = _ROWS_IN_PASSING * recipe.num_envs
        if recipe.replay_buffer is None:
            size = recipe.buffer_size
            require_room_for_replay(
                size,
                recipe.spaces,
                recipe.frame_stack,
                directory=recipe.buffer_dir,
                device=device,
                ranks_on_node=trainer.num_devices,
            )
        return StepStorage(
            size,
            num_envs=recipe.num_envs,
            n_step=recipe.n_step,
            gamma=gamma,
            frame_stack=recipe.frame_stack,
            directory=recipe.buffer_dir,
            device=device,
        )

    def open(self, seed: int, pace: Pace, rows_left: int) -> None:
        """Build the collector. Not in `setup`, where the module is not yet on its device."""
        recipe, self._seed = self._recipe, seed
        if issubclass(recipe.collector, LeanCollector):
            self.collection = recipe.collector(
                recipe.source.make(recipe.num_envs),
                self._policies[0],
                frames_per_batch=pace.env_steps_per_collect,
                seed=seed,
            )
            return
        rows = pace.common_divisor(rows_left)
        self._rows_per_piece = rows * max(1, self._rows_per_piece // rows)
        self.collection = StockCollection(
            recipe.collector,
            recipe.source,
            self._policies,
            num_envs=recipe.num_envs,
            vector_steps_per_batch=rows,
            seed=seed,
        )

    def collect(self, rows: int, *, env_steps_before: int, warming_up: bool = False) -> int:
        """Take and store `rows` vector steps. Returns the env steps that makes over all ranks."""
        assert self.collection is not None
        per_row = self._recipe.num_envs * self._trainer.world_size
        for done in range(0, rows, self._rows_per_piece):
            piece = min(rows - done, self._rows_per_piece)
            steps = self.collection.collect(piece, self._policies[warming_up])
            steps.require_finite(
                env_steps_before=env_steps_before + done * per_row, env_steps_per_row=per_row
            )
            self.scoreboard.add(steps)
            self.replay.add(steps.for_learning(clip_rewards=self._recipe.clip_rewards))
        return rows * per_row

    def next_batch(self, batches_left_in_round: int, *, progress: float) -> Transition:
        if self._priorities is not None:
            self._priorities.progress = progress
        batch = self.replay.next_batch(batches_left_in_round=batches_left_in_round)
        self._latest_index = None if batch.weight is None else batch.index
        return _pinned(batch) if self._pins_memory else batch

    def settle_priorities(self) -> None:
        """Tell the buffer the errors of the latest batch, before a new step takes a place in it."""
        index, self._latest_index = self._latest_index, None
        if index is not None:
            errors = getattr(self._trainer.lightning_module, "latest_priorities", None)
            if errors is not None:
                self.replay.buffer.update_priority(index, errors)

    def scalars(self) -> dict[str, float]:
        """What to log. Every rank must call this at the same update."""
        episodes, score, length = sum_over_ranks(self._trainer, self.scoreboard.take_totals())
        scalars = {"train/buffer_fill": self.replay.fill}
        if episodes:
            scalars |= {"train/return": score / episodes, "train/episode_length": length / episodes}
            self._trainer.progress_bar_metrics["train/return"] = score / episodes
        return scalars

    def close(self) -> None:
        if self.collection is not None:
            self.collection.shutdown()

    def state_dict(self) -> dict[str, Any]:
        self.settle_priorities()
        collection = self.collection
        return {
            "replay": self.replay.state_dict(),
            "scoreboard": self.scoreboard.state_dict(),
            "collector": collection.state_dict() if isinstance(collection, LeanCollector) else None,
            "seed": self._seed,
        }

    def restore(self, states: Sequence[dict[str, Any]], pace: Pace) -> None:
        """Go on from the states of all saved ranks: exactly if possible, else keeping what fits."""
        rank, ranks = self._trainer.global_rank, self._trainer.world_size
        replays, same_ranks = [state["replay"] for state in states], len(states) == ranks
        if same_ranks and self.replay.fits_exactly(replays[rank]):
            self.replay.load_state_dict(replays[rank])
        elif same_ranks:
            self.replay.take_share([replays[rank]], 0, 1)
        else:
            self.replay.take_share(replays, rank, ranks)
            announce(
                self._trainer,
                f"The run was saved on {len(states)} rank(s) and resumes on {ranks}. The replay is "
                "shared out anew, the envs start new episodes, and the random streams differ.",
            )
        restored = same_ranks and self._restore_envs(states[rank], pace)
        if not restored:
            self.replay.storage.interrupt()
        if rank < len(states):
            self.scoreboard.load_state_dict(states[rank]["scoreboard"], episodes_go_on=restored)
        (starved,) = sum_over_ranks(self._trainer, [len(self.replay.buffer) == 0])
        pace.fill_steps_left = self._recipe.n_step if starved else 0

    def _restore_envs(self, state: dict[str, Any], pace: Pace) -> bool:
        reason = "only the default collector keeps their state"
        if state["collector"] is not None and issubclass(self._recipe.collector, LeanCollector):
            self.open(state["seed"], pace, rows_left=0)
            assert isinstance(self.collection, LeanCollector)
            if self.collection.load_state_dict(state["collector"]):
                return True
            reason = "the same seed and actions led to another observation"
        print(
            f"The envs of rank {self._trainer.global_rank} cannot be restored: {reason}. They "
            "start new episodes; the weights, clocks, ε and replay are as saved."
        )
        return False


def _pinned(batch: Transition) -> Transition:
    """The batch in page-locked memory, from which a copy to the GPU does not block."""
    return Transition(*(c.pin_memory() if c is not None and c.is_cpu else c for c in batch))  # type: ignore[arg-type]
