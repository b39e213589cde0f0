"""Factories of networks, optimisers and schedulers, written down as plain data.

A checkpoint holds `{"class_path": ..., "init_args": ...}` in place of a pickled object, whether the
run was set up in Python or from a config.
"""

import contextlib
import functools
import importlib
import inspect
import itertools
import re
import sys
import sysconfig
import typing
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from lightning_rl.errors import CheckpointError

_UNSAVED = "unsaved"


def describe(part: object, kind: type) -> Any:
    """The spec that rebuilds `part`, or a marker that makes loading ask for it.

    A name or `None` stands for itself.

    Args:
        part: A class or function, or a `functools.partial` of one with plain keyword arguments,
            or an object that keeps such a `partial` as `built_by`.
        kind: The base class of what the part builds.
    """
    if isinstance(part, Mapping | str | None):
        return dict(part) if isinstance(part, Mapping) else part
    built_by = getattr(part, "built_by", None)
    if isinstance(built_by, functools.partial) and built_by.func is type(part):
        part = built_by
    factory, arguments = part, {}
    if isinstance(part, functools.partial):
        if not part.args:
            factory, arguments = part.func, part.keywords
        elif part.func.__module__.startswith("jsonargparse"):  # How LightningCLI binds a class.
            factory, arguments = part.args[-1], part.keywords
    if (path := path_of(factory, kind)) is not None:
        # With the defaults, so that the spec means the same once those have changed.
        defaults = _plain_defaults(factory)
        with contextlib.suppress(TypeError):
            return {"class_path": path, "init_args": defaults | _plain(_given(factory, arguments))}
    return {_UNSAVED: _name(factory)}


def path_of(factory: object, kind: type) -> str | None:
    """The dotted path by which a stored file may name it. For our own parts, the public one."""
    module, name = str(getattr(factory, "__module__", "")), _name(factory)
    if module.startswith("lightning_rl."):
        homes = itertools.accumulate(module.split("."), "{}.{}".format)
        public = (home for home in homes if name in getattr(sys.modules[home], "__all__", ()))
        module = next(public, module)
    with contextlib.suppress(CheckpointError):
        if import_allowed(f"{module}.{name}", kind) is factory:
            return f"{module}.{name}"
    return None


def _name(part: object) -> str:
    return getattr(part, "__qualname__", type(part).__qualname__)


def _defaults(factory: Any) -> dict[str, Any]:
    parameters = inspect.signature(factory).parameters.values()
    return {each.name: each.default for each in parameters if each.default is not each.empty}


def _plain_defaults(factory: Any) -> dict[str, Any]:
    return {k: v for k, v in _defaults(factory).items() if repr(plain_or_named(v)) == repr(v)}


def _given(factory: Any, arguments: Mapping[str, Any]) -> dict[str, Any]:
    """The arguments that differ from the defaults. A config has lists where Python has tuples."""
    defaults = _defaults(factory)
    typed = {
        name: tuple(value) if (type(defaults.get(name)), type(value)) == (tuple, list) else value
        for name, value in arguments.items()
    }
    return {k: v for k, v in typed.items() if k not in defaults or repr(v) != repr(defaults[k])}


def factory_of(part: Any, kind: type, argument: str) -> Callable[..., Any]:
    """`part` itself, or the factory that it describes if it is a spec.

    The factory of a part that was not saved raises only when called: a checkpoint whose optimiser
    was a lambda can still act.
    """
    if not isinstance(part, Mapping):
        return typing.cast(Callable[..., Any], part)
    fix = f"Pass it again, in Python: load_from_checkpoint(path, {argument}=...)."
    if _UNSAVED in part:
        return functools.partial(
            _refuse_to_build,
            f"The checkpoint's {argument} ({part[_UNSAVED]}) was not an importable factory with "
            f"plain arguments, so the checkpoint cannot rebuild it. {fix}",
        )
    try:
        factory = import_allowed(part["class_path"], kind)
    except CheckpointError as error:
        return functools.partial(_refuse_to_build, f"Cannot rebuild the {argument}: {error} {fix}")
    return functools.partial(factory, **_given(factory, part.get("init_args", {})))


def _refuse_to_build(message: str, *inputs: Any) -> None:
    raise CheckpointError(message)


