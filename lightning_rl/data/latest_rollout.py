"""The `Feed` of `RolloutDataModule`: each rollout serves a few epochs, and is then dropped."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor

from lightning_rl._utils.seams import State
from lightning_rl.steps import Steps
from lightning_rl.types import Rollout, Targets


class LearnsFromRollouts(Protocol):
    @property
    def device(self) -> Any: ...

    def learning_targets(self, rollout: Rollout) -> Tensor:
        """One for each step. Every rank calls this once a rollout, before its first update."""


@dataclass
class LatestRollout:
    module: LearnsFromRollouts
    minibatches: int
    clip_rewards: bool
    rng: np.random.Generator
    updates: int
    rows_for_a_batch: int = 0
    _pieces: list[Steps] = field(default_factory=list)
    _samples: Targets | None = None
    _to_come: list[Tensor] = field(default_factory=list)
    """The indices of each of the round's remaining batches."""
    is_empty: bool = True
    """Whether a resumed round could lack its samples."""

    def settle(self) -> None:
        pass

    def add(self, steps: Steps, *, is_random: bool) -> None:
        self.is_empty = False
        self._pieces.append(steps.for_learning(clip_rewards=self.clip_rewards))

    def interrupt(self) -> None:
        if self._pieces:
            truncated = self._pieces[-1].truncated.copy()
            truncated[-1] = True
            self._pieces[-1] = self._pieces[-1]._replace(truncated=truncated)

    def next_batch(self, batches_left_in_round: int, progress: float) -> Targets:
        if self._pieces:
            self._samples = self._with_targets(Steps.join(self._pieces))
            self._pieces, self._to_come = [], self._shuffled(len(self._samples.action))
        assert self._samples is not None
        index = self._to_come.pop().to(self.module.device)
        return Targets._make(c if c is None else c.to(index.device)[index] for c in self._samples)

    def _with_targets(self, steps: Steps) -> Targets:
        """A sample is one step, or with memory the whole sequence of one env."""
        columns = (_as_tensor(getattr(steps, name)) for name in Rollout._fields)
        rollout = Rollout._make(c if c is None else c.to(self.module.device) for c in columns)
        kept = rollout.observation, rollout.action, self.module.learning_targets(rollout)
        if rollout.memory is None:
            return Targets(*(column.flatten(0, 1) for column in kept))
        return Targets(*(column.transpose(0, 1) for column in (*kept, rollout.memory)))

    def _shuffled(self, samples: int) -> list[Tensor]:
        size = max(samples, self.minibatches)  # With too few samples, some come twice an epoch.
        epochs = self.updates // self.minibatches
        orders = (np.resize(self.rng.permutation(samples), size) for _ in range(epochs))
        return [b for order in orders for b in torch.tensor(order).tensor_split(self.minibatches)]

    def scalars(self) -> dict[str, float]:
        return {}

    def state_dict(self) -> State:
        return {
            "rollout": {
                "pieces": [[*map(_as_tensor, piece)] for piece in self._pieces],
                "samples": [*self._samples] if self._samples and self._to_come else None,
                "to_come": [*self._to_come],
                "rng": self.rng.bit_generator.state,
            }
        }

    def restore(self, states: Sequence[State], rank: int, ranks: int) -> None:
        if len(states) != ranks:
            return
        state, self.is_empty = states[rank]["rollout"], False
        self._pieces = [
            Steps._make(c if c is None else c.numpy().copy() for c in piece)
            for piece in state["pieces"]
        ]
        if state["samples"] is not None:
            self._samples = Targets._make(c if c is None else c.clone() for c in state["samples"])
        self._to_come = [index.clone() for index in state["to_come"]]
        self.rng.bit_generator.state = state["rng"]


def _as_tensor(array: Any) -> Any:
    return None if array is None else torch.from_numpy(array)
