"""Acting with an `MLP` in NumPy: for a few rows, PyTorch's dispatch costs ten times the sums."""

from typing import Any

import numpy as np
from torch import nn

from lightning_rl.networks.layers import FullPrecisionLinear
from lightning_rl.networks.mlp import MLP
from lightning_rl.types import Array

_MOST_ROWS = 64
_KNOWN_LAYERS = (nn.Linear, FullPrecisionLinear, nn.LayerNorm, nn.ReLU)


class NumPyMLP:
    """Computes on views of the network's own weights, so it is never out of date."""

    def __init__(self, network: MLP) -> None:
        self._network = network
        self._layers = list(network.layers)
        self._addresses: list[int] | None = None
        self._views: list[tuple[Any, ...]] | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self._network,)  # Copied views would no longer follow the weights.

    def __call__(self, observations: Array) -> Array | None:
        """The Q-values, or `None` where PyTorch must compute them."""
        if len(observations) > _MOST_ROWS:
            return None
        # Moving, casting or replacing a weight changes its address.
        addresses = [
            weight.data_ptr()
            for layer in self._layers
            for weight in layer._parameters.values()
            if weight is not None
        ]
        if addresses != self._addresses:
            self._addresses, self._views = addresses, self._make_views()
        if self._views is None:
            return None
        x = observations.reshape(len(observations), -1)
        for weight, bias, epsilon in self._views:
            if weight is None:
                np.maximum(x, 0, out=x)
            elif epsilon is None:
                x = np.dot(x, weight)
                x += bias
            else:
                x -= np.add.reduce(x, 1, keepdims=True) / len(weight)
                x *= weight / np.sqrt(np.vecdot(x, x)[:, None] / len(weight) + epsilon)
                x += bias
        return x

    def _make_views(self) -> list[tuple[Any, ...]] | None:
        if any(
            type(layer) not in _KNOWN_LAYERS or layer._forward_hooks or layer._forward_pre_hooks
            for layer in self._layers
        ) or not all(w.is_cpu and w.element_size() >= 4 for w in self._network.parameters()):
            return None
        views: list[tuple[Any, ...]] = []
        for layer in self._layers:
            if isinstance(layer, nn.Linear | nn.LayerNorm):
                weight, bias = layer.weight.detach().numpy().T, layer.bias.detach().numpy()
                views.append((weight, bias, getattr(layer, "eps", None)))
            else:
                views.append((None, None, None))
        return views
