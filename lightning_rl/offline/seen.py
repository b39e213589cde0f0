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
_MOSTLY = 0.8


def record_of(log: Log, folds: Array) -> State:
    """Checksums, as a checkpoint keeps them. Those of steps find an episode that was cut short, or
    whose rewards are of another column; but only where steps seldom recur."""
    steps, episodes = _checksums(log)
    recurs, step_recurs = _recurs(episodes), _recurs(steps)
    record = {"episodes": episodes, "folds": folds.astype(np.int8)}
    if step_recurs.mean() < 1 - _MOSTLY:
        recurs |= np.logical_or.reduceat(step_recurs, log.bounds[:-1])
        record |= {"steps": steps, "bounds": log.bounds}
    return {name: torch.tensor(each) for name, each in record.items()} | {
        "recurring": float(recurs.mean())
    }


def folds_in(record: State | None, log: Log) -> Array | None:
    """Each episode's fold, `USED` or `NEW`; or `None` if no more are known than would be in any
    log of the same kind."""
    if not record or "episodes" not in record:
        return None
    steps, episodes = _checksums(log)
    known = _places(record["episodes"].cpu().numpy(), episodes)
    if "steps" in record and (known < 0).any():
        places = _places(record["steps"].cpu().numpy(), steps)
        places = np.maximum.reduceat(places, log.bounds[:-1])
        by_step = np.searchsorted(record["bounds"].cpu().numpy(), places, "right") - 1
        known = np.where(known < 0, by_step, known)
    usual, count = record["recurring"], log.episodes
    by_chance = usual * count + 3 * np.sqrt(usual * (1 - usual) * count) * (usual < _MOSTLY)
    if (known >= 0).sum() <= min(by_chance, _MOSTLY * count) or not (known >= 0).any():
        return None
    return np.where(known < 0, NEW, record["folds"].cpu().numpy()[known])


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


def _recurs(checksums: Array) -> Array:
    _, inverse, counts = np.unique(checksums, return_inverse=True, return_counts=True)
    return counts[inverse] > 1


def _places(known: Array, wanted: Array) -> Array:
    """The place of each in `known`, or −1. Equal ones take the equal places in turn."""
    order, asked = np.argsort(known, kind="stable"), np.argsort(wanted, kind="stable")
    known, wanted = known[order], wanted[asked]
    first, stop = (np.searchsorted(known, wanted, side) for side in ("left", "right"))
    turn = np.arange(len(wanted)) - np.searchsorted(wanted, wanted)
    places = order[(first + turn % np.maximum(stop - first, 1)).clip(max=len(known) - 1)]
    return np.where(stop > first, places, -1)[np.argsort(asked)]
