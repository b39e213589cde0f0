"""The Trainer's defaults that suit no stream of experience, and the settings that spoil one."""

import os
from typing import Any

import torch
from lightning.pytorch import Callback, Trainer
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.trainer.setup import _determine_batch_limits

from lightning_rl.errors import ConfigurationError, optional_count, require_count

_VALIDATIONS = 10
_THREADS_AT_IMPORT = torch.get_num_threads()


def validate_now_and_then(trainer: Any) -> bool:
    """Lightning would validate a run only at its end. Returns whether that was the default."""
    # Only its identity tells Lightning's default from a 1.0 that the user gave.
    is_default = trainer.val_check_interval is _determine_batch_limits(None, "")
    is_one_epoch = type(trainer.limit_train_batches) is float and trainer.limit_train_batches == 1
    if is_default := is_default and is_one_epoch and trainer.check_val_every_n_epoch == 1:
        trainer.val_check_interval = 1 / _VALIDATIONS
    return is_default


def drop_stock_checkpoints(trainer: Any) -> bool:
    """Remove the `ModelCheckpoint` that a Trainer adds by itself. Returns whether there was one."""
    found, blank = trainer.checkpoint_callbacks, vars(ModelCheckpoint())
    is_stock = len(found) == 1 and type(found[0]) is ModelCheckpoint and vars(found[0]) == blank
    if is_stock:
        trainer.callbacks.remove(found[0])
    return is_stock


class OneThread(Callback):
    """More threads only slow a small network down. A number that the user has set stays."""

    _before: int | None = None

    def setup(self, trainer: Trainer, pl_module: object, stage: str) -> None:
        if "OMP_NUM_THREADS" not in os.environ and torch.get_num_threads() == _THREADS_AT_IMPORT:
            self._before = torch.get_num_threads()
            torch.set_num_threads(1)

    def teardown(self, *_: object, **__: object) -> None:
        if self._before is not None:
            torch.set_num_threads(self._before)
            self._before = None

    on_exception = teardown


def require_sound_settings(trainer: Any) -> None:
    require_count("accumulate_grad_batches", trainer.accumulate_grad_batches)
    optional_count("check_val_every_n_epoch", trainer.check_val_every_n_epoch)
    if isinstance(trainer.val_check_interval, int) and trainer.limit_val_batches:
        require_count("val_check_interval, as a number of batches,", trainer.val_check_interval)
    if (precision := trainer.precision) in ("bf16-true", "16-true"):
        raise ConfigurationError(
            f"precision={precision!r} rounds rewards, scores and γ to two or three digits, so that "
            "0.999 can become 1. Use 'bf16-mixed', which keeps them exact."
        )


def require_fresh_scores(trainer: Trainer) -> None:
    for callback in trainer.checkpoint_callbacks:
        if not isinstance(callback, ModelCheckpoint) or not str(callback.monitor).startswith("val"):
            continue
        if callback._every_n_train_steps or callback._train_time_interval:
            raise ConfigurationError(
                "ModelCheckpoint with every_n_train_steps or train_time_interval saves before the "
                f"next validation, so it would file new weights under the {callback.monitor} of "
                "older ones. Remove that option and set save_on_train_epoch_end=False, which saves "
                "after each validation, or remove the callback."
            )
