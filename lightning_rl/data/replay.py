"""Feeding a TorchRL replay buffer with steps, and drawing training batches from it."""

import math
import shutil
from collections import deque
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from tensordict import TensorDict
from torchrl.data import ReplayBuffer
from torchrl.data.replay_buffers import Sampler

from lightning_rl.data.steps import Steps
from lightning_rl.data.storage import BOOKKEEPING_BYTES_PER_STEP, StepStorage, StepWriter
from lightning_rl.errors import ConfigurationError
from lightning_rl.memory import free_memory, gigabytes
from lightning_rl.spaces import Spaces
from lightning_rl.types import Transition

# One `sample` call serves several updates, but no more than stays in the processor's cache.
_BYTES_PER_SAMPLE_CALL = 4_000_000
_STORED_FIELDS = Transition._fields[: Transition._fields.index("weight")]


class Replay:
    """A replay buffer, and the batches drawn from it but not yet used.

    Args:
        storage: Forms the transitions. It is the buffer's storage unless `own_buffer` is given.
        own_buffer: The user's buffer, which is extended with whole transitions as flat TensorDicts.
        batch_size: Transitions in a batch; `None` makes each batch the whole buffer.
        sampler: Draws from `storage`. By default uniformly.
    """

    def __init__(
        self,
        storage: StepStorage,
        own_buffer: ReplayBuffer | None,
        *,
        batch_size: int | None,
        spaces: Spaces,
        seed: int,
        sampler: Sampler | None = None,
    ) -> None:
        self.storage, self._batch_size = storage, batch_size
        self._is_own = own_buffer is not None
        if own_buffer is None:
            if sampler is not None:
                sampler._empty()  # It may have served an earlier fit.
            self.buffer = ReplayBuffer(
                storage=storage, sampler=sampler, writer=StepWriter(), collate_fn=_as_is
            )
        else:
            self.buffer = own_buffer
        device = getattr(self.buffer.storage, "device", None)
        self._generator = torch.Generator("cpu" if device in (None, "auto") else device)
        self.buffer.set_rng(self._generator.manual_seed(seed))
        self._drawn: deque[Transition] = deque()
        observation_bytes = math.prod(spaces.observation_shape) * spaces.observation_dtype.itemsize
        batch_bytes = 2 * observation_bytes * (batch_size or 1)
        # Another sampler may shape a batch as a whole, or learn from the one before.
        is_uniform = own_buffer is None and sampler is None
        self._most_batches = max(1, _BYTES_PER_SAMPLE_CALL // batch_bytes) if is_uniform else 1

    def add(self, steps: Steps) -> None:
        if not self._is_own:
            self.buffer.extend(steps)
            return
        rows = self.storage.max_size // self.storage.num_envs
        for start in range(0, len(steps.reward), rows):
            if len(completed := self.storage.append(steps.between(start, start + rows))):
                self._extend_own(self.storage.get(completed)._asdict())

    def _extend_own(self, columns: Any) -> None:
        stored = {name: columns[name] for name in _STORED_FIELDS if columns.get(name) is not None}
        self.buffer.extend(TensorDict(stored, batch_size=[len(stored["reward"])]))

    def next_batch(self, *, batches_left_in_round: int) -> Transition:
        if not self._drawn:
            if self._batch_size is None:
                whole = _as_transition(self.buffer[:], {})
                self._drawn.extend([whole] * batches_left_in_round)
            else:
                self._draw(self._batch_size, batches_left_in_round)
        return self._drawn.popleft()

    def _draw(self, batch_size: int, batches: int) -> None:
        batches = min(batches, self._most_batches)
        sample = _as_transition(*self.buffer.sample(batches * batch_size, return_info=True))
        if batches == 1:
            self._drawn.append(sample)
        else:
            parts = [[None] * batches if c is None else c.split(batch_size) for c in sample]
            self._drawn.extend(map(Transition._make, zip(*parts, strict=True)))

    @property
    def fill(self) -> float:
        return float(len(self.buffer) / self.buffer.storage.max_size)

    def state_dict(self) -> dict[str, Any]:
        state = {
            "storage": self.storage.state_dict(),
            "generator": self._generator.get_state(),
            "sampler": self.buffer.sampler.state_dict(),
            "drawn": [list(batch) for batch in self._drawn],
        }
        if self._is_own and len(self.buffer):
            # Not its `state_dict`, which holds the whole capacity and TensorDicts.
            stored = self.buffer.storage[: len(self.buffer)]
            stored = TensorDict.maybe_dense_stack(stored) if isinstance(stored, list) else stored
            state["transitions"] = {
                name: torch.from_numpy(column.cpu().numpy()) for name, column in stored.items()
            }
            state["capacity"] = int(self.buffer.storage.max_size)
            state["writer"] = self.buffer.writer.state_dict()
        return state

    def fits_exactly(self, state: dict[str, Any]) -> bool:
        capacity = self.buffer.storage.max_size if self._is_own else None
        return bool(
            state["storage"]["layout"] == self.storage.layout and state.get("capacity") == capacity
        )

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.storage.load_state_dict(state["storage"])
        if self._is_own:
            self.buffer.empty()
            self._extend_own(state["transitions"])
            self.buffer.writer.load_state_dict(state["writer"])
        self.buffer.sampler.load_state_dict(state["sampler"])
        self._generator.set_state(state["generator"].clone())
        self._drawn = deque(
            Transition(*(None if column is None else column.clone() for column in batch))  # type: ignore[arg-type]
            for batch in state["drawn"]
        )

    def take_share(self, states: Sequence[dict[str, Any]], share: int, shares: int) -> None:
        """Add one of `shares` equal parts of the saved buffers, whatever their number and size."""
        for state in states:
            if "transitions" in state:
                columns = state["transitions"]
                count = len(columns["reward"])
                by_age = torch.arange(count).roll(-state["writer"].get("_cursor", 0))
                mine = by_age[share::shares][-self.buffer.storage.max_size :]
                if len(mine):
                    self._extend_own({name: column[mine] for name, column in columns.items()})
                continue
            saved = StepStorage.reader(state["storage"])
            rows = saved.stored_rows
            mine_rows = rows[len(rows) * share // shares : len(rows) * (share + 1) // shares]
            for steps in saved.steps(mine_rows):
                self.add(steps)
            self.storage.interrupt()


def _as_is(batch: Transition) -> Transition:
    return batch


def _as_transition(sample: Any, info: dict[str, Any]) -> Transition:
    if not isinstance(sample, Transition):
        sample = Transition(*(sample.get(name, None) for name in _STORED_FIELDS))
        if "index" in info:
            sample = sample._replace(index=torch.as_tensor(info["index"]))
    if (weight := info.get("priority_weight")) is not None:
        sample = sample._replace(weight=torch.as_tensor(weight))
    return sample


def require_room_for_replay(
    buffer_size: int,
    spaces: Spaces,
    frame_stack: int,
    *,
    directory: Path | None,
    device: torch.device,
    ranks_on_node: int = 1,
) -> None:
    """Refuse a buffer that would run out of room once full."""
    frame = math.prod(spaces.observation_shape) * np.dtype(spaces.observation_dtype).itemsize
    needed = buffer_size * (frame // frame_stack + BOOKKEEPING_BYTES_PER_STEP)
    if directory is not None:
        existing = next(
            path for path in (directory, *directory.absolute().parents) if path.exists()
        )
        free, place, mend = shutil.disk_usage(existing).free, f" in {directory}", "free some disk"
    elif device.type == "cuda":
        free, place = torch.cuda.mem_get_info(device)[0], f" on {device}"
        mend, ranks_on_node = "keep the buffer in RAM (data.buffer_on_device=false)", 1
    else:
        free, place, mend = free_memory(), "", "keep the buffer on disk (data.buffer_dir=...)"
    if needed * ranks_on_node > free:
        ranks = f" on each of {ranks_on_node} ranks" if ranks_on_node > 1 else ""
        raise ConfigurationError(
            f"The replay buffer needs {gigabytes(needed * ranks_on_node)} (buffer_size="
            f"{buffer_size}{ranks}) but {gigabytes(free)} are free{place}.\n"
            f"Lower data.buffer_size or {mend}."
        )
