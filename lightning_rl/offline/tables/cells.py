"""What a column's cells mean: numbers, flags or labels. Each refusal names a row."""

import re
from collections.abc import Sequence
from typing import Literal

import numpy as np
import polars as pl

from lightning_rl._utils.spreadsheets import from_cell
from lightning_rl.offline.tables.sheet import Sheet
from lightning_rl.spaces.table_terms import FLAG_WORDS, Label, Labels, are_flags, folded
from lightning_rl.types import Array

Kind = Literal["number", "flag", "date", "text", "empty"]

_MISSING = "the value is missing. Fill it in, as a blank is not taken to mean none, 0 or no."
_GAP_WORDS = ["na", "n/a", "#n/a", "nan", "null"]
_NO_NUMBER = [*_GAP_WORDS, "none", "-", "?"]
_CURRENCY = r"R?\p{Sc}|\b(USD|EUR|GBP|CHF|JPY)\b"
_MARKS = ("point", "comma")
_DATE = (
    r"(?i)^(\d{1,4}[-/.]\d{1,2}[-/.]\d{1,4}|\d{4}-\d\d$|\d{1,2}:\d\d"
    r"|((0?[1-9]|1[0-2])[/-]|(0[1-9]|1[0-2])\.)(19|20)\d\d$"
    r"|(\d{1,2}[- ])?(jan(uary)?|feb(ruary)?|mar(ch)?|apr(il)?|may|june?|july?|aug(ust)?"
    r"|sep(t|tember)?|oct(ober)?|(nov|dec)(ember)?)[- ]\d)"
)
_LARGEST_NUMBER = float(np.finfo(np.float32).max)


def kind_of(sheet: Sheet, name: str) -> Kind:
    """By most of its cells, so that a stray one is refused later and does not change the kind."""
    if (dtype := sheet.frame[name].dtype).is_temporal():
        return "date"
    if dtype.is_numeric():
        return "empty" if sheet.is_blank(name).all() else "number"
    if not len(text := sheet.sample().text(name).drop_nulls()):
        text = sheet.text(name).drop_nulls()
    if not len(text):
        return "empty"
    if text.str.to_lowercase().is_in(_GAP_WORDS).all() and is_missing(sheet, name).all():
        return "empty"
    text = text.filter(~text.str.to_lowercase().is_in(_NO_NUMBER))
    shares = {
        "number": max(_parsed(text, mark).count() for mark in _MARKS),
        "flag": are_flags(text.unique()) * len(text),
        "date": text.str.contains(_DATE).sum(),
    }
    is_most = {kind: count > len(text) / 2 for kind, count in shares.items()}
    if is_most["flag"] and shares["number"] < len(text):
        return "flag"
    return "date" if is_most["date"] else "number" if is_most["number"] else "text"


def is_missing(sheet: Sheet, name: str, *, among_numbers: bool = False) -> Array:
    """Blank, or a program's word for that. "None" may be a category, but is no number."""
    if sheet.frame[name].dtype != pl.String:
        return sheet.is_blank(name)
    words = sheet.text(name).str.to_lowercase()
    return words.is_in(_NO_NUMBER if among_numbers else _GAP_WORDS).fill_null(True).to_numpy()


def numbers(sheet: Sheet, name: str, fix: str = "Write it as a plain number.") -> Array:
    cells = sheet.raw(name)
    if cells.dtype.is_numeric() or cells.dtype == pl.Boolean:
        values = cells.cast(pl.Float64).to_numpy()
    else:
        values = _parsed(cells.cast(pl.String), decimal_mark(sheet, name)).to_numpy()
        _require_one_unit(sheet, name, values)
    if not (is_sound := np.abs(values) <= _LARGEST_NUMBER).all():
        cell = sheet.text(name)[index := int(is_sound.argmin())]
        is_missing = cell is None or cell.lower() in _NO_NUMBER
        problem = _MISSING if is_missing else f"{cell!r} is not a finite number. {fix}"
        sheet.refuse(name, index, problem)
    return values


def _require_one_unit(sheet: Sheet, name: str, values: Array) -> None:
    has_sign = sheet.text(name).str.ends_with("%").fill_null(False).to_numpy()
    if has_sign.any() and (is_plain := ~has_sign & (np.abs(values) > 0)).any():
        odd = has_sign if has_sign.sum() <= is_plain.sum() else is_plain
        problem = "percentages stand among plain numbers. Write them all in one way."
        sheet.refuse(name, int(odd.argmax()), problem)
    if sheet.sample().text(name).str.contains(_CURRENCY).any():
        signs = sheet.text(name).str.extract(_CURRENCY, 0)
        first = signs.drop_nulls()[0]
        if (is_other := signs != first).any():
            problem = f"other rows are in {first}. Convert them all to one currency."
            sheet.refuse(name, is_other.arg_true()[0], problem)


def decimal_mark(sheet: Sheet, name: str) -> str:
    """From the column itself, or else from the rest of the table."""
    if sheet.decimal is not None:
        return sheet.decimal
    if mark := _evident_mark(sheet.sample().text(name)):
        return mark
    cells = sheet.raw(name).cast(pl.String)
    if not cells.str.contains("[.,]").any():
        return "point"
    if mark := _evident_mark(cells):
        return mark
    others = (each for each in sheet.names if kind_of(sheet, each) == "number")
    marks = {_evident_mark(sheet.sample().text(each)) for each in others} - {None}
    if len(marks) == 1:
        return str(marks.pop())
    is_unclear = cells.str.contains("[.,]" if sheet.separator == ";" else ",").fill_null(False)
    is_unclear &= _parsed(cells, "point").is_not_null()
    if not is_unclear.any():
        return "point"
    sheet.refuse(
        name,
        index := is_unclear.arg_true()[0],
        f"the mark in {cells[index]!r} may set off decimals or thousands. Set table.decimal to "
        "point or comma.",
    )


