"""A Dict or Tuple observation as one row of bytes, with a place for each leaf.

Collectors, buffers and samplers carry such a row like any other array. It becomes a mapping of
tensors again at the network's input.
"""

import math
from collections.abc import Sequence
from functools import reduce
from operator import getitem
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from lightning_rl.errors import NonFiniteError
from lightning_rl.types import Array

if TYPE_CHECKING:
    from lightning_rl.spaces import Spaces

_ALIGNMENT = 4


class Leaf(NamedTuple):
    path: tuple[Any, ...]
    spaces: "Spaces"
    """Those of the leaf alone."""
    place: slice
    dtype: np.dtype[Any]
    """`uint8` for pixels, `int32` for the hot columns of discrete values, else `float32`."""


class Tree:
    """Leaves are named by their keys joined with dots, such as `arm.angle` or `0`."""

    def __init__(self, leaves: Sequence[tuple[tuple[Any, ...], "Spaces"]]) -> None:
        self.leaves: dict[str, Leaf] = {}
        self.size = 0
        for path, spaces in leaves:
            codes = len(spaces.one_hots())
            dtype = np.dtype(np.int32) if codes else spaces.observation_dtype
            size = dtype.itemsize * (codes or math.prod(spaces.observation_shape))
            place = slice(self.size, self.size + size)
            self.leaves[".".join(map(str, path))] = Leaf(path, spaces, place, dtype)
            self.size += size + -size % _ALIGNMENT
        self.shapes = {name: leaf.spaces.observation_shape for name, leaf in self.leaves.items()}

    def pack(self, observation: Any) -> Array:
        row = np.zeros(self.size, np.uint8)
        for name, leaf in self.leaves.items():
            code = leaf.spaces.encode(reduce(getitem, leaf.path, observation))
            if leaf.dtype.kind == "f" and not np.isfinite(code).all():  # Bytes would hide it.
                raise NonFiniteError(f"The observation's {name!r} holds NaN or an infinite value.")
            entries = np.flatnonzero(code) if leaf.dtype.kind == "i" else code.ravel()
            row[leaf.place].view(leaf.dtype)[:] = entries
        return row

    def unpack(self, rows: Tensor) -> dict[str, Tensor]:
        """Each leaf of a batch: a Box in its stored dtype, and discrete values one-hot."""
        batch, rows = rows.shape[:-1], rows.reshape(-1, self.size).to(torch.uint8)
        leaves = {}
        for name, leaf in self.leaves.items():
            entries = rows[:, leaf.place].view(getattr(torch, leaf.dtype.name))
            if leaf.dtype.kind == "i":
                blank = torch.zeros(len(rows), *self.shapes[name], device=rows.device)
                entries = blank.scatter_(1, entries.long(), 1.0)
            leaves[name] = entries.reshape(*batch, *self.shapes[name])
        return leaves
