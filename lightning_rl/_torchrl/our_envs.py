"""Our envs as a TorchRL env, for TorchRL's collectors."""

from functools import partial
from typing import Any

import numpy as np
import torch
from tensordict import TensorDict, TensorDictBase
from torchrl.data import Categorical, Composite, Unbounded
from torchrl.envs import EnvBase

from lightning_rl._utils.seeds import Stream, derive_seed
from lightning_rl.envs.replayable import ReplayableEnvs
from lightning_rl.envs.source import EnvSource
from lightning_rl.envs.workers import live_as_a_worker
from lightning_rl.errors import ConfigurationError


class AsTorchRLEnv(EnvBase):  # type: ignore[misc]
    """`Envs` as a batched TorchRL env.

    TorchRL's own wrapper of a vector env stores a false transition at each episode's end, and a
    collector's first reset comes before any seeding.
    """

    def __init__(self, source: EnvSource, indices: range, seed: int) -> None:
        count = len(indices)
        super().__init__(batch_size=torch.Size([count]))
        self._envs = envs = source.make(count)
        if envs.restarts_late:
            raise ConfigurationError(
                "A vector env that resets in the next step needs the default collector. Remove "
                "collector, or build the env with autoreset_mode=SAME_STEP."
            )
        self._seeded = ReplayableEnvs(envs, seed, indices[0])  # Seeded as on the default route
        self._policy_seed = torch.full((count,), derive_seed(seed, Stream.POLICY, indices[0]))

        flag = partial(Categorical, 2, (count, 1), dtype=torch.bool)
        self._no_info = np.full((count, len(source.reading.final_keys)), np.nan)
        start = self._reset(None)
        self.observation_spec = Composite(
            {key: Unbounded(value.shape, dtype=value.dtype) for key, value in start.items()},
            shape=self.batch_size,
        )
        if envs.spaces.num_actions:
            self.action_spec = Categorical(envs.spaces.num_actions, (count,))
        else:
            self.action_spec = Unbounded((count, *envs.spaces.action_shape))
        self.reward_spec = Unbounded((count, 1), dtype=torch.float64)
        self.done_spec = Composite(
            done=flag(), terminated=flag(), truncated=flag(), shape=self.batch_size
        )

    def _entries(self, observation: Any, mask: Any, life_lost: Any = None) -> TensorDictBase:
        if life_lost is None:
            life_lost = np.zeros(self.batch_size, bool)
        entries = TensorDict({"policy_seed": self._policy_seed}, self.batch_size)
        entries["observation"] = torch.tensor(observation)
        entries["life_lost"] = torch.tensor(life_lost[:, None])
        entries["final_info"] = torch.tensor(self._no_info)
        entries["learnt_reward"] = torch.zeros(*self.batch_size, 1, dtype=torch.float64)
        # A collector keeps only the entries of the first reset, and a mask may come later.
        entries["is_masked"] = torch.full(self.batch_size, mask is not None)
        all_legal = (*self.batch_size, self._envs.spaces.mask_size or 1)
        return entries.set(
            "action_mask", torch.tensor(np.ones(all_legal, bool) if mask is None else mask)
        )

    def _reset(self, tensordict: TensorDictBase | None, **_: Any) -> TensorDictBase:
        # The envs have restarted by themselves.
        return self._entries(self._envs.observation, self._envs.action_mask)

    def _step(self, tensordict: TensorDictBase) -> TensorDictBase:
        self._seeded.shorten_log()
        outcome = self._seeded.step(tensordict["action"].numpy())
        after = self._entries(outcome.next_observation, outcome.next_action_mask, outcome.life_lost)
        if outcome.final_info is not None:
            after["final_info"] = torch.tensor(outcome.final_info)
        learnt = outcome.reward if outcome.learnt_reward is None else outcome.learnt_reward
        after["learnt_reward"] = torch.tensor(learnt[:, None])
        for key in ("reward", "terminated", "truncated"):
            after[key] = torch.tensor(getattr(outcome, key)[:, None])
        return after.set("done", after["terminated"] | after["truncated"])

    def _set_seed(self, seed: int | None) -> None:
        if seed is not None:
            self._seeded = ReplayableEnvs(self._envs, seed)

    def close(self, *, raise_if_closed: bool = True) -> None:
        self._envs.close()
        super().close(raise_if_closed=False)


def worker_env(source: EnvSource, index: int, seed: int) -> EnvBase:
    live_as_a_worker()
    return AsTorchRLEnv(source, range(index, index + 1), seed)
