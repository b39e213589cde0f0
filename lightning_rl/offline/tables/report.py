"""What the user is told about a table that was read."""

from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from lightning_rl.offline.log import Log
from lightning_rl.offline.tables import columns
from lightning_rl.spaces.table_terms import TableTerms, listed

_ENOUGH_EPISODES = 20


def notes(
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
        yield f"The {columns.MASK_PREFIX} columns say which actions were allowed."
    if unused:
        yield f"{unused:,} last rows only show where their episode stopped, as no row follows."


def warnings(log: Log, leaking: Sequence[str], terms: TableTerms) -> Iterator[str]:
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
