"""Building networks from a module's arguments, and checking that they fit."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import nn

from lightning_rl import specs
from lightning_rl.distributions import ReturnDistribution
from lightning_rl.errors import ConfigurationError, LightningRLError, require_positive
from lightning_rl.networks.heads import Dueling, Expectation
from lightning_rl.networks.inference import Inference, first_weight
from lightning_rl.networks.noisy import add_noise


def build(argument: str, factory: Callable[..., Any], *inputs: Any) -> Any:
    """Call the user's factory, and blame the right argument if it refuses its settings."""
    try:
        return factory(*inputs)
    except LightningRLError:
        raise
    except (ValueError, TypeError) as error:
        raise ConfigurationError(
            f"The {argument} cannot be built: {error}. Mend its settings."
        ) from error


def module_from(argument: str, given: Any, *inputs: Any) -> nn.Module:
    """`given` if it is a module already, else what this factory or spec builds from `inputs`."""
    if not isinstance(given, nn.Module):
        given = build(argument, specs.factory_of(given, nn.Module, argument), *inputs)
    if not isinstance(given, nn.Module):
        raise ConfigurationError(f"{argument} must give a torch.nn.Module, but gives {given!r}.")
    return given


def output_shape(network: nn.Module, observation_shape: Sequence[int]) -> tuple[int, ...]:
    """What the network returns for a batch of two observations."""
    probe = torch.zeros(2, *observation_shape, device=first_weight(network).device)
    try:
        return tuple(Inference(network)(probe).shape)
    except (RuntimeError, ValueError, IndexError) as error:
        raise ConfigurationError(
            f"The network cannot take observations shaped {tuple(observation_shape)}: {error}. "
            "Change its input size."
        ) from error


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
        distribution = module_from("distribution", distribution)
        if not isinstance(distribution, ReturnDistribution):
            raise ConfigurationError(
                f"distribution must be a ReturnDistribution, but is {type(distribution).__name__}."
            )
        each = distribution.outputs_per_action
        needed, reason = needed * each, f"{reason}, with {each} outputs each"

    built = module_from("network", network, observation_shape, needed)
    if (shape := output_shape(built, observation_shape)) != (2, needed):
        raise ConfigurationError(
            f"The network's output for a batch of 2 is shaped {shape}, but {reason}. Give its "
            f"last layer {needed} outputs."
        )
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
    return built if distribution is None else Expectation(built, distribution)
