"""Saving the state of any deterministic env, as its seed and the actions taken since."""

from typing import Any, NamedTuple

import numpy as np
import torch

from lightning_rl._utils.seeds import Stream, derive_seed
from lightning_rl._utils.sizes import LIMITS
from lightning_rl.checkpoints.supervision import say_inexact
from lightning_rl.envs import checks
from lightning_rl.envs.vector import Envs, Outcome
from lightning_rl.types import Array

# Replaying this many Atari steps takes seconds, and a reseeding takes a fifth of one.
_STEPS_BETWEEN_RESEEDS = 4096
_ENVS_WITH_A_FULL_LOG = 32  # With discrete actions it then takes half a gigabyte.
_FIX = "Let reset(seed=...) set all of an env's state, and draw from its own np_random."


class _Moment(NamedTuple):
    step: int
    seeded_at: Array
    observation: Array


class ReplayableEnvs:
    """Steps envs, and logs their actions and rewards.

    Envs cannot be pickled in general, and an Atari emulator restarts silently when it is. To keep
    the log short, an env gets a new seed now and then at the end of an episode.

    Args:
        first_index: The place of the first of these envs among all that share `seed`.
    """

    def __init__(self, envs: Envs, seed: int, first_index: int = 0) -> None:
        self.envs = envs
        self._seed, self._first_index = seed, first_index
        self._action_dtype = np.dtype(np.int64 if envs.spaces.num_actions else np.float32)
        self._action_shape = (envs.num_envs, *envs.spaces.action_shape)
        self._bytes_per_step = self._action_dtype.itemsize * int(np.prod(self._action_shape))
        self._longest_log = (
            LIMITS["replayed_steps"]
            * _ENVS_WITH_A_FULL_LOG
            // max(_ENVS_WITH_A_FULL_LOG, envs.num_envs)
        )
        self._restart(at_step=0)

    def _restart(self, at_step: int) -> None:
        self._step = self._log_start = self._oldest_seed = at_step
        self._seeded_at = np.full(self.envs.num_envs, at_step)
        self._actions, self._rewards = bytearray(), bytearray()
        self._reseed(np.arange(self.envs.num_envs))
        self._require_a_legal_action()
        self.mark()

    def _reseed(self, indices: Array) -> None:
        seed, first, step = self._seed, self._first_index, self._step
        if seeds := {i: derive_seed(seed, Stream.ENV, first + i, step) for i in indices.tolist()}:
            self.envs.reset(seeds)
            self._seeded_at = self._seeded_at.copy()
            self._seeded_at[indices] = step
            self._oldest_seed = int(self._seeded_at.min())

    def _require_a_legal_action(self) -> None:
        if self.envs.action_mask is not None:
            checks.require_a_legal_action(self.envs.action_mask, self._step)

    def step(self, actions: Array) -> Outcome:
        outcome = self._logged_step(actions)
        if self._step - self._oldest_seed >= _STEPS_BETWEEN_RESEEDS and self.envs.resets_singly:
            ended = outcome.terminated | outcome.truncated
            if ended.any():
                is_due = self._step - self._seeded_at >= _STEPS_BETWEEN_RESEEDS
                self._reseed(np.flatnonzero(ended & is_due))
        self._require_a_legal_action()
        return outcome

    def _logged_step(self, actions: Array) -> Outcome:
        actions = np.asarray(actions, self._action_dtype)
        self._actions += actions.tobytes()
        self._step += 1
        outcome = self.envs.step(actions)
        self._rewards += outcome.reward.tobytes()
        return outcome

    def shorten_log(self) -> None:
        """Drop what no replay of this moment or a later one needs."""
        needed_from = max(self._oldest_seed, self._step - self._longest_log)
        if (stale := needed_from - self._log_start) > 0:
            del self._actions[: stale * self._bytes_per_step]
            del self._rewards[: stale * 8 * self.envs.num_envs]
            self._log_start += stale

    def mark(self) -> None:
        self._mark, self._rewound = self._now(), False

    def rewind(self) -> None:
        """Have `state_dict` describe the latest mark. The envs themselves stay where they are."""
        self._rewound = True

    def _now(self) -> _Moment:
        return _Moment(self._step, self._seeded_at, self.envs.observation)

    def state_dict(self) -> dict[str, Any]:
        moment = self._mark if self._rewound else self._now()
        state = {"seeded_at": moment.seeded_at.tolist(), "step": moment.step}
        first, last = int(moment.seeded_at.min()) - self._log_start, moment.step - self._log_start
        if first < 0:
            return {**state, "actions": None}
        actions = np.frombuffer(bytes(self._actions), self._action_dtype)
        rewards = np.frombuffer(bytes(self._rewards))
        return {
            **state,
            "actions": torch.tensor(actions.reshape(-1, *self._action_shape)[first:last]),
            "rewards": torch.tensor(rewards.reshape(-1, self.envs.num_envs)[first:last]),
            "observation": torch.tensor(moment.observation),
        }

    def load_state_dict(self, state: dict[str, Any]) -> bool:
        """Play up to the saved moment. If that leads elsewhere, start anew and return `False`."""
        if (fault := self._replay(state)) is None:
            self.mark()
            return True
        say_inexact(f"the env {self._name()} cannot be restored, as {fault}")
        self._restart(state["step"])
        return False

    def _replay(self, state: dict[str, Any]) -> str | None:
        """Returns why it failed, if it did."""
        if state["actions"] is None:
            return f"it has gone over {self._longest_log:,} steps without a new seed."
        seeded_at, actions = np.array(state["seeded_at"]), state["actions"].numpy()
        elsewhere = f"the same seed and actions led elsewhere. {_FIX}"
        if (start := int(seeded_at.min())) or self._step:  # Else an env would see one reset more.
            self._restart(start)
        # An env seeded later than others plays along meaninglessly until its own reset.
        is_waiting = seeded_at > np.arange(start, start + len(actions))[:, None]
        for action, waiting in zip(actions, is_waiting, strict=True):
            if (masks := self.envs.action_mask) is not None:
                spaces, rows = self.envs.spaces, np.arange(len(action))[:, None]
                action = np.where(waiting, spaces.best(masks).T, action.T).T
                factors = spaces.factors
                places = factors.indices(action) + factors.offsets if factors else action[:, None]
                if not (waiting | masks[rows, places].all(axis=1)).all():
                    return elsewhere
            try:
                self._logged_step(action)
            except Exception as error:
                return f"the same seed and actions led to {error!r}. {_FIX}"
            self._reseed(np.flatnonzero(seeded_at == self._step))
        if not np.array_equal(self.envs.observation, state["observation"].numpy()):
            return elsewhere
        paid = np.frombuffer(bytes(self._rewards)).reshape(is_waiting.shape)
        saved = state["rewards"].numpy()
        if (np.abs(paid - saved) > 0)[~is_waiting].any():
            reason = f"the env {self._name()} paid other rewards for the same seed and actions."
            say_inexact(f"{reason} {_FIX}")
        self._actions, self._rewards = bytearray(actions.tobytes()), bytearray(saved.tobytes())
        return None

    def _name(self) -> str:
        env = self.envs.first
        return "in data.env" if env is None else type(getattr(env, "unwrapped", env)).__name__
