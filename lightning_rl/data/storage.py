"""The default replay storage: steps go in, n-step transitions come out."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
from tensordict import TensorDictBase
from torch import Tensor
from torchrl.data import Storage, Writer

from lightning_rl import checkpoints
from lightning_rl.data.frames import FrameRing
from lightning_rl.data.steps import Steps
from lightning_rl.errors import CheckpointError
from lightning_rl.types import Array, Transition

BOOKKEEPING_BYTES_PER_STEP = 32
"""An upper bound on what is stored beside a step's frame, for one discrete action."""


class StepStorage(Storage):  # type: ignore[misc]
    """Stores each frame once, and rebuilds stacks and n-step returns when sampled.

    No stock TorchRL recipe does that and stays right at the ends of episodes. A transition can be
    sampled once its `n_step` steps are all in, so every index below `len(storage)` is whole and
    any TorchRL sampler will do. Write to it through `StepWriter`.

    Args:
        max_size: The number of transitions kept; the oldest leave first.
        num_envs: The number of envs whose steps arrive side by side.
        n_step: Rewards summed in a transition, unless the episode ends sooner.
        gamma: The discount per step.
        frame_stack: Above 1, an observation is this many latest frames along its first axis.
        directory: Where to keep the frames as a memory-mapped file. By default they are in RAM.
        device: The device that holds the frames and receives the samples.
    """

    def __init__(
        self,
        max_size: int,
        *,
        num_envs: int = 1,
        n_step: int = 1,
        gamma: float = 0.99,
        frame_stack: int = 1,
        directory: str | Path | None = None,
        device: str | torch.device = "cpu",
    ) -> None:
        super().__init__(max_size, compilable=True)  # Otherwise it takes inter-process locks.
        self.num_envs, self.n_step, self.frame_stack = num_envs, n_step, frame_stack
        self._directory = None if directory is None else Path(directory)
        self._device = torch.device(device)
        self.gamma = gamma
        # Beyond the transitions: the steps that the newest await, and the frames the oldest need.
        self._rows = -(-max_size // num_envs) + (n_step - 1) + frame_stack
        self._size = self._rows * num_envs
        self._empty()

    def _empty(self) -> None:
        self._steps_written = 0
        self._columns: dict[str, Array] = {}

    @property
    def transitions_written(self) -> int:
        return max(0, self._steps_written - (self.n_step - 1) * self.num_envs)

    def __len__(self) -> int:
        return min(self.transitions_written, int(self.max_size))

    def append(self, steps: Steps) -> Array:
        """Store the steps, and return the indices of the transitions that they complete."""
        before, start, count = self.transitions_written, 0, len(steps.reward)
        while start < count:
            room = self._rows - self._steps_written // self.num_envs % self._rows
            self._write(
                steps if count <= room and not start else steps.between(start, start + room)
            )
            start += room
        after = self.transitions_written
        return np.arange(max(before, after - self.max_size), after) % int(self.max_size)

    def _write(self, steps: Steps) -> None:
        ended = steps.terminated | steps.truncated
        values = {"action": steps.action, "reward": steps.reward, "terminated": steps.terminated}
        values["ended"] = ended
        if steps.next_action_mask is not None:
            values["next_action_mask"] = steps.next_action_mask
        first = self._steps_written % self._size
        if self._steps_written:
            ended_before = self._latest_ended()[None]
        else:
            ended_before = np.ones((1, self.num_envs), bool)
            self._frames = self._new_ring(steps.observation[0])
        after_end = np.concatenate([ended_before, ended[:-1]])
        self._frames.append(steps.observation, steps.next_observation, after_end)
        for name, value in values.items():
            flat = value.reshape(ended.size, *value.shape[2:])
            self._column(name, flat)[first : first + ended.size] = flat
        self._steps_written += ended.size

    def _new_ring(self, example: Array) -> FrameRing:
        return FrameRing(
            example, self._rows, self.frame_stack, directory=self._directory, device=self._device
        )

    def _column(self, name: str, example: Array) -> Array:
        if name not in self._columns:
            dtype = np.float32 if example.dtype.kind == "f" else example.dtype
            fill = np.ones if name == "next_action_mask" else np.zeros
            self._columns[name] = fill((self._size, *example.shape[1:]), dtype)
        return self._columns[name]

    def _latest_ended(self) -> Array:
        first = (self._steps_written - self.num_envs) % self._size
        return self._columns["ended"][first : first + self.num_envs]

    def interrupt(self) -> None:
        """Treat the running episodes as cut off, because the next steps start new ones."""
        if self._steps_written:
            self._latest_ended()[:] = True

    def get(self, index: Any) -> Transition:
        if isinstance(index, slice):
            index = np.arange(*index.indices(len(self)))
        index = index.numpy() if isinstance(index, Tensor) else np.asarray(index)
        if index.ndim == 0:
            batch = self.get(index[None])
            return Transition(*(None if column is None else column[0] for column in batch))  # type: ignore[arg-type]
        if len(index) and not 0 <= index.min() <= index.max() < len(self):
            raise IndexError(f"The storage holds transitions 0 to {len(self) - 1}.")
        newest = self.transitions_written - 1
        first = (newest - (newest - index) % self.max_size) % self._size
        return self._transitions(first, self.n_step, index)

    def realised_returns(self, horizon: int, count: int) -> Transition | None:
        """Of the latest `count` steps that are `horizon` steps old, those with a whole return.

        `reward` is then that return, discounted. Steps whose episode was cut off are left out.
        """
        stop = self._steps_written - (horizon - 1) * self.num_envs
        numbers = np.arange(max(stop - count, self.transitions_written - len(self)), stop)
        first = numbers % self._size
        if len(first):
            discount = self._transitions(first, horizon, first).discount
            assert discount is not None
            first = first[discount.cpu().numpy() <= np.float32(self.gamma**horizon) * (1 + 1e-5)]
        return self._transitions(first, horizon, first) if len(first) else None

    def _transitions(self, first: Array, n_step: int, index: Array) -> Transition:
        columns = self._columns
        if n_step == 1:
            last, reward, discount = first, columns["reward"][first], np.array(self.gamma)
        else:
            ahead = np.arange(n_step)[:, None]
            window = (first + ahead * self.num_envs) % self._size
            counts = np.ones(window.shape, bool)
            np.logical_and.accumulate(~columns["ended"][window[:-1]], out=counts[1:])
            length, powers = counts.sum(axis=0), self.gamma ** np.arange(n_step + 1.0)
            # Not a matrix product: BLAS would make the sum's last bit depend on the batch.
            terms = np.where(counts, columns["reward"][window], 0) * powers[:-1, None]
            last = (first + (length - 1) * self.num_envs) % self._size
            reward, discount = terms.sum(axis=0).astype(np.float32), powers[length]

        terminated, mask = columns["terminated"][last], columns.get("next_action_mask")
        observation, next_observation = self._frames.observations(first, last)
        return Transition(
            observation,
            self._tensor(columns["action"][first]),
            self._tensor(reward),
            next_observation,
            self._tensor(terminated),
            self._tensor((discount * ~terminated).astype(np.float32)),
            None if mask is None else self._tensor(mask[last]),
            None,
            self._tensor(index),
        )

    def _tensor(self, array: Array) -> Tensor:
        tensor = torch.from_numpy(array)
        return tensor if self._device.type == "cpu" else tensor.to(self._device, non_blocking=True)

    def set(self, cursor: Any, data: Any, *, set_cursor: bool = True) -> None:
        raise TypeError("Transitions share frames, so none can be set alone. Use StepWriter.")

    def contains(self, item: Any) -> bool:
        return isinstance(item, int) and 0 <= item < len(self)

    @property
    def layout(self) -> dict[str, int]:
        """The arguments that must be equal for one storage to load another's state."""
        return {
            name: getattr(self, name) for name in ("max_size", "num_envs", "n_step", "frame_stack")
        }

    def state_dict(self) -> dict[str, Any]:
        """The filled part only, as views: nothing large is copied."""
        filled = min(self._steps_written, self._size)
        return {
            "layout": self.layout,
            "steps_written": self._steps_written,
            "columns": {k: torch.from_numpy(v[:filled]) for k, v in self._columns.items()},
            "frames": self._frames.state_dict() if filled else None,
        }

    def load_state_dict(self, state_dict: dict[str, Any], *, adopt: bool = False) -> None:
        if state_dict["layout"] != self.layout:
            raise CheckpointError(
                f"The saved replay has the layout {state_dict['layout']}, not {self.layout}. "
                "Build the storage with the saved arguments."
            )
        self._empty()
        self._steps_written = state_dict["steps_written"]
        for name, saved in state_dict["columns"].items():
            self._column(name, saved.numpy())[: len(saved)] = saved.numpy()
        if (frames := state_dict["frames"]) is not None:
            self._frames = self._new_ring(frames["latest"].numpy())
            self._frames.load_state_dict(frames, adopt=adopt)

    def dumps(self, path: str | Path) -> None:
        checkpoints.write_file(self.state_dict(), Path(path) / "steps.pt")

    def loads(self, path: str | Path) -> None:
        self.load_state_dict(checkpoints.read_file(Path(path) / "steps.pt"))

    @classmethod
    def reader(cls, state_dict: dict[str, Any]) -> Self:
        """A saved storage, to be read in place with `steps`."""
        storage = cls(**state_dict["layout"])
        storage.load_state_dict(state_dict, adopt=True)
        return storage

    @property
    def stored_rows(self) -> range:
        """The numbers of the vector steps that `steps` can give back."""
        oldest = self.transitions_written - len(self)
        return range(oldest // self.num_envs, self._steps_written // self.num_envs)

    def steps(self, rows: range, rows_at_once: int = 64) -> Iterator[Steps]:
        """The stored steps as they were appended, oldest first."""
        for start in rows[::rows_at_once]:
            stop = min(start + rows_at_once, rows.stop)
            place = np.arange(start * self.num_envs, stop * self.num_envs) % self._size
            fields = {name: column[place] for name, column in self._columns.items()}
            fields["truncated"] = fields.pop("ended") & ~fields["terminated"]
            before, after = self._frames.observations(place, place)
            fields |= {"observation": before.cpu().numpy(), "next_observation": after.cpu().numpy()}
            shape = (stop - start, self.num_envs)
            yield Steps(**{k: v.reshape(*shape, *v.shape[1:]) for k, v in fields.items()})


class StepWriter(Writer):  # type: ignore[misc]
    """Appends a collector's batches to a `StepStorage`, which holds all the state there is."""

    def extend(self, data: Steps | TensorDictBase) -> Tensor:
        steps = data if isinstance(data, Steps) else Steps.from_tensordict(data)
        return torch.from_numpy(self._storage.append(steps))

    def add(self, data: Any) -> int:
        raise TypeError("A StepStorage takes batches shaped (envs, steps). Use extend.")

    @property
    def _write_count(self) -> int:
        return int(self._storage.transitions_written)

    def _empty(self, empty_write_count: bool = True) -> None:
        pass

    def dumps(self, path: Any) -> None:
        pass

    def loads(self, path: Any) -> None:
        pass

    def state_dict(self) -> dict[str, Any]:
        return {}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        pass
