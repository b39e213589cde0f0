"""Prioritised replay (Schaul et al. 2016)."""

from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor
from torchrl.data import Storage
from torchrl.data.replay_buffers import Sampler

from lightning_rl import schedules
from lightning_rl._torchrl.interfaces import DumpsItsState
from lightning_rl.errors import ConfigurationError, require_between, require_positive
from lightning_rl.types import Array

# A wide tree is shallow, and each level costs a few NumPy calls whatever its width.
_BRANCHES = 32


class GivesPriorities(Protocol):
    """What the sampler needs of a module."""

    latest_priorities: Tensor | None


class SumTree:
    """Non-negative numbers, any of which is found from a point on their running sum.

    Each sum is recomputed from its children and never adjusted, so no error builds up.
    """

    def __init__(self) -> None:
        self._levels = [np.zeros(_BRANCHES)]

    @property
    def leaves(self) -> Array:
        return self._levels[0]

    @property
    def total(self) -> float:
        return float(self._levels[-1].sum())

    def set(self, index: Array, values: Array | float) -> None:
        if (needed := int(index.max()) + 1) > len(self.leaves):
            self._grow(needed)
        self.leaves[index] = values
        for children, parents in zip(self._levels, self._levels[1:], strict=False):
            index = index // _BRANCHES
            if len(index) > len(parents):
                index = np.unique(index)
            parents[index] = children.reshape(-1, _BRANCHES)[index].sum(axis=1)

    def _grow(self, needed: int) -> None:
        size = 1 << (needed - 1).bit_length()
        self._levels = [np.pad(self.leaves, (0, size - len(self.leaves)))]
        while len(self._levels[-1]) > _BRANCHES:
            sums = self._levels[-1].reshape(-1, _BRANCHES).sum(axis=1)
            self._levels.append(np.pad(sums, (0, -len(sums) % _BRANCHES)))

    def find(self, points: Array) -> Array:
        """For each point in [0, total), the leaf whose stretch of the running sum holds it."""
        node, rows = np.zeros(len(points), np.int64), np.arange(len(points))
        for level in reversed(self._levels):
            children = level.reshape(-1, _BRANCHES)[node]
            ends = children.cumsum(axis=1)
            # Rounding must not carry a point out of its node, or onto an empty leaf.
            points = np.minimum(np.maximum(points, 0), np.nextafter(ends[:, -1], 0))
            child = (ends > points[:, None]).argmax(axis=1)
            points = points - (ends - children)[rows, child]
            node = node * _BRANCHES + child
        return node


class PrioritySampler(DumpsItsState, Sampler):  # type: ignore[misc]
    """Samples each transition in proportion to a power of its latest error.

    TorchRL's `PrioritizedSampler` needs a C++ extension that loads under one PyTorch release only.
    A new transition has the highest priority so far. The largest weight of each batch is 1.

    Args:
        alpha: The power; 0 samples uniformly.
        beta_start: How far importance weights undo the bias at the start of the run; 1 is wholly.
        beta_end: The same at the end of the budget. It moves there in a straight line.
        offset: Added to each priority, so that no transition is shut out.
    """

    _file_name = "priorities.pt"

    def __init__(
        self,
        *,
        alpha: float = 0.5,
        beta_start: float = 0.4,
        beta_end: float = 1.0,
        offset: float = 1e-6,
    ) -> None:
        self.alpha = require_between("alpha", alpha, 0, 1)
        self.beta_start = require_between("beta_start", beta_start, 0, 1)
        self.beta_end = require_between("beta_end", beta_end, 0, 1)
        self.offset = require_positive("offset", offset)
        self._empty()

    def _empty(self) -> None:
        self._tree, self._highest, self._filled = SumTree(), 1.0, 0
        self.progress = 0.0
        """The share of the budget spent, on which β depends. `OnlineDataModule` sets it."""

    @property
    def beta(self) -> float:
        return schedules.linear(self.beta_start, self.beta_end, self.progress)

    @property
    def settings(self) -> dict[str, float]:
        return {name: getattr(self, name) for name in ("alpha", "beta_start", "beta_end", "offset")}

    def extend(self, index: Tensor | int) -> None:
        if np.ndim(index) > 1:
            raise ConfigurationError("PrioritySampler takes a flat storage. Give it ndim=1.")
        if len(places := _flat(index)):
            self._tree.set(places, self._highest)
            self._filled = max(self._filled, int(places.max()) + 1)

    add = extend

    def sample(self, storage: Storage, batch_size: int) -> tuple[Tensor, dict[str, Tensor]]:
        device = "cpu" if self._rng is None else self._rng.device
        draws = torch.rand(batch_size, dtype=torch.float64, generator=self._rng, device=device)
        # One draw from each of `batch_size` equal stretches.
        points = (np.arange(batch_size) + _flat(draws)) * (self._tree.total / batch_size)
        index = self._tree.find(points)
        mass = self._tree.leaves[index]
        weight = ((mass.min() / mass) ** self.beta).astype(np.float32)
        return torch.from_numpy(index), {"priority_weight": torch.from_numpy(weight)}

    def update_priority(self, index: Any, priority: Any, *, storage: Storage | None = None) -> None:
        # A NaN must not break the tree before the module has reported it.
        errors = np.nan_to_num(_flat(priority).astype(float), posinf=0.0)
        mass = (errors + self.offset) ** self.alpha
        self._tree.set(_flat(index), mass)
        self._highest = max(self._highest, float(mass.max()))

    def state_dict(self) -> dict[str, Any]:
        mass = torch.from_numpy(self._tree.leaves[: self._filled].copy())
        return {"mass": mass, "highest": self._highest, "progress": self.progress}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._empty()
        self._highest, self._filled = state_dict["highest"], len(state_dict["mass"])
        self.progress = state_dict["progress"]
        if self._filled:
            self._tree.set(np.arange(self._filled), state_dict["mass"].numpy())


def _flat(values: Any) -> Array:
    return np.ravel(values.detach().cpu().numpy() if isinstance(values, Tensor) else values)
