"""A group lasso on a network's inputs (Scardapane et al. 2017)."""

from typing import Any, Protocol

import torch
from lightning.pytorch import Callback, LightningModule, Trainer
from torch import Tensor, nn

from lightning_rl._utils import seams
from lightning_rl.errors import require_between


class HasNetwork(Protocol):
    network: nn.Module


class FeatureSelection(Callback):
    """Fades out the inputs that do not bear on the values, so that their noise is not learnt.

    After each update, each input's weights in the first layer shrink by a fixed amount. Adam keeps
    up with that only where the gradient is steady. A network that starts with a convolution is
    left alone.

    Args:
        strength: That amount, as a share of the optimiser's step size.
    """

    def __init__(self, strength: float = 0.15) -> None:
        self.strength = require_between("strength", strength, 0, 1)

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        network = seams.require(pl_module, HasNetwork, "FeatureSelection", "Remove it.").network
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
