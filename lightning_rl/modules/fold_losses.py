"""What the members of `Folds` learn from a batch that has an equal run of rows from each fold.

Member k learns from all folds but k and k + 1. Fold k + 1 stops it and chooses its policy, so that
fold k is left to judge it.
"""

from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor, nn

from lightning_rl import functional as F
from lightning_rl.errors import ConfigurationError
from lightning_rl.networks.folds import PARTS, Folds, q_of, untried_last
from lightning_rl.types import Transition, Update

JUDGING, STOPPING, FIRST_LEARNT = range(3)
"""How many folds after a member's own each role's lies."""


class Lesson(NamedTuple):
    """Each tensor is shaped `(members, rows, ...)`."""

    inputs: Tensor
    action: Tensor
    propensities: Tensor
    targets: dict[str, Tensor]
    """For the parts that learn Q-values, in the network's unit."""


@torch.no_grad()
def lesson_of(
    network: Folds, frozen: Folds, batch: Transition, gamma: float, offsets: Sequence[int]
) -> Lesson:
    """Each member gets the rows of the folds that lie `offsets` after its own."""
    by_fold = torch.arange(len(batch.reward), device=batch.reward.device).view(network.count, -1)
    rows = torch.cat([by_fold.roll(-offset, 0) for offset in offsets], 1)
    inputs, discount = network.inputs(batch.observation)[rows], F.bootstrap_discount(batch, gamma)
    reward = ((batch.reward - (1 - discount) * network.center) / network.unit)[rows]
    targets = {"logged": reward}
    if network.looks_ahead:
        after, discount = network.inputs(batch.next_observation)[rows], discount[rows]
        targets["logged"] = reward + discount * frozen.body["logged"](after)[0][..., 0]
        propensities = network.propensities(after)
        selector, evaluator = (q_of(n.body["best"](after), propensities) for n in (network, frozen))
        mask = None if batch.next_action_mask is None else batch.next_action_mask[rows]
        selector = untried_last(selector, propensities, 1)
        targets["best"] = F.td_target(reward, discount, selector, evaluator, mask)
    action = batch.action.reshape(-1).long()[rows]
    return Lesson(inputs, action, network.propensities(inputs), targets)


def fold_loss(weights: nn.Module, part: str, lesson: Lesson, td_loss: F.Loss) -> Tensor:
    """The losses `(members, rows)` of one part, by a network's `body` or its `kept` weights."""
    outputs = weights.get_submodule(part)(lesson.inputs)
    taken = partial(F.action_value, action=lesson.action)
    if part == "propensities":
        return -taken(outputs[1].log_softmax(-1))
    q = taken(q_of(outputs, lesson.propensities))
    return td_loss(q.flatten(), lesson.targets[part].flatten()).view_as(q)


def members_loss(
    network: Folds, frozen: nn.Module, batch: Transition, gamma: float, td_loss: F.Loss
) -> Update:
    if len(batch.reward) % network.count or not isinstance(frozen, Folds):
        raise ConfigurationError("folds needs the batches of an OfflineDataModule. Set it to 0.")
    lesson = lesson_of(network, frozen, batch, gamma, range(FIRST_LEARNT, network.count))
    # DDP wants a gradient for each weight, also in a part that has stopped.
    resting = (network.body.get_submodule(part) for part in PARTS if part not in network.learning)
    loss = sum((weight.sum() for part in resting for weight in part.parameters()), network.unit) * 0
    for part in network.learning:
        loss = loss + fold_loss(network.body, part, lesson, td_loss).mean()
    return Update(loss, network.center + network.unit * lesson.targets["logged"].flatten(), None)
