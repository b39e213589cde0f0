"""Brings each value to its setting as it was written.

jsonargparse reads untyped text as YAML each time that it passes, hands a flag on to a nested class
as Python's `repr`, and replaces a dict's branch where a flag names one leaf.
"""

import os
import re
import typing
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from types import NoneType, UnionType
from typing import Any

import yaml
from jsonargparse import Namespace, get_loader, set_dumper, set_loader
from jsonargparse.typing import register_type

from lightning_rl._lightning.parser import OpenParser, Setting
from lightning_rl._utils import yaml_text
from lightning_rl._utils.yaml_text import Quoted
from lightning_rl.errors import ConfigurationError

_MODE = "lightning_rl"
_SPEC_KEYS = ("class_path", "init_args", "dict_kwargs")


@dataclass(frozen=True)
class _Sealed:
    """Text in `dict_kwargs`, where jsonargparse would take even a `Quoted` "010" for a number."""

    text: Quoted


def _load(text: str) -> Any:
    if isinstance(text, Quoted):
        return text
    stock = get_loader("yaml")(text)  # It knows which texts of flags only look like YAML.
    return stock if isinstance(stock, str) else _with_seals(yaml_text.load(text))


set_loader(_MODE, _load, (yaml.YAMLError,))
set_dumper(_MODE, lambda settings: yaml_text.dump(_with_texts(settings, Quoted)))
register_type(Quoted, serializer=Quoted)
register_type(_Sealed, serializer=lambda sealed: sealed)


