"""Which column of a table plays which part, and what its features are."""

import re
from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import polars as pl

from lightning_rl.errors import ConfigurationError
from lightning_rl.offline.tables import cells
from lightning_rl.offline.tables.episodes import END_ROLES
from lightning_rl.offline.tables.formats import bare_key
from lightning_rl.offline.tables.options import TableOptions
from lightning_rl.offline.tables.sheet import Sheet
from lightning_rl.spaces.table_terms import (
    MASK_LIST,
    MASK_PREFIX,
    Labels,
    TableTerms,
    are_flags,
    key_of,
    listed,
)
from lightning_rl.types import Array

_USUAL_NAMES = {
    "episode": "episode episode_id episodes episode_number episode_no episode_index ep ep_id "
    "trajectory trajectory_id traj traj_id",
    "action": "action actions act decision",
    "reward": "reward rewards rew",
    "propensity": "propensity propensities propensity_score pscore action_prob action_probability",
    "terminated": "terminated terminal terminals termination terminations is_terminal",
    "truncated": "truncated truncation truncations timeout timeouts is_truncated "
    "timelimit.truncated info.timelimit.truncated",
    "done": "done dones is_done",
    "step": "step timestep step_id step_number step_no step_index t time timestamp datetime date",
}
USUAL_NAMES = {role: names.split() for role, names in _USUAL_NAMES.items()}
NEXT_PREFIX = "next_"
_REQUIRED = ("action", "reward")
_IDENTIFIER = re.compile(r"(?i:(^|[\W_])(id|uuid|guid))$|[a-z]I[dD]$")
_ROW_NUMBER = re.compile(r"(?i)index|idx|row|unnamed: [\d.]+|level_\d+|__index_level_\d+__")
_EARLIER = re.compile(r"(?i)(^|[\W_])(prev|previous|last|lag|lagged|prior)($|[\W_\d])")
_ROWS_COMPARED = 2000
_DATED = re.compile(r"(?i)(^|(?<!\bto)(?<!_to)[\W_])(date|datetime|timestamp)$")
_MOST_CATEGORIES = 1000
# With fewer rows or episodes, values may all differ by chance.
_ENOUGH_TO_TELL = 30


class Features(NamedTuple):
    names: list[str]
    left_out: dict[str, str]
    """Why, for each column."""
    following: list[str]
    """The columns of the next observation, if the table has one for each feature."""


def find_roles(sheet: Sheet, options: TableOptions, earlier: Mapping[str, str]) -> dict[str, str]:
    """`earlier` are the roles in the table that a model learnt from."""
    named = {role: options.column_of(role) for role in USUAL_NAMES}
    roles = {
        role: sheet.require(name, f"table.{role} names") for role, name in named.items() if name
    }
    for role, usual in USUAL_NAMES.items():
        if named[role] is None:
            found = (sheet.find(name) for name in (earlier.get(role), *usual) if name)
            free = [each for each in dict.fromkeys(found) if each and each not in roles.values()]
            if "T" in free and (free[1:] or not _is_whole(sheet, "T")):  # Then a temperature
                free.remove("T")
            if free:
                roles[role] = free[0]
    if lacking := [role for role in _REQUIRED if role not in roles]:
        raise ConfigurationError(
            f"{sheet.path} has no column for the {' or the '.join(lacking)}. Its columns are "
            f"{listed(sheet.names)}. Rename them, or name them with the table options, as in "
            f"{' '.join(f'--data.table.{role} NAME' for role in lacking)}."
        )
    if options.episode is None and roles.keys().isdisjoint(("episode", *END_ROLES)):
        _require_no_sign_of_episodes(sheet, roles)
    return roles


def _require_no_sign_of_episodes(sheet: Sheet, roles: Mapping[str, str]) -> None:
    step = roles.get("step", "")
    names = (name for name in sheet.names if name not in roles.values())
    for name in [*filter(_IDENTIFIER.search, names), *[step] * ("step" in key_of(step))]:
        if sheet.raw(name).n_unique() <= len(sheet) / 2:
            raise ConfigurationError(
                f"{sheet.path} has no column for the episode, but the values of {name!r} recur. "
                "Name the column that joins rows into episodes as table.episode, or if each row "
                "is a decision on its own, set table.episode to ''."
            )


