"""Checking that an object of the user's has what a part needs of it."""

from collections.abc import Callable, Sequence
from typing import Any, TypeGuard, TypeVar, cast

from lightning_rl.errors import ConfigurationError

PartT = TypeVar("PartT")


def fits(part: object, protocol: Callable[..., PartT]) -> TypeGuard[PartT]:
    return not _lacking(part, protocol)


def require(part: object, protocol: Callable[..., PartT], user: str, fix: str = "") -> PartT:
    """`part`, if it has each member of `protocol`. `user` names who needs them."""
    if lacking := _lacking(part, protocol):
        who = "the Trainer's data" if part is None else type(part).__name__
        names = " and ".join(f"`{name}`" for name in lacking)
        raise ConfigurationError(f"{user} needs {names}, which {who} lacks. {fix or 'Add that.'}")
    return cast(PartT, part)


def _lacking(part: object, protocol: Any) -> Sequence[str]:
    # Not `isinstance`, which from Python 3.12 misses the submodules of an `nn.Module`.
    members = [*protocol.__annotations__, *vars(protocol)]
    wanted = (name for name in members if name == "__call__" or not name.startswith("_"))
    return [name for name in wanted if not (hasattr(type(part), name) or hasattr(part, name))]
