"""Masks, joint actions, and checks on what a policy is given.

An argmax would answer NaN, or no legal action, with 0.
"""

from collections.abc import Mapping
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


class JointActions:
    """MultiDiscrete and MultiBinary actions as one choice among all their combinations.

    Those are numbered with the last entry counting fastest, as NumPy lays them out.
    """

    def __init__(self, description: Mapping[str, Any]) -> None:
        self._sizes = sizes = list(description["sizes"])
        choices = np.stack(np.unravel_index(np.arange(description["n"]), sizes), axis=1)
        values = (choices + description["starts"]).astype(description["dtype"])
        self.table = values.reshape(len(values), *description["env_shape"])
        """The env's own array for each combination."""
        self.mask_entries = choices + np.cumsum([0, *sizes[:-1]])
        """For each combination, the entries that must allow it in a mask of single choices."""

    def is_of_single_choices(self, shape: tuple[int, ...]) -> bool:
        return list(shape) != self._sizes and np.prod(shape) == sum(self._sizes)

    def mask(self, given: Any, name: str) -> Array:
        """From a mask for each entry, side by side or in a tuple, or one over all combinations."""
        if isinstance(given, tuple) and all(np.ndim(part) == 1 for part in given):
            given = np.concatenate(given)
        if self.is_of_single_choices(np.shape(given)):
            return as_mask(given, sum(self._sizes), name)[self.mask_entries].all(axis=1)
        if np.size(given) != len(self.table):
            raise ConfigurationError(
                f"{name} has {np.size(given)} entries. Give it {sum(self._sizes)}, for the choices "
                f"of each entry in turn, or the shape {tuple(self._sizes)} for the combinations."
            )
        return as_mask(given, len(self.table), name)


def require_finite_rows(observations: BatchT) -> BatchT:
    finite: Any = (torch.isfinite if torch.is_tensor(observations) else np.isfinite)(observations)
    if not finite.all():
        rows = finite.reshape(len(finite), -1).all(1).tolist()
        which = f"Row {rows.index(False)} of the observations" if rows[1:] else "The observation"
        raise NonFiniteError(f"{which} holds NaN or an infinite value. Mend it or leave it out.")
    return observations
