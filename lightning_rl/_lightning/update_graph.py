"""A learner's loss, its gradient, the clipping and Adam's step, as one compiled graph."""

import sys
from collections.abc import Callable
from functools import cached_property
from types import FunctionType
from typing import Any

import torch
from lightning.pytorch import Trainer
from torch import Tensor
from torch.optim.adam import adam

from lightning_rl._lightning.update import flushing_denormals

Learn = Callable[..., Any]
"""Gives a named tuple of tensors, of which the first is the loss."""

_MOMENTS = ("exp_avg", "exp_avg_sq")
# In a graph Adam divides by the step size, which for a unit with no gradient would be 0 / 0.
_NO_STEP = 1e-30
_FIXED_OPTIONS = ("eps", "weight_decay", "maximize", "decoupled_weight_decay")


def compile_afresh(function: Any, *, fullgraph: bool = False, **options: Any) -> Any:
    """PyTorch keeps eight graphs for a function's code, so each fit compiles a copy of it."""
    copy = FunctionType(function.__code__.replace(), function.__globals__)
    options["fallback_random"] = True  # Noise and dropout draw what they draw without a graph.
    return torch.compile(copy, fullgraph=fullgraph, dynamic=False, options=options)


def compilers_errors() -> tuple[type[Exception], ...]:
    """These come before any of a graph has run."""
    errors = sys.modules["torch._dynamo.exc"]
    return errors.TorchDynamoException, errors.FailOnRecompileLimitHit


class AdamUpdate:
    """Called with a learner and its inputs. It leaves the weights as Lightning's update would."""

    def __init__(self, trainer: Trainer) -> None:
        self._trainer, device = trainer, trainer.strategy.root_device
        self._on_cuda = device.type == "cuda"
        options = {"triton.cudagraphs": True} if self._on_cuda else {"cpp_wrapper": True}
        self._graph = compile_afresh(_whole_update, fullgraph=True, size_asserts=False, **options)
        self._states: dict[Tensor, dict[str, Tensor]] = {}
        self._latest: tuple[float, float] | None = None
        self._tracing_gradients = torch._dynamo.config.patch(trace_autograd_ops=True)

    @cached_property
    def _scheduled(self) -> Tensor:
        """The step size and β₁. As plain numbers they would be constants of the graph."""
        device = self._trainer.strategy.root_device
        has_float64 = device.type in ("cpu", "cuda")
        return torch.zeros(2, dtype=torch.float64 if has_float64 else torch.float32, device=device)

    def __call__(self, learner: Learn, *inputs: Any) -> Any:
        trainer = self._trainer
        optimizer = trainer.optimizers[0]
        (group,) = optimizer.param_groups
        weights = [weight for weight in group["params"] if weight.requires_grad]
        states = [self._state_of(weight, optimizer.state[weight]) for weight in weights]
        if self._on_cuda:
            torch.compiler.cudagraph_mark_step_begin()
        if (scheduled := (float(group["lr"]), float(group["betas"][0]))) != self._latest:
            self._latest = scheduled
            values = torch.tensor(scheduled, dtype=self._scheduled.dtype)
            self._scheduled.copy_(values, non_blocking=self._on_cuda)
        options = {name: group[name] for name in _FIXED_OPTIONS} | {"beta2": group["betas"][1]}
        clipping = trainer.gradient_clip_algorithm == "value", trainer.gradient_clip_val
        is_mixed = trainer.precision == "bf16-mixed"
        with flushing_denormals(), self._tracing_gradients:
            update, gradients = self._graph(
                learner, inputs, weights, states, self._scheduled, options, clipping, is_mixed
            )
        for weight, gradient in zip(weights, gradients, strict=True):
            weight.grad = gradient
        if self._on_cuda:  # The next replay of the graph overwrites its outputs.
            return update._make(None if part is None else part.clone() for part in update)
        return update

    def _state_of(self, weight: Tensor, state: dict[str, Tensor]) -> dict[str, Tensor]:
        """Adam's state, kept in the same tensors: a CUDA graph is recorded anew for any other."""
        if (kept := self._states.get(weight)) is None:
            kept = self._states[weight] = {name: torch.zeros_like(weight) for name in _MOMENTS}
            kept["step"] = weight.new_zeros((), dtype=torch.float32)
            for tensor in kept.values() if self._on_cuda else ():
                torch._dynamo.mark_static_address(tensor)
        for name, tensor in kept.items():
            if (given := state.get(name)) is not tensor:  # It is new, reset or loaded.
                state[name] = tensor.zero_() if given is None else tensor.copy_(given)
        return kept


def _whole_update(
    learner: Learn,
    inputs: tuple[Any, ...],
    weights: list[Tensor],
    states: list[dict[str, Tensor]],
    scheduled: Tensor,
    options: dict[str, Any],
    clipping: tuple[bool, float | None],
    is_mixed: bool,
) -> tuple[Any, list[Tensor | None]]:
    with torch.autocast(scheduled.device.type, torch.bfloat16, enabled=is_mixed):
        update = learner(*inputs)
    loss = update[0]
    found = torch.autograd.grad(loss, weights, allow_unused=True)
    with torch.no_grad():
        used = [index for index, gradient in enumerate(found) if gradient is not None]
        clipped = _clip([found[index] for index in used], *clipping)
        gradients: list[Tensor | None] = [None] * len(weights)
        for index, gradient in zip(used, clipped, strict=True):
            gradients[index] = gradient
            _step(weights[index], gradient, states[index], scheduled, options, loss.isfinite())
    return type(update)(*[None if part is None else part.detach() for part in update]), gradients


def _clip(gradients: list[Tensor], by_value: bool, limit: float | None) -> list[Tensor]:
    if not limit or limit < 0:
        return gradients
    if by_value:
        return [gradient.clamp(-limit, limit) for gradient in gradients]
    norm = torch.stack([gradient.square().sum() for gradient in gradients]).sum().sqrt()
    factor = (limit / (norm + 1e-6)).clamp(max=1)
    return [gradient * factor for gradient in gradients]


def _step(
    weight: Tensor,
    gradient: Tensor,
    state: dict[str, Tensor],
    scheduled: Tensor,
    options: dict[str, Any],
    is_sound: Tensor,
) -> None:
    """It works on copies, so that a loss that is not finite changes nothing."""
    before = [weight, *(state[name] for name in _MOMENTS), state["step"]]
    after = [*(tensor.clone() for tensor in before[:3]), before[3].to(scheduled.dtype, copy=True)]
    moved, mean, square, step = ([tensor] for tensor in after)
    fixed = {"foreach": False, "fused": False, "amsgrad": False, **options}
    fixed["capturable"] = torch.compiler.is_compiling()  # TORCH_COMPILE_DISABLE may be set.
    adam(moved, [gradient], mean, square, [], step, lr=scheduled[0], beta1=scheduled[1], **fixed)
    after[0] = after[0].where(scheduled[0] > _NO_STEP, weight)
    for old, new in zip(before, after, strict=True):
        old.copy_(new.where(is_sound, old))
