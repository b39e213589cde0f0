"""One trial: an ordinary `fit` in a folder of its own, which also records how far it has got."""

import json
import shutil
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from lightning_rl._base import files
from lightning_rl._base.config_files import read_config
from lightning_rl.errors import CheckpointError, ConfigurationError
from lightning_rl.studies.measures import Scalars, read_scalars
from lightning_rl.studies.plan import Point, Study

FORMAT_VERSION = 1
Command = Callable[[list[str]], None]
"""Runs the command line with these arguments, and raises if that fails."""


@dataclass(frozen=True)
class Trial:
    study: Study
    point: Point
    seed: int
    folder: Path

    @property
    def log_path(self) -> Path:
        return self.folder / "log.txt"

    @property
    def error_path(self) -> Path:
        return self.folder / "error.txt"

    @property
    def _record_path(self) -> Path:
        return self.folder / "trial.json"

    def _record(self) -> dict[str, Any]:
        if not self._record_path.exists():
            return {}
        try:
            record = json.loads(self._record_path.read_text(encoding="utf-8"))
            is_newer = record["format_version"] > FORMAT_VERSION
        except (ValueError, KeyError, TypeError):
            raise CheckpointError(
                f"{self._record_path} is damaged. Delete its folder, and the trial runs again."
            ) from None
        if is_newer:
            raise CheckpointError(f"{self._record_path} has a newer format. Upgrade lightning_rl.")
        return record

    def _save(self, **fields: Any) -> None:
        record = {"format_version": FORMAT_VERSION, "recipe": self._recipe(), **fields}
        files.write_text(json.dumps(record), self._record_path)

    def _recipe(self) -> dict[str, Any]:
        """All that decides the result. Comments, paths and what is measured do not."""
        recipe = {"config": [read_config(path) for path in self.study.configs]}
        return json.loads(json.dumps(recipe | self.point.settings, default=str))

    def require_unchanged(self) -> None:
        saved, recipe = self._record().get("recipe"), self._recipe()
        has_progress = "scalars" in self._record() or any(self.folder.glob("*/last.ckpt"))
        if saved is None or saved == recipe or not has_progress:
            return
        key = next(k for k in (*recipe, *saved) if recipe.get(k, ...) != saved.get(k, ...))
        change = f"{key} was {saved.get(key, 'unset')} and is {recipe.get(key, 'unset')}"
        raise ConfigurationError(
            f"The study has changed since {self.folder} was run: "
            f"{'its base config differs' if key == 'config' else change}. Change it back, choose "
            f"another --out, or delete {self.folder.parent} to run that point again."
        )

    def scalars(self) -> Scalars | None:
        """What the trial logged, once it has finished."""
        record = self._record()
        is_whole = record.get("is_tested") or not self._needs_test
        return record.get("scalars") if is_whole else None

    @property
    def status(self) -> str:
        if self.scalars() is not None:
            return "finished"
        return "failed" if self.error_path.exists() else "unfinished"

    @property
    def _needs_test(self) -> bool:
        return any(scalar.startswith("test/") for scalar in self.study.scalars)

    def _run_folder(self) -> Path:
        """`fit` names it after the base config."""
        return next(self.folder.glob("*-0"), self.folder / "run-0")

    def run(self, command: Command, placement: list[str]) -> None:
        """Start the trial, or go on from where it was stopped."""
        self.error_path.unlink(missing_ok=True)
        run = self._run_folder()
        flags = [*placement, "--trainer.enable_progress_bar=false"]
        if "scalars" not in self._record():
            self._save()
            if (run / "last.ckpt").exists():
                command(["fit", f"--ckpt_path={run / 'last.ckpt'}", *flags])
            else:
                shutil.rmtree(run, ignore_errors=True)
                new_run = [f"--seed_everything={self.seed}"]
                new_run.append(f"--trainer.default_root_dir={self.folder}")
                command(["fit", *self.study.arguments(self.point), *flags, *new_run])
                run = self._run_folder()
            self._save(scalars=read_scalars(run))
        if self._needs_test:
            root = self.folder / "test"
            shutil.rmtree(root, ignore_errors=True)
            flags += [f"--ckpt_path={run / 'best.ckpt'}", f"--trainer.default_root_dir={root}"]
            command(["test", *flags])
            tested = read_scalars(next(root.iterdir()))
            self._save(scalars={**tested, **self._record()["scalars"]}, is_tested=True)


def trials_of(study: Study, out: Path) -> list[Trial]:
    """Seed by seed, so that a study stopped early has some of every point."""
    return [
        Trial(study, point, seed, out / "trials" / point.folder_name / f"seed={seed}")
        for seed in study.seeds
        for point in study.points
    ]
