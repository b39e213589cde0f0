"""Turning SIGTERM and Ctrl-C into a request that is answered between two updates."""

import os
import signal
import threading
from types import FrameType


class StopSignals:
    """Remembers a signal instead of acting on it. Lightning restores the handlers after the fit.

    Lightning's own SIGTERM handler can hang under DDP, and Ctrl-C interrupts an update half-way.
    """

    def __init__(self) -> None:
        self.received = 0
        self._interrupted = False

    def listen(self) -> None:
        self.received, self._interrupted = 0, False
        if threading.current_thread() is threading.main_thread():
            signal.signal(signal.SIGTERM, self._remember)
            signal.signal(signal.SIGINT, self._remember)

    def _remember(self, number: int, frame: FrameType | None) -> None:
        if number == signal.SIGINT:
            if self._interrupted:
                os._exit(exit_status(number))
            self._interrupted = True
            os.write(2, b"\nSaving after this update. Press Ctrl-C again to exit at once.\n")
        self.received = number


def exit_status(signal_number: int) -> int:
    """What a shell reports for a process that this signal ended."""
    return 128 + signal_number
