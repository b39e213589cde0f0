"""Running a network to act or to form a target, as opposed to training it."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from lightning_rl._lightning.torch_internals import first_parameter, parts_in_training, set_training


def run_network(network: nn.Module, observations: Any, dtype: torch.dtype, *more: Tensor) -> Tensor:
    """The network's output, in at least float32: in bfloat16, 100 × 0.999 is still 100.

    Observations are cast to `dtype` without scaling. A network with `takes_uint8 = True` gets
    pixels as they are stored, and casts them itself.
    """
    # A tree is cast later.
    given = observations.dtype if isinstance(observations, Tensor) else dtype
    if given != dtype and not (given == torch.uint8 and getattr(network, "takes_uint8", False)):
        observations = observations.to(dtype)
    output: Tensor = network(observations, *more)
    return output.float() if output.element_size() < 4 else output


def first_weight(network: nn.Module) -> Tensor:
    """A tensor that tells the network's device and dtype."""
    if (weight := first_parameter(network)) is not None:
        return weight
    return next((each for each in network.buffers() if each.is_floating_point()), torch.empty(0))


def infer(network: nn.Module, observations: Tensor, dtype: torch.dtype | None = None) -> Tensor:
    """Call a network in eval mode and without gradients, and leave its mode as it was.

    Dropout must not shake the greedy action, and BatchNorm must not learn from acting. `dtype` is
    that of the weights, for a caller who knows it.
    """
    with evaluating(network):
        return run_network(network, observations, dtype or first_weight(network).dtype)


@contextmanager
def evaluating(network: nn.Module) -> Iterator[None]:
    """Eval mode and no gradients. Each part then gets its own mode back."""
    training = parts_in_training(network)
    set_training(training, False)
    try:
        with torch.no_grad():
            yield
    finally:
        set_training(training, True)
