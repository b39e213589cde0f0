"""An env's spaces as the columns of a table."""

from collections.abc import Iterator
from typing import Any

from lightning_rl.spaces import Leaf, Spaces
from lightning_rl.spaces.table_terms import TableTerms


def terms_of(spaces: Spaces) -> TableTerms:
    """A column for each number of the observation. Joint actions are written like `2 0 1`."""
    if spaces.table is not None:
        return spaces.table
    count, start = spaces.require_discrete_actions(), spaces.action_start
    actions: list[Any] = list(range(start, start + count))
    if (joint := spaces.joint_actions) is not None:
        actions = [" ".join(map(str, each.ravel())) for each in joint.table]
    return terms_with(spaces, actions)


def terms_with(spaces: Spaces, actions: list[Any]) -> TableTerms:
    columns = [column for leaf in spaces.leaves for column in _columns(leaf)]
    return TableTerms({"columns": columns, "actions": actions})


def _columns(leaf: Leaf) -> Iterator[list[Any]]:
    is_named = leaf.path and isinstance(leaf.path[0], str)
    name = leaf.name if is_named else ".".join(map(str, ("observation", *leaf.path)))
    entries: list[Any] = [list(choice) for choice in leaf.choices] or [None] * leaf.size
    for index, labels in enumerate(entries):
        yield [f"{name}_{index}" if len(entries) > 1 else name, labels]
