"""The one folder that holds a run's config, events and checkpoints."""

import contextlib
import inspect
import itertools
import os
import shlex
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from lightning.pytorch import Callback, LightningModule, Trainer

from lightning_rl._lightning import launchers
from lightning_rl._lightning.metrics import datamodule_of
from lightning_rl._lightning.ranks import sum_over_ranks
from lightning_rl._utils import files
from lightning_rl._utils.config_files import dump, read_config
from lightning_rl.callbacks import EpsilonDecay, PenaltyDecay, RunCheckpoints, TargetUpdate
from lightning_rl.cli import placement
from lightning_rl.cli.command_line import (
    CONFIG_NAME,
    DERIVED_SAMPLER,
    UNSET,
    is_saved,
    read_settings,
)
from lightning_rl.errors import CheckpointError, ConfigurationError

_JOB_NAME = ".slurm-job"
_SCHEDULES = {"target_update": TargetUpdate, "epsilon": EpsilonDecay, "penalty_decay": PenaltyDecay}


class RunFolder:
    """Finds, makes and locks the folder that one command works in."""

    def __init__(self, args: list[str]) -> None:
        self.given: Path | None = None
        """The folder that `--run_folder` names, or that this job had before it was requeued."""
        self._job = f"{launchers.job_id()} {shlex.join(args)}"
        self._lock = contextlib.ExitStack()
        self._new: Path | None = None

    def find(self, folder: str | None, root: files.PathLike, ckpt_path: str | None) -> str | None:
        """The checkpoint from which a fit goes on, if any."""
        if folder is not None:
            self.given = files.local_folder(folder, "run_folder")
            if (config := self.given / CONFIG_NAME).exists() and not is_saved(read_config(config)):
                raise ConfigurationError(
                    f"The run would replace {config}, which no run wrote, or which is cut short. "
                    "Rename that file, or choose another --run_folder."
                )
        elif "SLURM_RESTART_COUNT" in os.environ:
            notes = files.local_path(root, "trainer.default_root_dir").glob(f"*/{_JOB_NAME}")
            mine = (note.parent for note in notes if note.read_bytes() == self._job.encode())
            self.given = next(mine, None)
        if self.given is None:
            return ckpt_path
        last = self.given / "last.ckpt"
        if folder is None or ckpt_path is None:
            return str(last) if last.exists() else ckpt_path
        if files.beside(ckpt_path, last.name) != files.beside(last, last.name):
            raise ConfigurationError(
                f"--ckpt_path is outside --run_folder {self.given}. A run resumes in its own "
                "folder, so keep only one of them."
            )
        return ckpt_path

    def choose(self, root: Path, name: str) -> Path:
        if self.given is not None:
            self.claim(self.given)
            return self.given
        if not placement.is_first_process():
            return root  # Rank 0 sends the real folder once the ranks have met.
        self._new = _new_folder(root, name)
        self.claim(self._new)
        if launchers.job_id():
            files.write_text(self._job, self._new / _JOB_NAME)
        return self._new

    def claim(self, folder: Path) -> None:
        if placement.is_first_process():
            self._lock = files.claim(folder)

    def close(self) -> None:
        self._lock.close()
        # A run that was refused before it started leaves no folder.
        if self._new and not (self._new / CONFIG_NAME).exists():
            shutil.rmtree(self._new, ignore_errors=True)


def _new_folder(root: Path, name: str) -> Path:
    """`root/name-N` for the first free N. Creating it is what claims it from a parallel run."""
    numbers = itertools.count()
    try:
        root.mkdir(parents=True, exist_ok=True)
        while True:
            with contextlib.suppress(FileExistsError):
                (folder := root / f"{name}-{next(numbers)}").mkdir()
                return folder
    except OSError as error:
        raise ConfigurationError(
            f"Cannot create a folder in {root}: {error.strerror}. Choose another "
            "--trainer.default_root_dir."
        ) from error


class SaveConfig(Callback):
    """Writes `config.yaml` once the run is sure to start, so a refused resume changes nothing."""

    def __init__(self, folder: Path, settings: dict[str, Any]) -> None:
        self._path, self.settings, self._is_written = folder / CONFIG_NAME, settings, False

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._write_in_derived_values(trainer)
        if trainer.ckpt_path is None and self._path.with_name("best.ckpt").exists():
            self._require_same_run()

    def _write_in_derived_values(self, trainer: Trainer) -> None:
        """So that the file means the same run after a default has changed."""
        for key, part in (("model", trainer.lightning_module), ("data", datamodule_of(trainer))):
            arguments = self.settings[key].get("init_args", {})
            # The data's seed must go on following `seed_everything`.
            for name in (arguments.keys() & part.hparams.keys()) - {"seed"}:
                value = part.hparams[name]
                if name == "sampler" and value:  # Of this, only the arguments are recorded.
                    value = {"class_path": DERIVED_SAMPLER, "init_args": value}
                if arguments[name] in UNSET:
                    arguments[name] = value
        for key, kind in _SCHEDULES.items():
            found = [each for each in trainer.callbacks if type(each) is kind]  # type: ignore[attr-defined]
            listed = kind.__name__ in str(self.settings["trainer"]["callbacks"])
            if found and not listed and self.settings[key] is None:
                names = inspect.signature(kind).parameters
                self.settings[key] = {name: getattr(found[0], name) for name in names}

    def _require_same_run(self) -> None:
        """A run that died before its first `last.ckpt` may start again over its `best.ckpt`."""
        saved = read_settings(self._path) if self._path.exists() else {}
        keys = ("seed_everything", "model", "data")
        if names := [n for key in keys for n in _changes(key, saved.get(key), self.settings[key])]:
            raise CheckpointError(
                f"{self._path.parent} holds the best.ckpt of a run with another "
                f"{', '.join(names)}. Set that back, or choose another --run_folder."
            )

    def on_train_batch_start(self, trainer: Trainer, *_: Any) -> None:
        if not self._is_written and trainer.is_global_zero:
            rest = dict(self.settings)
            last = {"format_version": rest.pop("format_version")}  # A file cut short lacks it.
            files.write_text(dump(rest | last), self._path)
            self._is_written = True

    def _save_if_first(self, trainer: Trainer, pl_module: LightningModule) -> None:
        """An earlier record is replaced only by settings that an update is made with."""
        if trainer.ckpt_path is None or not self._path.exists():
            self.on_train_batch_start(trainer)

    on_train_start = on_validation_start = on_test_start = _save_if_first


def _changes(name: str, saved: Any, given: Any) -> Iterator[str]:
    if isinstance(saved, dict) and isinstance(given, dict):
        for key in saved.keys() & given.keys():
            yield from _changes(f"{name}.{key}".removesuffix(".init_args"), saved[key], given[key])
    elif dump([saved]) != dump([given]):
        yield name


class CommandLineCheckpoints(RunCheckpoints):
    """`RunCheckpoints` that words its advice as a command."""

    claims_folder = False

    def __init__(self, folder: Path, *, is_own: bool, resumes: bool, **options: Any) -> None:
        super().__init__(folder, **options)
        self.folder_is_own, self._resumes = is_own, resumes

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        if 0 < sum_over_ranks(trainer, [self._resumes])[0] < trainer.world_size:
            raise CheckpointError(
                "Only some nodes have a last.ckpt in the run's folder. Use the same nodes in the "
                "same order, or gather their files in a folder that all nodes share. If the job "
                "was killed during its first save, delete those files."
            )
        super().setup(trainer, pl_module, stage)

    def how_to_resume(self) -> str:
        return shlex.join(["lightning-rl", "fit", "--ckpt_path", str(self.folder / "last.ckpt")])
