"""What a user can say about a table."""

from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from typing import Any, Literal, Self

from lightning_rl.errors import require_choice


@dataclass
class TableOptions:
    """How to read a table. A column that is not named here is found by its usual names.

    Args:
        episode: The column that says which episode a row belongs to.
        action: The column of the decisions.
        reward: The column of what each decision earned.
        terminated: The column that is true where nothing can follow.
        truncated: The column that is true where the record stops though the episode would go on.
        step: The column that orders an episode's rows. An empty name keeps the file's order.
        features: The columns of the observation. By default all others but dates and identifiers.
        ignore: Columns to leave out of the observation.
        categories: Columns whose numbers are codes, and not amounts.
        decimal: The decimal mark, for a file that does not show which it is.
        stops_terminate: Whether an episode that stops without a flag has terminated.
    """

    episode: str | None = None
    action: str | None = None
    reward: str | None = None
    terminated: str | None = None
    truncated: str | None = None
    step: str | None = None
    features: list[str] | None = None
    ignore: list[str] = field(default_factory=list)
    categories: list[str] = field(default_factory=list)
    decimal: Literal["point", "comma"] | None = None
    stops_terminate: bool = False

    @classmethod
    def of(cls, given: Mapping[str, Any]) -> Self:
        for name in given:
            require_choice("Each key of table", name, [each.name for each in fields(cls)])
        return cls(**given)

    def __post_init__(self) -> None:
        if self.decimal is not None:
            require_choice("table.decimal", self.decimal, ("point", "comma"))
        for name in ("features", "ignore", "categories"):
            if isinstance(one := getattr(self, name), str):
                setattr(self, name, [one])
