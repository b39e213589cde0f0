"""Gymnasium spaces as the plain data that `lightning_rl.spaces.Spaces` reads."""

import math
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
from gymnasium import Space, spaces

from lightning_rl._utils.sizes import LIMITS
from lightning_rl.envs.reading import MASK_KEY, Reading
from lightning_rl.errors import ConfigurationError

_READABLE = (spaces.Box, spaces.MultiBinary, spaces.Discrete, spaces.MultiDiscrete)


def describe_spaces(
    observation_space: Space[Any], action_space: Space[Any], reading: Reading | None = None
) -> dict[str, Any]:
    """A description in dicts, lists, strings and numbers, fit for a checkpoint."""
    reading = reading or Reading()
    observation = _observation(observation_space, reading.keeps_structure)
    if reading.keeps_structure and "parts" in observation:
        observation["is_tree"] = True
    if reading.obeys_masks and has_mask_entry(observation_space):
        observation["mask_key"] = MASK_KEY
    is_joint = isinstance(action_space, spaces.MultiDiscrete | spaces.MultiBinary)
    action = _joint(action_space) if is_joint and reading.joins_actions else _action(action_space)
    return {"observation": observation, "action": action}


def has_mask_entry(space: Space[Any]) -> bool:
    return isinstance(space, spaces.Dict) and MASK_KEY in space.spaces


def leaves_of(space: Space[Any], name: str = "") -> Iterator[tuple[str, Space[Any]]]:
    if not isinstance(space, spaces.Dict | spaces.Tuple):
        yield name.lstrip("."), space
    for key, part in _parts(space):
        yield from leaves_of(part, f"{name}.{key}")


def is_readable(space: Space[Any]) -> bool:
    return any(isinstance(leaf, _READABLE) for _, leaf in leaves_of(space))


def _parts(space: Space[Any]) -> Iterable[tuple[Any, Space[Any]]]:
    if isinstance(space, spaces.Dict):
        return space.items()
    return enumerate(space.spaces if isinstance(space, spaces.Tuple) else ())


def _observation(space: Space[Any], keeps_structure: bool) -> dict[str, Any]:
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
        case spaces.Tuple() | spaces.Dict() if is_readable(space):
            kept = (pair for pair in _parts(space) if is_readable(pair[1]) or not keeps_structure)
            parts = [[key, _observation(part, keeps_structure)] for key, part in kept]
            return {"type": "Dict" if isinstance(space, spaces.Dict) else "Tuple", "parts": parts}
    raise ConfigurationError(
        f"Observations in {space} have no fixed shape. Wrap the env so that it gives a Box, "
        "Discrete, MultiDiscrete or MultiBinary, or a Tuple or Dict of those."
    )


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
