"""What must be known of a command line before it is parsed, and before any library is imported."""

import contextlib
import itertools
import os
import re
from pathlib import Path

from lightning_rl.checkpoints import trust

CONFIG_FLAGS = ("--config", "-c")
_PATH_FLAGS = (
    "--ckpt_path",
    "--run_folder",
    "--observations",
    "--output",
    "--initial_weights",
    "--source",
)
_PACKAGE_OF_A_PATH = re.compile(r"(?<![\w./])([A-Za-z_]\w*)[.:][A-Za-z_]")


def values_of(flags: tuple[str, ...], args: list[str]) -> list[str]:
    words = [word for arg in args for word in (arg.split("=", 1) if arg[:1] == "-" else [arg])]
    return [value for flag, value in itertools.pairwise(words) if flag in flags]


def typed_settings(args: list[str]) -> list[str]:
    """The values that the user gave, but for files, whose names a stranger may have chosen."""
    paths = values_of(_PATH_FLAGS, args)
    values = [arg.partition("=")[2] if arg[:1] == "-" else arg for arg in args[1:]]
    return [value for value in values if value not in paths]


def guarded_imports(args: list[str]) -> contextlib.AbstractContextManager[None]:
    """Unless the user vouches for it, nothing beside the checkpoint is imported."""
    paths = values_of(("--ckpt_path",), args)
    if not paths:
        return contextlib.nullcontext()
    if "--trust" in args or values_of(CONFIG_FLAGS, args):
        return trust.trusting()
    named = _PACKAGE_OF_A_PATH.findall(" ".join(typed_settings(args)))
    return trust.no_imports_beside(paths[-1], named=named)


def with_last_checkpoint(args: list[str]) -> list[str]:
    """A `--run_folder` that holds a run stands for that run's `--ckpt_path` as well."""
    folders = values_of(("--run_folder",), args)
    if not folders or values_of(("--ckpt_path",), args):
        return args
    last = Path(folders[-1]).expanduser() / "last.ckpt"
    return [*args, f"--ckpt_path={last}"] if os.path.exists(last) else args
