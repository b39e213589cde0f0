"""Reading a study file into the trials that it asks for."""

import dataclasses
import functools
import itertools
import math
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from lightning_rl._utils.config_files import find_config, read_config, reading
from lightning_rl._utils.sizes import LIMITS
from lightning_rl._utils.yaml_text import load_as_typed, read_value, values_of, write_value
from lightning_rl.errors import ConfigurationError, require_choice, require_count, suggestion
from lightning_rl.studies.labels import Label, label_of_name, labels_of_values
from lightning_rl.studies.measures import Measure

Settings = dict[str, Any]
"""Values by the dotted names of the flags of `fit`."""

_KEYS = (
    *("title", "config", "settings", "grid", "variants", "seeds"),
    *("measure", "curves", "x_scale", "across"),
)
_SET_BY_THE_STUDY = ("seed_everything", "ckpt_path", "trainer.default_root_dir")
_COLUMNS = ("seed", "status", "measure", "value", "scalar", "env_steps", "mean", "iqm", "trials")
_LARGEST_SEED = 2**32 - 1


@dataclass(frozen=True, eq=False)
class Point:
    """One combination of the varied settings: a label on each axis."""

    labels: dict[str, Label]
    settings: Settings

    def __str__(self) -> str:
        return ", ".join(f"{axis}={label}" for axis, label in self.labels.items())


@dataclass(frozen=True)
class Study:
    path: Path
    title: str
    configs: list[Path]
    axes: list[str]
    points: list[Point]
    seeds: list[int]
    measures: dict[str, Measure]
    curves: list[str]
    x_scale: str
    across: str | None = None
    """The axis of games or tasks, over which the trials are also pooled."""

    @property
    def scalars(self) -> list[str]:
        return [*self.curves, *(measure.scalar for measure in self.measures.values())]

    @functools.cached_property
    def config_contents(self) -> list[dict[str, Any]]:
        return [read_config(path) for path in self.configs]

    def arguments(self, point: Point) -> list[str]:
        """Those of `fit`. One thread unless a setting says otherwise, whatever runs beside it."""
        configs = [f"--config={path}" for path in self.configs]
        return ["--threads=1", *configs, *itertools.starmap(flag, point.settings.items())]


def flag(key: str, value: Any) -> str:
    return f"--{key}={write_value(value)}"


def read_study(name: str, *, seeds: int | None = None, overrides: Settings | None = None) -> Study:
    """`seeds` replaces the file's, and `overrides` beat all its settings."""
    path = find_config(name, what="study")
    # Names stay as they were typed, and only settings take the values that YAML gives them.
    file = _mapping(f"The study {name}", read_config(path, load_as_typed), _KEYS)
    file = {key: entry for key, entry in file.items() if not _is_null(entry)}
    for key in ("config", "measure"):
        if not file.get(key):
            raise ConfigurationError(f"{name} has no `{key}`. See studies/td_width for an example.")
    with reading(path):
        axes = _axes(file)
        seeds_given = _numbers(file.get("seeds", 10)) if seeds is None else seeds
        seed_list = _seeds(seeds_given, points=math.prod(map(len, axes.values())))
        measures = _mapping("measure", file["measure"])
        return Study(
            path=path,
            title=str(file.get("title", path.stem)),
            configs=[find_config(str(config), path.parent) for config in _as_list(file["config"])],
            axes=list(axes),
            points=_points(axes, _settings("settings", file.get("settings")), overrides or {}),
            seeds=seed_list,
            measures={str(name): _measure(name, given) for name, given in measures.items()},
            curves=[str(scalar) for scalar in _as_list(file.get("curves", []))],
            x_scale=require_choice(
                "x_scale", file.get("x_scale", "linear"), ("linear", "log", "inverse_sqrt")
            ),
            across=require_choice("across", str(file["across"]), axes)
            if "across" in file
            else None,
        )


