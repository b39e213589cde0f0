"""Putting a Q-network together from the arguments of `DQN`."""

from collections.abc import Sequence
from typing import Any

from torch import nn

from lightning_rl.distributions import ReturnDistribution
from lightning_rl.errors import ConfigurationError, require_positive
from lightning_rl.modules import _common
from lightning_rl.networks import Dueling, Expectation, add_noise


def build_q_network(
    network: Any,
    observation_shape: Sequence[int],
    num_actions: int,
    *,
    dueling: bool,
    noisy_std: float | None,
    distribution: Any,
) -> nn.Module:
    """A module from observations to Q-values. The parts ask `network` for more outputs."""
    needed, reason = num_actions, f"there are {num_actions} actions"
    if dueling:
        needed, reason = needed + 1, f"{reason} and a dueling state value"
    if distribution is not None:
        distribution = _common.module_from("distribution", distribution)
        if not isinstance(distribution, ReturnDistribution):
            raise ConfigurationError(
                f"distribution must be a ReturnDistribution, but is {type(distribution).__name__}."
            )
        each = distribution.outputs_per_action
        needed, reason = needed * each, f"{reason}, with {each} outputs each"

    built = _common.module_from("network", network, observation_shape, needed)
    if (shape := _common.output_shape(built, observation_shape)) != (2, needed):
        raise ConfigurationError(
            f"The network's output for a batch of 2 is shaped {shape}, but {reason}. Give its "
            f"last layer {needed} outputs."
        )
    if noisy_std is not None:
        built = add_noise(built, require_positive("noisy_std", noisy_std))
    if dueling:
        built = Dueling(built, num_actions)
    return built if distribution is None else Expectation(built, distribution)
