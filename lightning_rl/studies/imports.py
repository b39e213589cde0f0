"""Keeps a study's folder, which may be a stranger's, from being imported as the working one."""

import contextlib
import functools
import os
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from lightning_rl.studies.plan import Study
from lightning_rl.studies.trials import Command


@contextlib.contextmanager
def no_imports_from(out: Path, study: Study, command: Command) -> Iterator[Command]:
    """Gives the command for the trials. To name a study or a config there is to trust it."""
    here = Path.cwd().resolve()
    is_named = any(path.resolve().is_relative_to(here) for path in (study.path, *study.configs))
    if is_named or not here.is_relative_to(out.resolve()):
        yield command
        return
    path, environment = list(sys.path), os.environ.get("PYTHONSAFEPATH", "")
    sys.path[:] = [entry for entry in path if Path(entry).resolve() != here]
    os.environ["PYTHONSAFEPATH"] = "1"  # A new process would look in the working folder first.
    try:
        yield functools.partial(_run_without_working_folder, command)
    finally:
        sys.path[:], os.environ["PYTHONSAFEPATH"] = path, environment


def _run_without_working_folder(command: Command, arguments: list[str]) -> None:
    # The command puts the folder back on the path.
    sys.path_importer_cache[os.getcwd()] = _NoModules()
    command(arguments)


class _NoModules:
    def find_spec(self, *_: Any, **__: Any) -> None:
        return None
