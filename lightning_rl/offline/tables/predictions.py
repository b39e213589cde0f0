"""A table of situations, written again with a model's decision beside each row."""

from collections.abc import Callable, Iterable, Mapping
from pathlib import Path

import numpy as np
import polars as pl

from lightning_rl.errors import ConfigurationError, warn
from lightning_rl.offline.env_terms import terms_of
from lightning_rl.offline.log import pieces
from lightning_rl.offline.tables import cells, observations
from lightning_rl.offline.tables.columns import read_masks, stray_masks
from lightning_rl.offline.tables.sheet import Sheet
from lightning_rl.offline.tables.writing import write_table
from lightning_rl.spaces import Spaces
from lightning_rl.types import Array

ACTION_COLUMN, VALUE_PREFIX = "best_action", "q_"


def predict_table(
    source: Path,
    output: Path,
    spaces: Spaces,
    q_values: Callable[[Iterable[Array]], Array],
    decimal: str | None,
) -> int:
    """`q_values` takes batches of encoded observations. Returns the number of rows."""
    terms = terms_of(spaces)
    sheet = Sheet.read(source, terms.columns, decimal)
    names = observations.matching(sheet, terms, None if spaces.table else sheet.names)
    pairs = zip(names, terms.columns.values(), strict=True)
    features = [observations.values_of(sheet, *pair) for pair in pairs]
    batches = (
        terms.flat([each[piece] for each in features]) for piece in pieces(len(sheet), spaces)
    )
    q = q_values(map(spaces.from_flat, batches))
    for name in stray_masks(sheet, terms.actions).keys() - set(names):
        warn(f"The column {name!r} is passed over, as no action has that name.")
    if (masks := read_masks(sheet, terms.actions)) is not None:
        if not (has_choice := masks.any(1)).all():
            row = sheet.row(int(has_choice.argmin()))
            raise ConfigurationError(f"{source}, row {row} allows no action. Leave one legal.")
        q = np.where(masks, q, np.nan)
    labels = terms.actions.labels
    added: Mapping[str, pl.Series] = {
        ACTION_COLUMN: pl.Series(labels).gather(np.nanargmax(q, axis=1)),
        **{
            f"{VALUE_PREFIX}{label}": pl.Series(each).fill_nan(None)
            for label, each in zip(labels, q.T, strict=True)
        },
    }
    if taken := [name for name in added if name in sheet.names]:
        raise ConfigurationError(
            f"{source} has a column {taken[0]!r}, which the predictions would replace. Rename it."
        )
    numeric = (name for name in names if sheet.separator and cells.kind_of(sheet, name) == "number")
    has_commas = decimal == "comma" or any(
        cells.decimal_mark(sheet, name) == "comma" for name in numeric
    )
    frame = pl.DataFrame({**{name: sheet.raw(name) for name in sheet.names}, **added})
    write_table(frame, output, sheet.separator or ",", decimal_comma=has_commas)
    return len(sheet)
