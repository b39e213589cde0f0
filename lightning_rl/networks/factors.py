"""Q-values for each dimension of an action (Seyde et al. 2023)."""

from collections.abc import Sequence
from itertools import groupby

import numpy as np
import torch
from torch import Tensor, nn

from lightning_rl.networks.layers import full_precision

_TERMS = 7
_GAIN = 0.4  # With more, Adam's jitter drowns the small differences between neighbouring values.
_PACE_OF_THE_LEVEL = 100


def smooth_curves(size: int) -> Tensor:
    """Legendre's polynomials `(terms, size)`. The higher count less, so they are learnt later."""
    terms = np.polynomial.legendre.legvander(np.linspace(-1, 1, size), _TERMS - 1).T
    return torch.tensor(terms / np.maximum(1, np.arange(_TERMS) - 1)[:, None], dtype=torch.float32)


class Factors(nn.Module):
    """From a network's outputs to the Q-values of each dimension in turn, `(B, sum(sizes))`.

    For an `ordered` dimension the outputs are the terms of a curve over its values. So each step
    teaches all of them, and many values cost no more data than a few.
    """

    def __init__(self, sizes: Sequence[int], ordered: Sequence[bool]) -> None:
        super().__init__()
        self.runs = [
            (len(list(run)), size, is_ordered and size > _TERMS)
            for (size, is_ordered), run in groupby(zip(sizes, ordered, strict=True))
        ]
        self.widths = [
            count * (_TERMS if is_curve else size) for count, size, is_curve in self.runs
        ]
        self.in_features = sum(self.widths)
        for size in {size for _, size, is_curve in self.runs if is_curve}:
            self.register_buffer(f"curves_{size}", _GAIN * smooth_curves(size))

    def curves(self, size: int) -> Tensor:
        return getattr(self, f"curves_{size}")

    def forward(self, outputs: Tensor, *, relative: bool = False) -> Tensor:
        """To choose by, `relative` leaves out the level that would round neighbours into ties."""
        pieces, first = list(outputs.split(self.widths, -1)), int(relative)
        for index, (count, size, is_curve) in enumerate(self.runs):
            if is_curve:
                # If contiguous, all rows are one product, and not a small one each.
                terms = pieces[index].unflatten(-1, (count, -1))[..., first:].contiguous()
                with full_precision(terms):
                    pieces[index] = (terms @ self.curves(size)[first:]).flatten(-2)
        return torch.cat(pieces, -1) if pieces[1:] else pieces[0]


class Level(nn.Module):
    """What the Q-values of all states share, in the unit of reward (Naik et al. 2024).

    Under dense rewards it is hundreds of times what one dimension's choice is worth, and a network
    that has to chase it learns little else. So one fast weight takes the mean TD error of each
    batch, and the network takes only how the samples differ.
    """

    def __init__(self) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.zeros(()))

    def forward(self) -> Tensor:
        return _PACE_OF_THE_LEVEL * self.weight

    def takes_the_mean(self, q: Tensor, importance: Tensor | None) -> Tensor:
        """The same `q`, of whose gradient the part that all samples share goes here alone."""
        mean = q.mean() if importance is None else (importance * q).sum() / importance.sum()
        swap = self() - mean
        return q + (swap - swap.detach())
