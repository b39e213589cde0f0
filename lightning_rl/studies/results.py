"""A study's finished trials, grouped as its tables and its figure need them."""

import math
import re
from collections.abc import Iterator, Sequence

import numpy as np

from lightning_rl.studies import statistics
from lightning_rl.studies.labels import Label
from lightning_rl.studies.measures import Scalars, require_logged
from lightning_rl.studies.plan import Point, Study
from lightning_rl.studies.trials import Trial
from lightning_rl.types import Array


class Results:
    def __init__(self, study: Study, trials: Sequence[Trial]) -> None:
        self.study = study
        self._trials: dict[Point, list[tuple[Trial, Scalars | None]]] = {}
        for trial in trials:
            self._trials.setdefault(trial.point, []).append((trial, trial.scalars()))
        require_logged(study.scalars, [s for point in study.points for s in self.logged(point)])

    def trials(self, point: Point) -> list[tuple[Trial, Scalars | None]]:
        """Each trial with what it logged, or with `None` if it has not finished."""
        return self._trials[point]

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

    def pooled(self, measure: str) -> Iterator[tuple[list[Label], int, statistics.Estimate]]:
        """Across that axis, for each point of the others: its labels, its trials and their IQM."""
        groups: dict[tuple[str, ...], tuple[list[Label], list[Array]]] = {}
        for point in self.study.points:
            labels = [label for axis, label in point.labels.items() if axis != self.study.across]
            group = groups.setdefault(tuple(map(str, labels)), (labels, []))
            group[1].append(self.values(point, measure))
        for labels, samples in groups.values():
            yield labels, sum(map(len, samples)), statistics.pooled_interquartile_mean(samples)

    def first_labels(self, points: Sequence[Point]) -> list[Label]:
        return [next(iter(point.labels.values()), Label("", None)) for point in points]

    def x(self, points: Sequence[Point]) -> Array | None:
        """The labels on the first axis, if they are distinct numbers that its scale can show."""
        numbers = [label.number for label in self.first_labels(points)]
        if None in numbers or len(set(numbers)) < len(points):
            return None
        x = np.array(numbers)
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
    last_word = re.sub(r"^([a-z_]\w*\.)+(?=[A-Za-z_])", "", name)
    return re.sub(r"(?<=\w)_(?=\w)", " ", last_word)
