"""Learning the distribution of the return, and not only its mean."""

import copy
from abc import ABC, abstractmethod
from functools import partial

import torch
from torch import Tensor, nn

from lightning_rl._utils.sizes import require_size
from lightning_rl.errors import ConfigurationError, require_between, require_count
from lightning_rl.functional import categorical_loss, project_onto_support, quantile_loss

__all__ = ["Categorical", "ImplicitQuantiles", "Quantiles", "ReturnDistribution"]

_USUAL_HORIZON = 100.0
_require_outputs = partial(require_size, limit="outputs_per_action")


class ReturnDistribution(nn.Module, ABC):
    """What K outputs for each action mean, and how they are trained."""

    outputs_per_action: int
    suits_any_unit = False
    """Whether it has no range in the env's units, so that the rewards may be rescaled."""

    def for_discount(self, gamma: float) -> "ReturnDistribution":
        """Itself, or a copy with the settings that it derives from γ."""
        return self

    @abstractmethod
    def mean(self, outputs: Tensor) -> Tensor:
        """The expected return `(...)` of outputs `(..., K)`."""

    @abstractmethod
    def target(
        self, reward: Tensor, discount: Tensor, next_outputs: Tensor, next_policy: Tensor
    ) -> Tensor:
        """`reward` plus `discount` times the next return, in the form that `loss` takes.

        `next_outputs` are `(B, A, K)`, and `next_policy` `(B, A)` weighs the next actions.
        """

    @abstractmethod
    def loss(self, outputs: Tensor, target: Tensor) -> Tensor:
        """One loss `(B,)` for the outputs `(B, K)` of each action taken."""


class Categorical(ReturnDistribution):
    """C51: the outputs are the logits of evenly spaced returns.

    Args:
        low: The least discounted return that can be held. By default that of a reward of −1 at
            every step, in the learnt unit of reward.
        high: The greatest. By default that of a reward of 1.
        num_atoms: The number of returns from `low` to `high`.
    """

    def __init__(
        self, *, low: float | None = None, high: float | None = None, num_atoms: int = 51
    ) -> None:
        super().__init__()
        self.outputs_per_action = _require_outputs("num_atoms", num_atoms, minimum=2)
        self.suits_any_unit = not (low or high)
        self.built_by = partial(Categorical, low=low, high=high, num_atoms=num_atoms)
        self._ends = low, high
        self.span(_USUAL_HORIZON)

    def span(self, horizon: float) -> None:
        """Set each end that was not given to the return of this many steps."""
        low, high = self._ends
        self.low = float(min(high or 0, 0) - horizon if low is None else low)
        self.high = float(max(low or 0, 0) + horizon if high is None else high)
        if not -torch.inf < self.low < self.high < torch.inf:
            raise ConfigurationError(f"low must be finite and below high, but is {low} to {high}.")

    def for_discount(self, gamma: float) -> "Categorical":
        if None not in self._ends:
            return self
        spanned = copy.copy(self)
        spanned.span(1 / (1 - gamma) if gamma < 1 else _USUAL_HORIZON)
        return spanned

    def support(self, like: Tensor) -> Tensor:
        """The returns. Not a buffer, which loaded weights would replace and bfloat16 would warp."""
        count = self.outputs_per_action
        return torch.linspace(self.low, self.high, count, dtype=like.dtype, device=like.device)

    def mean(self, outputs: Tensor) -> Tensor:
        return (outputs.softmax(-1) * self.support(outputs)).sum(-1)

    def target(
        self, reward: Tensor, discount: Tensor, next_outputs: Tensor, next_policy: Tensor
    ) -> Tensor:
        mass = (next_policy[..., None] * next_outputs.softmax(-1)).sum(1)
        support = self.support(mass)
        atoms = reward[:, None] + discount[:, None] * support
        return project_onto_support(atoms, mass, support)

    def loss(self, outputs: Tensor, target: Tensor) -> Tensor:
        return categorical_loss(outputs, target)


class Quantiles(ReturnDistribution):
    """QR-DQN: the outputs are evenly spaced quantiles of the return.

    Args:
        num_quantiles: Their number. An update's cost grows with its square.
        kappa: Errors below this, in units of return, count by their square. That steadies
            learning but draws the quantiles towards the mean; 0 gives true quantiles.
    """

    suits_any_unit = True

    def __init__(self, *, num_quantiles: int = 32, kappa: float = 1.0) -> None:
        super().__init__()
        self.outputs_per_action = _require_outputs("num_quantiles", num_quantiles)
        self.kappa = require_between("kappa", kappa, 0)
        self.built_by = partial(Quantiles, num_quantiles=num_quantiles, kappa=kappa)

    def mean(self, outputs: Tensor) -> Tensor:
        return outputs.mean(-1)

    def target(
        self, reward: Tensor, discount: Tensor, next_outputs: Tensor, next_policy: Tensor
    ) -> Tensor:
        return reward[:, None] + discount[:, None] * (next_policy[..., None] * next_outputs).sum(1)

    def loss(self, outputs: Tensor, target: Tensor) -> Tensor:
        return quantile_loss(outputs, target, self.kappa)


class ImplicitQuantiles(ReturnDistribution):
    """IQN: the network gives the quantile at any fraction τ, and learns at random ones.

    The outputs for an action are its quantiles, followed by their fractions.

    Args:
        num_fractions: The τ for each observation, in an update and in acting.
        feature_size: The outputs of `network`, which an embedding of τ multiplies.
        hidden_size: Units in the one hidden layer that follows.
        kappa: Errors below this, in units of return, count by their square.
    """

    suits_any_unit = True

    def __init__(
        self,
        *,
        num_fractions: int = 8,
        feature_size: int = 256,
        hidden_size: int = 256,
        kappa: float = 1.0,
    ) -> None:
        super().__init__()
        self.num_fractions = _require_outputs("num_fractions", num_fractions)
        self.outputs_per_action = 2 * self.num_fractions
        self.feature_size = require_count("feature_size", feature_size)
        self.hidden_size = require_count("hidden_size", hidden_size)
        self.kappa = require_between("kappa", kappa, 0)
        names = "num_fractions", "feature_size", "hidden_size", "kappa"
        self.built_by = partial(ImplicitQuantiles, **{name: getattr(self, name) for name in names})

    def mean(self, outputs: Tensor) -> Tensor:
        return outputs[..., : self.num_fractions].mean(-1)

    def target(
        self, reward: Tensor, discount: Tensor, next_outputs: Tensor, next_policy: Tensor
    ) -> Tensor:
        samples = (next_policy[..., None] * next_outputs[..., : self.num_fractions]).sum(1)
        return reward[:, None] + discount[:, None] * samples

    def loss(self, outputs: Tensor, target: Tensor) -> Tensor:
        quantiles, fractions = outputs.chunk(2, -1)
        return quantile_loss(quantiles, target, self.kappa, fractions.detach())
