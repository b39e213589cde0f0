"""The options of `DQN`'s update, and its rule for a plain PyTorch loop."""

import math
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from lightning_rl._torchrl.layout import as_transition
from lightning_rl.errors import ConfigurationError, require_between, require_count, require_positive
from lightning_rl.functional import TargetRule, munchausen_bonus, soft_policy
from lightning_rl.networks.inference import infer
from lightning_rl.types import Transition, Update

if TYPE_CHECKING:
    from lightning_rl.modules import DQN

__all__ = ["Augmentation", "Munchausen", "QLearning", "TargetRule", "Update"]


@dataclass
class Munchausen:
    """Targets with a soft next action and a log-policy bonus (Vieillard et al. 2020).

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

    def bonus_and_policy(
        self, batch: Transition, discount: Tensor, q: Tensor, next_q: Tensor
    ) -> tuple[Tensor, Tensor]:
        """What is added to each reward `(B,)`, and the probability of each next action `(B, A)`."""
        if batch.next_action_mask is not None:
            raise ConfigurationError(
                "munchausen does not combine with action masks: its bonus would compare the action "
                "taken with illegal ones. Remove munchausen."
            )
        bonus = munchausen_bonus(q, batch.action.reshape(-1).long(), self.temperature, self.floor)
        policy, entropy = soft_policy(next_q, self.temperature)
        return self.scale * bonus + discount * entropy, policy

    def most(self, num_actions: int) -> float:
        """The greatest size of that bonus."""
        return self.temperature * math.log(num_actions) - self.floor


@dataclass
class Augmentation:
    """Each image that an update sees is moved and brightened at random (Kostrikov et al. 2021).

    Args:
        shift: The most pixels by which it moves along each side. Its edge fills the gap.
        intensity: It is multiplied by 1 plus this times a normal draw, which is clipped to ±2.
    """

    shift: int = 4
    intensity: float = 0.05

    def __post_init__(self) -> None:
        self.shift = require_count("shift", self.shift, minimum=0)
        self.intensity = require_between("intensity", self.intensity, 0, 0.5)

    def __call__(self, images: Tensor) -> Tensor:
        count, device = len(images), images.device
        if self.shift:
            offsets = torch.randint(-self.shift, self.shift + 1, (count, 2), device=device)
            images = shift_images(images, offsets, self.shift)
        if self.intensity:
            draws = torch.randn(count, 1, 1, 1, device=device).clamp(-2, 2)
            images = images * (1 + self.intensity * draws)
        return images

    def require_images(self, shape: object) -> None:
        if not (isinstance(shape, tuple) and len(shape) == 3):
            raise ConfigurationError(
                "augmentation needs images shaped (channels, height, width), but the observation "
                f"shape is {shape}. Reshape it with a wrapper, or remove augmentation."
            )
        if self.shift >= min(shape[1:]):
            raise ConfigurationError(
                f"A shift of {self.shift} is too far for images shaped {shape}. Lower it."
            )


def shift_images(images: Tensor, offsets: Tensor, most: int) -> Tensor:
    """Read each of `(B, C, H, W)` from `offsets` `(B, 2)` further down and right, up to ±`most`."""
    padded = F.pad(images, (most,) * 4, mode="replicate")
    windows = padded.unfold(2, images.shape[2], 1).unfold(3, images.shape[3], 1)
    rows, columns = (offsets + most).unbind(1)
    return windows[torch.arange(len(images), device=images.device), :, rows, columns]


class QLearning:
    """`DQN.loss` for two networks that you keep, train and copy yourself.

    The keywords are those of `DQN`. An `Expectation` network is trained in distribution.
    """

    def __init__(self, network: nn.Module, target_network: nn.Module, **rule: Any) -> None:
        self._network, self._target_network, self._rule = network, target_network, rule
        self._module: DQN | None = None

    def __call__(self, batch: Transition) -> Update:
        module = self._module_for(batch)
        return module.loss(module.transitions(batch))

    def targets(self, batch: Transition) -> Tensor:
        """What the outputs for the actions taken are moved towards. It carries no gradient."""
        module = self._module_for(batch)
        return type(module).targets(module, batch)

    def _module_for(self, batch: Transition) -> "DQN":
        """Only a batch tells the shapes."""
        from lightning_rl.modules import DQN

        if self._module is None:
            seen = as_transition(batch, torch.float32, 1.0).observation
            actions = infer(self._network, seen).shape[1]
            self._module = DQN(seen.shape[1:], actions, network=self._network, **self._rule)
            self._module.target_network = self._target_network
            vars(self._module)["targets"] = self.targets  # A subclass may have its own.
        return self._module
