"""From a table with a row for each step to a `Log`, with what the user is told about it."""

from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

from lightning_rl.errors import ConfigurationError
from lightning_rl.networks.scales import typical_size
from lightning_rl.offline.env_terms import terms_of
from lightning_rl.offline.log import Log, pieces
from lightning_rl.offline.tables import cells, columns
from lightning_rl.offline.tables.episodes import (
    dates_that_run_back,
    filled,
    find_decisions,
    find_terminations,
    in_order,
)
from lightning_rl.offline.tables.options import TableOptions
from lightning_rl.offline.tables.sheet import Sheet
from lightning_rl.spaces import Spaces
from lightning_rl.spaces.table_terms import MASK_PREFIX, TableTerms, listed
from lightning_rl.steps import Steps
from lightning_rl.types import Array

_MOST_ACTIONS = 1000
_FEW_ACTIONS = 20
_ENOUGH_EPISODES = 20
_GIVES_AWAY = 0.95
"""The share of the reward's variance that a column explains, if it gives the reward away."""
_ROWS_SEARCHED_FOR_LEAKS = 100_000
_ROWS_PER_GROUP = 20
_ODD = 100  # Times the typical distance from the median


class _Rows(NamedTuple):
    """What the sorted rows hold. `action` and `reward` are 0 in a row that is only a last state."""

    before: list[Array]
    after: list[Array] | None
    action: Array
    reward: Array
    terminated: Array
    is_last: Array
    next_masks: Array | None


def read_table(path: Path, options: TableOptions, like: Spaces | None) -> Log:
    """`like` are the spaces of an env or of a model, in whose terms the table is then read."""
    known = None if like is None else terms_of(like)
    earlier = known.roles if known else {}
    named = [getattr(options, role, None) or "" for role in columns.USUAL_NAMES]
    usual = [name for names in columns.USUAL_NAMES.values() for name in names]
    sheet = Sheet.read(path, [*usual, *earlier.values(), *filter(None, named)], options.decimal)
    roles = columns.find_roles(sheet, options, earlier)
    sheet, is_last, warnings = in_order(sheet, roles["episode"], roles.get("step"))
    if "step" not in roles and options.step is None:
        warnings += dates_that_run_back(sheet, is_last)

    if like and known and like.table:
        features = columns.Features(columns.matching(sheet, known, None), {})
    else:
        features = columns.choose_features(sheet, roles, options, is_last)
        if options.features is None and not options.stops_terminate:
            columns.require_no_unnamed_flag(sheet, roles, features.names, is_last)
        if known:
            features = features._replace(names=columns.matching(sheet, known, features.names))
    decides = find_decisions(sheet, roles, is_last)
    terminated = find_terminations(sheet, roles, is_last, decides, options.stops_terminate)
    decisions, continuing = np.flatnonzero(decides), np.flatnonzero(decides & ~terminated)
    decided = sheet if decides.all() else sheet.take(decisions)
    parts = [(sheet, features.names)]
    if next_names := _next_columns(sheet, features.names):
        parts.append((sheet.take(continuing), next_names))

    terms = _terms(parts, decided, roles, options, known)
    spaces = Spaces({**(like.description if like else terms.spaces()), "table": terms.description})
    before, *after = (
        [columns.values_of(rows, *pair) for pair in zip(names, terms.columns.values(), strict=True)]
        for rows, names in parts
    )
    if after:  # What follows a termination is never looked at, so it may be blank.
        after = [[filled(own, continuing, new) for own, new in zip(before, after[0], strict=True)]]
    action = cells.known_codes(decided, roles["action"], terms.actions)
    masks = columns.read_masks(sheet, terms.actions)
    if masks is not None and not (is_legal := masks[decisions, action]).all():
        problem = f"the row's {MASK_PREFIX} columns forbid this action. Fix one of them."
        decided.refuse(roles["action"], int(is_legal.argmin()), problem)
    next_masks = None if masks is None else _next_masks(sheet, terms, masks, is_last, terminated)
    reward = cells.numbers(decided, roles["reward"])
    action, reward = (filled(np.zeros(len(sheet), x.dtype), decisions, x) for x in (action, reward))
    rows = _Rows(
        before, after[0] if after else None, action, reward, terminated, is_last, next_masks
    )

    used = np.flatnonzero(decides & (terminated | ~is_last | bool(after)))
    if not len(used):
        raise ConfigurationError(
            f"No row of {path} has a next observation, as each episode has one row and merely "
            f"stops. Check the column {roles['episode']!r}. If nothing follows a decision, set "
            "table.stops_terminate to true."
        )
    log = Log.of(spaces, _steps(rows, used, spaces, terms), len(used))
    episode = np.append(0, is_last[:-1].cumsum())[used]
    log.bounds = np.flatnonzero(np.diff(episode, prepend=-1, append=-1))
    log.action_masks = None if masks is None else masks[used]
    strays = columns.stray_masks(sheet, terms.actions).items()
    features.left_out.update((name, why) for name, why in strays if name not in features.names)
    log.notes = list(_notes(log, roles, features, terms, len(decisions) - len(used), bool(after)))
    log.notes += _odd_cells(sheet, terms, before)
    leaking = [
        name
        for (name, labels), values in zip(terms.columns.items(), before, strict=True)
        if _gives_away(values, labels is not None, reward, is_last)
    ]
    log.warnings = [*warnings, *_warnings(log, leaking, terms)]
    return log


