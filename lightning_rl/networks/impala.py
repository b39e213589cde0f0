"""The residual network of IMPALA (Espeholt et al. 2018), for images."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from lightning_rl.errors import ConfigurationError, optional_count, require_count, require_positive
from lightning_rl.networks.layers import dense_layers


class Impala(nn.Module):
    """Stages of a convolution, a halving max-pool and residual blocks; then dense layers.

    Args:
        observation_shape: Channels, height and width of one observation.
        num_actions: The number of outputs.
        channels: Filters in each stage.
        blocks: Residual blocks in each stage.
        spectral_norm: Whether each convolution of those blocks is divided by its spectral norm.
        pooled_size: If given, the side to which the last feature maps are max-pooled.
        hidden_sizes: Units in each dense hidden layer. With `None` there is no dense layer at all,
            and the outputs are the features.
        layer_norm: Whether to normalise each dense hidden layer before its ReLU.
        pixel_scale: Divides each pixel.
    """

    takes_uint8 = True

    def __init__(
        self,
        observation_shape: Sequence[int],
        num_actions: int,
        *,
        channels: Sequence[int] = (16, 32, 32),
        blocks: int = 2,
        spectral_norm: bool = False,
        pooled_size: int | None = None,
        hidden_sizes: Sequence[int] | None = (256,),
        layer_norm: bool = False,
        pixel_scale: float = 255.0,
    ) -> None:
        super().__init__()
        if len(observation_shape) != 3:
            raise ConfigurationError(
                "Impala takes images shaped (channels, height, width), but the observation shape "
                f"is {tuple(observation_shape)}. Reshape it with a wrapper."
            )
        require_count("The length of channels", len(channels))
        self.pixel_scale = require_positive("pixel_scale", pixel_scale)
        blocks = require_count("blocks", blocks, minimum=0)
        depth, height, width = observation_shape
        layers: list[nn.Module] = []
        for filters in channels:
            require_count("Each of channels", filters)
            layers += [nn.Conv2d(depth, filters, 3, padding=1), nn.MaxPool2d(3, 2, padding=1)]
            layers += [_Residual(filters, spectral_norm) for _ in range(blocks)]
            depth, height, width = filters, (height + 1) // 2, (width + 1) // 2
        layers.append(nn.ReLU())
        if side := optional_count("pooled_size", pooled_size):
            layers.append(_MaxPoolTo(side))
            height = width = side
        self.convolutions = nn.Sequential(*layers)
        self.convolutions.to(memory_format=torch.channels_last)  # type: ignore[call-overload]
        self.head = nn.Sequential()
        if hidden_sizes is not None:
            features = depth * height * width
            self.head.extend(
                dense_layers(features, hidden_sizes, num_actions, layer_norm=layer_norm)
            )

    def forward(self, observations: Tensor) -> Tensor:
        pixels = observations.to(next(self.parameters()).dtype) / self.pixel_scale
        features = self.convolutions(pixels.contiguous(memory_format=torch.channels_last))
        return self.head(features.permute(0, 2, 3, 1).flatten(1))


class _Residual(nn.Module):
    def __init__(self, channels: int, spectral_norm: bool) -> None:
        super().__init__()
        layer = _SpectralConv2d if spectral_norm else nn.Conv2d
        self.first, self.second = (layer(channels, channels, 3, padding=1) for _ in range(2))

    def forward(self, features: Tensor) -> Tensor:
        return features + self.second(self.first(features.relu()).relu())


class _SpectralConv2d(nn.Conv2d):
    """Divides its weights by their largest singular value (Miyato et al. 2018).

    PyTorch's own `spectral_norm` cannot be pickled, which spawned ranks need.
    """

    singular_vector: Tensor

    def __init__(self, inputs: int, outputs: int, kernel_size: int, *, padding: int) -> None:
        super().__init__(inputs, outputs, kernel_size, padding=padding)
        vectors = torch.linalg.svd(self.weight.detach().flatten(1), full_matrices=False).U
        self.register_buffer("singular_vector", vectors[:, 0].clone())

    def forward(self, input: Tensor) -> Tensor:
        matrix, vector = self.weight.flatten(1), self.singular_vector
        if self.training:
            with torch.no_grad():  # One step of the power method follows the weights.
                vector.copy_(F.normalize(matrix @ (vector @ matrix), dim=0))
        norm = torch.linalg.vector_norm(vector.clone() @ matrix)
        return F.conv2d(input, self.weight / norm, self.bias, padding=self.padding)


class _MaxPoolTo(nn.Module):
    """As `nn.AdaptiveMaxPool2d`, which has no ONNX form and no deterministic gradient on a GPU."""

    def __init__(self, side: int) -> None:
        super().__init__()
        self.side = side

    def forward(self, maps: Tensor) -> Tensor:
        for dim in (2, 3):
            size, maxima = maps.shape[dim], []
            for cell in range(self.side):
                start, stop = cell * size // self.side, -(-(cell + 1) * size // self.side)
                maxima.append(maps.narrow(dim, start, stop - start).amax(dim))
            maps = torch.stack(maxima, dim)
        return maps
