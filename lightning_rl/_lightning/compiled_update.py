"""`compile_update`: one graph in place of Lightning's update, or as much of it as skips nothing."""

import shutil
from collections.abc import Callable
from typing import Any

import torch
from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.plugins import MixedPrecision, Precision
from lightning.pytorch.strategies import SingleDeviceStrategy
from torch import nn
from torch.optim import Adam, AdamW

from lightning_rl._lightning.metrics import announce
from lightning_rl._lightning.torch_internals import all_parts, backward_hooks, forward_hooks
from lightning_rl._lightning.update import LowOverheadModule, has_hooks, has_own_methods
from lightning_rl._lightning.update_graph import AdamUpdate, Learn, compile_afresh, compilers_errors


def learn(trainer: Trainer, learner: Learn, *inputs: Any) -> Any:
    """`learner(*inputs)`, by the route chosen for this update. It may step the optimiser too."""
    update = trainer.fit_loop.epoch_loop.automatic_optimization.run
    return (update.route if isinstance(update, CompiledUpdate) else _call)(learner, *inputs)


def _call(learner: Learn, *inputs: Any) -> Any:
    return learner(*inputs)


class CompiledUpdate:
    """Stands where the Trainer's loop makes an update, for as long as `module` is being fitted.

    Args:
        training_step: The function that is known to return the loss of `learn` as it is.
    """

    def __init__(self, module: LightningModule, training_step: Callable[..., Any]) -> None:
        self._module, self._trainer = module, module.trainer
        loop: Any = self._trainer.fit_loop.epoch_loop.automatic_optimization
        self._loop, loop.run = loop, self
        self._obstacles = Obstacles(module, training_step)
        self._whole = AdamUpdate(self._trainer)
        self._compiled_loss = compile_afresh(_call)
        self._said: set[str] = set()
        self.route: Learn = _call

    def __call__(self, optimizer: Any, batch_idx: int, step_arguments: Any) -> Any:
        try:
            self.route = self._choose_route(optimizer)
            if self.route is self._whole:
                try:
                    return self._update(optimizer, step_arguments)
                except compilers_errors() as error:
                    self._obstacles.rule_out_the_whole_update(_summary(error))
                    self.route = self._choose_route(optimizer)
            return type(self._loop).run(self._loop, optimizer, batch_idx, step_arguments)
        finally:
            self.route = _call  # A callback may call `training_step` just to see the loss.

    def _choose_route(self, optimizer: Any) -> Learn:
        if self._trainer.lightning_module is not self._module or not self._module.compile_update:
            return _call
        if (
            reason := getattr(self._module.network, "why_not_compiled", None)
            or self._obstacles.to_any_graph()
        ):
            self._say(f"compile_update compiles nothing, as {reason}.")
            return _call
        if reason := self._obstacles.to_the_whole_update(optimizer):
            self._say(f"compile_update compiles only the loss and its gradient, as {reason}.")
            return self._loss_alone
        return self._whole

    def _update(self, optimizer: Any, step_arguments: Any) -> dict[str, Any]:
        loss = self._module.training_step(*step_arguments.values())
        optimizer._opt_called = True  # A scheduler warns if it finds no step before its own.
        progress = self._loop.optim_progress.optimizer
        progress.zero_grad.increment_ready()
        progress.zero_grad.increment_started()
        progress.zero_grad.increment_completed()
        progress.step.increment_ready()
        progress.step.increment_completed()
        return {"loss": loss}

    def _loss_alone(self, learner: Learn, *inputs: Any) -> Any:
        try:
            return self._compiled_loss(learner, *inputs)
        except compilers_errors() as error:
            self._obstacles.rule_out_any_graph(_summary(error))
            return learner(*inputs)

    def _say(self, line: str) -> None:
        if line not in self._said:
            self._said.add(line)
            announce(self._trainer, line)


def _summary(error: Exception) -> str:
    first_line = str(error).strip().partition("\n")[0]
    return f"torch.compile failed ({first_line})"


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
