"""Whether one batch, and the update on it, fit in memory."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from lightning.pytorch import LightningModule
from torch import nn

from lightning_rl._base.memory import RAM, Place
from lightning_rl.networks.inference import first_weight, infer

_MEND = "Lower data.batch_size."
_BYTES_PER_SUMMED_STEP = 24
# A smaller batch is not worth a call of the network, which its hooks would see.
_LARGE_BATCH = 4096
# Each output of a layer is kept for the backward pass, and then gets a gradient.
_COPIES_OF_AN_OUTPUT = 2


def require_room_for_batch(size: int, observation_shape: Sequence[int], n_step: int = 1) -> None:
    needed = size * (2 * 4 * math.prod(observation_shape) + _BYTES_PER_SUMMED_STEP * n_step)
    setting = f"batch_size={size}, observations shaped {tuple(observation_shape)}, n_step={n_step}"
    RAM.require_room(needed, "One batch", setting, _MEND)


def require_room_for_update(
    size: int, observation_shape: Sequence[int], module: LightningModule
) -> None:
    network = getattr(module, "network", None)
    if size <= _LARGE_BATCH or not isinstance(network, nn.Module):
        return
    place = Place(None, module.trainer.strategy.root_device, module.trainer.num_devices)
    needed = size * _COPIES_OF_AN_OUTPUT * _output_bytes(network, observation_shape)
    place.require_room(needed, "One update", f"batch_size={size}", _MEND)


def _output_bytes(network: nn.Module, observation_shape: Sequence[int]) -> int:
    """What the layers put out for one observation; 0 if the network takes something else."""
    outputs: dict[int, Any] = {}  # By identity, as a layer may work in place.

    def note(layer: nn.Module, inputs: Any, output: Any) -> None:
        if isinstance(output, torch.Tensor):
            outputs[id(output)] = output

    hooks = [layer.register_forward_hook(note) for layer in network.modules()]
    try:
        infer(network, torch.zeros(2, *observation_shape, device=first_weight(network).device))
    except (RuntimeError, ValueError, TypeError, IndexError, AttributeError):
        return 0
    finally:
        for hook in hooks:
            hook.remove()
    return sum(output.nbytes for output in outputs.values()) // 2
