"""One process owns a study's folder, or else one process owns each of its shards."""

import contextlib
from collections.abc import Iterator
from pathlib import Path

from filelock import FileLock

from lightning_rl._utils import files
from lightning_rl.errors import CheckpointError

_SHARDS = ".shards"


@contextlib.contextmanager
def owning(out: Path, shard: int, shards: int) -> Iterator[None]:
    """Refuses to start beside a process that may run the same trials."""
    mine = out if shards == 1 else out / _SHARDS / f"{shard}-of-{shards}"
    lock = files.claim(mine)
    try:
        with taking_turns(out):
            for part in (out, *out.glob(f"{_SHARDS}/*-of-*")):
                is_sibling = part != out and part.name.endswith(f"-of-{shards}")
                if part != mine and not is_sibling:
                    files.claim(part).release()
        yield
    finally:
        lock.release()


@contextlib.contextmanager
def taking_turns(out: Path) -> Iterator[None]:
    """Waits until no other shard is in such a block."""
    lock = FileLock(out / ".turn.lock")
    with files_in(out):
        lock.acquire()
    try:
        yield
    finally:
        lock.release()


@contextlib.contextmanager
def files_in(folder: Path) -> Iterator[None]:
    """Turns a failure to make a file there into a message."""
    try:
        yield
    except OSError as error:
        raise CheckpointError(
            f"Cannot write in {folder}: {error.strerror}. Free some space, mend the permissions, "
            "or choose another --out."
        ) from error
