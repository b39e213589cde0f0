"""What a compiled update would skip or would freeze, and whether any of that has changed."""

import shutil
from itertools import chain
from operator import attrgetter, is_, itemgetter
from typing import Any

import torch
from lightning.pytorch import Callback, LightningModule
from lightning.pytorch.plugins import MixedPrecision, Precision
from lightning.pytorch.strategies import SingleDeviceStrategy
from torch import nn

from lightning_rl._lightning.torch_internals import all_parts, backward_hooks, forward_hooks

_KNOWN_CODE = ("lightning_rl.", "lightning.pytorch.core.", "torch.")
_CALLBACK_HOOKS = frozenset(
    ("on_before_zero_grad", "on_before_backward", "on_after_backward", "on_before_optimizer_step")
)
_MODULE_METHODS = _CALLBACK_HOOKS | {
    *("optimizer_zero_grad", "backward", "configure_gradient_clipping", "clip_gradients"),
    *("optimizer_step", "training_step", "loss", "targets", "forward", "transitions"),
    "action_indices",
}
_RULES = ("td_loss", "target_rule")
_SETTINGS = (*_RULES, "gamma", "cql_alpha", "munchausen", "training")
_MODE = itemgetter("training")
_PLAIN_LAYERS = (nn.Linear, nn.ReLU, nn.Sequential, nn.ModuleList)
_OF_THE_TRAINER = attrgetter(
    "gradient_clip_val", "gradient_clip_algorithm", "accumulate_grad_batches"
)
_OF_A_WEIGHT = attrgetter("requires_grad", "_backward_hooks", "_post_accumulate_grad_hooks")


def to_any_graph(module: LightningModule) -> str | None:
    parts = all_parts(module)
    if any(forward_hooks(*parts) + backward_hooks(*parts)):
        return "a layer has a hook"
    from torch._inductor import config  # It takes a second to import.

    if module.device.type == "cpu" and not any(shutil.which(cxx) for cxx in config.cpp.cxx if cxx):
        return "there is no C++ compiler. Install g++, or name another in CXX"
    return None


def to_the_whole_update(module: LightningModule, optimizer: Any) -> str | None:
    return _in_the_trainer(module.trainer) or _users_code(module) or _in_the_optimizer(optimizer)


def _in_the_trainer(trainer: Any) -> str | None:
    if type(trainer.strategy) is not SingleDeviceStrategy:
        return f"{type(trainer.strategy).__name__} handles the gradients before the step"
    if trainer.strategy.root_device.type not in ("cpu", "cuda"):
        return "the device is neither a CPU nor CUDA's"
    is_usual = type(trainer.precision_plugin) in (Precision, MixedPrecision)
    if not is_usual or trainer.precision not in ("32-true", "bf16-mixed"):
        return f"the precision {trainer.precision} has a step of its own"
    if trainer.accumulate_grad_batches > 1:
        return "gradients are accumulated"
    for callback in trainer.callbacks:
        for name in sorted(_CALLBACK_HOOKS):
            if getattr(getattr(callback, name), "__func__", None) is not getattr(Callback, name):
                return f"{type(callback).__name__} has its own {name}"
    return None


def _users_code(module: LightningModule) -> str | None:
    """A trace runs it once, and it may read or do anything."""
    for name in sorted({*_MODULE_METHODS, *_RULES}):
        code = getattr(module, name, None)
        if callable(code) and not getattr(code, "__module__", "").startswith(_KNOWN_CODE):
            return f"{type(module).__name__} has its own {name}"
    for part in all_parts(module)[1:]:
        is_changed = "forward" in vars(part) or part._compiled_call_impl is not None
        if is_changed or not type(part).__module__.startswith(_KNOWN_CODE):
            return f"{type(part).__name__} is a layer of your own"
    return None


def _in_the_optimizer(optimizer: Any) -> str | None:
    if type(optimizer) is torch.optim.LBFGS or not type(optimizer).__module__.startswith("torch."):
        return f"{type(optimizer).__name__} may ask for the loss in its own way"
    if "zero_grad" in vars(optimizer) or optimizer._optimizer_step_pre_hooks:
        return "the optimiser has a hook that runs before the loss"
    if any(any(_OF_A_WEIGHT(weight)[1:]) for weight in _weights(optimizer)):
        return "a weight has a hook"
    return None


def _weights(optimizer: Any) -> list[Any]:
    return [weight for group in optimizer.param_groups for weight in group["params"]]


class Snapshot:
    """All that the answers above and a graph rest on. A callback may change it at any time."""

    def __init__(self, module: LightningModule, optimizer: Any) -> None:
        self._trainer, self._weights, self._attributes = (
            module.trainer,
            _weights(optimizer),
            vars(module),
        )
        parts, callbacks = all_parts(module), module.trainer.callbacks  # type: ignore[attr-defined]
        tables = [table for p in parts for table in (p._parameters, p._buffers, p._modules)]
        # The plain layers have no setting that a schedule would change.
        ours = [vars(part) for part in parts[1:] if type(part) not in _PLAIN_LAYERS]
        ours += [vars(rule)] if (rule := getattr(module, "munchausen", None)) else []
        self._views = [callbacks, *(table.values() for table in (*ours, *tables) if table)]
        self._layers, self._owners = [*map(vars, parts)], [*map(vars, (module, *callbacks))]
        self._sized = [*forward_hooks(*parts), *backward_hooks(*parts), *self._layers[1:]]
        self._sized += optimizer.param_groups, optimizer._optimizer_step_pre_hooks
        self._settings = itemgetter(*(name for name in _SETTINGS if name in vars(module)))
        self._then, self._sizes = self._now(), [*map(len, self._sized)]

    def _now(self) -> list[Any]:
        return [
            *chain.from_iterable(self._views),
            *chain.from_iterable(map(_OF_A_WEIGHT, self._weights)),
            *map(_MODE, self._layers),
            *self._settings(self._attributes),
            *_OF_THE_TRAINER(self._trainer),
            *(each.keys().isdisjoint(_MODULE_METHODS) for each in self._owners),
        ]

    @property
    def holds(self) -> bool:
        is_same = len(now := self._now()) == len(self._then) and all(map(is_, now, self._then))
        return is_same and [*map(len, self._sized)] == self._sizes
