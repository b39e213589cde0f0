"""Random changes to images that leave their values alone (Kostrikov et al. 2021, DrQ)."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from lightning_rl.errors import ConfigurationError, require_between, require_count


@dataclass
class Augmentation:
    """Each image that an update sees is moved and brightened, by a draw of its own.

    Args:
        shift: The most pixels by which it moves along each side. Its edge fills the gap.
        intensity: It is multiplied by 1 plus this times a normal draw, which is clipped to ±2.
    """

    shift: int = 4
    intensity: float = 0.05

    def __post_init__(self) -> None:
        self.shift = require_count("shift", self.shift, minimum=0)
        self.intensity = require_between("intensity", self.intensity, 0, 0.5)

    def __call__(self, images: Tensor) -> Tensor:
        count, device = len(images), images.device
        if self.shift:
            offsets = torch.randint(-self.shift, self.shift + 1, (count, 2), device=device)
            images = shift_images(images, offsets, self.shift)
        if self.intensity:
            draws = torch.randn(count, 1, 1, 1, device=device).clamp(-2, 2)
            images = images * (1 + self.intensity * draws)
        return images


def require_images(shape: Any, shift: int) -> None:
    if not (isinstance(shape, tuple) and len(shape) == 3):
        raise ConfigurationError(
            "augmentation needs images shaped (channels, height, width), but the observation shape "
            f"is {shape}. Reshape it with a wrapper, or remove augmentation."
        )
    if shift >= min(shape[1:]):
        raise ConfigurationError(
            f"The augmentation's shift of {shift} is too far for images shaped {shape}. Lower it."
        )


def shift_images(images: Tensor, offsets: Tensor, most: int) -> Tensor:
    """Read each of `(B, C, H, W)` from `offsets` `(B, 2)` further down and right, up to ±`most`."""
    padded = F.pad(images, (most,) * 4, mode="replicate")
    windows = padded.unfold(2, images.shape[2], 1).unfold(3, images.shape[3], 1)
    rows, columns = (offsets + most).unbind(1)
    return windows[torch.arange(len(images), device=images.device), :, rows, columns]
