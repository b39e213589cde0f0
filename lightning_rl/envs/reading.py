"""How much of an env is read, and its spaces as the plain data that `Spaces` takes."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal, Self, get_args

import numpy as np
from gymnasium import Space, spaces

from lightning_rl._utils.sizes import LIMITS
from lightning_rl.errors import ConfigurationError, require_choice
from lightning_rl.spaces.actions import Dimensions

MASK_KEY, MASK_METHOD, SUCCESS_KEY = "action_mask", "action_masks", "is_success"
ActionForm = Literal["auto", "joint", "factored"]
_FEW_COMBINATIONS = 1024


@dataclass(frozen=True)
class Reading:
    """The defaults are those of an `OnlineDataModule`."""

    keeps_structure: bool = True
    """Trees stay trees, every kind of image stays bytes, and a leaf such as text is left out."""
    obeys_masks: bool = True
    """A mask comes from `info`, else from a Dict observation, else from a method of the env."""
    actions: str = "auto"
    """Whether discrete dimensions are chosen as one, `joint`, or each by itself, `factored`."""
    info_keys: tuple[str, ...] = ()

    @classmethod
    def of(cls, settings: Mapping[str, Any]) -> Self:
        """From the arguments of an `OnlineDataModule`."""
        observations = settings.get("observations", "structured")
        masks, keys = settings.get("action_masks", "any"), settings.get("info_keys") or ()
        return cls(
            require_choice("observations", observations, ("flat", "structured")) == "structured",
            require_choice("action_masks", masks, ("any", "none")) == "any",
            require_choice("actions", settings.get("actions", "joint"), get_args(ActionForm)),
            info_keys=(keys,) if isinstance(keys, str) else tuple(keys),
        )

    @property
    def final_keys(self) -> tuple[str, ...]:
        """What is read from the `info` of an episode's last step."""
        return (SUCCESS_KEY, *(key for key in self.info_keys if key != SUCCESS_KEY))


def describe_spaces(
    observation_space: Space[Any], action_space: Space[Any], reading: Reading | None = None
) -> dict[str, Any]:
    """A description in dicts, lists, strings and numbers, fit for a checkpoint."""
    reading = reading or Reading()
    left_out: list[str] = []
    observation = _observation(observation_space, reading.keeps_structure, left_out)
    if observation is None or (left_out and not reading.keeps_structure):
        raise ConfigurationError(
            f"Observations in {observation_space} have no fixed shape. Wrap the env so that it "
            "gives a Box, Discrete, MultiDiscrete or MultiBinary, or a Tuple or Dict of those."
        )
    if reading.keeps_structure and "parts" in observation:
        observation["is_tree"] = True
    is_dict = isinstance(observation_space, spaces.Dict)
    if reading.obeys_masks and is_dict and MASK_KEY in dict(observation["parts"]):
        observation["mask_key"] = MASK_KEY
    return {"observation": observation, "action": _actions(action_space, reading.actions)}


def unread_parts(space: Space[Any]) -> list[str]:
    """The names of those that have no fixed shape."""
    left_out: list[str] = []
    _observation(space, True, left_out)
    return left_out


def _observation(
    space: Space[Any], keeps_structure: bool, left_out: list[str], *path: object
) -> dict[str, Any] | None:
    """`None` if no part of it has a fixed shape. Those that have none are added to `left_out`."""
    match space:
        case spaces.Box() | spaces.MultiBinary():
            shape = [int(size) for size in space.shape]
            ranks = (2, 3, 4) if keeps_structure else (3,)
            is_pixels = len(shape) in ranks and space.dtype in (np.uint8, np.bool_)
            has_channels = len(shape) in ranks and len(shape) > 2
            return {
                "type": "Box",
                "shape": shape,
                "stored_as": "uint8" if is_pixels else "float32",
                "channels_last": has_channels and _has_channels_last(*shape[-3:]),
                **_bounds(space),
            }
        case spaces.Discrete():
            return {"type": "Discrete", "n": int(space.n), "start": int(space.start)}
        case spaces.MultiDiscrete():
            sizes, starts = space.nvec.ravel().tolist(), space.start.ravel().tolist()
            return {"type": "MultiDiscrete", "n": sizes, "start": starts, "shape": [*space.shape]}
        case spaces.Tuple() | spaces.Dict():
            kind = "Dict" if isinstance(space, spaces.Dict) else "Tuple"
            parts = [
                [key, described]
                for key, part in (
                    space.items() if isinstance(space, spaces.Dict) else enumerate(space)
                )
                if (described := _observation(part, keeps_structure, left_out, *path, key))
            ]
            return {"type": kind, "parts": parts} if parts else None
    left_out.append(".".join(map(str, path)))
    return None


def _bounds(space: spaces.Box | spaces.MultiBinary) -> dict[str, Any]:
    if isinstance(space, spaces.MultiBinary):
        return {"low": 0.0, "high": 1.0}
    if len(space.shape) >= 3:  # One pair for a whole image.
        return {"low": float(space.low.min()), "high": float(space.high.max())}
    return {"low": space.low.ravel().tolist(), "high": space.high.ravel().tolist()}


def _has_channels_last(first: int, middle: int, last: int) -> bool:
    """A square image tells by itself; otherwise the channels are the smaller end."""
    if (first == middle) != (middle == last):
        return first == middle
    return last < first


def _actions(space: Space[Any], form: str) -> dict[str, Any]:
    """With `n` if they are one choice."""
    if (described := _action(space)) is None:
        return {"type": type(space).__name__, "shape": list(space.shape or ())}
    dimensions = Dimensions(described)
    if "n" in described or form == "factored" or any(dimensions.is_box):
        return described
    count = math.prod(int(n) for part in dimensions.parts for n in part.high - part.low + 1)
    if form == "joint" and count > LIMITS["joint_actions"]:
        raise ConfigurationError(
            f"The actions in {space} have {count:,} combinations, and as one joint choice each has "
            f"an output, up to {LIMITS['joint_actions']:,}. Learn online, with data.actions='auto'."
        )
    return described | {"n": count} if form == "joint" or count <= _FEW_COMBINATIONS else described


def _action(space: Space[Any]) -> dict[str, Any] | None:
    """`None` if any part of it has no fixed shape."""
    kind: dict[str, Any]
    match space:
        case spaces.Discrete():
            return {"type": "Discrete", "n": int(space.n), "start": int(space.start)}
        case spaces.Box():
            ends = {"low": space.low.tolist(), "high": space.high.tolist()}
            return {"type": "Box", "shape": [*space.shape], "dtype": space.dtype.name, **ends}
        case spaces.MultiBinary():
            count = int(np.prod(space.shape))
            kind = {"type": "MultiBinary", "sizes": [2] * count, "starts": [0] * count}
        case spaces.MultiDiscrete():
            sizes, starts = space.nvec.ravel().tolist(), space.start.ravel().tolist()
            kind = {"type": "MultiDiscrete", "sizes": sizes, "starts": starts}
        case spaces.Tuple() | spaces.Dict():
            is_dict = isinstance(space, spaces.Dict)
            pairs = space.items() if isinstance(space, spaces.Dict) else enumerate(space)
            parts = [[key, _action(part)] for key, part in pairs]
            is_fixed = parts and all(part for _, part in parts)
            return {"type": "Dict" if is_dict else "Tuple", "parts": parts} if is_fixed else None
        case _:
            return None
    return kind | {"env_shape": [int(size) for size in space.shape], "dtype": space.dtype.name}
