"""The Trainer's limits beside a budget of batches, which is one more upper limit."""

import math
from typing import Any

from lightning.pytorch import Trainer
from lightning.pytorch.callbacks import Timer

from lightning_rl._lightning.metrics import clock_unit
from lightning_rl.errors import warn


class Limits:
    """The budget is one epoch, unless `limit_train_batches` cuts it into several."""

    def __init__(self, trainer: Trainer) -> None:
        self._trainer: Any = trainer
        self._max_epochs, self._min_epochs = trainer.max_epochs, trainer.min_epochs
        self._min_steps = trainer.min_steps
        if trainer.max_epochs is None:
            trainer.fit_loop.max_epochs = 1  # Else Lightning warns, before any hook is called.

    def fit_to(self, batches: int) -> None:
        """Ask for no more epochs than these batches fill, so that schedules know their length."""
        trainer, asked = self._trainer, self._max_epochs
        if asked is None:
            is_timed = any(isinstance(callback, Timer) for callback in trainer.callbacks)
            counts_steps = trainer.max_steps != -1 or self._min_steps
            asked = -1 if is_timed or counts_steps else self._min_epochs or 1
        filled = self._epochs_in(batches)
        trainer.fit_loop.max_epochs = filled if asked == -1 else min(asked, filled)

    def warn_if_out_of_reach(self, batches: int) -> None:
        updates = math.ceil(batches / self._trainer.accumulate_grad_batches)
        for name, least, most in [
            ("min_steps", self._min_steps, updates),
            ("min_epochs", self._min_epochs, self._epochs_in(batches)),
        ]:
            if least and least > most:
                warn(
                    f"{name} is {least:,}, but the budget ends the run after {most:,}. Raise "
                    f"data.total_{clock_unit(self._trainer)} to train for longer."
                )

    def _epochs_in(self, batches: int) -> int:
        return max(1, math.ceil(batches / self._epoch_length(batches)))

    def _epoch_length(self, batches: int) -> int:
        limit = self._trainer.limit_train_batches
        return max(1, min(batches, limit) if isinstance(limit, int) else int(batches * limit))

    def stop_after_this_batch(self) -> None:
        """Has the final weights validated and logged. An upper limit beats a lower one."""
        self._trainer.should_stop = True
        self._trainer.fit_loop.min_epochs = self._trainer.fit_loop.epoch_loop.min_steps = None

    def restore(self) -> None:
        loop = self._trainer.fit_loop
        loop.min_epochs, loop.epoch_loop.min_steps = self._min_epochs, self._min_steps
        if self._max_epochs is not None:
            loop.max_epochs = self._max_epochs

    def resume_after(self, done: int, batches: int, *, in_validation: bool = False) -> None:
        """Rewrite the loop's saved progress as "within an epoch, `done` of `batches` wholly done".

        Lightning resumes differently after each hook that can save, and not at all after the end of
        the last epoch. From this one state it always goes on with the next batch, or first
        with the validation that was cut short.
        """
        self.fit_to(batches)
        is_cut = self._epochs_in(batches) > 1
        epochs, in_epoch = divmod(done, self._epoch_length(batches)) if is_cut else (0, done)
        if in_validation and epochs and not in_epoch:
            epochs, in_epoch = epochs - 1, self._epoch_length(batches)
        checkpoint = self._trainer._checkpoint_connector._loaded_checkpoint
        if not checkpoint:  # The datamodule's state is being loaded by hand.
            return
        loop = checkpoint["loops"]["fit_loop"]

        def counts(begun: int, ended: int) -> dict[str, int]:
            return {"ready": begun, "started": begun, "processed": ended, "completed": ended}

        def of_batches(total: int, current: int) -> dict[str, Any]:
            both = {"total": counts(total, total), "current": counts(current, current)}
            return {**both, "is_last_batch": False}

        loop["epoch_progress"] = {key: counts(epochs + 1, epochs) for key in ("total", "current")}
        loop["epoch_loop.batch_progress"] = of_batches(done, in_epoch)
        loop["epoch_loop.val_loop.batch_progress"] = of_batches(0, 0)
        stepped = checkpoint["global_step"]
        if in_validation:
            loop["epoch_loop.val_loop.batch_progress"]["total"] = counts(1, 0)
            stepped -= in_epoch % self._trainer.accumulate_grad_batches == 0
        loop["epoch_loop.state_dict"]["_batches_that_stepped"] = stepped
