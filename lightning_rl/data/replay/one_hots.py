"""One-hot codes stored as the column that is hot."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from lightning_rl.types import Array


class OneHots:
    """Packs flat observations of `width` columns. `codes` are as `Spaces.one_hots` gives them."""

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
