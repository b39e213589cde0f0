"""Spaces as plain data, so that a checkpoint can act with no env and no Gymnasium present."""

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Self

import numpy as np
import torch

from lightning_rl._utils.sizes import LIMITS
from lightning_rl.errors import ConfigurationError, LightningRLError
from lightning_rl.spaces.inputs import as_mask
from lightning_rl.spaces.joint_actions import JointActions
from lightning_rl.spaces.table_terms import TableTerms
from lightning_rl.spaces.trees import Tree
from lightning_rl.types import Array

Description = Mapping[str, Any]


class Spaces:
    """Translates between an env's observations and actions and those of a network.

    A network sees arrays of one shape. Boxes keep theirs, with the channels of an image first;
    discrete values become one-hot; the parts of a Tuple or Dict are flattened and joined,
    unless the description keeps them as a `tree`.
    Pixels stay `uint8` and everything else is `float32`. A network's actions count from 0.

    Args:
        description: What `lightning_rl.envs.describe_spaces` returns.
    """

    def __init__(self, description: Description) -> None:
        self.description = description
        self._observation = description["observation"]
        _require_few_values(self._observation, description["action"])
        self.tree = (
            Tree(list(_leaves(self._observation))) if self._observation.get("is_tree") else None
        )
        self.observation_shape = (self.tree.size,) if self.tree else _shape(self._observation)
        stored_as = "uint8" if self.tree else self._observation.get("stored_as", "float32")
        self.observation_dtype = np.dtype(stored_as)
        self.network_shape: Any = self.tree.shapes if self.tree else self.observation_shape
        """What a network is built for: one shape, or one for each leaf."""
        self.mask_key: str | None = self._observation.get("mask_key")
        self.observation_bytes = math.prod(self.observation_shape) * self.observation_dtype.itemsize
        action = description["action"]
        self.num_actions: int | None = action.get("n")
        self.action_start: int = action.get("start", 0)
        self.action_shape = tuple(action.get("shape", ()))
        self.joint_actions = JointActions(action) if "sizes" in action else None
        self.table = TableTerms(description["table"]) if "table" in description else None

    @classmethod
    def of_floats(cls, shape: Sequence[int], num_actions: int | None = None) -> Self:
        """For observations that are encoded already."""
        box = {"type": "Box", "shape": list(shape), "stored_as": "float32"}
        action = {"type": "Discrete", "n": num_actions, "start": 0} if num_actions else {}
        return cls({"observation": box, "action": action})

    def require_discrete_actions(self) -> int:
        if self.num_actions is None:
            raise ConfigurationError(
                f"The env has {self.description['action'].get('type', 'no')} actions, and "
                "Q-learning needs a Discrete space, or a MultiDiscrete or MultiBinary one. For "
                "continuous actions, add the wrapper gymnasium.wrappers.DiscretizeAction."
            )
        return self.num_actions

    def encode(self, observation: Any) -> Array:
        """The network's input for one raw observation. It may share memory with the original."""
        if self.table and self._is_row(observation):
            return self.from_flat(self.table.flat_row(observation))[0]
        try:
            return (
                self.tree.pack(observation)
                if self.tree
                else _encode(self._observation, observation)
            )
        except LightningRLError:
            raise
        except (ValueError, TypeError, KeyError, IndexError) as error:
            raise ConfigurationError(
                f"An observation does not fit the observation space {_name(self._observation)}: "
                f"{error}. Make the env's observation_space describe what it returns. Give `act` "
                "one such observation at a time."
            ) from error

    def _is_row(self, observation: Any) -> bool:
        """Where a table was read for an env, the model takes the observations of both."""
        if not isinstance(observation, Mapping):
            return self._observation.get("is_row", False)
        keys = [key for key, _ in self._observation.get("parts", ())]
        return self._observation.get("is_row") or not keys or not observation.keys() >= set(keys)

    def from_flat(self, flat: Array) -> Array:
        """Encoded observations, from rows of all their numbers and one-hot codes."""
        if self.tree:
            return np.stack([self.tree.pack(_decode(self._observation, row)) for row in flat])
        return flat.reshape(-1, *self.observation_shape).astype(self.observation_dtype, copy=False)

    def to_flat(self, encoded: Array) -> Array:
        """The inverse of `from_flat`."""
        leaves = self.tree.unpack(torch.tensor(encoded)).values() if self.tree else [encoded]
        return np.hstack([np.asarray(leaf).reshape(len(encoded), -1) for leaf in leaves])

    def decode(self, code: Array) -> Any:
        """The env's observation for one encoded observation."""
        return _decode(self._observation, self.to_flat(code[None])[0] if self.tree else code)

    def rows_of(self, observations: Any) -> Sequence[Any]:
        """Single observations, from a list of them or from a vector env's batch."""
        return _rows(self._observation, observations)

    def env_actions(self, indices: Array) -> Array:
        """The env's own actions for a network's."""
        return (
            self.joint_actions.table[indices] if self.joint_actions else indices + self.action_start
        )

    def mask(self, given: Any, name: str) -> Array:
        """Which of the network's actions a mask of the env's allows."""
        if self.joint_actions:
            return self.joint_actions.mask(given, name)
        return as_mask(given, self.require_discrete_actions(), name)

    def one_hots(self) -> list[tuple[int, int]]:
        """The first column and the width of each one-hot code in an encoded observation."""
        return [] if self.tree else list(_one_hots(self._observation, 0))

    def observation_bounds(self) -> Array:
        """The least and the greatest value of each encoded coordinate, shaped `(2, size)`."""
        return _bounds(self._observation)


