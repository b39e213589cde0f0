"""How each of a table's episodes ends."""

from collections.abc import Mapping

import numpy as np

from lightning_rl.data.logs.tables import cells
from lightning_rl.data.logs.tables.sheet import Sheet
from lightning_rl.types import Array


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