class FaithfulParser(OpenParser):
    """jsonargparse reads only a plain `str` again, so text is `Quoted` until a class is built."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **{**kwargs, "parser_mode": _MODE})

    def parse_args(self, args: Any = None, namespace: Any = None, **kwargs: Any) -> Any:  # type: ignore[override]
        if args is None:
            return super().parse_args(args, namespace, **kwargs)
        if len(args) == 1 and (changed := self._changed_dict(args[0], namespace)):
            return self.parse_object(changed, namespace, **kwargs)
        return super().parse_args(list(self._prepared_flags(args)), namespace, **kwargs)

    def instantiate(self, namespace: Namespace, *args: Any, **kwargs: Any) -> Namespace:
        namespace = namespace.clone()
        for key, value in list(namespace.items()):
            if "dict_kwargs" in key.split("."):  # These reach their class past any parser.
                namespace[key] = _with_texts(value, str)
        return _with_texts(super().instantiate(namespace, *args, **kwargs), str)  # For checkpoints

    def read_flag(self, text: str) -> str:
        value = yaml_text.read_value(text) if yaml_text.is_in_quotes(text) else text
        return value if isinstance(value, Quoted) else text

    def prepare_value(self, setting: Setting, value: Any) -> Any:
        if isinstance(value, _Sealed):  # The class has an argument of that name after all.
            value = value.text
        if not isinstance(value, str):
            return value
        kinds = _kinds(setting.hint)
        if isinstance(value, Quoted):
            takes_text = Any in kinds or kinds <= {str, Path, os.PathLike, NoneType}
            return value if takes_text else self.prepare_value(setting, str(value))
        is_count = isinstance(count := yaml_text.scientific_number(value), int)
        return str(count) if is_count and _takes_counts(setting.hint) else value

    def _prepared_flags(self, args: Sequence[str]) -> Iterator[str]:
        waiting = list(reversed(args))
        while waiting:
            flag, equals, text = (argument := waiting.pop()).partition("=")
            setting, path = self.setting_of(flag)
            has_text = equals or (waiting and not re.match(r"-[^\d.]", waiting[-1]))
            if setting is None or not has_text:
                yield argument
                continue
            text = text if equals else waiting.pop()
            path = path.removeprefix("init_args.")
            if not path or dict in _kinds(setting.hint):
                value = self.prepare_value(setting, self.read_flag(text))
                text = yaml_text.write_value(value)
            elif (key := path.removeprefix("dict_kwargs.")) != path:
                value = self.read_flag(text)
                if isinstance(value, Quoted) and list not in _kinds(setting.hint):
                    flag = f"--{setting.name}"  # Given as a whole part, the text can be sealed.
                    text = yaml_text.write_value({"dict_kwargs": {key: value}})
            elif "." in path and _is_read_anew(text):
                text = yaml_text.write_value(Quoted(text))  # The next parser is the one to read it.
            yield f"{flag}={text}"

    def _changed_dict(self, argument: str, settings: Namespace | None) -> dict[str, Any] | None:
        """The setting with one leaf changed, if the flag reaches into a dict."""
        flag, equals, text = argument.partition("=")
        setting, path = self.setting_of(flag)
        if setting is None or not (path and equals):
            return None
        now = (settings or Namespace()).get(setting.name, setting.default)
        kinds, value = _kinds(setting.hint), _leaf(text)
        if isinstance(now, dict) or kinds <= {dict, Any, NoneType}:
            return {setting.name: _with_leaf(now, path.split("."), value, flag)}
        if list in kinds and isinstance(now, list) and now and isinstance(now[-1], dict):
            return {setting.name: [*now[:-1], _with_leaf(now[-1], path.split("."), value, flag)]}
        return None


def _is_read_anew(text: str) -> bool:
    value = yaml_text.read_value(text)
    return isinstance(value, dict | list | Quoted | None) and bool(text)


def _leaf(text: str) -> Any:
    if re.fullmatch(r"-?\d+", text):  # As for any other flag, 010 is ten.
        return int(text)
    if text.startswith("#") or not text.strip():
        return Quoted(text)
    try:
        is_text = isinstance(_load(text), str) and not yaml_text.is_in_quotes(text)
    except yaml.YAMLError:
        is_text = True
    return text if is_text else yaml_text.read_value(text)


def _with_leaf(branch: Any, path: list[str], value: Any, flag: str) -> Any:
    if not path:
        return value
    if isinstance(branch, list):
        raise ConfigurationError(f"{flag} reaches into the list {branch}. Give the whole list.")
    if isinstance(branch, Namespace):
        branch = branch.as_dict()
    entries: dict[Any, Any] = branch if isinstance(branch, dict) else {}
    if "class_path" in entries and path[0] not in _SPEC_KEYS:
        path = ["init_args", *path]
    is_index = re.fullmatch(r"-?\d+", path[0]) and any(type(key) is int for key in entries)
    key = int(path[0]) if is_index else path[0]
    return {**entries, key: _with_leaf(entries.get(key), path[1:], value, flag)}


def _members(hint: Any) -> tuple[Any, ...]:
    is_union = typing.get_origin(hint) in (typing.Union, UnionType)
    return typing.get_args(hint) if is_union else (hint,)


def _kinds(hint: Any) -> set[Any]:
    """The members of a union without their parameters, and `dict` or `list` for their likes."""
    kinds = (typing.get_origin(member) or member for member in _members(hint))
    return {{Mapping: dict, Sequence: list}.get(kind, kind) for kind in kinds}


def _takes_counts(hint: Any) -> bool:
    containers = (member for member in _members(hint) if _kinds(member) <= {dict, list, tuple})
    entries = (entry for container in containers for entry in typing.get_args(container))
    return bool(_kinds(hint) & {int, Any}) or any(map(_takes_counts, entries))


def _with_seals(value: Any, *, are_kwargs: bool = False) -> Any:
    if isinstance(value, list):
        return [_with_seals(entry) for entry in value]
    if not isinstance(value, dict):
        return value
    return {
        key: _Sealed(entry)
        if are_kwargs and isinstance(entry, Quoted)
        else _with_seals(entry, are_kwargs=key == "dict_kwargs")
        for key, entry in value.items()
    }


def _with_texts(value: Any, kind: type[str]) -> Any:
    """With this kind of `str` for each `Quoted` or `_Sealed`."""
    if isinstance(value, Namespace):
        for key, entry in list(value.items()):
            value[key] = _with_texts(entry, kind)
    elif type(value) is dict:
        return {key: _with_texts(entry, kind) for key, entry in value.items()}
    elif type(value) in (list, tuple, set):
        return type(value)(_with_texts(entry, kind) for entry in value)
    value = value.text if isinstance(value, _Sealed) else value
    return kind(value) if isinstance(value, Quoted) else value
