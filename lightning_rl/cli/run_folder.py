"""The one folder that holds a run's config, events and checkpoints."""

import contextlib
import itertools
import shlex
from pathlib import Path
from typing import Any

from lightning.pytorch import Callback, LightningModule, Trainer

from lightning_rl._base import files
from lightning_rl.callbacks import RunCheckpoints
from lightning_rl.errors import ConfigurationError

CONFIG_NAME = "config.yaml"
DERIVED_KEY = "derived_settings"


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


class SaveConfig(Callback):
    """Writes `config.yaml` once the run is sure to start, so a refused resume changes nothing."""

    def __init__(self, folder: Path, text: str, derived: dict[str, Any] | None = None) -> None:
        self._path, self._text, self._derived = folder / CONFIG_NAME, text, derived

    def on_save_checkpoint(
        self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]
    ) -> None:
        """A resume that names the default recipe again keeps what that derived the first time."""
        if self._derived:
            checkpoint[DERIVED_KEY] = self._derived

    def _save(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if trainer.is_global_zero and self._text:
            files.write_text(self._text, self._path)
            self._text = ""

    on_train_start = on_validation_start = on_test_start = _save


class CommandLineCheckpoints(RunCheckpoints):
    """`RunCheckpoints` that words its advice as a command."""

    claims_folder = False

    def how_to_resume(self) -> str:
        config, last = str(self.folder / CONFIG_NAME), str(self.folder / "last.ckpt")
        return shlex.join(["lightning-rl", "fit", "--config", config, "--ckpt_path", last])
