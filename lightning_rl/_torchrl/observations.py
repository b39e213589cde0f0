"""The observations of a TorchRL env, as a network of ours takes them."""

import math
from typing import Any

import numpy as np
from tensordict import TensorDictBase

from lightning_rl._torchrl.layout import observations_of
from lightning_rl.errors import ConfigurationError
from lightning_rl.spaces import Description, Leaf, Spaces
from lightning_rl.types import Array


def keys_of(space: Description) -> list[Any]:
    """The entries that hold an observation of this space."""
    if "keys" in space:
        return list(space["keys"])
    return [key for key, _ in space["parts"]] if space["type"] == "Dict" else ["observation"]


def encoded(data: TensorDictBase, spaces: Spaces) -> Array:
    """One row for each element of `data`, whatever its batch dimensions."""
    space = spaces.description["observation"]
    try:
        keys = keys_of(space)
        entries = [observations_of(data)] if keys == ["observation"] else [data[k] for k in keys]
    except KeyError as error:
        raise ConfigurationError(
            f"The TorchRL env has no entry {error}, which the observation space has. Use the same "
            "env on both sides."
        ) from error
    entry = entries[0]
    if "parts" in space:
        if len(entries) != len(space["parts"]):
            raise ConfigurationError("TorchRL has no Tuple observations. Give the env a Dict.")
        entry = {key: part for (key, _), part in zip(space["parts"], entries, strict=True)}
    columns = [_column(leaf, entry, math.prod(data.batch_size)) for leaf in spaces.leaves]
    return np.stack([spaces.encode(spaces.nest(row)) for row in zip(*columns, strict=True)])


def _column(leaf: Leaf, entry: Any, count: int) -> Array:
    """Each row as Gymnasium would give it. TorchRL makes discrete values one-hot by default."""
    array = leaf.part_of(entry).detach().cpu().numpy()
    if array.size == count * leaf.size:
        if not leaf.choices:
            return array.reshape(count, *array.shape[max(0, array.ndim - len(leaf.env_shape)) :])
        if len(leaf.choices) == 1 < leaf.size:
            return array.reshape(count, -1).argmax(axis=1) + leaf.choices[0].start
    return array.reshape(count, -1)


def mask_of(data: TensorDictBase) -> Array | None:
    mask = data.get("action_mask", None)
    return None if mask is None else mask.reshape(-1, mask.shape[-1]).cpu().numpy().astype(bool)


def action_indices(action: Any, count: int, spaces: Spaces) -> Array:
    """`count` actions as ours: discrete ones count from 0, whether they came one-hot or not."""
    actions = action.detach().cpu().numpy().reshape(count, -1)
    if spaces.num_actions is None:
        if actions.shape[1] != math.prod(spaces.action_shape):
            raise ConfigurationError(
                f"An action has {actions.shape[1]} entries, but the env's are shaped "
                f"{spaces.action_shape}. Change the policy's output size."
            )
        return actions.reshape(count, *spaces.action_shape)
    if actions.shape[1] not in (1, spaces.num_actions):
        raise ConfigurationError(
            f"An action has {actions.shape[1]} entries, but the env has {spaces.num_actions} "
            "actions. Give each action as an index, or one-hot."
        )
    return actions.argmax(axis=1) if actions.shape[1] > 1 else actions[:, 0].astype(np.int64)
