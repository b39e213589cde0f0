"""Reading and writing checkpoint files safely."""

import contextlib
import copy
import io
import os
import pickle
import zipfile
from collections import OrderedDict
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import IO, Any

import fsspec
import torch
from lightning.pytorch import LightningModule

from lightning_rl._utils import files
from lightning_rl.checkpoints import upgrade
from lightning_rl.errors import CheckpointError, LightningRLError

FORMAT_VERSION = upgrade.FORMAT_VERSION
SECTION = "lightning_rl"
"""The key under which a checkpoint holds its format version, module name and spaces."""

_FIX = (
    "Copy it again. Failing that, resume without a damaged best.ckpt by deleting it, or start a "
    "new run from a whole one with --initial_weights."
)
_ENTRIES = {"state_dict": dict, "pytorch-lightning_version": str, "global_step": int}
_OPTIONAL_ENTRIES = {
    **dict.fromkeys(("hyper_parameters", "datamodule_hyper_parameters", "loops"), dict),
    **dict.fromkeys(("optimizer_states", "lr_schedulers"), list),
}


def read_file(
    path: files.PathLike | IO[bytes],
    *,
    mapped: bool = False,
    map_location: Any = "cpu",
    renamed: dict[str, str] | None = None,
) -> dict[str, Any]:
    """Load tensors and plain data only, from a file or an fsspec URL.

    With `mapped`, the tensors of a local file are not read into memory. Keep none of them: Windows
    cannot replace or delete a file that is mapped. `renamed` is for the upgrade of a side file.
    """

    def load(file: Path | IO[bytes], **options: bool) -> object:
        _check_sums(file)
        return torch.load(file, map_location=map_location, weights_only=True, **options)

    try:
        if not isinstance(path, str | os.PathLike):
            content = load(path)
        elif files.is_url(path):
            content = load(io.BytesIO(_download(os.fspath(path))))
        else:
            content = load(path := files.local_path(path, "The checkpoint"), mmap=mapped)
    except CheckpointError:
        raise
    except FileNotFoundError:
        raise CheckpointError(f"There is no file at {path}. Check the path.") from None
    except Exception as error:  # A damaged file can trip an unpickler in any way.
        if isinstance(error, pickle.UnpicklingError) and "GLOBAL" in str(error):
            raise CheckpointError(
                f"{path} holds pickled objects, which are never loaded as they can run code. "
                "Use a checkpoint that lightning_rl wrote."
            ) from error
        if isinstance(error, IsADirectoryError):
            raise CheckpointError(f"{path} is a folder. Name its best.ckpt or last.ckpt.") from None
        reason = error.strerror if isinstance(error, PermissionError) else None
        raise CheckpointError(
            f"{path} cannot be read: {reason or 'it is truncated, damaged or not a checkpoint'}. "
            f"{_FIX}"
        ) from error
    if not isinstance(content, dict):
        raise CheckpointError(f"{path} is not a checkpoint. Use one that lightning_rl wrote.")
    with reading_entries():
        if isinstance(content.get(SECTION), dict) and "state_dict" in content:
            check_format(content)
        elif isinstance(content.get("format_version"), int):
            upgrade.side_file(content, renamed or {})
    return content


def require_whole(path: object) -> None:
    """For a checkpoint that Lightning has read, which it does without the checksums."""
    if isinstance(path, str | os.PathLike):
        is_local = not files.is_url(path)
        if not is_local or zipfile.is_zipfile(files.local_path(path, "ckpt_path")):
            read_file(path, mapped=is_local)


def _check_sums(file: Path | IO[bytes]) -> None:
    """`torch.load` ignores the checksums of its own zip, which a program may also turn off."""
    start = None if isinstance(file, Path) else file.tell()
    with zipfile.ZipFile(file) as archive:
        if any(entry.CRC for entry in archive.infolist()) and (damaged := archive.testzip()):
            raise zipfile.BadZipFile(f"{damaged} fails its checksum")
    if not isinstance(file, Path):
        file.seek(start or 0)


