"""What learning from a log adds: the schedule of CQL's penalty, and a lasso on the inputs."""

from typing import Any, Protocol

import torch
from lightning.pytorch import Callback, LightningModule, Trainer
from torch import Tensor, nn

from lightning_rl._utils import protocols
from lightning_rl.errors import ConfigurationError, require_between
from lightning_rl.schedules import geometric


class IsConservative(Protocol):
    cql_alpha: float

    def scale_penalty(self, factor: float) -> None: ...


class PenaltyDecay(Callback):
    """Lowers the weight of CQL's penalty over the run, in equal ratios.

    A strong penalty first sinks the actions that the log never took. A weaker one then lets the
    rewards decide among the others, and the validations pick the point in between that is best.

    Args:
        end_factor: The last weight, as a share of the model's `cql_alpha`.
    """

    def __init__(self, end_factor: float = 0.01) -> None:
        self.end_factor = require_between("end_factor", end_factor, 0, 1, ends="(]")

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._module = protocols.require(pl_module, IsConservative, "PenaltyDecay", "Remove it.")
        self._updates = trainer.estimated_stepping_batches
        if not 0 <= self._updates < float("inf"):
            raise ConfigurationError("PenaltyDecay needs a run with an end. Set max_steps.")
        self.on_train_batch_end(trainer)

    def on_train_batch_end(self, trainer: Trainer, *_: Any) -> None:
        progress = trainer.global_step / max(1, self._updates)
        self._module.scale_penalty(geometric(1, self.end_factor, progress))


class HasNetwork(Protocol):
    network: nn.Module


class FeatureSelection(Callback):
    """Fades out the inputs that do not bear on the values, so that their noise is not learnt.

    After each update, each input's weights in the first layer shrink by a fixed amount. Adam keeps
    up with that only where the gradient is steady. A network that starts with a convolution is
    left alone. It is a group lasso (Scardapane et al. 2017).

    Args:
        strength: That amount, as a share of the learning rate.
    """

    def __init__(self, strength: float = 0.15) -> None:
        self.strength = require_between("strength", strength, 0, 1)

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        network = protocols.require(pl_module, HasNetwork, "FeatureSelection", "Remove it.").network
        first = next((weight for weight in network.parameters() if weight.ndim > 1), None)
        self._weight = first if first is not None and first.ndim == 2 else None
        self._updates = trainer.global_step

    def on_train_batch_end(self, trainer: Trainer, *_: Any) -> None:
        if self._weight is not None and trainer.global_step != self._updates:
            self._updates = trainer.global_step
            shrink_columns(
                self._weight, self.strength * trainer.optimizers[0].param_groups[0]["lr"]
            )


@torch.no_grad()
def shrink_columns(weight: Tensor, amount: float) -> None:
    """Lower the root mean square of each column by `amount`, but not below 0."""
    size = weight.square().mean(0).sqrt().clamp(min=torch.finfo(weight.dtype).tiny)
    weight.mul_((1 - amount / size).clamp(min=0))
