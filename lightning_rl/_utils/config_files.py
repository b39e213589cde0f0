"""Finding, reading and writing config files, which are YAML 1.2."""

import contextlib
import io
import itertools
import json
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import charset_normalizer
from ruamel.yaml import YAML, SafeConstructor, SafeRepresenter, ScalarNode, YAMLError

from lightning_rl._utils import files
from lightning_rl.errors import ConfigurationError, suggestion

SPEC_KEYS = ("class_path", "init_args", "dict_kwargs")
_PACKAGE = Path(__file__).parents[1]
_MOST_PIECES = 1_000_000
_ENCODINGS = ["utf_8", "utf_16", "cp1252"]
# Editors and web pages put tabs and no-break spaces around a key, and at the end of a line.
_BLANKS = re.compile(r"[ \t\xa0]+(?=#|\r?$)|^[ \xa0-]*(\w+:[ \t\xa0]*)?", re.MULTILINE)


def shipped_configs() -> dict[str, Path]:
    """Each shipped config by name. A wheel has them inside the package, a checkout beside it."""
    root = _PACKAGE / "configs" if (_PACKAGE / "configs").is_dir() else _PACKAGE.parent / "configs"
    return {p.relative_to(root).with_suffix("").as_posix(): p for p in sorted(root.rglob("*.yaml"))}


def find_config(name: str | Path, beside: Path | None = None, *, what: str = "config") -> Path:
    """The shipped config of this bare name, or else the file, first in the folder `beside`."""
    shipped = shipped_configs()
    if isinstance(name, str) and name in shipped:  # A config runs code, so no file may pose as one.
        return shipped[name]
    given = files.local_path(name, f"The {what}")
    for path in (given,) if beside is None else (beside / given, given):
        with contextlib.suppress(OSError):
            if path.is_file() or path.is_fifo():
                return path.absolute()
    if (short := str(name).removeprefix("configs/").removesuffix(".yaml")) in shipped:
        return shipped[short]
    raise ConfigurationError(
        f"{name} is neither a file nor a shipped config.{suggestion(short, shipped)} "
        f"The shipped ones are: {', '.join(shipped)}."
    )


def read_config(path: Path, load: Callable[[str], Any] | None = None) -> dict[str, Any]:
    """The settings in a YAML file, in whichever encoding an editor saved it."""
    try:
        content = path.read_bytes()
        found = charset_normalizer.from_bytes(content, cp_isolation=_ENCODINGS, threshold=10).best()
        if found is None:
            raise YAMLError("it is not text. Save it as UTF-8.")
        text = _BLANKS.sub(lambda blanks: re.sub(r"\s", " ", blanks[0]), str(found))
        settings = (load or load_yaml)(text)
    except (YAMLError, OSError, RecursionError, ValueError) as error:
        problem = " ".join(str(error).replace('in "<unicode string>",', "at").split())
        raise ConfigurationError(f"{path} cannot be read as YAML: {problem}") from None
    if settings is not None and not isinstance(settings, dict):
        raise ConfigurationError(f"{path} must hold `key: value` lines, as dqn/cartpole does.")
    return settings or {}


def read_value(text: str) -> Any:
    """What the text of a flag would mean as a value in a config file, or else that text."""
    try:
        value = load_yaml(text)
    except (YAMLError, ValueError):
        return text
    is_enclosed = text.lstrip().startswith(("{", "[", "'", '"'))
    is_scalar = isinstance(value, int | float) or text.strip() in ("null", "~")
    return value if is_enclosed or is_scalar else text


def load_yaml(text: str) -> Any:
    value = _yaml().load(text)
    if "*" in text:  # Aliases can make a few lines endless. The encoder refuses a circle.
        pieces = json.JSONEncoder(skipkeys=True, default=str).iterencode(value)
        if next(itertools.islice(pieces, _MOST_PIECES, None), None) is not None:
            raise YAMLError("it holds too many values. Remove some aliases.")
    return value


def dump(value: Any, *, inline: bool = False) -> str:
    """As the text of a file, or `inline` as that of a flag."""
    writer, text = _yaml(), io.StringIO()
    writer.default_flow_style, writer.width = inline, 10**9
    is_wrapped = inline and not isinstance(value, dict)  # A lone scalar would get an end marker.
    writer.dump([value] if is_wrapped else value, text)
    written = text.getvalue().strip() if inline else text.getvalue()
    return written[1:-1] if is_wrapped else written


def leaves(value: Any, key: str = "") -> Iterator[tuple[str, Any]]:
    """Each value in nested settings, by its key."""
    if isinstance(value, dict):
        for name, entry in value.items():
            yield from leaves(entry, f"{key}.{name}")
    elif isinstance(value, list) and value:
        for entry in value:
            yield from leaves(entry, key)
    else:
        yield ".".join(word for word in key.split(".")[1:] if word not in SPEC_KEYS), value


def _yaml() -> YAML:
    made = YAML(typ="safe", pure=True)
    made.Constructor, made.Representer = _Constructor, _Representer
    made.sort_base_mapping_type_on_output = False  # type: ignore[assignment]
    return made


class _Constructor(SafeConstructor):
    def number(self, node: ScalarNode) -> float:
        """`1e5` is an int, so that it can be a count."""
        value = self.construct_yaml_float(node)
        is_count = "e" in node.value.lower() and value.is_integer() and abs(value) < 1e16
        return int(value) if is_count else value

    def check_mapping_key(self, node: Any, key_node: Any, mapping: Any, key: Any, _: Any) -> bool:
        if key in mapping:
            line = key_node.start_mark.line + 1
            raise YAMLError(f"the key {key!r} is given twice, again on line {line}. Keep one.")
        return True


class _Representer(SafeRepresenter):
    def ignore_aliases(self, data: Any) -> bool:
        return True


_Constructor.add_constructor("tag:yaml.org,2002:float", _Constructor.number)
# A checkpoint cannot hold a date.
_Constructor.add_constructor("tag:yaml.org,2002:timestamp", _Constructor.construct_yaml_str)
_Constructor.add_constructor("tag:yaml.org,2002:value", _Constructor.construct_yaml_str)
