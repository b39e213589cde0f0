"""Terms that are added to the TD loss, one for each sample."""

import torch
from torch import Tensor

from lightning_rl.learning.targets import action_value


def cql_penalty(q: Tensor, action: Tensor, action_mask: Tensor | None = None) -> Tensor:
    """ln Σ exp Q(s, ·) − Q(s, a), over the legal actions (Kumar et al. 2020, eq. 4)."""
    legal = q if action_mask is None else q.masked_fill(action_mask.logical_not(), -torch.inf)
    return legal.logsumexp(-1) - action_value(q, action)
