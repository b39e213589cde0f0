"""The columns of the observation: what kind each is, and its cells as a model takes them."""

from collections.abc import Collection, Iterator, Sequence
from typing import Any

import numpy as np
import torch

from lightning_rl.errors import ConfigurationError
from lightning_rl.networks.scales import typical_size
from lightning_rl.offline.tables import cells
from lightning_rl.offline.tables.sheet import Sheet
from lightning_rl.spaces.table_terms import MISSING, UNKNOWN, Label, Labels, TableTerms
from lightning_rl.types import Array

_FIX = "Fix it, or list the column in table.categories or table.ignore."
_MOST_CODES, _ROWS_PER_CODE = 32, 10
_ODD = 100  # Times the typical distance from the median
_MOST_FAULTS_LISTED = 20

Part = tuple[Sheet, Sequence[str]]
"""Some rows, with the columns that hold the observation in them."""


def describe(parts: Sequence[Part], coded: Collection[str] | None) -> dict[str, Any]:
    """The `columns` and `numbers` of new terms. The parts are the observation and the next."""
    described: dict[str, Any] = {"columns": [], "numbers": []}
    faults = []
    for place, name in enumerate(parts[0][1]):
        try:
            places = [(rows, names[place]) for rows, names in parts if len(rows)]
            labels, facts = _kind(places, coded)
        except ConfigurationError as error:
            faults.append(str(error))
        else:
            described["columns"].append([name, labels])
            described["numbers"].append(facts)
    _refuse_all(faults)
    return described


def _refuse_all(faults: list[str]) -> None:
    if faults:
        more = len(faults) - _MOST_FAULTS_LISTED
        rest = [f"There are {more:,} more such columns."] * (more > 0)
        raise ConfigurationError("\n".join(faults[:_MOST_FAULTS_LISTED] + rest))


def _kind(places: list[tuple[Sheet, str]], coded: Collection[str] | None) -> tuple[Any, Any]:
    """A category's labels, or the facts of a column of numbers."""
    sheet, name = places[0]
    kind = "text" if name in (coded or ()) else cells.kind_of(sheet, name)
    if kind == "date":
        sheet.refuse(name, 0, "a date is no feature. Give a number, such as an age in days.")
    if kind in ("text", "empty"):
        labels: list[Label] = []
        for rows, column in places:
            is_coded = name in (coded or ())  # There "NA" may be a label.
            is_blank = rows.is_blank(column) if is_coded else cells.is_missing(rows, column)
            if not is_blank.all():
                labels += cells.labelled(rows.take(np.flatnonzero(~is_blank)), column)[1]
            labels += [MISSING] * bool(is_blank.any())
        return list(dict.fromkeys(labels)), None
    values = np.concatenate([_amounts(*place) for place in places])
    present = values[~np.isnan(values)]
    different = np.unique(present)
    is_few = 2 < len(different) <= min(_MOST_CODES, len(present) / _ROWS_PER_CODE)
    may_be_codes = coded is None and is_few and not (different % 1).any()
    return None, {
        "low": float(different[0]),
        "typical": float(np.median(present)),
        "high": float(different[-1]),
        "codes": different.tolist() if may_be_codes else [],
        "has_blanks": len(present) < len(values),
    }


def _amounts(sheet: Sheet, name: str) -> Array:
    """With NaN for a blank."""
    values = np.full(len(sheet), np.nan, np.float32)
    if len(filled := np.flatnonzero(~cells.is_missing(sheet, name, among_numbers=True))):
        rows = sheet if len(filled) == len(sheet) else sheet.take(filled)
        is_flag = cells.kind_of(rows, name) == "flag"
        values[filled] = cells.flags(rows, name) if is_flag else cells.numbers(rows, name, _FIX)
    return values


def read(part: Part, terms: TableTerms, *, takes_new: bool = False) -> list[Array]:
    """Each column as `terms.flat` takes it. With `takes_new`, a new category is `UNKNOWN`."""
    (sheet, names), columns, faults = part, [], []
    for name, labels, facts in zip(
        names, terms.columns.values(), terms.numbers.values(), strict=True
    ):
        try:
            if labels is not None:
                columns.append(_indices(sheet, name, labels, takes_new))
                continue
            columns.append(values := _amounts(sheet, name))
            if facts is None and (is_blank := np.isnan(values)).any():
                problem = "the value is missing, and this model has no way to say so. Fill it in."
                sheet.refuse(name, int(is_blank.argmax()), problem)
        except ConfigurationError as error:
            faults.append(str(error))
    _refuse_all(faults)
    return columns


def _indices(sheet: Sheet, name: str, labels: Labels, takes_new: bool) -> Array:
    is_blank = cells.is_missing(sheet, name)
    for word in sheet.text(name).filter(is_blank).drop_nulls().unique():
        if labels.find(word) is not None:  # Such as NA, for North America
            is_blank = is_blank & (sheet.text(name) != word).fill_null(True).to_numpy()
    of_blank = labels.find(MISSING)
    if of_blank is None and not takes_new and is_blank.any():
        sheet.refuse(name, int(is_blank.argmax()), labels.complaint(MISSING))
    indices = np.full(len(sheet), UNKNOWN if of_blank is None else of_blank)
    if len(filled := np.flatnonzero(~is_blank)):
        new = UNKNOWN if takes_new else None
        indices[filled] = cells.known_codes(sheet.take(filled), name, labels, new)
    return indices


def is_unlike_training(values: Array, facts: Any) -> Array:
    """For a column that `read` gave: new, blank where none was, or outside the range."""
    if facts is None:
        return values == UNKNOWN if values.dtype.kind == "i" else np.zeros(len(values), bool)
    is_outside = (values < np.float32(facts["low"])) | (values > np.float32(facts["high"]))
    return is_outside | (np.isnan(values) & (not facts["has_blanks"]))


def notes(sheet: Sheet, terms: TableTerms, columns: Sequence[Array]) -> Iterator[str]:
    for (name, labels), column in zip(terms.columns.items(), columns, strict=True):
        if labels is not None:
            continue
        if blanks := np.isnan(column).sum():
            yield f"{name!r} is blank in {blanks:,} row(s), which is learnt from as a fact."
        if blanks == len(column):
            continue
        distances = torch.tensor(np.abs(column - np.nanmedian(column)))
        if len(odd := np.flatnonzero(distances > _ODD * typical_size(distances))):
            yield (
                f"{name!r} has {len(odd):,} odd cell(s), such as {column[odd[0]]:g} in row "
                f"{sheet.row(int(odd[0]))}. They are kept, and do not set the column's scale."
            )
