"""For the datamodules, until they call `loading.load_datamodule`."""

from typing import Any

from lightning_rl.checkpoints.loading import _saved_arguments


def saved_arguments(cls: Any, checkpoint: dict[str, Any], hparams_file: Any) -> dict[str, Any]:
    return _saved_arguments(cls, checkpoint, None, hparams_file, ())
