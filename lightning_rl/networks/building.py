"""Building networks from a module's arguments, and checking that they fit."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import torch
from torch import nn

from lightning_rl.checkpoints import specs
from lightning_rl.distributions import ImplicitQuantiles, ReturnDistribution
from lightning_rl.errors import ConfigurationError, LightningRLError, require_positive
from lightning_rl.networks.conv import ConvNet
from lightning_rl.networks.encoders import MLP, Encoders
from lightning_rl.networks.factors import Factors
from lightning_rl.networks.heads import Dueling, Expectation, QuantileFunction
from lightning_rl.networks.impala import Impala
from lightning_rl.networks.inference import first_weight, infer
from lightning_rl.networks.layers import dense_layers
from lightning_rl.networks.noisy import add_noise
from lightning_rl.networks.papers import StateActionNetwork
from lightning_rl.networks.q_network import QNetwork, Shape


def build(argument: str, factory: Callable[..., Any], *inputs: Any) -> Any:
    """Call the user's factory, and blame the right argument if it refuses its settings."""
    try:
        return factory(*inputs)
    except LightningRLError:
        raise
    except (ValueError, TypeError) as error:
        fix = "Fix its settings."
        if inputs and isinstance(inputs[0], Mapping):
            fix = "It gets a dict of shapes. For one array, set data.observations to 'flat'."
        raise ConfigurationError(f"The {argument} cannot be built: {error}. {fix}") from error


def module_from(argument: str, given: Any, *inputs: Any) -> nn.Module:
    """`given` if it is a module already, else what this factory or spec builds from `inputs`."""
    if not isinstance(given, nn.Module):
        given = build(argument, specs.factory_of(given, nn.Module, argument), *inputs)
    if not isinstance(given, nn.Module):
        raise ConfigurationError(f"{argument} must give a torch.nn.Module, but gives {given!r}.")
    return given


def output_shape(network: nn.Module, observation_shape: Any) -> tuple[int, ...]:
    """What the network returns for a batch of two observations."""
    blank = partial(torch.zeros, device=first_weight(network).device)
    probe: Any
    if isinstance(observation_shape, Mapping):
        probe = {name: blank(2, *shape) for name, shape in observation_shape.items()}
    else:
        probe = blank(2, *(observation_shape := tuple(observation_shape)))
    try:
        return tuple(infer(network, probe).shape)
    except (RuntimeError, ValueError, IndexError) as error:
        raise ConfigurationError(
            f"The network cannot take observations shaped {observation_shape}: {error}. "
            "Change its input size."
        ) from error


def build_q_network(
    network: Any,
    shape: Shape,
    num_actions: int,
    *,
    dueling: bool = False,
    noisy_std: float | None = None,
    distribution: ReturnDistribution | None = None,
    scale_observations: bool = False,
    scale_rewards: bool = False,
    factors: Factors | None = None,
    has_level: bool = False,
    outputs: str = "actions",
) -> nn.Module:
    """`network` with the parts that are asked for, which may ask it for more outputs."""
    count, outputs = (factors.in_features, "terms") if factors else (num_actions, outputs)
    needed, reason = _outputs_needed(count, outputs, dueling, distribution)
    body = module_from("network", network, shape, needed)
    require_outputs(body, shape, needed, reason)
    if isinstance(distribution, ImplicitQuantiles):
        body, dueling = _with_fractions(body, distribution, num_actions, dueling), False
    if noisy_std is not None:
        body = _with_noise(body, noisy_std, shape)
    takes_rows = isinstance(shape, dict) and not any(
        isinstance(part, QNetwork) for part in body.modules()
    )
    if not (
        dueling or distribution or scale_observations or scale_rewards or takes_rows or factors
    ):
        return body
    if isinstance(body, Expectation):
        distribution, body = body.distribution, body.network
    return QNetwork(
        body,
        shape,
        num_actions,
        dueling=dueling,
        distribution=distribution,
        scale_observations=scale_observations,
        scale_rewards=scale_rewards,
        factors=factors,
        has_level=has_level,
    )


def distribution_from(given: Any) -> ReturnDistribution:
    if isinstance(given, Mapping):
        given = specs.factory_of(given, ReturnDistribution, "distribution")
    if not isinstance(built := module_from("distribution", given), ReturnDistribution):
        raise ConfigurationError(
            f"distribution must be a ReturnDistribution, but is {type(built).__name__}."
        )
    return built


def is_dense(network: Any) -> bool:
    """Whether it is a factory of our own dense layers, which `Folds` can run side by side."""
    try:
        with torch.random.fork_rng(devices=[]):
            built = module_from("network", network, (1,), 1)
    except Exception:  # A factory of the user's may need its real shape.
        return False
    return built is not network and type(built) in (MLP, Encoders)


def parts_unfit_for(network: Any, shape: Shape, num_actions: int) -> dict[str, Any]:
    """The parts to leave off a network of the user's unless they are asked for, as arguments."""
    heads = {"dueling": False, "distribution": None, "ordered": None}
    everything = {**heads, "scale_observations": False, "scale_rewards": False}
    if isinstance(network, nn.Module):  # Its weights may have learnt from unscaled numbers.
        return everything
    try:
        with torch.random.fork_rng(devices=[]):
            wider = module_from("network", network, shape, num_actions + 1)
            is_wider = output_shape(wider, shape) == (2, num_actions + 1)
    except ConfigurationError:  # If the fault is not the extra output, the real build reports it.
        return everything
    if isinstance(wider, StateActionNetwork | Expectation | QNetwork):
        return everything
    scales_pixels = any(getattr(part, "takes_uint8", False) for part in wider.modules())
    return ({} if is_wider else heads) | ({"scale_observations": False} if scales_pixels else {})


def _outputs_needed(
    count: int, unit: str, dueling: bool, distribution: ReturnDistribution | None
) -> tuple[int, str]:
    """Of the user's network, and why."""
    if isinstance(distribution, ImplicitQuantiles):
        return distribution.feature_size, f"IQN's feature_size is {distribution.feature_size}"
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


def require_outputs(network: nn.Module, shape: Shape, needed: int, reason: str) -> None:
    if (found := output_shape(network, shape)) != (2, needed):
        raise ConfigurationError(
            f"The network's output for a batch of 2 is shaped {found}, but {reason}. Give its "
            f"last layer {needed} outputs."
        )


def require_visible_pixels(network: nn.Module, brightest: object) -> None:
    """An image that is scaled to [0, 1] already would be scaled twice, and hardly be seen."""
    parts = [part for part in network.modules() if isinstance(part, ConvNet | Impala)]
    if isinstance(network, QNetwork) and network.observation_scales:
        brightest = 1.0
    is_faint = isinstance(brightest, float) and brightest <= 1
    if is_faint and [part.pixel_scale for part in parts] == [255]:
        raise ConfigurationError(
            f"The pixels are at most 1, and {type(parts[0]).__name__} would divide them by 255. "
            "Give it pixel_scale=1."
        )
