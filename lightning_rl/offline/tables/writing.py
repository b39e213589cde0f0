"""The tables that we write: recorded episodes, and a model's decision beside each row."""

import json
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl

from lightning_rl._utils import files
from lightning_rl._utils.spreadsheets import as_cell
from lightning_rl.errors import ConfigurationError
from lightning_rl.offline.env_terms import terms_of, terms_with
from lightning_rl.offline.log import pieces_to_value
from lightning_rl.offline.tables import cells, columns, deadlines, features
from lightning_rl.offline.tables.formats import PARQUET_SUFFIXES
from lightning_rl.offline.tables.nested import spread
from lightning_rl.offline.tables.sheet import Sheet
from lightning_rl.spaces import Spaces
from lightning_rl.spaces.table_terms import MASK_PREFIX, TableTerms
from lightning_rl.steps import Steps
from lightning_rl.types import Array

_MOST_COLUMNS = 2000
ACTION_COLUMN, VALUE_PREFIX, MARK_COLUMN = "best_action", "q_", "unlike_training"


def as_table(episodes: Iterable[tuple[Steps, Any]], spaces: Spaces) -> pl.DataFrame:
    """Each episode comes with its first action mask."""
    factors = spaces.factors
    terms = terms_with(spaces, [*range(len(factors.table))]) if factors else terms_of(spaces)
    if len(terms.columns) > _MOST_COLUMNS:
        raise ConfigurationError(
            f"An observation has {len(terms.columns):,} numbers, too many for a table. Write a "
            "Minari dataset, such as --output my-log-v0."
        )
    pieces, first_masks = zip(*episodes, strict=True)
    steps, lengths = Steps.join(pieces), np.array([len(each.reward) for each in pieces])
    firsts = lengths.cumsum() - lengths
    before, after = (
        terms.values(spaces.to_flat(each[:, 0]))
        for each in (steps.observation, steps.next_observation)
    )
    table = {
        "episode": np.repeat(np.arange(len(lengths)), lengths),
        "step": np.arange(lengths.sum()) - np.repeat(firsts, lengths),
        **_action_columns(steps.action[:, 0], spaces, terms),
        "reward": steps.reward[:, 0],
        "terminated": steps.terminated[:, 0],
        "truncated": steps.truncated[:, 0],
    }
    names = {name: f"observation.{name}" if name in table else name for name in before}
    table |= {names[name]: values for name, values in before.items()}
    table |= {columns.NEXT_PREFIX + names[name]: values for name, values in after.items()}
    if steps.next_action_mask is not None:
        masks = np.roll(steps.next_action_mask[:, 0], 1, axis=0)
        masks[firsts] = [np.ones_like(masks[0]) if each is None else each for each in first_masks]
        for prefix, each in ("", masks), (columns.NEXT_PREFIX, steps.next_action_mask[:, 0]):
            for label, legal in zip(terms.actions.labels, each.T, strict=True):
                table[f"{prefix}{MASK_PREFIX}{label}"] = legal
    return pl.DataFrame(table)


def _action_columns(chosen: Array, spaces: Spaces, terms: TableTerms) -> dict[str, Array]:
    """One of labels, or for factored actions one for each dimension."""
    if (factors := spaces.factors) is None:
        return {"action": np.array(terms.actions.labels)[chosen]}
    found: dict[str, Array] = {}
    for part, batch in zip(factors.parts, factors.batches(chosen), strict=True):
        name, entries = ".".join(map(str, ("action", *part.path))), batch.reshape(len(batch), -1).T
        found |= {f"{name}_{i}" if entries[1:].size else name: c for i, c in enumerate(entries)}
    return found


