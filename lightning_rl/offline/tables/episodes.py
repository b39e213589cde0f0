"""A table's rows in the order of their episodes and steps, and how each episode ends."""

import contextlib
import itertools
from collections.abc import Iterator, Mapping

import numpy as np
import polars as pl

from lightning_rl.errors import ConfigurationError
from lightning_rl.offline.tables import cells
from lightning_rl.offline.tables.sheet import Sheet
from lightning_rl.types import Array

_DAYS = ["%Y-%m-%d", "%Y-%m", "%d-%m-%y", "%m-%d-%y", "%d-%m-%Y", "%m-%d-%Y"]
_DAYS += ["%d-%B-%y", "%d-%B-%Y", "%B-%d-%Y", "%m-%Y", "%B-%Y"]
_CLOCKS = ("", "-%H:%M", "-%H:%M:%S", "-%I:%M-%p", "-%I:%M:%S-%p")
_ISO_CLOCKS = ("T%H:%M", "T%H:%M:%S%.f", "T%H:%M:%S%.f%#z")


def in_order(sheet: Sheet, episode: str, step: str | None) -> tuple[Sheet, Array, list[str]]:
    """The sorted rows, whether each is its episode's last, and any warning."""
    episodes, warnings = _episode_numbers(sheet, episode), []
    if step is None:
        order = np.argsort(episodes, kind="stable")
    else:
        readings = _times(sheet, step)
        order, *others = (np.lexsort((times, episodes)) for times in readings)
        for other in others:
            if (differs := order != other).any():
                sheet.refuse(
                    step,
                    index := int(order[differs.argmax()]),
                    f"{sheet.text(step)[index]!r} may have the day or the month first, and that "
                    "changes the order. Write the dates like 2024-01-31, or add a step column.",
                )
    is_last = np.append(np.diff(episodes[order]) != 0, True)
    if (np.diff(order) < 0).any():
        sheet = sheet.take(order)
    if step is not None:
        warnings = _check_gaps(sheet, step, np.diff(readings[0][order]), ~is_last[:-1])
    return sheet, is_last, warnings


def dates_that_run_back(sheet: Sheet, is_last: Array) -> Iterator[str]:
    """For a table with no step column, a warning for each column that looks like one."""
    for name in (each for each in sheet.names if cells.kind_of(sheet, each) == "date"):
        with contextlib.suppress(ConfigurationError):  # It is left out, so it need not be sound.
            if all(((np.diff(each) < 0) & ~is_last[:-1]).any() for each in _times(sheet, name)):
                yield (
                    f"The rows are taken in the file's order, in which the dates in {name!r} run "
                    "backwards. If those give the order, name that column as table.step."
                )


def _episode_numbers(sheet: Sheet, name: str) -> Array:
    """They do not depend on the order of the rows, nor on how a number is written."""
    indices, texts = cells.codes(sheet, name)
    values = pl.Series(texts).cast(pl.Float64, strict=False).to_numpy()
    return np.argsort(np.argsort(values, kind="stable"))[indices]


def _times(sheet: Sheet, name: str) -> list[Array]:
    """Each way in which the whole column can be read."""
    if cells.kind_of(sheet, name) != "date":
        fix = "Write numbers or dates, or name another column as table.step."
        return [cells.numbers(sheet, name, fix)]
    if (given := sheet.raw(name)).dtype.is_temporal():
        readings = [given]
    else:
        text = sheet.text(name)
        iso, dashed = text.str.replace(" ", "T"), text.str.replace_all(r"[/., ]+", "-")
        forms = [(iso, "%Y-%m-%d" + clock) for clock in _ISO_CLOCKS]
        forms += [(dashed, day + clock) for day, clock in itertools.product(_DAYS, _CLOCKS)]
        tried = [(each, form, _dates(each.drop_nulls().head(1), form)) for each, form in forms]
        readings = [_dates(each, form) for each, form, first in tried if not first.has_nulls()]
        readings = readings or [_dates(*forms[0])]
    if (best := min(readings, key=pl.Series.null_count)).has_nulls():
        cell = sheet.text(name)[index := best.is_null().arg_true()[0]]
        problem = "the date is missing" if cell is None else f"{cell!r} cannot be read as a date"
        sheet.refuse(name, index, f"{problem}. Write the dates like 2024-01-31 18:30.")
    return [each.to_physical().to_numpy() for each in readings if not each.has_nulls()]


def _dates(text: pl.Series, form: str) -> pl.Series:
    dates = text.str.to_datetime(form, strict=False)
    return dates.set((dates.dt.year() < 1000).fill_null(False), None)  # %Y takes any digits.


def _check_gaps(sheet: Sheet, name: str, gaps: Array, is_within: Array) -> list[str]:
    if (is_tied := is_within & (gaps == 0)).any():
        index = int(is_tied.argmax())
        sheet.refuse(
            name,
            index + 1,
            f"row {sheet.row(index)} of the same episode has {sheet.text(name)[index]!r} too. "
            "Remove a row that is repeated, write the steps as whole numbers or dates, or name "
            "another column as table.step.",
        )
    is_skip = is_within & (gaps != 1)
    counts = (gaps % 1 == 0).all() and (is_within & ~is_skip).any()
    if not (is_skip.any() and counts and cells.kind_of(sheet, name) == "number"):
        return []
    return [
        f"{sheet.path}: {name!r} skips in {is_skip.sum():,} places, first before row "
        f"{sheet.row(int(is_skip.argmax()) + 1)}. The row after a gap is taken as the next step."
    ]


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
