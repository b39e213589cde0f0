"""Text that a spreadsheet shows, and does not compute."""

import re

_FORMULA = re.compile(r"\s*[=+\-@]")
_SIGNED_NUMBER = re.compile(r"\s*[+-][.,]?\d[\d.,]*([eE][+-]?\d+)?%?\s*")


def as_cell(text: str) -> str:
    """With an apostrophe before what would be a formula."""
    return f"'{text}" if _FORMULA.match(text) and not _SIGNED_NUMBER.fullmatch(text) else text


def from_cell(cell: str) -> str:
    return cell[1:] if cell[:1] == "'" and as_cell(cell[1:]) == cell else cell
