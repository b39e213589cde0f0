"""From a trial's logged scalars to the numbers that a study compares."""

import logging
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from lightning_rl.errors import ConfigurationError, require_between, require_choice, suggestion
from lightning_rl.types import Array

Scalars = Mapping[str, Sequence[Sequence[float]]]
"""Each scalar's (env step, value) pairs."""


def read_scalars(folder: Path) -> Scalars:
    logging.getLogger("tensorboard").setLevel(logging.ERROR)  # It reports each resume as a fault.
    events = EventAccumulator(str(folder), size_guidance={"scalars": 0}).Reload()
    # A resumed run may log again at the very step that it was saved at.
    return {
        tag: sorted({event.step: event.value for event in events.Scalars(tag)}.items())
        for tag in events.Tags()["scalars"]
    }


def are_scalars(given: Any) -> bool:
    """Whether what a JSON file gave has the form of `Scalars`."""
    return isinstance(given, dict) and all(
        isinstance(pair, list) and len(pair) == 2 and {*map(type, pair)} <= {int, float}
        for curve in given.values()
        for pair in (curve if isinstance(curve, list) else [None])
    )


def geometric_rate(values: Array) -> float:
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
    "rate": geometric_rate,
}


@dataclass(frozen=True)
class Measure:
    """One number from one scalar's curve. The fields are the keys of a measure in a study file."""

    scalar: str
    reduce: str = "last"
    points: Sequence[int | None] = (None, None)
    distance_to: float | None = None
    at_most: float | None = None

    def __post_init__(self) -> None:
        require_choice("reduce", self.reduce, _REDUCTIONS)
        ends = self.points if isinstance(self.points, list | tuple) else ()
        if len(ends) != 2 or not all(end is None or type(end) is int for end in ends):
            raise ConfigurationError(
                f"points must be [start, stop] as in a Python slice, but is {self.points!r}. The "
                "last five are [-5, null]."
            )
        for name in ("distance_to", "at_most"):
            if (number := getattr(self, name)) is not None:
                require_between(name, number, -math.inf, ends="()")

    def of(self, scalars: Scalars) -> float:
        """NaN if the trial did not log enough to tell."""
        values = np.array([value for _, value in scalars.get(self.scalar, ())])[slice(*self.points)]
        if len(values) == 0:
            return math.nan
        if self.distance_to is not None:
            values = abs(values - self.distance_to)
        number = float(_REDUCTIONS[self.reduce](values))
        if self.at_most is None or math.isnan(number):
            return number
        return float(number <= self.at_most)


def require_logged(wanted: Sequence[str], trials: Sequence[Scalars]) -> None:
    logged = sorted({name for scalars in trials for name in scalars})
    for name in wanted:
        if trials and name not in logged:
            raise ConfigurationError(
                f"No trial logged {name!r}.{suggestion(name, logged)} Mend the study file and run "
                f"it again; the finished trials are kept. They log {', '.join(logged)}."
            )
