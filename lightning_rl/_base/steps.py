"""A stretch of experience, on its way from a source to a storage."""

from collections.abc import Sequence
from typing import Any, NamedTuple, Self

import numpy as np

from lightning_rl.types import Array


class Steps(NamedTuple):
    """Consecutive steps of several envs. Each array is shaped `(steps, envs, ...)`.

    The fields after `action` are those of `lightning_rl.envs.vector.Outcome`.
    """

    observation: Array
    action: Array
    next_observation: Array
    reward: Array
    terminated: Array
    truncated: Array
    life_lost: Array | None = None
    next_action_mask: Array | None = None

    @classmethod
    def stack(cls, rows: Sequence[tuple[Any, ...]]) -> Self:
        """From one tuple of fields for each vector step."""
        *columns, masks = zip(*rows, strict=True)
        fields: list[Any] = [None if column[0] is None else np.array(column) for column in columns]
        if masks[-1] is not None:
            # An env may give its first mask some way into an episode.
            fields.append(np.array([np.ones_like(masks[-1]) if m is None else m for m in masks]))
        return cls(*fields)

    @classmethod
    def join(cls, pieces: Sequence[Self]) -> Self:
        """One stretch after another."""
        *columns, masks = zip(*pieces, strict=True)
        fields: list[Any] = [None if c[0] is None else np.concatenate(c) for c in columns]
        if (given := next((mask for mask in masks if mask is not None), None)) is not None:
            shapes = [(len(piece.reward), *given.shape[1:]) for piece in pieces]
            pairs = zip(masks, shapes, strict=True)
            fields.append(np.concatenate([np.ones(s, bool) if m is None else m for m, s in pairs]))
        return cls(*fields)

    def between(self, start: int, stop: int) -> Self:
        fields: list[Any] = [None if array is None else array[start:stop] for array in self]
        return type(self)(*fields)

    def for_learning(self, *, clip_rewards: bool) -> Self:
        """What the learner sees, as opposed to what is scored."""
        steps = self._replace(reward=self.reward.clip(-1, 1)) if clip_rewards else self
        if (mask := self.next_action_mask) is not None and self.truncated.any():
            # A time limit leaves a future, though the env may allow nothing once it is over.
            is_blank = self.truncated & ~self.terminated & ~mask.any(axis=-1)
            steps = steps._replace(next_action_mask=mask | is_blank[..., None])
        if self.life_lost is None:
            return steps
        return steps._replace(terminated=self.terminated | self.life_lost, life_lost=None)
