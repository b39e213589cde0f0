"""A file or a data frame as a frame of cells. Those of a text file are all text."""

import csv
import gzip
import io
import itertools
import math
import re
import zlib
from collections import Counter
from pathlib import Path
from typing import Any, NamedTuple

import charset_normalizer
import numpy as np
import polars as pl

from lightning_rl.errors import ConfigurationError, require_extra
from lightning_rl.spaces.table_terms import key_of

PARQUET_SUFFIXES = (".parquet", ".pq")
_ENCODINGS = ["ascii", "utf_8", "utf_16", "cp1252"]
_SEPARATORS = ",;\t| "
_MOST_ROWS_ABOVE_THE_HEADER = 50
_MOST_CHARACTERS_TO_THE_HEADER = 2_000_000
_UNIT = re.compile(r"\s*[(\[].*[)\]]$")


class Cells(NamedTuple):
    frame: pl.DataFrame
    first_row: int = 1
    """The number of the first, as its owner sees it."""
    separator: str | None = None


class _Row(NamedTuple):
    cells: list[str]
    number: int
    offset: int
    separator: str


def bare_key(name: str) -> str:
    """`Reward (EUR)` is the reward."""
    return key_of(_UNIT.sub("", name))


def read_cells(source: Any, known_keys: set[str]) -> Cells:
    """From a path or a data frame. A header is the row near the top with most `known_keys`."""
    try:
        if not isinstance(source, Path):
            return Cells(source if isinstance(source, pl.DataFrame) else _from_pandas(source))
        if source.is_dir() or source.suffix.lower() in PARQUET_SUFFIXES:
            return Cells(_read_parquet(source))
        text = _read_workbook(source) if source.suffix.lower() == ".xlsx" else _read_text(source)
        return _read_csv(source, text, known_keys)
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise ConfigurationError(
            f"{source} is not a whole gzip file ({error}). Copy it again."
        ) from None
    except OSError as error:
        reason = error.strerror or error
        raise ConfigurationError(f"Cannot read {source}: {reason}. Check the path.") from None
    except (pl.exceptions.PolarsError, csv.Error) as error:
        raise ConfigurationError(
            f"The source cannot be read as a table ({str(error).splitlines()[0][:200]}). Look for "
            "a quotation mark that is not closed, or save it again as CSV or Parquet."
        ) from None


def _from_pandas(frame: Any) -> pl.DataFrame:
    """By way of Python's own values, as polars' conversion needs pyarrow."""
    frame = frame.reset_index() if any(frame.index.names) else frame
    columns = []
    for name, cells in frame.items():
        values = cells.astype(object).where(cells.notna(), None)
        plain = [each.tolist() if isinstance(each, np.ndarray) else each for each in values]
        columns.append(pl.Series(str(name), plain, strict=False))
    return pl.DataFrame(columns)


def _read_parquet(path: Path) -> pl.DataFrame:
    """A file, or a folder of parts, in which part-2 comes before part-10."""
    parts = sorted(path.glob("*.parquet"), key=lambda part: (len(part.name), part.name))
    return pl.read_parquet(parts or path, glob=False)


def _read_workbook(path: Path) -> str:
    """Its first sheet, as CSV."""
    require_extra("offline", "fastexcel", "Reading a workbook")
    import fastexcel

    try:
        book = fastexcel.read_excel(path)
        sheet = book.load_sheet(0, header_row=None, skip_rows=0, dtypes="string")
    except fastexcel.FastExcelError as error:
        raise pl.exceptions.ComputeError(str(error)) from None
    return pl.DataFrame(sheet).write_csv(include_header=False)


def _read_text(path: Path) -> str:
    content = (
        gzip.decompress(path.read_bytes()) if path.suffix.lower() == ".gz" else path.read_bytes()
    )
    # With no limit to the oddness of the text, the first encoding that fits is taken.
    fitting = charset_normalizer.from_bytes(
        content, cp_isolation=_ENCODINGS, threshold=math.inf, preemptive_behaviour=False
    )
    text = str(min(fitting, key=lambda each: _ENCODINGS.index(each.encoding), default="\0"))
    if "\0" in text[:1000]:
        raise ConfigurationError(f"{path} is not a text file. Save the table as CSV or Parquet.")
    if not text.strip():
        raise ConfigurationError(f"{path} is empty.")
    return text.replace("\r\n", "\n").replace("\r", "\n")