def predict_table(
    source: Any,
    output: Path,
    spaces: Spaces,
    q_values: Callable[[Iterable[Array]], Array],
    decimal: str | None,
) -> int:
    """`q_values` takes batches of encoded observations. Returns the number of rows."""
    spaces.require_discrete_actions("Predicting for a table")
    terms = terms_of(spaces)
    sheet = deadlines.counted_for_decisions(Sheet.read(source, terms.columns, decimal), terms)
    names = columns.matching(sheet, terms, None if spaces.table else sheet.names)
    columns.require_masks_of_actions(sheet, terms.actions, names)
    values = features.read((sheet, names), terms, takes_new=spaces.tree is None)
    batches = (
        terms.flat([each[piece] for each in values])
        for piece in pieces_to_value(len(sheet), spaces)
    )
    q = q_values(map(spaces.from_flat, batches))
    if (masks := columns.read_masks(sheet, terms.actions)) is not None:
        if not (has_choice := masks.any(1)).all():
            row = sheet.row(int(has_choice.argmin()))
            raise ConfigurationError(f"{sheet.path}, row {row} allows no action. Leave one legal.")
        q = np.where(masks, q, np.nan)
    labels = terms.actions.labels
    added: Mapping[str, pl.Series] = {
        ACTION_COLUMN: pl.Series(labels).gather(np.nanargmax(q, axis=1)),
        **{
            f"{VALUE_PREFIX}{label}": pl.Series(each).fill_nan(None)
            for label, each in zip(labels, q.T, strict=True)
        },
        MARK_COLUMN: _marks(names, values, terms),
    }
    if taken := [name for name in added if name in sheet.names]:
        raise ConfigurationError(
            f"{sheet.path} has a column {taken[0]!r}, which the output would replace. Rename it."
        )
    numeric = (name for name in names if sheet.separator and cells.kind_of(sheet, name) == "number")
    has_commas = decimal == "comma" or any(
        cells.decimal_mark(sheet, name) == "comma" for name in numeric
    )
    given = sheet.original if sheet.chosen is None else sheet.original[sheet.chosen]
    frame = given.with_columns(**added)
    write_table(frame, output, sheet.separator or ",", decimal_comma=has_commas)
    return len(sheet)


def _marks(names: Sequence[str], values: Sequence[Array], terms: TableTerms) -> pl.Series:
    """For each row, the columns in which it is unlike any that the model learnt from."""
    flags = map(features.is_unlike_training, values, terms.numbers.values())
    pairs = zip(names, map(pl.Series, flags), strict=True)
    named = (pl.when(is_unlike).then(pl.lit(name)) for name, is_unlike in pairs)
    marks = pl.select(pl.concat_str(named, separator=" ", ignore_nulls=True)).to_series()
    return marks.replace("", None)


def write_table(
    frame: pl.DataFrame, path: Path, separator: str = ",", *, decimal_comma: bool = False
) -> None:
    if path.suffix.lower() in PARQUET_SUFFIXES:
        files.write_whole(frame.write_parquet, path)
        return
    frame = pl.DataFrame([_as_text(cells).alias(as_cell(cells.name)) for cells in frame])
    texts = [pl.Series(frame.columns), *(cells for cells in frame if cells.dtype == pl.String)]
    # Without the mark Excel garbles all but ASCII, and with it some programs garble the header.
    has_mark = any(cells.str.contains(r"[^\x00-\x7f]").any() for cells in texts)
    files.write_whole(
        lambda file: frame.write_csv(
            file,
            include_bom=has_mark,
            separator=separator,
            decimal_comma=decimal_comma,
            compression="gzip" if path.suffix.lower() == ".gz" else "uncompressed",
        ),
        path,
    )


def _as_text(cells: pl.Series) -> pl.Series:
    if cells.dtype.is_nested():
        return pl.Series(
            [None if c is None else json.dumps(c, default=str) for c in cells.to_list()]
        )
    if cells.dtype in (pl.Binary, pl.Duration):
        return _as_text(next(spread(cells)))
    if cells.dtype.is_numeric() or cells.dtype.is_temporal() or cells.dtype == pl.Boolean:
        return cells
    cells = cells.cast(pl.String)
    risky = cells.filter(cells.str.contains(r"^\s*[=+\-@]")).unique()
    return cells.replace({text: as_cell(text) for text in risky if as_cell(text) != text})
