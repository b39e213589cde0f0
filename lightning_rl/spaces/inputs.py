"""Masks, and checks on what a policy is given.

An argmax would answer NaN, or no legal action, with 0.
"""

from typing import Any, TypeVar

import numpy as np
import torch

from lightning_rl.errors import ConfigurationError, NonFiniteError
from lightning_rl.types import Array

BatchT = TypeVar("BatchT", Array, torch.Tensor)


def as_mask(mask: Any, num_actions: int, name: str) -> Array:
    flat = np.ravel(mask.cpu() if isinstance(mask, torch.Tensor) else mask)
    if flat.size != num_actions:
        raise ConfigurationError(
            f"{name} has {flat.size} entries, but the env has {num_actions} actions. Give it one "
            "entry for each."
        )
    if flat.dtype != bool and (flat.dtype.kind not in "iuf" or not flat.min() >= 0):
        raise ConfigurationError(
            f"{name} is {mask!r}. Give it 1 for a legal action and 0 for any other."
        )
    return flat


def require_finite_rows(observations: BatchT) -> BatchT:
    finite: Any = (torch.isfinite if torch.is_tensor(observations) else np.isfinite)(observations)
    if not finite.all():
        rows = finite.reshape(len(finite), -1).all(1).tolist()
        which = f"Row {rows.index(False)} of the observations" if rows[1:] else "The observation"
        raise NonFiniteError(f"{which} holds NaN or an infinite value. Fix it or leave it out.")
    return observations
