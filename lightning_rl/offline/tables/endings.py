"""How each of a table's episodes ends."""

from collections.abc import Mapping, Sequence

import numpy as np

from lightning_rl.errors import ConfigurationError
from lightning_rl.offline.tables import cells
from lightning_rl.offline.tables.sheet import Sheet
from lightning_rl.spaces.table_terms import FLAG_WORDS
from lightning_rl.types import Array

_ENOUGH_TO_TELL = 30


def filled(base: Array, places: Array, values: Array) -> Array:
    filled = base.copy()
    filled[places] = values
    return filled


def find_decisions(sheet: Sheet, roles: Mapping[str, str], is_last: Array) -> Array:
    """False for an episode's last row if it has no action and no reward, and only shows a state."""
    last = np.flatnonzero(is_last & np.append(False, ~is_last[:-1]))
    ends = sheet.take(last)
    is_state = ends.is_blank(roles["action"]) & ends.is_blank(roles["reward"])
    return filled(np.ones(len(sheet), bool), last, ~is_state)


def find_terminations(
    sheet: Sheet, roles: Mapping[str, str], is_last: Array, decides: Array, stops_terminate: bool
) -> Array:
    may_end, ends = is_last | np.append(~decides[1:], False), {}
    for role in roles.keys() & {"terminated", "truncated", "done"}:
        given = np.flatnonzero(decides | ~sheet.is_blank(roles[role]))
        flags = filled(
            np.zeros(len(sheet), bool), given, cells.flags(sheet.take(given), roles[role])
        )
        if (is_early := flags & ~may_end).any():
            sheet.refuse(
                roles[role],
                index := int(is_early.argmax()),
                f"the episode ends here, but goes on in row {sheet.row(index + 1)}. Give each "
                "episode a name of its own; if the rows are out of order, add a step column.",
            )
        flags[:-1] |= flags[1:] & ~decides[1:]
        ends[role] = flags
    is_end = may_end & decides
    not_cut = ~ends.get("truncated", np.zeros_like(is_end))
    terminated = ends.get("terminated", ends.get("done", False) & not_cut)
    return is_end & (terminated | (stops_terminate & not_cut))


def require_no_unnamed_flag(
    sheet: Sheet, roles: Mapping[str, str], features: Sequence[str], is_last: Array
) -> None:
    """As a feature, a column like `churned` would make every episode seem to go on for ever."""
    if roles.keys() & {"terminated", "done"} or (~is_last).sum() < _ENOUGH_TO_TELL:
        return
    ongoing, ends = sheet.take(np.flatnonzero(~is_last)), sheet.take(np.flatnonzero(is_last))

    def words(rows: Sheet, name: str) -> set[float | None]:
        return {FLAG_WORDS.get(word.lower()) for word in rows.text(name).unique().drop_nulls()}

    for name in features:
        is_never_set = words(ongoing.sample(), name) <= {0} and words(ongoing, name) <= {0}
        if is_never_set and words(ends, name) in ({1}, {0, 1}):
            raise ConfigurationError(
                f"The column {name!r} of {sheet.path} is true only in the last rows of episodes. "
                "If it ends them, name it as table.terminated, or as table.truncated if only the "
                "record stops. Otherwise use table.ignore, or list it in table.features."
            )
