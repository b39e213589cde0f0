"""Our steps and batches under TorchRL's keys, and back. Reading needs no import of TorchRL."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from lightning_rl.errors import ConfigurationError
from lightning_rl.steps import Steps
from lightning_rl.types import Transition

KEYS: dict[str, Any] = {
    "observation": "observation",
    "action": "action",
    "next_observation": ("next", "observation"),
    "reward": ("next", "reward"),
    "terminated": ("next", "terminated"),
    "truncated": ("next", "truncated"),
    "life_lost": ("next", "life_lost"),
    "learnt_reward": ("next", "learnt_reward"),
    "next_action_mask": ("next", "action_mask"),
    "final_info": ("next", "final_info"),
    "weight": "priority_weight",
    "index": "index",
    # An n-step transition, as TorchRL's `MultiStep` writes it and its losses read it.
    "steps": "steps_to_next_obs",
    "gamma": "gamma",
}
EPISODE_KEY = ("collector", "traj_ids")
_DONE = ("next", "done")
_WITH_A_LAST_DIMENSION = (
    *("reward", "learnt_reward", "terminated", "truncated", "life_lost", "steps", "gamma"),
)


def _tensordict(columns: Mapping[str, Tensor | None], shape: tuple[int, ...]) -> Any:
    from tensordict import TensorDict

    entries = {
        KEYS[name]: column.unsqueeze(-1) if name in _WITH_A_LAST_DIMENSION else column
        for name, column in columns.items()
        if column is not None and name in KEYS
    }
    entries[_DONE] = entries[KEYS["terminated"]] | entries[KEYS["truncated"]]
    return TensorDict(entries, batch_size=shape)


def from_steps(steps: Steps) -> Any:
    """A collector's batch, shaped `(envs, steps)`."""
    columns = {
        name: torch.from_numpy(array).transpose(0, 1)
        for name, array in steps._asdict().items()
        if array is not None
    }
    return _tensordict({**columns, "reward": columns["reward"].float()}, steps.reward.shape[::-1])


def to_steps(batch: Any) -> Steps:
    """From a collector's batch, shaped `(envs, steps)`."""
    fields: dict[str, Any] = {}
    for name in Steps._fields:
        if name in KEYS and (tensor := batch.get(KEYS[name], None)) is not None:
            tensor = tensor.reshape(batch.shape) if name in _WITH_A_LAST_DIMENSION else tensor
            fields[name] = tensor.cpu().numpy().swapaxes(0, 1).copy()
    return Steps(**fields)


def from_transition(batch: Transition, horizons: Mapping[str, Tensor]) -> Any:
    """`horizons` holds each transition's `steps`, `gamma` and `truncated`."""
    return _tensordict({**batch._asdict(), **horizons}, batch.reward.shape)


def with_sampler_info(batch: Any, info: Mapping[Any, Any]) -> Any:
    """The batch with what its sampler adds: weights, places, and the marks of a slice's ends."""
    for key, value in info.items():
        value = torch.stack(value, -1) if isinstance(value, tuple) else torch.as_tensor(value)
        value = value.to(batch["action"].device)
        if key == KEYS["truncated"]:
            batch[key] = (batch[key] | value) & ~batch[KEYS["terminated"]]
            batch[_DONE] = batch[key] | batch[KEYS["terminated"]]
        elif key not in (KEYS["terminated"], _DONE):
            batch[key] = value
    return batch


def transformed(batch: Any, transform: Callable[[Any], Any]) -> Any:
    try:
        result = transform(batch)
    except KeyError as error:
        raise ConfigurationError(
            f"The transform reads an entry that the batch lacks: {error}. Set its in_keys to some "
            f"of {sorted(batch.keys(True, True), key=str)}."
        ) from error
    if not isinstance(result, Mapping):
        raise ConfigurationError(f"The transform gave {result!r}. Have it return the TensorDict.")
    return result


def observations_of(batch: Any) -> Any:
    """A batch's observations. A tensor is taken to be those."""
    return _entry(batch, "observation", "pixels") if isinstance(batch, Mapping) else batch


def to_transition(batch: Any, gamma: float) -> Transition:
    """Any number of batch dimensions become one, and the padding of short slices is left out."""
    after = _entry(batch, "next")
    terminated = _entry(after, "terminated", "done")
    dimensions = terminated.ndim - (terminated.ndim > 1 and terminated.shape[-1] == 1)
    is_real = batch.get("collector", {}).get("mask", None)

    def rows(column: Tensor | None) -> Any:
        if column is not None:
            column = column.reshape(terminated.numel(), *column.shape[dimensions:])
        return column if column is None or is_real is None else column[is_real.reshape(-1)]

    action = rows(batch.get("action", terminated))  # Policy evaluation needs no actions.
    if action.ndim == 2 and action.shape[1] > 1 and not action.is_floating_point():
        action = action.long().argmax(1)  # One-hot, which is TorchRL's default.
    ends = rows(terminated).reshape(-1).bool()
    discount = rows(batch.get(KEYS["gamma"], None))
    if discount is None:
        steps = rows(batch.get(KEYS["steps"], None))
        discount = gamma ** (torch.ones_like(ends) if steps is None else steps).float()
    return Transition(
        rows(observations_of(batch)),
        action,
        rows(_entry(after, "reward")).reshape(-1),
        rows(observations_of(after)),
        ends,
        discount.reshape(-1) * ~ends,
        rows(after.get("action_mask", None)),
        rows(batch.get(KEYS["weight"], None)),
        rows(batch.get(KEYS["index"], None)),
    )


def _entry(batch: Any, *keys: str) -> Any:
    for key in keys:
        if (entry := batch.get(key, None)) is not None:
            return entry
    raise ConfigurationError(
        f"The batch has no {keys[0]!r} among {sorted(batch.keys())}. TorchRL's layout has "
        "'observation' and 'action', and under 'next' it has 'observation', 'reward' and "
        "'terminated'. Rename the entries, for example with RenameTransform."
    )


def as_transition(batch: Any, dtype: torch.dtype, gamma: float) -> Transition:
    """From a tuple or a mapping of a transition's fields, or a TensorDict in TorchRL's layout."""
    if not isinstance(batch, tuple | list):
        is_ours = "next_observation" in batch
        batch = Transition(**batch) if is_ours else to_transition(batch, gamma)
    elif not isinstance(batch, Transition):
        batch = Transition(*batch)
    dtype = torch.float64 if dtype == torch.float64 else torch.float32
    expected = {"reward": dtype, "terminated": torch.bool, "discount": dtype, "weight": dtype}
    fixed = {
        name: column.reshape(-1).to(wanted)
        for name, wanted in expected.items()
        if (column := getattr(batch, name)) is not None
        and (column.dtype != wanted or column.ndim != 1)
    }
    return batch._replace(**fixed) if fixed else batch
