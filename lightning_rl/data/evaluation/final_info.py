"""The success rate, and the means of other values in the `info` of episodes' last steps."""

from collections.abc import Mapping, Sequence

import numpy as np

from lightning_rl.errors import warn
from lightning_rl.types import Array


class FinalInfo:
    """`keys` start with that of success."""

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

    def means(self, totals: Sequence[float], stage: str, episodes: float) -> dict[str, float]:
        """Success is a share of all episodes, as some envs report it only when they have it."""
        (sums, counts), means = np.reshape(totals, (2, -1)), {}
        self._ever += counts
        if self._ever[0]:
            means[f"{stage}/success_rate"] = float(sums[0] / episodes)
        for index, key in enumerate(self._keys[1:], 1):
            if counts[index]:
                means[f"{stage}/info/{key}"] = float(sums[index] / counts[index])
            elif not self._ever[index] and stage == "train":
                warn(f"No episode has ended with {key!r} in its info. Check data.info_keys.")
        return means

    def state_dict(self) -> dict[str, list[float]]:
        columns = np.stack([self._sums, self._counts, self._ever], axis=1)
        return dict(zip(self._keys, columns.tolist(), strict=True))

    def load_state_dict(self, state: Mapping[str, list[float]]) -> None:
        columns = [state.get(key, [0.0] * 3) for key in self._keys]
        self._sums, self._counts, self._ever = np.array(columns).T.copy()