def _axes(file: dict[str, Any]) -> dict[str, list[tuple[Label, Settings]]]:
    grid = _mapping("grid", file.get("grid", {}))
    if clash := set(grid) & {*_COLUMNS, *(["variant"] if "variants" in file else [])}:
        raise ConfigurationError(f"{clash.pop()!r} names a column of the results. Rename the axis.")
    if "variants" in file:
        grid["variant"] = _mapping("variants", file["variants"])
    return {str(axis): _axis(str(axis), values) for axis, values in grid.items()}


def _axis(name: str, given: Any) -> list[tuple[Label, Settings]]:
    """A list holds values of the setting `name`; a mapping gives each label its own settings."""
    if not given or not isinstance(given, list | Mapping):
        raise ConfigurationError(
            f"The axis {name} needs a list of values, but has {values_of(given)!r}."
        )
    if isinstance(given, Mapping):
        labels = [label_of_name(key, is_exact=name == "variant") for key in given]
        layers = [_settings(f"{name}: {key}", each) for key, each in given.items()]
    else:
        labels = labels_of_values(values := values_of(given))
        layers = [{name: value} for value in values]
    ((commonest, count),) = Counter(map(str, labels)).most_common(1)
    if count > 1:
        raise ConfigurationError(f"The study has {name}={commonest} twice. Keep one.")
    return list(zip(labels, layers, strict=True))


def _settings(what: str, given: Any) -> Settings:
    settings = _mapping(what, {} if _is_null(given) else given)
    return {str(key): values_of(value) for key, value in settings.items()}


def _points(
    axes: dict[str, list[tuple[Label, Settings]]], common: Settings, overrides: Settings
) -> list[Point]:
    points = []
    for choices in itertools.product(*axes.values()):
        if varied := set(overrides) & {key for _, each in choices for key in each}:
            raise ConfigurationError(f"The study varies {varied.pop()}, so --set cannot fix it.")
        settings: Settings = {}
        for layer in (common, *(each for _, each in choices), overrides):
            # Flags apply in order, so one that is given again must move to the end.
            settings = {key: value for key, value in settings.items() if key not in layer} | layer
        if taken := set(settings) & set(_SET_BY_THE_STUDY):
            raise ConfigurationError(f"The study sets {taken.pop()} for each trial. Remove it.")
        labels = dict(zip(axes, (label for label, _ in choices), strict=True))
        points.append(Point(labels, settings))
    return points


def _seeds(given: Any, *, points: int) -> list[int]:
    """Counts the trials before anything is made for each of them."""
    listed = given if isinstance(given, list) else []
    seeds = dict.fromkeys(
        require_count("Each seed", seed, minimum=0, maximum=_LARGEST_SEED) for seed in listed
    )
    count = len(seeds) or require_count("seeds", given)
    if count * points > LIMITS["trials"]:
        raise ConfigurationError(
            f"The study has {count * points:,} trials, from {points:,} point(s) and {count:,} "
            f"seed(s). Keep it to {LIMITS['trials']:,}."
        )
    return list(seeds or range(count))


def _measure(name: str, given: Any) -> Measure:
    keys = [field.name for field in dataclasses.fields(Measure)]
    given = {"scalar": given} if isinstance(given, str) else given
    fields = _mapping(f"The measure {name}", given, keys)
    if _is_null(fields.get("scalar")):
        raise ConfigurationError(f"The measure {name} needs a `scalar`, such as val/return.")
    options = {key: _numbers(entry) for key, entry in fields.items() if key != "scalar"}
    return Measure(str(fields["scalar"]), **options)


def _numbers(given: Any) -> Any:
    """For an entry that is never meant as text, so that a number may stand in quotes."""
    if isinstance(given, list):
        return [_numbers(entry) for entry in given]
    return read_value(str(given)) if isinstance(given, str) else values_of(given)


def _is_null(given: Any) -> bool:
    return not isinstance(given, list | dict) and values_of(given) is None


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
