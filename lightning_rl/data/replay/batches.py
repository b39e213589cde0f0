"""Drawing training batches from a storage."""

import copy
from collections import deque
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from lightning_rl._utils import seams
from lightning_rl._utils.seams import State, Storage
from lightning_rl.types import Transition

Delivery = Callable[[Any, dict[Any, Any]], Any]
"""From what a buffer's `sample` returns, with its sampler's info, to the batch for the module."""


def with_weights(sample: Transition, info: dict[Any, Any]) -> Transition:
    """The default `Delivery`."""
    weight = info.get("priority_weight")
    if weight is None:
        return sample
    return sample._replace(weight=torch.as_tensor(weight, device=sample.reward.device))


def pinned(deliver: Delivery, sample: Any, info: dict[Any, Any]) -> Any:
    """The batch in page-locked memory, from which a copy to the GPU does not block."""

    def pin(column: Any) -> Any:
        return column.pin_memory() if column is not None and column.is_cpu else column

    batch = deliver(sample, info)
    return Transition._make(map(pin, batch)) if isinstance(batch, Transition) else batch.apply(pin)


class Replay:
    """A storage, and the batches drawn from it but not yet used.

    Args:
        batch_size: Transitions in a batch; `None` makes each batch the whole buffer.
        batches_per_draw: Above 1, one sample serves several updates. It must be a `Transition`.
    """

    def __init__(
        self,
        storage: Storage,
        batch_size: int | None,
        seed: int,
        deliver: Delivery = with_weights,
        batches_per_draw: int = 1,
    ) -> None:
        self.storage, self.buffer = seams.require(storage, Storage, "Replay"), storage.buffer
        self._batch_size, self._batches_per_draw = batch_size, batches_per_draw
        self._deliver = deliver
        device = getattr(self.buffer.storage, "device", None)
        self._generator = torch.Generator("cpu" if device in (None, "auto") else device)
        self.buffer.set_rng(self._generator.manual_seed(seed))
        self._drawn: deque[Any] = deque()
        self._awaiting_priorities: Any = None

    def next_batch(self, *, batches_left_in_round: int) -> Any:
        if not self._drawn:
            self._drawn.extend(self._draw(min(batches_left_in_round, self._batches_per_draw)))
        return self._drawn.popleft()

    def _draw(self, batches: int) -> Sequence[Any]:
        if (size := self._batch_size) is None:
            return [self._deliver(self.buffer[:], {})] * batches
        sample, info = self.buffer.sample(batches * size, return_info=True)
        self._awaiting_priorities = info["index"] if "priority_weight" in info else None
        batch = self._deliver(sample, info)
        if batches == 1:
            return [batch]
        parts = [[None] * batches if column is None else column.split(size) for column in batch]
        return list(map(Transition._make, zip(*parts, strict=True)))

    def settle_priorities(self, errors: Tensor | None) -> None:
        """Tell the buffer the errors of the latest batch, before a new step takes a place in it."""
        index, self._awaiting_priorities = self._awaiting_priorities, None
        if index is not None and errors is not None:
            self.buffer.update_priority(index, errors)

    def state_dict(self) -> State:
        return {
            **self.storage.state_dict(),
            "generator": self._generator.get_state(),
            "sampler": self.buffer.sampler.state_dict(),
            "drawn": [list(batch) for batch in self._drawn],
        }

    def load_state_dict(self, state: State) -> None:
        """Go on exactly, or with what fits if the buffer's size has changed."""
        if not self.storage.load_state_dict(state):
            self.storage.take_share(state, 0, 1)
            return
        self.buffer.sampler.load_state_dict(copy.deepcopy(state["sampler"]))  # Not mapped
        self._generator.set_state(state["generator"].clone())
        self._drawn = deque(
            Transition(*(None if column is None else column.clone() for column in batch))
            for batch in state["drawn"]
        )
