"""Lightning's argument parser, with YAML 1.2, shipped configs and one-line error messages."""

import inspect
import itertools
import re
from collections.abc import Iterator, Sequence
from types import UnionType
from typing import Any, NoReturn, Union, get_args, get_origin

import torch
from jsonargparse import Namespace, set_dumper, set_loader
from jsonargparse.typing import register_type
from lightning.pytorch import Trainer
from lightning.pytorch.cli import LightningArgumentParser
from ruamel.yaml import YAMLError

import lightning_rl
from lightning_rl import data, distributions, envs, networks, q_learning, schedules
from lightning_rl._lightning.cli import change_types, setting_types
from lightning_rl._utils.config_files import SPEC_KEYS, dump, load_yaml, read_value
from lightning_rl.errors import ConfigurationError, suggestion

_MODE = "yaml_1_2"
_OFTEN_MEANT = {"env": "data.env", "seed": "seed_everything", "run_folder": "ckpt_path"}
_UNKNOWN_KEY = re.compile(r"(?:option|unrecognized arguments?:) '?(?:--)?([\w.]+)", re.IGNORECASE)


class Count:
    """Takes the place of `int` in a setting's type, so that a flag may say `1e5`."""


def _as_count(given: object) -> int:
    if type(value := read_value(given) if isinstance(given, str) else given) is not int:
        raise ValueError(f"expected a whole number, but got {given!r}")
    return value


class _Unread(str):
    """jsonargparse reads only a plain `str` as YAML."""


set_loader(
    _MODE,
    lambda text: load_yaml(text) if "\n" in text else read_value(text),
    (YAMLError, ValueError),
)
set_dumper(_MODE, dump)
register_type(Count, _as_count, _as_count, type_check=lambda value, _: type(value) is int)


class Parser(LightningArgumentParser):
    """jsonargparse parses the arguments of each nested class with another parser of this class."""

    def __init__(self, **kwargs: Any) -> None:
        super().__init__(**{**kwargs, "parser_mode": _MODE, "allow_abbrev": False})

    def add_class_arguments(self, *args: Any, **kwargs: Any) -> list[str]:
        added = super().add_class_arguments(*args, **kwargs)
        change_types(self, _as_written)
        return added

    def parse_args(self, args: Any = None, namespace: Any = None, **kwargs: Any) -> Any:  # type: ignore[override]
        if namespace and len(args) == 1 and (changed := self._changed_dict(args[0], namespace)):
            return self.parse_object(changed, namespace, **kwargs)
        return super().parse_args([*_with_deep_values_unread(args)], namespace, **kwargs)

    def _changed_dict(self, argument: str, settings: Namespace) -> dict[str, Any] | None:
        """For a flag that reaches into a dict, whose whole branch jsonargparse would replace."""
        flag, _, text = argument.partition("=")
        name, *path = flag.removeprefix("--").split(".")
        now, hint = settings.get(name), setting_types(self).get(name)
        if path and (isinstance(now, dict) or hint in (dict, dict | None)):
            return {name: _with_entry(now, path, read_value(text), flag)}
        if (
            path
            and isinstance(now, list)
            and now
            and (name == "wrappers" or isinstance(now[-1], dict))
        ):
            last = {"class_path": now[-1]} if isinstance(now[-1], str) else now[-1]
            return {name: [*now[:-1], _with_entry(last, path, read_value(text), flag)]}
        return None

    def error(self, message: str, ex: Exception | None = None) -> NoReturn:
        if not self.exit_on_error:  # An outer parser may yet try another type.
            super().error(message, ex)
        if unknown := _UNKNOWN_KEY.search(message):
            message = f"There is no setting {unknown[1]!r}.{self._advice_for(unknown[1])}"
        elif re.search(r"required.*\benv\b|\benv\b.*required", message):
            message = (
                "There is no env. Name one, such as --data.env CartPole-v1, or pass a config, such "
                "as --config dqn/cartpole."
            )
        elif missing := re.search(r"No module named '[\w.]+'", message):
            message = (
                f"A setting cannot be imported: {missing[0]}. Check the spelling, and install its "
                "package or add its folder to PYTHONPATH."
            )
        raise ConfigurationError(_without_union_noise(message)) from None

    def _advice_for(self, key: str) -> str:
        if meant := _OFTEN_MEANT.get(key):
            order = " It must come after any --config." if meant == "data.env" else ""
            return f" Did you mean --{meant}?{order}"
        known = set(self._known_words())
        if word := next((word for word in key.split(".") if word not in known), None):
            return suggestion(word, known) or " See --help."
        return (
            " Check its place, and that the class chosen there has it. Name the class, or a "
            "--config that does, before its settings."
        )

    def _known_words(self) -> Iterator[str]:
        yield from SPEC_KEYS
        yield from (word for name in setting_types(self) for word in name.split("."))
        modules = (lightning_rl, data, distributions, envs, networks)
        parts = [getattr(module, name) for module in modules for name in module.__all__]
        parts += [schedules.LinearDecay, q_learning.Augmentation, q_learning.Munchausen]
        for part in (*parts, Trainer, torch.optim.Adam, torch.optim.SGD):
            yield from inspect.signature(part).parameters


