"""A value network's last layer, solved exactly, and what each logged step means to the result.

With features φ for the action taken and φ′ for the next that the policy chooses, least-squares TD
(Bradtke and Barto 1996) solves Σ φ·(φ − γφ′)ᵀ·w = Σ φ·r. That removes what is left of the noise of
gradient descent, so that the estimate's spread is that of the log alone.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import torch
from torch.nn import functional as F

from lightning_rl.data.evaluation.log_networks import Backups, LogNetwork
from lightning_rl.data.logs.log import pieces
from lightning_rl.types import Array

# Holds the weights at the fitted ones wherever the log says little. One step counts some 50.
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
    """By how much the mean answer moves with each step's reward."""
    error: Array
    """Each step's TD error."""


def solve(network: LogNetwork, backups: Backups, question: Question) -> Solution:
    """`network` has been fitted to `backups`."""
    log, rows, taken, chosen, gamma, unit = backups
    fitted = torch.hstack([network.last.weight, network.last.bias[:, None]]).double().numpy() * unit
    actions, width = fitted.shape

    def features(observations: torch.Tensor) -> Array:
        return F.pad(network.features(observations), (0, 1), value=1).double().numpy()

    def steps() -> Iterator[tuple[Array, Array, Array, Array, Array]]:
        for piece in pieces(len(rows), log.spaces):
            batch = log.transitions(rows[piece])
            after = features(batch.next_observation) * gamma * ~batch.terminated.numpy()[:, None]
            yield (
                features(batch.observation),
                taken[piece],
                batch.reward.numpy(),
                after,
                chosen[piece],
            )

    system, residual = np.zeros((actions, width, actions, width)), np.zeros((actions, width))
    for before, action, reward, after, following in steps():
        error = reward + _dot(after, fitted[following]) - _dot(before, fitted[action])
        for pair in np.unique(pairs := action * actions + following):
            (one, other), these = divmod(pair, actions), pairs == pair
            system[one, :, one] += before[these].T @ before[these]
            system[one, :, other] -= before[these].T @ after[these]
            residual[one] += error[these] @ before[these]
    matrix = system.reshape(fitted.size, -1) + _RIDGE * np.eye(fitted.size)
    solved = fitted + np.linalg.solve(matrix, residual.ravel()).reshape(fitted.shape)

    answers, wanted = [], np.zeros_like(fitted)
    for piece in pieces(len(question.rows), log.spaces):
        batch, action = log.transitions(question.rows[piece]), question.action[piece]
        asked = features(batch.next_observation if question.is_after else batch.observation)
        asked *= question.scale[piece, None]
        answers.append(_dot(asked, solved[action]))
        np.add.at(wanted, action, asked / len(question.rows))
    sensitivity = np.linalg.solve(matrix.T, wanted.ravel()).reshape(fitted.shape)
    columns = [
        (
            _dot(before, sensitivity[action]),
            reward + _dot(after, solved[following]) - _dot(before, solved[action]),
        )
        for before, action, reward, after, following in steps()
    ]
    return Solution(np.concatenate(answers), *np.concatenate(columns, axis=1))


def _dot(features: Array, weights: Array) -> Array:
    return np.einsum("ij,ij->i", features, weights)
