"""Turning SIGTERM and Ctrl-C into a request that is answered where the run's state is whole."""

import os
import signal
import socket
import threading
import time
from collections.abc import Callable
from types import FrameType
from typing import TypeVar

ResultT = TypeVar("ResultT")

_SECONDS_TO_FINISH = 1.0
_SECONDS_TO_YIELD = 3.0
_listening: list["StopSignals"] = []


class Interrupted(BaseException):
    """Ends work that is still going on a moment after a signal."""


class StopSignals:
    """Remembers a signal instead of acting on it. Lightning restores the handlers after the fit.

    Lightning's own SIGTERM handler can hang under DDP, and Ctrl-C interrupts an update half-way.
    A thread keeps the time, since no Python handler runs while an env is stuck in compiled code.

    Args:
        pass_on: Sends a signal to the other ranks, in case one of them hangs.
        requeue: The signal by which a scheduler warns of the job's end, if there is one.
    """

    def __init__(
        self, pass_on: Callable[[int], None] = lambda number: None, requeue: int | None = None
    ) -> None:
        self.numbers = [*filter(None, (signal.SIGINT, requeue, signal.SIGTERM))]
        self.received, self._spared_until = 0, 0.0
        self.is_overdue = False
        self._pass_on, self._interrupted = pass_on, False
        self._rescue: Callable[[], None] | None = None
        self._rescuing, self._closed = threading.Lock(), threading.Event()

    def listen(self) -> None:
        if self in _listening or threading.current_thread() is not threading.main_thread():
            return
        self._closed.clear()
        self._alarms, self._bell = socket.socketpair()
        self._bell.setblocking(False)
        self._earlier_bell = signal.set_wakeup_fd(self._bell.fileno(), warn_on_full_buffer=False)
        for number in self.numbers:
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

    def interruptibly(
        self, work: Callable[[], ResultT], rescue: Callable[[], None], spared_seconds: float = 0.0
    ) -> ResultT:
        """If `work` does not yield to `Interrupted`, another thread calls `rescue` and exits."""
        self._spared_until = time.monotonic() + spared_seconds
        try:
            self._rescue = rescue
            return work()
        finally:
            self._rescue = None
            with self._rescuing:
                pass

    def _remember(self, number: int, frame: FrameType | None) -> None:
        if number == signal.SIGINT:
            if self._interrupted:
                os._exit(exit_status(number))
            self._interrupted = True
            os.write(2, b"\nSaving after this update. Press Ctrl-C again to exit at once.\n")
        self.received = self.received or number
        if self.is_overdue and self._rescue is not None and not self._is_spared():
            raise Interrupted

    def _is_spared(self) -> bool:
        return time.monotonic() < self._spared_until

    def _watch(self) -> None:
        while (alarm := self._alarms.recv(1)) and alarm[0] not in self.numbers:
            pass
        if not alarm or self._closed.wait(_SECONDS_TO_FINISH):
            return
        self.received, self.is_overdue = self.received or alarm[0], True
        self._pass_on(signal.SIGTERM)
        stuck, since = None, 0.0
        while not self._closed.wait(0.05):
            if (rescue := self._rescue) is None or self._is_spared():
                continue
            if rescue is not stuck:
                stuck, since = rescue, time.monotonic()
                _interrupt_main_thread()
            elif time.monotonic() - since > _SECONDS_TO_YIELD:
                self._exit_through(rescue)

    def _exit_through(self, rescue: Callable[[], None]) -> None:
        with self._rescuing:
            if self._rescue is rescue:
                try:
                    rescue()
                finally:
                    os._exit(exit_status(self.received))


def _interrupt_main_thread() -> None:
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
