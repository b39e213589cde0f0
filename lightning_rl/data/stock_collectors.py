"""Collecting with TorchRL's own `Collector` and `MultiSyncCollector`."""

import copy
import multiprocessing
import os
import signal
import threading
from collections.abc import Callable
from concurrent.futures import Future, wait
from functools import partial
from typing import Any

import numpy as np
import torch
from tensordict import TensorDict, TensorDictBase
from torch import nn
from torchrl.collectors import BaseCollector, MultiSyncCollector
from torchrl.data import Categorical, Composite, Unbounded
from torchrl.envs import EnvBase
from torchrl.weight_update import SharedMemWeightSyncScheme

from lightning_rl.data.steps import Steps
from lightning_rl.envs.source import EnvSource
from lightning_rl.errors import LightningRLError
from lightning_rl.seeds import Stream, derive_seed
from lightning_rl.types import Policy


class StockCollection:
    """Drives a stock collector as `LeanCollector.collect` would. Each worker gets one env."""

    def __init__(
        self,
        collector_class: type[BaseCollector],
        source: EnvSource,
        policies: list[Policy],
        *,
        num_envs: int,
        vector_steps_per_batch: int,
        seed: int,
    ) -> None:
        self._policies = policies
        self._vector_steps_per_batch = vector_steps_per_batch
        self._has_workers = issubclass(collector_class, MultiSyncCollector)
        self._actor = _Actor(copy.deepcopy(policies) if self._has_workers else policies)
        options: dict[str, Any] = {"auto_register_policy_transforms": False}
        if self._has_workers:
            self._actor.cpu()
            env: Any = [partial(_worker_env, source, index, seed) for index in range(num_envs)]
            options["cat_results"] = 0
            # The weights are a copy that changes between collections only, so no read is torn.
            options["weight_sync_schemes"] = {"policy": SharedMemWeightSyncScheme(atomic=False)}
        else:
            env = _AsTorchRLEnv(source, range(num_envs), seed)
        self.collector = collector_class(
            env,
            self._actor,
            frames_per_batch=vector_steps_per_batch * num_envs,
            total_frames=-1,
            trust_policy=True,
            **options,
        )
        self._actor.rng = None  # The constructor has drawn from it, in a trial call.
        self._batches = iter(self.collector)

    def collect(self, vector_steps: int, policy: Policy | None = None) -> Steps:
        policy = policy or self._policies[0]
        self._actor.follow(self._policies.index(policy), policy)
        take = partial(self._take, vector_steps // self._vector_steps_per_batch)
        return _while_alive(self.collector.procs, take) if self._has_workers else take()

    def _take(self, count: int) -> Steps:
        if self._has_workers:
            self.collector.update_policy_weights_()
        # Cloned, as a collector writes each batch over the last.
        batches = [next(self._batches).clone() for _ in range(count)]
        return Steps.from_tensordict(torch.cat(batches, dim=1))

    def shutdown(self) -> None:
        self.collector.shutdown()


def _while_alive(workers: list[Any], take: Callable[[], Steps]) -> Steps:
    """Raise as soon as a worker dies. TorchRL would wait two minutes for it to take its weights."""
    result: Future[Steps] = Future()

    def run() -> None:
        try:
            result.set_result(take())
        except Exception as error:
            result.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    while not wait([result], timeout=1).done or result.exception():
        for index, worker in enumerate(workers):
            if worker.exitcode is not None:
                raise LightningRLError(
                    f"Env worker {index} died with exit code {worker.exitcode}; its own error, if "
                    "it gave one, is above. The checkpoints are intact: mend the cause and resume."
                )
        if result.done():
            break
    return result.result()


class _Actor(nn.Module):
    """NumPy policies as a TorchRL policy. All that changes is a tensor, so workers receive it."""

    in_keys = ("observation",)
    out_keys = ("action",)

    def __init__(self, policies: list[Policy]) -> None:
        super().__init__()
        self.policies = policies
        self.network = getattr(policies[0], "network", None)
        self.choice = nn.Buffer(torch.tensor(0))
        self.epsilon = nn.Buffer(torch.tensor(0.0, dtype=torch.float64))
        self.rng: np.random.Generator | None = None

    def follow(self, choice: int, policy: Any) -> None:
        self.choice.fill_(choice)
        self.epsilon.fill_(getattr(policy, "epsilon", 0.0))
        network: Any = getattr(policy, "network", self.network)
        if self.network is not None and network is not self.network:
            self.network.load_state_dict(network.state_dict())

    def forward(self, state: TensorDictBase) -> TensorDictBase:
        policy: Any = self.policies[int(self.choice)]
        if hasattr(policy, "epsilon") and multiprocessing.parent_process() is not None:
            policy.epsilon = float(self.epsilon)
        if self.rng is None:
            self.rng = np.random.default_rng(int(state["policy_seed"][0]))
        mask = state["action_mask"].numpy() if "action_mask" in state else None
        action = policy(state["observation"].numpy(), self.rng, mask)
        return state.set("action", torch.from_numpy(action))


class _AsTorchRLEnv(EnvBase):  # type: ignore[misc]
    """`Envs` as a batched TorchRL env.

    TorchRL's own wrapper of a vector env stores a false transition at each episode's end, and a
    collector's first reset comes before any seeding.
    """

    def __init__(self, source: EnvSource, indices: range, seed: int) -> None:
        count = len(indices)
        super().__init__(batch_size=torch.Size([count]))
        self._envs = envs = source.make(count)
        envs.reset({i: derive_seed(seed, Stream.ENV, index, 0) for i, index in enumerate(indices)})
        self._policy_seed = torch.full((count,), derive_seed(seed, Stream.POLICY, indices[0]))

        flag = partial(Categorical, 2, (count, 1), dtype=torch.bool)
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
        return entries if mask is None else entries.set("action_mask", torch.tensor(mask))

    def _reset(self, tensordict: TensorDictBase | None, **_: Any) -> TensorDictBase:
        # The envs have restarted by themselves.
        return self._entries(self._envs.observation, self._envs.action_mask)

    def _step(self, tensordict: TensorDictBase) -> TensorDictBase:
        outcome = self._envs.step(tensordict["action"].numpy())
        after = self._entries(outcome.next_observation, outcome.next_action_mask, outcome.life_lost)
        for key in ("reward", "terminated", "truncated"):
            after[key] = torch.tensor(getattr(outcome, key)[:, None])
        return after.set("done", after["terminated"] | after["truncated"])

    def _set_seed(self, seed: int | None) -> None:
        if seed is not None:
            self._envs.reset(
                {i: derive_seed(seed, Stream.ENV, i, 0) for i in range(len(self._policy_seed))}
            )

    def close(self, *, raise_if_closed: bool = True) -> None:
        self._envs.close()
        super().close(raise_if_closed=False)


def _worker_env(source: EnvSource, index: int, seed: int) -> EnvBase:
    if (parent := multiprocessing.parent_process()) is not None:
        # Ctrl-C reaches the whole process group, and the trainer still needs its workers to save.
        signal.signal(signal.SIGINT, signal.SIG_IGN)
        threading.Thread(target=_exit_after, args=(parent,), daemon=True).start()
    return _AsTorchRLEnv(source, range(index, index + 1), seed)


def _exit_after(parent: multiprocessing.process.BaseProcess) -> None:
    parent.join()
    os._exit(1)
