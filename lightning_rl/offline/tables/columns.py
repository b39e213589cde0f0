"""Which column of a table plays which part, and what its features are."""

import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from lightning_rl.errors import ConfigurationError
from lightning_rl.offline.tables import cells
from lightning_rl.offline.tables.options import TableOptions
from lightning_rl.offline.tables.sheet import Sheet, bare_key
from lightning_rl.spaces.table_terms import (
    FLAG_WORDS,
    MASK_PREFIX,
    Label,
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
    "terminated": "terminated terminal terminals termination terminations is_terminal",
    "truncated": "truncated truncation truncations timeout timeouts is_truncated",
    "done": "done dones is_done",
    "step": "step timestep step_id step_number step_no step_index t time timestamp datetime date",
}
USUAL_NAMES = {role: names.split() for role, names in _USUAL_NAMES.items()}
NEXT_PREFIX = "next_"
_REQUIRED = ("episode", "action", "reward")
_IDENTIFIER = re.compile(r"(?i:(^|[\W_])(id|uuid|guid)|^(index|idx|row|unnamed: \d+))$|[a-z]I[dD]$")
_DATED = re.compile(r"(?i)(^|(?<!\bto)(?<!_to)[\W_])(date|datetime|timestamp)$")
_MOST_CATEGORIES = 1000
# With fewer rows or episodes, values may all differ by chance.
_ENOUGH_TO_TELL = 30
_FIX = "Fix it, or list the column in table.categories or table.ignore."


class Features(NamedTuple):
    names: list[str]
    left_out: dict[str, str]
    """Why, for each column."""


def find_roles(sheet: Sheet, options: TableOptions, earlier: Mapping[str, str]) -> dict[str, str]:
    """`earlier` are the roles in the table that a model learnt from."""
    named = {role: getattr(options, role, None) for role in USUAL_NAMES}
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
    return roles


def next_column(sheet: Sheet, name: str) -> str | None:
    return sheet.find(NEXT_PREFIX + name) or sheet.find(f"{name}_next")


def choose_features(
    sheet: Sheet, roles: Mapping[str, str], options: TableOptions, is_last: Array
) -> Features:
    ignored = [sheet.require(name, "table.ignore names") for name in options.ignore]
    if options.features is not None:
        names = [sheet.require(name, "table.features names") for name in options.features]
        for role in ("action", "reward"):
            if roles[role] in names:
                raise ConfigurationError(
                    f"table.features lists {roles[role]!r}, which is the {role} and is not known "
                    "before the decision. Remove it."
                )
        names, left_out = [name for name in dict.fromkeys(names) if name not in ignored], {}
    else:
        coded = [sheet.require(name, "table.categories names") for name in options.categories]
        keys = {key_of(name) for name in sheet.names}
        of_next = {form for key in keys for form in (f"next{key}", f"{key}next")}
        others = [
            name
            for name in sheet.names
            if name not in (*roles.values(), *ignored)
            and key_of(name) not in of_next
            and not _is_mask(sheet, name)
        ]
        reasons = {
            name: None if name in coded else _reason_to_leave_out(sheet, name, roles, is_last)
            for name in others
        }
        names = [name for name in others if not reasons[name]]
        left_out = {name: reason for name, reason in reasons.items() if reason}
        if not all(next_column(sheet, name) for name in names):
            later = (name for name in sheet.names if key_of(name) in of_next)
            left_out |= dict.fromkeys(later, "it tells what came next")
    if not names:
        raise ConfigurationError(
            f"{sheet.path} has no column left for the observation, among {listed(sheet.names)}. "
            "List what was known at each decision in table.features."
        )
    return Features(names, left_out)


def _reason_to_leave_out(
    sheet: Sheet, name: str, roles: Mapping[str, str], is_last: Array
) -> str | None:
    kind = cells.kind_of(sheet, name)
    if kind == "empty":
        return "it is empty"
    if kind == "date" or _DATED.search(name):
        return "a date"
    if _IDENTIFIER.search(name) or _is_identifier(sheet, name, kind, is_last):
        return "an identifier"
    is_time = "step" in roles and bare_key(name) in map(key_of, USUAL_NAMES["step"])
    return "a second time column" if is_time and name != "T" else None


def _is_whole(sheet: Sheet, name: str) -> bool:
    return bool(sheet.sample().text(name).str.contains(r"^\d+$").all())


def _is_mask(sheet: Sheet, name: str) -> bool:
    words = sheet.sample().text(name).drop_nulls().str.replace(r"[.,]0*$", "").unique()
    return name.casefold().startswith(MASK_PREFIX) and are_flags(words)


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


def stray_masks(sheet: Sheet, actions: Labels) -> dict[str, str]:
    masks = (name for name in sheet.names if _is_mask(sheet, name))
    strays = (name for name in masks if actions.masked_by(name) is None)
    return dict.fromkeys(strays, "no action has that name")


def read_masks(sheet: Sheet, actions: Labels, prefix: str = MASK_PREFIX) -> Array | None:
    """An action without a column of its own is always legal."""
    masks = None
    for name in sheet.names:
        if (action := actions.masked_by(name, prefix)) is not None:
            masks = np.ones((len(sheet), len(actions.labels)), bool) if masks is None else masks
            masks[:, action] = cells.flags(sheet, name)
    return masks


def own_columns(
    parts: Sequence[tuple[Sheet, Sequence[str]]], coded: Sequence[str]
) -> list[list[Any]]:
    """The `columns` of new terms. `parts` are the observation's rows and names, then the next's."""
    sheet, names = parts[0]
    columns: list[list[Any]] = []
    for place, name in enumerate(names):
        if name not in coded and (kind := cells.kind_of(sheet, name)) in ("number", "flag"):
            columns.append([name, None])
        elif name not in coded and kind == "date":
            sheet.refuse(name, 0, "a date is no feature. Give a number, such as an age in days.")
        else:
            if name not in coded:
                cells.require_no_stand_ins(sheet, name, "or list the column in table.categories")
            seen = [label for rows, each in parts for label in cells.labelled(rows, each[place])[1]]
            labels: list[Label] = list(dict.fromkeys(seen))
            columns.append([name, labels])
    return columns


def values_of(sheet: Sheet, name: str, labels: Labels | None) -> Array:
    if not len(sheet):
        return np.empty(0, int)
    if labels is not None:
        return cells.known_codes(sheet, name, labels)
    is_flag = cells.kind_of(sheet, name) == "flag"
    values = cells.flags(sheet, name) if is_flag else cells.numbers(sheet, name, _FIX)
    return values.astype(np.float32)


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
