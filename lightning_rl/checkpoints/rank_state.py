"""What a rank holds beside its data that no Lightning checkpoint has."""

import copy
from typing import Any, Protocol

import torch
from lightning.pytorch import Trainer

from lightning_rl._lightning.internals import is_accumulating
from lightning_rl._utils import protocols
from lightning_rl._utils.seeds import GlobalChance


class WatchesLosses(Protocol):
    unlogged_losses: torch.Tensor


def capture(trainer: Trainer) -> dict[str, Any]:
    module, chance = trainer.lightning_module, GlobalChance.now().as_plain_data()
    if module.device.type == "cuda":
        chance["cuda"] = torch.cuda.get_rng_state(module.device)
    weights = module.named_parameters() if is_accumulating(trainer) else ()
    metrics = trainer.callback_metrics.items()
    state: dict[str, Any] = {
        "random": chance,
        "gradients": {name: weight.grad for name, weight in weights if weight.grad is not None},
        "metrics": {name: torch.as_tensor(value).detach() for name, value in metrics},
    }
    if not trainer.is_global_zero:  # The checkpoint has those of rank 0.
        state["buffers"] = dict(module.named_buffers())
        if protocols.fits(module, WatchesLosses):
            state["unlogged_losses"] = module.unlogged_losses
    return state


def copy_of(side_file: dict[str, Any]) -> dict[str, Any]:
    return copy.deepcopy({name: entry for name, entry in side_file.items() if name != "data"})


def restore_module(trainer: Trainer, state: dict[str, Any]) -> None:
    """Format 1 holds none of this."""
    module = trainer.lightning_module
    trainer.callback_metrics.update(state.get("metrics", {}))
    for name, gradient in state.get("gradients", {}).items():
        weight = module.get_parameter(name)
        weight.grad = gradient.to(weight.device)
    for name, buffer in module.named_buffers():
        if (
            saved := state.get("buffers", {}).get(name)
        ) is not None and saved.shape == buffer.shape:
            buffer.copy_(saved)
    if "unlogged_losses" in state and protocols.fits(module, WatchesLosses):
        module.unlogged_losses = state["unlogged_losses"]


def restore_chance(trainer: Trainer, state: dict[str, Any]) -> None:
    saved, device = dict(state["random"]), trainer.lightning_module.device
    if (on_gpu := saved.pop("cuda", None)) is not None and device.type == "cuda":
        torch.cuda.set_rng_state(on_gpu, device)
    GlobalChance.now()._replace(**saved).restore()
