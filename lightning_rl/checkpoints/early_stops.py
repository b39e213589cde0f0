"""A run that stopped early stays stopped, unless its resume raises or removes that limit."""

from lightning.pytorch import Trainer
from lightning.pytorch.callbacks import EarlyStopping, Timer
from lightning.pytorch.callbacks.early_stopping import EarlyStoppingReason as Reason

from lightning_rl._lightning.metrics import announce


class EarlyStops:
    """Made before the checkpoint is loaded, which overwrites each callback's patience."""

    def __init__(self, trainer: Trainer) -> None:
        self._trainer = trainer
        self._patience = [(each, each.patience) for each in trainer.early_stopping_callbacks]

    def carry_over(self) -> None:
        for callback, patience in self._patience:
            was_patient, callback.patience = callback.patience, patience
            holds = self._still_holds(callback, is_more_patient=patience > was_patient)
            if self._trainer.strategy.reduce_boolean_decision(holds, all=False):
                self._trainer.should_stop = True
                reason = str(callback.stopping_reason_message).partition(" Signaling")[0]
                announce(
                    self._trainer,
                    f"The run stays stopped, by EarlyStopping: {reason} To go on, raise that "
                    "limit or remove the callback.",
                )
            else:
                callback.stopping_reason, callback.stopping_reason_message = (
                    Reason.NOT_STOPPED,
                    None,
                )

    def _still_holds(self, callback: EarlyStopping, *, is_more_patient: bool) -> bool:
        score, beats = self._trainer.callback_metrics.get(callback.monitor), callback.monitor_op
        match callback.stopping_reason:
            case Reason.PATIENCE_EXHAUSTED:
                return not is_more_patient or callback.wait_count >= callback.patience
            case Reason.STOPPING_THRESHOLD if (limit := callback.stopping_threshold) is not None:
                return score is None or bool(beats(score, limit))
            case Reason.DIVERGENCE_THRESHOLD if (
                limit := callback.divergence_threshold
            ) is not None:
                return score is None or bool(beats(-score, -limit))
            case Reason.NON_FINITE_METRIC:
                return callback.check_finite
        return False


def reached_limit(trainer: Trainer) -> str | None:
    """The name of the Trainer's limit that allows no further update."""
    timers = [each for each in trainer.callbacks if isinstance(each, Timer)]  # type: ignore[attr-defined]
    if 0 <= trainer.max_steps <= trainer.global_step:
        return "max_steps"
    if any((left := timer.time_remaining()) is not None and left <= 0 for timer in timers):
        return "max_time"
    is_over = trainer.max_epochs is not None and 0 <= trainer.max_epochs <= trainer.current_epoch
    return "max_epochs" if is_over and not trainer.should_stop else None
