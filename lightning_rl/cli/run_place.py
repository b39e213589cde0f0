"""Finding, making and locking the folder that one command works in."""

import shutil
from pathlib import Path

from filelock import BaseFileLock
from jsonargparse import Namespace

from lightning_rl._utils import files
from lightning_rl.cli import placement, run_folder
from lightning_rl.errors import ConfigurationError


class RunPlace:
    def __init__(self, command_line: list[str]) -> None:
        self.given: Path | None = None
        """The folder that `--run_folder` names, or that this job had before it was requeued."""
        self._command_line = command_line
        self._lock: BaseFileLock | None = None
        self._new: Path | None = None

    def find(self, settings: Namespace) -> None:
        """Point the `ckpt_path` of `fit`'s settings at a run that is there already."""
        if settings.run_folder is not None:
            self.given = files.local_folder(settings.run_folder, "run_folder")
            run_folder.require_no_foreign_config(self.given)
        elif not files.is_url(root := settings.trainer.default_root_dir or "."):
            root = files.local_path(root, "trainer.default_root_dir")
            self.given = run_folder.of_requeued_job(root, self._command_line)
        if self.given is None:
            return
        last, named = self.given / "last.ckpt", settings.ckpt_path
        if settings.run_folder is None or named is None:
            settings.ckpt_path = str(last) if last.exists() else named
        elif files.beside(named, last.name) != files.beside(last, last.name):
            raise ConfigurationError(
                f"--ckpt_path is outside --run_folder {self.given}. A run resumes in its own "
                "folder, so keep only one of them."
            )

    def choose(self, root: Path, name: str, command: str) -> Path:
        if self.given is not None:
            self.claim(self.given)
            return self.given
        if not placement.is_first_process():
            return root  # Rank 0 sends the real folder once the ranks have met.
        self._new = run_folder.new_folder(root, name if command == "fit" else f"{name}-{command}")
        self.claim(self._new)
        if command == "fit":
            run_folder.note_job(self._new, self._command_line)
        return self._new

    def claim(self, folder: Path) -> None:
        if placement.is_first_process():
            self._lock = files.claim(folder)

    def close(self) -> None:
        if self._lock is not None:
            self._lock.release()
        # A run that was refused before it started leaves no folder.
        if self._new and not (self._new / run_folder.CONFIG_NAME).exists():
            shutil.rmtree(self._new, ignore_errors=True)
