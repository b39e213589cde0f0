"""Shortcuts through Lightning's update. `python -m benchmarks shortcuts` measures each."""

import math
from typing import Any

import torch
from lightning.pytorch import LightningModule
from lightning.pytorch.core.hooks import DataHooks
from lightning.pytorch.plugins import Precision
from lightning.pytorch.profilers import PassThroughProfiler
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

    def _call_batch_hook(self, hook_name: str, batch: Any, *args: Any) -> Any:
        """Lightning inspects two objects three times a batch, to call hooks that change nothing."""
        trainer: Any = self._trainer
        if trainer is None or type(trainer.profiler) is not PassThroughProfiler:
            return super()._call_batch_hook(hook_name, batch, *args)
        stock = getattr(DataHooks, hook_name)
        for owner in (self, self if trainer.datamodule is None else trainer.datamodule):
            if getattr(getattr(owner, hook_name), "__func__", None) is not stock:
                return super()._call_batch_hook(hook_name, batch, *args)
        if hook_name == "transfer_batch_to_device" and not _stays_on_the_cpu(batch, args[0]):
            return stock(self, batch, *args)
        return batch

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


def _stays_on_the_cpu(batch: Any, device: torch.device) -> bool:
    if device.type != "cpu" or not isinstance(batch, tuple):
        return False
    return all(part is None or (type(part) is torch.Tensor and part.is_cpu) for part in batch)
