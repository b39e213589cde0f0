"""The Q-learning rule with its variants, for `DQN` or for a plain PyTorch loop."""

from functools import partial
from typing import Any, cast

import torch
from torch import Tensor, nn

from lightning_rl._utils import seams
from lightning_rl._utils.seams import Head, Update
from lightning_rl.distributions import ReturnDistribution
from lightning_rl.errors import ConfigurationError, require_choice
from lightning_rl.learning import losses, targets
from lightning_rl.learning.batches import as_transition
from lightning_rl.learning.heads import DistributionHead, ScalarHead
from lightning_rl.learning.losses import LOSSES, Loss
from lightning_rl.learning.munchausen import Munchausen, soft_next_policy
from lightning_rl.learning.penalties import cql_penalty
from lightning_rl.learning.targets import RULES, TargetRule, bootstrap_discount
from lightning_rl.networks.heads import Expectation
from lightning_rl.networks.inference import first_weight, infer, run_network
from lightning_rl.networks.scales import ScaledValues
from lightning_rl.types import Transition


class QLearner:
    """The `Learner` of Q-values, for networks like `network`. The keywords are those of `DQN`."""

    def __init__(
        self,
        network: nn.Module,
        gamma: float,
        target_rule: str | TargetRule,
        loss: str | Loss,
        munchausen: Munchausen | None,
        cql_weight: Tensor | None = None,
    ) -> None:
        self._cql_weight = cql_weight
        self.head = seams.require(_head(network, loss), Head, "The learner")
        self.target_rule, self.gamma = _target_rule(target_rule, self.head, munchausen), gamma

    def __call__(
        self, online: nn.Module, frozen: nn.Module, batch: Transition, dtype: torch.dtype
    ) -> Update:
        return self.update(online, batch, self.targets(online, frozen, batch, dtype), dtype)

    def update(self, online: nn.Module, batch: Transition, target: Tensor, dtype: Any) -> Update:
        outputs = run_network(self.head.body(online), batch.observation, dtype)
        action = batch.action.reshape(-1).long()
        each, q, error = self.head.loss(outputs, action, target)
        if self._cql_weight is not None:
            legal = batch.action_mask
            each = each + self._cql_weight * cql_penalty(self.head.q_values(outputs), action, legal)
        priority = None if batch.weight is None else error.abs()
        return Update(losses.weighted_mean(each, batch.weight), q, priority)

    def targets(
        self, online: nn.Module, frozen: nn.Module, batch: Transition, dtype: torch.dtype | None
    ) -> Tensor:
        outputs = [partial(infer, self.head.body(each), dtype=dtype) for each in (online, frozen)]
        return self.target_rule(batch, bootstrap_discount(batch, self.gamma), *outputs)


class ScaledLearner:
    """The `Learner` of a `ScaledValues`: `inner` works in its units, on the network inside."""

    def __init__(self, inner: QLearner) -> None:
        self._inner = inner

    def __call__(self, online: Any, frozen: Any, batch: Transition, dtype: torch.dtype) -> Update:
        scaled = batch._replace(reward=batch.reward / online.scale.spread)
        update = self._inner(online.network, frozen.network, scaled, dtype)
        return update._replace(q=update.q.detach() * online.scale.spread)

    def targets(
        self, online: Any, frozen: Any, batch: Transition, dtype: torch.dtype | None
    ) -> Tensor:
        """A target Q-value is in the env's units; a distribution stays in the network's."""
        scaled = batch._replace(reward=batch.reward / online.scale.spread)
        targets = self._inner.targets(online.network, frozen.network, scaled, dtype)
        return (
            targets * online.scale.spread if isinstance(self._inner.head, ScalarHead) else targets
        )


def learner_for(network: nn.Module, **rules: Any) -> seams.Learner:
    if isinstance(network, ScaledValues):
        return ScaledLearner(QLearner(network.network, **rules))
    return QLearner(network, **rules)


def _head(network: nn.Module, loss: str | Loss) -> Head:
    distance = loss if callable(loss) else LOSSES[require_choice("loss", loss, LOSSES)]
    # Not `isinstance`: `torch.compile` wraps an `Expectation`, and passes its attributes on.
    if not isinstance(getattr(network, "distribution", None), ReturnDistribution):
        return ScalarHead(distance)
    if loss != "huber":
        given = "loss" if callable(loss) else f"loss={loss!r}"
        raise ConfigurationError(f"A distribution has its own loss. Remove {given}.")
    return DistributionHead(cast(Expectation, network))


def _target_rule(rule: str | TargetRule, head: Head, munchausen: Munchausen | None) -> TargetRule:
    if not isinstance(munchausen, Munchausen | None):
        raise ConfigurationError(f"munchausen must be Munchausen() or None, but is {munchausen!r}.")
    is_plain = isinstance(head, ScalarHead) and munchausen is None
    if callable(rule):
        if is_plain:
            return rule
        part = "munchausen" if munchausen else "distribution"
        raise ConfigurationError(
            f"A target_rule of your own gives the whole target as one number, which leaves "
            f"nothing for {part} to do. Remove {part}, or use 'max' or 'double'."
        )
    require_choice("target_rule", rule, RULES)
    if is_plain:
        return partial(targets.greedy_target, rule)
    policy = partial(soft_next_policy, munchausen) if munchausen else targets.greedy_next_policy
    return partial(targets.expected_target, rule, head=head, next_policy=policy)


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
        loss: str | Loss = "huber",
        munchausen: Munchausen | None = None,
    ) -> None:
        self._networks = network, target_network
        self._learner = QLearner(network, gamma, target_rule, loss, munchausen)

    def __call__(self, batch: Transition, dtype: torch.dtype | None = None) -> Update:
        """`dtype` is that of the weights, for a caller who knows it."""
        batch, dtype = self._prepared(batch, dtype)
        return self._learner.update(self._networks[0], batch, self.targets(batch, dtype), dtype)

    def targets(self, batch: Transition, dtype: torch.dtype | None = None) -> Tensor:
        """What the outputs for the actions taken are moved towards. It carries no gradient."""
        return self._learner.targets(*self._networks, *self._prepared(batch, dtype))

    def _prepared(self, batch: object, dtype: torch.dtype | None) -> tuple[Transition, torch.dtype]:
        dtype = dtype or first_weight(self._networks[0]).dtype
        return as_transition(batch, dtype, self._learner.gamma), dtype
