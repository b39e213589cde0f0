"""One trial: an ordinary `fit` in a folder of its own, which also records how far it has got."""

import dataclasses
import json
import shutil
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from lightning_rl._utils import files
from lightning_rl.errors import CheckpointError, ConfigurationError
from lightning_rl.studies.folder_names import folder_names
from lightning_rl.studies.measures import Scalars, are_scalars, read_scalars
from lightning_rl.studies.plan import Point, Study

FORMAT_VERSION = 1
_RECORD_NAME = "trial.json"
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
        return self.folder / _RECORD_NAME

    def _record(self) -> dict[str, Any]:
        return _read_record(self._record_path)

    def _save(self, **fields: Any) -> None:
        record = {"format_version": FORMAT_VERSION, "recipe": _recipe(self.study, self.point)}
        files.write_text(json.dumps(record | fields), self._record_path)

    def alone(self) -> "Trial":
        """Without the study's other points, so that it is quick to send to a process."""
        return dataclasses.replace(self, study=dataclasses.replace(self.study, points=[]))

    def require_unchanged(self) -> None:
        record = self._record()
        if not record or not ("scalars" in record or any(self.folder.glob("*/last.ckpt"))):
            return
        if change := _change(record["recipe"], _recipe(self.study, self.point)):
            raise ConfigurationError(
                f"The study has changed since {self.folder} was run: {change}. Change it back, "
                f"choose another --out, or delete {self.folder.parent} to run that point again."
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
        # Always the study's own settings: the folder's config.yaml may be a stranger's.
        flags = [*self.study.arguments(self.point), *placement, f"--seed_everything={self.seed}"]
        flags.append("--trainer.enable_progress_bar=false")
        if "scalars" not in self._record():
            self._save()
            fit = ["fit", *flags, f"--trainer.default_root_dir={self.folder}"]
            if (run / "last.ckpt").exists():
                command([*fit, f"--ckpt_path={run / 'last.ckpt'}"])
            else:
                shutil.rmtree(run, ignore_errors=True)
                command(fit)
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
    root = out / "trials"

    def was_run_in(point: Point, name: str) -> bool:
        records = map(_read_record, (root / name).glob(f"seed=*/{_RECORD_NAME}"))
        return any(not _change(record["recipe"], _recipe(study, point)) for record in records)

    existing = [folder.name for folder in root.glob("*")]
    names = folder_names(study.points, existing, was_run_in)
    return [
        Trial(study, point, seed, root / names[point] / f"seed={seed}")
        for seed in study.seeds
        for point in study.points
    ]


def _read_record(path: Path) -> dict[str, Any]:
    try:
        record = json.loads(path.read_bytes())
        if record["format_version"] > FORMAT_VERSION:
            raise CheckpointError(f"{path} has a newer format. Upgrade lightning_rl.")
        if isinstance(record["recipe"], dict) and are_scalars(record.get("scalars", {})):
            return record
    except FileNotFoundError:
        return {}
    except OSError as error:
        raise CheckpointError(
            f"Cannot read {path}: {error.strerror}. Mend that, or choose another --out."
        ) from error
    except (ValueError, KeyError, TypeError, RecursionError):
        pass
    raise CheckpointError(f"{path} is damaged. Delete its folder, and the trial runs again.")


def _recipe(study: Study, point: Point) -> dict[str, Any]:
    """All that decides the result. Comments, paths and what is measured do not."""
    return json.loads(json.dumps({"config": study.config_contents} | point.settings, default=str))


def _change(saved: dict[str, Any], recipe: dict[str, Any]) -> str | None:
    saved, recipe = (
        each | {"config": _without_device(each.get("config"))} for each in (saved, recipe)
    )
    for key in (*recipe, *saved):
        # In lists, so that the NaN of `json` equals itself.
        if [recipe.get(key, ...)] != [saved.get(key, ...)]:
            change = f"{key} was {saved.get(key, 'unset')} and is {recipe.get(key, 'unset')}"
            return "its base config differs" if key == "config" else change
    return None


def _without_device(config: Any) -> Any:
    """A study may go on with another device. As a trial has only one, `counts` changes nothing."""
    if isinstance(config, list):
        return [_without_device(each) for each in config]
    if not isinstance(config, dict):
        return config
    config = _without({"trainer": {}} | config, "trainer", "accelerator")
    return _without(config, "data", "init_args", "counts")


def _without(tree: Any, key: str, *deeper: str) -> Any:
    if not (isinstance(tree, dict) and key in tree):
        return tree
    rest = {name: value for name, value in tree.items() if name != key}
    return rest | {key: _without(tree[key], *deeper)} if deeper else rest
