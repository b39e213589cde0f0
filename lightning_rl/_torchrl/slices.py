"""TorchRL's slice samplers on a `StepStorage`."""

from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from tensordict import TensorDict
from torchrl.data import SliceSampler, TensorStorage
from torchrl.data.replay_buffers import Sampler

from lightning_rl._torchrl.layout import EPISODE_KEY
from lightning_rl.errors import ConfigurationError

if TYPE_CHECKING:
    from lightning_rl.data.replay.storage import StepStorage

_SHAPE = "shape_of_slices"


class InEpisodeOrder(Sampler):  # type: ignore[misc]
    """Shows a slice sampler the episodes one after another, and maps its choice back.

    The storage interleaves the envs, and to read it whole would rebuild every frame stack.
    """

    def __init__(self, sampler: SliceSampler) -> None:
        self.sampler = sampler
        self._empty()

    def _empty(self) -> None:
        self.sampler._empty()
        self._table: TensorStorage | None = None

    def extend(self, index: Any) -> None:
        self.sampler._cache.clear()
        self._table = None

    def sample(
        self, storage: "StepStorage", batch_size: int
    ) -> tuple[torch.Tensor, dict[Any, Any]]:
        if self._table is None:
            self._table = _table_of(storage)
        self.sampler._rng = self._rng
        try:
            (chosen,), info = self.sampler.sample(self._table, batch_size)
        except RuntimeError as error:
            raise ConfigurationError(
                f"The sampler cannot draw its slices: {error} Choose shorter slices, a batch_size "
                "that they divide, a longer warm-up, or strict_length=False."
            ) from error
        rows = self._table[chosen.reshape(-1)]
        info = {key: value.flatten(0, chosen.ndim - 1) for key, value in info.items()}
        return rows["index"], {**info, EPISODE_KEY: rows[EPISODE_KEY], _SHAPE: chosen.shape}

    def state_dict(self) -> dict[str, Any]:
        return dict(self.sampler.state_dict())

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.sampler.load_state_dict(state_dict)

    def dumps(self, path: Any) -> None:
        self.sampler.dumps(path)

    def loads(self, path: Any) -> None:
        self.sampler.loads(path)


def shape_of_slices(info: dict[Any, Any]) -> torch.Size | None:
    """Takes from a sample's info the batch dimensions that its sampler wants, if it wants any."""
    return info.pop(_SHAPE, None)


def _table_of(storage: "StepStorage") -> TensorStorage:
    """A row for each stored transition, with the entries by which a sampler finds episodes."""
    envs, written = storage.num_envs, storage.transitions_written
    numbers = np.arange(written - len(storage), written)
    numbers = np.concatenate([numbers[offset::envs] for offset in range(envs)])
    ended = storage.columns["ended"][storage.places(numbers % storage.max_size)]
    index = torch.from_numpy(numbers % storage.max_size)
    is_last = torch.from_numpy(ended | (numbers >= written - envs))
    is_first = is_last.roll(1)
    episode, place = is_first.cumsum(0) - 1, torch.arange(len(index))
    entries = {
        "index": index,
        "episode": episode,
        EPISODE_KEY: episode,
        "step_count": place - place[is_first][episode],
        "is_init": is_first[:, None],
        ("next", "done"): is_last[:, None],
    }
    table = TensorStorage(TensorDict(entries, len(index)), compilable=True)
    table._set_last_cursor(len(index) - 1)  # So that no episode runs on from the end to the start.
    return table
