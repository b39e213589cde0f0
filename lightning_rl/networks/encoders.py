"""The networks for vectors, and for any mix of vectors and images."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from lightning_rl.networks.layers import dense_layers

# From this many pixels a side: the filters, their side and their stride in each convolution.
_CONVOLUTIONS = {
    64: ((32, 8, 4), (64, 4, 2), (64, 3, 1)),
    32: ((16, 4, 4), (32, 3, 2)),
    16: ((16, 4, 2), (32, 3, 2)),
    5: ((16, 3, 1),),
}


def convolutions_for(shape: Sequence[int]) -> tuple[tuple[int, int, int], ...]:
    """None for a vector, or for a grid too small to have an image's structure."""
    side = min(shape[-2:]) if 2 <= len(shape) <= 4 else 0
    return next((layers for least, layers in _CONVOLUTIONS.items() if side >= least), ())


def has_screens(shape: Sequence[int] | Mapping[str, Sequence[int]]) -> bool:
    """Whether any leaf is an image large enough for several convolutions."""
    shapes = shape.values() if isinstance(shape, Mapping) else [shape]
    return any(len(convolutions_for(each)) > 1 for each in shapes)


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


class Encoders(nn.Module):
    """An encoder for each leaf of the observation, and dense layers on all that they give.

    An image or a grid gets convolutions to suit its size, and stacked frames count as channels.
    All other leaves share a dense layer, which for a one-hot value is an embedding.

    Args:
        observation_shape: The shape of one observation, or a mapping of its leaves' shapes.
        num_actions: The number of outputs.
        hidden_sizes: The outputs of each encoder, and then the units of each further layer.
    """

    def __init__(
        self,
        observation_shape: Sequence[int] | Mapping[str, Sequence[int]],
        num_actions: int,
        *,
        hidden_sizes: Sequence[int] = (128, 128),
    ) -> None:
        super().__init__()
        shapes = (
            observation_shape if isinstance(observation_shape, Mapping) else {"": observation_shape}
        )
        self._pictures = [name for name, shape in shapes.items() if convolutions_for(shape)]
        self._vectors = [name for name in shapes if name not in self._pictures]
        width, *later = hidden_sizes
        self.encoders = nn.ModuleList(_picture_encoder(shapes[n], width) for n in self._pictures)
        if self._vectors:
            inputs = sum(math.prod(shapes[name]) for name in self._vectors)
            self.encoders.append(nn.Sequential(*_dense(inputs, width)))
        inputs = width * len(self.encoders)
        self.head = nn.Sequential(*dense_layers(inputs, later, num_actions, layer_norm=True))

    @property
    def is_dense(self) -> bool:
        """Whether it takes one array, and no image."""
        return self._vectors == [""]

    @property
    def layers(self) -> nn.Sequential:
        """The dense layers after the encoders."""
        return self.head

    def forward(self, observations: Any) -> Tensor:
        leaves = {"": observations} if isinstance(observations, Tensor) else observations
        inputs = [leaves[name][:, None].flatten(1, -3) for name in self._pictures]
        if self._vectors:
            inputs.append(_side_by_side([leaves[name].flatten(1) for name in self._vectors]))
        pairs = zip(self.encoders, inputs, strict=True)
        return self.head(_side_by_side([encoder(each) for encoder, each in pairs]))


def _side_by_side(parts: list[Tensor]) -> Tensor:
    return torch.cat(parts, 1) if parts[1:] else parts[0]


def _dense(inputs: int, width: int) -> list[nn.Module]:
    return dense_layers(inputs, [width], 1, layer_norm=True)[:-1]


def _picture_encoder(shape: Sequence[int], width: int) -> nn.Module:
    depth, sides = math.prod(shape[:-2]), list(shape[-2:])
    layers: list[nn.Module] = []
    for filters, kernel, stride in convolutions_for(shape):
        # Padded where a stride would leave the last rows or columns unseen.
        padding = [((kernel - side) % stride + 1) // 2 for side in sides]
        layers += [
            nn.Conv2d(depth, filters, kernel, stride, (padding[0], padding[1])),
            nn.ReLU(inplace=True),
        ]
        sides = [(s + 2 * p - kernel) // stride + 1 for s, p in zip(sides, padding, strict=True)]
        depth = filters
    features = depth * (math.prod(sides) + 1)
    return nn.Sequential(*layers, _WhereAndWhether(math.prod(sides)), *_dense(features, width))


class _WhereAndWhether(nn.Module):
    """Each filter at each place, and its greatest value, so that what is learnt of a thing in one
    place holds in all. That value is weighed to count as much as all the places together."""

    def __init__(self, places: int) -> None:
        super().__init__()
        self._weight = math.sqrt(places)

    def forward(self, maps: Tensor) -> Tensor:
        return torch.cat([maps.flatten(1), maps.amax((2, 3)) * self._weight], 1)
