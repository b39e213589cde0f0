"""`load_from_checkpoint`, with Lightning's arguments and without its pickles."""

from contextlib import nullcontext
from typing import Any, TypeVar

import torch
from lightning.pytorch import LightningModule

from lightning_rl.checkpoints import storing, trust
from lightning_rl.checkpoints.saved_arguments import saved_arguments
from lightning_rl.errors import CheckpointError

ModuleT = TypeVar("ModuleT", bound=LightningModule)


def load_module(
    cls: type[ModuleT],
    /,
    checkpoint_path: Any,
    map_location: Any = None,
    hparams_file: Any = None,
    strict: bool | None = None,
    weights_only: bool | None = True,
    **overrides: Any,
) -> ModuleT:
    """Pickled objects are never loaded, whatever `weights_only` says."""
    is_device = isinstance(map_location, str | torch.device | int | None)
    checkpoint = storing.read_file(
        checkpoint_path, map_location="cpu" if is_device else map_location
    )
    # An argument of the caller's that does not fit is no damage of the file.
    blame = nullcontext() if overrides or hparams_file else storing.reading_entries()
    with trust.no_imports_beside(checkpoint_path), blame:
        _require_family(cls, storing.check_format(checkpoint)["module"], checkpoint_path)
        arguments = saved_arguments(cls, checkpoint, hparams_file)
        module = cls(**{**arguments, **overrides})
        module.configure_model()
        module.strict_loading = module.strict_loading if strict is None else strict
        weights = list(filter(torch.is_tensor, checkpoint["state_dict"].values()))
        if any(weight.dtype == torch.float64 for weight in weights):
            module.double()
        storing.load_weights(module, checkpoint)
    if not is_device:
        return module.to(weights[0].device)
    return module.to("cpu" if map_location is None else map_location)


def _require_family(cls: type, written_by: str, path: Any) -> None:
    family = [f"{base.__module__}.{base.__qualname__}" for base in cls.__mro__]
    if written_by.startswith("lightning_rl.") and written_by not in family:
        name = written_by.rpartition(".")[2]
        raise CheckpointError(f"{path} holds a {name}. Load it with {name}.load_from_checkpoint.")
