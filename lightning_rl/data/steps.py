"""A stretch of experience, on its way from a collector to a replay buffer."""

from collections.abc import Sequence
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from tensordict import TensorDict, TensorDictBase

from lightning_rl.errors import NonFiniteError
from lightning_rl.types import Array

_TENSORDICT_KEYS = {
    "observation": "observation",
    "action": "action",
    "next_observation": ("next", "observation"),
    "reward": ("next", "reward"),
    "terminated": ("next", "terminated"),
    "truncated": ("next", "truncated"),
    "life_lost": ("next", "life_lost"),
    "next_action_mask": ("next", "action_mask"),
}
_SCALARS = ("reward", "terminated", "truncated", "life_lost")


class Steps(NamedTuple):
    """Consecutive steps of several envs. Each array is shaped `(steps, envs, ...)`.

    The fields after `action` are those of `lightning_rl.envs.vector.Outcome`.
    """

    observation: Array
    action: Array
    next_observation: Array
    reward: Array
    terminated: Array
    truncated: Array
    life_lost: Array | None = None
    next_action_mask: Array | None = None

    @classmethod
    def stack(cls, rows: Sequence[tuple[Any, ...]]) -> Self:
        """From one tuple of fields for each vector step."""
        *columns, masks = zip(*rows, strict=True)
        fields: list[Any] = [None if column[0] is None else np.array(column) for column in columns]
        if masks[-1] is not None:
            # An env may give its first mask some way into an episode.
            fields.append(np.array([np.ones_like(masks[-1]) if m is None else m for m in masks]))
        return cls(*fields)

    @classmethod
    def from_tensordict(cls, data: TensorDictBase) -> Self:
        """From a TorchRL collector's batch, shaped `(envs, steps)`."""
        fields: dict[str, Any] = {}
        for name, key in _TENSORDICT_KEYS.items():
            if (tensor := data.get(key, None)) is not None:
                tensor = tensor.reshape(data.shape) if name in _SCALARS else tensor
                fields[name] = tensor.cpu().numpy().swapaxes(0, 1).copy()
        return cls(**fields)

    def to_tensordict(self) -> TensorDictBase:
        data = TensorDict(batch_size=self.reward.shape[::-1])
        for name, key in _TENSORDICT_KEYS.items():
            if (array := getattr(self, name)) is not None:
                tensor = torch.from_numpy(array).transpose(0, 1)
                data[key] = tensor.unsqueeze(-1) if name in _SCALARS else tensor
        data["next", "reward"] = data["next", "reward"].float()
        data["next", "done"] = data["next", "terminated"] | data["next", "truncated"]
        return data

    def between(self, start: int, stop: int) -> Self:
        fields: list[Any] = [None if array is None else array[start:stop] for array in self]
        return type(self)(*fields)

    def for_learning(self, *, clip_rewards: bool) -> Self:
        """What the learner sees, as opposed to what is scored."""
        steps = self._replace(reward=self.reward.clip(-1, 1)) if clip_rewards else self
        if self.life_lost is None:
            return steps
        return steps._replace(terminated=self.terminated | self.life_lost, life_lost=None)

    def require_finite(self, *, env_steps_before: int, env_steps_per_row: int) -> None:
        faults = []
        for name in ("observation", "reward", "next_observation"):
            array = getattr(self, name)
            if array.dtype.kind == "f" and not (finite := np.isfinite(array)).all():
                row, env = np.argwhere(~finite)[0][:2]
                faults.append((row, env, name.removeprefix("next_")))
        if faults:
            row, env, name = min(faults)
            raise NonFiniteError(
                f"Env {env} gave a NaN or infinite {name} at env step "
                f"{env_steps_before + row * env_steps_per_row + env + 1:,}. The run is stopped and "
                "its checkpoints are intact. Mend the env, then resume."
            )
