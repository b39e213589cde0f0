"""Shortcuts through Lightning's update and Adam's step, which `benchmarks shortcuts` times."""

import math
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import MethodType
from typing import Any

import torch
from lightning.pytorch import LightningModule
from lightning.pytorch.plugins import Precision
from torch.optim import Adam, Optimizer
from torch.optim.optimizer import _global_optimizer_post_hooks, _global_optimizer_pre_hooks

# Far more than the rounding by which two ways to sum a norm can differ.
_SAFELY_BELOW = 0.99


class LowOverheadModule(LightningModule):
    """A LightningModule that gives the same results to the bit, and runs the same hooks."""

    def __setattr__(self, name: str, value: Any) -> None:
        # Lightning sets this some forty times an update, and `nn.Module` inspects every value.
        if name == "_current_fx_name":
            self.__dict__[name] = value
        else:
            super().__setattr__(name, value)

    def clip_gradients(
        self,
        optimizer: Optimizer,
        gradient_clip_val: float | None = None,
        gradient_clip_algorithm: str | None = None,
    ) -> None:
        """Clip as Lightning does, unless that would multiply every gradient by 1."""
        if not self._are_within(optimizer, gradient_clip_val, gradient_clip_algorithm):
            super().clip_gradients(optimizer, gradient_clip_val, gradient_clip_algorithm)

    def _are_within(self, optimizer: Optimizer, limit: float | None, algorithm: str | None) -> bool:
        trainer = self._trainer
        if trainer is None or type(trainer.precision_plugin) is not Precision or not limit:
            return False
        if (limit, algorithm) != (trainer.gradient_clip_val, trainer.gradient_clip_algorithm):
            return False
        squares = 0.0
        for group in optimizer.param_groups:
            for gradient in (weight.grad for weight in group["params"]):
                if gradient is None:
                    continue
                # Only on a CPU can the norm be read without a wait.
                if not gradient.is_cpu or gradient.is_sparse or gradient.dtype != torch.float32:
                    return False
                flat = gradient if gradient.ndim == 1 else gradient.reshape(-1)
                squares += torch.dot(flat, flat).item()
        return math.sqrt(squares) + 1e-6 < _SAFELY_BELOW * limit


_GLOBAL_HOOKS = (_global_optimizer_pre_hooks, _global_optimizer_post_hooks)
_PLAIN: dict[str, Any] = {"weight_decay": 0.0, "amsgrad": False, "maximize": False}


def speed_up_adam(optimizer: Optimizer, device: torch.device) -> None:
    """Make an Adam fused unless its user chose otherwise. Any other optimiser is left alone."""
    if not isinstance(optimizer, Adam) or device.type not in ("cpu", "cuda"):
        return
    # Set on the groups: Lightning refuses to clip for an optimiser built with `fused=True`.
    for group in optimizer.param_groups:
        if group["fused"] is None and group["foreach"] is None:
            group["fused"] = not group["differentiable"]
    if type(optimizer) is Adam and device.type == "cpu":
        vars(optimizer).setdefault("step", MethodType(_step, optimizer))  # The user's own stays.


def _has_hooks(adam: Optimizer) -> bool:
    return any((adam._optimizer_step_pre_hooks, adam._optimizer_step_post_hooks, *_GLOBAL_HOOKS))


@contextmanager
def _flushing_denormals() -> Iterator[None]:
    """A dead unit's moments decay into denormal numbers, which slow a CPU and move no weight."""
    was_flushing = sys.float_info.min / 2 == 0
    torch.set_flush_denormal(True)
    try:
        yield
    finally:
        torch.set_flush_denormal(was_flushing)


def _step(adam: Adam, closure: Callable[[], Any] | None = None) -> Any:
    """`Adam.step` without its regrouping. It steps aside for any hook, profiler or other option."""
    group, *others = adam.param_groups
    is_plain = group["fused"] and not any(group[option] for option in _PLAIN)
    if others or _has_hooks(adam) or not is_plain or torch.autograd._profiler_enabled():
        return Adam.step(adam, closure)
    loss = None if closure is None else closure()
    weights = [weight for weight in group["params"] if weight.grad is not None]
    states = [adam.state[weight] for weight in weights]
    if not (states and all(states)):
        Adam.step(adam)
        return loss
    means, squares, steps = ([s[key] for s in states] for key in ("exp_avg", "exp_avg_sq", "step"))
    gradients, (beta1, beta2) = [weight.grad for weight in weights], map(float, group["betas"])
    options = {"lr": group["lr"], "beta1": beta1, "beta2": beta2, "eps": group["eps"], **_PLAIN}
    with _flushing_denormals(), torch.no_grad():
        torch._foreach_add_(steps, 1)
        torch._fused_adam_(weights, gradients, means, squares, [], steps, **options)
    return loss
