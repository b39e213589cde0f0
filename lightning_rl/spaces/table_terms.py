"""A table's own names for what a model sees and does, kept as plain data in its checkpoint."""

import math
import re
import unicodedata
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch

from lightning_rl.errors import ConfigurationError, suggestion
from lightning_rl.types import Array

Label = str | int | float
FLAG_WORDS = {
    **dict.fromkeys(("1", "true", "t", "yes", "y", "wahr", "vrai"), 1.0),
    **dict.fromkeys(("0", "false", "f", "no", "n", "falsch", "faux"), 0.0),
}
MASK_PREFIX, MASK_LIST = "legal_", "action_mask"
MISSING = "(missing)"
"""The label of a blank among categories."""
UNKNOWN = -1
"""The index of a category that a model has not seen."""
_MOST_LISTED = 12


def folded(text: object) -> str:
    """Alike for any letter case, and for any encoding of an accent."""
    return unicodedata.normalize("NFKC", str(text)).casefold()


def key_of(name: object) -> str:
    """What is left of a column's name without its letter case, spaces and punctuation."""
    return re.sub(r"[\W_]+", "", folded(name)) or str(name)


def listed(labels: Iterable[object]) -> str:
    words = [str(label) for label in labels]
    more = len(words) - _MOST_LISTED
    return ", ".join(words[:_MOST_LISTED]) + (f" and {more:,} more" if more > 0 else "")


class Labels:
    """The values of a column of categories or of actions, each with its index."""

    def __init__(self, column: str, labels: Sequence[Label]) -> None:
        self.column, self.labels = column, list(labels)
        self.spelling = _flag_or_number if are_flags(labels) else _number_or_text
        self._indices = {self.spelling(label): index for index, label in enumerate(labels)}
        self._indices |= {label: index for index, label in enumerate(labels)}

    def find(self, value: Any) -> int | None:
        return self._indices.get(value, self._indices.get(self.spelling(value)))

    def masked_by(self, column: str, prefix: str = MASK_PREFIX) -> int | None:
        """The action of a column like `legal_phone_call`, if there is one."""
        listed_as = prefix.replace(MASK_PREFIX, MASK_LIST)
        if entry := re.fullmatch(rf"{listed_as}_(\d+)", column):
            return self.find(int(entry[1]))
        if not column.casefold().startswith(prefix):
            return None
        name = column[len(prefix) :]
        alike = [n for n, label in enumerate(self.labels) if key_of(label) == key_of(name)]
        found = self.find(name)
        return alike[0] if found is None and len(alike) == 1 and not name[-1:].isdigit() else found

    def complaint(self, value: Any) -> str:
        return (
            f"The model has not seen {value!r} in the column {self.column!r}."
            f"{suggestion(str(value), map(str, self.labels))} It knows {listed(self.labels)}."
        )


def are_flags(labels: Iterable[object]) -> bool:
    """Single letters must be of one pair, as `F` and `N` may be female and not stated."""
    words = {folded(label).strip() for label in labels}
    letters = {word for word in words if len(word) == 1 and word.isalpha()}
    return words <= FLAG_WORDS.keys() and (letters <= {"t", "f"} or letters <= {"y", "n"})


def _number_or_text(value: Any) -> Any:
    """`Low` and `low` are one label, as are 5 and `5.0`."""
    text = folded(value).strip()
    try:
        return number if math.isfinite(number := float(text)) else text
    except ValueError:
        return text


def _flag_or_number(value: Any) -> Any:
    return FLAG_WORDS.get(spelling := _number_or_text(value), spelling)


def encode_numbers(values: torch.Tensor, facts: Mapping[str, Any]) -> torch.Tensor:
    """`(B,)` as rows of the amount, a flag for each of its `codes`, and one for a blank.

    A column of a few whole numbers may hold amounts or codes, so a network gets both.
    """
    flags = [values == code for code in facts["codes"]] + [values.isnan()] * facts["has_blanks"]
    amounts = values.masked_fill(values.isnan(), facts["typical"])
    return torch.stack([amounts, *(flag.to(values.dtype) for flag in flags)], 1)


def width_of(facts: Mapping[str, Any] | None) -> int:
    return 1 + len(facts["codes"]) + facts["has_blanks"] if facts else 1


