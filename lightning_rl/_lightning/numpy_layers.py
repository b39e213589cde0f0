"""Dense layers in NumPy: for a few rows, PyTorch's dispatch costs ten times the sums."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import nn

from lightning_rl._lightning.torch_internals import forward_hooks

_MOST_ROWS = 64


class NumPyLayers:
    """Computes on views of the weights that the layers have now, or steps aside."""

    def __init__(self, linear_types: Sequence[type[nn.Module]]) -> None:
        self._linear_types = linear_types
        self._parts: list[Any] = []
        self._addresses: list[Any] | None = None
        self._views: list[tuple[Any, ...]] | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self._linear_types,)  # Copied views would no longer follow the weights.

    def __call__(self, network: nn.Module, observations: NDArray[Any]) -> NDArray[Any] | None:
        """The outputs of a network that only runs its `layers`, or `None` if PyTorch must."""
        sequence: Any = network._modules["layers"]
        parts = [network, sequence, *sequence._modules.values()]
        if parts != self._parts:
            self._parts, self._hooks, self._addresses = parts, forward_hooks(*parts), None
        if len(observations) > _MOST_ROWS or any(self._hooks) or torch.is_autocast_enabled("cpu"):
            return None
        addresses = []  # Moving, casting or replacing a weight changes its address.
        for part in map(vars, parts):
            if "forward" in part:
                return None
            for weight in part["_parameters"].values():
                addresses.append(None if weight is None else weight.data_ptr())
        if addresses != self._addresses:
            self._addresses, self._views = addresses, self._make_views(sequence)
        if self._views is None:
            return None
        x = observations.reshape(len(observations), -1)
        for weight, bias, norm in self._views:
            if weight is None:
                np.maximum(x, 0, out=x)
            elif norm is None:
                x = np.dot(x, weight)
                x += bias
            else:
                x -= np.add.reduce(x, 1, keepdims=True) / len(weight)
                x *= weight / np.sqrt(np.vecdot(x, x)[:, None] / len(weight) + norm.eps)
                x += bias
        return x

    def _make_views(self, layers: nn.Sequential) -> list[tuple[Any, ...]] | None:
        views: list[tuple[Any, ...]] = []
        for layer in layers:
            # Only a linear layer may come first: the others would write into the observations.
            kinds = (*self._linear_types, nn.LayerNorm, nn.ReLU) if views else self._linear_types
            weights: list[Any] = [layer._parameters.get(name) for name in ("weight", "bias")]
            if type(layer) not in kinds or type(layers) is not nn.Sequential:
                return None
            if type(layer) is nn.ReLU:
                views.append((None, None, None))
            elif all(type(w) is nn.Parameter and w.is_cpu and w.itemsize >= 4 for w in weights):
                weight, bias = (each.detach().numpy() for each in weights)
                views.append((weight.T, bias, layer if type(layer) is nn.LayerNorm else None))
            else:
                return None
        return views
