"""From ordinary observations to the features that neural TD assumes."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor, nn

from lightning_rl.errors import ConfigurationError
from lightning_rl.spaces import Spaces

CONSTANT = 0.5
"""The last coordinate of every feature vector. It stands in for the network's biases."""
RADIUS = math.sqrt(1 - CONSTANT**2)
"""What that leaves of the unit ball for the other coordinates."""


class UnitBall(nn.Module):
    """x = (√3/2 · z/√(1 + ‖z‖²), ½) with z = (observation − center) / scale.

    It is one-to-one and has ‖x‖ ≤ 1 for any observation. What is not given comes from the bounds of
    the env's space, and is 0 and 1 where there are none. Learning is quickest when ‖z‖ is near 1.

    Args:
        observation_shape: The shape of one encoded observation.
        center: A typical observation: one number, or one for each coordinate.
        scale: A typical distance from it, in the observation's units.
    """

    def __init__(
        self,
        observation_shape: Sequence[int],
        *,
        center: float | Sequence[float] | None = None,
        scale: float | Sequence[float] | None = None,
    ) -> None:
        super().__init__()
        size = math.prod(observation_shape)
        self._is_given = {"center": center is not None, "scale": scale is not None}
        self.center = nn.Buffer(_per_coordinate("center", 0.0 if center is None else center, size))
        self.scale = nn.Buffer(_per_coordinate("scale", 1.0 if scale is None else scale, size))
        if not (self.scale > 0).all():
            raise ConfigurationError(f"scale must be positive, but is {scale}.")

    def adapt(self, spaces: Spaces) -> None:
        """Take what was not given from the bounds of the observation space."""
        low, high = map(torch.from_numpy, spaces.observation_bounds())
        # Some envs write the largest float for "unbounded".
        is_bounded = (high > low) & (high - low < 1e30)
        found = {"center": ((high + low) / 2, 0.0), "scale": ((high - low) / 2, 1.0)}
        for name, (from_bounds, otherwise) in found.items():
            if not self._is_given[name]:
                getattr(self, name).copy_(from_bounds.where(is_bounded, otherwise))

    def forward(self, observations: Tensor) -> Tensor:
        z = (observations.flatten(1) - self.center) / self.scale
        # Divided by the largest entry first, so that no square overflows.
        largest = z.abs().amax(dim=1, keepdim=True).clamp(min=1)
        z = z / largest
        inside = z / (largest**-2 + z.square().sum(dim=1, keepdim=True)).sqrt()
        return nn.functional.pad(RADIUS * inside, (0, 1), value=CONSTANT)


def _per_coordinate(name: str, value: float | Sequence[float], size: int) -> Tensor:
    values = torch.as_tensor(value, dtype=torch.float32).flatten()
    if len(values) not in (1, size) or not values.isfinite().all():
        raise ConfigurationError(f"{name} must be one finite number or {size}, but is {value}.")
    return values.expand(size).clone()
