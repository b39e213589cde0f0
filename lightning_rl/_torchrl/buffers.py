"""A user's own TorchRL replay buffer as the storage."""

import copy
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from tensordict import TensorDict, TensorDictBase
from torchrl.data import ReplayBuffer, SliceSampler

from lightning_rl._torchrl.layout import EPISODE_KEY, KEYS
from lightning_rl._utils.seams import State
from lightning_rl.errors import CheckpointError, ConfigurationError
from lightning_rl.steps import Steps
from lightning_rl.types import Array, Transition

if TYPE_CHECKING:
    from lightning_rl.data.replay.storage import StepStorage

_FLAT_KEYS = Transition._fields[: Transition._fields.index("weight")]


def needs_torchrl_layout(buffer: ReplayBuffer) -> bool:
    """Whether the buffer's own parts could do nothing with the fields of a `Transition`."""
    keys = [key for part in buffer.transform for key in (*part.in_keys, *part.in_keys_inv)]
    reads_next = any(isinstance(key, tuple) and key[0] == "next" for key in keys)
    return reads_next or buffer.storage.ndim > 1 or isinstance(buffer.sampler, SliceSampler)


def to_flat(batch: Transition) -> TensorDict:
    """A transition's fields under their own names, which a user's buffer gets by default."""
    columns = {key: getattr(batch, key) for key in _FLAT_KEYS}
    return TensorDict({k: v for k, v in columns.items() if v is not None}, len(batch.reward))


def from_flat(sample: TensorDictBase, info: dict[str, Any]) -> Transition:
    extras = (info.get(key) for key in ("priority_weight", "index"))
    weight, index = (None if extra is None else torch.as_tensor(extra) for extra in extras)
    return Transition(*(sample.get(key, None) for key in _FLAT_KEYS), weight, index)


def _require_same_entries(ours: TensorDictBase, earlier: Any, has_env_dimension: bool) -> None:
    """A storage would fill an entry that the earlier rows lack with zeros."""
    earlier = earlier[0] if has_env_dimension else earlier
    for key, entry in ours.items(True, True):
        theirs = earlier.get(key, None) if isinstance(earlier, TensorDictBase) else None
        if theirs is None or theirs.shape != entry.shape:
            raise ConfigurationError(
                f"The rows already in the replay_buffer lack {key!r}, shaped {tuple(entry.shape)} "
                "in each row. Start with an empty buffer, or give its rows the entries "
                f"{sorted(ours.keys(True, True), key=str)}."
            )


