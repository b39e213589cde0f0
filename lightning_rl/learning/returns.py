"""Returns over trajectories."""

import numpy as np
import torch
from torch import Tensor

from lightning_rl.types import Array


def n_step_return(rewards: Array, ended: Array, gamma: float) -> tuple[Array, Array]:
    """The discounted sum of each column of `rewards` `(n, B)`, and the number of its terms.

    A sum stops with the first step that `ended` an episode (Sutton and Barto 2018, eq. 7.1).
    """
    counts = np.ones(rewards.shape, bool)
    np.logical_and.accumulate(~ended[:-1], out=counts[1:])
    # Not a matrix product: BLAS would make the sum's last bit depend on the batch.
    terms = np.where(counts, rewards, 0) * gamma ** np.arange(float(len(rewards)))[:, None]
    return terms.sum(axis=0).astype(np.float32), counts.sum(axis=0)


def q_lambda_returns(
    reward: Tensor,
    next_value: Tensor,
    terminated: Tensor,
    truncated: Tensor,
    gamma: float,
    lambda_: float,
) -> Tensor:
    """Peng's Q(λ) along the first dimension (Gallici et al. 2025).

    Gₜ = rₜ + γ·[λ·Gₜ₊₁ + (1 − λ)·vₜ], where `next_value` vₜ is max Q of what step t led to. The
    last step and a truncated one take vₜ alone, and a terminated one takes nothing.
    """
    follows = (~(terminated | truncated)).to(next_value.dtype) * lambda_
    follows[-1] = 0
    own = reward + gamma * (1 - follows) * next_value.masked_fill(terminated, 0)
    returns = [own[-1]]
    for step in reversed(range(len(own) - 1)):
        returns.append(own[step].addcmul(follows[step], returns[-1], value=gamma))
    return torch.stack(returns[::-1])
