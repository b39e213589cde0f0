"""Munchausen targets (Vieillard et al. 2020)."""

from dataclasses import dataclass

import torch
from torch import Tensor

from lightning_rl.errors import ConfigurationError, require_between, require_positive
from lightning_rl.learning.targets import QFunction, action_value
from lightning_rl.types import Transition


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


def soft_next_policy(
    settings: Munchausen, batch: Transition, discount: Tensor, next_q: Tensor, frozen: QFunction
) -> tuple[Tensor, Tensor]:
    """The `NextPolicy` that takes a softmax, and adds two terms to the reward."""
    if batch.next_action_mask is not None:
        raise ConfigurationError(
            "munchausen does not combine with action masks: its bonus would compare the action "
            "taken with illegal ones. Remove munchausen."
        )
    action, temperature = batch.action.reshape(-1).long(), settings.temperature
    bonus = munchausen_bonus(frozen(batch.observation), action, temperature, settings.floor)
    policy, entropy = soft_policy(next_q, temperature)
    return batch.reward + settings.scale * bonus + discount * entropy, policy


def munchausen_bonus(q: Tensor, action: Tensor, temperature: float, floor: float) -> Tensor:
    """τ·ln π(a|s) of the softmax policy, no lower than `floor` (eq. 2)."""
    return (temperature * action_value((q / temperature).log_softmax(-1), action)).clamp(min=floor)


def soft_policy(q: Tensor, temperature: float) -> tuple[Tensor, Tensor]:
    """The softmax policy `(B, A)`, and τ times its entropy `(B,)`."""
    log_policy = (q / temperature).log_softmax(-1)
    policy = log_policy.exp()
    return policy, -temperature * (policy * log_policy).sum(-1)
