"""How often the ranks vote, and the counting."""

import time
from collections.abc import Sequence

from lightning.pytorch import Trainer

from lightning_rl._lightning.collectives import sum_over_ranks

_MOST_UPDATES = 64
_MOST_SECONDS = 3.0


class Ballot:
    """A vote comes every 64 updates, or sooner where those would take more than a few seconds.

    Args:
        signals: Those that may be voted for. Of several, the first wins.
    """

    def __init__(self, trainer: Trainer, signals: Sequence[int]) -> None:
        self._trainer, self._signals = trainer, signals
        self._interval, self._updates, self._since = 1, -1, time.monotonic()

    @property
    def is_sparse(self) -> bool:
        return self._interval > 1

    def is_due(self) -> bool:
        """To be asked once between any two updates."""
        self._updates += 1
        return self._updates >= self._interval or not self.is_sparse

    def count(self, number: int, flags: Sequence[bool], *, paces: bool) -> tuple[int, list[bool]]:
        """The signal that any rank has had, and whether any has raised each flag."""
        if (ranks := self._trainer.world_size) == 1:
            return number, list(flags)
        now, had = time.monotonic(), [number == each for each in self._signals]
        seconds, *votes = sum_over_ranks(self._trainer, [now - self._since, *had, *flags])
        if paces:
            affordable = int(_MOST_SECONDS * self._updates * ranks / max(seconds, 1e-9))
            self._interval = min(max(1, affordable), _MOST_UPDATES)
            self._updates, self._since = 0, now
        number = next((each for each, yes in zip(self._signals, votes, strict=False) if yes), 0)
        return number, [bool(yes) for yes in votes[len(had) :]]