def _read_csv(path: Path, text: str, known_keys: set[str]) -> Cells:
    header, row, offset, separator = _find_header(text, known_keys)
    if has_header := _is_a_header(header, known_keys):
        names = [cell.strip() or f"Unnamed: {n}" for n, cell in enumerate(header)]
    else:
        names = [f"column_{n + 1}" for n in range(len(header))]
    if twice := [name for name, count in Counter(names).items() if count > 1]:
        raise ConfigurationError(f"{path}, row {row}: two columns are {twice[0]!r}. Rename one.")
    # One column more than the header has, to catch a row with too many cells.
    frame = pl.read_csv(
        text[offset:].encode(),
        separator=separator,
        has_header=False,
        missing_columns="insert",
        schema=dict.fromkeys([*names, "\n"], pl.String),
        truncate_ragged_lines=True,
    ).slice(has_header)
    row += has_header

    def is_filled(name: str) -> pl.Series:
        return frame[name].str.strip_chars() != ""

    if (is_long := is_filled("\n")).any():
        raise ConfigurationError(
            f"{path}, row {row + is_long.arg_true()[0]} has more cells than the header's "
            f"{len(header)}. Put quotes around a cell that holds {separator!r}."
        )
    kept = (name for name in names if not name.startswith("Unnamed: ") or is_filled(name).any())
    cells = Cells(frame[list(kept)], row, separator)
    if separator != " ":  # Any text of several lines has spaces.
        _require_closed_quotes(path, cells, len(header))
    return cells


def _is_a_header(cells: list[str], known_keys: set[str]) -> bool:
    texts = [cell.strip() for cell in cells if cell.strip()]
    words = [text for text in texts if not re.fullmatch(r"[-+]?[\d.,]+([eE][-+]?\d+)?", text)]
    is_numbered = texts == [str(n) for n in range(len(texts))]  # As pandas names them
    return is_numbered or len(words) > len(texts) / 2 or any(key_of(w) in known_keys for w in words)


def _find_header(text: str, known_keys: set[str]) -> _Row:
    """Sniffers, which go by the look of the cells alone, misjudge short tables and titled ones."""

    def likeness(row: _Row) -> tuple[bool, bool, int]:
        cells = [cell.strip() for cell in row.cells if cell.strip()]
        known = sum(not known_keys.isdisjoint((key_of(cell), bare_key(cell))) for cell in cells)
        is_known = known > 1 or known == len(known_keys)
        return is_known, row.separator != " ", known if is_known else len(cells)

    candidates = []
    csv.field_size_limit(max(csv.field_size_limit(), _MOST_CHARACTERS_TO_THE_HEADER))
    for separator in _SEPARATORS:
        lines, offset = io.StringIO(text[:_MOST_CHARACTERS_TO_THE_HEADER]), 0
        rows = csv.reader(iter(lines.readline, ""), delimiter=separator)
        for number, cells in enumerate(itertools.islice(rows, _MOST_ROWS_ABOVE_THE_HEADER), 1):
            candidates.append(_Row(cells, number, offset, separator))
            offset = lines.tell()
    return max(candidates, key=likeness)


def _require_closed_quotes(path: Path, table: Cells, width: int) -> None:
    """A stray quotation mark, and another further down, make one cell of all the rows between."""
    for cells in table.frame:
        lines = cells.str.count_matches("\n", literal=True)
        separators = cells.str.count_matches(str(table.separator), literal=True)
        if width > 2 and (are_rows := (lines > 0) & (separators >= lines * (width - 1))).any():
            raise ConfigurationError(
                f"{path}, row {table.first_row + are_rows.arg_true()[0]}, column {cells.name!r}: a "
                "quotation mark is not closed, so the cell holds the next rows. Remove it."
            )
