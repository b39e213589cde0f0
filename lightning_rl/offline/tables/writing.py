"""Writing a table that a spreadsheet can open without harm."""

from pathlib import Path

import polars as pl

from lightning_rl._utils import files
from lightning_rl._utils.spreadsheets import as_cell


def write_table(
    frame: pl.DataFrame, path: Path, separator: str = ",", *, decimal_comma: bool = False
) -> None:
    if path.suffix.lower() in (".parquet", ".pq"):
        files.write_whole(frame.write_parquet, path)
        return
    frame = pl.DataFrame([_as_text(cells).alias(as_cell(cells.name)) for cells in frame])
    texts = [pl.Series(frame.columns), *(cells for cells in frame if cells.dtype == pl.String)]
    # Without the mark Excel garbles all but ASCII, and with it some programs garble the header.
    has_mark = any(cells.str.contains(r"[^\x00-\x7f]").any() for cells in texts)
    files.write_whole(
        lambda file: frame.write_csv(
            file, include_bom=has_mark, separator=separator, decimal_comma=decimal_comma
        ),
        path,
    )


def _as_text(cells: pl.Series) -> pl.Series:
    if cells.dtype.is_numeric() or cells.dtype.is_temporal() or cells.dtype == pl.Boolean:
        return cells
    cells = cells.cast(pl.String)
    risky = cells.filter(cells.str.contains(r"^\s*[=+\-@]")).unique()
    return cells.replace({text: as_cell(text) for text in risky if as_cell(text) != text})
