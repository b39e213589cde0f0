"""Reading and writing checkpoint files safely."""

import os
import pickle
from functools import partial
from pathlib import Path
from typing import IO, Any

import torch
from lightning.pytorch import LightningModule

from lightning_rl._base import files
from lightning_rl.errors import CheckpointError

FORMAT_VERSION = 1
SECTION = "lightning_rl"
"""The key under which a checkpoint holds its format version, module name and spaces."""


def read_file(path: str | os.PathLike[str] | IO[bytes]) -> dict[str, Any]:
    """Load tensors and plain data only. Tensors are mapped from the file, not read into memory."""
    if is_path := isinstance(path, str | os.PathLike):
        path = Path(path).expanduser()
    try:
        content = torch.load(path, map_location="cpu", weights_only=True, mmap=is_path)
    except FileNotFoundError:
        raise CheckpointError(f"There is no file at {path}. Check the path.") from None
    except pickle.UnpicklingError as error:
        raise CheckpointError(
            f"{path} holds pickled objects, which are never loaded as they can run code. "
            "Use a checkpoint that lightning_rl wrote."
        ) from error
    except (RuntimeError, OSError, EOFError, ValueError) as error:
        reason = error.strerror if isinstance(error, PermissionError | IsADirectoryError) else None
        raise CheckpointError(
            f"{path} cannot be read: {reason or 'it is truncated, damaged or not a checkpoint'}. "
            "Copy it again, or use another checkpoint of the run."
        ) from error
    if not isinstance(content, dict):
        raise CheckpointError(f"{path} is not a checkpoint. Use one that lightning_rl wrote.")
    return content


def check_format(checkpoint: dict[str, Any]) -> dict[str, Any]:
    """Return the checkpoint's own section, if this release can read it."""
    section: dict[str, Any] | None = checkpoint.get(SECTION)
    if section is None:
        raise CheckpointError(
            "The checkpoint has no lightning_rl format version, so another program wrote it. "
            "Use one that a lightning_rl module wrote."
        )
    if section["format_version"] > FORMAT_VERSION:
        raise CheckpointError(
            f"The checkpoint has format version {section['format_version']}, newer than the "
            f"{FORMAT_VERSION} that this release reads. Upgrade lightning_rl."
        )
    return section


def load_weights(module: LightningModule, checkpoint: dict[str, Any]) -> None:
    module.on_load_checkpoint(checkpoint)
    module.load_state_dict(checkpoint["state_dict"], strict=module.strict_loading)


def require_fitting_weights(module: LightningModule, checkpoint: dict[str, Any]) -> None:
    saved, needed = (
        {name: tuple(getattr(weight, "shape", ())) for name, weight in weights.items()}
        for weights in (checkpoint["state_dict"], module.state_dict())
    )
    for name in (*needed, *saved):
        if saved.get(name) != needed.get(name):
            raise CheckpointError(
                f"The saved weights do not fit the network: {name} is {saved.get(name, 'absent')} "
                f"in the checkpoint and {needed.get(name, 'absent')} here. Use the network that "
                "they were trained with."
            )


def write_file(content: dict[str, Any], path: Path) -> None:
    files.write_whole(partial(torch.save, content), path)
