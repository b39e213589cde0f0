"""Shortcuts through Lightning's update. `python -m benchmarks shortcuts` measures each."""

import math
from typing import Any

import torch
from lightning.pytorch import LightningModule
from lightning.pytorch.plugins import Precision
from torch.optim import Optimizer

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
