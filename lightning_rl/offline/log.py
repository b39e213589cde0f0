"""A whole log, in the storage that a replay uses."""

import zlib
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Self

import numpy as np
import torch
from scipy.signal import lfilter

from lightning_rl._utils.memory import RAM
from lightning_rl.data.replay.frames import OneHots
from lightning_rl.data.replay.storage import BOOKKEEPING_BYTES_PER_STEP, StepStorage
from lightning_rl.spaces import Spaces
from lightning_rl.steps import Steps
from lightning_rl.types import Array, Transition

_BYTES_PER_PIECE = 4_000_000


def pieces(count: int, spaces: Spaces, most: int = 8192) -> Iterator[slice]:
    """Runs of steps whose observations are small enough to be copied freely."""
    size = max(1, min(most, _BYTES_PER_PIECE // spaces.observation_bytes))
    return (slice(start, min(start + size, count)) for start in range(0, count, size))


def pieces_to_value(count: int, spaces: Spaces) -> Iterator[slice]:
    """Those whose Q-values are small enough too, and whose layers stay in the cache."""
    return pieces(count, spaces, min(1024, 200_000 // spaces.require_discrete_actions()))


@dataclass
class Log:
    """Episodes laid end to end. A step's index is its place in `storage`."""

    spaces: Spaces
    storage: StepStorage
    bounds: Array
    """The index of each episode's first step, and then the number of steps."""
    action_masks: Array | None = None
    """What was legal before each step."""
    propensities: Array | None = None
    """The probability with which each step's action was taken, if the log says."""
    proposed: Array | None = None
    """The actions that a column proposes before and after each step, shaped `(2, steps)`."""
    name: str = ""
    """That of its file or folder."""
    notes: list[str] = field(default_factory=list)
    """How the source was understood."""
    warnings: list[str] = field(default_factory=list)

    @classmethod
    def of(cls, spaces: Spaces, steps: Iterable[Steps], count: int, frame_stack: int = 1) -> Self:
        """From the `count` steps of a single env. An episode ends wherever one of them does."""
        codes = spaces.one_hots()
        one_hots = OneHots(spaces.observation_shape[0], codes) if codes else None
        stored = 4 * one_hots.packed_width if one_hots else spaces.observation_bytes // frame_stack
        needed = count * (stored + BOOKKEEPING_BYTES_PER_STEP)
        RAM.require_room(needed, "The log", f"{count:,} steps", "Use fewer of its episodes.")
        storage = StepStorage(count, frame_stack=frame_stack, one_hots=one_hots)
        for piece in steps:
            storage.append(piece.for_learning(clip_rewards=False))
        storage.interrupt()
        ends = np.flatnonzero(storage.columns["ended"][:count]) + 1
        return cls(spaces, storage, np.append(0, ends))

    def __len__(self) -> int:
        return len(self.storage)

    @property
    def episodes(self) -> int:
        return len(self.bounds) - 1

    def column(self, name: str) -> Array:
        """`action`, `reward`, `terminated`, or `ended` where the next step does not follow on."""
        return self.storage.columns[name][: len(self)]

    @property
    def labels(self) -> list[Any]:
        """Each action as the user knows it."""
        if self.spaces.table:
            return self.spaces.table.actions.labels
        actions = self.spaces.action_rows(np.arange(self.spaces.require_discrete_actions()))
        return [each.item() if each.ndim == 0 else str(each.tolist()) for each in actions]

    @property
    def is_cut(self) -> Array:
        """For each episode, whether it merely stops."""
        return ~self.column("terminated")[self.bounds[1:] - 1]

    @cached_property
    def looks_ahead(self) -> bool:
        """False for one-off decisions."""
        return not self.column("terminated").all()

    def stops_beyond_itself(self) -> bool:
        """Whether most episodes stop where some number of the observation is out of the range in
        which the log decides. What would follow there is then a guess."""
        if self.is_cut.mean() < 0.5:
            return False
        ends = [
            (seen.amin(0), seen.amax(0)) for seen in self._observations(np.arange(len(self)), 0)
        ]
        low, high = (
            torch.stack([low for low, _ in ends]).amin(0),
            torch.stack([high for _, high in ends]).amax(0),
        )
        stops = self._observations(self.bounds[1:][self.is_cut] - 1, 1)
        beyond = sum(((seen < low) | (seen > high)).sum(0) for seen in stops)
        return bool(torch.as_tensor(beyond).max() > self.episodes / 2)

    def _observations(self, steps: Array, side: int) -> Iterator[torch.Tensor]:
        for piece in pieces(len(steps), self.spaces):
            yield self.storage.observations(steps[piece], steps[piece])[side]

    def masks(self, index: Array, *, is_after: bool) -> Array | None:
        """What was legal before or after these steps."""
        if not is_after:
            return None if self.action_masks is None else self.action_masks[index]
        masks = self.storage.columns.get("next_action_mask")
        return None if masks is None else masks[index]

    def steps_of(self, episodes: Array) -> Array:
        lengths = np.diff(self.bounds)[episodes]
        before = lengths.cumsum() - lengths
        return np.repeat(self.bounds[episodes] - before, lengths) + np.arange(lengths.sum())

    def returns_to_go(self, gamma: float) -> Array:
        """The discounted sum of the rewards from each step to its episode's last."""
        sums = np.append(lfilter([1], [1, -gamma], self.column("reward")[::-1])[::-1], 0)
        stops = np.repeat(self.bounds[1:], np.diff(self.bounds))
        return sums[:-1] - gamma ** (stops - np.arange(len(self))) * sums[stops]

    def whole_returns(self, gamma: float) -> Array:
        """`returns_to_go`, with a rough guess of what each lacks if its episode merely stops."""
        horizon = 1 / max(1 - gamma * (1 - self.column("terminated").mean()), 1 / len(self))
        lengths = np.diff(self.bounds)
        steps_left = np.repeat(self.bounds[1:], lengths) - np.arange(len(self))
        tails = gamma**steps_left * self.column("reward").mean(dtype=float) * horizon
        return self.returns_to_go(gamma) + np.repeat(self.is_cut, lengths) * tails

    def transitions(self, index: Array) -> Transition:
        return self.storage.transitions(index)

    def batch(self, index: Array) -> Transition:
        batch = self.transitions(index)._replace(discount=None)  # That is the module's γ.
        if self.action_masks is None:
            return batch
        return batch._replace(action_mask=torch.from_numpy(self.action_masks[index]))

    @cached_property
    def fingerprint(self) -> int:
        """Tells a resume whether the log is still the same."""
        crc = zlib.crc32(self.bounds.tobytes())
        for piece in pieces(len(self), self.spaces):
            batch = self.batch(np.arange(piece.start, piece.stop))
            for part in batch:
                crc = crc if part is None else zlib.crc32(part.numpy().tobytes(), crc)
        return crc

    def summary(self, source: object) -> str:
        totals = np.add.reduceat(self.column("reward"), self.bounds[:-1], dtype=float)
        cut = int(self.is_cut.sum())
        lines = [
            f"{self.episodes - cut:,} episodes terminate, and {cut:,} merely stop.",
            f"An episode's rewards add up to {totals.mean():,.6g} on average, undiscounted.",
            *self.notes,
        ]
        head = f"Read {len(self):,} steps in {self.episodes:,} episodes from {source}."
        return "\n  ".join([head, *lines])
