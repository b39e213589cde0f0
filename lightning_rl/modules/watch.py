"""Stopping a run that has diverged."""

import math
from collections.abc import Sequence
from typing import NamedTuple, NoReturn

import torch
from lightning.pytorch import LightningModule
from torch import Tensor

from lightning_rl._lightning.metrics import datamodule_of
from lightning_rl._lightning.ranks import sum_over_ranks
from lightning_rl.errors import NonFiniteError

_BROKE = "became NaN or infinite"
_MOST_UNLOGGED = 100_000  # With logging off, they would pile up.
_MOST_REWARD_BATCHES = 1000
_TIMES_THE_BOUND = 10
# Where the rewards are tiny or yet to come, a network's own noise is no cause for alarm.
_SMALLEST_BOUND = 10.0


class Reading(NamedTuple):
    """The updates since the last logging step, over all ranks."""

    loss: float
    largest_reward: float
    """Of the whole fit. On several ranks it is an upper bound."""
    means: list[float]


class Watch:
    """Keeps losses and rewards on their device, so that only a logging step waits for them."""

    def __init__(self, fix: str) -> None:
        self.fix = fix
        self._losses: list[Tensor] = []
        self._read: list[float] = []
        self._rewards: list[Tensor] = []
        self._largest_reward, self._first_size = 0.0, -1.0

    def add_loss(self, loss: Tensor, module: LightningModule) -> None:
        """Alone on a CPU, a run stops before a bad loss has reached the weights."""
        if not loss.is_cpu:
            self._losses.append(loss.detach())
        elif math.isfinite(value := loss.item()) or module.trainer.world_size > 1:
            self._read.append(value)
        else:
            self.stop(f"The loss {_BROKE}", module, module.global_step + 1)
        if len(self._losses) + len(self._read) > _MOST_UNLOGGED:
            self.require_finite(module)
            self.unlogged = self.unlogged[_MOST_UNLOGGED // 2 :]

    def add_rewards(self, rewards: Tensor) -> None:
        self._rewards.append(rewards)
        if len(self._rewards) >= _MOST_REWARD_BATCHES:
            self._read_rewards()

    def _read_rewards(self) -> float:
        if self._rewards:
            largest = torch.cat([each.reshape(-1) for each in self._rewards]).abs().max().item()
            self._largest_reward, self._rewards = max(self._largest_reward, largest), []
        return self._largest_reward

    @property
    def unlogged(self) -> Tensor:
        """This rank's losses since the last reading."""
        recent = torch.stack(self._losses).tolist() if self._losses else []
        return torch.tensor(self._read + recent, dtype=torch.float64)

    @unlogged.setter
    def unlogged(self, losses: Tensor) -> None:
        self._losses, self._read = [], losses.tolist()

    def read(self, module: LightningModule, others: Sequence[float] = ()) -> Reading:
        """The mean loss, which must be finite, and the means of `others`, by one exchange."""
        losses, self._losses, self._read = self.unlogged, [], []
        mine = [self._read_rewards(), losses.mean().item(), *others]
        reward, *totals = sum_over_ranks(module.trainer, mine)
        loss, *means = (total / module.trainer.world_size for total in totals)
        if not math.isfinite(loss):
            self.stop(f"The loss {_BROKE}", module, _first_bad(losses, module.global_step + 1))
        return Reading(loss, reward, means)

    def require_possible(self, size: float, bound: float, module: LightningModule) -> None:
        """Stop if Q-values of this mean `size` lie far beyond the `bound` on any return."""
        if self._first_size < 0:  # An optimistic start is the user's choice.
            self._first_size = min(size, 1000 * max(bound, _SMALLEST_BOUND))
        if size > _TIMES_THE_BOUND * max(bound, self._first_size, _SMALLEST_BOUND):
            fault = f"The Q-values diverged to {size:.3g}, where the rewards allow {bound:.3g},"
            self.stop(fault, module, module.global_step + 1)

    def require_finite(self, module: LightningModule) -> None:
        update = module.trainer.global_step
        if not (losses := self.unlogged).isfinite().all():
            self.stop(f"The loss {_BROKE}", module, _first_bad(losses, update))
        if not all(weight.isfinite().all() for weight in module.parameters()):
            self.stop(f"A weight {_BROKE}", module, update)

    def stop(self, what: str, module: LightningModule, update: int) -> NoReturn:
        env_steps = getattr(datamodule_of(module.trainer), "env_steps", None)
        clock = "" if env_steps is None else f" (by env step {env_steps:,})"
        raise NonFiniteError(
            f"{what} at update {update:,}{clock}. The run is stopped and "
            f"its checkpoints are intact. {self.fix}"
        )


def _first_bad(losses: Tensor, latest_update: int) -> int:
    bad = losses.isfinite().logical_not().nonzero()
    return latest_update - (len(losses) - 1 - int(bad[0]) if len(bad) else 0)
