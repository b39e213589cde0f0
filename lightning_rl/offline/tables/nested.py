"""Vectors and records in a table's cells, as a column for each entry."""

from collections.abc import Iterator
from typing import Any

import polars as pl

from lightning_rl.errors import ConfigurationError

_MOST_ENTRIES = 10_000
_LIST, _TUPLE = r"\[([-+\d\s.,;e\[\]]|nan|true|false)*\]", r"\([-+\d\s.e]+, [-+\d\s.,e]*\)"
_WRITTEN_VECTOR = rf"(?i)^\s*({_LIST}|{_TUPLE})\s*$"


def spread(cells: pl.Series, *, parses_text: bool = True) -> Iterator[pl.Series]:
    """`x` becomes `x_0`, `x_1` or `x_speed`. Durations become seconds, and bytes text."""
    dtype, name = cells.dtype, cells.name
    if dtype == pl.String and parses_text and _are_written_vectors(cells):
        yield from _entries(name, cells.str.extract_all(r"[^\s,;\[\]()]+"))
    elif isinstance(dtype, pl.List | pl.Array):
        yield from _entries(name, cells.cast(pl.List(dtype.inner)))
    elif isinstance(dtype, pl.Struct):
        for field in cells.struct.unnest():
            yield from spread(field.alias(f"{name}_{field.name}"))
    elif dtype == pl.Duration:
        yield cells.dt.total_microseconds() / 1e6
    else:
        yield cells.bin.encode("hex") if dtype == pl.Binary else cells


def _are_written_vectors(cells: pl.Series) -> bool:
    """As JSON, Python and NumPy print them."""
    parts = cells.head(100), cells
    return all(part.str.contains(_WRITTEN_VECTOR).all() for part in parts) and cells.count() > 0


def _entries(name: str, lists: pl.Series) -> Iterator[pl.Series]:
    length: Any = lists.list.len().max() or 1
    if length > _MOST_ENTRIES:
        raise ConfigurationError(
            f"The column {name!r} holds lists of {length:,} entries, above the limit of "
            f"{_MOST_ENTRIES:,}. Drop it, or save the log as a Minari dataset."
        )
    for place in range(length):
        yield from spread(lists.list.get(place, null_on_oob=True).alias(f"{name}_{place}"))
