"""The one place where a failure becomes a message. A fault in someone's code keeps its trace."""

import errno
import re
import sys
import traceback
from collections.abc import Iterator
from types import FrameType

from lightning_rl.errors import LightningRLError

_DISK_FAULTS = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EROFS)
_WRITERS = ("lightning", "lightning_rl", "fsspec", "tensorboard", "torch")
_NO_MEMORY = re.compile(r"can't allocate memory|out of memory", re.IGNORECASE)
_LOST_RANK = re.compile(r"Connection (closed|reset) by peer")


def message_for(error: BaseException) -> str | None:
    """What to tell the user, if they can fix the cause without reading code."""
    causes = list(_causes(error))
    for word in (_our_own, _of_the_machine, _of_lightning):
        if message := next(filter(None, map(word, causes)), None):
            return message
    return None


def is_disk_fault(error: BaseException | None) -> bool:
    return isinstance(error, OSError) and error.errno in _DISK_FAULTS


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    """jsonargparse wraps what a constructor raises. An error raised twice can be its own cause."""
    seen: set[int] = set()
    while error is not None and id(error) not in seen:
        seen.add(id(error))
        yield error
        error = error.__cause__ or error.__context__


def _our_own(error: BaseException) -> str | None:
    is_worded = isinstance(error, LightningRLError)
    return str(error) if is_worded or type(error).__name__ == "MisconfigurationException" else None


def _of_the_machine(error: BaseException) -> str | None:
    is_refused = isinstance(error, PermissionError) and _package_that_raised(error) in _WRITERS
    if isinstance(error, OSError) and (is_disk_fault(error) or is_refused):
        return (
            f"Cannot write {error.filename or 'the logs'}: {error.strerror}. Any checkpoint is "
            "intact. Free some space or fix the permissions, and then resume."
        )
    is_runtime = isinstance(error, RuntimeError)
    if isinstance(error, MemoryError) or (is_runtime and _NO_MEMORY.search(str(error))):
        detail = str(error).partition("\n")[0] or "none is left"
        fix = "Lower data.batch_size, data.buffer_size or the network's size."
        return f"Out of memory ({detail}). {fix}"
    if is_runtime and _LOST_RANK.search(str(error)) and _package_that_raised(error) == "torch":
        return "Another rank has ended; its own error, if it gave one, names the cause."
    return None


def _of_lightning(error: BaseException) -> str | None:
    """Lightning refuses many settings with a plain `ValueError` or `RuntimeError`."""
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
    steps = {frame.f_code.co_name for frame in frames if "checkpoint_connector" in _module(frame)}
    is_loading = any(step.startswith(("restore_", "resume_")) for step in steps)
    if is_loading and _package_that_raised(error) in ("lightning", "torch", "packaging"):
        from lightning_rl.checkpoints.storing import damage

        return str(damage(error))
    is_plain = type(error) in (ValueError, RuntimeError, TypeError)
    if is_plain and _package_that_raised(error) == "lightning":
        statement = traceback.extract_tb(error.__traceback__)[-1].line or ""
        return str(error).strip() if statement.startswith("raise ") else None
    return None


def _package_that_raised(error: BaseException) -> str | None:
    """The innermost one outside the standard library."""
    frames = traceback.walk_tb(error.__traceback__)
    packages = [_module(frame).partition(".")[0] for frame, _ in frames]
    return next((each for each in reversed(packages) if each not in sys.stdlib_module_names), None)


def _module(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__"))
