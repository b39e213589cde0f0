"""One fit's way to and from `last.ckpt`."""

import time
from collections.abc import Callable, Sequence
from typing import Any, Protocol

from lightning.pytorch import Trainer

from lightning_rl._lightning import resuming
from lightning_rl._lightning.internals import is_accumulating, validation_is_due
from lightning_rl._lightning.metrics import announce, clock_unit, datamodule_of
from lightning_rl._utils import protocols
from lightning_rl.checkpoints import exactness, rank_state, storing
from lightning_rl.checkpoints.early_stops import EarlyStops, reached_limit
from lightning_rl.checkpoints.lost_state import LostState
from lightning_rl.checkpoints.run_files import INTERRUPTED, LAST, RunFiles, read_side_files
from lightning_rl.checkpoints.stopping import Stopper
from lightning_rl.checkpoints.supervision import Supervised
from lightning_rl.errors import NonFiniteError

_NOTES = ("in_validation", "stopped", "is_cut", "has_gap")


class Resumes(Protocol):
    """A datamodule with more to save, on each rank, than its `state_dict`."""

    def rank_state(self) -> dict[str, Any]: ...

    def load_rank_states(self, states: Sequence[dict[str, Any]]) -> None: ...


class Settings(Protocol):
    every_n_seconds: float
    every_n_updates: int | None

    def how_to_resume(self) -> str: ...


