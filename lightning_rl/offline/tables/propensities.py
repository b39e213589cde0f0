"""The probabilities with which a table says that its actions were taken."""

from collections.abc import Mapping

import numpy as np

from lightning_rl.errors import ConfigurationError
from lightning_rl.offline.tables import cells
from lightning_rl.offline.tables.options import TableOptions
from lightning_rl.offline.tables.sheet import Sheet
from lightning_rl.spaces.table_terms import TableTerms
from lightning_rl.types import Array

_STANDARD_ERRORS, _ROUNDING = 5, 0.05


def read(
    sheet: Sheet, roles: Mapping[str, str], options: TableOptions, action: Array, terms: TableTerms
) -> Array | None:
    """`sheet` has the rows that decide."""
    if isinstance(options.propensity, float):
        given, name = (
            np.full(len(sheet), options.propensity),
            f"table.propensity, {options.propensity:g},",
        )
    elif column := roles.get("propensity"):
        given, name = cells.numbers(sheet, column).astype(float), f"The column {column!r}"
        if (is_wrong := (given <= 0) | (given > 1)).any():
            problem = (
                "a propensity is above 0 and at most 1. Fix it, or set table.propensity to ''."
            )
            sheet.refuse(column, int(is_wrong.argmax()), problem)
    else:
        return None
    # Weighed by 1/p, the rows of an action stand for all in which it could have been taken.
    share, squares = (np.bincount(action, given**-n) / len(sheet) for n in (1.0, 2.0))
    largest = np.zeros(len(share))
    np.maximum.at(largest, action, 1 / given)
    slack = _STANDARD_ERRORS * np.sqrt(np.maximum(squares, largest) / len(sheet)) + _ROUNDING
    is_always_open = len(share) == 2 and given.max() < 1
    is_off = (share > 1 + slack) | (is_always_open & (share < 1 - slack) & (share > 0))
    if is_off.any():
        first = int(is_off.argmax())
        raise ConfigurationError(
            f"{name} cannot be the probability of the action that each row of {sheet.path} took: "
            f"by it, {terms.actions.labels[first]!r} is {share[first]:.2g} times as frequent as it "
            "should be. If it is the probability of one fixed action, convert it; or set "
            "table.propensity to '' to have it learnt."
        )
    return given
