"""One fit's way to and from `last.ckpt`."""

import copy
import time
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NoReturn

import torch
from lightning.pytorch import Trainer

from lightning_rl._lightning import launchers, resuming
from lightning_rl._lightning.internals import is_accumulating, validation_is_due
from lightning_rl._lightning.metrics import announce, clock_unit, datamodule_of
from lightning_rl._utils.seeds import GlobalChance, device_chance, restore_device_chance
from lightning_rl.checkpoints import storing
from lightning_rl.checkpoints.run_files import INTERRUPTED, LAST, RunFiles
from lightning_rl.checkpoints.signals import Interrupted, StopSignals, exit_status
from lightning_rl.checkpoints.supervision import ResultT, Supervisor, say_inexact
from lightning_rl.errors import LightningRLError, NonFiniteError

if TYPE_CHECKING:
    from lightning_rl.checkpoints.callback import RunCheckpoints


class ResumableRun(Supervisor):
    """Saves the run when that is due, and when a signal, a failure or its budget ends it."""

    def __init__(self, trainer: Trainer, settings: "RunCheckpoints") -> None:
        self._trainer, self._settings, self._is_alone = trainer, settings, trainer.world_size == 1
        self.files, self.signals = RunFiles(trainer, settings), StopSignals(trainer)
        self._early_stops = resuming.EarlyStops(trainer)
        self._data = data = datamodule_of(trainer)
        self.is_supervised = isinstance(getattr(data, "supervisor", None), Supervisor)
        """Whether the loader says when an update is over. If not, the callback's hooks must."""
        if self.is_supervised:
            data.supervisor = self
        self._resumed_at: int | None = None
        self._validated_at = self._saved_at_update = 0
        self._saved_at_time = time.monotonic()
        self._notes: dict[str, Any] = {}
        self._own_state: dict[str, Any] | None = None
        self._put_back: Callable[[], None] = lambda: None
        self._can_save = self._is_saving = self._has_worked = False
        self.is_settled = self.had_side_files = False

    # Starting

    def load(self, checkpoint: dict[str, Any]) -> None:
        trainer, data = self._trainer, self._data
        if not hasattr(trainer.lightning_module, "use_recipe"):  # Our modules check it themselves.
            storing.require_whole(trainer.ckpt_path)
        self._resumed_at, notes = checkpoint["global_step"], checkpoint.get(storing.SECTION, {})
        self._notes = {name: notes.get(name) for name in ("in_validation", "stopped", "is_cut")}
        self._validated_at = notes.get("validated_at", self._resumed_at)
        if not (states := self.files.read_side_files(checkpoint)):
            return
        self.had_side_files = True
        if len(states) == trainer.world_size:  # A copy, as the file is mapped.
            self._own_state = copy.deepcopy({**states[trainer.global_rank], "data": None})
        if states[0]["data"] is not None and hasattr(data, "load_rank_states"):
            data.load_rank_states([state["data"] for state in states])
        if self.is_supervised:
            data.place_loop(in_validation=bool(self._notes["in_validation"]))

    def before_start(self) -> None:
        if self._resumed_at not in (None, self._validated_at) and self._trainer.enable_validation:
            self._put_back = resuming.lift_limits(self._trainer, self._resumed_at or 0)

    def start(self) -> None:
        trainer = self._trainer
        if self._resumed_at not in (None, trainer.global_step):  # Lightning would count from 0.
            raise storing.damage(KeyError("loops"))
        self._put_back()
        self._put_back, self._can_save = lambda: None, True
        self._saved_at_update = trainer.global_step
        if self._own_state is not None:
            _restore_module(trainer, self._own_state)
        if self._resumed_at is None:
            self._write(None)
        else:
            self._early_stops.carry_over()
            self._say_what_differs()
            if self.is_supervised and not self._notes["in_validation"]:
                self._put_back = resuming.skip_to_next_batch(trainer)
        self.signals.listen()
        if not self.is_supervised:
            self._settle()

    def _say_what_differs(self) -> None:
        trainer = self._trainer
        if not trainer.is_global_zero:
            return
        if self._notes["is_cut"]:
            say_inexact("the run failed within an update, and was saved as it was then.")
        if not self.is_supervised and not hasattr(self._data, "rank_state"):
            say_inexact("the checkpoint does not hold the place of your own DataLoader.")
        if self._notes["stopped"] and not trainer.should_stop:
            announce(trainer, "The saved run had stopped early. No limit holds it now; it goes on.")

    def _settle(self) -> None:
        """The hooks that open a fit are over, and may have drawn from the global generators."""
        if self.is_settled or not self._can_save:
            return
        self.is_settled = True
        self._put_back()
        if self._own_state is not None:
            if self.is_supervised:
                resuming.forget_restart(self._trainer)
            _restore_generators(self._trainer, self._own_state["random"])

    # Running

    def between_updates(self) -> None:
        if not self.is_settled:
            self._settle()
        trainer, settings, signals = self._trainer, self._settings, self.signals
        updates, period = trainer.global_step, settings.every_n_updates
        is_counted = period is not None and updates % period == 0
        is_due = is_counted or time.monotonic() - self._saved_at_time >= settings.every_n_seconds
        number = signals.received
        if not self._is_alone:
            if not (signals.vote_is_due() or is_counted):
                return
            number, is_due = signals.vote(is_due)
        if number:
            self._stop_for(number)
        is_due = is_due and self._can_save and updates != self._saved_at_update
        if is_due and not is_accumulating(trainer):
            self._write(LAST)

    def attempt(
        self, work: Callable[[], ResultT], undo: Callable[[], None] | None = None
    ) -> ResultT:
        if not self.is_settled:
            self._settle()
        before = GlobalChance.now() if self._is_alone else None
        try:
            self.signals.work = object()
            result = work()
            self.signals.work = None
        except (Exception, Interrupted, SystemExit) as error:
            self.signals.work, self.has_cut_work_short = None, self.signals.is_overdue
            if before is not None:  # Of several ranks, the others are elsewhere and cannot save.
                if undo is not None:
                    undo()
                before.restore()
                # A signal to the whole job also ends an env's own processes, and so fails its step.
                if self.signals.received:
                    self._stop_for(self.signals.received)
                self._save_after_failure()
            if isinstance(error, SystemExit):
                called = f"The env or the policy called sys.exit({error.code!r})."
                raise LightningRLError(called) from error
            raise
        self._has_worked = True
        return result

    def after_foreign_batch(self) -> None:
        """Of a loader that does not call its supervisor, such as a subclass's own."""
        self.is_supervised = False
        self._settle()
        # A resumed run goes on with the next batch, so a validation that is due comes first.
        if not validation_is_due(self._trainer):
            self.between_updates()

    def after_validation(self) -> None:
        self._validated_at = self._trainer.global_step
        if not self.is_supervised:
            self.between_updates()

    def _write(self, name: str | None, **notes: bool) -> dict[str, Any] | None:
        """With no `name`, only check that it could. Returns the checkpoint, if it was written."""
        trainer, data = self._trainer, self._data
        if not (self._can_save and self.files.keeps_last):
            return None
        self._is_saving = True
        has_run = trainer.global_step or self._resumed_at is not None or self._has_worked
        checkpoint = self.files.dump(
            weights_only=False,
            validated_at=self._validated_at,
            in_validation=self.is_supervised and trainer.validating,
            stopped=trainer.should_stop and not (self.is_supervised and data.budget_is_spent),
            is_blank=not has_run,
            **notes,
        )
        state = _rank_state(trainer)
        state["data"] = data.rank_state() if hasattr(data, "rank_state") else None
        if self.files.can_hold(checkpoint, state) and name is not None:
            self.files.write_with_side_files(name, checkpoint, state)
            for logger in trainer.loggers if not notes.get("is_cut") else ():
                logger.save()
        self._saved_at_time, self._saved_at_update = time.monotonic(), trainer.global_step
        self._is_saving = False
        return checkpoint if self.files.keeps_last else None

    # Ending

    def _stop_for(self, number: int) -> NoReturn:
        if self._write(LAST):
            announce(self._trainer, f"\nStopped and saved. To resume:\n  {self._command(LAST)}")
        self._can_save = False
        if number == self.signals.requeue and self._trainer.is_global_zero:
            launchers.requeue()
        self._trainer.strategy.barrier()
        raise SystemExit(exit_status(number))

    def _command(self, name: str) -> str:
        return name.join(self._settings.how_to_resume().rsplit(LAST, 1))

    def _save_after_failure(self, *, is_cut: bool = False) -> None:
        """It raises nothing, which would hide the failure itself."""
        if not self._can_save:
            return
        trainer, has_last = self._trainer, (self.files.folder / LAST).exists()
        name = INTERRUPTED if is_cut and has_last else LAST
        # An env that is still broken could not be restored, so the saved state is the better one.
        is_kept = has_last and trainer.global_step == self._resumed_at
        try:
            if is_kept or self._write(name, is_cut=is_cut):
                advice = f"To resume{', though not exactly' * is_cut}:\n  {self._command(name)}"
                advice += f"\nThe earlier {LAST} is kept, and resumes exactly." * (name != LAST)
                announce(trainer, f"\nThe run has failed. Its last whole update is saved. {advice}")
        except Exception as error:
            if not isinstance(error, NonFiniteError):
                announce(trainer, f"\nThe run has failed, and cannot be saved. {error}")
        self._can_save = False

    def rescue(self) -> None:
        """After a failure outside an env. Several ranks are then out of step, and cannot save."""
        has_news = self.is_settled and self._trainer.global_step != self._saved_at_update
        buffers = self._trainer.lightning_module.buffers()
        is_free = self._is_alone and not self._is_saving
        if is_free and has_news and not any(buffer.isnan().any() for buffer in buffers):
            self._save_after_failure(is_cut=True)

    def end(self) -> None:
        """Save before a closing validation, which a run that goes on would not have had."""
        trainer, updates = self._trainer, self._trainer.global_step
        self._settle()
        is_unscored = updates and trainer.enable_validation and self._validated_at != updates
        has_news = updates and (updates != self._resumed_at or self._notes["in_validation"])
        checkpoint = self._write(LAST) if has_news or is_unscored else None
        if is_unscored:
            resuming.validate_now(trainer)
        if is_unscored and checkpoint is not None:
            checkpoint[storing.SECTION]["validated_at"] = self._validated_at
            self.files.write(LAST, checkpoint)
        if number := self.signals.vote()[0]:
            self._stop_for(number)
        self._can_save = False

    def say_why_stopped(self) -> None:
        trainer = self._trainer
        is_spent = self.is_supervised and self._data.budget_is_spent
        limit = f"data.total_{clock_unit(trainer)}" if is_spent else resuming.reached_limit(trainer)
        if limit and self._resumed_at == trainer.global_step:
            finished = "is finished, and " * is_spent
            news = f"The run {finished}stays stopped, at its {limit}. To go on, raise that."
            announce(trainer, news)
        elif self._resumed_at != trainer.global_step and not is_spent:
            reasons = (each.stopping_reason_message for each in trainer.early_stopping_callbacks)
            if why := next(filter(None, reasons), limit and f"It has reached its {limit}."):
                announce(trainer, f"The run has stopped early. {why.partition(' Signaling')[0]}")

    def close(self) -> None:
        self._put_back()
        self.signals.close()
        self.files.release()


