"""The Q-network for vector observations."""

import math
from collections.abc import Sequence

from torch import Tensor, nn

from lightning_rl.networks.layers import dense_layers


class MLP(nn.Module):
    """A ReLU perceptron on the flattened observation.

    Args:
        observation_shape: The shape of one observation.
        num_actions: The number of outputs.
        hidden_sizes: Units in each hidden layer.
        layer_norm: Whether to normalise each hidden layer before its ReLU.
    """

    def __init__(
        self,
        observation_shape: Sequence[int],
        num_actions: int,
        *,
        hidden_sizes: Sequence[int] = (128, 128),
        layer_norm: bool = True,
    ) -> None:
        super().__init__()
        inputs = math.prod(observation_shape)
        layers = dense_layers(inputs, hidden_sizes, num_actions, layer_norm=layer_norm)
        self.layers = nn.Sequential(*layers)

    def forward(self, observations: Tensor) -> Tensor:
        q: Tensor = self.layers(observations.flatten(1))
        return q
