"""Schedules in closed form, so that none drifts and each can be recomputed from its clock."""

from torch import Tensor
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from lightning_rl.errors import optional_count, require_between

__all__ = ["LinearDecay", "geometric", "linear"]


def linear(start: float, end: float, progress: float) -> float:
    """From `start` at progress 0 to `end` at progress 1 and beyond, in equal steps."""
    return end if progress >= 1 else start + (end - start) * progress


def geometric(start: float, end: float, progress: float) -> float:
    """From `start` at progress 0 to `end` at progress 1 and beyond, in equal ratios."""
    return end if progress >= 1 or start == end else start * (end / start) ** progress


class LinearDecay(LRScheduler):
    """Lowers the learning rate in a straight line over the whole run.

    Args:
        end_factor: The last learning rate, as a share of the first.
        updates: Updates until the end is reached. By default, all that the budget allows.
    """

    def __init__(
        self, optimizer: Optimizer, *, end_factor: float = 0.0, updates: int | None = None
    ) -> None:
        self.end_factor = require_between("end_factor", end_factor, 0)
        self.follows_budget = updates is None
        self.updates = optional_count("updates", updates)
        super().__init__(optimizer)

    def span(self, updates: int) -> None:
        """Stretch the line over a run of this many updates, unless it has a length of its own."""
        if self.follows_budget:
            self.updates = updates
            for group, step_size in zip(self.optimizer.param_groups, self.get_lr(), strict=True):
                group["lr"] = step_size

    def get_lr(self) -> list[float | Tensor]:
        progress = self.last_epoch / self.updates if self.updates else 0.0
        return [first * linear(1.0, self.end_factor, progress) for first in self.base_lrs]
