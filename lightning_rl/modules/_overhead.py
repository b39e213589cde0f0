"""Takes out of each update the Python that costs as much as a small network's arithmetic."""

import inspect
import math
from typing import Any

import torch
from lightning.pytorch import LightningModule
from lightning.pytorch.utilities import GradClipAlgorithmType
from torch.optim import Optimizer

from lightning_rl.types import Transition


class LowOverheadModule(LightningModule):
    """A LightningModule whose stock hooks give the same results by shorter routes."""

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        # Lightning inspects this signature at every update.
        step: Any = cls.training_step
        step.__signature__ = inspect.signature(step)

    def __setattr__(self, name: str, value: Any) -> None:
        # Lightning sets this some forty times an update, and `nn.Module` inspects every value.
        if name == "_current_fx_name":
            self.__dict__[name] = value
        else:
            super().__setattr__(name, value)

    def _apply_batch_transfer_handler(
        self, batch: Any, device: torch.device | None = None, dataloader_idx: int = 0
    ) -> Any:
        if type(batch) is Transition and batch.reward.device == (device or self.device):
            return self._call_batch_hook("on_after_batch_transfer", batch, dataloader_idx)
        return super()._apply_batch_transfer_handler(batch, device, dataloader_idx)

    def optimizer_zero_grad(self, epoch: int, batch_idx: int, optimizer: Optimizer) -> None:
        for group in optimizer.param_groups:
            for weight in group["params"]:
                weight.grad = None

    def configure_gradient_clipping(
        self,
        optimizer: Optimizer,
        gradient_clip_val: float | None = None,
        gradient_clip_algorithm: str | None = None,
    ) -> None:
        if not gradient_clip_val:
            return
        is_plain = self.device.type == "cpu" and self.dtype == torch.float32
        if not is_plain or gradient_clip_algorithm == GradClipAlgorithmType.VALUE:
            super().configure_gradient_clipping(
                optimizer, gradient_clip_val, gradient_clip_algorithm
            )
            return
        # On a CPU the norm can be read for free, and most gradients then need no scaling.
        gradients = [
            w.grad for g in optimizer.param_groups for w in g["params"] if w.grad is not None
        ]
        flat = (gradient.reshape(-1) for gradient in gradients)
        norm = math.sqrt(sum(torch.dot(each, each).item() for each in flat))
        if (scale := gradient_clip_val / (norm + 1e-6)) < 1:
            torch._foreach_mul_(gradients, scale)
