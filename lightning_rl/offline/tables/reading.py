"""From a table with a row for each step to a `Log`, with what the user is told about it."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from lightning_rl.errors import ConfigurationError
from lightning_rl.offline.env_terms import terms_of
from lightning_rl.offline.log import Log, pieces
from lightning_rl.offline.tables import (
    cells,
    columns,
    deadlines,
    episodes,
    features,
    leaks,
    propensities,
)
from lightning_rl.offline.tables.episodes import filled
from lightning_rl.offline.tables.options import TableOptions
from lightning_rl.offline.tables.sheet import Sheet
from lightning_rl.spaces import Spaces
from lightning_rl.spaces.table_terms import MASK_PREFIX, TableTerms, listed
from lightning_rl.steps import Steps
from lightning_rl.types import Array

_MOST_ACTIONS = 1000
_FEW_ACTIONS = 20
_ENOUGH_EPISODES = 10


class _Rows(NamedTuple):
    """What the sorted rows hold. `action` and `reward` are 0 in a row that is only a last state."""

    before: list[Array]
    after: list[Array] | None
    action: Array
    reward: Array
    terminated: Array
    has_no_next: Array
    next_masks: Array | None


def read_table(
    source: Any, options: TableOptions, like: Spaces | None, proposed: str | None
) -> Log:
    """`like` are the spaces of an env or of a model, in whose terms the table is then read."""
    known = None if like is None else terms_of(like)
    roles, (sheet, is_last, precedes_gap) = _sorted_rows(source, options, known)
    if proposed is not None:
        roles["proposed action"] = sheet.require(proposed, "--proposed names")
    decides = episodes.find_decisions(sheet, roles, is_last)
    terminated = episodes.find_terminations(sheet, roles, is_last, decides, options)
    decisions, continuing = np.flatnonzero(decides), np.flatnonzero(decides & ~terminated)

    has_no_next, is_open = is_last | precedes_gap, known is None and options.features is None
    if known:
        sheet = deadlines.with_known_count(sheet, known, is_last, bool(terminated.any()))
    needed = columns.matching(sheet, known, None) if like and known and like.table else None
    chosen = columns.choose_features(sheet, roles, options, has_no_next, needed)
    if known and not needed:
        names = columns.matching(sheet, known, chosen.names)
        chosen = columns.choose_features(sheet, roles, options, has_no_next, names)
    if is_open and deadlines.has_deadline(is_last, terminated):
        sheet, chosen = deadlines.with_the_step(sheet, chosen, roles, is_last)
    decided = sheet if decides.all() else sheet.take(decisions)
    parts: list[features.Part] = [(sheet, chosen.names)]
    if chosen.following:
        parts.append((sheet.take(continuing), chosen.following))
    terms = _terms(parts, decided, roles, options, known)
    spaces = Spaces({**(like.description if like else terms.spaces()), "table": terms.description})

    before, *later = (features.read(part, terms) for part in parts)
    after = None
    if later:  # What follows a termination is never looked at, so it may be blank.
        after = [filled(own, continuing, new) for own, new in zip(before, later[0], strict=True)]
    action = cells.known_codes(decided, roles["action"], terms.actions)
    reward = cells.numbers(decided, roles["reward"])
    if is_open:
        seen, ends = [each[decisions] for each in before], is_last | np.roll(~decides, -1)
        leaks.require_none(sheet.path, terms, seen, action, reward, ends[decisions])
    ignored = sheet.require_all(options.ignore, "table.ignore names")
    columns.require_masks_of_actions(sheet, terms.actions, {*chosen.names, *ignored})
    masks = columns.read_masks(sheet, terms.actions)
    if masks is not None and not (is_legal := masks[decisions, action]).all():
        problem = f"the row's {MASK_PREFIX} columns forbid this action. Fix one of them."
        decided.refuse(roles["action"], int(is_legal.argmin()), problem)
    next_masks = (
        None if masks is None else _next_masks(sheet, terms, masks, has_no_next, terminated)
    )
    action, reward = (filled(np.zeros(len(sheet), x.dtype), decisions, x) for x in (action, reward))

    used = np.flatnonzero(decides & (terminated | ~has_no_next | (after is not None)))
    if not len(used):
        raise ConfigurationError(
            f"No row of {sheet.path} has a next observation, as each episode has one row and "
            "merely stops. Check table.episode. If nothing follows a decision, set "
            "table.stops_terminate to true."
        )
    rows = _Rows(before, after, action, reward, terminated, has_no_next, next_masks)
    log = Log.of(spaces, _steps(rows, used, spaces, terms), len(used))
    episode = np.append(0, is_last[:-1].cumsum())[used]
    log.bounds = np.flatnonzero(np.diff(episode, prepend=-1, append=-1))
    log.action_masks = None if masks is None else masks[used]
    if (given := propensities.read(decided, roles, options, action[decisions], terms)) is not None:
        log.propensities = filled(np.ones(len(sheet)), decisions, given)[used]
    if column := roles.get("proposed action"):
        others = filled(action, decisions, cells.known_codes(decided, column, terms.actions))
        # After an episode's last decision, the policy is taken to repeat it.
        log.proposed = others[[used, used + (~has_no_next & np.roll(decides, -1))[used]]]
    log.notes = [*_notes(log, roles, chosen, terms), *features.notes(sheet, terms, before)]
    if (
        log.propensities is None
        and options.propensity is None
        and known
        and (lost := known.roles.get("propensity"))
    ):
        log.warnings.append(
            f"The model's table had propensities in {lost!r}, and this one has none, so they are "
            "learnt. That is right only if the columns show all that the deciders went by."
        )
    if precedes_gap.any():
        log.notes.append(
            f"{roles['step']!r} skips in {precedes_gap.sum():,} place(s), first after row "
            f"{sheet.row(int(precedes_gap.argmax()))}. No step is made across a gap."
        )
    if unused := len(decisions) - len(used):
        log.notes.append(f"{unused:,} rows only show a state, as no next step follows them.")
    return log


def _sorted_rows(
    source: Any, options: TableOptions, known: TableTerms | None
) -> tuple[dict[str, str], episodes.Order]:
    earlier = known.roles if known else {}
    named = [options.column_of(role) or "" for role in columns.USUAL_NAMES]
    usual = [name for names in columns.USUAL_NAMES.values() for name in names]
    sheet = Sheet.read(source, [*usual, *earlier.values(), *filter(None, named)], options.decimal)
    roles = columns.find_roles(sheet, options, earlier)
    observed = [*(known.columns if known else ()), *(options.features or ()), *options.ignore]
    if options.propensity is None and roles.get("propensity") in observed:
        del roles["propensity"]
    numbers = episodes.episode_numbers(sheet, roles)
    if "step" not in roles and options.step is None:
        roles |= {"step": date} if (date := episodes.date_that_orders(sheet, numbers)) else {}
    return roles, episodes.in_order(sheet, numbers, roles.get("step"))


def _next_masks(
    sheet: Sheet, terms: TableTerms, masks: Array, is_last: Array, terminated: Array
) -> Array:
    """The next row's. After an episode's last row all is legal, unless columns say otherwise."""
    following, cut = np.roll(masks, -1, 0) | is_last[:, None], np.flatnonzero(is_last & ~terminated)
    prefix = columns.NEXT_PREFIX + MASK_PREFIX
    if (given := columns.read_masks(sheet.take(cut), terms.actions, prefix)) is not None:
        following[cut] = given
    return following


def _terms(
    parts: Sequence[features.Part],
    decided: Sheet,
    roles: Mapping[str, str],
    options: TableOptions,
    known: TableTerms | None,
) -> TableTerms:
    sheet, names = parts[0]
    if known:
        kinds = (labels for _, labels in known.description["columns"])
        renamed = [[name, labels] for name, labels in zip(names, kinds, strict=True)]
        return TableTerms({**known.description, "columns": renamed, "roles": dict(roles)})
    coded = sheet.require_all(options.categories, "table.categories names")
    described = features.describe(parts, None if options.categories is None else coded)
    cells.require_no_stand_ins(decided, roles["action"], "or give that action another name")
    actions = cells.labelled(decided, roles["action"])[1]
    if len(actions) > _MOST_ACTIONS or len(actions) > max(_FEW_ACTIONS, len(decided) / 2):
        raise ConfigurationError(
            f"The column {roles['action']!r} of {sheet.path} has {len(actions):,} different "
            "actions, and Q-learning needs a few that recur. Round them, or group them."
        )
    return TableTerms({**described, "actions": actions, "roles": dict(roles)})


def _steps(rows: _Rows, used: Array, spaces: Spaces, terms: TableTerms) -> Iterator[Steps]:
    for piece in pieces(len(used), spaces):
        here = used[piece]
        later = here + ~rows.has_no_next[here]
        before = [values[here] for values in rows.before]
        after = [values[later] for values in rows.before]
        following = used[piece.start + 1 : piece.stop + 1]
        stops = np.append(following, -1)[: len(here)] != later
        if rows.after is not None:
            given = [values[here] for values in rows.after]
            # The storage keeps an observation once, unless it is told that the next one differs.
            stops |= (terms.flat(given) != terms.flat(after)).any(1)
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
    log: Log, roles: Mapping[str, str], chosen: columns.Features, terms: TableTerms
) -> Iterator[str]:
    yield "Columns: " + ", ".join(f"{role} is {name!r}" for role, name in roles.items()) + "."
    if "episode" not in roles:
        has_ends = roles.keys() & set(episodes.END_ROLES)
        meaning = "the end flags divide the rows" if has_ends else "each row is a one-off decision"
        yield f"There is no episode column, so {meaning}."
    if "done" in roles and "terminated" not in roles:
        yield f"{roles['done']!r} is read as terminated, wherever no column says truncated."
    counts = np.bincount(log.column("action"), minlength=len(terms.actions.labels))
    pairs = zip(terms.actions.labels, counts / len(log), strict=True)
    yield f"Actions: {listed(f'{label} ({share:.1%})' for label, share in pairs)}."
    if numbers := [name for name, labels in terms.columns.items() if labels is None]:
        yield f"Numbers: {listed(numbers)}. List any that are codes in table.categories."
    if both := [name for name, facts in terms.numbers.items() if facts and facts["codes"]]:
        yield f"These have few values, so they are read as codes too: {listed(both)}."
    if step := next(
        (name for name in chosen.names if name in (roles.get("step"), deadlines.COUNT)), None
    ):
        yield f"The step, {step!r}, is a feature, as it matters how many are left."
    for name, labels in terms.columns.items():
        if labels is not None:
            yield f"Categories of {name}: {listed(labels.labels)}."
    for name, reason in chosen.left_out.items():
        yield f"{name!r} is left out ({reason}). To use it, list the columns in table.features."
    if chosen.following:
        yield f"The next observation is read from {listed(chosen.following)}."
    if log.action_masks is not None:
        yield "The columns of the mask say which actions were allowed."
