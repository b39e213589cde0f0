"""Our dense networks in NumPy: for a few rows, PyTorch's dispatch costs ten times the sums."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from lightning_rl._lightning.torch_internals import Unchanged
from lightning_rl.networks.encoders import MLP, Encoders
from lightning_rl.networks.factors import Factors
from lightning_rl.networks.inference import evaluating, first_weight, run_network
from lightning_rl.networks.layers import FullPrecisionLinear
from lightning_rl.networks.q_network import QNetwork
from lightning_rl.networks.scales import MOST_KNEES, ObservationScale
from lightning_rl.types import Array

_MOST_ROWS = 64
Layer = Callable[[Array], Array]


class Preferences:
    """From observations to scores that rank the actions as the Q-values do, in eval mode.

    It computes on views of the network's weights where it can, and else calls the network.
    """

    _is_unchanged: Unchanged

    def __init__(self) -> None:
        self._network: nn.Module | None = None
        self._layers: list[Layer] | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), ()  # Copied views would no longer follow the weights.

    def __call__(self, network: nn.Module, observations: Array) -> Array:
        if network is not self._network or not self._is_unchanged():
            self._network, self._is_unchanged = network, Unchanged(network)
            try:
                self._layers = None if self._is_unchanged.has_hooks else [*_layers_of(network)]
            except _NeedsPyTorch:
                self._layers = None
        if (
            self._layers is None
            or len(observations) > _MOST_ROWS
            or torch.is_autocast_enabled("cpu")
        ):
            weight = first_weight(network)
            inputs = torch.from_numpy(observations).to(weight.device)
            with evaluating(network):
                return preferences(network, inputs, weight.dtype).cpu().numpy()
        x = observations.reshape(len(observations), -1)
        for layer in self._layers:
            x = layer(x)
        return x


def preferences(network: nn.Module, observations: Any, dtype: torch.dtype) -> Tensor:
    if isinstance(network, QNetwork) and network.factors is not None:
        return network(observations, relative=True)
    return run_network(network, observations, dtype)


class _NeedsPyTorch(Exception):
    pass


def _layers_of(part: Any, *, is_outermost: bool = True) -> Iterator[Layer]:
    kind, inner = type(part), partial(_layers_of, is_outermost=False)
    if "forward" in vars(part):
        raise _NeedsPyTorch
    if kind is QNetwork and is_outermost and part.distribution is None and part.takes_one_array:
        for piece in (*part.observation_scales, part.body):
            yield from inner(piece)
        count = part.factors.in_features if part.factors else part.num_actions
        yield lambda x: x[:, -count:]  # Neither the state's value nor the unit changes the order.
        yield from inner(part.factors) if part.factors else ()
    elif kind is MLP or (kind is Encoders and part.is_dense):
        for piece in [part.layers] if kind is MLP else (*part.encoders, part.head):
            yield from inner(piece)
    elif kind is nn.Sequential and not is_outermost:
        for piece in part:
            yield from inner(piece)
    elif kind in (nn.Linear, FullPrecisionLinear) and not is_outermost:
        yield partial(_linear, _view(part.weight).T, _view(part.bias)[None])
    elif kind is nn.LayerNorm and len(part.normalized_shape) == 1:
        weight, bias = _view(part.weight)[None], _view(part.bias)[None]
        mean = np.full((weight.size, 1), 1 / weight.size, weight.dtype)
        yield partial(_normalised, weight, bias, mean, part)
    elif kind is nn.ReLU:
        yield partial(np.maximum, np.zeros((), np.float32))
    elif kind is ObservationScale and part.center.ndim == 1:
        yield partial(_scaled, *map(_view, (part.center, part.gain, part.knee)))
    elif kind is Factors and len(part.runs) == 1 and part.runs[0][2]:
        curves = _view(part.curves(part.runs[0][1]))
        yield lambda x: np.dot(x.reshape(-1, len(curves))[:, 1:], curves[1:]).reshape(len(x), -1)
    else:
        raise _NeedsPyTorch


def _view(weight: Any) -> Array:
    if type(weight) not in (nn.Parameter, Tensor) or not weight.is_cpu or weight.itemsize < 4:
        raise _NeedsPyTorch
    return weight.detach().numpy()


def _linear(weight: Array, bias: Array, x: Array) -> Array:
    x = x.dot(weight)
    x += bias
    return x


def _normalised(weight: Array, bias: Array, mean: Array, norm: nn.LayerNorm, x: Array) -> Array:
    x = x - x.dot(mean)
    x /= np.sqrt((x * x).dot(mean) + norm.eps)
    x *= weight
    x += bias
    return x


def _scaled(center: Array, gain: Array, knee: Array, x: Array) -> Array:
    z = (x - center) * gain
    if np.abs(z).max(initial=0) <= knee:
        return z
    return z.clip(-knee, knee) * (1 + np.log((np.abs(z) / knee).clip(1.0, MOST_KNEES)))
