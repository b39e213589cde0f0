"""The value network of Cayci et al."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor, nn

from lightning_rl.errors import ConfigurationError, require_count
from lightning_rl.networks.layers import require_room_for


class TwoLayerReLU(nn.Module):
    """Q(x) = Σ aᵢ·relu(Wᵢ·x) / √m, with the signs a fixed (eq. 3).

    The second half of the units mirrors the first with opposite signs, so Q starts at 0 everywhere.

    Args:
        observation_shape: The shape of one feature vector.
        width: The number of units m, which must be even.
    """

    def __init__(self, observation_shape: Sequence[int], *, width: int = 256) -> None:
        super().__init__()
        width, inputs = require_count("width", width, minimum=2), math.prod(observation_shape)
        if width % 2:
            raise ConfigurationError(
                f"width must be even, as the units start in mirrored pairs, but is {width}. "
                f"Use {width + 1}."
            )
        require_room_for(width * inputs, f"width={width}")
        signs = torch.randint(2, (width // 2,)) * 2.0 - 1
        self.weight = nn.Parameter(torch.randn(width // 2, inputs).repeat(2, 1))
        self.signs = nn.Buffer(torch.cat([signs, -signs]))

    def forward(self, features: Tensor) -> Tensor:
        # Unlike `relu`, `clamp` has slope 1 at 0, as the paper's indicator does.
        units = (features.flatten(1) @ self.weight.T).clamp(min=0)
        return (units * self.signs).sum(dim=-1) / math.sqrt(len(self.signs))
