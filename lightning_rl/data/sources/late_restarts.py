"""The source for a vector env that spends a step on each restart."""

from typing import Any

import numpy as np
import torch

from lightning_rl.data.sources.collector import LeanCollector
from lightning_rl.steps import Steps
from lightning_rl.types import Policy

_MOST_WAITING = 1000


class LateRestartCollector(LeanCollector):
    """Leaves those steps out. An env that restarts less often gets ahead, and its steps wait."""

    def set_seed(self, seed: int, static_seed: bool = False) -> int:
        self._waiting: list[Steps] = []
        self._has_ended = np.zeros(self.envs.num_envs, bool)
        return super().set_seed(seed, static_seed)

    def collect(self, vector_steps: int, policy: Policy | None = None) -> Steps:
        while (short := vector_steps - min((len(s.reward) for s in self._waiting), default=0)) > 0:
            steps = super().collect(short, policy)
            ended = steps.terminated | steps.truncated
            is_real, self._has_ended = ~np.vstack([self._has_ended, ended[:-1]]), ended[-1]
            new = [
                Steps._make(None if c is None else c[is_real[:, env], env, None] for c in steps)
                for env in range(self.envs.num_envs)
            ]
            pairs = zip(self._waiting, new, strict=False)
            self._waiting = [Steps.join(pair) for pair in pairs] or new
        ready = Steps.join([each.between(0, vector_steps) for each in self._waiting], axis=1)
        rests = (each.between(vector_steps, len(each.reward)) for each in self._waiting)
        self._waiting = [_thinned(rest) for rest in rests]
        return ready

    def mark(self) -> None:
        super().mark()
        self._marked = self._waiting, self._has_ended

    def rewind(self) -> None:
        super().rewind()
        self._waiting, self._has_ended = self._marked

    def state_dict(self) -> dict[str, Any]:
        waiting = [[None if c is None else torch.tensor(c) for c in each] for each in self._waiting]
        return {**super().state_dict(), "waiting": waiting, "has_ended": self._has_ended.tolist()}

    def load_state_dict(self, state_dict: dict[str, Any]) -> bool:
        if goes_on := super().load_state_dict(state_dict):
            self._has_ended = np.array(state_dict["has_ended"])
            self._waiting = [
                Steps._make(None if c is None else c.numpy().copy() for c in each)
                for each in state_dict["waiting"]
            ]
        return goes_on


def _thinned(steps: Steps) -> Steps:
    """An env that is always ahead gives up the whole episodes that are waiting."""
    if len(steps.reward) <= _MOST_WAITING:
        return steps
    starts = np.flatnonzero(steps.terminated | steps.truncated) + 1
    if len(starts) < 2:
        return steps
    return Steps.join([steps.between(0, starts[0]), steps.between(starts[-1], len(steps.reward))])
