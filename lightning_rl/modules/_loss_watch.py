"""Stopping a run whose loss is no longer finite."""

import math
from collections.abc import Sequence

import torch
from lightning.pytorch import LightningModule
from torch import Tensor

from lightning_rl._lightning.collectives import sum_over_ranks
from lightning_rl._lightning.metrics import datamodule_of
from lightning_rl.errors import NonFiniteError

_BROKE = "became NaN or infinite"
_MOST_UNLOGGED = 100_000  # With logging off, they would pile up.


class LossWatch:
    """Keeps the losses on their device between logging steps, so that no update waits for one."""

    def __init__(self, mend: str, unlogged: Sequence[float] = ()) -> None:
        self.mend = mend
        self._losses: list[Tensor] = []
        self._read = list(unlogged)

    def add(self, loss: Tensor, module: LightningModule) -> None:
        """Alone on a CPU, a run stops before a bad loss has reached the weights."""
        if not loss.is_cpu:
            self._losses.append(loss.detach())
        elif math.isfinite(value := loss.item()) or module.trainer.world_size > 1:
            self._read.append(value)
        else:
            self.stop(f"The loss {_BROKE}", module, module.global_step + 1)
        if len(self._losses) + len(self._read) > _MOST_UNLOGGED:
            self.check(module)
            self._losses, self._read = [], self.unlogged()[_MOST_UNLOGGED // 2 :].tolist()

    def take_mean(self, module: LightningModule, other: float) -> tuple[float, float]:
        """The mean loss since the last call, which must be finite, and the mean of `other`.

        Both are over all ranks, by one exchange.
        """
        losses, self._losses, self._read = self.unlogged(), [], []
        total, others = sum_over_ranks(module.trainer, [losses.mean().item(), other])
        if not math.isfinite(total):
            self.stop(f"The loss {_BROKE}", module, _first_bad(losses, module.global_step + 1))
        return total / module.trainer.world_size, others / module.trainer.world_size

    def unlogged(self) -> Tensor:
        recent = torch.stack(self._losses).tolist() if self._losses else []
        return torch.tensor(self._read + recent, dtype=torch.float64)

    def check(self, module: LightningModule) -> None:
        update = module.trainer.global_step
        if not (losses := self.unlogged()).isfinite().all():
            self.stop(f"The loss {_BROKE}", module, _first_bad(losses, update))
        if not all(weight.isfinite().all() for weight in module.parameters()):
            self.stop(f"A weight {_BROKE}", module, update)

    def stop(self, what: str, module: LightningModule, update: int) -> None:
        env_steps = getattr(datamodule_of(module.trainer), "env_steps", None)
        clock = "" if env_steps is None else f" (by env step {env_steps:,})"
        raise NonFiniteError(
            f"{what} at update {update:,}{clock}. The run is stopped and "
            f"its checkpoints are intact. {self.mend}"
        )


def _first_bad(losses: Tensor, latest_update: int) -> int:
    bad = losses.isfinite().logical_not().nonzero()
    return latest_update - (len(losses) - 1 - int(bad[0]) if len(bad) else 0)
