"""A Dict or Tuple observation as one row of bytes, with a place for each leaf.

Collectors, buffers and samplers carry such a row like any other array. It becomes a mapping of
tensors again at the network's input.
"""

from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import Tensor

from lightning_rl.errors import NonFiniteError
from lightning_rl.types import Array

if TYPE_CHECKING:
    from lightning_rl.spaces import Leaf

_ALIGNMENT = 4


class Tree:
    """Leaves are named by their keys joined with dots, such as `arm.angle` or `0`.

    A Box is kept in its stored dtype, and discrete values as the `int32` of their hot columns.
    """

    def __init__(self, leaves: Sequence["Leaf"]) -> None:
        self.shapes = {leaf.name: leaf.shape for leaf in leaves}
        self.size = 0
        self._places = []
        for leaf in leaves:
            dtype = np.dtype(np.int32) if leaf.choices else leaf.dtype
            size = dtype.itemsize * (len(leaf.choices) or leaf.size)
            self._places.append((leaf, slice(self.size, self.size + size), dtype))
            self.size += size + -size % _ALIGNMENT

    def pack(self, codes: Sequence[Array]) -> Array:
        """From each leaf, encoded and flattened."""
        row = np.zeros(self.size, np.uint8)
        for (leaf, place, dtype), code in zip(self._places, codes, strict=True):
            if dtype.kind == "f" and not np.isfinite(code).all():  # Bytes would hide it.
                raise NonFiniteError(
                    f"The observation's {leaf.name!r} holds NaN or an infinite value."
                )
            row[place].view(dtype)[:] = np.flatnonzero(code) if leaf.choices else code
        return row

    def unpack(self, rows: Tensor) -> dict[str, Tensor]:
        """Each leaf of a batch: a Box in its stored dtype, and discrete values one-hot."""
        batch, rows = rows.shape[:-1], rows.reshape(-1, self.size).to(torch.uint8)
        leaves = {}
        for leaf, place, dtype in self._places:
            entries = rows[:, place].view(getattr(torch, dtype.name))
            if leaf.choices:
                blank = torch.zeros(len(rows), leaf.size, device=rows.device)
                entries = blank.scatter_(1, entries.long(), 1.0)
            leaves[leaf.name] = entries.reshape(*batch, *leaf.shape)
        return leaves