def _download(url: str) -> bytes:
    try:
        with fsspec.open(url, "rb") as file:
            return file.read()
    except FileNotFoundError:
        raise
    except (ImportError, ValueError, OSError) as error:
        raise CheckpointError(f"fsspec cannot open {url}: {error}") from error


def check_format(checkpoint: dict[str, Any]) -> dict[str, Any]:
    """Return the checkpoint's own section, if this release can read it."""
    if checkpoint.get(SECTION) is None:
        raise CheckpointError(
            "The checkpoint has no lightning_rl format version, so another program wrote it. "
            "Use one that a lightning_rl module wrote."
        )
    section: dict[str, Any] = _entry(checkpoint, SECTION, dict)
    check_version(section)
    if section.get("spaces") is not None:
        _entry(section, "spaces", dict)
    for name, kind in (_ENTRIES | _OPTIONAL_ENTRIES).items():
        if name in _ENTRIES or name in checkpoint:
            _entry(checkpoint, name, kind)
    upgrade.checkpoint(checkpoint, section)
    return section


def check_version(content: dict[str, Any]) -> None:
    if (version := _entry(content, "format_version", int)) > FORMAT_VERSION:
        raise CheckpointError(
            f"The checkpoint has format version {version}, newer than the {FORMAT_VERSION} that "
            "this release reads. Upgrade lightning_rl."
        )


def _entry(content: dict[str, Any], name: str, kind: type) -> Any:
    if not isinstance(value := content.get(name), kind):
        fault = f"is not a {kind.__name__}" if name in content else "is missing"
        raise CheckpointError(f"The checkpoint is damaged: its entry {name!r} {fault}. {_FIX}")
    return value


def damage(error: BaseException) -> CheckpointError:
    """What it means if `error` arises while a checkpoint's entries are read."""
    fault = f"its entry {error} is missing" if isinstance(error, KeyError) else repr(error)
    return CheckpointError(f"The checkpoint is damaged, or does not fit this run: {fault}. {_FIX}")


@contextlib.contextmanager
def reading_entries() -> Iterator[None]:
    """Also a decorator."""
    try:
        yield
    except LightningRLError:
        raise
    except (LookupError, TypeError, AttributeError, ValueError) as error:
        raise damage(error) from error


@reading_entries()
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


def require_plain(*contents: dict[str, Any]) -> None:
    """Refuse what `read_file` would."""

    def refuse(value: object, place: str) -> None:
        raise CheckpointError(
            f"A checkpoint cannot hold the {type(value).__name__} at {place}, since no pickled "
            "object is ever loaded. Let the state_dict and the hyperparameters of your own parts "
            "hold only tensors, Python's numbers, text, lists and dicts."
        )

    for content in contents:
        _replace_objects(content, refuse, "")


def with_objects_named(content: dict[str, Any]) -> dict[str, Any]:
    """So that the weights can still be read."""
    return _replace_objects(content, lambda value, _: f"<{type(value).__name__}>", "")


def _replace_objects(value: Any, replace: Callable[[object, str], object], place: str) -> Any:
    if type(value) in (dict, OrderedDict) and all(map(_can_be_read, value)):
        alike = copy.copy(value)  # A `state_dict` keeps its metadata.
        alike.update({k: _replace_objects(v, replace, f"{place}[{k!r}]") for k, v in value.items()})
        return alike
    if type(value) in (list, tuple):
        return type(value)(_replace_objects(entry, replace, place) for entry in value)
    return value if _can_be_read(value) else replace(value, place)


def _can_be_read(value: object) -> bool:
    if value is None or type(value) in (bool, int, float, str) or isinstance(value, torch.Tensor):
        return True
    try:
        torch.save(value, file := io.BytesIO())
        torch.load(io.BytesIO(file.getvalue()), weights_only=True)
    except Exception:  # An object's own pickling can fail in any way.
        return False
    return True
