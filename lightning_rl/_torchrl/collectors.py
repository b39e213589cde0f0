"""TorchRL's `Collector` and `MultiSyncCollector` with the methods of ours."""

import copy
import multiprocessing
import threading
from collections.abc import Callable
from concurrent.futures import Future, wait
from functools import partial
from typing import Any

import numpy as np
import torch
from tensordict import TensorDictBase
from torch import nn
from torchrl.collectors import BaseCollector, MultiSyncCollector
from torchrl.weight_update import SharedMemWeightSyncScheme

from lightning_rl._torchrl import layout, observations
from lightning_rl._torchrl.our_envs import AsTorchRLEnv, worker_env
from lightning_rl.envs import checks, wrappers
from lightning_rl.envs.source import EnvSource
from lightning_rl.errors import ConfigurationError, LightningRLError
from lightning_rl.spaces import Spaces
from lightning_rl.steps import Steps
from lightning_rl.types import Policy, State


class _CollectorSource:
    """Hands out a collector's steps in the amounts asked for, whatever the size of its batches."""

    def __init__(self, collector: BaseCollector, *, may_hold_copy: bool) -> None:
        self.collector, self._may_hold_copy = collector, may_hold_copy
        self._batches = iter(collector)
        self._unused: list[Steps] = []

    def _read(self, batch: TensorDictBase) -> Steps:
        return layout.to_steps(batch)

    def _take(self, rows: int) -> Steps:
        pieces = self._unused
        missing = rows - sum(len(piece.reward) for piece in pieces)
        if missing > 0 and self._may_hold_copy:
            self.collector.update_policy_weights_()
        while missing > 0:
            if (batch := next(self._batches, None)) is None:
                raise ConfigurationError(
                    "The collector ran out before the budget was spent. Give it total_frames=-1."
                )
            pieces.append(self._read(batch))
            missing -= len(pieces[-1].reward)
        steps = Steps.join(pieces)
        self._unused = [steps.between(rows, rows - missing)] if missing else []
        return steps.between(0, rows)

    def _take_safely(self, rows: int) -> Steps:
        if isinstance(self.collector, MultiSyncCollector):
            return _while_alive(self.collector.procs, partial(self._take, rows))
        return self._take(rows)

    def mark(self) -> None:
        pass

    def rewind(self) -> None:
        pass

    def state_dict(self) -> None:
        """A collector's own state holds neither its envs nor their random streams."""

    def load_state_dict(self, state_dict: State) -> bool:
        return False


class UsersCollector(_CollectorSource):
    """A collector that its user built, with envs and a policy of its own."""

    def __init__(self, collector: BaseCollector, spaces: Spaces, num_envs: int) -> None:
        policy = getattr(collector, "policy", None)
        has_weights = isinstance(policy, nn.Module) and bool(policy.state_dict())
        if isinstance(env := getattr(collector, "env", None), nn.Module):
            wrappers.refuse_out_of_reach(wrappers.names_of(*env.modules()), "in a built collector")
        super().__init__(collector, may_hold_copy=has_weights)
        self._spaces, self._num_envs = spaces, num_envs
        self._latest: Steps | None = None
        self._rows_read = 0

    def collect(self, vector_steps: int, policy: Policy) -> Steps:
        return self._take_safely(vector_steps)

    def _read(self, batch: TensorDictBase) -> Steps:
        batch = batch.reshape(-1, batch.shape[-1])
        if len(batch) != self._num_envs:
            raise ConfigurationError(
                f"The collector's batches hold the steps of {len(batch)} env(s), but num_envs is "
                f"{self._num_envs}. Set it to {len(batch)}, and leave split_trajs off."
            )
        after, spaces = batch["next"], self._spaces
        terminated, done = (after[key].cpu().numpy().ravel() for key in ("terminated", "done"))
        columns = (
            observations.encoded(batch, spaces),
            observations.action_indices(batch["action"], batch.numel(), spaces),
            observations.encoded(after, spaces),
            after["reward"].cpu().numpy().ravel().astype(float),
            terminated,
            done & ~terminated,
            None,
            observations.mask_of(after),
        )
        fields: list[Any] = [
            None if c is None else c.reshape(*batch.shape, *c.shape[1:]).swapaxes(0, 1).copy()
            for c in columns
        ]
        steps = Steps(*fields)
        self._require_consecutive(steps)
        for row, masks in enumerate(
            () if steps.next_action_mask is None else steps.next_action_mask
        ):
            ended = steps.terminated[row] | steps.truncated[row]
            checks.require_a_legal_action(masks | ended[:, None], self._rows_read + row + 1)
        self._rows_read += len(steps.reward)
        return steps

    def _require_consecutive(self, steps: Steps) -> None:
        """The storage keeps each observation once, so a gap would pair the wrong ones."""
        pairs = [(steps.between(0, -1), steps.observation[1:])]
        if self._latest is not None:
            pairs.append((self._latest, steps.observation[:1]))
        self._latest = steps.between(-1, len(steps.reward))
        for earlier, observation in pairs:
            goes_on = ~(earlier.terminated | earlier.truncated)
            if not np.array_equal(earlier.next_observation[goes_on], observation[goes_on], True):
                raise ConfigurationError(
                    "A step of the collector does not start where the one before it ended. Build "
                    "it without postproc and cat_results, and give reset_at_each_iter its "
                    "set_truncated=True. For n-step returns, set the datamodule's n_step."
                )

    def shutdown(self) -> None:
        """It is left running for its owner."""


class StockCollection(_CollectorSource):
    """Runs our envs and policies in a stock collector. A worker gets one env."""

    def __init__(
        self,
        collector_class: type[BaseCollector],
        source: EnvSource,
        policies: list[Policy],
        num_envs: int,
        vector_steps_per_batch: int,
        seed: int,
    ) -> None:
        self._policies = policies
        has_workers = issubclass(collector_class, MultiSyncCollector)
        self._policy = _SwitchingPolicy(copy.deepcopy(policies) if has_workers else policies)
        options: dict[str, Any] = {"auto_register_policy_transforms": False}
        if has_workers:
            self._policy.cpu()
            env: Any = [partial(worker_env, source, index, seed) for index in range(num_envs)]
            options["cat_results"] = 0
            # The weights are a copy that changes between collections only, so no read is torn.
            options["weight_sync_schemes"] = {"policy": SharedMemWeightSyncScheme(atomic=False)}
        else:
            env = AsTorchRLEnv(source, range(num_envs), seed)
        collector = collector_class(
            env,
            self._policy,
            frames_per_batch=vector_steps_per_batch * num_envs,
            total_frames=-1,
            trust_policy=True,
            **options,
        )
        self._policy.rng = None  # The constructor has drawn from it, in a trial call.
        super().__init__(collector, may_hold_copy=has_workers)

    def _read(self, batch: TensorDictBase) -> Steps:
        is_masked = batch["next", "is_masked"].any()
        return layout.to_steps(batch if is_masked else batch.exclude(("next", "action_mask")))

    def collect(self, vector_steps: int, policy: Policy) -> Steps:
        self._policy.follow(self._policies.index(policy), policy)
        return self._take_safely(vector_steps)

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
                    "it gave one, is above. The checkpoints are intact: fix the cause and resume."
                )
        if result.done():
            break
    return result.result()


class _SwitchingPolicy(nn.Module):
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
        mask = state["action_mask"].numpy() if state["is_masked"].any() else None
        action = policy(state["observation"].numpy(), self.rng, mask)
        return state.set("action", torch.from_numpy(action))
