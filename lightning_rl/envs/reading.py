"""How much of an env is read, and its spaces as the plain data that `Spaces` takes."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from gymnasium import Space, spaces

from lightning_rl._utils.sizes import LIMITS
from lightning_rl.errors import ConfigurationError, require_choice

MASK_KEY, MASK_METHOD, SUCCESS_KEY = "action_mask", "action_masks", "is_success"


@dataclass(frozen=True)
class Reading:
    """The defaults are those of an `OnlineDataModule`."""

    keeps_structure: bool = True
    """Trees stay trees, every kind of picture stays bytes, and a leaf such as text is left out."""
    obeys_masks: bool = True
    """A mask comes from `info`, else from a Dict observation, else from a method of the env."""
    joins_actions: bool = True
    info_keys: tuple[str, ...] = ()

    @classmethod
    def of(cls, settings: Mapping[str, Any]) -> Self:
        """From the arguments of an `OnlineDataModule`."""
        observations = settings.get("observations", "structured")
        masks, keys = settings.get("action_masks", "any"), settings.get("info_keys") or ()
        return cls(
            require_choice("observations", observations, ("flat", "structured")) == "structured",
            require_choice("action_masks", masks, ("any", "none")) == "any",
            joins_actions=settings.get("policy") is None,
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
    is_joint = isinstance(action_space, spaces.MultiDiscrete | spaces.MultiBinary)
    action = _joint(action_space) if is_joint and reading.joins_actions else _action(action_space)
    return {"observation": observation, "action": action}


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


def _joint(space: Any) -> dict[str, Any]:
    is_binary = isinstance(space, spaces.MultiBinary)
    sizes = (np.full(space.shape, 2) if is_binary else space.nvec).ravel().tolist()
    if (count := math.prod(sizes)) > LIMITS["joint_actions"]:
        raise ConfigurationError(
            f"The actions in {space} have {count:,} combinations, and Q-learning gives each an "
            f"output, up to {LIMITS['joint_actions']:,}. Let the env take one entry a step, or "
            "offer fewer choices."
        )
    return {
        "type": type(space).__name__,
        "n": count,
        "sizes": sizes,
        "starts": [0] * len(sizes) if is_binary else space.start.ravel().tolist(),
        "env_shape": [int(size) for size in space.shape],
        "dtype": space.dtype.name,
    }


def _bounds(space: spaces.Box | spaces.MultiBinary) -> dict[str, Any]:
    if isinstance(space, spaces.MultiBinary):
        return {"low": 0.0, "high": 1.0}
    if len(space.shape) >= 3:  # One pair for a whole image.
        return {"low": float(space.low.min()), "high": float(space.high.max())}
    return {"low": space.low.ravel().tolist(), "high": space.high.ravel().tolist()}


def _has_channels_last(first: int, middle: int, last: int) -> bool:
    """A square picture tells by itself; otherwise the channels are the smaller end."""
    if (first == middle) != (middle == last):
        return first == middle
    return last < first


def _action(space: Space[Any]) -> dict[str, Any]:
    if isinstance(space, spaces.Discrete):
        return {"type": "Discrete", "n": int(space.n), "start": int(space.start)}
    description: dict[str, Any] = {"type": type(space).__name__, "shape": list(space.shape or ())}
    if isinstance(space, spaces.Box):
        description |= {"low": space.low.tolist(), "high": space.high.tolist()}
    return description
