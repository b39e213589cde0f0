"""A table's features as the arrays that `TableTerms` encodes."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from lightning_rl.errors import ConfigurationError
from lightning_rl.offline.tables import cells
from lightning_rl.offline.tables.sheet import Sheet
from lightning_rl.spaces.table_terms import Label, Labels, TableTerms, listed
from lightning_rl.types import Array

_MEND = "Mend it, or list the column in table.categories or table.ignore."


def own_columns(
    parts: Sequence[tuple[Sheet, Sequence[str]]], coded: Sequence[str]
) -> list[list[Any]]:
    """The `columns` of new terms. `parts` are the observation's rows and names, then the next's."""
    sheet, names = parts[0]
    columns: list[list[Any]] = []
    for place, name in enumerate(names):
        if name not in coded and (kind := cells.kind_of(sheet, name)) in ("number", "flag"):
            columns.append([name, None])
        elif name not in coded and kind == "date":
            sheet.refuse(name, 0, "a date is no feature. Give a number, such as an age in days.")
        else:
            if name not in coded:
                cells.require_no_stand_ins(sheet, name, "or list the column in table.categories")
            seen = [label for rows, each in parts for label in cells.labelled(rows, each[place])[1]]
            labels: list[Label] = list(dict.fromkeys(seen))
            columns.append([name, labels])
    return columns


def values_of(sheet: Sheet, name: str, labels: Labels | None) -> Array:
    if not len(sheet):
        return np.empty(0, int)
    if labels is not None:
        return cells.known_codes(sheet, name, labels)
    is_flag = cells.kind_of(sheet, name) == "flag"
    values = cells.flags(sheet, name) if is_flag else cells.numbers(sheet, name, _MEND)
    return values.astype(np.float32)


def matching(sheet: Sheet, terms: TableTerms, candidates: Sequence[str] | None) -> list[str]:
    """The table's column for each of `terms`. An env's may go by the order of `candidates`."""
    if candidates is None or all(map(sheet.find, terms.columns)):
        return [sheet.require(name, "the model needs") for name in terms.columns]
    if len(candidates) != len(terms.columns):
        raise ConfigurationError(
            f"The env's observation has {len(terms.columns)} numbers, and {sheet.path} has "
            f"{len(candidates)} columns for it: {listed(candidates)}. List the right ones, in the "
            "env's order, in table.features."
        )
    return list(candidates)