class TableTerms:
    """Turns rows into flat observations: a number stays one, and a category becomes one-hot.

    Args:
        description: `columns`, as pairs of a name and its labels, which are `None` for a number;
            the labels of the `actions`; and the column that had each of the `roles`. A table that a
            model learnt from also has `numbers`: for each such column its `low`, `typical` and
            `high` values, its `codes`, and whether it `has_blanks`.
    """

    def __init__(self, description: Mapping[str, Any]) -> None:
        self.description = description
        self.columns = {
            name: None if labels is None else Labels(name, labels)
            for name, labels in description["columns"]
        }
        facts = description.get("numbers") or [None] * len(self.columns)
        self.numbers: dict[str, Any] = dict(zip(self.columns, facts, strict=True))
        self.roles: Mapping[str, str] = description.get("roles", {})
        self.actions = Labels(self.roles.get("action", "action"), description["actions"])
        widths = [
            width_of(self.numbers[name]) if labels is None else len(labels.labels)
            for name, labels in self.columns.items()
        ]
        ends = np.cumsum([0, *widths]).tolist()
        self.places = dict(zip(self.columns, map(slice, ends, ends[1:]), strict=True))
        self.width = ends[-1]

    def spaces(self) -> dict[str, Any]:
        """The description of the spaces, where there is no env to give one."""
        number = {"type": "Box", "shape": [], "stored_as": "float32"}
        parts = [
            [name, number | {"facts": self.numbers[name]} if each is None else _discrete(each)]
            for name, each in self.columns.items()
        ]
        observation = {"type": "Dict", "parts": parts, "is_row": True}
        return {"observation": observation, "action": _discrete(self.actions)}

    def difference(self, other: "TableTerms") -> str | None:
        if list(map(key_of, self.columns)) != list(map(key_of, other.columns)):
            return "columns"
        names = [*self.columns, self.actions.column]
        pairs = zip(names, self.spellings(), other.spellings(), strict=True)
        return next((f"values in {name!r}" for name, own, theirs in pairs if own != theirs), None)

    def spellings(self) -> list[Any]:
        parts = zip(
            (*self.columns.values(), self.actions), (*self.numbers.values(), None), strict=True
        )
        return [
            list(map(labels.spelling, labels.labels)) if labels else facts["codes"] if facts else []
            for labels, facts in parts
        ]

    def flat(self, columns: Sequence[Array]) -> Array:
        """From an array for each column, in which a category is its index and a blank is NaN."""
        flat = np.zeros((len(columns[0]), self.width), np.float32)
        for values, (name, labels) in zip(columns, self.columns.items(), strict=True):
            part = flat[:, self.places[name]]
            if labels is not None:
                part[np.arange(len(flat)), values] = 1
                part[values == UNKNOWN] = 1 / part.shape[1]
            elif (facts := self.numbers[name]) and (part.shape[1] > 1 or np.isnan(values).any()):
                part[:] = encode_numbers(torch.tensor(values, dtype=torch.float32), facts).numpy()
            else:
                part[:, 0] = values
        return flat

    def values(self, flat: Array) -> dict[str, Array]:
        """The inverse of `flat`, with each category as its label."""
        values = {}
        for name, labels in self.columns.items():
            part, facts = flat[:, self.places[name]], self.numbers[name]
            if labels is not None:
                values[name] = np.array(labels.labels)[part.argmax(1)]
            elif facts and facts["has_blanks"]:
                values[name] = np.where(part[:, -1], np.nan, part[:, 0])
            else:
                values[name] = part[:, 0]
        return values

    def mask_of(self, row: Mapping[str, Any]) -> list[bool]:
        """An action without a column of its own is legal."""
        legal = [True] * len(self.actions.labels)
        for name, value in _entries(row):
            if (action := self.actions.masked_by(str(name))) is not None:
                legal[action] = bool(_number(name, value))
        return legal

    def flat_row(self, row: Any) -> Array:
        """A batch of one, from a mapping of column names. Other columns are passed over."""
        if not isinstance(row, Mapping):
            raise ConfigurationError(
                f"The model learnt from a table, so give it a dict of {listed(self.columns)}, and "
                f"not a {type(row).__name__}."
            )
        row = dict(_entries(row))
        given, entries = {key_of(name): value for name, value in row.items()}, []
        for name in self.columns:
            if key_of(name) not in given:
                raise ConfigurationError(
                    f"There is no value for the column {name!r}. The model needs "
                    f"{listed(self.columns)}."
                )
            entries.append(np.array([self._entry(name, row.get(name, given[key_of(name)]))]))
        return self.flat(entries)

    def _entry(self, name: str, value: Any) -> float:
        """A text that is new may be a typing error, which a single decision could not mark."""
        is_blank = value is None or folded(value).strip() in ("", "nan", "<na>")
        if (labels := self.columns[name]) is None:
            return math.nan if is_blank and self.numbers[name] else _number(name, value)
        if (index := labels.find(MISSING if is_blank else value)) is None and not is_blank:
            raise ConfigurationError(labels.complaint(value))
        return UNKNOWN if index is None else index


def _entries(row: Mapping[Any, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Named as the columns of a table that held such lists and records."""
    for key, value in row.items():
        if isinstance(value, list | tuple | np.ndarray) and np.ndim(value):
            value = dict(enumerate(value))
        if isinstance(value, Mapping):
            yield from _entries(value, f"{prefix}{key}_")
        else:
            yield f"{prefix}{key}", value


def _discrete(labels: Labels) -> dict[str, Any]:
    return {"type": "Discrete", "n": len(labels.labels), "start": 0}


def _number(column: str, value: Any) -> float:
    number = _flag_or_number(value)
    if not isinstance(number, float):
        raise ConfigurationError(f"The column {column!r} needs a number, but has {value!r}.")
    return number
