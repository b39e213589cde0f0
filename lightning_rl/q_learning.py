"""The Q-learning rule with its variants, for `DQN` or for a plain PyTorch loop."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from lightning_rl import functional
from lightning_rl.errors import (
    ConfigurationError,
    require_between,
    require_choice,
    require_positive,
)
from lightning_rl.functional import QFunction
from lightning_rl.networks.heads import Expectation
from lightning_rl.networks.inference import Inference, first_weight, run_network
from lightning_rl.types import Transition, as_transition

__all__ = ["Munchausen", "QLearning", "TargetRule", "Update"]

TargetRule = Callable[[Transition, Tensor, QFunction, QFunction], Tensor]
"""From a batch, its discounts, and the online and the frozen network to a target a sample."""

# Each rule's function, and which network selects and which evaluates the next action.
_RULES: dict[str, tuple[TargetRule, str, str]] = {
    "max": (functional.max_target, "frozen", "frozen"),
    "double": (functional.double_target, "online", "frozen"),
    "reversed_double": (functional.reversed_double_target, "frozen", "online"),
}
_LOSSES = {"huber": functional.huber_loss, "squared": functional.squared_loss}


@dataclass
class Munchausen:
    """Targets with a soft next action, and a reward lowered for an action the policy dislikes.

    Args:
        temperature: τ of the softmax policy, in units of return.
        scale: α, the weight of τ·ln π(a|s) in the reward.
        floor: The least value of τ·ln π(a|s).
    """

    temperature: float = 0.03
    scale: float = 0.9
    floor: float = -1.0

    def __post_init__(self) -> None:
        self.temperature = require_positive("temperature", self.temperature)
        self.scale = require_between("scale", self.scale, 0, 1)
        self.floor = require_between("floor", self.floor, -torch.inf, 0, ends="(]")


class Update(NamedTuple):
    """What one batch gives. Only `loss` is a single number, and only it is to be differentiated."""

    loss: Tensor
    q: Tensor
    """Q(s, a) of each sample."""
    priority: Tensor | None
    """For a batch with weights: each sample's absolute TD error, or its loss in distribution."""


class QLearning:
    """The loss of `network` against targets from `target_network`. It owns neither.

    The keywords are those of `DQN`. An `Expectation` network is trained in distribution.
    """

    def __init__(
        self,
        network: nn.Module,
        target_network: nn.Module,
        *,
        gamma: float = 0.99,
        target_rule: str | TargetRule = "double",
        loss: str = "huber",
        munchausen: Munchausen | None = None,
    ) -> None:
        if not isinstance(munchausen, Munchausen | None):
            raise ConfigurationError(
                f"munchausen must be Munchausen() or None, but is {munchausen!r}."
            )
        self._gamma, self._munchausen = gamma, munchausen
        self._loss = _LOSSES[require_choice("loss", loss, _LOSSES)]
        self._head = network if isinstance(network, Expectation) else None
        if self._head is not None:
            network, target_network = self._head.network, target_network.get_submodule("network")
            if loss != "huber":
                raise ConfigurationError(f"A distribution has its own loss. Remove loss={loss!r}.")
        self._network = network
        self._outputs = {"online": Inference(network), "frozen": Inference(target_network)}
        if not callable(target_rule):
            self._rule, *self._roles = _RULES[require_choice("target_rule", target_rule, _RULES)]
        elif self._head is None and munchausen is None:
            self._rule = target_rule
        else:
            part = "munchausen" if munchausen else "distribution"
            raise ConfigurationError(
                f"A target_rule of your own gives the whole target as one number, which leaves "
                f"nothing for {part} to do. Remove {part}, or use 'max' or 'double'."
            )

    def __call__(self, batch: Transition, dtype: torch.dtype | None = None) -> Update:
        """`dtype` is that of the weights, from a caller who has cast the batch to suit them."""
        if dtype is None:
            dtype = first_weight(self._network).dtype
            batch = as_transition(batch, dtype)
        targets, action = self.targets(batch, dtype), batch.action.reshape(-1).long()
        outputs = run_network(self._network, batch.observation, dtype)
        if self._head is None:
            q = functional.action_value(outputs, action)
            losses = self._loss(q, targets)
            priority = None if batch.weight is None else (q.detach() - targets).abs()
        else:
            taken = self._head.per_action(outputs).take_along_dim(action[:, None, None], 1)[:, 0]
            q = self._head.distribution.mean(taken.detach())
            losses = self._head.distribution.loss(taken, targets)
            priority = None if batch.weight is None else losses.detach().abs()
        return Update(functional.weighted_mean(losses, batch.weight), q, priority)

    def targets(self, batch: Transition, dtype: torch.dtype | None = None) -> Tensor:
        """What the outputs for the actions taken are moved towards. It carries no gradient."""
        discount = functional.bootstrap_discount(batch, self._gamma)
        outputs = {role: partial(run, dtype=dtype) for role, run in self._outputs.items()}
        if self._head is None and self._munchausen is None:
            return self._rule(batch, discount, outputs["online"], outputs["frozen"])

        selector, evaluator = self._roles
        next_outputs = outputs[evaluator](batch.next_observation)
        selector_q = self._q(
            next_outputs if selector == evaluator else outputs[selector](batch.next_observation)
        )
        if self._munchausen is None:
            best = functional.greedy_action(selector_q, batch.next_action_mask)
            reward, policy = batch.reward, F.one_hot(best, selector_q.shape[1]).to(selector_q)
        else:
            q = self._q(outputs["frozen"](batch.observation))
            reward, policy = _soften(self._munchausen, batch, discount, q, selector_q)
        if self._head is None:
            return reward + discount * (policy * next_outputs).sum(-1)
        next_outputs = self._head.per_action(next_outputs)
        return self._head.distribution.target(reward, discount, next_outputs, policy)

    def _q(self, outputs: Tensor) -> Tensor:
        head = self._head
        return outputs if head is None else head.distribution.mean(head.per_action(outputs))


def _soften(
    settings: Munchausen, batch: Transition, discount: Tensor, q: Tensor, next_q: Tensor
) -> tuple[Tensor, Tensor]:
    """The reward with Munchausen's two extra terms, and the policy that weighs the next actions."""
    if batch.next_action_mask is not None:
        raise ConfigurationError(
            "munchausen does not combine with action masks: its bonus would compare the action "
            "taken with illegal ones. Remove munchausen."
        )
    action, temperature = batch.action.reshape(-1).long(), settings.temperature
    bonus = functional.munchausen_bonus(q, action, temperature, settings.floor)
    policy, entropy = functional.soft_policy(next_q, temperature)
    return batch.reward + settings.scale * bonus + discount * entropy, policy
