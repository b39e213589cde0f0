"""PyTorch's fused Adam kernel, reached by a shorter route on a CPU."""

import sys
from collections.abc import Callable
from types import MethodType
from typing import Any

import torch
from torch.optim import Adam, Optimizer


def speed_up_adam(optimizer: Optimizer, device: torch.device) -> None:
    """Make an Adam fused unless its user chose otherwise. Any other optimiser is left alone."""
    if not isinstance(optimizer, Adam) or device.type not in ("cpu", "cuda"):
        return
    # Set on the groups: Lightning refuses to clip for an optimiser built with `fused=True`.
    for group in optimizer.param_groups:
        if group["fused"] is None and group["foreach"] is None:
            group["fused"] = not group["differentiable"]
    if type(optimizer) is Adam and device.type == "cpu":
        optimizer.step = MethodType(_step, optimizer)  # type: ignore[method-assign]


def _step(adam: Adam, closure: Callable[[], Any] | None = None) -> Any:
    """`Adam.step` without its checks and regrouping, which outweigh a small network's sums."""
    group = adam.param_groups[0]
    if (
        len(adam.param_groups) > 1
        or not group["fused"]
        or any(group[option] for option in ("amsgrad", "maximize", "weight_decay"))
        or adam._optimizer_step_pre_hooks
        or adam._optimizer_step_post_hooks
    ):
        return Adam.step(adam, closure)
    loss = None if closure is None else closure()
    weights = [weight for weight in group["params"] if weight.grad is not None]
    states = [adam.state[weight] for weight in weights]
    if not (states and all(states)):
        Adam.step(adam)
        return loss
    steps = [state["step"] for state in states]
    # A dead unit's moments decay into denormal numbers, on which a CPU is many times slower.
    was_flushing = sys.float_info.min / 2 == 0
    torch.set_flush_denormal(True)
    try:
        with torch.no_grad():
            torch._foreach_add_(steps, 1)
            torch._fused_adam_(
                weights,
                [weight.grad for weight in weights],
                [state["exp_avg"] for state in states],
                [state["exp_avg_sq"] for state in states],
                [],
                steps,
                lr=group["lr"],
                beta1=float(group["betas"][0]),
                beta2=float(group["betas"][1]),
                eps=group["eps"],
                weight_decay=0.0,
                amsgrad=False,
                maximize=False,
            )
    finally:
        torch.set_flush_denormal(was_flushing)
    return loss
