"""Actions of several dimensions: a Box, a MultiDiscrete, a MultiBinary, or a Tuple or Dict.

From the policy to the env, and in a replay, such an action is a row of the env's own numbers.
"""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cached_property, reduce
from itertools import accumulate, groupby
from operator import getitem
from typing import Any

import numpy as np

from lightning_rl.errors import ConfigurationError
from lightning_rl.spaces.inputs import as_mask
from lightning_rl.types import Array

BINS = 33
"""The evenly spaced values that each dimension of a Box can take."""
FEW_DIMENSIONS = 3
"""With more, the default network is wider and its returns are shorter."""


class Part:
    """A whole action, or the part of one that `path` leads to."""

    def __init__(self, description: Mapping[str, Any], path: tuple[str | int, ...]) -> None:
        self.path, self.is_box = path, description["type"] == "Box"
        self.name = ".".join(map(str, ("actions", *path)))
        self.shape = tuple(description.get("env_shape", description.get("shape", ())))
        self.dtype = np.dtype(description.get("dtype", "float32" if self.is_box else "int64"))
        self.is_int = description["type"] == "Discrete"
        if self.is_box:
            self.low, self.high = (np.ravel(description[end]) for end in ("low", "high"))
        else:
            self.low = np.ravel(description["start" if self.is_int else "starts"])
            self.high = self.low + np.ravel(description["n" if self.is_int else "sizes"]) - 1

    def values(self, dimension: int) -> Array:
        """Those that a policy can give it, in the float32 that a replay keeps."""
        low, high = self.low[dimension].item(), self.high[dimension].item()
        if not math.isfinite(high - low):
            raise ConfigurationError(
                f"The env's {self.name} are not bounded in dimension {dimension}, and Q-learning "
                "chooses among values between two bounds. Give the Box a finite low and high, or "
                "wrap the env: "
                "gymnasium.wrappers.TransformAction(env, lambda action: action, bounded_box)."
            )
        is_whole = self.dtype.kind != "f"
        count = high - low + 1 if is_whole or low == high else BINS
        exact = np.linspace(low, high, int(min(count, BINS) if self.is_box else count))
        values = (exact.round() if is_whole else exact).astype(np.float32)
        is_outside = (values.astype(float) < low) | (values.astype(float) > high)
        values[is_outside] = np.nextafter(values[is_outside], np.float32((low + high) / 2))
        if len(values) > 1 and np.abs(values - exact).max() >= 0.5 * (exact[1] - exact[0]):
            raise ConfigurationError(
                f"The env's {self.name} run from {low} to {high}, which float32 cannot tell "
                "apart. Centre them on 0, as gymnasium.wrappers.RescaleAction does."
            )
        return values


class Dimensions:
    """Translates between rows, the env's own form, and the index of a value in each dimension."""

    def __init__(self, description: Mapping[str, Any]) -> None:
        self._description = description
        self.parts = list(_parts(description))
        self.has_parts = "parts" in description
        self._ends = list(accumulate((len(part.low) for part in self.parts), initial=0))
        self.shape = (self._ends[-1],) if self.has_parts else self.parts[0].shape
        """That of a row. An action without parts keeps its own."""
        self.is_box = tuple(part.is_box for part in self.parts for _ in part.low)

    @cached_property
    def _values(self) -> list[Array]:
        return [part.values(index) for part in self.parts for index in range(len(part.low))]

    @cached_property
    def sizes(self) -> tuple[int, ...]:
        """How many values each dimension has. Q-values and masks list them in this order."""
        return tuple(map(len, self._values))

    @cached_property
    def table(self) -> Array:
        """The values of each dimension in turn."""
        return np.concatenate(self._values)

    @cached_property
    def offsets(self) -> Array:
        """Where each dimension starts in `table`."""
        return np.cumsum([0, *self.sizes[:-1]])

    @cached_property
    def grid(self) -> Array:
        """The first value of each dimension, and the distance to the next."""
        steps = [np.ptp(each) / max(1, len(each) - 1) or 1 for each in self._values]
        return np.array([self.table[self.offsets], steps], np.float32)

    @cached_property
    def _runs(self) -> list[tuple[int, int]]:
        return [(len(list(run)), size) for size, run in groupby(self.sizes)]

    def best(self, scores: Array) -> Array:
        """The rows that take the highest of `scores` `(B, sum(sizes))` in each dimension."""
        indices, first = [], 0
        for count, size in self._runs:
            run = scores[:, first : (first := first + count * size)]
            indices.append(run.reshape(-1, count, size).argmax(2))
        chosen = np.hstack(indices) if indices[1:] else indices[0]
        return self.table[chosen + self.offsets].reshape(-1, *self.shape)

    def indices(self, rows: Array) -> Array:
        """Those of the nearest values."""
        places = np.rint((rows.reshape(len(rows), -1) - self.grid[0]) / self.grid[1])
        return places.clip(0, np.subtract(self.sizes, 1)).astype(np.int64)

    def split(self, rows: Any) -> Iterator[Any]:
        """A batch for each part, of an array or a tensor."""
        flat = rows.reshape(-1, self._ends[-1])
        for part, first, last in zip(self.parts, self._ends, self._ends[1:], strict=False):
            yield flat[:, first:last].reshape(-1, *part.shape)

    def batches(self, rows: Array) -> list[Array]:
        """A new array for each part, in the env's dtype."""
        pairs = zip(self.parts, self.split(rows), strict=True)
        return [batch.astype(part.dtype) for part, batch in pairs]

    def nest(self, values: Any, join: Callable[[str, dict[Any, Any]], Any] | None = None) -> Any:
        """One value for each part, in the action's form. `join` makes a Dict or a Tuple."""
        return nest(self._description, iter(values), join)

    def one_by_one(self, rows: Array) -> list[Any]:
        """The env's own action for each row."""
        pairs = zip(self.parts, self.batches(rows), strict=True)
        columns = [
            batch.tolist() if part.is_int else [batch[i, ...] for i in range(len(batch))]
            for part, batch in pairs
        ]
        return [*map(self.nest, zip(*columns, strict=True))] if self.has_parts else columns[0]

    def rows_of(self, actions: Any, count: int) -> Array:
        """From a batch of `count` actions in the env's form."""
        columns = [np.reshape(reduce(getitem, p.path, actions), (count, -1)) for p in self.parts]
        return np.hstack(columns, dtype=np.float32).reshape(count, *self.shape)

    @cached_property
    def maskable(self) -> Array:
        """The places in `table` of which a mask speaks: all but a Box's."""
        return np.flatnonzero(~np.repeat(self.is_box, self.sizes))

    def mask(self, given: Any, name: str) -> Array:
        """From a mask for each discrete dimension, side by side or in the action's form."""
        given = _side_by_side(given, self.parts)
        mask = np.ones(len(self.table), bool)
        if np.size(given) not in (len(mask), len(self.maskable)):
            raise ConfigurationError(
                f"{name} has {np.size(given)} entries. Give it {len(self.maskable)}, for the "
                "choices of each discrete dimension in turn. A mask of the combinations needs "
                "data.actions='joint'."
            )
        places = slice(None) if np.size(given) == len(mask) else self.maskable
        mask[places] = as_mask(given, np.size(given), name)
        # Where one dimension has no legal value there is no legal action.
        return mask if np.logical_or.reduceat(mask, self.offsets).all() else np.zeros_like(mask)


