"""Turning SIGTERM and Ctrl-C into a request that is answered where the run's state is whole."""

import math
import os
import signal
import socket
import threading
import time
from types import FrameType

from lightning.pytorch import Trainer

from lightning_rl._lightning import launchers
from lightning_rl._lightning.ranks import sum_over_ranks

_SECONDS_TO_FINISH = 1.0
_SECONDS_TO_YIELD = 3.0
_SECONDS_UNTIL_HUNG = 10.0
_MOST_UPDATES_BETWEEN_VOTES = 64
_MOST_SECONDS_BETWEEN_VOTES = 3.0
_listening: list["StopSignals"] = []


class Interrupted(BaseException):
    """Ends work that is still going on a moment after a signal."""


class StopSignals:
    """Remembers a signal instead of acting on it. Lightning restores the handlers after the fit.

    Lightning's own SIGTERM handler can hang under DDP, and Ctrl-C interrupts an update half-way.
    A thread keeps the time, since no Python handler runs while an env is stuck in compiled code.
    """

    def __init__(self, trainer: Trainer) -> None:
        self._trainer, self._is_alone = trainer, trainer.world_size == 1
        self.requeue = launchers.requeue_signal(trainer)
        self._numbers = [*filter(None, (signal.SIGINT, self.requeue, signal.SIGTERM))]
        self.received = 0
        self.work: object | None = None
        """While an env is at work, an object that stands for that one piece of work."""
        self.is_overdue = self._had_ctrl_c = False
        self._closed = threading.Event()
        self._updates, self._vote_after, self._voted_at = -1, 1, time.monotonic()

    def listen(self) -> None:
        if self._trainer.received_sigterm:  # It came while Lightning's handler was in place.
            self.received = signal.SIGTERM
        if self in _listening or threading.current_thread() is not threading.main_thread():
            return
        self._alarms, self._bell = socket.socketpair()
        self._bell.setblocking(False)
        self._earlier_bell = signal.set_wakeup_fd(self._bell.fileno(), warn_on_full_buffer=False)
        for number in self._numbers:
            signal.signal(number, self._remember)
        _listening.append(self)
        self._watcher = threading.Thread(target=self._watch, daemon=True)
        self._watcher.start()

    def close(self) -> None:
        if self in _listening:
            self._closed.set()
            self._bell.send(bytes([signal.SIGTERM]))  # A forked child may hold the socket open.
            self._watcher.join()
            self.let_go()

    def let_go(self) -> None:
        _listening.remove(self)
        signal.set_wakeup_fd(self._earlier_bell)
        self._bell.close()
        self._alarms.close()

    def vote_is_due(self) -> bool:
        """To be asked once between any two updates. Slow updates bring the votes closer."""
        self._updates += 1
        return self._updates >= self._vote_after

    def vote(self, wants_to_save: bool = False) -> tuple[int, bool]:
        """The signal that any rank has had, or 0, and whether any wants to save."""
        now, had = time.monotonic(), [self.received == number for number in self._numbers]
        mine = [now - self._voted_at, wants_to_save, *had]
        seconds, to_save, *votes = sum_over_ranks(self._trainer, mine)
        pace = self._updates * self._trainer.world_size / max(seconds, 1e-9)
        self._vote_after = min(int(_MOST_SECONDS_BETWEEN_VOTES * pace), _MOST_UPDATES_BETWEEN_VOTES)
        self._updates, self._voted_at = 0, now
        chosen = (number for number, yes in zip(self._numbers, votes, strict=True) if yes)
        return next(chosen, 0), bool(to_save)

    def _remember(self, number: int, frame: FrameType | None) -> None:
        if number == signal.SIGINT:
            if self._had_ctrl_c:
                os._exit(exit_status(number))
            self._had_ctrl_c = True
            os.write(2, b"\nSaving after this update. Press Ctrl-C again to exit at once.\n")
        self.received = self.received or number
        # Several ranks can save only together, so there the work is left to finish.
        if self.is_overdue and self.work is not None and self._is_alone:
            raise Interrupted

    def _watch(self) -> None:
        while (alarm := self._alarms.recv(1)) and alarm[0] not in self._numbers:
            pass
        if not alarm or self._closed.wait(_SECONDS_TO_FINISH):
            return
        self.received, self.is_overdue = self.received or alarm[0], True
        if launcher := self._trainer.strategy.launcher:
            launcher.kill(signal.SIGTERM)  # It may be another rank that hangs.
        # A scheduler that warns of the job's end leaves minutes, and then kills it.
        patience = math.inf if self.received == self.requeue else _SECONDS_UNTIL_HUNG
        watched, deadline = None, math.inf
        while not self._closed.wait(0.05):
            if (work := self.work) is not None and work is not watched:
                watched = work
                deadline = time.monotonic() + (_SECONDS_TO_YIELD if self._is_alone else patience)
                _wake_main_thread()
            elif work is not None and time.monotonic() > deadline:
                os.write(2, b"\nerror: An env hangs. Resume from last.ckpt, if there is one.\n")
                os._exit(exit_status(self.received))


def _wake_main_thread() -> None:
    if hasattr(signal, "pthread_kill"):  # It also ends a sleep or a wait for a socket.
        signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGTERM)
    else:
        signal.raise_signal(signal.SIGTERM)


def _reset_in_child() -> None:
    """A worker that an env forks must neither ignore SIGTERM nor ring our bell."""
    for signals in list(_listening):
        signals.let_go()
        signal.signal(signal.SIGTERM, signal.SIG_DFL)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_reset_in_child)


def exit_status(signal_number: int) -> int:
    """What a shell reports for a process that this signal ended."""
    return 128 + signal_number