class ResumableRun:
    """`RunCheckpoints` calls its methods in their order here."""

    def __init__(
        self, trainer: Trainer, files: RunFiles, settings: Settings, stopper: Stopper
    ) -> None:
        self._trainer, self._files, self._settings = trainer, files, settings
        self.stopper, self._early_stops = stopper, EarlyStops(trainer)
        self._restores = not stopper.runs  # Of several in one Trainer, the first does.
        stopper.runs.append(self)
        self._data = data = datamodule_of(trainer)
        self.is_supervised = protocols.fits(data, Supervised)
        if self.is_supervised:
            data.supervisor = self.stopper
        self.validated_at = 0
        self._resumed_at: int | None = None
        self._notes: dict[str, Any] = {}
        self._saved_state: dict[str, Any] | None = None
        self._lost_state: LostState | None = None
        self._put_back: Callable[[], None] = lambda: None
        self._has_started = self._is_saving = False

    # Resuming

    def load(self, checkpoint: dict[str, Any]) -> None:
        trainer, data = self._trainer, self._data
        self._resumed_at, notes = checkpoint["global_step"], checkpoint.get(storing.SECTION, {})
        self._notes = {name: notes.get(name) for name in _NOTES}
        self.validated_at = notes.get("validated_at", self._resumed_at)
        if (listed := notes.get("side_files")) is None or not self._restores:
            return
        states = read_side_files(trainer, listed)
        if len(states) == trainer.world_size:
            self._saved_state = rank_state.copy_of(states[trainer.global_rank])
        if states[0]["data"] is not None and protocols.fits(data, Resumes):
            data.load_rank_states([state["data"] for state in states])
        if self.is_supervised:
            data.place_loop(in_validation=bool(self._notes["in_validation"]))

    def before_start(self) -> None:
        is_unscored = self._resumed_at not in (None, self.validated_at)
        if is_unscored and self._restores and self._trainer.enable_validation:
            self._put_back = resuming.lift_limits(self._trainer, self._resumed_at or 0)

    def start(self) -> None:
        trainer = self._trainer
        if self._resumed_at not in (None, trainer.global_step):  # Lightning would count from 0.
            raise storing.damage(KeyError("loops"))
        self._put_back()
        self._put_back, self._has_started = lambda: None, True
        self._saved_at_time, self._saved_at_update = time.monotonic(), trainer.global_step
        if self._saved_state is not None:
            rank_state.restore_module(trainer, self._saved_state)
        if self._resumed_at is not None and self._restores:
            self._early_stops.carry_over()
            self._say_what_differs()
            if self.is_supervised and not self._notes["in_validation"]:
                self._put_back = resuming.skip_to_next_batch(trainer)
        self.stopper.listen()
        if not self.is_supervised:
            self.settle()

    def _say_what_differs(self) -> None:
        trainer = self._trainer
        if not trainer.is_global_zero:
            return
        if self._notes["is_cut"]:
            exactness.say_inexact("the run failed within an update, and was saved as it was then.")
        if self._notes["has_gap"]:
            exactness.say_inexact("a rank made its last updates without new steps of its envs.")
        if not self.is_supervised and not protocols.fits(self._data, Resumes):
            exactness.say_inexact("the checkpoint does not hold the place of your own DataLoader.")
        if self._notes["stopped"] and not trainer.should_stop:
            announce(trainer, "The saved run had stopped early. No limit holds it now; it goes on.")

    def settle(self) -> None:
        """The hooks that open a fit are over, and may have drawn from the global generators."""
        if self._lost_state is not None or not self._has_started:
            return
        self._put_back()
        self._lost_state = LostState(self._trainer)
        if (state := self._saved_state) is not None:
            if self.is_supervised:
                resuming.forget_restart(self._trainer)
            if self._trainer.is_global_zero:
                self._lost_state.say_what_is_lost(state.get("changed", {}))
            rank_state.restore_chance(self._trainer, state)
        self._saved_state = None

    # Saving

    def after_batch(self) -> None:
        """Our loaders tell when an update is over. For any other, the hooks must do."""
        if self._lost_state is None:  # A subclass of our datamodule has a loader of its own.
            self.is_supervised = False
        # A resumed run goes on with the next batch, so a validation that is due comes first.
        if not (self.is_supervised or validation_is_due(self._trainer)):
            self.stopper.between_updates()

    def after_validation(self) -> None:
        self.validated_at = self._trainer.global_step
        if not self.is_supervised:
            self.stopper.between_updates()

    def save_is_due(self, *, by_time: bool) -> bool:
        if not self._has_started:
            return False
        settings, updates = self._settings, self._trainer.global_step
        is_late = by_time and time.monotonic() - self._saved_at_time >= settings.every_n_seconds
        is_counted = settings.every_n_updates and updates % settings.every_n_updates == 0
        is_due = (is_late or is_counted) and updates != self._saved_at_update
        return bool(is_due) and not is_accumulating(self._trainer)

    def save(self, *, has_failed: bool = False, has_gap: bool = False) -> str:
        if not self._has_started:
            return ""
        in_validation = self.is_supervised and self._trainer.validating
        if has_gap:
            name = INTERRUPTED if self._files.notes_of(LAST) else LAST
            self._write(name, in_validation=in_validation, has_gap=True)
            return self._inexact_advice(name)
        # An env that is still broken could not be restored, so the saved state is the better one.
        is_no_further = has_failed and self._trainer.global_step == self._resumed_at
        if not (is_no_further and self._files.notes_of(LAST)):
            self._write(LAST, in_validation=in_validation)
        return f"To resume:\n  {self._settings.how_to_resume()}"

    def _inexact_advice(self, name: str) -> str:
        kept = f"\nThe earlier {LAST} is kept, and resumes exactly." * (name == INTERRUPTED)
        command = self._settings.how_to_resume().replace(LAST, name)
        return f"To resume, though not exactly:\n  {command}{kept}"

    def _write(self, name: str, **notes: Any) -> dict[str, Any]:
        trainer, data, self._is_saving = self._trainer, self._data, True
        is_spent = self.is_supervised and data.budget_is_spent
        has_run = trainer.global_step or self._resumed_at is not None
        checkpoint = self._files.dump(
            weights_only=False,
            validated_at=self.validated_at,
            stopped=trainer.should_stop and not is_spent,
            is_blank=not (has_run or self.stopper.has_seen_work_done),
            **notes,
        )
        state = rank_state.capture(trainer)
        state["changed"] = {} if self._lost_state is None else self._lost_state.changed()
        state["data"] = data.rank_state() if protocols.fits(data, Resumes) else None
        self._files.write_with_side_files(name, checkpoint, state)
        for logger in trainer.loggers if not notes.get("is_cut") else ():
            logger.save()
        self._saved_at_time, self._saved_at_update = time.monotonic(), trainer.global_step
        self._is_saving = False
        return checkpoint

    # Ending

    def end(self) -> None:
        """Save before a closing validation, which a run that goes on would not have had."""
        trainer = self._trainer
        self.settle()
        self.stopper.stop_if_failed()
        is_unscored = trainer.enable_validation and self.validated_at != trainer.global_step
        has_news = trainer.global_step != self._resumed_at or self._notes["in_validation"]
        checkpoint = (
            self._write(LAST) if trainer.global_step and (has_news or is_unscored) else None
        )
        if checkpoint is not None and is_unscored:
            resuming.validate_now(trainer)
            checkpoint[storing.SECTION]["validated_at"] = self.validated_at
            self._files.write(LAST, checkpoint)
        self.stopper.stop_if_signalled()
        self._has_started = False

    def say_why_stopped(self) -> None:
        trainer = self._trainer
        is_spent = self.is_supervised and self._data.budget_is_spent
        limit = f"data.total_{clock_unit(trainer)}" if is_spent else reached_limit(trainer)
        if limit and self._resumed_at == trainer.global_step:
            finished = "is finished, and " * is_spent
            news = f"The run {finished}stays stopped, at its {limit}. To go on, raise that."
            announce(trainer, news)
        elif self._resumed_at != trainer.global_step and not is_spent:
            reasons = (each.stopping_reason_message for each in trainer.early_stopping_callbacks)
            if why := next(filter(None, reasons), limit and f"It has reached its {limit}."):
                announce(trainer, f"The run has stopped early. {why.partition(' Signaling')[0]}")

    def rescue(self) -> None:
        """After a failure outside an env. The ranks are then out of step, and cannot save."""
        trainer, stopper = self._trainer, self.stopper
        if self._lost_state is None or not self._has_started or trainer.world_size > 1:
            return
        if stopper.is_stopping or self._is_saving or trainer.global_step == self._saved_at_update:
            return
        name = INTERRUPTED if (self._files.folder / LAST).exists() else LAST
        try:
            if any(buffer.isnan().any() for buffer in trainer.lightning_module.buffers()):
                raise NonFiniteError("The network's statistics are NaN.")
            self._write(name, is_cut=True)
        except Exception as error:  # It must not hide the failure itself.
            if not isinstance(error, NonFiniteError):
                announce(trainer, f"\nThe run has failed, and cannot be saved. {error}")
            return
        advice = self._inexact_advice(name)
        announce(trainer, f"\nThe run has failed. Its last whole update is saved. {advice}")

    def close(self) -> None:
        self._put_back()
        self.stopper.signals.close()
        self._files.release()
