"""A table's rows in the order of their episodes and steps, and how each episode ends."""

import contextlib
import itertools
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
import polars as pl

from lightning_rl.errors import ConfigurationError
from lightning_rl.offline.tables import cells
from lightning_rl.offline.tables.formats import bare_key
from lightning_rl.offline.tables.options import TableOptions
from lightning_rl.offline.tables.sheet import Sheet
from lightning_rl.types import Array

END_ROLES = ("terminated", "truncated", "done")
_TIMES = ("time", "timestamp", "datetime", "date")
_ZONE = r"\d:\d\d(\.\d+)? ?(Z|[-+]\d\d(:?\d\d)?)$"
_HOUR = 3_600_000_000
_DAYS = ["%Y-%m-%d", "%Y-%m", "%d-%m-%y", "%m-%d-%y", "%d-%m-%Y", "%m-%d-%Y"]
_DAYS += ["%d-%B-%y", "%d-%B-%Y", "%B-%d-%Y", "%m-%Y", "%B-%Y"]
_CLOCKS = ("", "-%H:%M", "-%H:%M:%S", "-%I:%M-%p", "-%I:%M:%S-%p")
_ISO_CLOCKS = ("T%H:%M", "T%H:%M%#z", "T%H:%M:%S%.f", "T%H:%M:%S%.f%#z")


class Order(NamedTuple):
    sheet: Sheet
    """With the rows sorted."""
    is_last: Array
    """Whether each row is its episode's last."""
    precedes_gap: Array
    """Whether the episode's next step is not in the table."""


def episode_numbers(sheet: Sheet, roles: Mapping[str, str]) -> Array:
    """They do not depend on the order of the rows, nor on how a number is written."""
    if (name := roles.get("episode")) is None:
        if not (ends := [cells.flags(sheet, roles[role]) for role in END_ROLES if role in roles]):
            return np.arange(len(sheet))
        return np.append(0, np.any(ends, 0)[:-1].cumsum())
    indices, texts = cells.codes(sheet, name)
    keys = pl.Series(texts).str.to_lowercase().str.replace(r"^(\d+)\.0$", "$1")
    if keys.n_unique() < len(keys):
        cells.require_one_spelling(sheet, name, indices, texts, keys.to_list())
    values = pl.Series(texts).cast(pl.Float64, strict=False).to_numpy()
    return np.argsort(np.argsort(values, kind="stable"))[indices]


def in_order(sheet: Sheet, episodes: Array, step: str | None) -> Order:
    order = as_filed = np.argsort(episodes, kind="stable")
    is_last = np.append(np.diff(episodes[order]) != 0, True)
    precedes_gap = np.zeros(len(sheet), bool)
    if step is not None and not is_last.all():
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
        _require_no_clock_change(sheet.take(as_filed), step, readings[0][as_filed], ~is_last[:-1])
        precedes_gap[:-1] = _gaps(sheet.take(order), step, readings[0][order], ~is_last[:-1])
    return Order(sheet.take(order) if (np.diff(order) < 0).any() else sheet, is_last, precedes_gap)


def date_that_orders(sheet: Sheet, episodes: Array) -> str | None:
    """For a table with no step column: a date that runs backwards in every episode."""
    order, directions = np.argsort(episodes, kind="stable"), {}
    is_within = np.diff(episodes[order]) == 0
    for name in (each for each in sheet.names if cells.kind_of(sheet, each) == "date"):
        with contextlib.suppress(ConfigurationError):  # It is left out, so it need not be sound.
            moves = (np.diff(each[order])[is_within] for each in _times(sheet, name))
            directions[name] = [frozenset(np.sign(each).tolist()) for each in moves]
    if any({1} in each for each in directions.values()):
        return None
    backwards = [name for name, each in directions.items() if all(-1 in signs for signs in each)]
    if found := [name for name in backwards if {-1} in directions[name]]:
        return found[0]
    if backwards:
        raise ConfigurationError(
            f"In {sheet.path}, the dates in {backwards[0]!r} are not in the order of the rows. If "
            "they give the order, name that column as table.step; if not, set table.step to ''."
        )
    return None


