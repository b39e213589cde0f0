"""Noticing a feature that was filled in after the decision."""

import numpy as np

from lightning_rl.types import Array

_GIVES_AWAY = 0.95
"""The share of the reward's variance that such a column explains."""
_MOST_ROWS = 100_000
_ROWS_PER_GROUP = 20


def gives_away(values: Array, is_category: bool, reward: Array, is_last: Array) -> bool:
    """Whether it tells the row's reward: outright, as a running total, or as what is to come."""
    values, reward, is_last = values[:_MOST_ROWS], reward[:_MOST_ROWS], is_last[:_MOST_ROWS]
    if is_category:
        counts = np.bincount(values)
        means = np.bincount(values, reward) / counts.clip(1)
        has_enough = len(values) >= _ROWS_PER_GROUP * len(counts)
        return has_enough and _explained(means[values], reward) > _GIVES_AWAY
    changes, goes_on = np.diff(values.astype(float))[~is_last[:-1]], ~is_last[:-1]
    # A total that rises by a row's reward only in the next row was known at the decision.
    falls = np.dot(changes, reward[:-1][goes_on]) < 0
    to_come = _explained(changes, reward[:-1][goes_on]) if falls else 0.0
    shares = _explained(values, reward), _explained(changes, reward[1:][goes_on]), to_come
    return max(shares) > _GIVES_AWAY


def _explained(values: Array, reward: Array) -> float:
    if len(values) < _ROWS_PER_GROUP or not (np.ptp(values) and np.ptp(reward)):
        return 0.0
    return float(np.corrcoef(values, reward)[0, 1] ** 2)
