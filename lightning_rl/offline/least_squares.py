"""A value network's last layer, solved for, and what each logged step means to the result.

With features φ of a step and discounted features φ′ of what follows it, least-squares TD (Bradtke
and Barto 1996) solves Σ φ·(φ − φ′)ᵀ·w = Σ φ·r. That removes what is left of the noise of gradient
descent, so that an estimate's spread is that of the log.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import torch
from torch.nn import functional as F

from lightning_rl.offline.backups import Backups
from lightning_rl.offline.log import pieces
from lightning_rl.offline.log_networks import LogNetwork
from lightning_rl.types import Array

# Holds the weights at the fitted ones where the log says nothing. One step counts some 50.
_RIDGE = 0.01


class Question(NamedTuple):
    """The mean of `scale`·Q(s, `action`) over some states is wanted."""

    rows: Array
    action: Array
    scale: Array
    is_after: bool
    """Whether the states are those that the steps at `rows` led to, and not those they began in."""


class Solution(NamedTuple):
    answers: Array
    """`scale`·Q for each state of the question."""
    weight: Array
    """By how much the mean answer moves with each backup's reward."""
    error: Array
    """Each backup's TD error."""


class _Piece(NamedTuple):
    before: Array
    taken: Array
    reward: Array
    after: Array
    chosen: Array

    def error(self, weights: Array) -> Array:
        following = _dot(self.after, weights[self.chosen])
        return self.reward + following - _dot(self.before, weights[self.taken])


def solve(network: LogNetwork, backups: Backups, question: Question) -> Solution:
    """`network` has been fitted to `backups`."""
    layer, log = network.last, backups.log
    fitted = torch.hstack([layer.weight, layer.bias[:, None]]).double().numpy() * network.unit
    system, residual = _equations(_pieces(network, backups), fitted)
    solved = fitted + np.linalg.solve(system, residual).reshape(fitted.shape)

    answers, wanted = [], np.zeros_like(fitted)
    for piece in pieces(len(question.rows), log.spaces):
        rows, action = question.rows[piece], question.action[piece]
        states = log.storage.observations(rows, rows)[question.is_after]
        asked = _features(network, states) * question.scale[piece, None]
        answers.append(_dot(asked, solved[action]))
        np.add.at(wanted, action, asked / len(question.rows))
    sensitivity = np.linalg.solve(system.T, wanted.ravel()).reshape(fitted.shape)
    columns = [
        (_dot(piece.before, sensitivity[piece.taken]), piece.error(solved))
        for piece in _pieces(network, backups)
    ]
    return Solution(np.concatenate(answers), *np.concatenate(columns, axis=1))


def _equations(steps: Iterator[_Piece], fitted: Array) -> tuple[Array, Array]:
    """Σ φ·(φ − φ′)ᵀ and Σ φ·δ, in which φ has a block of features for each action."""
    actions = len(fitted)
    system, residual = np.zeros((*fitted.shape, *fitted.shape)), np.zeros_like(fitted)
    for piece in steps:
        error, pairs = piece.error(fitted), piece.taken * actions + piece.chosen
        for pair in np.unique(pairs):
            (taken, chosen), these = divmod(pair, actions), pairs == pair
            before = piece.before[these]
            system[taken, :, taken] += before.T @ before
            system[taken, :, chosen] -= before.T @ piece.after[these]
            residual[taken] += error[these] @ before
    return system.reshape(fitted.size, -1) + _RIDGE * np.eye(fitted.size), residual.ravel()


def _pieces(network: LogNetwork, backups: Backups) -> Iterator[_Piece]:
    for piece in pieces(len(backups.first), backups.log.spaces):
        before, after = (_features(network, each) for each in backups.observations(piece))
        after *= backups.discount[piece, None]
        yield _Piece(
            before, backups.taken[piece], backups.reward[piece], after, backups.chosen[piece]
        )


def _features(network: LogNetwork, observations: torch.Tensor) -> Array:
    return F.pad(network.features(observations), (0, 1), value=1).double().numpy()


def _dot(features: Array, weights: Array) -> Array:
    return np.einsum("ij,ij->i", features, weights)
