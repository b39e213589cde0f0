"""`predict`: a checkpoint's outputs for the observations in a table, a `.npy` or a `.npz` file."""

import zipfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from jsonargparse import Namespace
from lightning.pytorch import Trainer

from lightning_rl._utils import files
from lightning_rl._utils.files import output_path
from lightning_rl.errors import ConfigurationError, LightningRLError
from lightning_rl.modules import NeuralTD
from lightning_rl.offline.commands import predict_table
from lightning_rl.offline.sources import TABLE_SUFFIXES, is_table
from lightning_rl.spaces import Description, Spaces
from lightning_rl.types import Array

_BATCH_SIZE = 256


def write_predictions(trainer: Trainer, model: Any, settings: Namespace) -> None:
    """A table gives a table, and arrays give a `.npz` file."""
    source = files.local_path(settings.observations, "--observations")
    output, overwrite = settings.output, settings.overwrite
    has_columns = model.spaces is not None and not isinstance(model, NeuralTD)
    if has_columns and (is_table(source) or source.suffix.lower() in TABLE_SUFFIXES):
        model.to(trainer.strategy.root_device).eval()
        predict_table(model, source, output, decimal=settings.decimal, overwrite=overwrite)
    else:
        path = output_path(output, default="predictions.npz", overwrite=overwrite)
        _write_arrays(trainer, model, source, path)


def _write_arrays(trainer: Trainer, model: Any, source: Path, path: Path) -> None:
    is_archive = zipfile.is_zipfile(source)
    rows = _read_parts(source, model.spaces) if is_archive else _read_observations(source)

    def encoded(number: int) -> Array:
        try:
            return model.encode(rows[number])
        except LightningRLError as error:
            raise type(error)(f"Row {number} of {source}, counting from 0: {error}") from None

    pieces = (
        range(len(rows))[start : start + _BATCH_SIZE] for start in range(0, len(rows), _BATCH_SIZE)
    )
    batches = (torch.from_numpy(np.concatenate([*map(encoded, piece)])) for piece in pieces)
    outputs: Any = trainer.predict(model, batches)
    arrays: dict[str, Any] = {
        name: torch.cat([batch[name] for batch in outputs]).numpy() for name in outputs[0]
    }
    files.write_whole(lambda file: np.savez(file, **arrays), path)
    print(f"Wrote {' and '.join(arrays)} for {len(rows):,} observations to {path}")


def _read_parts(path: Path, spaces: Spaces | None) -> Sequence[Any]:
    """From a `.npz` file with an array for each leaf of a Dict or Tuple, under its dotted name."""

    def batch_of(space: Description, name: str) -> Any:
        if "parts" not in space:
            return arrays[name]
        return {key: batch_of(part, f"{name}.{key}".lstrip(".")) for key, part in space["parts"]}

    if spaces is None or "parts" not in (space := spaces.description["observation"]):
        raise ConfigurationError(
            f"The observations are single arrays, so {path} must be a .npy file."
        )
    try:
        with np.load(path) as arrays:
            return spaces.rows_of(batch_of(space, ""))
    except (KeyError, ValueError, TypeError, zipfile.BadZipFile) as error:
        raise ConfigurationError(
            f"{path} must hold an array for each part of the observation, of one length ({error})."
        ) from None


def _read_observations(path: Path) -> Array:
    try:
        rows = np.lib.format.open_memmap(path, mode="r")
    except OSError as error:
        raise ConfigurationError(f"Cannot read {path}: {error.strerror}. Check the path.") from None
    except (ValueError, EOFError):
        raise ConfigurationError(
            f"{path} is not a whole .npy file of numbers. Save the observations with numpy.save; "
            "for a CSV table, numpy.save('rows.npy', numpy.loadtxt('rows.csv', delimiter=','))."
        ) from None
    if rows.ndim == 0 or len(rows) == 0:
        raise ConfigurationError(f"{path} must hold one array, with an observation in each row.")
    return rows
