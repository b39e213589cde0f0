"""Noisy layers (Fortunato et al. 2018), whose noise is on only inside `with Noise(network)()`."""

import copy
import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from lightning_rl._lightning.torch_internals import all_children
from lightning_rl.errors import ConfigurationError


class NoisyLinear(nn.Module):
    """A linear layer whose weights carry factorised Gaussian noise of a learned size.

    Train and eval mode do nothing to it: a target network is in eval mode and needs its noise.

    Args:
        mean: The layer that it is without noise.
        std: σ₀. Each weight's noise starts at this over the root of the number of inputs.
    """

    def __init__(self, mean: nn.Linear, std: float = 0.5) -> None:
        super().__init__()
        self.mean = mean
        self.in_features, self.out_features = mean.in_features, mean.out_features
        size = std / math.sqrt(mean.in_features)
        self.weight_std = nn.Parameter(torch.full_like(mean.weight, size))
        self.bias_std = nn.Parameter(mean.weight.new_full((mean.out_features,), size))
        self.draw: list[Callable[[Tensor, int], Tensor]] = []
        """Empty while the noise is off. A list, as setting a module's attribute is slow."""

    def forward(self, input: Tensor) -> Tensor:
        output: Tensor = self.mean(input)
        if not self.draw:
            return output
        outputs, inputs = self.weight_std.shape
        normal = self.draw[-1](input, inputs + outputs)
        factors = normal.abs().sqrt_().copysign_(normal)
        input_noise, output_noise = factors.split_with_sizes([inputs, outputs], dim=-1)
        spread = F.linear(input * input_noise, self.weight_std, self.bias_std)
        return torch.addcmul(output, spread, output_noise)


def add_noise(network: nn.Module, std: float) -> nn.Module:
    """A copy of `network` on the same weights, with a `NoisyLinear` for each `nn.Linear`."""
    network = copy.deepcopy(
        network, {id(weight): weight for weight in network.state_dict(keep_vars=True).values()}
    )
    if isinstance(network, nn.Linear):
        return NoisyLinear(network, std)
    for parent in list(network.modules()):
        # Attention reads its layers' weights and never calls them.
        if not isinstance(parent, NoisyLinear | nn.MultiheadAttention):
            for name, child in all_children(parent):
                if isinstance(child, nn.Linear):
                    setattr(parent, name, NoisyLinear(child, std))
    if not Noise(network):
        raise ConfigurationError(
            f"noisy_std adds noise to nn.Linear layers, and {type(network).__name__} has none. "
            "Remove noisy_std, or use another network."
        )
    return network


class Noise:
    """The switch of the noisy layers in some networks. It is false if they have none."""

    def __init__(self, *networks: nn.Module) -> None:
        self._networks = networks

    def _layers(self) -> list[NoisyLinear]:
        parts = (part for network in self._networks for part in network.modules())
        return [part for part in parts if isinstance(part, NoisyLinear)]

    def __bool__(self) -> bool:
        return bool(self._layers())

    @contextmanager
    def __call__(
        self, rng: np.random.Generator | None = None, *, num_envs: int = 0
    ) -> Iterator[None]:
        """Inside, each forward pass draws new noise.

        It comes from PyTorch's generator and serves the whole batch. With `rng` each row gets its
        own, so that envs explore independently. Where a layer sees several rows for each of
        `num_envs`, as in IQN, those share a draw, or their mean would average the noise away.
        """

        def for_each_row(input: Tensor, size: int) -> Tensor:
            assert rng is not None
            rows = math.prod(input.shape[:-1])
            is_shared = 0 < num_envs < rows and len(input) % num_envs == 0
            draws = num_envs if is_shared else rows
            normal = torch.from_numpy(rng.standard_normal((draws, size), np.float32)).to(input)
            if draws < rows:
                normal = normal.repeat_interleave(rows // draws, dim=0)
            return normal.view(*input.shape[:-1], size)

        for layer in (layers := self._layers()):
            layer.draw.append(_for_the_batch if rng is None else for_each_row)
        try:
            yield
        finally:
            for layer in layers:
                layer.draw.pop()


def _for_the_batch(input: Tensor, size: int) -> Tensor:
    return torch.randn(size, dtype=input.dtype, device=input.device)
