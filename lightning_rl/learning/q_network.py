"""A Q-network from a torso and the parts that a module is asked for."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

from torch import nn

from lightning_rl.errors import ConfigurationError, require_positive
from lightning_rl.learning.distributions import ReturnDistribution
from lightning_rl.networks.building import module_from, output_shape
from lightning_rl.networks.conv import ConvNet, warn_of_faint_pixels
from lightning_rl.networks.encoders import Encoders
from lightning_rl.networks.heads import Dueling, Expectation
from lightning_rl.networks.mlp import MLP
from lightning_rl.networks.noisy import add_noise
from lightning_rl.networks.scales import ScaledObservations, ScaledValues
from lightning_rl.networks.trees import TreeInput

_SMALLEST_ATARI_NETWORK_SIDE = 36
_SMALLEST_GRID_SIDE = 5


def build_q_network(
    network: Any,
    observation_shape: Any,
    num_actions: int,
    dueling: bool = False,
    noisy_std: float | None = None,
    distribution: Any = None,
    scale_observations: bool = False,
    scale_rewards: bool = False,
    outputs: str = "actions",
) -> nn.Module:
    """A module from observations to Q-values. The parts ask `network` for more outputs."""
    needed, reason = num_actions, f"there are {num_actions} {outputs}"
    if dueling:
        needed, reason = needed + 1, f"{reason} and a dueling state value"
    if distribution is not None:
        distribution = module_from("distribution", distribution)
        if not isinstance(distribution, ReturnDistribution):
            raise ConfigurationError(
                f"distribution must be a ReturnDistribution, but is {type(distribution).__name__}."
            )
        each = distribution.outputs_per_action
        needed, reason = needed * each, f"{reason}, with {each} outputs each"

    built = module_from("network", network, observation_shape, needed)
    if scale_observations:
        warn_of_faint_pixels(built, 1.0)
        built = ScaledObservations(built, observation_shape)
    if isinstance(observation_shape, Mapping):
        built = TreeInput(built)
    require_outputs(built, observation_shape, needed, reason)
    if noisy_std is not None:
        built = add_noise(built, require_positive("noisy_std", noisy_std))
        try:
            output_shape(built, observation_shape)
        except AttributeError as error:
            raise ConfigurationError(
                f"The network reads its linear layers' weights and does not call them ({error}), "
                "so noise cannot reach them. Remove noisy_std, or place each NoisyLinear yourself."
            ) from error
    if dueling:
        built = Dueling(built, num_actions)
    if distribution is not None:
        built = Expectation(built, distribution)
    return ScaledValues(built) if scale_rewards else built


def require_outputs(network: nn.Module, observation_shape: Any, needed: int, reason: str) -> None:
    if (shape := output_shape(network, observation_shape)) != (2, needed):
        raise ConfigurationError(
            f"The network's output for a batch of 2 is shaped {shape}, but {reason}. Give its "
            f"last layer {needed} outputs."
        )


def default_network(observation_shape: Any, is_scaled: bool = False) -> Callable[..., nn.Module]:
    """The Atari network for screens, one small convolution for grids, else an MLP.

    A tree, or observations that are scaled already, get `Encoders`.
    """
    if is_scaled or isinstance(observation_shape, Mapping):
        return Encoders
    side = min(observation_shape[1:]) if len(observation_shape) == 3 else 0
    if side >= _SMALLEST_ATARI_NETWORK_SIDE:
        return ConvNet
    if side >= _SMALLEST_GRID_SIDE:
        # LayerNorm makes up for not knowing whether cells count to 1 or to 255.
        layers: Any = {"channels": (16,), "kernel_sizes": (3,), "strides": (1,)}
        return partial(ConvNet, **layers, hidden_sizes=(128,), layer_norm=True, pixel_scale=1.0)
    return MLP
