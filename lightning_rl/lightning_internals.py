"""Every use of the Trainer's private parts, in one place. Tests pin each behaviour."""

from typing import Any

from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.core.mixins import HyperparametersMixin
from lightning.pytorch.trainer.states import TrainerFn


def checkpoint_being_loaded(trainer: Trainer) -> dict[str, Any]:
    return trainer._checkpoint_connector._loaded_checkpoint


def dump_checkpoint(trainer: Trainer, *, weights_only: bool) -> dict[str, Any]:
    """What `save_checkpoint` would write. Its own writing is not safe against a full disk."""
    return trainer._checkpoint_connector.dump_checkpoint(weights_only)


def is_fitting(module: LightningModule) -> bool:
    return module._trainer is not None and module.trainer.state.fn == TrainerFn.FITTING


def is_accumulating(trainer: Trainer) -> bool:
    """Whether the latest batch left gradients that no update has used yet."""
    return trainer.fit_loop._should_accumulate()


def record_hyperparameters(owner: HyperparametersMixin, plain_values: dict[str, Any]) -> None:
    """Like `save_hyperparameters`, but of plain descriptions and not of the arguments given."""
    owner._set_hparams(plain_values)
    owner._hparams_initial = dict(plain_values)  # type: ignore[attr-defined]
    owner._log_hyperparams = True


def validation_is_due(trainer: Trainer) -> bool:
    """Whether a validation follows the training batch that is just ending."""
    loop = trainer.fit_loop
    assert loop._data_fetcher is not None
    return loop.epoch_loop._should_check_val_fx(loop._data_fetcher)


def reopen_epoch(checkpoint: dict[str, Any], batches: int) -> None:
    """Rewrite the loop's progress as "in the only epoch, `batches` batches wholly done".

    Lightning resumes differently after each hook that can save, and not at all after the end of
    the last epoch. From this one state it always goes on with the next batch.
    """
    loop = checkpoint["loops"]["fit_loop"]

    def progress(begun: int, done: int) -> dict[str, Any]:
        counts = {"ready": begun, "started": begun, "processed": done, "completed": done}
        return {"total": dict(counts), "current": dict(counts)}

    loop["epoch_progress"] = progress(1, 0)
    loop["epoch_loop.batch_progress"] = {**progress(batches, batches), "is_last_batch": False}
    loop["epoch_loop.val_loop.batch_progress"] = {**progress(0, 0), "is_last_batch": False}
    loop["epoch_loop.state_dict"]["_batches_that_stepped"] = checkpoint["global_step"]
