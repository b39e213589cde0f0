"""Finding and reading config files."""

import re
from pathlib import Path
from typing import Any

import yaml
from bs4 import UnicodeDammit

from lightning_rl.errors import ConfigurationError, suggestion

_PACKAGE = Path(__file__).parents[1]
_SCIENTIFIC = re.compile(r"^[-+]?(\d[\d_]*\.?\d*|\.\d+)[eE][-+]?\d+$")


def shipped_configs() -> dict[str, Path]:
    """Each shipped config by name. A wheel has them inside the package, a checkout beside it."""
    root = _PACKAGE / "configs" if (_PACKAGE / "configs").is_dir() else _PACKAGE.parent / "configs"
    return {p.relative_to(root).with_suffix("").as_posix(): p for p in sorted(root.rglob("*.yaml"))}


def find_config(name: str | Path) -> Path:
    """The file at this path, or else the shipped config of this name."""
    if (path := Path(name).expanduser()).is_file() or path.is_fifo():
        return path.absolute()
    shipped = shipped_configs()
    if (short := str(name).removeprefix("configs/").removesuffix(".yaml")) in shipped:
        return shipped[short]
    raise ConfigurationError(
        f"{name} is neither a file nor a shipped config.{suggestion(short, shipped)} "
        f"The shipped ones are: {', '.join(shipped)}."
    )


def read_config(path: Path) -> dict[str, Any]:
    """The settings in a YAML file, in whichever encoding an editor saved it."""
    try:
        text = UnicodeDammit(path.read_bytes(), user_encodings=["utf-8", "cp1252"]).unicode_markup
        settings = yaml.load(text or "", _Loader)
    except (yaml.YAMLError, OSError) as error:
        problem = str(error).replace('in "<unicode string>", ', "at ")
        raise ConfigurationError(f"{path} cannot be read as YAML: {problem}") from None
    if settings is not None and not isinstance(settings, dict):
        raise ConfigurationError(f"{path} must hold `key: value` lines, as dqn/cartpole does.")
    return settings or {}


def read_value(text: str) -> Any:
    """What `text` would mean as a value in a config file."""
    try:
        return yaml.load(text, _Loader)
    except yaml.YAMLError:
        return text


def scientific_number(text: str) -> int | float | None:
    """`1e5` as an int, so that it can be a count; `1e-4` as a float; `None` for other text."""
    if not _SCIENTIFIC.match(text):
        return None
    number = float(text.replace("_", ""))
    return int(number) if number.is_integer() and abs(number) < 2**63 else number


class _Loader(yaml.SafeLoader):
    """Reads `1e5` as a number, and refuses a key given twice where YAML would take the last."""

    def construct_object(self, node: yaml.Node, deep: bool = False) -> Any:
        is_unquoted = isinstance(node, yaml.ScalarNode) and node.style is None
        number = scientific_number(node.value) if is_unquoted else None
        return super().construct_object(node, deep) if number is None else number

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        lines: dict[str, int] = {}
        for key, _ in node.value:
            line = key.start_mark.line + 1
            if isinstance(key, yaml.ScalarNode) and key.value != "<<":
                if key.value in lines:
                    raise yaml.YAMLError(
                        f"the key {key.value!r} is given twice, on lines {lines[key.value]} and "
                        f"{line}. Keep one."
                    )
                lines[key.value] = line
        return super().construct_mapping(node, deep)
