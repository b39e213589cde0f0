"""Letting a network's scales learn, with its weights making up for each change.

For rewards that is PopArt (van Hasselt et al. 2016). The layers to adjust are found by trial, so
that a network of the user's needs no special form.
"""

import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from lightning_rl.networks.encoders import convolutions_for
from lightning_rl.networks.factors import Level
from lightning_rl.networks.inference import evaluating, first_weight
from lightning_rl.networks.layers import full_precision
from lightning_rl.networks.q_network import QNetwork
from lightning_rl.networks.scales import ObservationScale, RewardScale

Gather = Callable[[Sequence[Tensor]], Sequence[Tensor]]


def scales_in(network: nn.Module) -> list[nn.Module]:
    return [part for part in network.modules() if isinstance(part, ObservationScale | RewardScale)]


@torch.no_grad()
def learn_scales(
    network: nn.Module,
    observations: Any,
    rewards: Tensor,
    *,
    twin: nn.Module | None = None,
    gather: Gather = list,
    waits: bool = True,
) -> bool:
    """Show the scales a batch. Returns whether the unit of reward has changed.

    Args:
        twin: A copy of `network`, such as its target, which changes with it.
        gather: Joins each batch to those of the other ranks, on the CPU.
        waits: Whether further batches will follow.
    """
    twins = dict(twin.named_parameters()) if twin is not None else {}
    twin_of = {weight: twins.get(name) for name, weight in network.named_parameters()}
    has_changed = False
    for part in network.modules():
        if isinstance(part, QNetwork) and not all(s.is_settled for s in part.observation_scales):
            _learn_observations(part, gather(part.leaves(observations)), twin_of, waits)
    if isinstance(scale := getattr(network, "reward_scale", None), RewardScale):
        factor = scale.learn(*gather([rewards]))
        has_changed = factor != 1 and _change_unit(network, scale, factor, observations, twin_of)
    if twin is not None:
        for copy, own in zip(scales_in(twin), scales_in(network), strict=False):
            copy.load_state_dict(own.state_dict())
    return has_changed


def _learn_observations(
    network: QNetwork, leaves: Sequence[Tensor], twin_of: dict[Any, Any], waits: bool
) -> None:
    """A number that begins to count does so with weights of 0."""
    first_column = 0
    for scale, leaf in zip(network.observation_scales, leaves, strict=True):
        assert isinstance(scale, ObservationScale)
        muted = scale.gain.clone()
        if woken := scale.learn(leaf, waits=waits):
            probe, gain = network.joined([x.to(muted.device) for x in leaves]), scale.gain.clone()
            scale.gain.copy_(muted)
            before = _outputs(network, probe)
            scale.gain.copy_(gain)
            for weight, factors in _ways_to_mute(network, woken, first_column):
                if _makes_up(network, probe, before, [weight], factors, twin_of):
                    break
        first_column += 0 if convolutions_for(leaf.shape[1:]) else leaf[0].numel()


def _ways_to_mute(
    network: nn.Module, numbers: list[int], first_column: int
) -> Iterator[tuple[Tensor, Tensor]]:
    """Each weight that may read these numbers, alone or after other leaves, with its factors."""
    for weight, start in itertools.product(network.parameters(), dict.fromkeys((first_column, 0))):
        if weight.ndim == 2 and start + max(numbers) < weight.shape[1]:
            factors = torch.ones(weight.shape[1])
            factors[start + torch.tensor(numbers)] = 0
            yield weight, factors.to(weight)


def _change_unit(
    network: nn.Module, scale: RewardScale, factor: float, probe: Any, twin_of: dict[Any, Any]
) -> bool:
    """Where no layer can make up for it, the unit only grows, lest a return lie out of range."""
    before = _outputs(network, probe)
    layers = [part for part in network.modules() if isinstance(part, nn.Linear)]
    last = list(layers[-1].parameters()) if layers else []
    last += [part.weight for part in network.modules() if isinstance(part, Level)]
    scale.spread.mul_(factor)
    if _makes_up(network, probe, before, last, 1 / factor, twin_of) or factor > 1:
        return True
    scale.spread.div_(factor)
    return False


def _makes_up(
    network: nn.Module,
    probe: Any,
    before: Tensor,
    weights: Sequence[Tensor],
    factors: Tensor | float,
    twin_of: dict[Any, Any],
) -> bool:
    """Multiply these weights and their twins, if the outputs are then as `before`."""
    kept = [weight.clone() for weight in weights]
    for weight in weights:
        weight.mul_(factors)
    is_same = bool((_outputs(network, probe) - before).abs().max() <= 1e-6 * before.abs().max())
    for weight, old in zip(weights, kept, strict=True):
        if not is_same:
            weight.copy_(old)
        elif (twin := twin_of[weight]) is not None and twin is not weight:
            twin.mul_(factors)
    return is_same


def _outputs(network: nn.Module, observations: Any) -> Tensor:
    """Not under autocast, which would go on using its copies of the weights."""
    with evaluating(network), full_precision(first_weight(network)):
        outputs = network(observations)
    return outputs[0] if isinstance(outputs, tuple) else outputs
