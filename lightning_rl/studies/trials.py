"""One trial: an ordinary `fit` in a folder of its own, which also records how far it has got."""

import dataclasses
import hashlib
import json
import logging
import os
import re
import shutil
import unicodedata
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from lightning_rl._utils import files
from lightning_rl._utils.config_files import leaves
from lightning_rl.errors import CheckpointError, ConfigurationError, NonFiniteError
from lightning_rl.studies.plan import Point, Scalars, Study
from lightning_rl.studies.upgrade import from_format_1

FORMAT_VERSION = 2
Command = Callable[[list[str]], None]
"""Runs the command line with these arguments, and raises if that fails."""

_RECORD_NAME = "trial.json"
_MOST_BYTES_IN_A_NAME = 120
_INPUTS = ("data.source", "data.policy", "data.demonstrations", "initial_weights")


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
    def scalars(self) -> Scalars | None:
        """What the trial logged, once it has finished."""
        record = self._record()
        return record.get("scalars") if record.get("is_tested") or not self._needs_test else None

    def curve_so_far(self, scalar: str) -> Sequence[Sequence[float]]:
        return _read_scalars(self._run_folder).get(scalar, ()) if self._run_folder.exists() else ()

    @property
    def status(self) -> str:
        if self.scalars is not None:
            return "finished"
        if not self.error_path.exists():
            return "unfinished"
        return "diverged" if self._record().get("is_diverged") else "failed"

    @property
    def is_outdated(self) -> bool:
        """Whether it began under other defaults, so that a new trial would mean something else."""
        return self._has_begun and self._record().get("is_outdated", False)

    def alone(self) -> "Trial":
        """Without the study's other points, so that it is quick to send to a process."""
        return dataclasses.replace(self, study=dataclasses.replace(self.study, points=[]))

    def require_unchanged(self) -> None:
        if self._has_begun and (change := _change(self._record(), self.study, self.point)):
            raise ConfigurationError(
                f"The study has changed since {self.folder} was run: {change}. Change it back, "
                f"choose another --out, or delete {self.folder.parent} to run that point again."
            )

    def run(self, command: Command, placement: list[str]) -> None:
        """Start the trial, or go on from where it was stopped."""
        self.error_path.unlink(missing_ok=True)
        # Always the study's own settings: the folder's config.yaml may be a stranger's.
        flags = [*self.study.arguments(self.point), *placement, f"--seed_everything={self.seed}"]
        flags.append("--trainer.enable_progress_bar=false")
        if "scalars" not in self._record():
            self._fit(command, flags)
        if self._needs_test:
            root, best = self.folder / "test", self._run_folder / "best.ckpt"
            shutil.rmtree(root, ignore_errors=True)
            command(["test", *flags, f"--ckpt_path={best}", f"--trainer.default_root_dir={root}"])
            tested = _read_scalars(next(root.iterdir()))
            self._save(scalars={**tested, **self._record()["scalars"]}, is_tested=True)

    def _fit(self, command: Command, flags: list[str]) -> None:
        self._save()
        arguments = ["fit", *flags, f"--trainer.default_root_dir={self.folder}"]
        if (last := self._run_folder / "last.ckpt").exists():
            arguments.append(f"--ckpt_path={last}")
        else:
            shutil.rmtree(self._run_folder, ignore_errors=True)
        try:
            command(arguments)
        except SystemExit as stop:
            self._save(is_diverged=isinstance(stop.__context__, NonFiniteError))
            raise
        self._save(scalars=_read_scalars(self._run_folder))

    @property
    def _has_begun(self) -> bool:
        record = self._record()
        return bool(record) and ("scalars" in record or any(self.folder.glob("*/last.ckpt")))

    @property
    def _needs_test(self) -> bool:
        return any(scalar.startswith("test/") for scalar in self.study.scalars)

    @property
    def _run_folder(self) -> Path:
        """`fit` names it after the base config."""
        return next(self.folder.glob("*-0"), self.folder / "run-0")

    def _record(self) -> dict[str, Any]:
        return _read_record(self.folder / _RECORD_NAME, self.study)

    def _save(self, **fields: Any) -> None:
        record = {"format_version": FORMAT_VERSION, "recipe": _recipe(self.study, self.point)}
        earlier = self._record().get("inputs") if self._has_begun else None
        record["inputs"] = earlier or _inputs(self.study, self.point)
        files.write_text(json.dumps(record | fields), self.folder / _RECORD_NAME)


def trials_of(study: Study, out: Path) -> list[Trial]:
    """Seed by seed, so that a study stopped early has some of every point."""
    folders = _folders(study, out / "trials")
    return [
        Trial(study, point, seed, folders[point] / f"seed={seed}")
        for seed in study.seeds
        for point in study.points
    ]


