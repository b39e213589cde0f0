"""Implicit quantile networks (Dabney et al. 2018)."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from lightning_rl.networks.heads import Expectation

_COSINES = 64


class FractionEmbedding(nn.Module):
    """ReLU(Σₖ wₖ·cos(πkτ) + b), for k from 1 to 64 (eq. 4). Noisy layers leave it alone."""

    def __init__(self, feature_size: int) -> None:
        super().__init__()
        start = nn.Linear(_COSINES, feature_size)
        self.weight, self.bias = start.weight, start.bias

    def forward(self, fractions: Tensor) -> Tensor:
        waves = torch.pi * torch.arange(1, _COSINES + 1, device=fractions.device)
        cosines = (fractions[..., None] * waves).cos()
        return F.linear(cosines.to(self.weight.dtype), self.weight, self.bias).relu()


class QuantileFunction(nn.Module):
    """Gives each action's quantiles at K fractions τ, followed by those fractions: `(B, A·2K)`.

    Args:
        torso: From observations to `feature_size` features.
        head: From such features to one number for each action.
        num_fractions: How many τ are drawn for each observation, if none are given.
    """

    def __init__(
        self, torso: nn.Module, feature_size: int, head: nn.Module, num_fractions: int
    ) -> None:
        super().__init__()
        self.torso, self.embedding, self.head = torso, FractionEmbedding(feature_size), head
        self.num_fractions = num_fractions
        self.takes_uint8 = getattr(torso, "takes_uint8", False)

    def forward(self, observations: Any, fractions: Tensor | None = None) -> Tensor:
        features = self.torso(observations).relu()
        if fractions is None:
            fractions = torch.rand(features.shape[0], self.num_fractions, device=features.device)
        mixed = features[:, None] * self.embedding(fractions)
        quantiles = self.head(mixed.flatten(0, 1)).unflatten(0, mixed.shape[:2]).transpose(1, 2)
        return torch.cat([quantiles, fractions[:, None].expand_as(quantiles)], -1).flatten(1)


class ImplicitExpectation(Expectation):
    """Takes the mean at evenly spaced fractions, so that acting draws no chance."""

    _gives_fractions = True

    def forward(self, observations: Any) -> Tensor:
        count = self.distribution.outputs_per_action // 2
        device = next(self.parameters()).device
        midpoints = (torch.arange(count, device=device)[None] + 0.5) / count
        return self.distribution.mean(self.per_action(self.network(observations, midpoints)))
