"""Observations stored one frame a step, and rebuilt into stacks when sampled."""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lightning_rl._utils.memory import Place
from lightning_rl.errors import ConfigurationError
from lightning_rl.types import Array

_BYTES_PER_COPY = 2**24


class FrameRing:
    """The newest frame of each step's next observation, in a ring of `rows` vector steps.

    Steps are numbered row by row from the first ever stored. The observation that opens an episode
    is kept whole in a side table, so whatever the env pads a fresh stack with comes back exactly.
    With `stack == 1` the whole observation is the frame. Frames are in a NumPy array on the CPU,
    where that is the quicker to index, and in a tensor on any other device.
    """

    def __init__(self, example: Array, rows: int, stack: int, place: Place) -> None:
        self._num_envs, *self._shape = example.shape
        self._rows, self._stack, self._place, self._dtype = rows, stack, place, example.dtype
        self._is_on_cpu = place.device.type == "cpu"
        self._size = rows * self._num_envs
        frame_size = math.prod(self._shape) // stack
        self._frames = place.allocate((self._size, frame_size), self._dtype)
        self._openings = place.allocate((2 * self._num_envs, stack, frame_size), self._dtype)
        # For each step: steps since its opening (capped at `stack`), and the opening's number.
        self._age = np.zeros(self._size, np.int16)
        self._opening = np.zeros(self._size, np.int64)
        self._openings_before_row = np.zeros(rows, np.int64)
        self._rows_written = self._openings_written = 0
        self._latest = np.zeros_like(example)
        self._lags = (np.arange(stack) - (stack - 1)) * self._num_envs

    def append(self, observation: Array, next_observation: Array, after_end: Array) -> None:
        """Store rows that fit before the ring's end. `after_end` marks steps that follow an end."""
        count, row = len(observation), self._rows_written % self._rows
        place = slice(row * self._num_envs, (row + count) * self._num_envs)
        opens = after_end
        if self._stack > 1:
            opens = self._check_stacks(observation, next_observation, after_end)
        if new_openings := int(np.count_nonzero(opens)):
            self._make_room(new_openings)  # It may refuse, so it comes before any change.
        self._date_steps(opens, place)
        if new_openings:
            per_row = opens.sum(axis=1)
            before = self._openings_written + per_row.cumsum() - per_row
            self._openings_before_row[row : row + count] = before
            self._rows_written += count
            self._add_openings(self._on_device(observation[opens]))
        else:
            self._openings_before_row[row : row + count] = self._openings_written
            self._rows_written += count
        newest = next_observation.reshape(count * self._num_envs, self._stack, -1)[:, -1]
        self._frames[place] = self._on_device(newest)

    def _check_stacks(self, observation: Array, next_observation: Array, after_end: Array) -> Array:
        """Which steps open an episode. After a lost life the stack runs on, and needs none."""
        if not np.array_equal(observation[:, :, 1:], next_observation[:, :, :-1]):
            raise ConfigurationError(
                f"Observations are not a sliding stack of {self._stack} frames along their first "
                "axis. If the env under FrameStackObservation reuses its array, return a copy."
            )
        opens = after_end.copy()
        if self._rows_written:
            for row, env in np.argwhere(after_end):
                previous = next_observation[row - 1, env] if row else self._latest[env]
                opens[row, env] = not np.array_equal(previous, observation[row, env])
        self._latest = next_observation[-1].copy()
        return opens

    def _date_steps(self, opens: Array, place: slice) -> None:
        if self._stack == 1:  # Only a step that opens an episode reads its opening.
            flat = opens.ravel()
            self._age[place] = ~flat
            self._opening[place] = flat.cumsum() + (self._openings_written - 1)
            return
        previous = np.arange(place.start - self._num_envs, place.start)
        rows = np.arange(len(opens))[:, None]
        opened_in_row = np.maximum.accumulate(np.where(opens, rows, -1 - self._age[previous]))
        numbers = opens.cumsum().reshape(opens.shape) + (self._openings_written - 1)
        opening = np.maximum.accumulate(np.where(opens, numbers, self._opening[previous]))
        self._age[place] = np.minimum(rows - opened_in_row, self._stack).ravel()
        self._opening[place] = opening.ravel()

    def _live_openings(self) -> list[Any]:
        """Views of the openings that a stored step may still need, oldest first."""
        oldest_row = self._rows_written % self._rows if self._rows_written >= self._rows else 0
        first = int(self._openings_before_row[oldest_row])
        runs = _runs(first, self._openings_written - first, len(self._openings))
        return [self._openings[run] for run in runs]

    def _make_room(self, more: int) -> None:
        live, old = self._live_openings(), self._openings
        if (count := sum(map(len, live))) + more > len(old):
            self._resize_openings(max(count + more, min(2 * len(old), self._size * 9 // 8)), live)

    def _resize_openings(self, room: int, live: list[Any]) -> None:
        shape = (room, *self._openings.shape[1:])
        setting = f"the first observations of {room:,} short episodes"
        self._place.require_room_for_replay(math.prod(shape) * self._dtype.itemsize, setting)
        self._openings = self._place.allocate(shape, self._dtype)
        self._openings_written -= sum(map(len, live))
        for run in live:
            self._add_openings(run)

    def _add_openings(self, stacks: Any) -> None:
        stacks = stacks.reshape(len(stacks), *self._openings.shape[1:])
        first, rest = _runs(self._openings_written, len(stacks), len(self._openings))
        self._openings[first] = stacks[: len(stacks) - rest.stop]
        self._openings[rest] = stacks[len(stacks) - rest.stop :]
        self._openings_written += len(stacks)

    def observations(self, steps: Array, last_steps: Array) -> tuple[Tensor, Tensor]:
        """The observations before `steps`, and those after `last_steps`."""
        if self._stack == 1 and self._is_on_cpu:
            return self._single_frames(steps % self._size, last_steps % self._size)
        count = len(steps)
        place = np.concatenate([steps, last_steps]) % self._size
        age = self._age[place]
        age[count:] += 1
        newest = place.copy()
        newest[:count] -= self._num_envs
        wanted = (newest[:, None] + self._lags) % self._size
        frames = self._take(self._frames, wanted.ravel())

        # A frame from before its episode's first step is in the opening observation.
        depth = (age[:, None] + np.arange(self._stack)).ravel()
        (early,) = (depth < self._stack).nonzero()
        if len(early):
            slots = self._opening[place[early // self._stack]] % len(self._openings)
            planes = self._openings.reshape(-1, frames.shape[1])
            frames[self._on_device(early)] = self._take(planes, slots * self._stack + depth[early])
        frames = frames.reshape(2, count, *self._shape)
        return torch.as_tensor(frames[0]), torch.as_tensor(frames[1])

    def _single_frames(self, steps: Array, last_steps: Array) -> tuple[Tensor, Tensor]:
        """The same without stacks, in fewer NumPy calls."""
        before = self._frames.take(steps - self._num_envs, 0)
        (opens,) = (self._age[steps] == 0).nonzero()
        if len(opens):
            slots = self._opening[steps[opens]] % len(self._openings)
            before[opens] = self._openings[slots, 0]
        shape, after = (len(steps), *self._shape), self._frames.take(last_steps, 0)
        return torch.from_numpy(before.reshape(shape)), torch.from_numpy(after.reshape(shape))

    def _take(self, rows: Any, indices: Array) -> Any:
        return rows.take(indices, 0) if self._is_on_cpu else rows[self._on_device(indices)]

    def _on_device(self, array: Array) -> Any:
        if self._is_on_cpu:
            return array
        return self._place.receive(torch.from_numpy(array))

    def _on_the_host(self, rows: Any, staging: Path) -> Tensor:
        """A view, or from a device a copy in a mapped file, so that saving needs little RAM."""
        if self._is_on_cpu or not len(rows):
            return torch.as_tensor(rows).cpu()
        copy = torch.from_numpy(Place(staging).allocate(tuple(rows.shape), self._dtype))
        count = max(1, _BYTES_PER_COPY // copy[0].nbytes)
        for start in range(0, len(rows), count):
            copy[start : start + count] = rows[start : start + count].cpu()
        return copy

    def state_dict(self, staging: Path) -> dict[str, Any]:
        """The filled part only. `staging` is a folder with room for a device's frames."""
        filled = min(self._rows_written, self._rows) * self._num_envs
        return {
            "rows_written": self._rows_written,
            "openings_written": self._openings_written,
            "frames": self._on_the_host(self._frames[:filled], staging),
            "age": torch.from_numpy(self._age[:filled]),
            "opening": torch.from_numpy(self._opening[:filled]),
            "openings_before_row": torch.from_numpy(
                self._openings_before_row[: filled // self._num_envs]
            ),
            "openings": [self._on_the_host(run, staging) for run in self._live_openings()],
            "room_for_openings": len(self._openings),
            "latest": torch.from_numpy(self._latest),
        }

    def load_state_dict(self, state: dict[str, Any], *, adopt: bool = False) -> None:
        """With `adopt`, read the saved frames in place; the ring is then for reading only."""
        if adopt:
            self._frames = state["frames"].numpy()
            self._size = len(self._frames)
        else:  # In place, as a device may have no room for a second copy.
            torch.as_tensor(self._frames)[: len(state["frames"])].copy_(state["frames"])
        for name in ("age", "opening", "openings_before_row"):
            getattr(self, f"_{name}")[: len(state[name])] = state[name].numpy()
        self._rows_written, self._latest = state["rows_written"], state["latest"].numpy().copy()
        self._openings_written = state["openings_written"]
        live = [self._on_device(run.numpy()) for run in state["openings"]]
        room = max(sum(map(len, live)), state["room_for_openings"])
        self._resize_openings(room, live)


def _runs(first: int, count: int, size: int) -> list[slice]:
    """Where `count` entries from number `first` on lie in a ring: one run, or two if it wraps."""
    start = first % size
    return [slice(start, min(size, start + count)), slice(0, max(0, start + count - size))]


class OneHots:
    """Stores the one-hot `codes` in flat observations of `width` columns as the hot column."""

    def __init__(self, width: int, codes: Sequence[Sequence[int]]) -> None:
        self.settings = {"width": width, "codes": [list(code) for code in codes]}
        self._width, self._count = width, len(codes)
        self._is_coded = np.zeros(width, bool)
        for first, size in codes:
            self._is_coded[first : first + size] = True
        self._plain = np.flatnonzero(~self._is_coded)
        self.packed_width = len(self._plain) + len(codes)

    def pack(self, observations: Array) -> Array:
        """The other columns, and then the hot column of each code."""
        hot = np.flatnonzero(np.logical_and(observations, self._is_coded)) % self._width
        parts = observations[..., self._plain], hot.reshape(*observations.shape[:-1], self._count)
        return np.concatenate(parts, axis=-1, dtype=np.float32)

    def unpack(self, packed: Tensor) -> Tensor:
        observations, plain = packed.new_zeros(len(packed), self._width), len(self._plain)
        if plain:
            observations[:, torch.from_numpy(self._plain)] = packed[:, :plain]
        return observations.scatter_(1, packed[:, plain:].long(), 1.0)
