"""From a table with a row for each step to a `Log`."""

from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from lightning_rl._base.spaces import Spaces
from lightning_rl._base.steps import Steps
from lightning_rl._base.table_terms import Labels, TableTerms, listed
from lightning_rl.data.logs.env_terms import terms_of
from lightning_rl.data.logs.log import Log, pieces
from lightning_rl.data.logs.tables import cells, columns, leaks, observations
from lightning_rl.data.logs.tables.options import TableOptions
from lightning_rl.data.logs.tables.ordering import in_order
from lightning_rl.data.logs.tables.sheet import Sheet
from lightning_rl.errors import ConfigurationError
from lightning_rl.types import Array

_MOST_ACTIONS = 1000
_ENOUGH_EPISODES = 20


class _Rows(NamedTuple):
    """What the sorted rows hold. `action` and `reward` are 0 in a row that is only a last state."""

    before: list[Array]
    after: list[Array] | None
    action: Array
    reward: Array
    terminated: Array
    is_last: Array
    masks: Array | None


def read_table(path: Path, options: TableOptions, like: Spaces | None) -> Log:
    """`like` are the spaces of an env or of a model, in whose terms the table is then read."""
    known = None if like is None else terms_of(like)
    earlier = known.roles if known else {}
    named = [getattr(options, role, None) or "" for role in columns.USUAL_NAMES]
    usual = [name for names in columns.USUAL_NAMES.values() for name in names]
    sheet = Sheet.read(path, [*usual, *earlier.values(), *filter(None, named)], options.decimal)
    roles = columns.find_roles(sheet, options, earlier)
    sheet, is_last, warnings = in_order(sheet, roles["episode"], roles.get("step"))

    if like and known and like.table:
        features = columns.Features(observations.matching(sheet, known, None), {})
    else:
        features = columns.choose_features(sheet, roles, options, is_last)
        if known:
            features = features._replace(names=observations.matching(sheet, known, features.names))
    decides = _decides(sheet, roles, is_last)
    terminated = _terminations(sheet, roles, is_last, decides, options.stops_terminate)
    decisions, continuing = np.flatnonzero(decides), np.flatnonzero(decides & ~terminated)
    decided = sheet if decides.all() else sheet.take(decisions)
    parts = [(sheet, features.names)]
    if next_names := _next_columns(sheet, features.names):
        parts.append((sheet.take(continuing), next_names))

    terms = _terms(parts, decided, roles, options, known)
    spaces = Spaces({**(like.description if like else terms.spaces()), "table": terms.description})
    before, *after = (
        [
            observations.values_of(rows, *pair)
            for pair in zip(names, terms.columns.values(), strict=True)
        ]
        for rows, names in parts
    )
    if after:  # What follows a termination is never looked at, so it may be blank.
        after = [[_filled(own, continuing, new) for own, new in zip(before, after[0], strict=True)]]
    action = cells.known_codes(decided, roles["action"], terms.actions)
    masks = read_masks(sheet, terms.actions)
    if masks is not None and not (is_legal := masks[decisions, action]).all():
        problem = f"the row's {columns.MASK_PREFIX} columns forbid this action. Mend one of them."
        decided.refuse(roles["action"], int(is_legal.argmin()), problem)
    reward = cells.numbers(decided, roles["reward"])
    action, reward = (
        _filled(np.zeros(len(sheet), x.dtype), decisions, x) for x in (action, reward)
    )
    rows = _Rows(before, after[0] if after else None, action, reward, terminated, is_last, masks)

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
    log.notes = list(_notes(log, roles, features, terms, len(decisions) - len(used), bool(after)))
    log.warnings = [*warnings, *_warnings(log, rows, features.names, terms)]
    return log


def _filled(base: Array, places: Array, values: Array) -> Array:
    filled = base.copy()
    filled[places] = values
    return filled


def _decides(sheet: Sheet, roles: Mapping[str, str], is_last: Array) -> Array:
    """False for an episode's last row if it has no action and no reward, and only shows a state."""
    last = np.flatnonzero(is_last & np.append(False, ~is_last[:-1]))
    ends = sheet.take(last)
    is_state = ends.is_blank(roles["action"]) & ends.is_blank(roles["reward"])
    return _filled(np.ones(len(sheet), bool), last, ~is_state)


def _terminations(
    sheet: Sheet, roles: Mapping[str, str], is_last: Array, decides: Array, stops_terminate: bool
) -> Array:
    may_end, ends = is_last | np.append(~decides[1:], False), {}
    for role in roles.keys() & {"terminated", "truncated", "done"}:
        given = np.flatnonzero(decides | ~sheet.is_blank(roles[role]))
        flags = _filled(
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
        described = observations.own_columns([each for each in parts if len(each[0])], coded)
        actions = cells.labelled(decided, roles["action"])[1]
        if len(actions) > _MOST_ACTIONS or len(actions) > max(_ENOUGH_EPISODES, len(decided) / 2):
            raise ConfigurationError(
                f"The column {roles['action']!r} of {sheet.path} has {len(actions):,} different "
                "actions, and Q-learning needs a few that recur. Round them, or group them."
            )
    return TableTerms({"columns": described, "actions": actions, "roles": dict(roles)})


def read_masks(sheet: Sheet, actions: Labels) -> Array | None:
    """An action without a column of its own is always legal."""
    masks, prefix = None, columns.MASK_PREFIX
    for name in (each for each in sheet.names if each.casefold().startswith(prefix)):
        if (action := actions.find(name[len(prefix) :])) is not None:
            masks = np.ones((len(sheet), len(actions.labels)), bool) if masks is None else masks
            masks[:, action] = cells.flags(sheet, name)
    return masks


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
        masks = None if rows.masks is None else rows.masks[later] | rows.is_last[here, None]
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
        yield f"Numbers: {listed(numbers)}."
    for name, labels in terms.columns.items():
        if labels is not None:
            yield f"Categories of {name}: {listed(labels.labels)}."
    for name, reason in features.left_out.items():
        yield f"{name!r} is left out ({reason}). To use it, list the columns in table.features."
    if has_next_columns:
        yield "The next observation is read from the columns that give it."
    if log.action_masks is not None:
        yield f"The {columns.MASK_PREFIX} columns say which actions were allowed."
    if unused:
        yield f"{unused:,} last rows only show where their episode stopped, as no row follows."


def _warnings(log: Log, rows: _Rows, names: Sequence[str], terms: TableTerms) -> Iterator[str]:
    for name, values, labels in zip(names, rows.before, terms.columns.values(), strict=True):
        if leaks.gives_away(values, labels is not None, rows.reward, rows.is_last):
            yield (
                f"The column {name!r} gives away the reward. If it was not known before the "
                "decision, leave it out with table.ignore."
            )
    lengths = np.diff(log.bounds)
    is_fixed = log.episodes >= _ENOUGH_EPISODES and lengths.min() == lengths.max() > 1
    if is_fixed and not log.is_cut.any() and terms.roles.get("step") not in names:
        yield (
            f"Every episode terminates after {lengths[0]} steps, so a state's value depends on the "
            "steps that are left. Unless a feature tells them, list the step in table.features."
        )
