"""Keeping the modules in a run's folder from being imported, as it may be a stranger's."""

import contextlib
import os
import sys
from collections.abc import Collection, Iterator, Sequence
from contextvars import ContextVar
from importlib.abc import MetaPathFinder
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path
from typing import Any

from lightning_rl._base import files

# Importing one of these starts a program.
_PROGRAMS = {"__main__", "antigravity", "idlelib", "turtledemo"}
_MEND = (
    "If you trust the folder, say so: pass its config.yaml as --config (or --trust to play and "
    "export), or in Python import the module first."
)
_is_decided = ContextVar("is_decided", default=False)


class UntrustedImportError(ModuleNotFoundError):
    """To a library that only tries an import, the module is not there."""


@contextlib.contextmanager
def trusting() -> Iterator[None]:
    """Inside, `no_imports_beside` does nothing."""
    token = _is_decided.set(True)
    try:
        yield
    finally:
        _is_decided.reset(token)


@contextlib.contextmanager
def no_imports_beside(checkpoint: Any, *, named: Collection[str] = ()) -> Iterator[None]:
    """Inside, nothing in the folder of `checkpoint` is imported, but for the packages `named`.

    A script that lies in that folder runs already, so its neighbours are the user's own.
    """
    is_local = isinstance(checkpoint, str | os.PathLike) and not files.is_url(checkpoint)
    path = files.local_path(checkpoint, "The checkpoint") if is_local else None
    folders = set() if path is None else {path.absolute().parent.resolve(), path.resolve().parent}
    if script := getattr(sys.modules["__main__"], "__file__", None):
        folders -= {Path(script).resolve().parent}
    if _is_decided.get():
        yield
        return
    for outer in (each for each in sys.meta_path if isinstance(each, _Guard)):
        named = {*named, *outer.trusted}
    sys.meta_path.insert(0, guard := _Guard(folders, {*named, *_imported_packages()}))
    try:
        yield
    finally:
        sys.meta_path.remove(guard)


def _imported_packages() -> Iterator[str]:
    """Those whose code has run: any folder at all imports as a namespace package."""
    modules = [(name, module) for name, module in sys.modules.items() if "." not in name]
    return (name for name, module in modules if getattr(module, "__file__", None))


class _Guard(MetaPathFinder):
    def __init__(self, folders: set[Path], trusted: set[str]) -> None:
        self._folders, self.trusted = folders, trusted

    def find_spec(
        self, name: str, path: Sequence[str] | None = None, target: Any = None
    ) -> ModuleSpec | None:
        if _PROGRAMS & set(name.split(".")):
            raise UntrustedImportError(f"{name} is a program, and no part of a run", name=name)
        if name.partition(".")[0] in self.trusted or not self._is_inside(name, path):
            return None
        if path is None:  # The folder may only be hiding a library's module.
            elsewhere = [entry for entry in sys.path if not self._is_inside(name, [entry])]
            if (spec := PathFinder.find_spec(name, elsewhere)) is not None and spec.origin:
                return spec
        raise UntrustedImportError(f"{name} lies in the run's own folder. {_MEND}", name=name)

    def _is_inside(self, name: str, path: Sequence[str] | None) -> bool:
        spec = PathFinder.find_spec(name, path)
        if spec is None or spec.origin is None:
            return False
        origin = Path(spec.origin)
        places = {origin.absolute().parent.resolve(), origin.resolve().parent}
        # A virtual environment below the folder is on the path by the user's own act.
        entries = [Path(entry).resolve() for entry in sys.path]
        return any(
            place.is_relative_to(folder)
            and not any(
                folder in entry.parents and place.is_relative_to(entry) for entry in entries
            )
            for place in places
            for folder in self._folders
        )
