"""The private parts of PyTorch that we read."""

from typing import Any, TypeGuard, TypeVar

from torch import nn
from torch.nn.modules import module as modules
from torch.utils.data._utils.collate import collate, default_collate_fn_map

ModuleT = TypeVar("ModuleT", bound=nn.Module)


def runs_as_written(module: object, kind: type[ModuleT]) -> TypeGuard[ModuleT]:
    """Whether calling `module` runs `kind.forward` and nothing else, so a shortcut may stand in."""
    if type(module) is not kind:
        return False
    own = vars(module)
    return not (
        own["_forward_hooks"]
        or own["_forward_pre_hooks"]
        or own["_backward_hooks"]
        or own["_backward_pre_hooks"]
        or "forward" in own
        or "_compiled_call_impl" in own
        or modules._global_forward_hooks
        or modules._global_forward_pre_hooks
        or modules._global_backward_hooks
        or modules._global_backward_pre_hooks
    )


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
