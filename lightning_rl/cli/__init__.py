"""The command line: `lightning-rl`, `python -m lightning_rl` and `python train.py`."""

import contextlib
import gc
import importlib
import io
import logging
import os
import signal
import sys
import threading
import warnings
from collections.abc import Iterator, Sequence
from typing import Any

from lightning_rl.cli import commands, failures
from lightning_rl.cli.arguments import guarded_imports, with_last_checkpoint

__all__ = ["main"]

_EXPECTED_WARNINGS = (
    "LightningCLI's args parameter",
    "No seed found",  # The seed is then 0, as the saved config says.
    r".*isinstance\(treespec, LeafSpec\)",
    "The number of training batches",  # The last update is always logged.
)


def main(args: Sequence[str] | None = None) -> None:
    """Run one command. A mistake that the user can mend exits with a message and status 2."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # Not every encoding has an ε.
    args = with_last_checkpoint(list(sys.argv[1:] if args is None else args))
    if args[:1] in ([], ["-h"], ["--help"]):
        print(commands.overview())
        raise SystemExit(0)
    try:
        with _plain_warnings(), _prompt_exit(), _no_trace_of_a_full_disk(), guarded_imports(args):
            _dispatch(args)
    except Exception as error:
        if (message := failures.message_for(error)) is None:
            raise
        with contextlib.suppress(OSError):  # It may go to the very disk that is full.
            print(f"error: {message}", file=sys.stderr, flush=True)
        raise SystemExit(2) from None


def _dispatch(args: list[str]) -> None:
    commands.require_command(args[0])
    with _quick_first_import():
        from lightning_rl.cli.parser import with_plain_counts

        command, *rest = with_plain_counts(args)
        _quieten_libraries()  # After the import, as the libraries set the levels themselves.
        name = command if command in commands.OWN_COMMANDS else "trainer_cli"
        module = importlib.import_module(f"{__name__}.{name}")
    # As `python train.py` does, so that a config can name the user's own modules. Not sooner, or
    # a file there would be run for each optional package that a library tries.
    if os.getcwd() not in sys.path:
        sys.path.append(os.getcwd())
    if command in commands.OWN_COMMANDS:
        module.run(rest)
    else:
        module.TrainerCLI([command, *rest])


@contextlib.contextmanager
def _quick_first_import() -> Iterator[None]:
    """The libraries' objects live for good, and searching them for garbage costs seconds."""
    if "torch" in sys.modules or not gc.isenabled():
        yield
        return
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()


@contextlib.contextmanager
def _plain_warnings() -> Iterator[None]:
    with warnings.catch_warnings():
        warnings.showwarning = _show_warning
        for message in _EXPECTED_WARNINGS:
            warnings.filterwarnings("ignore", message=message)
        yield


@contextlib.contextmanager
def _prompt_exit() -> Iterator[None]:
    """Where there is nothing to save, Lightning would ignore SIGTERM until the command is over."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    before = signal.signal(signal.SIGTERM, lambda number, frame: sys.exit(128 + number))
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, before)


@contextlib.contextmanager
def _no_trace_of_a_full_disk() -> Iterator[None]:
    """TensorBoard's thread prints its error, and then hands it to the main thread as well."""
    before = threading.excepthook

    def report(fault: threading.ExceptHookArgs) -> None:
        if not failures.is_disk_fault(fault.exc_value):
            before(fault)

    threading.excepthook = report
    try:
        yield
    finally:
        threading.excepthook = before


def _quieten_libraries() -> None:
    for name in ("lightning.pytorch", "lightning.fabric", "torchrl"):
        logging.getLogger(name).setLevel(logging.WARNING)


def _show_warning(message: Warning | str, *_: Any, **__: Any) -> None:
    print(f"\nwarning: {message}", file=sys.stderr)
