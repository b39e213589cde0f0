"""Settings of the Trainer under which a result would be wrong without a word, or a run crash."""

from typing import Any

from lightning.pytorch import Trainer
from lightning.pytorch.callbacks import ModelCheckpoint

from lightning_rl.errors import ConfigurationError, optional_count, require_count, warn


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


def warn_of_stale_scores(trainer: Trainer) -> None:
    for callback in trainer.checkpoint_callbacks:
        if not isinstance(callback, ModelCheckpoint) or not str(callback.monitor).startswith("val"):
            continue
        if callback._every_n_train_steps or callback._train_time_interval:
            warn(
                "ModelCheckpoint with every_n_train_steps or train_time_interval saves before the "
                f"next validation, so it files new weights under the {callback.monitor} of older "
                "ones. Remove that option and set save_on_train_epoch_end=False, which saves "
                "after each validation, or use RunCheckpoints."
            )