def _evident_mark(cells: pl.Series) -> str | None:
    point, comma = (_parsed(cells, mark).count() for mark in _MARKS)
    return None if point == comma else "point" if point > comma else "comma"


def _parsed(cells: pl.Series, mark: str) -> pl.Series:
    """Null where a cell is no number. Thousands may be set off, with a currency or % beside."""
    plain = cells if mark == "point" else cells.str.replace_many([",", "."], [".", ","])
    values = plain.cast(pl.Float64, strict=False)
    if values.null_count() == cells.null_count():
        return values
    text = plain.str.replace_all(_CURRENCY, "").str.replace("−", "-").str.strip_chars()
    text = text.str.replace(r"^\(\s*(.+?)\s*\)$|^(.+)-$", "-$1$2")  # As accounts show a loss
    is_grouped = text.str.contains(r"^[+-]?\s*[1-9]\d{0,2}([,\s'’]\d{3})+(\.\d*)?\s*%?$")
    text = text.str.replace_all(r"[,\s'’]", "").zip_with(is_grouped.fill_null(False), text)
    return text.str.replace(r"\s*%$", "e-2").cast(pl.Float64, strict=False)


def flags(sheet: Sheet, name: str) -> Array:
    text = sheet.text(name)
    words = text.str.to_lowercase()
    values = words.replace_strict(FLAG_WORDS, default=None, return_dtype=pl.Float64)
    amounts = words.str.replace(",", ".").cast(pl.Float64, strict=False)
    is_flag = ((amounts == 0) | (amounts == 1)).fill_null(False)
    values = amounts.zip_with(is_flag, values)
    if values.has_nulls():
        cell = text[index := values.is_null().arg_true()[0]]
        problem = f"{cell!r} is neither true nor false. Write TRUE, yes or 1, or FALSE, no or 0."
        sheet.refuse(name, index, _MISSING if cell is None else problem)
    return values.to_numpy() == 1


def codes(sheet: Sheet, name: str) -> tuple[Array, list[str]]:
    """Each cell as an index into the column's different texts."""
    text = sheet.text(name)
    if text.has_nulls():
        sheet.refuse(name, text.is_null().arg_true()[0], _MISSING)
    texts = text.unique().sort()
    if not (texts.str.normalize() == texts).all():  # An accent has two encodings.
        texts = (text := text.str.normalize()).unique().sort()
    return text.cast(pl.Enum(texts)).to_physical().to_numpy().astype(np.int64), texts.to_list()


def labelled(sheet: Sheet, name: str) -> tuple[Array, list[Label]]:
    """As `codes`, with the labels in order. If all are plain numbers, they are given as numbers."""
    indices, texts = codes(sheet, name)
    labels: list[Label] = [from_cell(text) for text in texts]
    is_plain = [re.fullmatch(r"[-−]?(0|[1-9][\d.,]*|0[.,]\d+)([eE][-+]?\d+)?", t) for t in texts]
    if all(re.fullmatch(r"0|-?[1-9]\d{0,17}|[1-8]\d{18}", text, re.ASCII) for text in texts):
        labels = [int(text) for text in texts]  # A float would merge long ids.
    elif all(is_plain) and kind_of(sheet, name) == "number":
        values = _parsed(pl.Series(texts), decimal_mark(sheet, name))
        is_whole = (values % 1 == 0).all() and (values.abs() < 2**53).all()
        if not values.has_nulls():
            if not is_whole:
                require_one_spelling(sheet, name, indices, texts, values.to_list())
            labels = [int(value) if is_whole else value for value in values]
    else:
        keys = [folded(text).rstrip(".") for text in texts]
        require_one_spelling(sheet, name, indices, texts, keys)
    ordered = sorted(
        set(labels), key=lambda label: str(label).casefold() if isinstance(label, str) else label
    )
    places = {label: place for place, label in enumerate(ordered)}
    return np.array([places[label] for label in labels])[indices], ordered


def require_no_stand_ins(sheet: Sheet, name: str, fix: str) -> None:
    """For a column of text, in which a program's word for a gap would pass as a label."""
    text = sheet.text(name)
    if words := [each for each in text.unique().drop_nulls() if each.lower() in _GAP_WORDS]:
        index = text.is_in(words).arg_true()[0]
        sheet.refuse(name, index, f"{text[index]!r} looks like a missing value. Fill it in, {fix}.")


def require_one_spelling(
    sheet: Sheet, name: str, indices: Array, texts: list[str], keys: Sequence[Label]
) -> None:
    seen: dict[Label, str] = {}
    for code in np.argsort(-np.bincount(indices), kind="stable"):
        if (usual := seen.setdefault(keys[code], texts[code])) != texts[code]:
            problem = f"{texts[code]!r} is written {usual!r} elsewhere. Write both alike, or "
            sheet.refuse(name, int((indices == code).argmax()), problem + "rename one.")


def known_codes(sheet: Sheet, name: str, known: Labels, new: int | None = None) -> Array:
    """Each cell's index among a model's labels, or else `new`, if that is given."""
    indices, labels = labelled(sheet, name)
    found = [known.find(label) for label in labels]
    found = [new if index is None else index for index in found]
    if None in found:
        code = found.index(None)
        sheet.refuse(name, int((indices == code).argmax()), known.complaint(labels[code]))
    return np.array(found)[indices]
