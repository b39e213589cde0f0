"""Estimates over seeds, each with a 95% percentile-bootstrap interval."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
from scipy import stats

from lightning_rl.types import Array

_RESAMPLES = 2000


class Estimate(NamedTuple):
    """The interval is NaN where there is a single seed, and so is the value where there is none."""

    value: float
    low: float = math.nan
    high: float = math.nan

    def __str__(self) -> str:
        if math.isnan(self.value):
            return "none"
        interval = "" if math.isnan(self.low) else f" [{self.low:.3g}, {self.high:.3g}]"
        return f"{self.value:.3g}{interval}"


def mean(values: Array) -> Estimate:
    return _estimate([values], np.mean)


def interquartile_mean(values: Array) -> Estimate:
    return _estimate([values], lambda sample, axis: stats.trim_mean(sample, 0.25, axis=axis))


def pooled_interquartile_mean(samples: Sequence[Array]) -> Estimate:
    """Over the trials of all tasks, whose seeds are resampled apart (Agarwal et al. 2021)."""

    def pooled(*resampled: Array, axis: int) -> Array:
        return stats.trim_mean(np.concatenate(resampled, axis), 0.25, axis=axis)

    return _estimate(samples, pooled)


def slope(x: Array, samples: Sequence[Array], *, log_y: bool) -> Estimate:
    """Of the least-squares line through each x's mean. The seeds of each x are resampled apart."""
    if len(set(x.tolist())) < 2 or (log_y and any((sample <= 0).any() for sample in samples)):
        return Estimate(math.nan)
    weights = (x - x.mean()) / ((x - x.mean()) ** 2).sum()

    def fit(*resampled: Array, axis: int) -> Array:
        means = np.stack([sample.mean(axis) for sample in resampled], axis=-1)
        return (np.log(means) if log_y else means) @ weights

    return _estimate(samples, fit)


def _estimate(samples: Sequence[Array], statistic: Callable[..., Array]) -> Estimate:
    if (fewest := min(map(len, samples))) == 0:
        return Estimate(math.nan)
    value = float(statistic(*samples, axis=-1))
    if fewest == 1:
        return Estimate(value)
    options = {"n_resamples": _RESAMPLES, "vectorized": True, "method": "percentile"}
    result = stats.bootstrap(samples, statistic, **options, rng=np.random.default_rng(0))
    return Estimate(value, *map(float, result.confidence_interval))