class UsersBuffer:
    """The `Storage` that extends a user's buffer with whole n-step transitions.

    They are formed in `steps`, through which the steps only pass, and whose view lays them out.
    """

    def __init__(self, buffer: ReplayBuffer, steps: "StepStorage", *, is_flat: bool) -> None:
        self.buffer, self.steps, self._is_flat = buffer, steps, is_flat
        self._has_env_dimension = buffer.storage.ndim == 2
        self._episodes = np.zeros(steps.num_envs, np.int64)
        self._earlier_row = buffer.storage[0] if len(buffer) else None
        self._has_masks = False
        if buffer.storage.ndim > 2:
            raise ConfigurationError("The replay_buffer's storage must have ndim=1 or ndim=2.")
        takes_slices = isinstance(buffer.sampler, SliceSampler)
        if takes_slices and steps.num_envs > 1 and not self._has_env_dimension:
            raise ConfigurationError(
                f"The steps of {steps.num_envs} envs would alternate in the replay_buffer, where "
                "its sampler would find no slice. Give its storage ndim=2."
            )

    def add(self, steps: Steps) -> None:
        envs = self.steps.num_envs
        rows = self.steps.max_size // envs
        for start in range(0, len(steps.reward), rows):
            if len(index := self.steps.append(steps.between(start, start + rows))):
                batch = self.steps.get(index).exclude("index")
                if not self._is_flat:
                    batch[EPISODE_KEY] = self._number_episodes(index)
                if not self._has_masks and "next_action_mask" in self.steps.columns:
                    self._add_masks(batch)
                if self._earlier_row is not None:
                    _require_same_entries(batch[0], self._earlier_row, self._has_env_dimension)
                    self._earlier_row = None
                self.buffer.extend(
                    batch.reshape(-1, envs).transpose(0, 1) if self._has_env_dimension else batch
                )

    def _add_masks(self, batch: TensorDictBase) -> None:
        """A storage keeps only the entries of its first rows, and a mask may come later."""
        self._has_masks = True
        key = "next_action_mask" if self._is_flat else KEYS["next_action_mask"]
        rows = self.buffer.storage._storage if len(self.buffer) else []
        for stored in rows if isinstance(rows, list) else [rows]:
            if isinstance(stored, TensorDictBase) and stored.get(key, None) is None:
                was_locked, shape = stored.is_locked, (*stored.shape, batch[key].shape[-1])
                stored.unlock_().set(key, torch.ones(shape, dtype=torch.bool))
                if was_locked:
                    stored.lock_()
        if self._earlier_row is not None:
            self._earlier_row = self.buffer.storage[0]

    def _number_episodes(self, index: Array) -> torch.Tensor:
        """A slice sampler needs these: `done` marks each of an episode's last n transitions."""
        envs = self.steps.num_envs
        follows_an_end = self.steps.columns["ended"][self.steps.places(index) - envs]
        counts = self._episodes + follows_an_end.reshape(-1, envs).cumsum(axis=0)
        self._episodes = counts[-1]
        return torch.from_numpy(counts * envs + np.arange(envs)).reshape(-1)

    def state_dict(self) -> State:
        state: State = {"storage": self.steps.state_dict(), "episodes": self._episodes.tolist()}
        state["capacity"] = int(self.buffer.storage.max_size)
        if len(self.buffer):
            # Not its `state_dict`, which holds the whole capacity and TensorDicts.
            stored = self.buffer.storage[:]
            stored = TensorDict.maybe_dense_stack(stored) if isinstance(stored, list) else stored
            columns = stored.exclude("index").flatten_keys().items()
            state["transitions"] = {k: torch.from_numpy(v.cpu().numpy()) for k, v in columns}
            state["writer"] = self.buffer.writer.state_dict()
        return state

    def load_state_dict(self, state: State) -> bool:
        self._episodes = np.array(state.get("episodes", self._episodes))
        if state.get("capacity") != self.buffer.storage.max_size:
            return False
        self.steps.restack(state["storage"]["layout"]["frame_stack"])
        self.steps.load_state_dict(state["storage"])
        self.buffer.empty()
        if "transitions" not in state:
            return True
        self._write(state["transitions"], slice(None))
        self.buffer.writer.load_state_dict(copy.deepcopy(state["writer"]))
        if newest := state["writer"].get("_cursor"):
            self.buffer.storage._set_last_cursor(newest - 1)  # Where a slice must end.
        return True

    def take_share(self, state: State, share: int, shares: int) -> None:
        if (columns := state.get("transitions")) is None:
            return
        by_age = torch.arange(len(columns["action"])).roll(-state["writer"].get("_cursor", 0))
        room = self.buffer.storage.max_size // (
            self.steps.num_envs if self._has_env_dimension else 1
        )
        if len(mine := by_age.tensor_split(shares)[share][-room:]):
            self._write(columns, mine)
        self._episodes = np.maximum(self._episodes, state.get("episodes", 0)) + 1

    def _write(self, columns: dict[str, torch.Tensor], rows: Any) -> None:
        """Through the writer, as the buffer's inverse transforms have been applied already."""
        if ("reward" in columns) != self._is_flat:
            raise CheckpointError(
                "The saved replay_buffer has other keys than this run would write to it. Set "
                "as_tensordict and transform back, or start a new run."
            )
        chosen = {key: column[rows].clone() for key, column in columns.items() if key != "index"}
        shape = chosen["action"].shape[: self.buffer.storage.ndim]
        index = self.buffer.writer.extend(TensorDict(chosen, shape).unflatten_keys())
        self.buffer.sampler.extend(index)
