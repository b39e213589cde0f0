"""What a compiled update would skip or get wrong, in words for the user."""

import shutil
from collections.abc import Callable
from typing import Any

import torch
from lightning.pytorch import Callback, LightningModule
from lightning.pytorch.plugins import MixedPrecision, Precision
from lightning.pytorch.strategies import SingleDeviceStrategy
from torch import nn
from torch.optim import Adam, AdamW

from lightning_rl._lightning.adam import has_hooks, has_own_methods
from lightning_rl._lightning.torch_internals import all_parts, backward_hooks, forward_hooks
from lightning_rl._lightning.update import LowOverheadModule

_CALLBACK_HOOKS = (
    "on_before_zero_grad",
    "on_before_backward",
    "on_after_backward",
    "on_before_optimizer_step",
)
_MODULE_HOOKS = (
    *_CALLBACK_HOOKS,
    "optimizer_zero_grad",
    "backward",
    "configure_gradient_clipping",
    "clip_gradients",
    "optimizer_step",
)


class Obstacles:
    """Both questions are asked at each update, as a hook may be added at any time."""

    def __init__(self, module: LightningModule, training_step: Callable[..., Any]) -> None:
        self._module, self._trainer = module, module.trainer
        self._own_methods = {name: getattr(LowOverheadModule, name) for name in _MODULE_HOOKS}
        self._own_methods["training_step"] = training_step
        self._parts: list[nn.Module] = []
        self._layer_hooks: list[Any] = []
        self._callbacks: list[Callback] | None = None
        self._to_any = _missing_compiler(self._trainer.strategy.root_device)
        self._to_the_whole: str | None = None

    def rule_out_any_graph(self, reason: str) -> None:
        self._to_any = reason

    def rule_out_the_whole_update(self, reason: str) -> None:
        self._to_the_whole = reason

    def to_any_graph(self) -> str | None:
        if (parts := all_parts(self._module)) != self._parts:
            self._parts, self._layer_hooks = parts, forward_hooks(*parts) + backward_hooks(*parts)
        return self._to_any or ("a layer has a hook" if any(self._layer_hooks) else None)

    def to_the_whole_update(self, optimizer: Any) -> str | None:
        callbacks = self._trainer.callbacks  # type: ignore[attr-defined]
        owners, names = (self._module, *callbacks), self._own_methods.keys()
        is_patched = not all(names.isdisjoint(vars(owner).keys()) for owner in owners)
        if is_patched or callbacks != self._callbacks:
            self._callbacks = list(callbacks)
            self._to_the_whole = self._to_the_whole or self._in_lightning()
        if self._trainer.accumulate_grad_batches > 1:
            self._to_the_whole = "gradients are accumulated"
        return self._to_the_whole or _in_optimizer(optimizer)

    def _in_lightning(self) -> str | None:
        trainer = self._trainer
        if type(trainer.strategy) is not SingleDeviceStrategy:
            return f"{type(trainer.strategy).__name__} handles the gradients before the step"
        is_usual = type(trainer.precision_plugin) in (Precision, MixedPrecision)
        if not is_usual or trainer.precision not in ("32-true", "bf16-mixed"):
            return f"the precision {trainer.precision} has a step of its own"
        of_callbacks = {name: getattr(Callback, name) for name in _CALLBACK_HOOKS}
        owners = [(self._module, self._own_methods)]
        for owner, usual in owners + [(each, of_callbacks) for each in self._callbacks or ()]:
            for name, function in usual.items():
                if getattr(getattr(owner, name), "__func__", None) is not function:
                    return f"{type(owner).__name__} has its own {name}"
        return None


def _in_optimizer(optimizer: Any) -> str | None:
    if type(optimizer) not in (Adam, AdamW):
        return f"the optimiser is {type(optimizer).__name__}, and not Adam or AdamW"
    group, *others = optimizer.param_groups
    if others or group["amsgrad"] or not group["fused"]:
        return "the optimiser has several groups, or amsgrad, or is not fused"
    if has_hooks(optimizer) or has_own_methods(optimizer):
        return "the optimiser has a hook"
    for weight in group["params"]:
        if weight._backward_hooks or weight._post_accumulate_grad_hooks:
            return "a weight has a hook"
    return None


def _missing_compiler(device: torch.device) -> str | None:
    from torch._inductor import config  # It takes a second to import.

    if device.type != "cpu" or any(shutil.which(name) for name in config.cpp.cxx if name):
        return None
    return "there is no C++ compiler. Install g++, or name another in CXX"
