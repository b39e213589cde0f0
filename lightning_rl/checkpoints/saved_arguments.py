"""The arguments with which `load_from_checkpoint` builds a module or a datamodule again."""

import inspect
from typing import Any

import fsspec
import yaml
from lightning.pytorch.core.saving import load_hparams_from_tags_csv

from lightning_rl._utils import files
from lightning_rl.errors import CheckpointError


class _Loader(yaml.SafeLoader):
    """Lightning's loggers write tuples under a Python tag. No other such tag is read."""


_Loader.add_constructor(
    "tag:yaml.org,2002:python/tuple",
    lambda loader, node: tuple(loader.construct_sequence(node, deep=True)),  # type: ignore[arg-type]
)


def saved_arguments(
    cls: Any, checkpoint: dict[str, Any], hparams_file: files.PathLike | None
) -> dict[str, Any]:
    saved = checkpoint.get(cls.CHECKPOINT_HYPER_PARAMS_KEY, {})
    if hparams_file is not None:  # A logger's file holds the module's and the data's together.
        both = {
            *checkpoint.get("hyper_parameters", ()),
            *checkpoint.get("datamodule_hyper_parameters", ()),
        }
        saved = {k: v for k, v in _read(str(hparams_file)).items() if k in saved or k not in both}
    parameters = inspect.signature(cls).parameters
    takes_any = any(each.kind is each.VAR_KEYWORD for each in parameters.values())
    return {name: value for name, value in saved.items() if takes_any or name in parameters}


def _read(path: str) -> dict[str, Any]:
    try:
        with fsspec.open(path, "rb") as file:
            is_table = path.lower().endswith(".csv")
            return dict(load_hparams_from_tags_csv(path) if is_table else yaml.load(file, _Loader))
    except (OSError, ValueError, TypeError, LookupError, yaml.YAMLError) as error:
        raise CheckpointError(
            f"The hparams_file {path} cannot be read ({error}). Give it plain `name: value` lines."
        ) from error
