"""Agreeing among the ranks to save or to stop."""

import signal
import sys
from collections.abc import Callable
from functools import partial
from typing import NoReturn, Protocol

from lightning.pytorch import Trainer

from lightning_rl._base.seeds import GlobalChance
from lightning_rl._base.supervision import ResultT, Supervisor
from lightning_rl._lightning.metrics import announce, sum_over_ranks
from lightning_rl.callbacks.stop_signals import Interrupted, StopSignals, exit_status
from lightning_rl.errors import LightningRLError


class Run(Protocol):
    """What a `Stopper` asks of the run that it watches."""

    def settle(self) -> None:
        """The state is whole, perhaps for the first time in this process."""

    def save_is_due(self) -> bool: ...

    def save(self, *, has_failed: bool = False) -> bool:
        """Returns whether there is a checkpoint to resume from."""

    def how_to_resume(self) -> str: ...


class Stopper(Supervisor):
    """Saves and ends the run, on all ranks, once any has had a signal or a failure."""

    def __init__(self, trainer: Trainer) -> None:
        self._trainer = trainer
        self.runs: list[Run] = []
        """One for each `RunCheckpoints`."""
        launcher = trainer.strategy.launcher
        self.signals = StopSignals() if launcher is None else StopSignals(launcher.kill)
        self.is_stopping = self.has_seen_work_done = False

    def listen(self) -> None:
        self.signals.listen()
        if self._trainer.received_sigterm:  # It came while Lightning's handler was in place.
            self.signals.received = signal.SIGTERM

    def between_updates(self) -> None:
        for run in self.runs:
            run.settle()
            number, is_due = self._vote(self.signals.received, run.save_is_due())
            if number:
                self._stop_for(number)
            if is_due:
                run.save()

    def stop_if_signalled(self) -> None:
        if number := self._vote(self.signals.received, False)[0]:
            self._stop_for(number)

    def attempt(
        self, work: Callable[[], ResultT], undo: Callable[[], None] | None = None
    ) -> ResultT:
        for run in self.runs:
            run.settle()
        conclude = partial(self._conclude, GlobalChance.now(), undo)
        try:
            result = self.signals.interruptibly(work, partial(self._rescue, conclude))
        except SystemExit as leaving:
            conclude(LightningRLError(f"The env or the policy called sys.exit({leaving.code!r})."))
            raise
        except (Exception, Interrupted) as error:
            self.has_cut_work_short = self.signals.is_overdue
            conclude(error if isinstance(error, Exception) else None)
            raise
        conclude(None)
        self.has_seen_work_done = True
        return result

    def _rescue(self, conclude: Callable[[Exception | None], None]) -> None:
        try:
            conclude(None)
        except LightningRLError as error:
            print(f"error: {error}", file=sys.stderr, flush=True)

    def _conclude(
        self, before: GlobalChance, undo: Callable[[], None] | None, failure: Exception | None
    ) -> None:
        # A signal to the whole job also ends an env's own processes, and so fails its step.
        is_urgent = self.signals.is_overdue or failure is not None
        number, has_failed = self._vote(self.signals.received * is_urgent, failure is not None)
        if number or has_failed:
            if undo is not None:
                undo()
            before.restore()
        if number:
            self._stop_for(number)
        if has_failed:
            self._fail(failure)

    def _vote(self, number: int, flag: bool) -> tuple[int, bool]:
        """The signal that any rank has had, and whether any has raised the flag."""
        if self._trainer.world_size == 1:
            return number, flag
        votes = [number == signal.SIGINT, number == signal.SIGTERM, flag]
        interrupted, terminated, flagged = sum_over_ranks(self._trainer, votes)
        return signal.SIGINT if interrupted else signal.SIGTERM * bool(terminated), bool(flagged)

    def _stop_for(self, number: int) -> NoReturn:
        self._save_and_say("Stopped and saved.")
        raise SystemExit(exit_status(number))

    def _fail(self, failure: Exception | None) -> NoReturn:
        trainer, mine = self._trainer, "" if failure is None else repr(failure)
        causes = [trainer.strategy.broadcast(mine, rank) for rank in range(trainer.world_size)]
        rank = next(rank for rank, cause in enumerate(causes) if cause)
        try:
            self._save_and_say(
                "The run has failed. Its last whole update is saved.", has_failed=True
            )
        except LightningRLError as error:
            announce(trainer, f"\nThe run has failed, and cannot be saved. {error}")
        raise failure or LightningRLError(f"Rank {rank} failed with {causes[rank]}")

    def _save_and_say(self, news: str, *, has_failed: bool = False) -> None:
        self.is_stopping = True
        for run in self.runs:
            if run.save(has_failed=has_failed):
                announce(self._trainer, f"\n{news} To resume:\n  {run.how_to_resume()}")
        self._trainer.strategy.barrier()
