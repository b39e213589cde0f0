"""What makes an update quicker. `python -m benchmarks shortcuts` measures the two overrides."""

import math
from typing import Any

import torch
from lightning.pytorch import LightningModule
from lightning.pytorch.plugins import Precision
from torch.optim import Adam, Optimizer

# Far more than the rounding by which two ways to sum a norm can differ.
_SAFELY_BELOW = 0.99
_UPDATES_BETWEEN_FLUSHES = 32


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
                flat = gradient.reshape(-1)
                squares += torch.dot(flat, flat).item()
        return math.sqrt(squares) + 1e-6 < _SAFELY_BELOW * limit


def speed_up_adam(optimizer: Optimizer, device: torch.device) -> None:
    """Make an Adam fused unless its user chose otherwise. Any other optimiser is left alone."""
    if not isinstance(optimizer, Adam) or device.type not in ("cpu", "cuda"):
        return
    # Set on the groups: Lightning refuses to clip for an optimiser built with `fused=True`.
    for group in optimizer.param_groups:
        if group["fused"] is None and group["foreach"] is None:
            group["fused"] = not group["differentiable"]
    if device.type == "cpu":
        optimizer.register_step_post_hook(_flush_denormals)


def _flush_denormals(adam: Optimizer, *_: object) -> None:
    """A dead unit's moments decay into denormal numbers, which slow a CPU and move no weight."""
    states = [state for state in adam.state.values() if state]
    if states and states[0]["step"].item() % _UPDATES_BETWEEN_FLUSHES == 0:
        for moment in (state[name] for state in states for name in ("exp_avg", "exp_avg_sq")):
            moment.masked_fill_(moment.abs() < torch.finfo(torch.float32).tiny, 0)