class JointActions:
    """Discrete dimensions as one choice among all their combinations.

    Those are numbered with the last entry counting fastest, as NumPy lays them out.
    """

    def __init__(self, dimensions: Dimensions) -> None:
        self._parts, self._sizes = dimensions.parts, [*dimensions.sizes]
        choices = np.stack(np.unravel_index(np.arange(math.prod(self._sizes)), self._sizes), axis=1)
        starts = np.concatenate([part.low for part in self._parts])
        self.table = (choices + starts).reshape(len(choices), *dimensions.shape)
        """The row of each combination."""
        self.mask_entries = choices + dimensions.offsets
        """For each combination, the entries that must allow it in a mask of single choices."""

    def is_of_single_choices(self, shape: tuple[int, ...]) -> bool:
        return list(shape) != self._sizes and np.prod(shape) == sum(self._sizes)

    def mask(self, given: Any, name: str) -> Array:
        """From a mask for each dimension, or one over all combinations."""
        given = _side_by_side(given, self._parts)
        if self.is_of_single_choices(np.shape(given)):
            return np.asarray(as_mask(given, sum(self._sizes), name)[self.mask_entries].all(axis=1))
        if np.size(given) != len(self.table):
            raise ConfigurationError(
                f"{name} has {np.size(given)} entries. Give it {sum(self._sizes)}, for the choices "
                f"of each entry in turn, or the shape {tuple(self._sizes)} for the combinations."
            )
        return as_mask(given, len(self.table), name)


def nest(
    space: Mapping[str, Any],
    values: Iterator[Any],
    join: Callable[[str, dict[Any, Any]], Any] | None = None,
) -> Any:
    """The next of `values` for each leaf of a described space, in that space's form."""
    if "parts" not in space:
        return next(values)
    parts = {key: nest(part, values, join) for key, part in space["parts"]}
    if join is not None:
        return join(space["type"], parts)
    return parts if space["type"] == "Dict" else tuple(parts.values())


def _parts(space: Mapping[str, Any], *path: str | int) -> Iterator[Part]:
    if "parts" not in space:
        yield Part(space, path)
    for key, part in space.get("parts", ()):
        yield from _parts(part, *path, key)


def _side_by_side(mask: Any, parts: Sequence[Part]) -> Any:
    """Gymnasium's own masks come in the action's form, with `None` for a Box."""
    if isinstance(mask, Mapping):
        keys = dict.fromkeys(part.path[0] for part in parts if part.path and not part.is_box)
        mask = tuple(mask.get(key, ()) for key in keys)
    if isinstance(mask, tuple) and not all(map(np.isscalar, mask)):
        return np.concatenate(
            [[], *(np.ravel(_side_by_side(m, ())) for m in mask if m is not None)]
        )
    return mask
