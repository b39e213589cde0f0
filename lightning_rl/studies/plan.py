"""Reading a study file into the points, seeds and measures that it asks for."""

import dataclasses
import itertools
import json
import math
import re
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from ruamel.yaml import YAML, MappingNode, Node

from lightning_rl._utils.config_files import dump, find_config, load_yaml, read_config, read_value
from lightning_rl._utils.sizes import LIMITS
from lightning_rl.errors import (
    ConfigurationError,
    require_between,
    require_choice,
    require_count,
    suggestion,
)
from lightning_rl.types import Array

Settings = dict[str, Any]
"""Values by the dotted names of the flags of `fit`."""
Scalars = Mapping[str, Sequence[Sequence[float]]]
"""Each logged scalar's (env step, value) pairs."""

_KEYS = (
    *("title", "config", "settings", "grid", "variants", "seeds"),
    *("measure", "curves", "x_scale", "across"),
)
_X_SCALES = ("linear", "log", "inverse_sqrt")
_SET_BY_THE_STUDY = {"seed_everything", "ckpt_path", "trainer.default_root_dir"}
_COLUMNS = {"seed", "status", "measure", "value", "scalar", "env_steps"}
_COLUMNS |= {"mean", "iqm", "trials", "diverged"}
_COST = re.compile("error|loss|drift|suboptimal|margin")


def _geometric_rate(values: Array) -> float:
    """The ratio from one value to the next, by least squares on the logarithms."""
    (places,) = np.nonzero(values > 0)
    if len(places) < 2:
        return math.nan
    return math.exp(np.polyfit(places, np.log(values[places]), 1)[0])


_REDUCTIONS: dict[str, Callable[[Array], Any]] = {
    "last": lambda values: values[-1],
    "mean": np.mean,
    "max": np.max,
    "min": np.min,
    "rate": _geometric_rate,
}


@dataclass(frozen=True)
class Measure:
    """One number from one scalar's curve, under `measure` in a study file.

    Args:
        scalar: A logged name. If it starts with `test/`, the trial tests `best.ckpt` at its end.
        points: First, keeps only the logged values in `[start, stop]`, as in a Python slice.
        distance_to: Then replaces each value by its distance to this number.
        reduce: Then combines them: `last`, `mean`, `max`, `min`, or `rate`, which is the fitted
            ratio from one value to the next.
        at_most: Then gives 1 if the result is at most this and else 0, so that the mean is a share.
        mode: Whether `max` or `min` is better; a diverged trial gets the other end. It is `min` by
            default with `distance_to`, or if the name holds `error`, `loss`, `drift`, `suboptimal`
            or `margin`.
    """

    scalar: str
    reduce: str = "last"
    points: Sequence[int | None] = (None, None)
    distance_to: float | None = None
    at_most: float | None = None
    mode: str = "auto"

    def __post_init__(self) -> None:
        require_choice("reduce", self.reduce, _REDUCTIONS)
        require_choice("mode", self.mode, ("auto", "max", "min"))
        ends = self.points if isinstance(self.points, list | tuple) else ()
        if len(ends) != 2 or not all(end is None or type(end) is int for end in ends):
            raise ConfigurationError(
                f"points must be [start, stop] as in a Python slice, but is {self.points!r}. The "
                "last five are [-5, null]."
            )
        for name, number in {"distance_to": self.distance_to, "at_most": self.at_most}.items():
            if number is not None:
                require_between(name, number, -math.inf, ends="()")

    @property
    def worst(self) -> float:
        """What a diverged trial scores, so that it ranks below all others."""
        is_cost = self.distance_to is not None or _COST.search(self.scalar)
        is_minimised = is_cost if self.mode == "auto" else self.mode == "min"
        return self._compared(math.inf if is_minimised else -math.inf)

    def of(self, scalars: Scalars) -> float:
        """NaN if the trial did not log enough to tell."""
        values = np.array([value for _, value in scalars.get(self.scalar, ())])[slice(*self.points)]
        if len(values) == 0:
            return math.nan
        if not np.isfinite(values[-1:] if self.reduce == "last" else values).all():
            return self.worst
        if self.distance_to is not None:
            values = abs(values - self.distance_to)
        return self._compared(float(_REDUCTIONS[self.reduce](values)))

    def _compared(self, number: float) -> float:
        is_plain = self.at_most is None or math.isnan(number)
        return number if is_plain else float(number <= (self.at_most or 0))


@dataclass(frozen=True, eq=False)
class Point:
    """One combination of the varied settings: a label on each axis."""

    labels: dict[str, str]
    settings: Settings

    def __str__(self) -> str:
        return ", ".join(f"{axis}={label}" for axis, label in self.labels.items())


@dataclass(frozen=True)
class Study:
    title: str
    configs: list[Path]
    config_contents: list[Settings]
    axes: list[str]
    points: list[Point]
    seeds: list[int]
    measures: dict[str, Measure]
    curves: list[str]
    x_scale: str
    across: str | None
    """The axis of games or tasks, over which the trials are also pooled."""
    flags: Sequence[str] = ()
    """Arguments of `fit` that come before those of each point."""

    @property
    def scalars(self) -> list[str]:
        return [*self.curves, *(measure.scalar for measure in self.measures.values())]

    def arguments(self, point: Point) -> list[str]:
        """Those of `fit`. One thread unless a setting says otherwise, whatever runs beside it."""
        flags = [f"--{key}={_flag_text(value)}" for key, value in point.settings.items()]
        return ["--threads=1", *(f"--config={path}" for path in self.configs), *self.flags, *flags]


def _flag_text(value: Any) -> str:
    is_plain_text = isinstance(value, str) and read_value(value) == value
    return value if is_plain_text else dump(value, inline=True)


