"""A stretch of experience, on its way from a source to a storage."""

from collections.abc import Sequence
from typing import Any, NamedTuple, Self

import numpy as np

from lightning_rl.errors import NonFiniteError
from lightning_rl.types import Array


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

    def between(self, start: int, stop: int) -> Self:
        fields: list[Any] = [None if array is None else array[start:stop] for array in self]
        return type(self)(*fields)

    def for_learning(self, *, clip_rewards: bool) -> Self:
        """What the learner sees, as opposed to what is scored."""
        steps = self._replace(reward=self.reward.clip(-1, 1)) if clip_rewards else self
        if self.life_lost is None:
            return steps
        return steps._replace(terminated=self.terminated | self.life_lost, life_lost=None)

    def require_finite(self, env_steps_before: int, env_steps_per_row: int) -> None:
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
