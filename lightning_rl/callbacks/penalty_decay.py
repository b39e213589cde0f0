"""The schedule of CQL's penalty."""

from typing import Any, Protocol

from lightning.pytorch import Callback, LightningModule, Trainer

from lightning_rl._utils import seams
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
        self._module = seams.require(pl_module, IsConservative, "PenaltyDecay", "Remove it.")
        self._updates = trainer.estimated_stepping_batches
        if not 0 <= self._updates < float("inf"):
            raise ConfigurationError("PenaltyDecay needs a run with an end. Set max_steps.")
        self.on_train_batch_end(trainer)

    def on_train_batch_end(self, trainer: Trainer, *_: Any) -> None:
        progress = trainer.global_step / max(1, self._updates)
        self._module.scale_penalty(geometric(1, self.end_factor, progress))
