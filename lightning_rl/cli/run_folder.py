"""The one folder that holds a run's config, events and checkpoints."""

import contextlib
import itertools
import os
import shlex
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from lightning.pytorch import Callback, LightningModule, Trainer

from lightning_rl._lightning import slurm
from lightning_rl._lightning.collectives import sum_over_ranks
from lightning_rl._utils import files
from lightning_rl._utils.config_files import read_config
from lightning_rl._utils.yaml_text import read_value
from lightning_rl.callbacks import RunCheckpoints
from lightning_rl.errors import CheckpointError, ConfigurationError

CONFIG_NAME = "config.yaml"
DERIVED_KEY = "derived_settings"
_JOB_NAME = ".slurm-job"


def new_folder(root: Path, name: str) -> Path:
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


def note_job(folder: Path, args: list[str]) -> None:
    if job := slurm.job_id():
        files.write_text(f"{job} {shlex.join(args)}", folder / _JOB_NAME)


def of_requeued_job(root: Path, args: list[str]) -> Path | None:
    """The folder that this same command of this same SLURM job made before it was requeued."""
    if "SLURM_RESTART_COUNT" not in os.environ:
        return None
    mine = f"{slurm.job_id()} {shlex.join(args)}".encode()
    notes = (note for note in root.glob(f"*/{_JOB_NAME}") if note.read_bytes() == mine)
    return next((note.parent for note in notes), None)


def is_saved_config(path: Path) -> bool:
    """Only a run writes the key `ckpt_path` into a file of this name."""
    return path.name == CONFIG_NAME and path.is_file() and "ckpt_path" in read_config(path)


def require_no_foreign_config(folder: Path) -> None:
    if (path := folder / CONFIG_NAME).exists() and not is_saved_config(path):
        raise ConfigurationError(
            f"The run would replace {path}, which no run has written. Rename that file, or "
            "choose another --run_folder."
        )


def require_same_run(folder: Path, text: str) -> None:
    """For a folder with no `last.ckpt`. Only the same run may start again over its `best.ckpt`."""
    if not (folder / "best.ckpt").exists():
        return
    saved = read_config(folder / CONFIG_NAME) if (folder / CONFIG_NAME).exists() else {}
    given = read_value(text)
    parts = ("seed_everything", "model", "data")
    if names := [name for key in parts for name in _changes(key, saved.get(key), given.get(key))]:
        raise CheckpointError(
            f"{folder} holds the best.ckpt of a run with another {', '.join(names)}. Set that "
            "back, or choose another --run_folder."
        )


def _changes(name: str, saved: Any, given: Any) -> Iterator[str]:
    if isinstance(saved, dict) and isinstance(given, dict):
        for key in saved.keys() & given.keys():
            yield from _changes(f"{name}.{key}".removesuffix(".init_args"), saved[key], given[key])
    elif saved != given:
        yield name


class SaveConfig(Callback):
    """Writes `config.yaml` once the run is sure to start, so a refused resume changes nothing."""

    def __init__(self, folder: Path, text: str, derived: dict[str, Any] | None) -> None:
        self._path, self._text, self._derived = folder / CONFIG_NAME, text, derived

    def on_save_checkpoint(
        self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]
    ) -> None:
        """A resume that names the default recipe again keeps what that derived the first time."""
        if self._derived:
            checkpoint[DERIVED_KEY] = self._derived

    def on_train_batch_start(self, trainer: Trainer, *_: Any) -> None:
        if self._text and trainer.is_global_zero:
            files.write_text(self._text, self._path)
            self._text = ""

    def _save_if_first(self, trainer: Trainer, pl_module: LightningModule) -> None:
        """An earlier record is replaced only by settings that an update is made with."""
        if trainer.ckpt_path is None or not self._path.exists():
            self.on_train_batch_start(trainer)

    on_train_start = on_validation_start = on_test_start = _save_if_first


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
        config, last = str(self.folder / CONFIG_NAME), str(self.folder / "last.ckpt")
        return shlex.join(["lightning-rl", "fit", "--config", config, "--ckpt_path", last])
