"""`load_from_checkpoint`, with Lightning's arguments and without its pickles."""

import inspect
from collections.abc import Callable, Collection
from contextlib import nullcontext
from typing import Any, TypeVar

import fsspec
import torch
import yaml
from lightning.pytorch import LightningDataModule, LightningModule
from lightning.pytorch.core.saving import load_hparams_from_tags_csv

from lightning_rl._utils import files
from lightning_rl.checkpoints import storing, trust
from lightning_rl.errors import CheckpointError

ModuleT = TypeVar("ModuleT", bound=LightningModule)
DataT = TypeVar("DataT", bound=LightningDataModule)


def load_module(
    cls: type[ModuleT],
    /,
    checkpoint_path: Any,
    map_location: Any = None,
    hparams_file: files.PathLike | None = None,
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
    with nullcontext() if overrides or hparams_file else storing.reading_entries():
        _require_family(cls, storing.check_format(checkpoint)["module"], checkpoint_path)
        saved = _saved_arguments(cls, checkpoint, checkpoint_path, hparams_file, overrides)
        module = cls(**saved, **overrides)
        module.configure_model()
        module.strict_loading = module.strict_loading if strict is None else strict
        weights = list(filter(torch.is_tensor, checkpoint["state_dict"].values()))
        if any(weight.dtype == torch.float64 for weight in weights):
            module.double()
        storing.load_weights(module, checkpoint)
    if not is_device:
        return module.to(weights[0].device)
    return module.to("cpu" if map_location is None else map_location)


def load_datamodule(
    cls: type[DataT],
    rebuild: Callable[[dict[str, Any]], dict[str, Any]],
    /,
    checkpoint_path: Any,
    map_location: Any = None,
    hparams_file: files.PathLike | None = None,
    weights_only: bool | None = True,
    **overrides: Any,
) -> DataT:
    """`rebuild` turns the saved arguments, which are plain data, into what `cls` takes."""
    checkpoint = storing.read_file(checkpoint_path)
    saved = _saved_arguments(cls, checkpoint, checkpoint_path, hparams_file, overrides)
    return cls(**rebuild(saved), **overrides)


def _require_family(cls: type, written_by: str, path: object) -> None:
    family = [f"{base.__module__}.{base.__qualname__}" for base in cls.__mro__]
    if written_by.startswith("lightning_rl.") and written_by not in family:
        name = written_by.rpartition(".")[2]
        raise CheckpointError(f"{path} holds a {name}. Load it with {name}.load_from_checkpoint.")


def _saved_arguments(
    cls: type[LightningModule] | type[LightningDataModule],
    checkpoint: dict[str, Any],
    path: object,
    hparams_file: files.PathLike | None,
    given: Collection[str],
) -> dict[str, Any]:
    """Those that `cls` takes, and that the caller has not `given`."""
    saved = checkpoint.get(cls.CHECKPOINT_HYPER_PARAMS_KEY, {})
    if hparams_file is not None:  # A logger's file holds the module's and the data's together.
        both = {
            *checkpoint.get("hyper_parameters", ()),
            *checkpoint.get("datamodule_hyper_parameters", ()),
        }
        saved = {k: v for k, v in _read(str(hparams_file)).items() if k in saved or k not in both}
    parameters = inspect.signature(cls).parameters
    takes_any = any(each.kind is each.VAR_KEYWORD for each in parameters.values())
    needed = {k: v for k, v in saved.items() if (takes_any or k in parameters) and k not in given}
    trust.require_no_code_beside(path, needed)
    return needed


class _Loader(yaml.SafeLoader):
    """Lightning's loggers write tuples under a Python tag. No other such tag is read."""


_Loader.add_constructor(
    "tag:yaml.org,2002:python/tuple",
    lambda loader, node: tuple(loader.construct_sequence(node, deep=True)),  # type: ignore[arg-type]
)


def _read(path: str) -> dict[str, Any]:
    try:
        with fsspec.open(path, "rb") as file:
            is_table = path.lower().endswith(".csv")
            return dict(load_hparams_from_tags_csv(path) if is_table else yaml.load(file, _Loader))
    except (OSError, ValueError, TypeError, LookupError, yaml.YAMLError) as error:
        raise CheckpointError(
            f"The hparams_file {path} cannot be read ({error}). Give it plain `name: value` lines."
        ) from error
