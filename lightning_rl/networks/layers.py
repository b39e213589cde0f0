"""Layers that the Q-networks share."""

import itertools
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from lightning_rl.errors import require_count

_WIDE_INPUTS = 2048


def full_precision(like: Tensor) -> AbstractContextManager[object]:
    """Turns off mixed precision on that device."""
    device = like.device.type
    is_mixed = torch.amp.is_autocast_available(device) and torch.is_autocast_enabled(device)
    return torch.autocast(device, enabled=False) if is_mixed else nullcontext()


class FullPrecisionLinear(nn.Linear):
    """A linear layer that mixed precision leaves alone: Q-values differ in their late digits."""

    def forward(self, input: Tensor) -> Tensor:
        with full_precision(input):
            return F.linear(input.to(self.weight.dtype), self.weight, self.bias)


class WideLinear(nn.Linear):
    """For a batch on a CPU, W·xᵀ is faster than x·Wᵀ when the inputs are many."""

    def forward(self, input: Tensor) -> Tensor:
        if input.is_cpu and input.ndim == 2:
            return torch.addmm(self.bias[:, None], self.weight, input.T).T.contiguous()
        return F.linear(input, self.weight, self.bias)


def dense_layers(
    inputs: int, hidden_sizes: Sequence[int], outputs: int, *, layer_norm: bool
) -> list[nn.Module]:
    """Hidden ReLU layers and a linear head."""
    sizes = [inputs, *(require_count("Each of hidden_sizes", size) for size in hidden_sizes)]
    layers: list[nn.Module] = []
    for size, next_size in itertools.pairwise(sizes):
        layers.append((WideLinear if size >= _WIDE_INPUTS else nn.Linear)(size, next_size))
        if layer_norm:
            layers.append(nn.LayerNorm(next_size))
        layers.append(nn.ReLU(inplace=True))
    return [*layers, FullPrecisionLinear(sizes[-1], outputs)]
