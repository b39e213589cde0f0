"""What a network's outputs can mean: a state value with advantages, or a distribution."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from lightning_rl.distributions import ImplicitQuantiles, ReturnDistribution
from lightning_rl.errors import ConfigurationError
from lightning_rl.functional import with_state_value
from lightning_rl.networks.inference import first_weight, run_network

_COSINES = 64


class Dueling(nn.Module):
    """Reads a network's outputs as a state value, followed by an advantage for each action.

    The network has one output more than there are actions, or K times that for a distribution.
    """

    def __init__(self, network: nn.Module, num_actions: int) -> None:
        super().__init__()
        self.network, self.num_actions = network, num_actions
        self.takes_uint8 = getattr(network, "takes_uint8", False)

    def forward(self, observations: Tensor) -> Tensor:
        return with_state_value(self.network(observations), self.num_actions)


class Expectation(nn.Module):
    """Reads a network's outputs as a distribution for each action, and gives their means."""

    takes_uint8 = True

    def __init__(self, network: nn.Module, distribution: ReturnDistribution) -> None:
        super().__init__()
        if isinstance(distribution, ImplicitQuantiles):
            raise ConfigurationError(
                "Expectation cannot give a network the fractions that IQN needs. Pass the "
                "distribution to DQN(distribution=...), which builds that head."
            )
        self.network, self.distribution = network, distribution

    def outputs(self, observations: Tensor) -> Tensor:
        """Those of each action's distribution, `(B, A, K)`."""
        outputs = run_network(self.network, observations, first_weight(self).dtype)
        return outputs.unflatten(1, (-1, self.distribution.outputs_per_action))

    def forward(self, observations: Tensor) -> Tensor:
        return self.distribution.mean(self.outputs(observations))


class FractionEmbedding(nn.Module):
    """ReLU(Σₖ wₖ·cos(πkτ) + b), k = 1…64 (Dabney et al. 2018, eq. 4). It takes no noise."""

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

    def forward(self, observations: Tensor, fractions: Tensor | None = None) -> Tensor:
        features = self.torso(observations).relu()
        if fractions is None:
            fractions = torch.rand(features.shape[0], self.num_fractions, device=features.device)
        mixed = features[:, None] * self.embedding(fractions)
        quantiles = self.head(mixed.flatten(0, 1)).unflatten(0, mixed.shape[:2]).transpose(1, 2)
        return torch.cat([quantiles, fractions[:, None].expand_as(quantiles)], -1).flatten(1)
