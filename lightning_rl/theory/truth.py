"""How far a network is from a known Q*."""

from dataclasses import dataclass

import numpy as np
from scipy.optimize import linear_sum_assignment

from lightning_rl.types import Array

_TIE = 1e-6


@dataclass(frozen=True)
class Solution:
    """The exact solution of an env, over the states that an episode can be in."""

    observations: Array
    q: Array
    weights: Array | None = None
    """W* of a one-layer network of eq. 4, a row a unit, where there is one."""

    def q_error(self, q: Array) -> float:
        """sup|Q − Q*|."""
        return float(np.abs(q - self.q).max())

    def suboptimal_share(self, q: Array) -> float:
        """C_t: the share of states whose greedy action is worse than the best, ties aside."""
        chosen = np.take_along_axis(self.q, q.argmax(axis=1)[:, None], axis=1)[:, 0]
        return float((chosen < self.q.max(axis=1) - _TIE).mean())

    def weight_error(self, layers: list[Array]) -> float | None:
        """e_t = ‖W − W*‖ under the best matching of units, if the network is of W*'s kind."""
        if self.weights is None or [layer.shape for layer in layers] != [self.weights.shape]:
            return None
        squared = ((layers[0][:, None] - self.weights) ** 2).sum(axis=2)
        if not np.isfinite(squared).all():
            return float("nan")
        return float(np.sqrt(squared[linear_sum_assignment(squared)].sum()))
