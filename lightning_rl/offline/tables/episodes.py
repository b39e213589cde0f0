"""Recorded episodes as the table that `read_table` reads back."""

from collections.abc import Iterable
from typing import Any

import numpy as np
import polars as pl

from lightning_rl.errors import ConfigurationError
from lightning_rl.offline.env_terms import terms_of
from lightning_rl.offline.tables.columns import MASK_PREFIX, NEXT_PREFIX
from lightning_rl.spaces import Spaces
from lightning_rl.steps import Steps

_MOST_COLUMNS = 2000


def as_table(episodes: Iterable[tuple[Steps, Any]], spaces: Spaces) -> pl.DataFrame:
    """Each episode comes with its first action mask."""
    terms = terms_of(spaces)
    if len(terms.columns) > _MOST_COLUMNS:
        raise ConfigurationError(
            f"An observation has {len(terms.columns):,} numbers, too many for a table. Write a "
            "Minari dataset, such as --output my-log-v0."
        )
    pieces, first_masks = zip(*episodes, strict=True)
    steps, lengths = Steps.join(pieces), np.array([len(each.reward) for each in pieces])
    firsts = lengths.cumsum() - lengths
    before, after = (
        terms.values(spaces.to_flat(each[:, 0]))
        for each in (steps.observation, steps.next_observation)
    )
    columns = {
        "episode": np.repeat(np.arange(len(lengths)), lengths),
        "step": np.arange(lengths.sum()) - np.repeat(firsts, lengths),
        "action": np.array(terms.actions.labels)[steps.action[:, 0]],
        "reward": steps.reward[:, 0],
        "terminated": steps.terminated[:, 0],
        "truncated": steps.truncated[:, 0],
    }
    names = {name: f"observation.{name}" if name in columns else name for name in before}
    columns |= {names[name]: values for name, values in before.items()}
    columns |= {NEXT_PREFIX + names[name]: values for name, values in after.items()}
    if steps.next_action_mask is not None:
        masks = np.roll(steps.next_action_mask[:, 0], 1, axis=0)
        masks[firsts] = [np.ones_like(masks[0]) if each is None else each for each in first_masks]
        for prefix, each in ("", masks), (NEXT_PREFIX, steps.next_action_mask[:, 0]):
            for label, legal in zip(terms.actions.labels, each.T, strict=True):
                columns[f"{prefix}{MASK_PREFIX}{label}"] = legal
    return pl.DataFrame(columns)