def _rank_state(trainer: Trainer) -> dict[str, Any]:
    """What a rank holds beside its data that no Lightning checkpoint has."""
    module, generators = trainer.lightning_module, GlobalChance.now().as_plain_data()
    generators |= device_chance(module.device)
    weights = module.named_parameters() if is_accumulating(trainer) else ()
    metrics = trainer.callback_metrics.items()
    state: dict[str, Any] = {
        "random": generators,
        "gradients": {name: weight.grad for name, weight in weights if weight.grad is not None},
        "metrics": {name: torch.as_tensor(value).detach() for name, value in metrics},
    }
    if not trainer.is_global_zero:  # The checkpoint has those of rank 0.
        state["buffers"] = dict(module.named_buffers())
        if hasattr(module, "unlogged_losses"):
            state["unlogged_losses"] = module.unlogged_losses
    return state


def _restore_module(trainer: Trainer, state: dict[str, Any]) -> None:
    module, buffers = trainer.lightning_module, state.get("buffers", {})
    trainer.callback_metrics.update(state["metrics"])
    for name, gradient in state["gradients"].items():
        weight = module.get_parameter(name)
        weight.grad = gradient.to(weight.device)
    for name, buffer in module.named_buffers():
        if name in buffers and buffers[name].shape == buffer.shape:
            buffer.copy_(buffers[name])
    if "unlogged_losses" in state:
        module.unlogged_losses = state["unlogged_losses"]


def _restore_generators(trainer: Trainer, saved: dict[str, Any]) -> None:
    restore_device_chance(trainer.lightning_module.device, saved)
    GlobalChance._make(saved[name] for name in GlobalChance._fields).restore()
