"""The replay under TorchRL's keys: for a transform, for slices, and for a user's own buffer."""

import contextlib
import copy
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from tensordict import TensorDict, TensorDictBase
from torchrl.data import ReplayBuffer, SliceSampler

from lightning_rl._torchrl import layout, slices
from lightning_rl._torchrl.layout import EPISODE_KEY, KEYS
from lightning_rl.checkpoints.supervision import say_inexact
from lightning_rl.data.replay.replay import Replay
from lightning_rl.errors import ConfigurationError
from lightning_rl.spaces import Spaces
from lightning_rl.steps import Steps
from lightning_rl.types import Array, State, Transition


class TensorDictReplay(Replay):
    """Each batch is a TensorDict on its way to the module, and stays one if `as_tensordict`."""

    def __init__(
        self,
        *arguments: Any,
        spaces: Spaces,
        transform: Any,
        as_tensordict: bool,
        **options: Any,
    ) -> None:
        self._tree, self._transform, self._as_tensordict = spaces.tree, transform, as_tensordict
        super().__init__(*arguments, **options)

    def _buffer_with(self, sampler: Any) -> ReplayBuffer:
        if self._as_tensordict:
            self.storage.lay_out = self._with_torchrl_keys
        takes_slices = isinstance(sampler, SliceSampler)
        return super()._buffer_with(slices.InEpisodeOrder(sampler) if takes_slices else sampler)

    def _with_torchrl_keys(self, batch: Any) -> TensorDictBase:
        """A `Transition` leaves out how many steps it spans, and whether it was cut off."""
        storage = self.storage
        window = storage.window(storage.places(batch.index.cpu().numpy()), storage.n_step)
        ended, terminated = (storage.columns[name][window.last] for name in ("ended", "terminated"))
        more = {"steps": window.length, "gamma": window.discount, "truncated": ended & ~terminated}
        return layout.from_transition(batch, {k: storage.as_tensor(v) for k, v in more.items()})

    def _batch_from(self, sample: Any, info: dict[Any, Any]) -> Any:
        batch = self._with_torchrl_keys(sample) if isinstance(sample, Transition) else sample
        shape = slices.shape_of_slices(info)
        batch = layout.with_sampler_info(batch, info).reshape(shape or batch.shape)
        if self._tree is not None:
            for key in (KEYS["observation"], KEYS["next_observation"]):
                batch[key] = self._tree.unpack(batch.pop(key))
        if self._transform is not None:
            batch = layout.transformed(batch, self._transform)
        return batch if self._as_tensordict else layout.to_transition(batch, self.storage.gamma)

    def _transforms(self) -> dict[str, torch.nn.Module]:
        parts = {"transform": self._transform, "replay_buffer.transform": self.buffer.transform}
        return {name: part for name, part in parts.items() if isinstance(part, torch.nn.Module)}

    def state_dict(self) -> State:
        """With the transforms' tensors only, as a side file holds no pickled object."""
        transforms = {
            name: {k: v for k, v in part.state_dict().items() if type(v) is torch.Tensor}
            for name, part in self._transforms().items()
        }
        return {**super().state_dict(), "transforms": transforms}

    def restore(self, states: Sequence[State], rank: int, ranks: int) -> None:
        super().restore(states, rank, ranks)
        saved = states[rank % len(states)].get("transforms", {})  # The run may have had none.
        for name, part in self._transforms().items():
            if saved.get(name):
                with contextlib.suppress(RuntimeError):  # Another transform, which is announced.
                    part.load_state_dict(copy.deepcopy(saved[name]), strict=False)
        if self.buffer._prefetch:
            say_inexact("data.replay_buffer samples ahead in threads. Build it without prefetch.")


