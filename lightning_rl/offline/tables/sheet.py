"""The cells of a CSV or Parquet file, with the row numbers that its owner sees."""

import csv
import dataclasses
import gzip
import io
import itertools
import math
import re
import zlib
from collections.abc import Collection
from pathlib import Path
from typing import NamedTuple, NoReturn, Self

import charset_normalizer
import numpy as np
import polars as pl

from lightning_rl.errors import ConfigurationError, suggestion
from lightning_rl.spaces.table_terms import key_of, listed
from lightning_rl.types import Array

PARQUET_SUFFIXES = (".parquet", ".pq")
_ENCODINGS = ["ascii", "utf_8", "utf_16", "cp1252"]
_SEPARATORS = ",;\t| "
_MOST_ROWS_ABOVE_THE_HEADER = 50
_MOST_CHARACTERS_TO_THE_HEADER = 2_000_000
_UNIT = re.compile(r"\s*[(\[].*[)\]]$")


class _Row(NamedTuple):
    cells: list[str]
    number: int
    offset: int
    separator: str


def bare_key(name: str) -> str:
    """`Reward (EUR)` is the reward."""
    return key_of(_UNIT.sub("", name))


@dataclasses.dataclass(frozen=True)
class Sheet:
    """The cells of a CSV file are all text, and those of a Parquet file have their types."""

    path: Path
    frame: pl.DataFrame
    first_row: int = 1
    separator: str | None = None
    decimal: str | None = None
    chosen: Array | None = None
    """Which rows of `frame` are in view, and in what order."""

    @classmethod
    def read(cls, path: Path, known_names: Collection[str], decimal: str | None = None) -> Self:
        """The header is the row near the top that holds most of the `known_names`."""
        try:
            if path.is_dir() or path.suffix.lower() in PARQUET_SUFFIXES:
                sheet = cls(path, _read_parquet(path))
            else:
                sheet = cls(path, *_read_csv(path, set(map(key_of, known_names))))
        except (gzip.BadGzipFile, EOFError, zlib.error) as error:
            raise ConfigurationError(
                f"{path} is not a whole gzip file ({error}). Copy it again."
            ) from None
        except OSError as error:
            reason = error.strerror or error
            raise ConfigurationError(f"Cannot read {path}: {reason}. Check the path.") from None
        except (pl.exceptions.PolarsError, csv.Error) as error:
            raise ConfigurationError(
                f"{path} cannot be read as a table ({str(error).splitlines()[0][:200]}). Look for "
                "a quotation mark that is not closed, or save it again as CSV or Parquet."
            ) from None
        return dataclasses.replace(sheet, decimal=decimal).without_blank_rows()

    def without_blank_rows(self) -> Self:
        blank = np.arange(len(self))
        for name in self.names:
            blank = blank[self.take(blank).is_blank(name)]
        if len(blank) == len(self):
            raise ConfigurationError(f"{self.path} has no rows under its header.")
        return self.take(np.delete(np.arange(len(self)), blank)) if len(blank) else self

    def __len__(self) -> int:
        return self.frame.height if self.chosen is None else len(self.chosen)

    @property
    def names(self) -> list[str]:
        return self.frame.columns

    def take(self, rows: Array) -> Self:
        chosen = rows if self.chosen is None else self.chosen[rows]
        return dataclasses.replace(self, chosen=chosen)

    def sample(self, most: int = 1000) -> Self:
        return self.take(np.linspace(0, len(self) - 1, min(most, len(self)), dtype=int))

    def raw(self, name: str) -> pl.Series:
        return self.frame[name] if self.chosen is None else self.frame[name].gather(self.chosen)

    def text(self, name: str) -> pl.Series:
        """Without the spaces around each cell. A blank one is null."""
        text = self.raw(name).cast(pl.String).str.strip_chars()
        return text.set(text == "", None)

    def is_blank(self, name: str) -> Array:
        cells = self.raw(name)
        cells = self.text(name) if cells.dtype == pl.String else cells
        return (cells.fill_nan(None) if cells.dtype.is_float() else cells).is_null().to_numpy()

    def find(self, wanted: str) -> str | None:
        """The column of this name, in any letter case."""
        if wanted in self.names:
            return wanted
        alike = [name for name in self.names if key_of(name) == key_of(wanted)]
        alike = alike or [name for name in self.names if bare_key(name) == key_of(wanted)]
        if alike[1:]:
            raise ConfigurationError(
                f"{self.path} has the columns {listed(map(repr, alike))}, and each could be "
                f"{wanted!r}. Rename all but one."
            )
        return alike[0] if alike else None

    def require(self, wanted: str, user: str) -> str:
        if (name := self.find(wanted)) is None:
            raise ConfigurationError(
                f"{self.path} has no column {wanted!r}, which {user}."
                f"{suggestion(wanted, self.names)} Its columns are {listed(self.names)}."
            )
        return name

    def row(self, index: int) -> int:
        return self.first_row + int(index if self.chosen is None else self.chosen[index])

    def refuse(self, name: str, index: int, problem: str) -> NoReturn:
        raise ConfigurationError(f"{self.path}, row {self.row(index)}, column {name!r}: {problem}")


