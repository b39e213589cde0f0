"""The default replay storage: a ring of steps, from which batches are formed."""

import math
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from lightning_rl._torchrl.interfaces import StorageInterface
from lightning_rl._utils.files import local_folder
from lightning_rl._utils.memory import Place
from lightning_rl.data.replay.frames import FrameRing, OneHots
from lightning_rl.errors import CheckpointError
from lightning_rl.functional import n_step_return
from lightning_rl.steps import Steps
from lightning_rl.types import Array, Transition

BOOKKEEPING_BYTES_PER_STEP = 32
"""An upper bound on what is stored beside a step's frame, for one discrete action."""


class Window(NamedTuple):
    """Up to n consecutive steps of one episode, for each sample. Steps are named by place."""

    first: Array
    last: Array
    length: Array
    reward: Array
    discount: Array


class StepStorage(StorageInterface):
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
        one_hots: How to store the one-hot codes among the observations as indices.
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
        one_hots: OneHots | None = None,
    ) -> None:
        super().__init__(max_size)
        self.num_envs, self.n_step, self.gamma = num_envs, n_step, gamma
        folder = None if directory is None else local_folder(directory, "buffer_dir")
        self._device, self._one_hots = torch.device(device), one_hots
        self._place = Place(folder, self._device)
        self._step_bytes = 0
        self.staging = Path()
        """The folder through which a device's frames pass as they are saved."""
        self.lay_out: Callable[[Transition], Any] | None = None
        """If set, what `get` makes of a batch."""
        self.restack(frame_stack)

    def restack(self, frame_stack: int) -> None:
        """Empty the storage, and take observations as stacks of this many frames from now on."""
        self.frame_stack = frame_stack
        # Beyond the transitions: the steps that the newest await, and the frames the oldest need.
        self._rows = -(-self.max_size // self.num_envs) + (self.n_step - 1) + frame_stack
        self._size = self._rows * self.num_envs
        self._empty()

    def require_room(self, observation_bytes: int, ranks_on_node: int) -> None:
        """Refuse a storage that would run out of room once full."""
        self._place = self._place._replace(ranks_on_node=ranks_on_node)
        stored = 4 * self._one_hots.packed_width if self._one_hots else observation_bytes
        self._step_bytes = stored // self.frame_stack + BOOKKEEPING_BYTES_PER_STEP
        needed = self._size * self._step_bytes
        self._place.require_room_for_replay(needed, f"buffer_size={self.max_size}")

    def _empty(self) -> None:
        self._steps_written = 0
        self.columns: dict[str, Array] = {}
        """All of a step but its observations, by the step's place in the ring."""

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
            whole = count <= room and not start
            self._write(steps if whole else steps.between(start, start + room))
            start += room
        after = self.transitions_written
        return np.arange(max(before, after - self.max_size), after) % int(self.max_size)

    def _write(self, steps: Steps) -> None:
        ended = steps.terminated | steps.truncated
        values = {"action": steps.action, "reward": steps.reward, "terminated": steps.terminated}
        values["ended"] = ended
        if steps.explored is not None:
            values["explored"] = steps.explored
        if steps.next_action_mask is not None:
            values["next_action_mask"] = steps.next_action_mask
        elif (masks := self.columns.get("next_action_mask")) is not None:
            values["next_action_mask"] = np.ones((*ended.shape, masks.shape[1]), bool)
        observations = steps.observation, steps.next_observation
        if self._one_hots:
            observations = (
                self._one_hots.pack(observations[0]),
                self._one_hots.pack(observations[1]),
            )
        first = self._steps_written % self._size
        if self._steps_written:
            ended_before = self.latest("ended")[None]
        else:
            ended_before = np.ones((1, self.num_envs), bool)
            self.frames = FrameRing(observations[0][0], self._rows, self.frame_stack, self._place)
        after_end = np.concatenate([ended_before, ended[:-1]])
        self.frames.append(*observations, after_end)
        for name, value in values.items():
            flat = value.reshape(ended.size, *value.shape[2:])
            self._column(name, flat)[first : first + ended.size] = flat
        self._steps_written += ended.size

    def _column(self, name: str, example: Array) -> Array:
        if name not in self.columns:
            dtype = np.dtype(np.float32 if example.dtype.kind == "f" else example.dtype)
            shape = (self._size, *example.shape[1:])
            self.columns[name] = (
                self._wide(name, shape, dtype) if shape[1:] else np.zeros(shape, dtype)
            )
        return self.columns[name]

    def _wide(self, name: str, shape: tuple[int, ...], dtype: np.dtype[Any]) -> Array:
        """A column of masks or of continuous actions, which may outweigh the frames."""
        place = self._place._replace(device=torch.device("cpu"))
        needed = math.prod(shape) * dtype.itemsize
        if self._place.is_ram:  # The frames' share of it has not been touched yet.
            needed += max(0, self._size - self._steps_written) * self._step_bytes
        what = f"{name.removeprefix('next_')}s of {math.prod(shape[1:]):,} entries"
        place.require_room_for_replay(needed, f"buffer_size={self.max_size}, with {what}")
        column: Array = place.allocate(shape, dtype)
        column[: self._steps_written] = 1  # Before the first mask, every action was legal.
        return column

    def latest(self, name: str) -> Any:
        """A column's entry for the newest step of each env, if there is such a column."""
        first = (self._steps_written - self.num_envs) % self._size
        return self.columns[name][first : first + self.num_envs] if name in self.columns else None

    def interrupt(self) -> None:
        """Treat the running episodes as cut off, because the next steps start new ones."""
        if self._steps_written:
            self.latest("ended")[:] = True

    def get(self, index: Any) -> Any:
        if isinstance(index, slice):
            index = np.arange(*index.indices(len(self)))
        index = index.numpy() if isinstance(index, Tensor) else np.asarray(index)
        if index.ndim == 0:
            batch = self.get(index[None])
            if not isinstance(batch, Transition):
                return batch[0]
            return Transition._make(None if column is None else column[0] for column in batch)
        count, lowest = len(self), index.min(initial=0)
        if lowest < -count or index.max(initial=-1) >= count:
            raise IndexError(f"The storage holds {count:,} transitions.")
        batch = self.transitions(index % count if lowest < 0 else index)
        return batch if self.lay_out is None else self.lay_out(batch)

    def transitions(self, index: Array) -> Transition:
        return self._batch(self.window(self.places(index), self.n_step), index)

    def _batch(self, window: Window, index: Array) -> Transition:
        columns, tensor, first, last = self.columns, self.as_tensor, window.first, window.last
        terminated, masks = columns["terminated"][last], columns.get("next_action_mask")
        observation, next_observation = self.observations(first, last)
        return Transition(
            observation,
            tensor(columns["action"][first]),
            tensor(window.reward),
            next_observation,
            tensor(terminated),
            tensor(window.discount * ~terminated),
            None if masks is None else tensor(masks[last]),
            index=tensor(index),
        )

    def places(self, index: Array) -> Array:
        """Where in the ring the first step of each of these transitions is."""
        newest = self.transitions_written - 1
        return (newest - (newest - index) % self.max_size) % self._size

    def window(self, first: Array, n_step: int, *, cuts: bool = True) -> Window:
        """The steps from each of these places on, to the `n_step`-th or the episode's end.

        With `cuts`, it also ends before a later step that is marked as exploring (Watkins 1989).
        """
        reward, ended = self.columns["reward"], self.columns["ended"]
        if n_step == 1:
            discount = np.full(len(first), self.gamma, np.float32)
            return Window(first, first, np.ones(len(first), int), reward[first], discount)
        places = (first + np.arange(n_step)[:, None] * self.num_envs) % self._size
        is_last = ended[places]
        if cuts and (explored := self.columns.get("explored")) is not None:
            is_last[:-1] |= explored[places[1:]]
        total, length = n_step_return(reward[places], is_last, self.gamma)
        last = (first + (length - 1) * self.num_envs) % self._size
        powers = (self.gamma ** np.arange(n_step + 1.0)).astype(np.float32)
        return Window(first, last, length, total, powers[length])

    def realised_returns(self, horizon: int, count: int) -> Transition | None:
        """Of the latest `count` steps that are `horizon` steps old, those with a whole return.

        `reward` is then that return, discounted. Steps whose episode was cut off are left out.
        """
        stop = self._steps_written - (horizon - 1) * self.num_envs
        numbers = np.arange(max(stop - count, self.transitions_written - len(self)), stop)
        if not len(numbers):
            return None
        window = self.window(numbers % self._size, horizon, cuts=False)
        is_whole = (window.length == horizon) | self.columns["terminated"][window.last]
        window = Window._make(column[is_whole] for column in window)
        return self._batch(window, window.first) if is_whole.any() else None

    def observations(self, first: Array, last: Array) -> tuple[Tensor, Tensor]:
        """The observations before the steps at the places `first`, and after those at `last`."""
        before, after = self.frames.observations(first, last)
        if self._one_hots:
            return self._one_hots.unpack(before), self._one_hots.unpack(after)
        return before, after

    def as_tensor(self, array: Array) -> Tensor:
        tensor = torch.from_numpy(array)
        return tensor if self._device.type == "cpu" else self._place.receive(tensor)

    @property
    def layout(self) -> dict[str, int]:
        """The arguments that must be equal for one storage to load another's state."""
        names = ("max_size", "num_envs", "n_step", "frame_stack")
        return {name: getattr(self, name) for name in names}

    def state_dict(self) -> dict[str, Any]:
        """The filled part only, as views: nothing large is copied."""
        filled = min(self._steps_written, self._size)
        return {
            "layout": self.layout,
            "one_hots": self._one_hots and self._one_hots.settings,
            "steps_written": self._steps_written,
            "columns": {k: torch.from_numpy(v[:filled]) for k, v in self.columns.items()},
            "frames": self.frames.state_dict(self.staging) if filled else None,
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
            self._one_hots = state_dict["one_hots"] and OneHots(**state_dict["one_hots"])
            example = frames["latest"].numpy()
            self.frames = FrameRing(example, self._rows, self.frame_stack, self._place)
            self.frames.load_state_dict(frames, adopt=adopt)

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

    def steps(
        self, rows: range, rows_at_once: int = 64, *, lanes: int | None = None
    ) -> Iterator[Steps]:
        """The stored steps as they were appended, oldest first.

        For another number of envs, `lanes`, the envs' steps are laid end to end and dealt out in
        equal lengths. A few are then given twice, so that none is left over.
        """
        count, lanes = len(rows) * self.num_envs, lanes or self.num_envs
        length = -(-count // lanes)
        for start in range(0, length, rows_at_once):
            times = np.arange(start, min(start + rows_at_once, length))
            env, row = np.divmod((times[:, None] + np.arange(lanes) * length) % count, len(rows))
            place = ((rows.start + row) * self.num_envs + env).ravel() % self._size
            fields = {name: column[place] for name, column in self.columns.items()}
            is_cut = (row.ravel() == len(rows) - 1) & (lanes != self.num_envs)
            fields["truncated"] = (fields.pop("ended") | is_cut) & ~fields["terminated"]
            before, after = self.observations(place, place)
            fields |= {"observation": before.cpu().numpy(), "next_observation": after.cpu().numpy()}
            yield Steps(**{k: v.reshape(*row.shape, *v.shape[1:]) for k, v in fields.items()})
