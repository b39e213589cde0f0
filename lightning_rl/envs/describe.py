"""Gymnasium spaces as the plain data that `lightning_rl.spaces.Spaces` reads."""

from typing import Any

import numpy as np
from gymnasium import Space, spaces

from lightning_rl.errors import ConfigurationError


def describe_spaces(observation_space: Space[Any], action_space: Space[Any]) -> dict[str, Any]:
    """A description in dicts, lists, strings and numbers, fit for a checkpoint."""
    return {"observation": _observation(observation_space), "action": _action(action_space)}


def _observation(space: Space[Any]) -> dict[str, Any]:
    match space:
        case spaces.Box() | spaces.MultiBinary():
            shape = [int(size) for size in space.shape]
            is_pixels = len(shape) == 3 and space.dtype in (np.uint8, np.bool_)
            return {
                "type": "Box",
                "shape": shape,
                "stored_as": "uint8" if is_pixels else "float32",
                "channels_last": len(shape) == 3 and _has_channels_last(*shape),
                **_bounds(space),
            }
        case spaces.Discrete():
            return {"type": "Discrete", "n": int(space.n), "start": int(space.start)}
        case spaces.MultiDiscrete():
            sizes, starts = space.nvec.ravel().tolist(), space.start.ravel().tolist()
            return {"type": "MultiDiscrete", "n": sizes, "start": starts, "shape": [*space.shape]}
        case spaces.Tuple():
            parts = [[place, _observation(part)] for place, part in enumerate(space.spaces)]
            return {"type": "Tuple", "parts": parts}
        case spaces.Dict():
            return {"type": "Dict", "parts": [[k, _observation(v)] for k, v in space.items()]}
    raise ConfigurationError(
        f"Observations in {space} have no fixed shape. Wrap the env so that it gives a Box, "
        "Discrete, MultiDiscrete or MultiBinary, or a Tuple or Dict of those."
    )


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
