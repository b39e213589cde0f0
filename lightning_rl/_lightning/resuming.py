"""The private steps by which a run ends with a validation, and resumes at an exact place."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from lightning.pytorch import Callback, Trainer
from lightning.pytorch.callbacks import EarlyStopping, ModelCheckpoint, Timer
from lightning.pytorch.callbacks.early_stopping import EarlyStoppingReason as Reason

from lightning_rl._lightning.metrics import announce


class FoundByName(ModelCheckpoint):
    """A `ModelCheckpoint` that saves nothing, as `ckpt_path="last"` asks no other callback."""

    def __init__(self) -> None:
        super().__init__(save_top_k=0)

    def last_checkpoints(self, trainer: Trainer) -> list[Path]:
        """Lightning takes the latest of those that exist."""
        raise NotImplementedError

    def _find_last_checkpoints(self, trainer: Trainer) -> set[str]:
        return set(map(str, self.last_checkpoints(trainer)))


for _hook in vars(ModelCheckpoint).keys() & vars(Callback).keys():
    if not _hook.startswith("_"):
        setattr(FoundByName, _hook, vars(Callback)[_hook])


def validate_now(trainer: Trainer) -> None:
    """Within a fit, as its loop would."""
    trainer.validating = True
    trainer.fit_loop.epoch_loop.val_loop.run()
    trainer.training = True


def lift_limits(trainer: Trainer, updates: int) -> Callable[[], None]:
    """Let a run that has reached a limit start all the same. Returns what puts the limits back."""
    loop = trainer.fit_loop.epoch_loop
    before = loop.max_steps, trainer.should_stop
    trainer.should_stop = False
    if 0 < loop.max_steps <= updates:
        loop.max_steps = updates + 1

    def put_back() -> None:
        loop.max_steps, trainer.should_stop = before[0], before[1] or trainer.should_stop

    return put_back


def skip_to_next_batch(trainer: Any) -> Callable[[], None]:
    """Returns what to call when that batch is fetched.

    Resumed where a validation was due, Lightning would step a plateau scheduler once more.
    """
    limit, trainer.limit_val_batches = trainer.limit_val_batches, 0

    def put_back() -> None:
        trainer.limit_val_batches = limit

    return put_back


def forget_restart(trainer: Trainer) -> None:
    """Else Lightning leaves out the plateau schedulers' step at the end of the resumed epoch."""
    trainer.fit_loop._restarting = False


class EarlyStops:
    """A run that stopped early stays stopped, unless its resume raises or removes that limit.

    It is made before the checkpoint is loaded, which overwrites each callback's patience.
    """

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
