"""The tables that we write: recorded episodes, and a model's decision beside each row."""

from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl

from lightning_rl._utils import files
from lightning_rl._utils.spreadsheets import as_cell
from lightning_rl.errors import ConfigurationError, warn
from lightning_rl.offline.env_terms import terms_of
from lightning_rl.offline.log import pieces
from lightning_rl.offline.tables import cells, columns
from lightning_rl.offline.tables.sheet import PARQUET_SUFFIXES, Sheet
from lightning_rl.spaces import Spaces
from lightning_rl.spaces.table_terms import MASK_PREFIX
from lightning_rl.steps import Steps
from lightning_rl.types import Array

_MOST_COLUMNS = 2000
ACTION_COLUMN, VALUE_PREFIX = "best_action", "q_"


def as_table(episodes: Iterable[tuple[Steps, Any]], spaces: Spaces) -> pl.DataFrame:
    """Each episode comes with its first action mask."""
    terms = terms_of(spaces)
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
        "action": np.array(terms.actions.labels)[steps.action[:, 0]],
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
    names = columns.matching(sheet, terms, None if spaces.table else sheet.names)
    pairs = zip(names, terms.columns.values(), strict=True)
    features = [columns.values_of(sheet, *pair) for pair in pairs]
    batches = (
        terms.flat([each[piece] for each in features]) for piece in pieces(len(sheet), spaces)
    )
    q = q_values(map(spaces.from_flat, batches))
    for name in columns.stray_masks(sheet, terms.actions).keys() - set(names):
        warn(f"The column {name!r} is passed over, as no action has that name.")
    if (masks := columns.read_masks(sheet, terms.actions)) is not None:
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
    if cells.dtype.is_numeric() or cells.dtype.is_temporal() or cells.dtype == pl.Boolean:
        return cells
    cells = cells.cast(pl.String)
    risky = cells.filter(cells.str.contains(r"^\s*[=+\-@]")).unique()
    return cells.replace({text: as_cell(text) for text in risky if as_cell(text) != text})
