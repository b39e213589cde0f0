"""A table's cells, with the row numbers that its owner sees."""

import dataclasses
from collections import Counter
from collections.abc import Collection, Iterable, Mapping
from pathlib import Path
from typing import Any, NoReturn, Self

import numpy as np
import polars as pl

from lightning_rl.errors import ConfigurationError, suggestion
from lightning_rl.offline.tables.formats import bare_key, read_cells
from lightning_rl.offline.tables.nested import spread
from lightning_rl.spaces.table_terms import key_of, listed
from lightning_rl.types import Array


@dataclasses.dataclass(frozen=True)
class Sheet:
    path: Path | str
    frame: pl.DataFrame
    """With a column for each entry of a list or a record."""
    original: pl.DataFrame
    groups: Mapping[str, list[str]]
    """The columns of `frame` for each of `original`."""
    first_row: int
    separator: str | None
    decimal: str | None
    chosen: Array | None = None
    """Which rows of `frame` are in view, and in what order."""

    @classmethod
    def read(cls, source: Any, known_names: Collection[str], decimal: str | None = None) -> Self:
        """From a path or a data frame. A column with one of the `known_names` is kept whole."""
        known = {key_of(name) for name in known_names if not name.isdecimal()}
        original, first_row, separator = read_cells(source, known)
        path = source if isinstance(source, Path) else "The data frame"
        parts = {c.name: [*spread(c, parses_text=key_of(c.name) not in known)] for c in original}
        columns = [cells for each in parts.values() for cells in each]
        if twice := [name for name, n in Counter(c.name for c in columns).items() if n > 1]:
            raise ConfigurationError(f"{path} has two columns for {twice[0]!r}. Rename one.")
        groups = {name: [cells.name for cells in each] for name, each in parts.items()}
        sheet = cls(path, pl.DataFrame(columns), original, groups, first_row, separator, decimal)
        return sheet.without_blank_rows()

    def with_column(self, name: str, values: Array) -> Self:
        whole = np.zeros(self.frame.height, values.dtype)
        whole[slice(None) if self.chosen is None else self.chosen] = values
        return dataclasses.replace(self, frame=self.frame.with_columns(pl.Series(name, whole)))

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
        alike = alike or [name for name in self.names if name == f"column_{wanted}"]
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

    def require_all(self, wanted: Iterable[Any] | None, user: str) -> list[str]:
        """The name of a list or a record stands for all its entries."""
        groups = (self.groups.get(name) or [self.require(name, user)] for name in wanted or ())
        return list(dict.fromkeys(name for group in groups for name in group))

    def row(self, index: int) -> int:
        return self.first_row + int(index if self.chosen is None else self.chosen[index])

    def refuse(self, name: str, index: int, problem: str) -> NoReturn:
        raise ConfigurationError(f"{self.path}, row {self.row(index)}, column {name!r}: {problem}")
