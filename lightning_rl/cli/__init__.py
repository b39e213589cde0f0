"""The command line: `lightning-rl`, `python -m lightning_rl` and `python train.py`.

It imports no library until a command runs, so that `--help` and `--version` answer at once.
"""

import contextlib
import gc
import io
import logging
import signal
import sys
import threading
import warnings
from collections.abc import Iterator, Sequence
from typing import Any

from lightning_rl import __version__
from lightning_rl.cli import failures
from lightning_rl.errors import ConfigurationError, suggestion

__all__ = ["main"]

_TRAINER_COMMANDS = {
    "fit": "Train an agent, or resume a run.",
    "validate": "Score a checkpoint on the validation episodes.",
    "test": "Score a checkpoint on episodes of its own.",
    "predict": "Write a checkpoint's outputs for saved observations, or for a table.",
}
_COMMANDS = {
    **_TRAINER_COMMANDS,
    "play": "Print a checkpoint's scores, and film an episode.",
    "record": "Write a checkpoint's episodes as a table or a Minari dataset.",
    "estimate": "Judge from a log what a checkpoint's policy is worth.",
    "export": "Write the policy as a file that needs no lightning_rl.",
    "tune": "Search for better settings, and check them on new seeds.",
    "study": "Run a sweep over settings and seeds, with tables and a figure.",
    "bounds": "Compute what the papers' theorems ask for and promise.",
}
_OVERVIEW = """usage: lightning-rl COMMAND [OPTIONS]

Value-based reinforcement learning. To learn any Gymnasium env:

  lightning-rl fit --data.env CartPole-v1

To learn from a table of past decisions:

  lightning-rl fit --data.source log.csv

commands:
{}

Each command has a --help of its own. --version prints the version."""
_EXPECTED_WARNINGS = (
    r".*isinstance\(treespec, LeafSpec\)",
    "The number of training batches",  # The last update is always logged.
)


def main(args: Sequence[str] | None = None) -> None:
    """Run one command. A mistake that the user can fix exits with a message and status 2."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # Not every encoding has an ε.
    command, *rest = (sys.argv[1:] if args is None else args) or ["--help"]
    if command in ("-h", "--help", "--version"):
        rows = "\n".join(f"  {name:<10}{text}" for name, text in _COMMANDS.items())
        print(f"lightning-rl {__version__}" if command == "--version" else _OVERVIEW.format(rows))
        raise SystemExit(0)
    try:
        with _plain_warnings(), _prompt_exit(), _no_trace_of_a_full_disk():
            _run(command, rest)
    except Exception as error:
        if (message := failures.message_for(error)) is None:
            raise
        with contextlib.suppress(OSError):  # It may go to the very disk that is full.
            print(f"error: {message}", file=sys.stderr, flush=True)
        raise SystemExit(2) from None


def _run(command: str, args: list[str]) -> None:
    if command not in _COMMANDS:
        raise ConfigurationError(
            f"There is no command {command!r}.{suggestion(command, _COMMANDS)} The commands are "
            f"{', '.join(_COMMANDS)}."
        )
    with _quick_first_import():
        from lightning_rl.cli import commands, trainer_cli
    for name in ("lightning.pytorch", "lightning.fabric", "torchrl"):
        logging.getLogger(name).setLevel(logging.WARNING)  # Their import has set the levels.
    if command in _TRAINER_COMMANDS:
        trainer_cli.TrainerCLI([command, *args])
    else:
        commands.run(command, args)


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


def _show_warning(message: Warning | str, *_: Any, **__: Any) -> None:
    print(f"\nwarning: {message}", file=sys.stderr)