def _shape(space: Description) -> tuple[int, ...]:
    match space["type"]:
        case "Box":
            shape = tuple(space["shape"]) or (1,)
            return (*shape[:-3], shape[-1], *shape[-3:-1]) if space.get("channels_last") else shape
        case "Discrete":
            return (space["n"],)
        case _:
            return (sum(_part_sizes(space)),)


def _leaves(space: Description, *path: Any) -> Iterator[tuple[tuple[Any, ...], Spaces]]:
    if "parts" not in space:
        yield path, Spaces({"observation": space, "action": {}})
    for key, part in space.get("parts", ()):
        yield from _leaves(part, *path, key)


def _rows(space: Description, batch: Any) -> Any:
    if "parts" not in space or not isinstance(batch, Mapping | tuple):
        return batch
    parts = {key: _rows(part, batch[key]) for key, part in space["parts"]}
    return [dict(zip(parts, row, strict=True)) for row in zip(*parts.values(), strict=True)]


def _encode(space: Description, value: Any) -> Array:
    match space["type"]:
        case "Box":
            is_pixels = space["stored_as"] == "uint8"
            box = _as_bytes(value) if is_pixels else np.asarray(value, space["stored_as"])
            shape = tuple(space["shape"]) or (1,)
            if box.shape != shape:
                if box.squeeze().shape != tuple(size for size in shape if size != 1):
                    raise ValueError(f"its shape is {box.shape}")
                box = box.reshape(shape)
            return np.moveaxis(box, -1, -3) if space.get("channels_last") else box
        case "Discrete":
            return _one_hot(np.asarray(value).item(), space["n"], space["start"])
        case "MultiDiscrete":
            entries = zip(np.ravel(value), space["n"], space["start"], strict=True)
            return np.concatenate([_one_hot(*entry) for entry in entries])
        case _:
            parts = [_encode(part, value[key]).ravel() for key, part in space["parts"]]
            return np.concatenate(parts, dtype=np.float32)


def _as_bytes(value: Any) -> Array:
    """A cast alone would turn fractions into zeros, and wrap large values round."""
    given = np.asarray(value)
    if given.dtype == np.uint8:
        return given
    with np.errstate(invalid="ignore"):
        pixels = given.astype(np.uint8)
    if not np.array_equal(pixels, given):
        raise ValueError(f"it holds {given[pixels != given][0]}, not a whole number up to 255")
    return pixels


def _one_hots(space: Description, first: int) -> Iterator[tuple[int, int]]:
    if space["type"] == "Discrete":
        yield first, space["n"]
    for size in space["n"] if space["type"] == "MultiDiscrete" else ():
        yield first, size
        first += size
    for _, part in space.get("parts", ()):
        yield from _one_hots(part, first)
        first += math.prod(_shape(part))


def _require_few_values(observation: Description, action: Description) -> None:
    most, is_coded = LIMITS["discrete_values"], any(_one_hots(observation, 0))
    for space, size in (
        (observation, is_coded and _shape(observation)[0]),
        (action, action.get("n")),
    ):
        if size and size > most:
            raise ConfigurationError(
                f"The space {_name(space)} needs {size:,} inputs or outputs, above the limit of "
                f"{most:,}. Describe it by features in a Box, or by several smaller values."
            )


def _name(space: Description) -> str:
    """Much as Gymnasium prints it."""
    if "parts" in space:
        return f"{space['type']}({', '.join(f'{k}: {_name(v)}' for k, v in space['parts'])})"
    if "sizes" in space:
        return f"{space['type']}({space['sizes']})"
    if space["type"] != "Box":
        return f"{space['type']}({space['n']}, start={space['start']})"
    low, high = np.min(space.get("low", -np.inf)), np.max(space.get("high", np.inf))
    return f"Box({low:g}, {high:g}, {tuple(space['shape'])}, {space['stored_as']})"


def _one_hot(value: float, size: int, start: int) -> Array:
    if not start <= value < start + size or value % 1:
        raise ValueError(f"{value} is not a whole number from {start} to {start + size - 1}")
    code = np.zeros(size, dtype=np.float32)
    code[int(value) - start] = 1
    return code


def _part_sizes(space: Description) -> list[int]:
    if space["type"] == "MultiDiscrete":
        return list(space["n"])
    return [math.prod(_shape(part)) for _, part in space["parts"]]


def _decode(space: Description, code: Array) -> Any:
    if space["type"] == "Box":
        box = code.reshape(_shape(space))
        box = np.moveaxis(box, -3, -1) if space.get("channels_last") else box
        return box.reshape(space["shape"]).astype(space["stored_as"])
    if space["type"] == "Discrete":
        return int(code.argmax()) + space["start"]
    pieces = np.split(code, np.cumsum(_part_sizes(space))[:-1])
    if space["type"] == "MultiDiscrete":
        return (np.array([p.argmax() for p in pieces]) + space["start"]).reshape(space["shape"])
    pairs = zip(space["parts"], pieces, strict=True)
    parts = {key: _decode(part, piece) for (key, part), piece in pairs}
    return parts if space["type"] == "Dict" else tuple(parts.values())


def _bounds(space: Description) -> Array:
    size = math.prod(_shape(space))
    if "parts" in space:
        return np.hstack([_bounds(part) for _, part in space["parts"]])
    if space["type"] != "Box":
        return np.repeat([[-1.0], [1.0]], size, axis=1)  # A one-hot code needs no centring.
    ends = (space.get("low", -np.inf), space.get("high", np.inf))
    return np.array([np.broadcast_to(np.ravel(end), size) for end in ends], dtype=float)
