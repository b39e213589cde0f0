"""Adding steps to a storage, and drawing batches from it."""

import copy
from collections import deque
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torchrl.data import ReplayBuffer
from torchrl.data.replay_buffers import Sampler

from lightning_rl._torchrl.interfaces import StepWriter, samples_plainly
from lightning_rl.data.replay.priorities import PrioritySampler
from lightning_rl.data.replay.storage import StepStorage
from lightning_rl.steps import Steps
from lightning_rl.types import State, Transition


class Replay:
    """A `StepStorage` in a TorchRL replay buffer, and the batches drawn from it but not yet used.

    Args:
        batch_size: Transitions in a batch; `None` makes each batch the whole buffer.
        batches_per_draw: Above 1, one uniform sample serves several updates.
        pins: Whether batches go to page-locked memory, from which a copy to a GPU does not block.
    """

    def __init__(
        self,
        storage: StepStorage,
        batch_size: int | None,
        seed: int,
        sampler: Sampler | None = None,
        *,
        batches_per_draw: int = 1,
        pins: bool = False,
    ) -> None:
        self.storage, self._batch_size = storage, batch_size
        self.buffer = self._buffer_with(sampler)
        self._batches_per_draw, self._pins = batches_per_draw, pins
        device = getattr(self.buffer.storage, "device", None)
        self._generator = torch.Generator("cpu" if device in (None, "auto") else device)
        self.buffer.set_rng(self._generator.manual_seed(seed))
        self._drawn: deque[Any] = deque()
        self._awaiting_priorities: Any = None
        self.given_rows = 0
        """The first rows, if they are of a log that every fit adds for itself."""

    def _buffer_with(self, sampler: Sampler | None) -> ReplayBuffer:
        # Only such a sampler needs the size, and a buffer that has one warns of any other.
        size = self._batch_size if getattr(sampler, "drop_last", False) else None
        parts = {"storage": self.storage, "sampler": sampler, "writer": StepWriter()}
        buffer = ReplayBuffer(**parts, collate_fn=_as_is, batch_size=size)
        buffer.empty()  # The sampler may have served an earlier fit.
        return buffer

    def add(self, steps: Steps) -> None:
        self.buffer.sampler.extend(torch.from_numpy(self.storage.append(steps)))

    def sample(self, batches_left_in_round: int = 1, progress: float = 0.0) -> Any:
        """`progress` is the share of the budget that is spent."""
        if not self._drawn:
            if isinstance(self.buffer.sampler, PrioritySampler):
                self.buffer.sampler.progress = progress
            self._drawn.extend(self._draw(min(batches_left_in_round, self._batches_per_draw)))
        return self._drawn.popleft()

    def _draw(self, batches: int) -> Sequence[Any]:
        info: dict[Any, Any]
        if (size := self._batch_size) is None:
            sample, info = self.buffer[:], {}
        elif samples_plainly(self.buffer):  # The same draw, without TorchRL's layers of calls.
            index = torch.randint(len(self.storage), (batches * size,), generator=self._generator)
            sample, info = self.storage.transitions(index.numpy()), {}
        else:
            sample, info = self.buffer.sample(batches * size, return_info=True)
        self._awaiting_priorities = info["index"] if "priority_weight" in info else None
        batch = self._batch_from(sample, info)
        if self._pins:
            is_ours = isinstance(batch, Transition)
            batch = Transition._make(map(_pinned, batch)) if is_ours else batch.apply(_pinned)
        if size is None or batches == 1:
            return [batch] * batches
        parts = [[None] * batches if column is None else column.split(size) for column in batch]
        return list(map(Transition._make, zip(*parts, strict=True)))

    def _batch_from(self, sample: Any, info: dict[Any, Any]) -> Any:
        if (weight := info.get("priority_weight")) is None:
            return sample
        return sample._replace(weight=torch.as_tensor(weight, device=sample.reward.device))

    def update_priorities(self, errors: Tensor | None) -> None:
        """Tell the buffer the errors of the latest batch, before a new step takes a place in it."""
        index, self._awaiting_priorities = self._awaiting_priorities, None
        if index is not None and errors is not None:
            self.buffer.update_priority(index, errors)

    @property
    def is_empty(self) -> bool:
        return len(self.buffer) == 0

    def interrupt(self) -> None:
        """The next steps are of new episodes."""
        self.storage.interrupt()

    # Saving and resuming

    def state_dict(self) -> State:
        draws = {"generator": self._generator.get_state(), "drawn": [*map(list, self._drawn)]}
        sampler = self.buffer.sampler.state_dict()
        return {"replay": {**self._stored_state(), **draws, "sampler": sampler}}

    def restore(self, states: Sequence[State], rank: int, ranks: int) -> None:
        """From the states of all saved ranks: exactly, or with what fits if a size has changed."""
        saved = [state["replay"] for state in states]
        if len(saved) != ranks:
            for each in saved:
                self._take_share(each, rank, ranks)
        elif not self._load_stored(mine := saved[rank]):
            self._take_share(mine, 0, 1)
        else:
            self.buffer.sampler.load_state_dict(copy.deepcopy(mine["sampler"]))  # Not mapped
            self._generator.set_state(mine["generator"].clone())
            self._drawn = deque(
                Transition(*(c if c is None else c.clone() for c in batch))  # type: ignore[arg-type]
                for batch in mine["drawn"]
            )

    def _stored_state(self) -> State:
        return {"storage": self.storage.state_dict(), "given_rows": self.given_rows}

    def _load_stored(self, state: State) -> bool:
        """Returns `False`, and loads nothing, if the saved storage had another size."""
        saved = state["storage"]["layout"]
        if saved["max_size"] != self.storage.max_size:
            return False
        self.storage.restack(saved["frame_stack"])
        self.storage.load_state_dict(state["storage"])
        return True

    def _take_share(self, state: State, share: int, shares: int) -> None:
        """Add one of `shares` equal parts of a saved storage of any size."""
        saved = StepStorage.reader(state["storage"])
        rows = saved.stored_rows
        rows = range(max(rows.start, state.get("given_rows", 0)), rows.stop)
        mine = rows[len(rows) * share // shares : len(rows) * (share + 1) // shares]
        for steps in saved.steps(mine, lanes=self.storage.num_envs):
            self.add(steps)
        self.interrupt()


def _as_is(batch: Any) -> Any:
    return batch


def _pinned(column: Any) -> Any:
    return column.pin_memory() if column is not None and column.is_cpu else column
