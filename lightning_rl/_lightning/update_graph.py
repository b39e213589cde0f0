"""A module's own loss, its gradient and the clipping, as one compiled graph."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from lightning.pytorch import LightningModule
from lightning.pytorch.utilities.seed import isolate_rng
from torch import Tensor, nn
from torch.fx.experimental.proxy_tensor import make_fx


class UpdateGraph:
    """For batches of one form. A call gives what `loss` gives, and sets each weight's gradient.

    All that is no tensor is a constant of the graph, so the caller must know when that changes.
    Adam stays outside, as PyTorch's fused step is faster than a compiled one.
    """

    def __init__(self, module: LightningModule, batch: Any) -> None:
        self._trainer, self._loss = module.trainer, _Loss(module)
        self._held = dict(self._loss.named_parameters()) | dict(self._loss.named_buffers())
        groups = module.trainer.optimizers[0].param_groups
        self._weights = [w for group in groups for w in group["params"] if w.requires_grad]
        self._batch_form = type(batch), [column is None for column in batch]
        inputs, is_on_cuda = self._inputs(batch), module.device.type == "cuda"
        # With `fallback_random`, noise and dropout draw as they do without a graph.
        options = {"fallback_random": True, "cpp_wrapper": not is_on_cuda}
        with isolate_rng():
            traced = make_fx(self._update, tracing_mode="fake")(*inputs)
            with torch.no_grad():
                self._run: Callable[..., Any] = torch._inductor.compile(traced, inputs, options)
        if is_on_cuda:
            self._run = _Captured(self._run, moving=len(inputs) - len(self._held))

    def __call__(self, batch: Any) -> Any:
        with torch.no_grad():
            outputs = self._run(*self._inputs(batch))
        for weight, gradient in zip(self._weights, outputs, strict=False):
            weight.grad = gradient
        return self._update_type._make(outputs[len(self._weights) :])

    def _inputs(self, batch: Any) -> list[Any]:
        return [column.contiguous() for column in batch if column is not None] + [
            *self._held.values()
        ]

    def _update(self, *inputs: Tensor) -> list[Tensor | None]:
        """What is traced. It gives each weight's gradient, and then what the loss gave."""
        given, (batch_type, gaps) = iter(inputs), self._batch_form
        batch = batch_type._make(None if is_gap else next(given) for is_gap in gaps)
        held = dict(zip(self._held, given, strict=True))
        stand_in = dict(zip(self._held.values(), held.values(), strict=True))
        weights = [stand_in[weight] for weight in self._weights]
        is_mixed = self._trainer.precision == "bf16-mixed"
        with torch.autocast(inputs[0].device.type, torch.bfloat16, enabled=is_mixed):
            update = torch.func.functional_call(self._loss, held, (batch,))
        self._update_type = type(update)
        gradients = self._clipped(torch.autograd.grad(update.loss, weights, allow_unused=True))
        # A fused step takes a gradient to be laid out like its weight.
        pairs = zip(weights, gradients, strict=True)
        laid_out = [g if g is None else torch.empty_like(w).copy_(g) for w, g in pairs]
        return [*laid_out, *(None if part is None else part.detach() for part in update)]

    def _clipped(self, gradients: Sequence[Tensor | None]) -> Sequence[Tensor | None]:
        if not (limit := self._trainer.gradient_clip_val) or limit < 0:
            return gradients
        if self._trainer.gradient_clip_algorithm == "value":
            return [None if each is None else each.clamp(-limit, limit) for each in gradients]
        squares = [each.square().sum() for each in gradients if each is not None]
        factor = (limit / (torch.stack(squares).sum().sqrt() + 1e-6)).clamp(max=1)
        return [None if each is None else each * factor for each in gradients]


class _Loss(nn.Module):
    def __init__(self, learner: LightningModule) -> None:
        super().__init__()
        self.learner = learner

    def forward(self, batch: Any) -> Any:
        return self.learner.loss(batch)  # type: ignore[operator]


class _Captured:
    """A function as a CUDA graph. Its first `moving` inputs are new tensors at each call."""

    def __init__(self, function: Callable[..., Any], moving: int) -> None:
        self._function, self._moving = function, moving
        self._addresses: list[int] | None = None
        self._graph: torch.cuda.CUDAGraph | None = None

    def __call__(self, *inputs: Tensor) -> list[Tensor | None]:
        batch, resident = inputs[: self._moving], inputs[self._moving :]
        if (addresses := [each.data_ptr() for each in resident]) != self._addresses:
            self._addresses, self._graph = addresses, None
            return self._function(*inputs)  # A capture needs its kernels loaded and tuned.
        if self._graph is None:
            self._batch, self._graph = [each.clone() for each in batch], torch.cuda.CUDAGraph()
            with torch.cuda.graph(self._graph, capture_error_mode="thread_local"):
                self._outputs = self._function(*self._batch, *resident)
        for place, column in zip(self._batch, batch, strict=True):
            place.copy_(column)
        self._graph.replay()
        return [None if each is None else each.clone() for each in self._outputs]
