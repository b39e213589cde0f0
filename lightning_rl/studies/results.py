"""A study's finished trials, grouped as its tables and its figure need them."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from lightning_rl.studies import statistics
from lightning_rl.studies.measures import Scalars, require_logged
from lightning_rl.studies.plan import Point, Study
from lightning_rl.studies.trials import Trial
from lightning_rl.types import Array


class Results:
    def __init__(self, study: Study, trials: Sequence[Trial]) -> None:
        self.study = study
        self._trials: dict[str, list[tuple[Trial, Scalars | None]]] = {}
        for trial in trials:
            self._trials.setdefault(trial.point.folder_name, []).append((trial, trial.scalars()))
        require_logged(study.scalars, [s for point in study.points for s in self.logged(point)])

    def trials(self, point: Point) -> list[tuple[Trial, Scalars | None]]:
        """Each trial with what it logged, or with `None` if it has not finished."""
        return self._trials[point.folder_name]

    def logged(self, point: Point) -> list[Scalars]:
        return [scalars for _, scalars in self.trials(point) if scalars is not None]

    def values(self, point: Point, measure: str) -> Array:
        values = np.array([self.study.measures[measure].of(s) for s in self.logged(point)])
        return values[np.isfinite(values)]

    @property
    def series(self) -> dict[str, list[Point]]:
        """The points that differ on the first axis only, by their labels on the others."""
        series: dict[str, list[Point]] = {}
        for point in self.study.points:
            series.setdefault(describe(point, self.study.axes[1:]), []).append(point)
        return series

    def x(self, points: Sequence[Point]) -> Array | None:
        """The labels on the first axis, if they are numbers that its scale can show."""
        labels: list[Any] = [next(iter(point.labels.values()), None) for point in points]
        if not all(type(label) in (int, float) for label in labels):
            return None
        x = np.array(labels, float)
        if self.study.x_scale != "linear" and x.min() <= 0:
            return None
        return x**-0.5 if self.study.x_scale == "inverse_sqrt" else x

    def slope(self, points: Sequence[Point], measure: str) -> statistics.Estimate:
        """Of the measure against the first axis; on a log scale, of the logarithms of both."""
        if (x := self.x(points)) is None:
            return statistics.Estimate(math.nan)
        is_log = self.study.x_scale == "log"
        samples = [self.values(point, measure) for point in points]
        return statistics.slope(np.log(x) if is_log else x, samples, log_y=is_log)


def describe(point: Point, axes: Sequence[str]) -> str:
    return ", ".join(
        str(point.labels[axis]) if axis == "variant" else f"{short(axis)} = {point.labels[axis]}"
        for axis in axes
    )


def short(name: str) -> str:
    """A setting's or a measure's name for a reader."""
    return name.rpartition(".")[2].replace("_", " ")