class UsersReplay(TensorDictReplay):
    """Extends a user's buffer with whole n-step transitions, which only pass through `storage`."""

    def __init__(self, *arguments: Any, buffer: ReplayBuffer, **options: Any) -> None:
        self.buffer = buffer
        super().__init__(*arguments, **options)
        envs = self.storage.num_envs
        self._has_env_dimension = buffer.storage.ndim == 2
        self._episodes = np.zeros(envs, np.int64)
        self._earlier_row = buffer.storage[0] if len(buffer) else None
        self._has_masks = False
        if buffer.storage.ndim > 2:
            raise ConfigurationError("The replay_buffer's storage must have ndim=1 or ndim=2.")
        if isinstance(buffer.sampler, SliceSampler) and envs > 1 and not self._has_env_dimension:
            raise ConfigurationError(
                f"The steps of {envs} envs would alternate in the replay_buffer, where its sampler "
                "would find no slice. Give its storage ndim=2."
            )

    def _buffer_with(self, sampler: Any) -> ReplayBuffer:
        self.storage.lay_out = self._with_torchrl_keys
        return self.buffer

    def add(self, steps: Steps) -> None:
        envs = self.storage.num_envs
        rows = self.storage.max_size // envs
        for start in range(0, len(steps.reward), rows):
            if len(index := self.storage.append(steps.between(start, start + rows))):
                batch = self.storage.get(index).exclude("index")
                batch[EPISODE_KEY] = self._number_episodes(index)
                if not self._has_masks and "next_action_mask" in self.storage.columns:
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
        key = KEYS["next_action_mask"]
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
        envs = self.storage.num_envs
        follows_an_end = self.storage.columns["ended"][self.storage.places(index) - envs]
        counts = self._episodes + follows_an_end.reshape(-1, envs).cumsum(axis=0)
        self._episodes = counts[-1]
        return torch.from_numpy(counts * envs + np.arange(envs)).reshape(-1)

    def _stored_state(self) -> State:
        state: State = {"storage": self.storage.state_dict(), "episodes": self._episodes.tolist()}
        state["capacity"] = int(self.buffer.storage.max_size)
        if len(self.buffer):
            # Not its `state_dict`, which holds the whole capacity and TensorDicts.
            stored = self.buffer.storage[:]
            stored = TensorDict.maybe_dense_stack(stored) if isinstance(stored, list) else stored
            columns = stored.exclude("index").flatten_keys().items()
            state["transitions"] = {k: torch.from_numpy(v.cpu().numpy()) for k, v in columns}
            state["writer"] = self.buffer.writer.state_dict()
        return state

    def _load_stored(self, state: State) -> bool:
        self._episodes = np.array(state["episodes"])
        if state.get("capacity") != self.buffer.storage.max_size:
            return False
        self.storage.restack(state["storage"]["layout"]["frame_stack"])
        self.storage.load_state_dict(state["storage"])
        self.buffer.empty()
        if "transitions" not in state:
            return True
        self._write(state["transitions"], slice(None))
        self.buffer.writer.load_state_dict(copy.deepcopy(state["writer"]))
        if newest := state["writer"].get("_cursor"):
            self.buffer.storage._set_last_cursor(newest - 1)  # Where a slice must end.
        return True

    def _take_share(self, state: State, share: int, shares: int) -> None:
        if (columns := state.get("transitions")) is None:
            return
        by_age = torch.arange(len(columns["action"])).roll(-state["writer"].get("_cursor", 0))
        room = self.buffer.storage.max_size // (
            self.storage.num_envs if self._has_env_dimension else 1
        )
        if len(mine := by_age.tensor_split(shares)[share][-room:]):
            self._write(columns, mine)
        self._episodes = np.maximum(self._episodes, state["episodes"]) + 1

    def _write(self, columns: dict[str, torch.Tensor], rows: Any) -> None:
        """Through the writer, as the buffer's inverse transforms have been applied already."""
        chosen = {key: column[rows].clone() for key, column in columns.items() if key != "index"}
        shape = chosen["action"].shape[: self.buffer.storage.ndim]
        index = self.buffer.writer.extend(TensorDict(chosen, shape).unflatten_keys())
        self.buffer.sampler.extend(index)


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