def _with_lists_spread(frame: pl.DataFrame) -> pl.DataFrame:
    """A list in each cell becomes a column for each entry. What is nested deeper is dropped."""
    columns = []
    for cells in frame:
        if isinstance(cells.dtype, pl.List | pl.Array):
            lists = cells.cast(pl.List(cells.dtype.inner)).list
            entries = range(lists.len().to_numpy().max(initial=0).astype(int))
            columns += [lists.get(i, null_on_oob=True).alias(f"{cells.name}_{i}") for i in entries]
        else:
            columns.append(cells)
    return pl.DataFrame([cells for cells in columns if not cells.dtype.is_nested()])


def _read_parquet(path: Path) -> pl.DataFrame:
    """A file, or a folder of parts, in which part-2 comes before part-10."""
    parts = sorted(path.glob("*.parquet"), key=lambda part: (len(part.name), part.name))
    return _with_lists_spread(pl.read_parquet(parts or path, glob=False))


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


def _read_csv(path: Path, known_keys: set[str]) -> tuple[pl.DataFrame, int, str]:
    text = _read_text(path)
    header, row, offset, separator = _find_header(text, known_keys)
    are_numbers = not pl.Series(header, dtype=pl.String).cast(float, strict=False).has_nulls()
    if are_numbers and header != [str(n) for n in range(len(header))]:  # As pandas names them
        raise ConfigurationError(f"{path} has no header. Add a first row that names its columns.")
    body = text[offset:].encode()
    del text
    # One column more than the header has, to catch a row with too many cells.
    names = [cell.strip() or f"Unnamed: {n}" for n, cell in enumerate([*header, ""])]
    if twice := [name for name in names if names.count(name) > 1]:
        raise ConfigurationError(f"{path}, row {row}: two columns are {twice[0]!r}. Rename one.")
    frame = pl.read_csv(
        body,
        separator=separator,
        has_header=False,
        missing_columns="insert",
        schema=dict.fromkeys(names, pl.String),
        truncate_ragged_lines=True,
    ).slice(1)
    sheet = Sheet(path, frame, row + 1)
    if not (is_blank := sheet.is_blank(names[-1])).all():
        raise ConfigurationError(
            f"{path}, row {sheet.row(int(is_blank.argmin()))} has more cells than the header's "
            f"{len(header)}. Put quotes around a cell that holds {separator!r}."
        )
    if separator != " ":  # Any text of several lines has spaces.
        _require_closed_quotes(sheet, separator, len(header))
    unnamed = (name for name in names if name.startswith("Unnamed: "))
    return frame.drop(name for name in unnamed if sheet.is_blank(name).all()), row + 1, separator


def _find_header(text: str, known_keys: set[str]) -> _Row:
    """Sniffers, which go by the look of the cells alone, misjudge short tables and titled ones."""

    def likeness(row: _Row) -> tuple[bool, bool, int]:
        cells = [cell.strip() for cell in row.cells if cell.strip()]
        known = sum(not known_keys.isdisjoint((key_of(cell), bare_key(cell))) for cell in cells)
        is_known = known > 1 or known == len(known_keys)
        return is_known, row.separator != " ", known if is_known else len(cells)

    candidates = []
    for separator in _SEPARATORS:
        lines, offset = io.StringIO(text[:_MOST_CHARACTERS_TO_THE_HEADER]), 0
        rows = csv.reader(iter(lines.readline, ""), delimiter=separator)
        for number, cells in enumerate(itertools.islice(rows, _MOST_ROWS_ABOVE_THE_HEADER), 1):
            candidates.append(_Row(cells, number, offset, separator))
            offset = lines.tell()
    return max(candidates, key=likeness)


def _require_closed_quotes(sheet: Sheet, separator: str, width: int) -> None:
    """A stray quotation mark, and another further down, make one cell of all the rows between."""
    for cells in sheet.frame:
        lines = cells.str.count_matches("\n", literal=True)
        separators = cells.str.count_matches(separator, literal=True)
        if width > 2 and (are_rows := (lines > 0) & (separators >= lines * (width - 1))).any():
            problem = "a quotation mark is not closed, so the cell holds the next rows. Remove it."
            sheet.refuse(cells.name, are_rows.arg_true()[0], problem)