def read_study(name: str, *, seeds: int | None = None, overrides: Settings | None = None) -> Study:
    """`seeds` replaces the file's, and `overrides` beat all its settings."""
    path = find_config(name, what="study")
    file = _mapping(f"The study {name}", read_config(path, _load_with_names_as_typed), _KEYS)
    file = {key: entry for key, entry in file.items() if entry is not None}
    for key in ("config", "measure"):
        if not file.get(key):
            raise ConfigurationError(f"{name} has no `{key}`. See studies/td_width for an example.")
    axes = _axes(file)
    given_seeds = file.get("seeds", 10) if seeds is None else seeds
    configs = [find_config(str(config), path.parent) for config in _as_list(file["config"])]
    return Study(
        title=str(file.get("title", path.stem)),
        configs=configs,
        config_contents=[read_config(config) for config in configs],
        axes=list(axes),
        seeds=_seeds(given_seeds, points=math.prod(map(len, axes.values()))),
        points=_points(axes, _mapping("settings", file.get("settings")), overrides or {}),
        measures={k: _measure(k, v) for k, v in _mapping("measure", file["measure"]).items()},
        curves=[str(scalar) for scalar in _as_list(file.get("curves", []))],
        x_scale=require_choice("x_scale", file.get("x_scale", "linear"), _X_SCALES),
        across=require_choice("across", file["across"], axes) if "across" in file else None,
    )


def _load_with_names_as_typed(text: str) -> Any:
    """Puts the names in quotes first, as YAML takes `1.10` for 1.1 and `010` for 10."""

    def entries(node: Node | None) -> list[tuple[Any, Any]]:
        return node.value if isinstance(node, MappingNode) else []

    top = {str(key.value): node for key, node in entries(YAML(typ="safe", pure=True).compose(text))}
    named = [top.get("variants"), top.get("measure"), *(v for _, v in entries(top.get("grid")))]
    names = [top.get("title"), *(key for node in named for key, _ in entries(node))]
    misread = (n for n in names if n and n.value and re.search(":(int|float|bool|null)$", n.tag))
    for end, name in sorted({(n.end_mark.index, n.value) for n in misread}, reverse=True):
        text = f"{text[: end - len(name)]}'{name}'{text[end:]}"
    return load_yaml(text)


def _axes(file: dict[str, Any]) -> dict[str, dict[str, Settings]]:
    grid = _mapping("grid", file.get("grid"))
    if clash := set(grid) & {*_COLUMNS, *(["variant"] if "variants" in file else [])}:
        raise ConfigurationError(f"{clash.pop()!r} names a column of the results. Rename the axis.")
    if "variants" in file:
        grid["variant"] = _mapping("variants", file["variants"])
    return {axis: _axis(axis, values) for axis, values in grid.items()}


def _axis(name: str, given: Any) -> dict[str, Settings]:
    """A list holds values of the setting `name`; a mapping gives each label its own settings."""
    if not given or not isinstance(given, list | dict):
        raise ConfigurationError(f"The axis {name} needs a list of values, but has {given!r}.")
    if isinstance(given, dict):
        labels = [str(key) for key in given]
        if name != "variant":  # Other programs read 1000 as a number, but not 1_000.
            labels = [k.replace("_", "") if re.fullmatch(r"-?\d[\d_.]*", k) else k for k in labels]
        layers = [_mapping(f"{name}: {key}", each) for key, each in given.items()]
    else:
        labels = [v if isinstance(v, str) else json.dumps(v, ensure_ascii=False) for v in given]
        layers = [{name: value} for value in given]
    ((commonest, count),) = Counter(labels).most_common(1)
    if count > 1:
        raise ConfigurationError(f"The study has {name}={commonest} twice. Keep one.")
    return dict(zip(labels, layers, strict=True))


def _points(axes: dict[str, dict[str, Settings]], common: Settings, fixed: Settings) -> list[Point]:
    points = []
    for choices in itertools.product(*(axis.items() for axis in axes.values())):
        if varied := set(fixed) & {key for _, each in choices for key in each}:
            raise ConfigurationError(f"The study varies {varied.pop()}, so --set cannot fix it.")
        settings: Settings = {}
        for layer in (common, *(each for _, each in choices), fixed):
            # Flags apply in order, so one that is given again must move to the end.
            settings = {key: value for key, value in settings.items() if key not in layer} | layer
        if taken := set(settings) & _SET_BY_THE_STUDY:
            raise ConfigurationError(f"The study sets {taken.pop()} for each trial. Remove it.")
        labels = dict(zip(axes, (label for label, _ in choices), strict=True))
        points.append(Point(labels, settings))
    return points


def _seeds(given: Any, *, points: int) -> list[int]:
    """Counts the trials before anything is made for each of them."""
    listed = given if isinstance(given, list) else []
    seeds = dict.fromkeys(
        require_count("Each seed", seed, minimum=0, maximum=2**32 - 1) for seed in listed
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
    if not isinstance(fields.get("scalar"), str):
        raise ConfigurationError(f"The measure {name} needs a `scalar`, such as val/return.")
    return Measure(**fields)


def _mapping(what: str, given: Any, keys: Iterable[str] | None = None) -> dict[str, Any]:
    if not isinstance(given, dict | None):
        raise ConfigurationError(f"{what} must hold `key: value` lines, but is {given!r}.")
    mapping = {str(key): value for key, value in (given or {}).items()}
    for key in mapping:
        if keys is not None and key not in keys:
            fix = suggestion(key, keys) or f" Its keys are {', '.join(keys)}."
            raise ConfigurationError(f"{what} has no key {key!r}.{fix}")
    return mapping


def _as_list(given: Any) -> list[Any]:
    return given if isinstance(given, list) else [given]
