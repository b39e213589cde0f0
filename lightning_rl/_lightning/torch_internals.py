"""The private parts of PyTorch that we read."""

from itertools import chain
from typing import Any

from torch import Tensor, nn
from torch.nn.modules import module as modules
from torch.utils.data._utils.collate import collate, default_collate_fn_map


def forward_hooks(*layers: nn.Module) -> list[Any]:
    """The live tables of the hooks that a call would run. A shortcut needs them all empty."""
    own = [table for m in layers for table in (m._forward_hooks, m._forward_pre_hooks)]
    return [*own, modules._global_forward_hooks, modules._global_forward_pre_hooks]


def backward_hooks(*layers: nn.Module) -> list[Any]:
    own = [table for m in layers for table in (m._backward_hooks, m._backward_pre_hooks)]
    return [*own, modules._global_backward_hooks, modules._global_backward_pre_hooks]


class Unchanged:
    """Tells whether a network still has the same layers, hooks and memory for its weights."""

    def __init__(self, network: nn.Module) -> None:
        parts = all_parts(network)
        self.has_hooks = any(hooks := forward_hooks(*parts))
        tables = [
            table for p in parts for table in (p._parameters, p._buffers, p._modules) if table
        ]
        self._views = [table.values() for table in tables]
        self._tables = [*hooks, *map(vars, parts)]
        self._members = [*chain.from_iterable(self._views)]
        self._tensors: list[Any] = [
            each for each in self._members if type(each) in (Tensor, nn.Parameter)
        ]
        self._then = self._now()

    def _now(self) -> list[int]:
        members = map(id, chain.from_iterable(self._views))
        return [*members, *map(len, self._tables), *map(Tensor.data_ptr, self._tensors)]

    def __call__(self) -> bool:
        return self._now() == self._then


def is_batch_norm(part: nn.Module) -> bool:
    return isinstance(part, nn.modules.batchnorm._BatchNorm)


def all_children(module: nn.Module) -> list[tuple[str, nn.Module | None]]:
    """Unlike `named_children`, this lists a shared layer under each of its names."""
    return list(module._modules.items())


def collate_with_gaps(named_tuple: type) -> None:
    """Let a `DataLoader` collate this type when some fields are `None`, which it would refuse."""

    def collated(batch: list[Any], *, collate_fn_map: Any = None) -> Any:
        columns = zip(*batch, strict=True)
        return named_tuple(
            *(None if c[0] is None else collate(c, collate_fn_map=collate_fn_map) for c in columns)
        )

    default_collate_fn_map[named_tuple] = collated  # Its documented extension point


def all_parts(network: nn.Module) -> list[nn.Module]:
    """`modules()` builds every part's name on its way, which costs as much as a small layer."""
    parts: list[Any] = [network]
    for part in parts:
        parts += [child for child in part._modules.values() if child is not None]
    return parts


def first_parameter(network: Any) -> nn.Parameter | None:
    """Of those that hold floats. `parameters()` takes longer to start than a small layer to run."""
    for weight in network._parameters.values():
        if weight is not None and weight.is_floating_point():
            return weight
    for child in network._modules.values():
        if child is not None and (weight := first_parameter(child)) is not None:
            return weight
    return None


def parts_in_training(network: nn.Module) -> list[nn.Module]:
    return [part for part in all_parts(network) if part.training]


def set_training(parts: list[nn.Module], mode: bool) -> None:
    """`Module.__setattr__` is slow. Scripted and compiled modules need theirs."""
    for part in parts:
        if type(part).__setattr__ is nn.Module.__setattr__:
            object.__setattr__(part, "training", mode)
        else:
            part.training = mode


def compile_in_place(owner: nn.Module) -> None:
    """Trade each wrapper of `torch.compile` for its module, which then runs compiled itself.

    So the weights keep their names, and the module its class.
    """
    for part in all_parts(owner):
        for name, child in all_children(part):
            if child is not None and (inner := child._modules.get("_orig_mod")) is not None:
                wrapper: Any = child
                inner._compiled_call_impl = wrapper.dynamo_ctx(inner._call_impl)
                part._modules[name] = inner
