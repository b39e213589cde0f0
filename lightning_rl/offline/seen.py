"""Knowing the episodes that a model has met, in whatever file they come again."""

from collections.abc import Iterable
from hashlib import blake2b
from typing import Any

import numpy as np
import torch

from lightning_rl.offline.log import Log, pieces
from lightning_rl.types import Array, State

USED, NEW = -1, -2
"""In place of a fold: an episode that can judge no part of the model, and one that it never met."""


def record_of(log: Log, folds: Array, earlier: State | None = None) -> State:
    """Checksums with their folds, as a checkpoint keeps them. Those of steps find an episode that
    was cut short, or whose rewards are of another column, if it has a step that no other has."""
    steps, episodes = _checksums(log)
    counts, recurs = _counts(steps), _counts(episodes) > 1
    is_telling = counts == 1
    recurs |= np.logical_or.reduceat(counts == 2, log.bounds[:-1])
    of_steps = np.repeat(folds, np.diff(log.bounds))
    pairs = {"episodes": (episodes, folds), "steps": (steps[is_telling], of_steps[is_telling])}
    record: State = {"recurring": float(recurs.mean())}
    for name, (checksums, places) in pairs.items():
        old, old_places = _stored(earlier, name)
        is_other = ~np.isin(old, checksums)
        record[name] = torch.tensor(np.append(checksums, old[is_other]))
        record[f"folds_of_{name}"] = torch.tensor(
            np.append(places, old_places[is_other]), dtype=torch.int8
        )
    return record


def folds_in(record: State | None, log: Log) -> Array:
    """Each episode's fold, `USED` or `NEW`."""
    if not record or "episodes" not in record:
        return np.full(log.episodes, USED if record == {"source": log.name} else NEW)
    steps, episodes = _checksums(log)
    if (folds := _looked_up(*_stored(record, "episodes"), episodes)).min() > NEW:
        return folds
    by_step = np.maximum.reduceat(_looked_up(*_stored(record, "steps"), steps), log.bounds[:-1])
    return np.where(folds == NEW, by_step, folds)


def surely_used(record: State | None, folds: Array) -> Array:
    """No episode is, if no more are known than would be in any log of the same kind."""
    usual, known = (record or {}).get("recurring", 0), np.mean(folds != NEW)
    by_chance = usual + 3 * np.sqrt(usual * (1 - usual) / len(folds))
    return (folds == USED) & (known == 1 or known > by_chance)


def _stored(record: State | None, name: str) -> tuple[Array, Array]:
    if not record or name not in record:
        return np.zeros(0, np.int64), np.zeros(0, np.int8)
    return record[name].cpu().numpy(), record[f"folds_of_{name}"].cpu().numpy()


def _checksums(log: Log) -> tuple[Array, Array]:
    """Of each step's observation and action, and of each episode with its rewards."""
    actions, parts = log.column("action").astype(np.int64), []
    for piece in pieces(len(log), log.spaces):
        rows = np.arange(piece.start, piece.stop)
        seen = log.storage.observations(rows, rows)[0].reshape(len(rows), -1).contiguous().numpy()
        parts.append(_digests(np.hstack([seen.view(np.uint8), actions[rows, None].view(np.uint8)])))
    steps = np.concatenate(parts)
    paid = np.column_stack([steps, log.column("reward").astype(float).view(np.int64)])
    return steps, _digests(map(paid.__getitem__, map(slice, log.bounds, log.bounds[1:])))


def _digests(rows: Iterable[Any]) -> Array:
    return np.frombuffer(b"".join(blake2b(row, digest_size=8).digest() for row in rows), np.int64)


def _counts(checksums: Array) -> Array:
    _, inverse, counts = np.unique(checksums, return_inverse=True, return_counts=True)
    return counts[inverse]


def _looked_up(known: Array, folds: Array, wanted: Array) -> Array:
    """The fold of each that is wanted. Equal ones take those of the equal known ones in turn."""
    order, asked = np.argsort(known, kind="stable"), np.argsort(wanted, kind="stable")
    known, wanted, folds = known[order], wanted[asked], np.append(folds[order], NEW)
    first, stop = np.searchsorted(known, wanted), np.searchsorted(known, wanted, "right")
    turn = (np.arange(len(wanted)) - np.searchsorted(wanted, wanted)) % np.maximum(stop - first, 1)
    return folds[np.where(stop > first, first + turn, -1)][np.argsort(asked)]
