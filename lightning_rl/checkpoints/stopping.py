"""Agreeing among the ranks to save or to stop."""

import itertools
import signal
import sys
from collections.abc import Callable, Sequence
from functools import partial
from typing import NoReturn, Protocol

import torch
from lightning.pytorch import Trainer

from lightning_rl._lightning import slurm
from lightning_rl._lightning.metrics import announce
from lightning_rl._utils.seeds import GlobalChance
from lightning_rl.checkpoints.ballot import Ballot
from lightning_rl.checkpoints.signals import Interrupted, StopSignals, exit_status
from lightning_rl.checkpoints.supervision import ResultT, Supervisor
from lightning_rl.errors import LightningRLError

_SECONDS_UNTIL_HUNG = 5.0


class Run(Protocol):
    """What a `Stopper` asks of the run that it watches."""

    def settle(self) -> None:
        """The state is whole, perhaps for the first time in this process."""

    def save_is_due(self, *, by_time: bool) -> bool:
        """Only the time can give the ranks different answers."""

    def save(self, *, has_failed: bool = False, has_gap: bool = False) -> str:
        """Returns how to resume, if there is a checkpoint."""


class Stopper(Supervisor):
    """Saves and ends the run, on all ranks, once any has had a signal or a failure.

    Between two votes, a rank whose env has failed goes on learning from the steps that it has. What
    is then saved has a gap, and cannot resume exactly.
    """

    def __init__(self, trainer: Trainer) -> None:
        self._trainer = trainer
        self.runs: list[Run] = []
        """One for each `RunCheckpoints`."""
        launcher, self._requeue = trainer.strategy.launcher, slurm.requeue_signal(trainer)
        self.signals = StopSignals(launcher.kill if launcher else lambda _: None, self._requeue)
        self._ballot = Ballot(trainer, self.signals.numbers)
        self._failure: Exception | None = None
        self._has_gap = False
        self.is_stopping = self.has_seen_work_done = False

    def listen(self) -> None:
        self.signals.listen()
        if self._trainer.received_sigterm:  # It came while Lightning's handler was in place.
            self.signals.received = signal.SIGTERM

    def between_updates(self) -> None:
        for run in self.runs:
            run.settle()
        if self._ballot.is_due() or any(run.save_is_due(by_time=False) for run in self.runs):
            mine = [run.save_is_due(by_time=True) for run in self.runs]
            due = self._vote(self.signals.received, mine, paces=True)
            for run in itertools.compress(self.runs, due):
                run.save()

    def stop_if_signalled(self) -> None:
        self._vote(self.signals.received)

    def stop_if_failed(self) -> None:
        self._vote(self.signals.received * self._has_gap)

    def attempt(
        self, work: Callable[[], ResultT], undo: Callable[[], None] | None = None
    ) -> ResultT:
        for run in self.runs:
            run.settle()
        conclude = partial(self._conclude, GlobalChance.now(), undo)
        try:
            result = self.signals.interruptibly(work, partial(self._rescue, conclude))
        except (Exception, Interrupted, SystemExit) as error:
            self._note(error)
            conclude()
            raise
        conclude()
        self.has_seen_work_done = True
        return result

    def attempt_alone(
        self, work: Callable[[], ResultT], undo: Callable[[], None]
    ) -> ResultT | None:
        if not self._ballot.is_sparse:
            return self.attempt(work, undo)
        if not self._has_gap:
            try:
                return self.signals.interruptibly(work, _say_hung, _SECONDS_UNTIL_HUNG)
            except (Exception, Interrupted, SystemExit) as error:
                self._note(error)
                self._has_gap = True
                undo()
        return None

    def _note(self, error: BaseException) -> None:
        if isinstance(error, SystemExit):
            error = LightningRLError(f"The env or the policy called sys.exit({error.code!r}).")
        self.has_cut_work_short = self.signals.is_overdue
        if isinstance(error, Exception):
            self._failure = self._failure or error

    def _rescue(self, conclude: Callable[[], None]) -> None:
        if (device := self._trainer.strategy.root_device).type == "cuda":
            torch.cuda.set_device(device)  # Each thread has its own, and this is not the main one.
        try:
            conclude()
        except LightningRLError as error:
            print(f"error: {error}", file=sys.stderr, flush=True)

    def _conclude(self, before: GlobalChance, undo: Callable[[], None] | None) -> None:
        def go_back() -> None:
            if undo is not None:
                undo()
            before.restore()

        # A signal to the whole job also ends an env's own processes, and so fails its step.
        is_urgent = self.signals.is_overdue or self._failure is not None
        self._vote(self.signals.received * is_urgent, before_stopping=go_back)

    def _vote(
        self,
        number: int,
        flags: Sequence[bool] = (),
        *,
        paces: bool = False,
        before_stopping: Callable[[], None] = lambda: None,
    ) -> list[bool]:
        """Stops if any rank has a signal or a failure. Else says whether any raises each flag."""
        mine = [self._failure is not None, self._has_gap, *flags]
        number, (has_failed, self._has_gap, *raised) = self._ballot.count(number, mine, paces=paces)
        if number or has_failed:
            before_stopping()
            self._stop_for(number) if number else self._fail()
        return raised

    def _stop_for(self, number: int) -> NoReturn:
        self._save_and_say("Stopped and saved.")
        if number == self._requeue and self._trainer.is_global_zero:
            slurm.requeue()
        self._trainer.strategy.barrier()
        raise SystemExit(exit_status(number))

    def _fail(self) -> NoReturn:
        trainer, mine = self._trainer, "" if self._failure is None else repr(self._failure)
        causes = [trainer.strategy.broadcast(mine, rank) for rank in range(trainer.world_size)]
        rank = next(rank for rank, cause in enumerate(causes) if cause)
        try:
            self._save_and_say(
                "The run has failed. Its last whole update is saved.", has_failed=True
            )
        except LightningRLError as error:
            announce(trainer, f"\nThe run has failed, and cannot be saved. {error}")
        trainer.strategy.barrier()
        raise self._failure or LightningRLError(f"Rank {rank} failed with {causes[rank]}")

    def _save_and_say(self, news: str, *, has_failed: bool = False) -> None:
        self.is_stopping = True
        for run in self.runs:
            if advice := run.save(has_failed=has_failed, has_gap=self._has_gap):
                announce(self._trainer, f"\n{news} {advice}")


def _say_hung() -> None:
    print("error: An env hangs. Resume from last.ckpt.", file=sys.stderr, flush=True)
