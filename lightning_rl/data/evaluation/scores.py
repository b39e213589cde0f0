"""Adding up what episodes gave: their rewards, and the values in their last `info`."""

from collections.abc import Mapping, Sequence

import numpy as np
import torch

from lightning_rl.errors import warn
from lightning_rl.steps import Steps
from lightning_rl.types import Array, State


class Scoreboard:
    """Adds up the env's own rewards over the training episodes."""

    def __init__(self, num_envs: int) -> None:
        self._score, self._length = [0.0] * num_envs, [0] * num_envs
        self._finished = [0.0, 0.0, 0.0]
        self.scores: list[float] = []
        self.longest = 0
        """The env steps of the longest episode that has ended."""

    def add(self, steps: Steps) -> None:
        score, length, envs = self._score, self._length, range(len(self._score))
        ended = (steps.terminated | steps.truncated).tolist()
        for rewards, ends in zip(steps.reward.tolist(), ended, strict=True):
            for env in envs:
                score[env] += rewards[env]
                length[env] += 1
                if ends[env]:
                    self.scores.append(score[env])
                    count, total, steps_taken = self._finished
                    self._finished = [count + 1, total + score[env], steps_taken + length[env]]
                    self.longest = max(self.longest, length[env])
                    score[env], length[env] = 0.0, 0

    def forget_running_episodes(self) -> None:
        self._score, self._length = [0.0] * len(self._score), [0] * len(self._score)

    def take_totals(self) -> list[float]:
        """The number, total score and total length of the episodes finished since the last call."""
        totals, self._finished = self._finished, [0.0, 0.0, 0.0]
        return totals

    def state_dict(self) -> State:
        running = {
            "score": list(self._score),
            "length": list(self._length),
            "longest": self.longest,
        }
        scores = torch.tensor(self.scores, dtype=torch.float64)
        return {**running, "finished": list(self._finished), "scores": scores}

    def load_state_dict(self, state: State, *, episodes_go_on: bool) -> None:
        if episodes_go_on:
            self._score[:], self._length[:] = state["score"], state["length"]
        self.longest = state["longest"]
        self._finished, self.scores = list(state["finished"]), state["scores"].tolist()


class FinalInfo:
    """The success rate, and the means of other values. `keys` start with that of success."""

    def __init__(self, keys: Sequence[str]) -> None:
        self._keys = keys
        self._sums, self._counts, self._ever = np.zeros((3, len(keys)))

    def add(self, values: Array) -> None:
        """Rows with NaN for each value that was not given."""
        rows = values.reshape(-1, len(self._keys))
        self._sums += np.nansum(rows, axis=0)
        self._counts += (~np.isnan(rows)).sum(axis=0)

    def take_totals(self) -> list[float]:
        """Those since the last call, to be summed over the ranks and given to `means`."""
        totals = [*self._sums, *self._counts]
        self._sums[:] = self._counts[:] = 0
        return totals

    def means(
        self, totals: Sequence[float], episodes: float, *, warns: bool = False
    ) -> dict[str, float]:
        """Success is a share of all episodes, as some envs report it only when they have it."""
        (sums, counts), means = np.reshape(totals, (2, -1)), {}
        self._ever += counts
        if self._ever[0]:
            means["success_rate"] = float(sums[0] / episodes)
        for index, key in enumerate(self._keys[1:], 1):
            if counts[index]:
                means[f"info/{key}"] = float(sums[index] / counts[index])
            elif not self._ever[index] and warns:
                warn(f"No episode has ended with {key!r} in its info. Check data.info_keys.")
        return means

    def state_dict(self) -> dict[str, list[float]]:
        columns = np.stack([self._sums, self._counts, self._ever], axis=1)
        return dict(zip(self._keys, columns.tolist(), strict=True))

    def load_state_dict(self, state: Mapping[str, list[float]]) -> None:
        columns = [state.get(key, [0.0] * 3) for key in self._keys]
        self._sums, self._counts, self._ever = np.array(columns).T.copy()
