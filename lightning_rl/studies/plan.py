"""Reading a study file into the trials that it asks for."""

import dataclasses
import itertools
import json
import math
import re
import zlib
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from lightning_rl._base.config_files import find_config, read_config
from lightning_rl.errors import ConfigurationError, require_choice, require_count, suggestion
from lightning_rl.studies.measures import Measure

Settings = dict[str, Any]
"""Values by the dotted names of the flags of `fit`."""

_KEYS = ("title", "config", "settings", "grid", "variants", "seeds", "measure", "curves", "x_scale")
_SET_BY_THE_STUDY = ("seed_everything", "ckpt_path", "trainer.default_root_dir")
_COLUMNS = ("seed", "status", "measure", "value", "scalar", "env_steps", "mean", "iqm", "trials")
_MOST_TRIALS = 100_000
_LONGEST_FOLDER_NAME = 80


@dataclass(frozen=True)
class Point:
    """One combination of the varied settings: a label on each axis."""

    labels: dict[str, Any]
    settings: Settings

    @property
    def folder_name(self) -> str:
        words = [f"{axis.rpartition('.')[2]}={label}" for axis, label in self.labels.items()]
        name = re.sub(r"[^\w=,.+-]+", "_", ",".join(words)) or "base"
        if len(name) > _LONGEST_FOLDER_NAME:
            return f"{name[:_LONGEST_FOLDER_NAME]}-{zlib.crc32(name.encode()):08x}"
        return name


@dataclass(frozen=True)
class Study:
    title: str
    configs: list[Path]
    axes: list[str]
    points: list[Point]
    seeds: list[int]
    measures: dict[str, Measure]
    curves: list[str]
    x_scale: str

    @property
    def scalars(self) -> list[str]:
        return [*self.curves, *(measure.scalar for measure in self.measures.values())]

    def arguments(self, point: Point) -> list[str]:
        """Those of `fit`. One thread unless a setting says otherwise, whatever runs beside it."""
        texts = {
            key: value if isinstance(value, str) else json.dumps(value, default=str)
            for key, value in point.settings.items()
        }
        configs = [f"--config={path}" for path in self.configs]
        return ["--threads=1", *configs, *(f"--{key}={text}" for key, text in texts.items())]


def read_study(name: str, *, seeds: int | None = None, overrides: Settings | None = None) -> Study:
    """`seeds` replaces the file's, and `overrides` beat all its settings."""
    path = find_config(name)
    file = _mapping(f"The study {name}", read_config(path), _KEYS)
    for key in ("config", "measure"):
        if not file.get(key):
            raise ConfigurationError(f"{name} has no `{key}`. See studies/td_width for an example.")
    grid = _mapping("grid", file.get("grid", {}))
    if "variants" in file:
        grid = {**grid, "variant": _mapping("variants", file["variants"])}
    if clash := set(grid) & set(_COLUMNS):
        raise ConfigurationError(f"{clash.pop()!r} names a column of the results. Rename the axis.")
    axes = {axis: _axis(axis, values) for axis, values in grid.items()}
    seed_list = _seeds(file.get("seeds", 10) if seeds is None else seeds)
    if (count := len(seed_list) * math.prod(map(len, axes.values()))) > _MOST_TRIALS:
        raise ConfigurationError(f"The study has {count:,} trials. Keep it to {_MOST_TRIALS:,}.")
    common = _mapping("settings", file.get("settings", {}))
    configs = [str(config) for config in _as_list(file["config"])]
    measures = _mapping("measure", file["measure"])
    return Study(
        title=str(file.get("title", path.stem)),
        configs=[
            find_config(path.parent / c if (path.parent / c).is_file() else c) for c in configs
        ],
        axes=list(axes),
        points=_points(axes, common, overrides or {}),
        seeds=seed_list,
        measures={name: _measure(name, given) for name, given in measures.items()},
        curves=[str(scalar) for scalar in _as_list(file.get("curves", []))],
        x_scale=require_choice(
            "x_scale", file.get("x_scale", "linear"), ("linear", "log", "inverse_sqrt")
        ),
    )


def _axis(name: str, values: Any) -> list[tuple[Any, Settings]]:
    """A list holds values of the setting `name`; a mapping gives each label its own settings."""
    if not values or not isinstance(values, list | Mapping):
        raise ConfigurationError(f"The axis {name} needs a list of values, but has {values!r}.")
    if isinstance(values, Mapping):
        return [(label, _mapping(f"{name}: {label}", each or {})) for label, each in values.items()]
    return [(v if type(v) in (int, float, str) else json.dumps(v), {name: v}) for v in values]


def _points(
    axes: dict[str, list[tuple[Any, Settings]]], common: Settings, overrides: Settings
) -> list[Point]:
    points: dict[str, Point] = {}
    for choices in itertools.product(*axes.values()):
        if varied := set(overrides) & {key for _, each in choices for key in each}:
            raise ConfigurationError(f"The study varies {varied.pop()}, so --set cannot fix it.")
        settings: Settings = {}
        for layer in (common, *(each for _, each in choices), overrides):
            # Flags apply in order, so one that is given again must move to the end.
            settings = {key: value for key, value in settings.items() if key not in layer} | layer
        if taken := set(settings) & set(_SET_BY_THE_STUDY):
            raise ConfigurationError(f"The study sets {taken.pop()} for each trial. Remove it.")
        point = Point(dict(zip(axes, (label for label, _ in choices), strict=True)), settings)
        if points.setdefault(point.folder_name.lower(), point) is not point:
            raise ConfigurationError(f"The study has {point.folder_name} twice. Keep one.")
    return list(points.values())


def _seeds(given: Any) -> list[int]:
    if isinstance(given, list) and given:
        return list(dict.fromkeys(require_count("Each seed", seed, minimum=0) for seed in given))
    return list(range(min(require_count("seeds", given), _MOST_TRIALS + 1)))


def _measure(name: str, given: Any) -> Measure:
    keys = [field.name for field in dataclasses.fields(Measure)]
    given = {"scalar": given} if type(given) is str else given
    fields = _mapping(f"The measure {name}", given, keys)
    if "scalar" not in fields:
        raise ConfigurationError(f"The measure {name} needs a `scalar`, such as val/return.")
    return Measure(**fields)


def _mapping(what: str, given: Any, keys: Iterable[str] | None = None) -> dict[str, Any]:
    if not isinstance(given, Mapping):
        raise ConfigurationError(f"{what} must hold `key: value` lines, but is {given!r}.")
    for key in given:
        if keys is not None and key not in keys:
            mend = suggestion(str(key), keys) or f" Its keys are {', '.join(keys)}."
            raise ConfigurationError(f"{what} has no key {key!r}.{mend}")
    return dict(given)


def _as_list(given: Any) -> list[Any]:
    return given if isinstance(given, list) else [given]
