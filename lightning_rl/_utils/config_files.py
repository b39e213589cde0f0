"""Finding and reading config files."""

import contextlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import yaml

from lightning_rl._utils import files, yaml_text
from lightning_rl.errors import ConfigurationError, suggestion

_PACKAGE = Path(__file__).parents[1]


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


def read_config(path: Path, load: Callable[[str], Any] = yaml_text.load) -> dict[str, Any]:
    """The settings in a YAML file."""
    with reading(path):
        settings = load(files.read_text(path))
    if settings is not None and not isinstance(settings, dict):
        raise ConfigurationError(f"{path} must hold `key: value` lines, as dqn/cartpole does.")
    return settings or {}


@contextlib.contextmanager
def reading(path: Path) -> Iterator[None]:
    """Turns a fault in the YAML into a message that names its file."""
    try:
        yield
    except (yaml.YAMLError, OSError, RecursionError) as error:
        problem = str(error).replace('in "<unicode string>", ', "at ")
        raise ConfigurationError(f"{path} cannot be read as YAML: {problem}") from None
