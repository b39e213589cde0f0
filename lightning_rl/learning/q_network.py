"""A Q-network from a torso and the parts that a module is asked for."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

from torch import nn

from lightning_rl.distributions import ImplicitQuantiles, ReturnDistribution
from lightning_rl.errors import ConfigurationError, require_positive
from lightning_rl.networks.building import module_from, output_shape
from lightning_rl.networks.conv import ConvNet
from lightning_rl.networks.encoders import Encoders
from lightning_rl.networks.heads import Dueling, Expectation
from lightning_rl.networks.implicit import ImplicitExpectation, QuantileFunction
from lightning_rl.networks.layers import dense_layers
from lightning_rl.networks.mlp import MLP
from lightning_rl.networks.noisy import add_noise
from lightning_rl.networks.scales import ScaledObservations, ScaledValues, warn_of_faint_pixels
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
    if distribution is not None:
        distribution = module_from("distribution", distribution)
        if not isinstance(distribution, ReturnDistribution):
            raise ConfigurationError(
                f"distribution must be a ReturnDistribution, but is {type(distribution).__name__}."
            )
    needed, reason = _outputs_needed(num_actions, outputs, dueling, distribution)
    built = module_from("network", network, observation_shape, needed)
    if scale_observations:
        warn_of_faint_pixels(built, 1.0)
        built = ScaledObservations(built, observation_shape)
    if isinstance(observation_shape, Mapping):
        built = TreeInput(built)
    is_implicit = isinstance(distribution, ImplicitQuantiles)
    other_mend = ", or set feature_size to the number that it has" if is_implicit else ""
    require_outputs(built, observation_shape, needed, reason, other_mend)

    if is_implicit:
        built = _with_fractions(built, distribution, num_actions, dueling)
    if noisy_std is not None:
        built = _with_noise(built, noisy_std, observation_shape)
    if dueling and not is_implicit:
        built = Dueling(built, num_actions)
    if distribution is not None:
        built = (ImplicitExpectation if is_implicit else Expectation)(built, distribution)
    return ScaledValues(built) if scale_rewards else built


def _outputs_needed(
    count: int, unit: str, dueling: bool, distribution: ReturnDistribution | None
) -> tuple[int, str]:
    """Of the user's network, and why."""
    if isinstance(distribution, ImplicitQuantiles):
        return distribution.feature_size, f"the feature_size is {distribution.feature_size}"
    reason = f"there are {count} {unit}"
    if dueling:
        count, reason = count + 1, f"{reason} and a dueling state value"
    if distribution is not None:
        each = distribution.outputs_per_action
        count, reason = count * each, f"{reason}, with {each} outputs each"
    return count, reason


def _with_fractions(
    torso: nn.Module, sizes: ImplicitQuantiles, num_actions: int, dueling: bool
) -> QuantileFunction:
    outputs = num_actions + bool(dueling)
    layers = dense_layers(sizes.feature_size, [sizes.hidden_size], outputs, layer_norm=False)
    head = Dueling(nn.Sequential(*layers), num_actions) if dueling else nn.Sequential(*layers)
    return QuantileFunction(torso, sizes.feature_size, head, sizes.num_fractions)


def _with_noise(network: nn.Module, noisy_std: float, observation_shape: Any) -> nn.Module:
    network = add_noise(network, require_positive("noisy_std", noisy_std))
    try:
        output_shape(network, observation_shape)
    except AttributeError as error:
        raise ConfigurationError(
            f"The network reads its linear layers' weights and does not call them ({error}), "
            "so noise cannot reach them. Remove noisy_std, or place each NoisyLinear yourself."
        ) from error
    return network


def require_outputs(
    network: nn.Module, observation_shape: Any, needed: int, reason: str, other_mend: str = ""
) -> None:
    if (shape := output_shape(network, observation_shape)) != (2, needed):
        raise ConfigurationError(
            f"The network's output for a batch of 2 is shaped {shape}, but {reason}. Give its "
            f"last layer {needed} outputs{other_mend}."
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
