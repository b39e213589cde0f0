"""Estimates over seeds, each with a 95% interval wherever the seeds can give one."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy import stats

from lightning_rl.types import Array

FEWEST_SEEDS = 5
"""Runs often either solve a task or fail at it. Fewer seeds too often all fall on one side."""
_FEWEST_TO_TRIM = 20
"""With fewer trials, trimming may hide one side, so an interval takes the spread of them all."""


class Estimate(NamedTuple):
    """NaN stands for what the seeds cannot tell, and an infinite value comes of a divergence."""

    value: float = math.nan
    low: float = math.nan
    high: float = math.nan

    def __str__(self) -> str:
        if not math.isfinite(self.value):
            return "none" if math.isnan(self.value) else "diverged"
        interval = "" if math.isnan(self.low) else f" [{self.low:.3g}, {self.high:.3g}]"
        return f"{self.value:.3g}{interval}"


def mean(values: Array) -> Estimate:
    """With Student's interval."""
    return _student(float(values.mean()), [values]) if len(values) else Estimate()


def share(values: Array) -> Estimate:
    """Of ones among zeros and ones, with Clopper and Pearson's interval, which is exact."""
    if not len(values):
        return Estimate()
    test = stats.binomtest(int(values.sum()), len(values))
    return Estimate(test.statistic, *test.proportion_ci())


def interquartile_mean(*samples: Array) -> Estimate:
    """Of the trials of one or more tasks together, with Yuen's interval for a trimmed mean."""
    if not all(map(len, samples)):
        return Estimate()
    pooled = np.sort(np.concatenate(samples))
    kept = pooled[len(pooled) // 4 : len(pooled) - len(pooled) // 4]
    if len(pooled) < _FEWEST_TO_TRIM:
        parts = [sample * len(sample) / len(pooled) for sample in samples]
    else:
        parts = [sample.clip(kept[0], kept[-1]) * len(sample) / len(kept) for sample in samples]
    return _student(float(kept.mean()), parts, kept=len(kept) / len(pooled))


def slope(x: Array, samples: Sequence[Array], *, log_y: bool) -> Estimate:
    """Of the least-squares line through each x's mean, or through the means' logarithms."""
    lowest = 0 if log_y else -math.inf
    if len(x) < 2 or not all(len(s) and lowest < s.min() <= s.max() < math.inf for s in samples):
        return Estimate()
    weights = (x - x.mean()) / ((x - x.mean()) ** 2).sum()
    means = np.array([sample.mean() for sample in samples])
    y = np.log(means) if log_y else means
    value = float(weights @ (y - y[0]))  # So that equal means give exactly 0.
    gradient = weights / means if log_y else weights
    return _student(value, [g * sample for g, sample in zip(gradient, samples, strict=True)])


def _student(value: float, parts: Sequence[Array], kept: float = 1) -> Estimate:
    """For a value that varies as the sum of the parts' means, and rests on a share of the seeds."""
    counts = np.array([len(part) for part in parts])
    are_finite = all(np.isfinite(part).all() for part in parts)
    if counts.min() < FEWEST_SEEDS or not are_finite or not any(map(np.ptp, parts)):
        return Estimate(value)
    freedoms = kept * counts - 1
    variances = np.array([part.var() for part in parts]) * kept / freedoms
    freedom = variances.sum() ** 2 / (variances**2 / freedoms).sum()  # Welch and Satterthwaite
    return Estimate(value, *stats.t.interval(0.95, freedom, value, math.sqrt(variances.sum())))
