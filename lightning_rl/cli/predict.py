"""`predict`: a checkpoint's outputs for the observations in a `.npy` file."""

from pathlib import Path
from typing import Any

import numpy as np
import torch
from lightning.pytorch import Trainer

from lightning_rl._base import files
from lightning_rl.errors import ConfigurationError

_BATCH_SIZE = 256


def write_predictions(trainer: Trainer, model: Any, observations: str, output: str) -> None:
    """Write one array for each of the model's outputs to the `.npz` file `output`."""
    rows = _read_observations(Path(observations).expanduser())
    pieces = (rows[start : start + _BATCH_SIZE] for start in range(0, len(rows), _BATCH_SIZE))
    batches = (torch.from_numpy(np.concatenate([*map(model.encode, piece)])) for piece in pieces)
    outputs: Any = trainer.predict(model, batches)
    arrays: dict[str, Any] = {
        name: torch.cat([batch[name] for batch in outputs]).numpy() for name in outputs[0]
    }
    path = Path(output).expanduser()
    files.write_whole(lambda file: np.savez(file, **arrays), path)
    print(f"Wrote {' and '.join(arrays)} for {len(rows):,} observations to {path}")


def _read_observations(path: Path) -> Any:
    try:
        rows = np.load(path, mmap_mode="r", allow_pickle=False)
    except (OSError, ValueError, EOFError) as error:
        raise ConfigurationError(
            f"Cannot read {path} ({error}). Save a numeric array with numpy.save."
        ) from error
    if not isinstance(rows, np.ndarray) or rows.ndim == 0 or len(rows) == 0:
        raise ConfigurationError(f"{path} must hold one array, with an observation in each row.")
    return rows
