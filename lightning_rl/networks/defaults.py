"""Which Q-network an observation shape gets when none is asked for."""

from collections.abc import Callable, Sequence
from functools import partial

from torch import nn

from lightning_rl.networks.conv import ConvNet
from lightning_rl.networks.mlp import MLP

_SMALLEST_ATARI_NETWORK_SIDE = 36
_SMALLEST_GRID_SIDE = 5


def default_network(observation_shape: Sequence[int]) -> Callable[..., nn.Module]:
    """The Atari network for screens, one small convolution for grids, else an MLP."""
    side = min(observation_shape[1:]) if len(observation_shape) == 3 else 0
    if side >= _SMALLEST_ATARI_NETWORK_SIDE:
        return ConvNet
    if side >= _SMALLEST_GRID_SIDE:
        # LayerNorm makes up for not knowing whether cells count to 1 or to 255.
        return partial(
            ConvNet,
            channels=(16,),
            kernel_sizes=(3,),
            strides=(1,),
            hidden_sizes=(128,),
            layer_norm=True,
            pixel_scale=1.0,
        )
    return MLP
