"""The Q-network for images."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from lightning_rl._lightning.block_convolution import convolve_blocks, suits_blocks
from lightning_rl.errors import ConfigurationError, require_count, require_positive
from lightning_rl.networks.layers import dense_layers

_WEIGHT_OF_THE_LAST_FRAME = 0.5


class ConvNet(nn.Module):
    """Convolutions, then dense layers. The defaults are the three-convolution Atari network.

    Args:
        observation_shape: Channels, height and width of one observation.
        num_actions: The number of outputs.
        channels: Filters in each convolution.
        kernel_sizes: The side of each convolution's filters, in pixels.
        strides: The stride of each convolution, in pixels.
        hidden_sizes: Units in each dense hidden layer.
        layer_norm: Whether to normalise each dense hidden layer before its ReLU.
        pixel_offset: Subtracted from each pixel. It cancels out of `frame_differences`.
        pixel_scale: Divides each pixel, after the offset.
        crop_rows: If given, the network sees only the rows from the first of these to before the
            second.
        frame_differences: Whether the network sees a stack of frames as the changes from each to
            the next, and a fainter last frame. What moves then stands out from any background.
    """

    takes_uint8 = True

    def __init__(
        self,
        observation_shape: Sequence[int],
        num_actions: int,
        *,
        channels: Sequence[int] = (32, 64, 64),
        kernel_sizes: Sequence[int] = (8, 4, 3),
        strides: Sequence[int] = (4, 2, 1),
        hidden_sizes: Sequence[int] = (512,),
        layer_norm: bool = False,
        pixel_offset: float = 0.0,
        pixel_scale: float = 255.0,
        crop_rows: tuple[int, int] | None = None,
        frame_differences: bool = False,
    ) -> None:
        super().__init__()
        if len(observation_shape) != 3:
            raise ConfigurationError(
                "ConvNet takes images shaped (channels, height, width), but the observation shape "
                f"is {tuple(observation_shape)}. Use lightning_rl.networks.MLP."
            )
        if not len(channels) == len(kernel_sizes) == len(strides) > 0:
            raise ConfigurationError(
                "channels, kernel_sizes and strides need one entry for each convolution, but have "
                f"{len(channels)}, {len(kernel_sizes)} and {len(strides)}."
            )
        self.frame_differences = bool(frame_differences)
        self.pixel_offset = float(pixel_offset)
        self.pixel_scale = require_positive("pixel_scale", pixel_scale)

        depth, height, width = observation_shape
        self.rows = slice(*(crop_rows or (0, height)))
        if not 0 <= self.rows.start < self.rows.stop <= height:
            raise ConfigurationError(
                f"crop_rows must rise within 0 to {height}, but is {crop_rows}."
            )
        height = self.rows.stop - self.rows.start
        convolutions: list[nn.Module] = []
        for filters, kernel, stride in zip(channels, kernel_sizes, strides, strict=True):
            require_count("Each of channels, kernel_sizes, strides", min(filters, kernel, stride))
            height, width = ((side - kernel) // stride + 1 for side in (height, width))
            if min(height, width) < 1:
                raise ConfigurationError(
                    f"Images shaped {tuple(observation_shape)} are too small for kernel_sizes="
                    f"{list(kernel_sizes)} with strides={list(strides)}. Lower either."
                )
            convolutions += [nn.Conv2d(depth, filters, kernel, stride), nn.ReLU(inplace=True)]
            depth = filters
        self.convolutions = nn.Sequential(*convolutions)
        self.convolutions.to(memory_format=torch.channels_last)  # type: ignore[call-overload]
        self.head = nn.Sequential(
            *dense_layers(depth * height * width, hidden_sizes, num_actions, layer_norm=layer_norm)
        )

    def forward(self, observations: Tensor) -> Tensor:
        pixels = observations[:, :, self.rows]
        if self.frame_differences:
            features = self.convolutions(self._differences(pixels))
        elif suits_blocks(self.convolutions, pixels):
            features = convolve_blocks(self.convolutions, pixels, self._scaled)
        else:
            # Stacking the planes is the quickest way to channels-last, which convolutions want.
            features = self.convolutions(self._scaled(torch.stack(pixels.unbind(1), dim=-1)))
        q: Tensor = self.head(features.permute(0, 2, 3, 1).flatten(1))
        return q

    def _differences(self, pixels: Tensor) -> Tensor:
        """For speed, one matrix product subtracts, scales and puts the channels last."""
        frames = pixels.to(next(self.parameters()).dtype).flatten(2)
        centred = frames - frames[:, -1:].mean(2, keepdim=True)
        same = torch.eye(frames.shape[1], dtype=frames.dtype, device=frames.device)
        mixing = torch.cat([same.diff(dim=1), same[:, -1:] * _WEIGHT_OF_THE_LAST_FRAME], dim=1)
        planes = centred.mT.bmm((mixing / self.pixel_scale).expand(frames.shape[0], -1, -1))
        return planes.unflatten(1, pixels.shape[2:]).permute(0, 3, 1, 2)

    def _scaled(self, channels_last: Tensor) -> Tensor:
        pixels = channels_last.to(next(self.parameters()).dtype).permute(0, 3, 1, 2)
        if self.pixel_offset:
            pixels.sub_(self.pixel_offset)
        return pixels.mul_(1 / self.pixel_scale)