def _folders(study: Study, root: Path) -> dict[Point, Path]:
    """Distinct on every file system. A point that ran under another name keeps that folder."""
    names = {}
    for point in study.points:
        words = (f"{axis.rpartition('.')[2]}={label}" for axis, label in point.labels.items())
        names[point] = re.sub(r"[^\w=,.+-]+", "_", ",".join(words)) or "base"
    folded = {p: unicodedata.normalize("NFKC", name).casefold() for p, name in names.items()}
    sharers = Counter(folded.values())
    for point, name in names.items():
        if sharers[folded[point]] > 1 or len(name.encode()) > _MOST_BYTES_IN_A_NAME:
            code = hashlib.sha256(ascii([*point.labels.items()]).encode()).hexdigest()[:12]
            names[point] = f"{name.encode()[:_MOST_BYTES_IN_A_NAME].decode(errors='ignore')}-{code}"

    folders = {point: root / name for point, name in names.items()}
    homeless = [point for point, folder in folders.items() if not folder.exists()]
    for spare in sorted(set(root.glob("*")) - set(folders.values())):
        if homeless and (path := min(spare.glob(f"seed=*/{_RECORD_NAME}"), default=None)):
            record = _read_record(path, study)
            if owner := next((p for p in homeless if not _change(record, study, p)), None):
                folders[owner] = spare
                homeless.remove(owner)
    return folders


def _read_scalars(folder: Path) -> Scalars:
    logging.getLogger("tensorboard").setLevel(logging.ERROR)  # It reports each resume as a fault.
    events = EventAccumulator(str(folder), size_guidance={"scalars": 0}).Reload()
    # A resumed run may log again at the very step that it was saved at.
    return {
        tag: sorted({event.step: event.value for event in events.Scalars(tag)}.items())
        for tag in events.Tags()["scalars"]
    }


def _read_record(path: Path, study: Study) -> dict[str, Any]:
    try:
        record = json.loads(path.read_bytes())
        if record["format_version"] > FORMAT_VERSION:
            raise CheckpointError(f"{path} has a newer format. Upgrade lightning_rl.")
        pairs = (pair for curve in record.get("scalars", {}).values() for pair in curve)
        are_numbers = all({type(step), type(value)} <= {int, float} for step, value in pairs)
        if are_numbers and isinstance(record["recipe"], dict):
            is_current = record["format_version"] == FORMAT_VERSION
            return record if is_current else from_format_1(record, path.parent, study)
    except FileNotFoundError:
        return {}
    except OSError as error:
        raise CheckpointError(
            f"Cannot read {path}: {error.strerror}. Fix that, or choose another --out."
        ) from error
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError):
        pass
    raise CheckpointError(f"{path} is damaged. Delete its folder, and the trial runs again.")


def _recipe(study: Study, point: Point) -> dict[str, Any]:
    """All that decides the result. Comments, paths and what is measured do not."""
    return {"config": study.config_contents} | point.settings


def _change(record: dict[str, Any], study: Study, point: Point) -> str | None:
    saved, recipe = map(_comparable, (record["recipe"], _recipe(study, point)))
    for key in (*recipe, *saved):
        # In lists, so that the NaN of `json` equals itself.
        if [recipe.get(key, ...)] != [saved.get(key, ...)]:
            change = f"{key} was {saved.get(key, 'unset')} and is {recipe.get(key, 'unset')}"
            return "its base config differs" if key == "config" else change
    earlier, now = record.get("inputs", {}), _inputs(study, point)
    changed = (path for path in now if earlier.get(path, now[path]) != now[path])
    return next((f"the contents of {path} differ" for path in changed), None)


def _inputs(study: Study, point: Point) -> dict[str, str]:
    """A checksum of each file that a trial learns from or starts from, and that is still there."""
    named = (v for k, v in leaves([*study.config_contents, point.settings]) if k in _INPUTS)
    datasets = Path(os.environ.get("MINARI_DATASETS_PATH", "~/.minari/datasets"))
    names = [each for each in named if isinstance(each, str) and each]
    paths = ((name, (home / name).expanduser()) for name in names for home in (datasets, Path()))
    return {name: _checksum(path) for name, path in paths if os.path.exists(path)}


def _comparable(recipe: dict[str, Any]) -> dict[str, Any]:
    """Without the base config's accelerator, as a study may go on with another device."""

    def without_device(entries: dict[str, Any]) -> dict[str, Any]:
        return {key: v for key, v in entries.items() if key != "accelerator" and v != {}}

    stored = json.loads(json.dumps(recipe))
    return stored | {
        "config": json.loads(json.dumps(stored.get("config")), object_hook=without_device)
    }


def _checksum(path: Path) -> str:
    parts = sorted(filter(Path.is_file, path.rglob("*"))) if path.is_dir() else [path]
    stamps = ((part.resolve(), part.stat().st_mtime_ns, part.stat().st_size) for part in parts)
    return hashlib.sha256(b"".join(_digest(*stamp) for stamp in stamps)).hexdigest()


@cache
def _digest(path: Path, *when_and_size: int) -> bytes:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").digest()
