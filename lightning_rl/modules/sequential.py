"""Algorithm 1 of Cayci et al. for a run of samples, in closed form."""

import math
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from lightning_rl.networks import TwoLayerReLU


@torch.no_grad()
def run_single_sample_updates(
    network: TwoLayerReLU,
    features: Tensor,
    next_features: Tensor,
    reward: Tensor,
    discount: Tensor,
    step_sizes: Tensor,
    project: Callable[[Tensor], Tensor] | None,
) -> tuple[Tensor, Tensor]:
    """Update `network` once for each sample in turn. Returns the mean iterate and the TD errors.

    The steps depend on each other and are tiny, so they run in NumPy on the CPU, in float64.
    """
    weight = network.weight.cpu().double().numpy().T.copy()
    signs = network.signs.cpu().double().numpy() / math.sqrt(len(network.signs))
    pairs = torch.stack([features.flatten(1), next_features.flatten(1)], dim=1).cpu().double()
    as_tensor, total, errors = torch.from_numpy(weight).T, np.zeros_like(weight), []
    columns = pairs.numpy(), reward.tolist(), discount.tolist(), step_sizes.tolist()
    with np.errstate(over="ignore", invalid="ignore"):  # The module reports divergence.
        for pair, r, gamma, alpha in zip(*columns, strict=True):
            inputs = np.dot(pair, weight)
            slopes = (inputs >= 0) * signs
            q, next_q = np.vecdot(slopes, inputs).tolist()
            errors.append(error := r + gamma * next_q - q)
            weight += pair[0, :, None] * (alpha * error * slopes[0])
            if project is not None:
                as_tensor.copy_(project(as_tensor))
            total += weight
    network.weight.copy_(as_tensor.to(dtype := network.weight.dtype))
    mean = torch.from_numpy(total.T / len(errors)).to(dtype)
    return mean.to(network.weight), torch.tensor(errors).to(network.weight)
