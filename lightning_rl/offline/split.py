"""A log's episodes in folds."""

from collections.abc import Iterable
from functools import cached_property
from typing import Self

import numpy as np
import torch

from lightning_rl.errors import ConfigurationError
from lightning_rl.offline.log import Log
from lightning_rl.offline.seen import NEW, USED
from lightning_rl.types import Array, Transition

_MOST_STOPPING_STEPS, _STEPS_IN_THE_CACHE = 8192, 256
_MOST_NUMBERS = 20_000_000


class Split:
    """`folds` has each episode's fold, from 0 to `count` − 1, or `USED`."""

    def __init__(self, log: Log, folds: Array, count: int) -> None:
        self.log, self.folds, self.count = log, folds, count
        self.next_actions: Array | None = None
        """If given, the only one that is legal after each step."""
        # In no order of the file's, so that the first few stand for all.
        self._order = np.random.default_rng(0).permutation(log.episodes)

    @classmethod
    def drawn(
        cls, log: Log, count: int, rng: np.random.Generator, known: Array | None = None
    ) -> Self:
        """An episode whose fold is `known` keeps it, and one that is `USED` is in none."""
        folds = rng.permutation(log.episodes) % count
        if known is not None:
            folds = np.where(known == NEW, folds, known)
        if not np.isin(range(count), folds).all():
            raise ConfigurationError(
                f"The log's {log.episodes} episode(s) are too few for {count} folds. Use a longer "
                "log, or split a long record into more episodes."
            )
        return cls(log, folds, count)

    def episodes(
        self, member: int, offsets: Iterable[int], most_steps: int, among: Array | None = None
    ) -> Array:
        """Those of the folds that lie `offsets` after a member's, as far as memory allows."""
        is_in = np.isin((self.folds - member) % self.count, list(offsets)) & (self.folds != USED)
        found = self._order[(is_in if among is None else is_in & among)[self._order]]
        lengths = np.diff(self.log.bounds)[found]
        most_steps = min(most_steps, _MOST_NUMBERS // self.log.spaces.require_discrete_actions())
        return np.sort(found[lengths.cumsum() - lengths < most_steps])

    @cached_property
    def _steps(self) -> list[Array]:
        return [self.log.steps_of(np.flatnonzero(self.folds == k)) for k in range(self.count)]

    def draw(self, rng: np.random.Generator, batches: int, size: int) -> Array:
        """The steps of some batches, each of which has an equal run from each fold."""
        runs = [rng.choice(steps, (batches, size // self.count)) for steps in self._steps]
        return np.hstack(runs).ravel()

    def batch(self, steps: Array) -> Transition:
        batch = self.log.batch(steps)
        if self.next_actions is None:
            return batch
        actions = np.arange(self.log.spaces.require_discrete_actions())
        return batch._replace(
            next_action_mask=torch.tensor(self.next_actions[steps, None] == actions)
        )

    @cached_property
    def stopping_batches(self) -> list[Transition]:
        """Laid out like any others, with as much of each fold as is quick to check."""
        spaces, rng = self.log.spaces, np.random.default_rng(0)
        width = max(spaces.observation_bytes // 4, spaces.require_discrete_actions())
        most = max(64, _MOST_NUMBERS // 2 // self.count // width)
        size = min(_MOST_STOPPING_STEPS, most, max(map(len, self._steps)))
        runs = np.array([np.resize(rng.permutation(steps), size) for steps in self._steps])
        parts = np.array_split(runs, -(-size // _STEPS_IN_THE_CACHE), axis=1)
        return [self.batch(part.ravel()) for part in parts]