def choose_features(
    sheet: Sheet,
    roles: Mapping[str, str],
    options: TableOptions,
    is_last: Array,
    needed: list[str] | None = None,
) -> Features:
    """`needed` are the columns of a model, which take the place of any choice."""
    ignored = sheet.require_all(options.ignore, "table.ignore names")
    given = needed
    if given is None and options.features is not None:
        given = sheet.require_all(options.features, "table.features names")
    free = [name for name in sheet.names if name not in (*roles.values(), *ignored)]
    free = [name for name in free if not _is_mask(sheet, name)]
    if given is not None:
        for role in ("action", "reward"):
            if roles[role] in given:
                raise ConfigurationError(
                    f"table.features lists {roles[role]!r}, which is the {role} and is not known "
                    "before the decision. Remove it."
                )
        names, left_out = [name for name in given if needed or name not in ignored], {}
        later = _successors(sheet, names, [name for name in free if name not in names], is_last)
    else:
        coded = sheet.require_all(options.categories, "table.categories names")
        reasons = {name: _reason_to_leave_out(sheet, name, roles, is_last) for name in free}
        left_out = {name: why for name, why in reasons.items() if why and name not in coded}
        names = [name for name in free if name not in left_out]
        counters = roles.get("episode"), roles.get("step")
        later = _successors(sheet, [n for n in sheet.names if n not in counters], names, is_last)
        _require_no_lags(sheet, {name: later[name] for name in later if name in names})
        names = [name for name in names if name not in later.values()]
    if not names:
        raise ConfigurationError(
            f"{sheet.path} has no column left for the observation, among {listed(sheet.names)}. "
            "List what was known at each decision in table.features."
        )
    # Where only some features have a successor, the next row has all that they say.
    following = [later[name] for name in names] if later.keys() >= set(names) else []
    unused = (name for name in later.values() if name not in following)
    return Features(names, left_out | dict.fromkeys(unused, "it tells what came next"), following)


def _successors(
    sheet: Sheet, names: Sequence[str], candidates: Sequence[str], is_last: Array
) -> dict[str, str]:
    """The candidate that holds a column's value of the next row, by its name or by its values."""
    rows = np.flatnonzero(~is_last)[:_ROWS_COMPARED]
    now, then = sheet.take(rows), sheet.take(rows + 1)
    by_key = {key_of(name): name for name in candidates}
    by_values: dict[tuple[Any, ...], list[str]] = {}
    for name in candidates:
        by_values.setdefault(_fingerprint(now, name), []).append(name)
    found = {}
    for name in names:
        key, values = key_of(name), _fingerprint(then, name)
        later = by_key.get(f"next{key}") or by_key.get(f"{key}next")
        changes = sum(a != b for a, b in zip(_fingerprint(now, name), values, strict=True))
        # A few equal values may be chance, unless the names are alike too.
        if not later and changes and len(set(values)) > 1 and by_values.get(values):
            other = by_values[values].pop(0)
            later = other if len(rows) >= _ENOUGH_TO_TELL / 3 or key in key_of(other) else None
        if later:
            found[name] = later
    return found


def _fingerprint(sheet: Sheet, name: str) -> tuple[Any, ...]:
    """Alike for 1 and 1.0, and for float32 and float64."""
    text = sheet.text(name)
    amounts = text.cast(pl.Float64, strict=False).cast(pl.Float32).cast(pl.String)
    return tuple(amounts.zip_with(amounts.is_not_null(), text))


