"""The default source."""

from typing import Any

import numpy as np
import torch

from lightning_rl._torchrl.interfaces import CollectorInterface
from lightning_rl._utils.seeds import Stream, derive_seed
from lightning_rl.data.actors import actor_for
from lightning_rl.envs.replayable import ReplayableEnvs
from lightning_rl.envs.vector import Envs
from lightning_rl.steps import Steps
from lightning_rl.types import Policy


class LeanCollector(CollectorInterface):
    """A `Source`, and a TorchRL collector, that is a plain loop over NumPy arrays.

    TorchRL's `Collector` builds several TensorDicts a step, which costs far more than CartPole
    itself, and its state holds neither the envs nor the random stream, so it cannot resume.

    Args:
        envs: The envs to step. The collector resets them and closes them.
        policy: Chooses the actions. It is called, not copied, so it is never stale.
        frames_per_batch: Env steps in each batch that iteration yields.
        seed: Seeds the envs and the policy's random choices.
    """

    _memory: Any

    def __init__(self, envs: Envs, policy: Policy, *, frames_per_batch: int, seed: int) -> None:
        super().__init__(frames_per_batch)
        self.envs = envs
        self.policy = policy
        self.set_seed(seed)

    def collect(self, vector_steps: int, policy: Policy | None = None) -> Steps:
        """Step every env this many times, with `policy` in place of the collector's if given."""
        actor, envs, rows = actor_for(policy or self.policy, self._rng, self._memory), self.envs, []
        self._replayable.shorten_log()
        for _ in range(vector_steps):
            observation, action = envs.observation, actor.act(envs)
            actor.note(outcome := self._replayable.step(action))
            rows.append((observation, action, *outcome))
        self._memory = actor.state
        return actor.annotated(Steps.stack(rows))

    def rewind(self) -> None:
        self._replayable.rewind()
        self._rng.bit_generator.state, self._memory = self._at_mark

    def mark(self) -> None:
        self._replayable.mark()
        self._at_mark = self._rng.bit_generator.state, self._memory

    def set_seed(self, seed: int, static_seed: bool = False) -> int:
        """Restart the envs and the policy's random stream."""
        self._replayable = ReplayableEnvs(self.envs, seed)
        self._rng = np.random.default_rng(derive_seed(seed, Stream.POLICY, 0))
        self._memory = None
        return seed

    def state_dict(self) -> dict[str, Any]:
        state = {"rng": self._rng.bit_generator.state, "envs": self._replayable.state_dict()}
        return state | ({"memory": [*map(torch.tensor, self._memory)]} if self._memory else {})

    def load_state_dict(self, state_dict: dict[str, Any]) -> bool:
        """Returns whether the envs are where they were; if not, they start new episodes."""
        self._rng.bit_generator.state = state_dict["rng"]
        goes_on = self._replayable.load_state_dict(state_dict["envs"])
        if goes_on and "memory" in state_dict:
            self._memory = [part.numpy().copy() for part in state_dict["memory"]]
        return goes_on

    def shutdown(self, timeout: float | None = None, **_: Any) -> None:
        self.envs.close()
