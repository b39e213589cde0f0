"""Building networks from a module's arguments, and checking that they fit."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import torch
from torch import nn

from lightning_rl.checkpoints import specs
from lightning_rl.errors import ConfigurationError, LightningRLError
from lightning_rl.networks.inference import first_weight, infer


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
