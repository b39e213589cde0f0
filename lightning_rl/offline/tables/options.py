"""What a user can say about a table."""

from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from typing import Any, Literal, Self

from lightning_rl.errors import require_between, require_choice


@dataclass
class TableOptions:
    """How to read a table. A column that is not named here is found by its usual names.

    Args:
        episode: The column that says which episode a row belongs to. With none, or with an empty
            name, the end flags divide the rows, or else each row is a decision on its own.
        action: The column of the decisions.
        reward: The column of what each decision earned.
        terminated: The column that is true where nothing can follow.
        truncated: The column that is true where the record stops though the episode would go on.
        step: The column that orders an episode's rows. An empty name keeps the file's order.
        features: The columns of the observation. By default all others but dates and identifiers.
        ignore: Columns to leave out of the observation.
        categories: Columns whose numbers are codes, and not amounts. Unless they are listed, each
            column of a few whole numbers is read as both.
        decimal: The decimal mark, for a file that does not show which it is.
        stops_terminate: Whether an episode that stops without a flag has terminated.
        propensity: The probability with which the logged action was taken: a column, or one number
            for all rows. With none, or with an empty name, it is learnt.
    """

    episode: str | None = None
    action: str | None = None
    reward: str | None = None
    terminated: str | None = None
    truncated: str | None = None
    step: str | None = None
    features: list[str | int] | None = None
    ignore: list[str | int] = field(default_factory=list)
    categories: list[str | int] | None = None
    decimal: Literal["point", "comma"] | None = None
    stops_terminate: bool = False
    propensity: float | str | None = None

    @classmethod
    def of(cls, given: Mapping[str, Any]) -> Self:
        for name in given:
            require_choice("Each key of table", name, [each.name for each in fields(cls)])
        return cls(**given)

    def column_of(self, role: str) -> str | None:
        """An empty name says that no column has the role, and `None` leaves that open."""
        given = getattr(self, role, None)
        return "" if isinstance(given, float) else given

    def __post_init__(self) -> None:
        if isinstance(given := self.propensity, int | float):  # Above 1, a column's number
            is_column = given > 1 and given % 1 == 0
            self.propensity = str(int(given)) if is_column else float(given)
        if isinstance(self.propensity, float):
            require_between("table.propensity", self.propensity, 0, 1, ends="(]")
        if self.decimal is not None:
            require_choice("table.decimal", self.decimal, ("point", "comma"))
        for name in ("episode", "action", "reward", "terminated", "truncated", "step"):
            if (column := getattr(self, name)) is not None:
                setattr(self, name, str(column))
        for name in ("features", "ignore", "categories"):
            if (given := getattr(self, name)) is not None:
                setattr(self, name, [*map(str, [given] if isinstance(given, str | int) else given)])
