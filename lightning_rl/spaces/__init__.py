"""Spaces as plain data, so that a checkpoint can act with no env and no Gymnasium present."""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import cached_property, reduce
from itertools import accumulate
from operator import getitem
from typing import Any, Self

import numpy as np
import torch

from lightning_rl._utils.sizes import LIMITS
from lightning_rl.errors import ConfigurationError
from lightning_rl.spaces.actions import Dimensions, JointActions, nest
from lightning_rl.spaces.inputs import as_mask
from lightning_rl.spaces.table_terms import TableTerms, width_of
from lightning_rl.spaces.trees import Tree
from lightning_rl.types import Array, NumActions

Description = Mapping[str, Any]


class Leaf:
    """A Box, or discrete values: a whole observation, or the part of one that `path` leads to."""

    def __init__(self, description: Description, path: tuple[str | int, ...]) -> None:
        self.description, self.path = description, path
        self.name = ".".join(map(str, path))
        self.env_shape: tuple[int, ...] = tuple(description.get("shape", ()))
        self.dtype = np.dtype(description.get("stored_as", "float32"))
        self.channels_last: bool = description.get("channels_last", False)
        starts, sizes = (np.ravel(description.get(key, ())).tolist() for key in ("start", "n"))
        self.choices = [range(low, low + size) for low, size in zip(starts, sizes, strict=True)]
        """The values that each discrete entry can take. A Box has no such entries."""
        self._box_shape = box = self.env_shape or (1,)
        box = (*box[:-3], box[-1], *box[-3:-1]) if self.channels_last else box
        self.facts = description.get("facts")
        """For a table's column of numbers, what `encode_numbers` needs."""
        box = (width_of(self.facts),) if self.facts else box
        self.shape: tuple[int, ...] = (sum(sizes),) if self.choices else box
        """Once encoded."""
        self.size = math.prod(self.shape)
        self._is_pixels = self.dtype == np.uint8

    def part_of(self, observation: Any) -> Any:
        return reduce(getitem, self.path, observation)

    def column_of(self, batch: Any) -> Any:
        """Its value in each row. At any depth, a list of rows may stand for a batch of parts."""
        for depth, key in enumerate(self.path):
            if not isinstance(batch, Mapping | tuple):
                return [reduce(getitem, self.path[depth:], row) for row in batch]
            parts: Any = batch
            batch = parts[key]
        return batch

    def encode(self, observation: Any) -> Array:
        """Its part of the whole `observation`, as a network takes it."""
        try:
            value = self.part_of(observation) if self.path else observation
            if self.choices:
                return self._one_hot(value)
            box = _as_bytes(value) if self._is_pixels else np.asarray(value, self.dtype)
            if box.shape != self._box_shape:
                if box.squeeze().shape != tuple(size for size in self._box_shape if size != 1):
                    raise ValueError(f"its shape is {box.shape}")
                box = box.reshape(self._box_shape)
            return np.moveaxis(box, -1, -3) if self.channels_last else box
        except (ValueError, TypeError, KeyError, IndexError) as error:
            fault = f"it has no {error}" if isinstance(error, KeyError) else error
            raise ConfigurationError(
                f"An observation does not fit the observation space {self}: {fault}. Make the "
                "env's observation_space describe what it returns. Give `act` one such "
                "observation at a time."
            ) from error

    def _one_hot(self, values: Any) -> Array:
        code, first = np.zeros(self.size, np.float32), 0
        entries = np.asarray(values).ravel().tolist()
        if len(entries) != len(self.choices):
            raise ValueError(f"its shape is {np.shape(values)}")
        for value, choice in zip(entries, self.choices, strict=True):
            if not choice.start <= value < choice.stop or value % 1:
                raise ValueError(f"{value} is not a whole number from {choice[0]} to {choice[-1]}")
            code[first + int(value) - choice.start] = 1
            first += len(choice)
        return code

    def decode(self, code: Array) -> Any:
        if not self.choices:
            box = code.reshape(self.shape)
            box = np.moveaxis(box, -3, -1) if self.channels_last else box
            return box.reshape(self.env_shape).astype(self.dtype)
        pieces = zip(self.choices, _split(code, map(len, self.choices)), strict=True)
        values = np.reshape([choice[piece.argmax()] for choice, piece in pieces], self.env_shape)
        return values.item() if self.description["type"] == "Discrete" else values

    def bounds(self) -> Array:
        """The least and the greatest value of each encoded coordinate, shaped `(2, size)`."""
        ends = self.description.get("low", -np.inf), self.description.get("high", np.inf)
        ends = (-1, 1) if self.choices else ends  # A one-hot code needs no centring.
        return np.array([np.broadcast_to(np.ravel(end), self.size) for end in ends], dtype=float)

    def __str__(self) -> str:
        """Much as Gymnasium prints it."""
        space, where = self.description, f" of its part {self.name!r}" if self.path else ""
        if self.choices:
            return f"{space['type']}({space['n']}, start={space['start']}){where}"
        low, high = self.bounds()
        return f"Box({low.min():g}, {high.max():g}, {self.env_shape}, {self.dtype}){where}"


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
        self._observation, action = description["observation"], description["action"]
        self.leaves = list(_leaves(self._observation))
        self.has_parts = "parts" in self._observation
        self.num_actions: int | None = action.get("n")
        self._require_few_values()
        self.tree = Tree(self.leaves) if self._observation.get("is_tree") else None
        self.observation_shape, self.observation_dtype = self._encoded_layout()
        self.observation_bytes = math.prod(self.observation_shape) * self.observation_dtype.itemsize
        self.network_shape: Any = self.tree.shapes if self.tree else self.observation_shape
        """What a network is built for: one shape, or one for each leaf."""
        self.mask_key: str | None = self._observation.get("mask_key")
        self.action_start: int = action.get("start", 0)
        self.dimensions = Dimensions(action) if {"sizes", "low", "parts"} & {*action} else None
        several, is_one_choice = self.dimensions, self.num_actions is not None
        self.joint_actions = JointActions(several) if several and is_one_choice else None
        self.factors = None if is_one_choice else several
        """The dimensions, if each is chosen by itself. An action is then a row and no index."""
        self.action_shape = self.factors.shape if self.factors else tuple(action.get("shape", ()))
        self.table = TableTerms(description["table"]) if "table" in description else None

    @classmethod
    def of_floats(cls, shape: Sequence[int], num_actions: NumActions | None = None) -> Self:
        """For observations that are encoded already."""
        box = {"type": "Box", "shape": list(shape), "stored_as": "float32"}
        action: Any = {"type": "Discrete", "n": num_actions, "start": 0} if num_actions else {}
        if isinstance(sizes := num_actions, tuple):
            starts, count = [0] * len(sizes), [len(sizes)]
            action = {"type": "MultiDiscrete", "sizes": sizes, "starts": starts, "shape": count}
        return cls({"observation": box, "action": action})

    def _encoded_layout(self) -> tuple[tuple[int, ...], np.dtype[Any]]:
        if self.tree:
            return (self.tree.size,), np.dtype(np.uint8)
        if self.has_parts:
            return (sum(leaf.size for leaf in self.leaves),), np.dtype(np.float32)
        return self.leaves[0].shape, self.leaves[0].dtype

    def _require_few_values(self) -> None:
        most, codes = LIMITS["discrete_values"], sum(x.size for x in self.leaves if x.choices)
        for name, size in (("observation", codes), ("action", self.num_actions or 0)):
            if size > most:
                raise ConfigurationError(
                    f"The {name} space needs {size:,} inputs or outputs, above the limit of "
                    f"{most:,}. Describe it by features in a Box, or by several smaller values."
                )

    @property
    def network_actions(self) -> NumActions:
        """What a network is built for: a number of actions, or of values in each dimension."""
        if self.factors is None and self.num_actions is None:
            raise ConfigurationError(
                f"The env has {self.description['action'].get('type', 'no')} actions. Q-learning "
                "needs a Discrete, Box, MultiDiscrete or MultiBinary, or a Tuple or Dict of those."
            )
        return self.factors.sizes if self.factors else self.require_discrete_actions()

    @cached_property
    def mask_size(self) -> int | None:
        """The entries of a network's mask, if the actions can have one."""
        is_masked = self.factors and not all(self.factors.is_box)
        return len(self.factors.table) if self.factors and is_masked else self.num_actions

    def require_discrete_actions(self, user: str = "Learning from a log") -> int:
        if self.num_actions is None:
            raise ConfigurationError(
                f"{user} needs one discrete choice at each step, but the "
                f"{self.description['action'].get('type', 'env')} actions are continuous or have "
                "too many combinations. Offer fewer, as gymnasium.wrappers.DiscretizeAction does."
            )
        return self.num_actions

    def encode(self, observation: Any) -> Array:
        """The network's input for one raw observation. It may share memory with the original."""
        if self.table and self._is_row(observation):
            return self.from_flat(self.table.flat_row(observation))[0]
        if not self.has_parts:
            return self.leaves[0].encode(observation)
        codes = [leaf.encode(observation).ravel() for leaf in self.leaves]
        return self.tree.pack(codes) if self.tree else np.concatenate(codes, dtype=np.float32)

    def _is_row(self, observation: Any) -> bool:
        """Where a table was read for an env, the model takes the observations of both."""
        if self._observation.get("is_row"):
            return True
        if not isinstance(observation, Mapping):
            return False
        return not (self.has_parts and all(leaf.path[0] in observation for leaf in self.leaves))

    def decode(self, code: Array) -> Any:
        """The env's observation for one encoded observation."""
        pieces = _split(self.to_flat(code[None])[0], (leaf.size for leaf in self.leaves))
        return self.nest(map(Leaf.decode, self.leaves, pieces))

    def from_flat(self, flat: Array) -> Array:
        """Encoded observations, from rows of all their numbers and one-hot codes."""
        if self.tree:
            sizes = [leaf.size for leaf in self.leaves]
            return np.stack([self.tree.pack(_split(row, sizes)) for row in flat])
        return flat.reshape(-1, *self.observation_shape).astype(self.observation_dtype, copy=False)

    def to_flat(self, encoded: Array) -> Array:
        """The inverse of `from_flat`."""
        leaves = self.tree.unpack(torch.tensor(encoded)).values() if self.tree else [encoded]
        return np.hstack([np.asarray(leaf).reshape(len(encoded), -1) for leaf in leaves])

    def nest(
        self, values: Iterable[Any], join: Callable[[str, dict[Any, Any]], Any] | None = None
    ) -> Any:
        """One value for each leaf, in the observation's form. `join` makes a Dict or a Tuple."""
        return nest(self._observation, iter(values), join)

    def rows_of(self, observations: Any) -> Sequence[Any]:
        """Single observations, from a list of them or from a vector env's batch."""
        if not (self.has_parts and isinstance(observations, Mapping | tuple)):
            return observations
        columns = [leaf.column_of(observations) for leaf in self.leaves]
        return [self.nest(row) for row in zip(*columns, strict=True)]

    def best(self, scores: Array) -> Array:
        """The choices with the highest of these scores, which are laid out like Q-values."""
        return self.factors.best(scores) if self.factors else scores.argmax(axis=1)

    def action_rows(self, chosen: Array) -> Array:
        """The env's numbers for a policy's choices."""
        if self.joint_actions:
            return self.joint_actions.table[chosen]
        return chosen + self.action_start if self.action_start else chosen

    def env_actions(self, chosen: Array) -> Any:
        """A policy's choices as a vector env takes them. They share no memory."""
        if (dimensions := self.dimensions) is None:
            return chosen + self.action_start
        return dimensions.nest(dimensions.batches(self.action_rows(chosen)))

    def each_env_action(self, chosen: Array) -> list[Any]:
        """A policy's choices as single envs take them."""
        rows = self.action_rows(chosen)
        if self.dimensions:
            return self.dimensions.one_by_one(rows)
        return [*rows.copy()] if self.num_actions is None else rows.tolist()

    def mask(self, given: Any, name: str) -> Array:
        """Which of the network's outputs a mask of the env's allows."""
        if several := self.joint_actions or self.factors:
            return several.mask(given, name)
        return as_mask(given, self.require_discrete_actions("A mask"), name)

    def one_hots(self) -> list[tuple[int, int]]:
        """The first column and the width of each one-hot code in an encoded observation."""
        codes: list[tuple[int, int]] = []
        first = 0
        for leaf in () if self.tree else self.leaves:
            widths = [len(choice) for choice in leaf.choices]
            codes += zip(accumulate(widths, initial=first), widths, strict=False)
            first += leaf.size
        return codes

    def observation_bounds(self) -> Array:
        """The least and the greatest value of each encoded coordinate, shaped `(2, size)`."""
        return np.hstack([leaf.bounds() for leaf in self.leaves])


def _leaves(space: Description, *path: str | int) -> Iterator[Leaf]:
    if "parts" not in space:
        yield Leaf(space, path)
    for key, part in space.get("parts", ()):
        yield from _leaves(part, *path, key)


def _split(row: Array, sizes: Iterable[int]) -> list[Array]:
    return np.split(row, list(accumulate(sizes))[:-1])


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
