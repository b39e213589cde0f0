"""An env's spaces as the columns of a table."""

import math
from collections.abc import Iterator
from typing import Any

from lightning_rl.spaces import Description, Spaces
from lightning_rl.spaces.table_terms import TableTerms


def terms_of(spaces: Spaces) -> TableTerms:
    """A column for each number of the observation. Joint actions are written like `2 0 1`."""
    if spaces.table is not None:
        return spaces.table
    count, start = spaces.require_discrete_actions(), spaces.action_start
    actions: list[Any] = list(range(start, start + count))
    if (joint := spaces.joint_actions) is not None:
        actions = [" ".join(map(str, each.ravel())) for each in joint.table]
    columns = list(_columns(spaces.description["observation"], ""))
    return TableTerms({"columns": columns, "actions": actions})


def _columns(space: Description, path: str) -> Iterator[list[Any]]:
    for key, part in space.get("parts", ()):
        is_named = path or isinstance(key, str)
        yield from _columns(part, f"{path}.{key}".lstrip(".") if is_named else f"observation.{key}")
    name = path or "observation"
    entries: list[Any] = []
    if space["type"] == "Box":
        entries = [None] * math.prod(space["shape"])
    elif space["type"] == "Discrete":
        entries = [list(range(space["start"], space["start"] + space["n"]))]
    elif space["type"] == "MultiDiscrete":
        pairs = zip(space["start"], space["n"], strict=True)
        entries = [list(range(start, start + size)) for start, size in pairs]
    for index, labels in enumerate(entries):
        yield [f"{name}_{index}" if entries[1:] else name, labels]
