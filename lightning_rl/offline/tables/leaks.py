"""Columns that were filled in after the decision, as far as their values show it."""

from collections.abc import Sequence

import numpy as np

from lightning_rl.errors import ConfigurationError
from lightning_rl.offline.tables.deadlines import COUNT
from lightning_rl.spaces.table_terms import TableTerms, key_of
from lightning_rl.types import Array

_GIVES_AWAY = 0.95
"""The share of the reward's variance that a column explains, if it gives the reward away."""
_ROWS_SEARCHED = 100_000
_ROWS_PER_GROUP = 20
_ENOUGH_TO_TELL = 30


def require_none(
    source: object,
    terms: TableTerms,
    columns: Sequence[Array],
    action: Array,
    reward: Array,
    is_last: Array,
) -> None:
    """The arrays have an entry for each decision, in the order of the episodes."""
    faults, searched = [], slice(_ROWS_SEARCHED)
    action, reward, is_last = action[searched], reward[searched], is_last[searched]
    for (name, labels), column in zip(terms.columns.items(), columns, strict=True):
        if name in (COUNT, terms.roles.get("step")):
            continue
        values = np.nan_to_num(column[searched])
        is_named_alike = key_of(terms.actions.column) in key_of(name)
        if _tells_the_action(values, action, is_named_alike):
            faults.append(f"{name!r} gives away the action.")
        elif _tells_the_reward(values, labels is not None, reward, is_last):
            faults.append(f"{name!r} gives away the reward.")
        elif labels is None and _flags_the_end(values, is_last):
            faults.append(
                f"{name!r} is true only in the last rows of episodes. If it ends them, name it as "
                "table.terminated, or as table.truncated if only the record stops."
            )
    if faults:
        raise ConfigurationError(
            f"In {source}, the column {' The column '.join(faults)} Put what was filled in after "
            "the decision in table.ignore, or list all that was known before it in table.features."
        )


def _tells_the_action(values: Array, action: Array, is_named_alike: bool) -> bool:
    """Whether either is a function of the other, over more rows than chance explains."""
    codes = np.unique(values, return_inverse=True)[1]
    kinds, actions = codes.max() + 1, len(np.unique(action))
    pairs = len(np.unique(codes * (action.max() + 1) + action))
    if min(kinds, actions) < 2 or pairs > max(kinds, actions):
        return False
    # A flag that is seldom set, or an action that is seldom taken, agrees with much by chance.
    evidence = min(len(codes) - np.bincount(each).max() for each in (codes, action))
    is_enough = min(len(codes) - pairs, 2 * evidence) >= _ENOUGH_TO_TELL and pairs <= len(codes) / 2
    return bool(is_enough or (is_named_alike and kinds == actions < len(codes)))


def _flags_the_end(values: Array, is_last: Array) -> bool:
    """As a feature, a column like `churned` would make every episode seem to go on for ever."""
    is_never_set = (~is_last).sum() >= _ENOUGH_TO_TELL and not values[~is_last].any()
    return bool(is_never_set and values.any() and np.isin(values, (0, 1)).all())


def _tells_the_reward(values: Array, is_category: bool, reward: Array, is_last: Array) -> bool:
    """Whether it tells the row's reward: outright, as a running total, or as what is to come."""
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
