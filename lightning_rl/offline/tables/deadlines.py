"""Episodes that end at a fixed step, in which the count of steps is part of the state."""

import dataclasses
from collections.abc import Mapping

import numpy as np

from lightning_rl.errors import ConfigurationError
from lightning_rl.offline.tables import cells, columns, episodes
from lightning_rl.offline.tables.sheet import Sheet
from lightning_rl.spaces.table_terms import TableTerms
from lightning_rl.types import Array

COUNT = "steps_taken"
"""The column that is added where the table does not count the steps."""
_ENOUGH_EPISODES = 10


def has_deadline(is_last: Array, terminated: Array) -> bool:
    """Whether many episodes terminate at one step, which none outlasts."""
    steps = episodes.positions(is_last)
    last = steps[terminated].max(initial=0)
    at_the_end = (terminated & (steps == last)).sum()
    is_usual = at_the_end >= max(_ENOUGH_EPISODES, terminated.sum() / 10)
    return bool(last and is_usual and at_the_end == (steps == last).sum())


def with_the_step(
    sheet: Sheet, chosen: columns.Features, roles: Mapping[str, str], is_last: Array
) -> tuple[Sheet, columns.Features]:
    """Before a deadline, a state's value depends on the steps that are left."""
    steps = episodes.positions(is_last)

    def counts_them(name: str) -> bool:
        codes = sheet.raw(name).rank("dense").fill_null(0).to_numpy()
        pairs = np.unique(steps * (len(sheet) + 1) + codes)
        return len(pairs) == len(np.unique(codes)) == steps.max() + 1

    if any(map(counts_them, chosen.names)):
        return sheet, chosen
    step = roles.get("step")
    if not (step and cells.kind_of(sheet, step) == "number" and counts_them(step)):
        sheet, step = sheet.with_column(COUNT, steps), COUNT
    unused = dict.fromkeys(chosen.following, "it tells what came next")
    return sheet, columns.Features([*chosen.names, step], chosen.left_out | unused, [])


def with_known_count(
    sheet: Sheet, terms: TableTerms, is_last: Array, may_start_late: bool
) -> Sheet:
    """For a model that needs it. Rows can be counted only from their episodes' first."""
    if COUNT not in terms.columns or sheet.find(COUNT):
        return sheet
    steps = episodes.positions(is_last)
    if may_start_late and steps.max() < terms.numbers[COUNT]["high"]:
        raise ConfigurationError(
            f"The model's episodes end at a deadline, and none in {sheet.path} is that long, so it "
            f"is not known where they begin. Add a column {COUNT!r}, with the number of decisions "
            "before each row in its episode."
        )
    return sheet.with_column(COUNT, steps)


def counted_for_decisions(sheet: Sheet, terms: TableTerms) -> Sheet:
    """`with_known_count` for rows that stay in their order."""
    if COUNT not in terms.columns or sheet.find(COUNT):
        return sheet
    found = {role: sheet.find(terms.roles.get(role, "")) for role in ("episode", "step")}
    roles = {role: name for role, name in found.items() if name}
    ordered = episodes.in_order(sheet, episodes.episode_numbers(sheet, roles), roles.get("step"))
    counted = with_known_count(ordered.sheet, terms, ordered.is_last, may_start_late=True)
    return dataclasses.replace(counted, chosen=sheet.chosen)
