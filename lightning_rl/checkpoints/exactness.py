"""Finding the state that a resume has lost, and saying so."""

import contextlib
import functools
import itertools
import random
import sys
import types
import zlib
from collections import deque
from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch import nn

from lightning_rl.checkpoints import specs

Fingerprint = dict[str, int]
"""A checksum of each value that a part holds, by the path from the part to that value."""

_DEEPEST, _MOST_VALUES, _ENDS_OF_A_LIST, _SAMPLES_OF_AN_ARRAY = 8, 5_000, 16, 10_000
_SAVED_OR_ONLY_WATCHING = {"lightning", "lightning_rl", "torch", "tqdm", "tensorboard", "wandb"}
_RECORDERS = {"RecordEpisodeStatistics", "RecordVideo", "RenderCollection", "Monitor"}
_EVERY_MODULES_OWN = frozenset(vars(nn.Module()))


def say_inexact(reason: str) -> None:
    print(f"The resume is not exact: {reason}", flush=True)


def say_if_lost(part: str, saved: Fingerprint, now: Fingerprint, mend: str) -> None:
    if lost := [path.lstrip(".") for path, value in saved.items() if now.get(path) != value]:
        names = ", ".join(f"`{path or 'its value'}`" for path in lost[:3])
        print(
            f"The resume is not exact if training depends on {names} of {part}, which the "
            f"checkpoint does not hold. {mend}",
            flush=True,
        )


def fingerprint(
    part: object,
    *,
    skip: Iterable[object] = (),
    ignore: Collection[str] = (),
    with_classes: bool = False,
) -> Fingerprint:
    """Of all but the objects in `skip` and the attributes named in `ignore`, at a bounded cost.

    `with_classes` adds class attributes, and the variables that the methods name.
    """
    found: Fingerprint = {}
    seen = {id(each): each for each in skip}  # It holds them, so that no identity is reused.
    waiting = deque([("", part, 0)])
    while waiting and len(found) < _MOST_VALUES:
        path, value, depth = waiting.popleft()
        if id(value) in seen:
            continue
        with contextlib.suppress(Exception):  # A foreign object can refuse to be looked at.
            if (content := _content(value)) is not None:
                found[path] = zlib.crc32(content)
            elif depth < _DEEPEST:
                seen[id(value)] = value
                held = [*_members(value), *(_of_classes(value) if with_classes else ())]
                members = ((name, each) for name, each in held if name[1:] not in ignore)
                waiting.extend((path + name, each, depth + 1) for name, each in members)
    return found


def _content(value: Any) -> bytes | None:
    if isinstance(value, torch.Tensor):
        is_readable = value.grad_fn is None and value.layout == torch.strided and not value.is_meta
        if nn.parameter.is_lazy(value) or not is_readable:
            return b""
        value = value.detach().reshape(-1)[:: value.numel() // _SAMPLES_OF_AN_ARRAY + 1].tolist()
    elif isinstance(value, np.ndarray) and not value.dtype.hasobject:
        return value.flat[:: value.size // _SAMPLES_OF_AN_ARRAY + 1].tobytes()
    elif isinstance(value, torch.Generator):
        return value.get_state().numpy().tobytes()
    elif isinstance(value, np.random.Generator):
        value = value.bit_generator.state
    elif isinstance(value, np.random.RandomState):
        value = value.get_state()
    elif type(value) is random.Random:
        value = value.getstate()
    elif not isinstance(value, int | float | str | np.generic | itertools.count | None):
        return None
    return ascii(value).encode()


def _members(value: Any) -> Iterator[tuple[str, Any]]:
    if isinstance(value, dict | list | tuple | deque | set):
        yield from _entries(value)
    elif isinstance(value, functools.partial):
        yield from {".func": value.func, ".args": value.args, ".keywords": value.keywords}.items()
    elif isinstance(value, types.MethodType):
        yield ".", value.__self__
    elif isinstance(value, types.FunctionType):
        yield from _variables(value) if _may_hold_state(value.__module__) else ()
    elif isinstance(value, nn.Module):
        parts = (
            value.named_children(),
            value.named_parameters("", False),
            value.named_buffers("", False),
        )
        own = ((name, each) for name, each in vars(value).items() if name not in _EVERY_MODULES_OWN)
        yield from ((f".{name}", each) for name, each in itertools.chain(own, *parts))
        for name, weight in value.named_parameters("", False):
            yield f".{name}.requires_grad", weight.requires_grad
    elif type(value).__name__ in _RECORDERS:
        yield ".env", getattr(value, "env", None)
    elif _may_hold_state(type(value).__module__) and not isinstance(value, type):
        yield from ((f".{name}", each) for name, each in getattr(value, "__dict__", {}).items())


def _of_classes(value: Any) -> Iterator[tuple[str, Any]]:
    for kind in (
        type(value).__mro__
        if _may_hold_state(type(value).__module__) or isinstance(value, nn.Module)
        else ()
    ):
        if specs.is_users_own(kind):
            yield from (
                (f".{name}", each) for name, each in vars(kind).items() if name not in vars(value)
            )


def _entries(container: Any) -> Iterator[tuple[str, Any]]:
    yield ".__len__()", len(container)
    if not isinstance(container, set):
        is_mapping = isinstance(container, Mapping)
        keys: Any = container if is_mapping else range(len(container))
        for order in (keys, reversed(keys)):
            for key in itertools.islice(order, _ENDS_OF_A_LIST):
                if isinstance(key, str | int | tuple):
                    yield f"[{key!r}]", container[key]


def _variables(function: types.FunctionType) -> Iterator[tuple[str, Any]]:
    """Those of the scopes around it that it names."""
    code, outer = function.__code__, function.__globals__
    yield from ((f".{name}", outer[name]) for name in code.co_names if name in outer)
    for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
        if cell != types.CellType():
            yield f".{name}", cell.cell_contents


def _may_hold_state(module: str | None) -> bool:
    package = (module or "").partition(".")[0]
    is_standard = package in sys.stdlib_module_names and package not in ("__main__", "types")
    is_space = (module or "").startswith("gymnasium.spaces")  # Wrappers seed theirs by chance.
    return not (is_standard or is_space) and package not in _SAVED_OR_ONLY_WATCHING