def alike(now: Any, saved: Any) -> bool:
    """Whether two plain values mean the same, however they name parts, defaults and sequences."""
    return bool(now == saved or _meaning(now) == _meaning(saved))


def _meaning(value: Any) -> Any:
    if isinstance(value, list | tuple):
        return [_meaning(entry) for entry in value]
    if isinstance(value, dict):
        if callable(factory := _meaning(value.get("class_path"))):
            value = {**value, "init_args": _given(factory, value.get("init_args") or {})}
        return {key: _meaning(entry) for key, entry in value.items()}
    if isinstance(value, str) and "." in value:
        is_ours = value.startswith("lightning_rl.") and "__" not in value
        if is_ours or value.rpartition(".")[0] in sys.modules:  # Comparing runs nobody's code.
            with contextlib.suppress(ImportError, AttributeError):
                return import_object(value)
    return value


def import_object(path: str) -> Any:
    """The object at a dotted path. Raises `ImportError` or `AttributeError` if there is none."""
    module, _, name = path.rpartition(".")
    if not module or module.startswith("."):
        raise ImportError(f"{path!r} is not of the form package.name")
    return getattr(importlib.import_module(module), name)


def import_allowed(path: str, kind: type, *or_else: type) -> Any:
    """Import a factory of `kind`, and nothing else: a checkpoint must not name `os.system`."""
    package, *inner = path.split(".")
    refusal = f"{path} is not a kind of {kind.__name__}, nor a function that builds one."
    if (package in sys.stdlib_module_names and package != "__main__") or "__main__" in inner:
        raise CheckpointError(refusal)
    try:
        factory = import_object(path)
    except (ImportError, AttributeError) as error:
        fix = "Install its package, or add its folder to PYTHONPATH."
        raise CheckpointError(f"{path} cannot be imported ({error}). {fix}") from error
    if not builds(factory, (kind, *or_else)):
        raise CheckpointError(refusal)
    return factory


def builds(factory: object, kind: type | tuple[type, ...]) -> bool:
    """A library's function must declare that it returns `kind`; the user's own need not."""
    if re.match(r"torchrl\..*\bllm\b", str(getattr(factory, "__module__", ""))):
        return False  # Some of its transforms start programs.
    if not inspect.isfunction(factory):
        return _is_subclass(factory, kind)
    if is_users_own(factory):
        return True
    try:
        return _is_subclass(typing.get_type_hints(factory).get("return"), kind)
    except (NameError, TypeError, AttributeError):
        return False


def is_users_own(part: Any) -> bool:
    """Whether a class or function was written in a file outside the libraries, or in a notebook."""
    if (module := part.__module__ or "") == "__main__":
        return True
    sources = [getattr(sys.modules.get(module), "__file__", None)] if module in sys.modules else []
    sources += [part.__code__.co_filename] if inspect.isfunction(part) else []
    is_ours = module.partition(".")[0] == "lightning_rl"
    return bool(sources) and not is_ours and all(_is_own_file(Path(each or "")) for each in sources)


def _is_own_file(source: Path) -> bool:
    is_installed = {"site-packages", "dist-packages"} & set(source.parts)
    in_library = is_installed or source.is_relative_to(sysconfig.get_path("stdlib"))
    return source.is_absolute() and source.suffix == ".py" and source.is_file() and not in_library


def _is_subclass(candidate: object, kind: type | tuple[type, ...]) -> bool:
    return inspect.isclass(candidate) and issubclass(candidate, kind)


def plain_or_named(value: Any) -> Any:
    """`value` as plain data, with `<name>` in place of each object that is not."""
    return _plain(value, lambda odd: f"<{_name(odd)}>")


def _refuse(value: object) -> None:
    raise TypeError(f"{value!r} is not plain data")


def _plain(value: Any, otherwise: Callable[[Any], Any] = _refuse) -> Any:
    """`value` in the types that `torch.load(weights_only=True)` accepts."""
    if isinstance(value, np.generic):
        value = value.item()
    if value is None or type(value) in (bool, int, float, str):
        return value
    if type(value) in (list, tuple):
        return type(value)(_plain(entry, otherwise) for entry in value)
    if isinstance(value, dict):
        return {_plain(k, otherwise): _plain(v, otherwise) for k, v in value.items()}
    return otherwise(value)
