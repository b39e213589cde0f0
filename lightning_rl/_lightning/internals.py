"""The private parts of Lightning that we call. None of them is changed."""

from typing import Any

from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.core.mixins import HyperparametersMixin
from lightning.pytorch.loggers import TensorBoardLogger
from lightning.pytorch.trainer.states import TrainerFn


def dump_checkpoint(trainer: Trainer, *, weights_only: bool) -> dict[str, Any]:
    """What `save_checkpoint` would write. Its own writing is not safe against a full disk."""
    return trainer._checkpoint_connector.dump_checkpoint(weights_only)


def is_fitting(owner: Trainer | LightningModule | None) -> bool:
    trainer = owner._trainer if isinstance(owner, LightningModule) else owner
    return trainer is not None and trainer.state.fn == TrainerFn.FITTING


def has_trainer(module: LightningModule) -> bool:
    return module._trainer is not None


def is_accumulating(trainer: Trainer) -> bool:
    """Whether the latest batch left gradients that no update has used yet."""
    return trainer.fit_loop._should_accumulate()


def record_hyperparameters(owner: HyperparametersMixin, **plain_values: Any) -> None:
    """Like `save_hyperparameters`, but of plain descriptions and not of the arguments given."""
    owner._set_hparams(plain_values)
    owner._hparams_initial = dict(owner.hparams)  # type: ignore[attr-defined]
    owner._log_hyperparams = True


def arguments_of(local_names: dict[str, Any]) -> dict[str, Any]:
    """Those of a constructor, from its `locals()`."""
    return {name: each for name, each in local_names.items() if name not in ("self", "__class__")}


def validation_is_due(trainer: Trainer) -> bool:
    """Whether a validation follows the training batch that is just ending."""
    loop = trainer.fit_loop
    assert loop._data_fetcher is not None
    return loop.epoch_loop._should_check_val_fx(loop._data_fetcher)


def add_summary(board: TensorBoardLogger, summary: Any, step: int) -> None:
    """Write a summary for which `SummaryWriter` has no method."""
    board.experiment._get_file_writer().add_summary(summary, step)