def _next_masks(
    sheet: Sheet, terms: TableTerms, masks: Array, is_last: Array, terminated: Array
) -> Array:
    """The next row's. After an episode's last row all is legal, unless columns say otherwise."""
    following, cut = np.roll(masks, -1, 0) | is_last[:, None], np.flatnonzero(is_last & ~terminated)
    prefix = columns.NEXT_PREFIX + MASK_PREFIX
    if (given := columns.read_masks(sheet.take(cut), terms.actions, prefix)) is not None:
        following[cut] = given
    return following


def _next_columns(sheet: Sheet, names: Sequence[str]) -> list[str]:
    found = {name: columns.next_column(sheet, name) for name in names}
    lacking = [name for name, column in found.items() if column is None]
    # Where only some features have one, the next row has all that they say.
    return [] if lacking else [str(column) for column in found.values()]


def _terms(
    parts: Sequence[tuple[Sheet, Sequence[str]]],
    decided: Sheet,
    roles: Mapping[str, str],
    options: TableOptions,
    known: TableTerms | None,
) -> TableTerms:
    sheet, names = parts[0]
    if known:
        kinds = (labels for _, labels in known.description["columns"])
        described = [[name, labels] for name, labels in zip(names, kinds, strict=True)]
        actions = known.actions.labels
    else:
        coded = [sheet.require(name, "table.categories names") for name in options.categories]
        described = columns.own_columns([each for each in parts if len(each[0])], coded)
        cells.require_no_stand_ins(decided, roles["action"], "or give that action another name")
        actions = cells.labelled(decided, roles["action"])[1]
        if len(actions) > _MOST_ACTIONS or len(actions) > max(_FEW_ACTIONS, len(decided) / 2):
            raise ConfigurationError(
                f"The column {roles['action']!r} of {sheet.path} has {len(actions):,} different "
                "actions, and Q-learning needs a few that recur. Round them, or group them."
            )
    return TableTerms({"columns": described, "actions": actions, "roles": dict(roles)})


def _steps(rows: _Rows, used: Array, spaces: Spaces, terms: TableTerms) -> Iterator[Steps]:
    for piece in pieces(len(used), spaces):
        here = used[piece]
        later = here + ~rows.is_last[here]
        before = [values[here] for values in rows.before]
        after = [values[later] for values in rows.before]
        following = used[piece.start + 1 : piece.stop + 1]
        stops = np.append(following, -1)[: len(here)] != later
        if rows.after is not None:
            given = [values[here] for values in rows.after]
            # The storage keeps an observation once, unless it is told that the next one differs.
            stops |= np.any([one != other for one, other in zip(given, after, strict=True)], 0)
            after = given
        masks = None if rows.next_masks is None else rows.next_masks[here]
        fields: list[Any] = [
            spaces.from_flat(terms.flat(before)),
            rows.action[here],
            spaces.from_flat(terms.flat(after)),
            rows.reward[here],
            rows.terminated[here],
            stops & ~rows.terminated[here],
            None,
            masks,
        ]
        fields = [None if field is None else field[:, None] for field in fields]
        yield Steps(*fields)


