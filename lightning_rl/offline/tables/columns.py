"""Which column of a table plays which part."""

import re
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from lightning_rl.errors import ConfigurationError
from lightning_rl.offline.tables import cells
from lightning_rl.offline.tables.options import TableOptions
from lightning_rl.offline.tables.sheet import Sheet, bare_key
from lightning_rl.spaces.table_terms import MASK_PREFIX, Labels, are_flags, key_of, listed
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
