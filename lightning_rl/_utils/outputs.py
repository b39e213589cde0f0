"""Where a command may write: never over a user's file, unless they ask for it."""

import itertools
import os
from pathlib import Path

from lightning_rl._utils import files
from lightning_rl.errors import ConfigurationError


def output_path(given: files.PathLike | None, *, overwrite: bool, default: str = "") -> Path:
    """The `given` path, or else `default`, with a number in its name if that is taken."""
    path = files.local_path(default if given is None else given, "The output")
    if overwrite or not os.path.lexists(path):
        return path
    if given is not None:
        raise ConfigurationError(
            f"{path} exists already. Name another output, or add --overwrite (in Python, "
            "overwrite=True) to replace it."
        )
    numbered = (path.with_stem(f"{path.stem}-{number}") for number in itertools.count(1))
    return next(each for each in numbered if not os.path.lexists(each))