class FunctionParser(Parser):
    """For `auto_cli`, which by itself has no switches, no lone positional and no repeated flag."""

    def add_function_arguments(self, *args: Any, **kwargs: Any) -> list[str]:
        added = super().add_function_arguments(*args, **kwargs)
        change_types(self, _as_written)
        return added

    def add_argument(self, *args: Any, **kwargs: Any) -> Any:
        if kwargs.get("type") is bool and kwargs.get("default") is False:
            kwargs |= {"nargs": "?", "const": True}
        elif args[0] == "--file":
            args, kwargs = ("file",), {"help": kwargs.get("help")}
        elif args[0] == "--set":
            args, kwargs = ("--set",), {"help": kwargs.get("help"), "action": "append"}
        return super().add_argument(*args, **kwargs)


def _as_written(hint: Any) -> Any:
    """A bare `dict` keeps the text "010", which jsonargparse reads again if its type is `Any`."""
    if hint is int:
        return Count
    if hint == dict[str, Any]:
        return dict
    origin = get_origin(hint)
    if origin not in (Union, UnionType, Sequence, list, tuple):
        return hint
    if (members := tuple(map(_as_written, get_args(hint)))) == get_args(hint):
        return hint
    return Union[members] if origin in (Union, UnionType) else origin[members]  # noqa: UP007


def _with_deep_values_unread(args: Sequence[str]) -> Iterator[str]:
    """jsonargparse would hand these to the next parser as Python's `repr`, with `None` as text."""
    for before, argument in itertools.pairwise(["", *args]):
        flag, _, text = argument.partition("=") if argument[:2] == "--" else (before, "", argument)
        is_deep = re.fullmatch(r"--\w+\.\w+\.[^=]+", flag.replace(".init_args", ""))
        if not (is_deep and isinstance(read_value(text), dict | list | None)):
            yield argument
        elif flag is before:
            yield _Unread(text)
        else:
            yield from (flag, _Unread(text))


def _with_entry(branch: Any, path: list[str], value: Any, flag: str) -> Any:
    if not path:
        return value
    if isinstance(branch, list):
        raise ConfigurationError(f"{flag} reaches into the list {branch}. Give the whole list.")
    entries: dict[Any, Any] = branch if isinstance(branch, dict) else {}
    if "class_path" in entries and path[0] not in SPEC_KEYS:
        path = ["init_args", *path]
    key = read_value(path[0]) if any(type(each) is int for each in entries) else path[0]
    return {**entries, key: _with_entry(entries.get(key), path[1:], value, flag)}


def _without_union_noise(message: str) -> str:
    """Drop the lines in which jsonargparse explains why a value is not `None` either."""
    noise: tuple[str, ...] = (
        "Subtypes:",
        "Errors:",
        "Given value type:",
        "- Expected a <class 'NoneType'>",
    )
    noise += ("Given value: NestedArg", "Given value: Namespace", "Given value: {'class_path'")
    lines = [line.strip() for line in message.splitlines() if line.strip()]
    kept = [line for line in lines if not line.startswith(noise) and "Union sub" not in line]
    return " ".join(dict.fromkeys(kept))
