"""The success rate, and the means of other values in the `info` of episodes' last steps."""

from collections.abc import Mapping, Sequence

import numpy as np
from lightning.pytorch import Trainer

from lightning_rl._lightning.metrics import sum_over_ranks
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

    def take_means(self, trainer: Trainer, stage: str, episodes: float) -> dict[str, float]:
        """Over all ranks, since the last call. Some envs report success only when they have it."""
        totals = sum_over_ranks(trainer, [*self._sums, *self._counts])
        (sums, counts), means = np.reshape(totals, (2, -1)), {}
        self._ever += counts
        self._sums[:] = self._counts[:] = 0
        if self._ever[0]:
            means[f"{stage}/success_rate"] = float(sums[0] / episodes)
        for key, total, count, ever in [*zip(self._keys, sums, counts, self._ever, strict=True)][
            1:
        ]:
            if count:
                means[f"{stage}/info/{key}"] = float(total / count)
            elif not ever and stage == "train":
                warn(f"No episode has ended with {key!r} in its info. Check data.info_keys.")
        return means

    def state_dict(self) -> dict[str, list[float]]:
        columns = np.stack([self._sums, self._counts, self._ever], axis=1)
        return dict(zip(self._keys, columns.tolist(), strict=True))

    def load_state_dict(self, state: Mapping[str, list[float]]) -> None:
        columns = [state.get(key, [0.0] * 3) for key in self._keys]
        self._sums, self._counts, self._ever = np.array(columns).T.copy()