def _require_no_lags(sheet: Sheet, later: dict[str, str]) -> None:
    """`prev_price` and `price` may both be known at the decision, or be the state and the next."""
    for name, other in later.items():
        if _EARLIER.search(name):
            raise ConfigurationError(
                f"In {sheet.path}, {other!r} holds what {name!r} holds in the next row. If it was "
                "known before the decision, list the columns in table.features. If not, put it in "
                "table.ignore."
            )


def _reason_to_leave_out(
    sheet: Sheet, name: str, roles: Mapping[str, str], is_last: Array
) -> str | None:
    kind = cells.kind_of(sheet, name)
    if kind == "empty":
        return "it is empty"
    if kind == "date" or _DATED.search(name):
        return "a date"
    if _ROW_NUMBER.fullmatch(name):
        return "a row number"
    if _IDENTIFIER.search(name) or _is_identifier(sheet, name, kind, is_last):
        return "an identifier"
    is_time = "step" in roles and bare_key(name) in map(key_of, USUAL_NAMES["step"])
    return "a second time column" if is_time and name != "T" else None


def _is_whole(sheet: Sheet, name: str) -> bool:
    return bool(sheet.sample().text(name).str.contains(r"^\d+$").all())


def _is_mask(sheet: Sheet, name: str) -> bool:
    if not re.match(rf"(?i)({NEXT_PREFIX})?({MASK_PREFIX}|{MASK_LIST}_\d+$)", name):
        return False
    return are_flags(sheet.sample().text(name).drop_nulls().str.replace(r"[.,]0*$", "").unique())


def _is_identifier(sheet: Sheet, name: str, kind: cells.Kind, is_last: Array) -> bool:
    """Text that seldom recurs, or whole numbers that count the rows or name the episodes."""
    if kind != "text" and not _is_whole(sheet, name):
        return False
    text = sheet.raw(name)
    count = text.n_unique()
    if count < _ENOUGH_TO_TELL:
        return False
    if count == is_last.sum() < len(sheet):
        changes = text.ne_missing(text.shift(-1)).to_numpy()
        if not (changes & ~is_last).any() and (kind == "text" or count > 10 * _ENOUGH_TO_TELL):
            return True
    if kind == "text":
        return count > min(_MOST_CATEGORIES, len(sheet) / 2)
    return count == len(sheet) and np.ptp(cells.numbers(sheet, name)) < 2 * count


def require_masks_of_actions(sheet: Sheet, actions: Labels, excused: Collection[str]) -> None:
    """A mistyped name would mask nothing. A number may be of an action that was never taken."""
    are_numbered = all(isinstance(label, int) for label in actions.labels)
    for name in sheet.names:
        if name in excused or name.casefold().startswith(NEXT_PREFIX) or not _is_mask(sheet, name):
            continue
        if actions.masked_by(name) is None and not (are_numbered and name[-1].isdigit()):
            raise ConfigurationError(
                f"The column {name!r} of {sheet.path} looks like a mask, but of none of the "
                f"actions {listed(actions.labels)}. Name it {MASK_PREFIX}<action>, or put it in "
                "table.ignore."
            )


def read_masks(sheet: Sheet, actions: Labels, prefix: str = MASK_PREFIX) -> Array | None:
    """An action without a column of its own is always legal."""
    masks = None
    for name in sheet.names:
        if (action := actions.masked_by(name, prefix)) is not None:
            masks = np.ones((len(sheet), len(actions.labels)), bool) if masks is None else masks
            masks[:, action] = cells.flags(sheet, name)
    return masks


def matching(sheet: Sheet, terms: TableTerms, candidates: Sequence[str] | None) -> list[str]:
    """The table's column for each of `terms`. An env's may go by the order of `candidates`."""
    if candidates is None or all(map(sheet.find, terms.columns)):
        return [sheet.require(name, "the model needs") for name in terms.columns]
    if len(candidates) != len(terms.columns):
        raise ConfigurationError(
            f"The env's observation has {len(terms.columns)} numbers, and {sheet.path} has "
            f"{len(candidates)} columns for it: {listed(candidates)}. List the right ones, in the "
            "env's order, in table.features."
        )
    return list(candidates)
