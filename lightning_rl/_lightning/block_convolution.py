"""The Atari network's first convolution, with each 4×4 block of pixels as channels.

The sums are the same, with the 8×8 kernel as 2×2. A CPU convolves many channels faster than a few,
and moves four bytes as fast as one.
"""

from collections.abc import Callable
from typing import Any, cast

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from lightning_rl._lightning.torch_internals import backward_hooks, forward_hooks

_SMALLEST_BATCH = 8


def suits_blocks(layers: nn.Module, pixels: Tensor) -> bool:
    return (
        not torch.compiler.is_compiling()
        and pixels.is_cpu
        and pixels.dtype == torch.uint8
        and len(pixels) >= _SMALLEST_BATCH
        and pixels.is_contiguous()
        and pixels.shape[2] % 4 == pixels.shape[3] % 4 == pixels.storage_offset() % 4 == 0
        and type(layers) is nn.Sequential
        and type(first := layers[0]) is nn.Conv2d
        and not any(forward_hooks(layers, first) + backward_hooks(layers, first))
        and "forward" not in vars(layers) | vars(first)
        and (first.kernel_size, first.stride, first.groups) == ((8, 8), (4, 4), 1)
        and (first.padding, first.dilation) == ((0, 0), (1, 1))
    )


def convolve_blocks(layers: nn.Module, pixels: Tensor, scale: Callable[[Tensor], Tensor]) -> Tensor:
    """`scale` takes bytes with the channels last to floats with the channels first."""
    first, *later = cast(list[Any], layers)
    words = pixels.view(torch.int32).unflatten(2, (-1, 4)).permute(0, 2, 4, 1, 3)
    blocks = words.contiguous().view(torch.uint8).flatten(3)
    kernel = first.weight.unflatten(3, (2, 4)).unflatten(2, (2, 4)).permute(0, 2, 4, 1, 3, 5)
    features = F.conv2d(scale(blocks), kernel.flatten(3).permute(0, 3, 1, 2), first.bias)
    for layer in later:
        features = layer(features)
    return features
