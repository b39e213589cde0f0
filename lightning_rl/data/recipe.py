"""From the arguments of `OnlineDataModule` to its parts. This is where they are chosen."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, Protocol, Self

import torch
from lightning.pytorch import Trainer

from lightning_rl._utils import seams
from lightning_rl._utils.sizes import require_size
from lightning_rl.data.collecting import Collecting
from lightning_rl.data.replay.batches import Replay, pinned, with_weights
from lightning_rl.data.replay.one_hots import OneHots
from lightning_rl.data.replay.priorities import PrioritySampler
from lightning_rl.data.replay.step_buffer import StepBuffer
from lightning_rl.data.replay.storage import StepStorage
from lightning_rl.data.sources.collector import LeanCollector
from lightning_rl.errors import ConfigurationError

# One `sample` call serves several updates, but no more than stays in the processor's cache.
_BYTES_PER_DRAW = 4_000_000
# With a buffer of the user's own, steps only pass through our storage, to become transitions.
_ROWS_IN_PASSING = 64


class GivesPriorities(Protocol):
    latest_priorities: torch.Tensor | None


@dataclass(frozen=True, kw_only=True)
class Recipe(Collecting):
    """The arguments of `OnlineDataModule` that say how experience is gathered and kept."""

    frame_stack: int
    batch_size: int | None
    buffer_size: int
    n_step: int
    clip_rewards: bool
    cut_at_exploration: bool
    buffer_dir: Path | None
    buffer_on_device: bool

    def __post_init__(self) -> None:
        is_users = self.parts.replay_buffer is not None
        if is_users + bool(self.buffer_dir) + self.buffer_on_device > 1:
            raise ConfigurationError(
                "replay_buffer, buffer_dir and buffer_on_device each place the buffer. Keep one."
            )
        self.parts.check(LeanCollector, self.batch_size)
        require_size("batch_size", self.batch_size or 1)

    def shared_among(self, ranks: int) -> Self:
        return replace(
            super().shared_among(ranks),
            batch_size=self.batch_size and -(-self.batch_size // ranks),
            buffer_size=-(-self.buffer_size // ranks),
        )

    def new_replay(self, trainer: Trainer, gamma: float, seed: int) -> Replay:
        steps = self._new_steps(trainer, gamma)
        storage, deliver = self.parts.storage(steps, StepBuffer, self.batch_size, self.spaces)
        deliver = deliver or with_weights
        batch_bytes = 2 * self.spaces.observation_bytes * (self.batch_size or 0)
        per_draw = _BYTES_PER_DRAW // max(1, batch_bytes) if self.parts.leave_batches_alone else 1
        if trainer.strategy.root_device.type == "cuda":
            deliver = partial(pinned, deliver)
        return Replay(storage, self.batch_size, seed, deliver, max(1, per_draw))

    def _most_stored(self, trainer: Any) -> int:
        given = self.parts.replay_buffer
        size = self.buffer_size if given is None else given.storage.max_size
        return int(min(size, trainer.datamodule.total_env_steps))

    def _new_steps(self, trainer: Trainer, gamma: float) -> StepStorage:
        device = trainer.strategy.root_device if self.buffer_on_device else torch.device("cpu")
        is_ours, spaces = self.parts.replay_buffer is None, self.spaces
        shape = {"num_envs": self.num_envs, "n_step": self.n_step, "frame_stack": self.frame_stack}
        codes = spaces.one_hots()
        steps = StepStorage(
            self.buffer_size if is_ours else _ROWS_IN_PASSING * self.num_envs,
            **shape,
            gamma=gamma,
            directory=self.buffer_dir,
            device=device,
            one_hots=OneHots(spaces.observation_shape[0], codes) if codes else None,
        )
        steps.require_room(spaces.observation_bytes, trainer.num_devices)
        return steps

    def annealing(self, trainer: Trainer) -> Callable[[float], None]:
        """What to tell the share of the budget that is spent."""
        sampler = self.parts.sampler_in_use
        if not isinstance(sampler, PrioritySampler):
            return lambda progress: None
        mend = "Set it to None in __init__, and to each sample's error in training_step."
        seams.require(trainer.lightning_module, GivesPriorities, "PrioritySampler", mend)
        return partial(setattr, sampler, "progress")
