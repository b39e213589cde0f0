"""Saving the state of any deterministic env, as its seed and the actions taken since."""

from typing import Any

import numpy as np
import torch

from lightning_rl._base.seeds import Stream, derive_seed
from lightning_rl.envs.vector import Envs, Outcome
from lightning_rl.types import Array

# Replaying this many Atari steps takes seconds, and a reseeding takes a fifth of one.
_STEPS_BETWEEN_RESEEDS = 4096


class ReplayableEnvs:
    """Steps envs and logs their actions.

    Envs cannot be pickled in general, and an Atari emulator restarts silently when it is. To keep
    the log short, an env gets a new seed now and then at the end of an episode.
    """

    def __init__(self, envs: Envs, seed: int) -> None:
        self.envs = envs
        self._seed = seed
        self._action_dtype = np.dtype(np.int64 if envs.spaces.num_actions else np.float32)
        self._action_shape = (envs.num_envs, *envs.spaces.action_shape)
        self._bytes_per_step = self._action_dtype.itemsize * int(np.prod(self._action_shape))
        self._restart(at_step=0)

    def _restart(self, at_step: int) -> None:
        self._step = self._log_start = at_step
        self._seeded_at = np.full(self.envs.num_envs, at_step)
        self._log = bytearray()
        self._reseed(np.arange(self.envs.num_envs), at_step)

    def _reseed(self, indices: Array, step: int) -> None:
        seeds = {i: derive_seed(self._seed, Stream.ENV, i, step) for i in indices.tolist()}
        if seeds:
            self.envs.reset(seeds)

    def step(self, actions: Array) -> Outcome:
        actions = np.asarray(actions, self._action_dtype)
        self._log += actions.tobytes()
        self._step += 1
        outcome = self.envs.step(actions)
        if self._step - self._log_start >= _STEPS_BETWEEN_RESEEDS and self.envs.resets_singly:
            self._shorten_log(outcome.terminated | outcome.truncated)
        return outcome

    def _shorten_log(self, ended: Array) -> None:
        if ended.any():
            due = np.flatnonzero(ended & (self._step - self._seeded_at >= _STEPS_BETWEEN_RESEEDS))
            self._reseed(due, self._step)
            self._seeded_at[due] = self._step
            start = int(self._seeded_at.min())
            del self._log[: (start - self._log_start) * self._bytes_per_step]
            self._log_start = start

    def state_dict(self) -> dict[str, Any]:
        actions = np.frombuffer(bytes(self._log), self._action_dtype)
        return {
            "seeded_at": self._seeded_at.tolist(),
            "actions": torch.tensor(actions.reshape(-1, *self._action_shape)),
            "observation": torch.tensor(self.envs.observation),
        }

    def load_state_dict(self, state: dict[str, Any]) -> bool:
        """Play up to the saved moment. If that leads elsewhere, start anew and return `False`."""
        seeded_at, actions = np.array(state["seeded_at"]), state["actions"].numpy()
        start = int(seeded_at.min())
        self._restart(start)
        # An env seeded later than others plays along meaninglessly until its own reset.
        for step, action in enumerate(actions, start + 1):
            waiting = seeded_at >= step
            if self.envs.action_mask is not None:
                action = np.where(waiting, self.envs.action_mask.argmax(axis=1), action)
            self.envs.step(action)
            self._reseed(np.flatnonzero(seeded_at == step), step)
        self._step, self._seeded_at = start + len(actions), seeded_at
        self._log = bytearray(actions.tobytes())
        if np.array_equal(self.envs.observation, state["observation"].numpy()):
            return True
        self._restart(self._step)
        return False
