"""A log at the start of an online run's replay (after Hester et al. 2018)."""

import os
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np
from lightning.pytorch import Trainer

from lightning_rl._lightning.metrics import announce
from lightning_rl.data.replay.replay import Replay
from lightning_rl.data.replay.storage import StepStorage
from lightning_rl.spaces import Spaces
from lightning_rl.types import Transition

if TYPE_CHECKING:
    from lightning_rl.offline.log import Log

_MOST_UPDATES = 2000
_BUDGET_SHARE_OF_IMITATION = 0.5


class Demonstrations:
    """With no `source` there are none. It is read only for a fit."""

    def __init__(self, source: Any, spaces: Spaces) -> None:
        self._source, self._spaces, self._count = source, spaces, 0
        is_path = isinstance(source, str | os.PathLike)
        self.name = os.fspath(source) if is_path else None if source is None else "<DataFrame>"
        if source is not None:
            spaces.require_discrete_actions("Learning from demonstrations")

    @cached_property
    def _log(self) -> "Log":
        from lightning_rl.offline.sources import read_log

        return read_log(self._source, like=self._spaces)

    def share(self, trainer: Trainer, num_envs: int, n_step: int) -> int:
        """Take this rank's steps, and return the room that they need."""
        if self.name is None:
            return 0
        if "_log" not in vars(self):
            announce(trainer, self._log.summary(self.name))
        count, rank, ranks = len(self._log), trainer.global_rank, trainer.world_size
        self._rows = range(count * rank // ranks, count * (rank + 1) // ranks) or range(count)
        rows = -(-len(self._rows) // num_envs)
        self._copies = -(-n_step // rows)  # Fewer rows than a return has would give no sample.
        self._count = self._copies * rows * num_envs
        return self._count

    def fill(self, replay: Replay, clip_rewards: bool, cuts: bool) -> None:
        for _ in range(self._copies):
            for steps in self._log.storage.steps(self._rows, lanes=replay.storage.num_envs):
                explored = np.zeros_like(steps.terminated) if cuts else None
                replay.add(
                    steps._replace(explored=explored).for_learning(clip_rewards=clip_rewards)
                )
            replay.interrupt()
        replay.given_rows = self._count // replay.storage.num_envs

    def updates(self, budget: int) -> int:
        """Those before the first action."""
        return max(1, min(_MOST_UPDATES, len(self._log), budget // 4))

    def marked(self, batch: Any, storage: StepStorage, progress: float) -> Any:
        """With how much each sample is to be imitated. That fades, so the agent can do better."""
        if not (self._count and isinstance(batch, Transition) and batch.index is not None):
            return batch
        overwritten = storage.transitions_written - storage.max_size
        is_shown = (batch.index < self._count) & (batch.index >= overwritten)
        return batch._replace(
            imitation=is_shown * max(0.0, 1 - progress / _BUDGET_SHARE_OF_IMITATION)
        )
