"""Losses, one for each sample. Equation numbers without a name are those of Zhang et al."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional as F

Loss = Callable[[Tensor, Tensor], Tensor]
"""From Q(s, a) `(B,)` and its target `(B,)` to a loss `(B,)`."""


def squared_loss(value: Tensor, target: Tensor) -> Tensor:
    """½·(value − target)² for each sample. With the ½, the gradient of its mean is eq. 7."""
    return 0.5 * F.mse_loss(value, target, reduction="none")


def huber_loss(value: Tensor, target: Tensor) -> Tensor:
    """`squared_loss` for errors up to 1, and linear beyond."""
    return F.huber_loss(value, target, reduction="none")


LOSSES: dict[str, Loss] = {"huber": huber_loss, "squared": squared_loss}
"""The names that `DQN(loss=...)` takes."""


def categorical_loss(logits: Tensor, target: Tensor) -> Tensor:
    """The Kullback-Leibler divergence of each row's softmax from the `target` probabilities."""
    return F.kl_div(logits.log_softmax(-1), target, reduction="none").sum(-1)


def quantile_loss(
    quantiles: Tensor, samples: Tensor, kappa: float, fractions: Tensor | None = None
) -> Tensor:
    """Quantile regression of `(B, K)` on `(B, J)` (Dabney et al. 2018, eq. 10), per sample.

    Errors below `kappa` count by their square; at 0 the loss is exactly that of quantiles.
    `fractions` `(B, K)` say which quantiles they are. By default those are evenly spaced.
    """
    if fractions is None:
        count = quantiles.shape[1]
        places = torch.arange(count, device=quantiles.device, dtype=quantiles.dtype)
        fractions = (places + 0.5) / count
    guess, truth = torch.broadcast_tensors(quantiles[:, :, None], samples[:, None, :])
    distance = F.smooth_l1_loss(guess, truth, reduction="none", beta=kappa)
    weight = torch.where(truth < guess, 1 - fractions[..., None], fractions[..., None])
    return (weight * distance).mean(2).sum(1)


def weighted_mean(losses: Tensor, weight: Tensor | None) -> Tensor:
    return losses.mean() if weight is None else (weight * losses).mean()
