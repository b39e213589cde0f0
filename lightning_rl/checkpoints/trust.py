"""Which modules a stored file may name, as its folder may be a stranger's.

The rule: any module that is imported already, or that lies outside the file's run. A folder that
the user has put on the path, by installing it, by PYTHONPATH or by running a script in it, is
outside. For all else there is `--trust`, and in Python an import beforehand.
"""

import contextlib
import os
import re
import sys
from collections.abc import Iterable, Iterator, Mapping
from contextvars import ContextVar
from importlib.machinery import PathFinder
from pathlib import Path
from typing import Any

from lightning_rl._utils import files
from lightning_rl.errors import CheckpointError

# Importing one of these starts a program.
_PROGRAMS = re.compile(r"(antigravity|idlelib|turtledemo|.+\.__main__)\b")
# Of our runs, of Lightning's and of studies. A project's own folder may have a config.yaml.
_MARKS_OF_A_RUN = (("config.yaml", "last.ckpt"), ("hparams.yaml",), ("results.csv", "curves.csv"))
_is_trusting = ContextVar("is_trusting", default=False)


@contextlib.contextmanager
def users_modules(stored: Iterable[files.PathLike], *, trusted: bool = False) -> Iterator[None]:
    """Put the working folder on the path, as `python train.py` does, unless it is a stored run's.

    Args:
        stored: The checkpoints that a command reads, and the folders of runs or studies.
        trusted: Whether the user vouches for them. Their own folders are then importable too.
    """
    here, folders = Path.cwd().resolve(), [each for path in stored for each in _folders_of(path)]
    path, was_safe = sys.path[:], os.environ.get("PYTHONSAFEPATH", "")
    if trusted:
        sys.path += map(str, (here, *folders))
    elif any(here.is_relative_to(folder) for folder in folders) and not _is_chosen(here):
        sys.path[:] = [entry for entry in path if Path(entry).resolve() != here]
        os.environ["PYTHONSAFEPATH"] = "1"  # Else a child process looks there first.
    elif not was_safe:
        sys.path.append(str(here))
    token = _is_trusting.set(trusted)
    try:
        yield
    finally:
        _is_trusting.reset(token)
        sys.path[:], os.environ["PYTHONSAFEPATH"] = path, was_safe


def require_no_code_beside(stored: object, settings: Any) -> None:
    """Refuse `settings`, read from the file `stored`, if they name a module in its run's folder."""
    folders = _folders_of(stored)
    for module in () if _is_trusting.get() else _modules_named(settings):
        if _PROGRAMS.match(module):
            raise CheckpointError(f"{stored} names {module}, a program and no part of a run.")
        if any(_lies_in(folder, module) for folder in folders):
            raise CheckpointError(
                f"The module {module} lies in the run's own folder, so it is not imported. If you "
                "trust the folder, pass --trust, or in Python import the module first."
            )


def _modules_named(value: Any) -> Iterator[str]:
    """Those of each text that could be read as `module.name` or as Gymnasium's `module:id`."""
    if isinstance(value, Mapping | list | tuple | set):
        for entry in value.values() if isinstance(value, Mapping) else value:
            yield from _modules_named(entry)
    elif isinstance(value, str):
        yield from re.findall(r"^[^:]+(?=[.:])", value)
        yield from re.findall(r"[\w.]+(?=[.:])", value)  # The parser also reads text as YAML.


def _folders_of(stored: object) -> list[Path]:
    """Where it is, where it leads if it is a link, and the runs that those are a part of."""
    if not isinstance(stored, str | os.PathLike) or files.is_url(stored):
        return []
    path = files.local_path(stored, "The checkpoint")
    own = [path] if path.is_dir() else [path.absolute().parent, path.resolve().parent]
    own = [folder.resolve() for folder in own]
    return [*own, *(above for folder in own for above in folder.parents if _holds_a_run(above))]


def _holds_a_run(folder: Path) -> bool:
    return any(all(os.path.exists(folder / name) for name in names) for names in _MARKS_OF_A_RUN)


def _is_chosen(entry: Path) -> bool:
    """Whether the user has put this entry on the path. Python adds the working folder unasked."""
    script = getattr(sys.modules["__main__"], "__file__", None)
    chosen = [Path(each) for each in os.environ.get("PYTHONPATH", "").split(os.pathsep) if each]
    chosen += [Path(script).parent] if script else []
    return entry != Path.cwd().resolve() or entry in map(Path.resolve, chosen)


def _lies_in(folder: Path, module: str) -> bool:
    """Whether importing it could run a file in `folder`. Nothing is imported to find that out."""
    parts = module.split(".")
    for entry in {Path(each).resolve() for each in ("", *sys.path)}:
        if entry.is_relative_to(folder) and _is_chosen(entry):
            continue
        for depth, part in enumerate(parts):
            spec = PathFinder.find_spec(part, [str(entry.joinpath(*parts[:depth]))])
            if spec is None:
                break
            has_run = getattr(sys.modules.get(".".join(parts[: depth + 1])), "__file__", None)
            if spec.origin and Path(spec.origin).resolve().is_relative_to(folder):
                if not has_run:
                    return True
                break  # The user has imported this package, and so vouches for it.
    return False
