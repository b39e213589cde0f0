"""The command line: `lightning-rl`, `python -m lightning_rl` and `python train.py`."""

import importlib
import io
import logging
import os
import sys
import warnings
from collections.abc import Sequence
from typing import Any

from lightning_rl.errors import LightningRLError

__all__ = ["main"]

_OWN_COMMANDS = ("bounds", "export", "play", "study")
_EXPECTED_WARNINGS = (
    "LightningCLI's args parameter",
    "No seed found",  # The seed is then 0, as the saved config says.
    r".*isinstance\(treespec, LeafSpec\)",
    "The number of training batches",  # The last update is always logged.
)


def main(args: Sequence[str] | None = None) -> None:
    """Run one command. A mistake that the user can mend exits with a message and status 2."""
    # As `python train.py` does, so that a config can name the user's own modules.
    if os.getcwd() not in sys.path:
        sys.path.append(os.getcwd())
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # Not every encoding has an ε.
    try:
        with warnings.catch_warnings():
            warnings.showwarning = _show_warning
            for message in _EXPECTED_WARNINGS:
                warnings.filterwarnings("ignore", message=message)
            _dispatch(list(sys.argv[1:] if args is None else args))
    except Exception as error:
        mendable = _mendable_cause(error)
        if mendable is None:
            raise
        print(f"error: {mendable}", file=sys.stderr)
        raise SystemExit(2) from None


def _dispatch(args: list[str]) -> None:
    from lightning_rl.cli.parser import with_plain_counts

    command, *rest = with_plain_counts(args) or ["--help"]
    _quieten_libraries()  # After the import, as the libraries set the levels themselves.
    if command in _OWN_COMMANDS:
        importlib.import_module(f"{__name__}.{command}").run(rest)
    else:
        from lightning_rl.cli.trainer_cli import TrainerCLI

        TrainerCLI([command, *rest])


def _mendable_cause(error: BaseException | None) -> Exception | None:
    """The innermost cause meant for the user; jsonargparse wraps what a constructor raises."""
    from lightning.fabric.utilities.exceptions import MisconfigurationException

    while error is not None and not isinstance(error, LightningRLError | MisconfigurationException):
        error = error.__cause__ or error.__context__
    return error


def _quieten_libraries() -> None:
    for name in ("lightning.pytorch", "lightning.fabric", "torchrl"):
        logging.getLogger(name).setLevel(logging.WARNING)


def _show_warning(message: Warning | str, *_: Any, **__: Any) -> None:
    print(f"\nwarning: {message}", file=sys.stderr)
