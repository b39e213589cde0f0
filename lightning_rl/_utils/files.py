"""Paths as users write them, and the one way in which a file is written."""

import contextlib
import errno
import itertools
import os
import re
from collections.abc import Callable
from pathlib import Path
from typing import IO

from filelock import FileLock, Timeout

from lightning_rl.errors import CheckpointError, ConfigurationError

PathLike = str | os.PathLike[str]
# A `Path` has only one slash left, and a single letter is a Windows drive.
_URL = re.compile(r"(\w+::)*(?!file:)[a-z][a-z0-9+]+:/", re.IGNORECASE)
_UNSUPPORTED = (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP)


def is_url(path: PathLike) -> bool:
    """Whether only fsspec can open it."""
    return bool(_URL.match(os.fspath(path)))


def local_path(path: PathLike, setting: str) -> Path:
    """With `~` and `file://` spelt out. Any other URL is refused under the name `setting`."""
    if is_url(path):
        raise ConfigurationError(
            f"{setting} is the URL {path}, but must be on this machine's file system. Mount the "
            "storage, or use a local path and copy the files."
        )
    return Path(re.sub(r"^file:(//)?(?=[/~])", "", os.fspath(path))).expanduser()


def local_folder(path: PathLike, setting: str) -> Path:
    """A `local_path` at which there is a folder, or one can be made."""
    folder = local_path(path, setting)
    if not (existing := nearest_existing(folder)).is_dir():
        raise ConfigurationError(f"{setting} must be a folder, but {existing} is a file.")
    return folder


def beside(path: PathLike, name: str) -> str:
    """`name` in the folder of a local file, wherever a link leads, or in that of a URL."""
    if is_url(path):
        return f"{os.fspath(path).rpartition('/')[0]}/{name}"
    return str(local_path(path, "The file").resolve().parent / name)


def nearest_existing(path: Path) -> Path:
    return next(filter(os.path.exists, (path, *path.absolute().parents)))


def locked(path: Path, *, waits: bool = True) -> contextlib.ExitStack:
    """Holds the lock until it is closed. The system frees the lock however its process ends.

    Some cluster file systems have no locks. A marker file in their place would outlive a killed
    job and block its resume, so there the work goes on without.
    """
    held, lock = contextlib.ExitStack(), FileLock(path, thread_local=False, fallback_to_soft=False)
    try:
        held.enter_context(lock.acquire(blocking=waits))
    except OSError as error:
        if error.errno not in _UNSUPPORTED:
            raise
    return held


def claim(folder: Path) -> contextlib.ExitStack:
    """Lock a run's folder."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        return locked(folder / ".lock", waits=False)
    except Timeout:
        raise CheckpointError(
            f"Another process is running in {folder}. Stop it or wait for it, or copy the folder "
            "and resume the copy."
        ) from None
    except OSError as error:
        raise CheckpointError(
            f"Cannot write in {folder}: {error.strerror}. Free some space, fix the permissions, "
            "or use another folder."
        ) from error


def write_text(text: str, path: Path) -> None:
    write_whole(lambda file: file.write(text.encode()), path)


def draft_of(path: Path) -> Path:
    """What `write_whole` leaves behind if this process is killed."""
    return path.with_name(f".{path.name[:100]}.{os.getpid()}.partial")


def write_whole(write: Callable[[IO[bytes]], object], path: Path) -> None:
    """Write beside `path`, sync, then rename: `path` always holds a whole file, old or new."""
    target = Path(os.path.realpath(path))  # A link stays a link.
    if os.path.exists(target) and not target.is_file():
        raise ConfigurationError(f"Cannot write {path}, which is no ordinary file. Name another.")
    draft = draft_of(target)
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        with draft.open("wb") as file:
            write(file)
            file.flush()
            os.fsync(file.fileno())
        draft.replace(target)
        _sync_folder(target.parent)
    except (OSError, RuntimeError) as error:
        # torch.save wraps the OSError of a failed write in a RuntimeError of its own.
        cause = error if isinstance(error, OSError) else error.__context__ or error
        kind = "checkpoint" if path.suffix in (".ckpt", ".pt") else "file"
        raise CheckpointError(
            f"Cannot write {path}: {getattr(cause, 'strerror', None) or cause}. The previous "
            f"{kind} is intact, if there is one. Free some space or fix the permissions."
        ) from error
    finally:
        with contextlib.suppress(OSError):
            draft.unlink()


def _sync_folder(folder: Path) -> None:
    if os.name == "posix":
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        except OSError as error:
            if error.errno not in (errno.EINVAL, *_UNSUPPORTED):
                raise
        finally:
            os.close(descriptor)


def output_path(given: PathLike | None, *, overwrite: bool, default: str = "") -> Path:
    """The `given` path, or else `default` with a number if that is taken: never a user's file."""
    path = local_path(default if given is None else given, "The output")
    if overwrite or not os.path.lexists(path):
        return path
    if given is not None:
        raise ConfigurationError(
            f"{path} exists already. Name another output, or add --overwrite (in Python, "
            "overwrite=True) to replace it."
        )
    numbered = (path.with_stem(f"{path.stem}-{number}") for number in itertools.count(1))
    return next(each for each in numbered if not os.path.lexists(each))
