"""A stretch of experience, on its way from a source to a storage."""

from collections.abc import Sequence
from typing import Any, NamedTuple, Self

import numpy as np
import torch

from lightning_rl.types import Array, Policy

_UNUSED_CHANCE = np.random.default_rng(0)
GAPS = {"next_action_mask": True, "final_info": np.nan}
"""The fields that an env may give at some steps only, and what stands in at the others."""


def joined(
    name: str, parts: Sequence[Array | None], shapes: Sequence[tuple[int, ...]], axis: int = 0
) -> Array | None:
    """One field of several pieces. `shapes` are those of their rewards."""
    if (given := next((part for part in parts if part is not None), None)) is None:
        return None
    return np.concatenate(
        [
            np.full(shape + given.shape[len(shape) :], GAPS[name], given.dtype)
            if part is None
            else part
            for part, shape in zip(parts, shapes, strict=True)
        ],
        axis,
    )


class Steps(NamedTuple):
    """Consecutive steps of several envs. Each array is shaped `(steps, envs, ...)`.

    The fields from `next_observation` to `learnt_reward` are those of `envs.vector.Outcome`.
    """

    observation: Array
    action: Array
    next_observation: Array
    reward: Array
    terminated: Array
    truncated: Array
    life_lost: Array | None = None
    next_action_mask: Array | None = None
    final_info: Array | None = None
    learnt_reward: Array | None = None
    explored: Array | None = None
    """Whether the action was not the greedy one. N-step returns then end before it."""
    memory: Array | None = None
    """What an actor with memory had before the step."""

    @classmethod
    def stack(cls, rows: Sequence[tuple[Any, ...]]) -> Self:
        """From one tuple of fields for each vector step."""
        fields: list[Any] = []
        for name, column in zip(cls._fields, zip(*rows, strict=True), strict=False):
            if name not in GAPS:
                fields.append(None if column[0] is None else np.array(column))
            elif (given := next((row for row in column if row is not None), None)) is None:
                fields.append(None)
            else:
                gap = np.full_like(given, GAPS[name])
                fields.append(np.array([gap if row is None else row for row in column]))
        return cls(*fields)

    @classmethod
    def join(cls, pieces: Sequence[Self], axis: int = 0) -> Self:
        """One stretch after another, or along axis 1 side by side."""
        shapes = [piece.reward.shape for piece in pieces]
        columns = zip(cls._fields, zip(*pieces, strict=True), strict=True)
        fields: list[Any] = [joined(name, parts, shapes, axis) for name, parts in columns]
        return cls(*fields)

    def as_tensors(self) -> dict[str, torch.Tensor]:
        """For a side file."""
        return {k: torch.tensor(array) for k, array in self._asdict().items() if array is not None}

    @classmethod
    def from_tensors(cls, saved: dict[str, torch.Tensor]) -> Self:
        return cls(**{name: tensor.numpy().copy() for name, tensor in saved.items()})

    def between(self, start: int, stop: int) -> Self:
        fields: list[Any] = [None if array is None else array[start:stop] for array in self]
        return type(self)(*fields)

    def with_exploration(self, greedy: Policy | None, masks_before: Array | None) -> Self:
        """Compares each action with the greedy one, before any update has changed that.

        Without a `greedy` policy every action explores. An episode's first action is compared under
        the wrong mask, but no return reaches it from an earlier step.
        """
        if greedy is None:
            return self._replace(explored=np.ones(self.reward.shape, bool))
        if (masks := self.next_action_mask) is not None:
            first = np.ones_like(masks[0]) if masks_before is None else masks_before
            masks = np.concatenate([first, *masks[:-1]])
        elif masks_before is not None:
            masks = np.ones((self.reward.size, masks_before.shape[1]), bool)
            masks[: len(masks_before)] = masks_before
        observations = self.observation.reshape(-1, *self.observation.shape[2:])
        return self.compared_with(greedy(observations, _UNUSED_CHANCE, masks))

    def compared_with(self, greedy: Array) -> Self:
        """An action explores if it differs from the greedy one in any dimension."""
        differs = self.action != greedy.reshape(self.action.shape)
        if differs.ndim > 2:
            differs = differs.reshape(*self.reward.shape, -1).any(2)
        return self._replace(explored=differs)

    def for_learning(self, *, clip_rewards: bool) -> Self:
        """What the learner sees, as opposed to what is scored."""
        reward = self.reward if self.learnt_reward is None else self.learnt_reward
        reward = reward.clip(-1, 1) if clip_rewards else reward
        steps = self._replace(reward=reward, learnt_reward=None)
        if (mask := self.next_action_mask) is not None and self.truncated.any():
            # A time limit leaves a future, though the env may allow nothing once it is over.
            is_blank = self.truncated & ~self.terminated & ~mask.any(axis=-1)
            steps = steps._replace(next_action_mask=mask | is_blank[..., None])
        if self.life_lost is None:
            return steps
        return steps._replace(terminated=self.terminated | self.life_lost, life_lost=None)
