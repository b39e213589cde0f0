"""The form in which a bound is reported."""

from typing import NamedTuple


class Bound(NamedTuple):
    value: float
    meaning: str
    """What the value is, and where the paper gives it."""
    hidden_constant: bool = False
    """Whether the paper states only its order, so that a constant was taken as 1."""
    vacuous: str | None = None
    """Why the bound says nothing at these inputs, if that is so."""