def _require_no_clock_change(sheet: Sheet, name: str, times: Array, is_within: Array) -> None:
    """Clocks go back an hour early on a Sunday, in either hemisphere's autumn."""
    dtype = sheet.frame[name].dtype
    is_zoned = getattr(dtype, "time_zone", None) or sheet.text(name).str.contains(_ZONE).any()
    if cells.kind_of(sheet, name) != "date" or dtype == pl.Time or is_zoned:
        return
    moves, clock = np.diff(times), pl.Series(times[1:]).cast(pl.Datetime("us")).dt
    moves *= 1 if (moves[is_within] > 0).mean() >= 0.5 else -1
    is_autumn = (clock.weekday() == 7) & clock.month().is_in([4, 9, 10, 11])
    is_night = (is_autumn & clock.hour().is_between(1, 3)).to_numpy()
    if (goes_back := is_within & is_night & (moves <= 0) & (moves > -_HOUR)).any():
        sheet.refuse(
            name,
            int(goes_back.argmax()) + 1,
            "the clocks seem to go back here, so local times give no order. Write them in UTC or "
            "with their offsets, or set table.step to '' to keep the order of the file.",
        )


def _times(sheet: Sheet, name: str) -> list[Array]:
    """Each way in which the whole column can be read."""
    if cells.kind_of(sheet, name) != "date":
        fix = "Write numbers or dates, or name another column as table.step."
        return [cells.numbers(sheet, name, fix)]
    if (given := sheet.raw(name)).dtype.is_temporal():
        readings = [given if given.dtype == pl.Time else given.cast(pl.Datetime("us"))]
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
    dates = text.str.to_datetime(form, time_unit="us", strict=False)
    return dates.set((dates.dt.year() < 1000).fill_null(False), None)  # %Y takes any digits.


def _gaps(sheet: Sheet, name: str, times: Array, is_within: Array) -> Array:
    """Only a count of steps can skip one. Times may come at any intervals."""
    gaps = np.diff(times)
    if (is_tied := is_within & (gaps == 0)).any():
        index = int(is_tied.argmax())
        sheet.refuse(
            name,
            index + 1,
            f"row {sheet.row(index)} of the same episode has {sheet.text(name)[index]!r} too. "
            "Remove a row that is repeated, write the steps as whole numbers or dates, or name "
            "another column as table.step.",
        )
    is_time = cells.kind_of(sheet, name) == "date" or bare_key(name) in _TIMES
    counts = not is_time and (gaps % 1 == 0).all() and (gaps[is_within] == 1).mean() >= 0.5
    return is_within & (gaps != 1) & counts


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
    sheet: Sheet, roles: Mapping[str, str], is_last: Array, decides: Array, options: TableOptions
) -> Array:
    may_end, ends = is_last | np.append(~decides[1:], False), {}
    for role in filter(roles.__contains__, END_ROLES):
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
    if ends.keys() >= {"terminated", "done"} and not options.terminated:
        steps = positions(is_last)
        terminated, done = ends["terminated"] & is_end, ends["done"] & is_end
        # A `done` is a termination or a cut, and a cut that no column flags is the step limit.
        is_early = steps < steps[is_end].max()
        if (terminated & ~done).any() or (done & ~terminated & not_cut & is_early).any():
            raise ConfigurationError(
                f"The columns {roles['terminated']!r} and {roles['done']!r} of {sheet.path} "
                "disagree on how episodes end. Name the one for a true end as table.terminated, "
                "and one for a step limit as table.truncated."
            )
    terminated = ends.get("terminated", ends.get("done", False) & not_cut)
    are_one_offs = is_last.all() and not ends and "episode" not in roles
    return is_end & (terminated | ((options.stops_terminate or are_one_offs) & not_cut))


def positions(is_last: Array) -> Array:
    """The number of rows before each in its episode."""
    rows = np.arange(len(is_last))
    return rows - np.maximum.accumulate(rows * np.roll(is_last, 1))
