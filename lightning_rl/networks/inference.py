"""Running a network to act or to form a target, as opposed to training it."""

import itertools

import torch
from torch import Tensor, nn

from lightning_rl.networks.conv import ConvNet
from lightning_rl.networks.heads import Dueling, Expectation
from lightning_rl.networks.layers import FullPrecisionLinear, WideLinear
from lightning_rl.networks.mlp import MLP
from lightning_rl.networks.noisy import NoisyLinear
from lightning_rl.networks.numpy_mlp import NumPyMLP
from lightning_rl.types import Array

# Layers that compute the same in train and eval mode, and so need no switching.
_MODELESS = (
    MLP,
    ConvNet,
    Dueling,
    Expectation,
    NoisyLinear,
    WideLinear,
    FullPrecisionLinear,
    nn.Sequential,
    nn.Linear,
    nn.Conv2d,
    nn.LayerNorm,
    nn.ReLU,
    nn.Flatten,
)


def run_network(network: nn.Module, observations: Tensor, dtype: torch.dtype) -> Tensor:
    """The network's output, in at least float32: in bfloat16, 100 × 0.999 is still 100.

    Observations are cast to `dtype` without scaling. A network with `takes_uint8 = True` gets
    pixels as they are stored, and casts them itself.
    """
    if observations.dtype != dtype and not (
        observations.dtype == torch.uint8 and getattr(network, "takes_uint8", False)
    ):
        observations = observations.to(dtype)
    output: Tensor = network(observations)
    return output.float() if output.element_size() < 4 else output


def first_weight(network: nn.Module) -> Tensor:
    """A tensor that tells the network's device and dtype."""
    weights = itertools.chain(network.parameters(), network.buffers())
    return next((weight for weight in weights if weight.is_floating_point()), torch.empty(0))


class Inference:
    """Calls a network in eval mode and without gradients, and leaves its mode as it was.

    Dropout must not shake the greedy action, and BatchNorm must not learn from acting.
    """

    def __init__(self, network: nn.Module) -> None:
        self.network = network
        self._switched = [part for part in network.modules() if type(part) not in _MODELESS]
        self._shortcut = NumPyMLP(network) if type(network) is MLP else None

    def __call__(self, observations: Tensor, dtype: torch.dtype | None = None) -> Tensor:
        """`dtype` is that of the weights, for a caller who knows it."""
        training = [part for part in self._switched if part.training]
        for part in training:
            part.training = False
        try:
            with torch.no_grad():
                return run_network(
                    self.network, observations, dtype or first_weight(self.network).dtype
                )
        finally:
            for part in training:
                part.training = True

    def from_numpy(self, observations: Array) -> Array:
        if self._shortcut is not None and (q := self._shortcut(observations)) is not None:
            return q
        weight = first_weight(self.network)
        return self(torch.from_numpy(observations).to(weight.device), weight.dtype).cpu().numpy()
