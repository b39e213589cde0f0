"""Keeping the modules in a run's folder from being imported, as it may be a stranger's."""

import contextlib
import itertools
import os
import re
import sys
from collections.abc import Collection, Iterator, Sequence
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path
from typing import Any

from lightning_rl._utils import files
from lightning_rl.checkpoints.trust import _is_trusting
from lightning_rl.errors import CheckpointError

# Importing one of these starts a program.
_PROGRAMS = {"__main__", "antigravity", "idlelib", "turtledemo"}
# Of our runs, of Lightning's and of studies. A project's own folder may have a config.yaml.
_MARKS_OF_A_RUN = (("config.yaml", "last.ckpt"), ("hparams.yaml",), ("results.csv", "curves.csv"))


@contextlib.contextmanager
def trusting() -> Iterator[None]:
    """Inside, `no_imports_beside` does nothing."""
    token = _is_trusting.set(True)
    try:
        yield
    finally:
        _is_trusting.reset(token)


@contextlib.contextmanager
def no_imports_beside(checkpoint: Any, *, named: Collection[str] = ()) -> Iterator[None]:
    """Inside, no module in the folder of `checkpoint` is found, but for the packages `named`."""
    if _is_trusting.get():
        yield
        return
    finder: Any = next(f for f in sys.meta_path if f is PathFinder or isinstance(f, _Blind))
    trusted = {*named, *_imported_packages(), *getattr(finder, "trusted", ())}
    blind: Any = _Blind(finder, _folders_of(checkpoint), trusted)
    sys.meta_path[sys.meta_path.index(finder)] = blind
    try:
        yield
    except Exception as error:
        if missed := blind.hidden.intersection(re.findall(r"named '([\w.]+)'", str(error))):
            raise CheckpointError(
                f"The module {min(missed)} lies in the run's own folder, so it is not imported. If "
                "you trust the folder, pass its config.yaml as --config (or --trust to play and "
                "export), or in Python import the module first."
            ) from error
        raise
    finally:
        sys.meta_path[sys.meta_path.index(blind)] = finder


def _folders_of(checkpoint: Any) -> set[Path]:
    if not isinstance(checkpoint, str | os.PathLike) or files.is_url(checkpoint):
        return set()
    folders = _places(files.local_path(checkpoint, "The checkpoint"))
    folders |= {above for folder in folders for above in folder.parents if _holds_a_run(above)}
    # A script that lies there runs already, so its neighbours are the user's own.
    script = getattr(sys.modules["__main__"], "__file__", None)
    return folders - _places(Path(script)) if script else folders


def _holds_a_run(folder: Path) -> bool:
    return any(all(os.path.exists(folder / name) for name in names) for names in _MARKS_OF_A_RUN)


def _places(file: Path) -> set[Path]:
    """Where it is, and where it leads if it is a link."""
    return {file.absolute().parent.resolve(), file.resolve().parent}


def _imported_packages() -> Iterator[str]:
    """Those whose code has run: any folder at all imports as a namespace package."""
    modules = [(name, module) for name, module in sys.modules.items() if "." not in name]
    return (name for name, module in modules if getattr(module, "__file__", None))


class _Blind:
    """Stands in for the finder of modules on `sys.path`, and does not see into `folders`."""

    def __init__(self, finder: Any, folders: set[Path], trusted: set[str]) -> None:
        self._finder, self._folders, self.trusted = finder, folders, trusted
        self.hidden: set[str] = set()
        self.invalidate_caches = finder.invalidate_caches

    def find_spec(
        self, name: str, path: Sequence[str] | None = None, target: Any = None
    ) -> ModuleSpec | None:
        if _PROGRAMS.intersection(name.split(".")):
            return None
        spec = self._finder.find_spec(name, path, target)
        if name.partition(".")[0] in self.trusted or not self._hides(spec):
            return spec
        self.hidden.add(name)
        entries = sys.path if path is None else path  # It may be shadowing a library's module.
        elsewhere = [
            each for each in entries if not self._hides(PathFinder.find_spec(name, [each]))
        ]
        return self._finder.find_spec(name, elsewhere, target)

    def find_distributions(self, *args: Any, **kwargs: Any) -> Iterator[Any]:
        """Libraries load the entry points of whatever looks installed."""
        found = self._finder.find_distributions(*args, **kwargs)
        return (each for each in found if not self._holds(Path(each.locate_file("METADATA"))))

    def _hides(self, spec: ModuleSpec | None) -> bool:
        return spec is not None and spec.origin is not None and self._holds(Path(spec.origin))

    def _holds(self, file: Path) -> bool:
        for place, folder in itertools.product(_places(file), self._folders):
            if place.is_relative_to(folder):
                # A virtual environment below the folder is on the path by the user's own act.
                entries = (Path(entry).resolve() for entry in sys.path)
                if not any(folder in e.parents and place.is_relative_to(e) for e in entries):
                    return True
        return False