def _notes(
    log: Log,
    roles: Mapping[str, str],
    features: columns.Features,
    terms: TableTerms,
    unused: int,
    has_next_columns: bool,
) -> Iterator[str]:
    yield "Columns: " + ", ".join(f"{role} is {name!r}" for role, name in roles.items()) + "."
    if "done" in roles and "terminated" not in roles:
        yield f"{roles['done']!r} is read as terminated, wherever no column says truncated."
    counts = np.bincount(log.column("action"), minlength=len(terms.actions.labels))
    pairs = zip(terms.actions.labels, counts / len(log), strict=True)
    yield f"Actions: {listed(f'{label} ({share:.1%})' for label, share in pairs)}."
    if numbers := [name for name, labels in terms.columns.items() if labels is None]:
        yield f"Numbers: {listed(numbers)}. List any that are codes in table.categories."
    for name, labels in terms.columns.items():
        if labels is not None:
            yield f"Categories of {name}: {listed(labels.labels)}."
    for name, reason in features.left_out.items():
        yield f"{name!r} is left out ({reason}). To use it, list the columns in table.features."
    if has_next_columns:
        yield "The next observation is read from the columns that give it."
    if log.action_masks is not None:
        yield f"The {MASK_PREFIX} columns say which actions were allowed."
    if unused:
        yield f"{unused:,} last rows only show where their episode stopped, as no row follows."


def _odd_cells(sheet: Sheet, terms: TableTerms, values: Sequence[Array]) -> Iterator[str]:
    for (name, labels), column in zip(terms.columns.items(), values, strict=True):
        distances = torch.tensor(column).sub(np.median(column)).abs()
        odd = np.flatnonzero(distances > _ODD * typical_size(distances))
        if labels is None and len(odd):
            yield (
                f"{name!r} has {len(odd):,} odd cell(s), such as {column[odd[0]]:g} in row "
                f"{sheet.row(int(odd[0]))}. They are kept, and do not set the column's scale."
            )


def _warnings(log: Log, leaking: Sequence[str], terms: TableTerms) -> Iterator[str]:
    for name in leaking:
        yield (
            f"The column {name!r} gives away the reward. If it was not known before the "
            "decision, leave it out with table.ignore."
        )
    lengths = np.diff(log.bounds)
    is_fixed = log.episodes >= _ENOUGH_EPISODES and lengths.min() == lengths.max() > 1
    if is_fixed and not log.is_cut.any() and terms.roles.get("step") not in terms.columns:
        yield (
            f"Every episode terminates after {lengths[0]} steps, so a state's value depends on the "
            "steps that are left. Unless a feature tells them, list the step in table.features."
        )


def _gives_away(values: Array, is_category: bool, reward: Array, is_last: Array) -> bool:
    """Whether it tells the row's reward: outright, as a running total, or as what is to come."""
    values, reward, is_last = (
        values[:_ROWS_SEARCHED_FOR_LEAKS],
        reward[:_ROWS_SEARCHED_FOR_LEAKS],
        is_last[:_ROWS_SEARCHED_FOR_LEAKS],
    )
    if is_category:
        counts = np.bincount(values)
        means = np.bincount(values, reward) / counts.clip(1)
        has_enough = len(values) >= _ROWS_PER_GROUP * len(counts)
        return has_enough and _explained(means[values], reward) > _GIVES_AWAY
    changes, goes_on = np.diff(values.astype(float))[~is_last[:-1]], ~is_last[:-1]
    # A total that rises by a row's reward only in the next row was known at the decision.
    falls = np.dot(changes, reward[:-1][goes_on]) < 0
    to_come = _explained(changes, reward[:-1][goes_on]) if falls else 0.0
    shares = _explained(values, reward), _explained(changes, reward[1:][goes_on]), to_come
    return max(shares) > _GIVES_AWAY


def _explained(values: Array, reward: Array) -> float:
    if len(values) < _ROWS_PER_GROUP or not (np.ptp(values) and np.ptp(reward)):
        return 0.0
    return float(np.corrcoef(values, reward)[0, 1] ** 2)
