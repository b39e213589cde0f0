"""Where steps come from: a policy acting in envs."""

from typing import Any

import numpy as np
import torch

from lightning_rl._torchrl.interfaces import CollectorInterface
from lightning_rl._utils.seeds import Stream, derive_seed
from lightning_rl.envs.replayable import ReplayableEnvs
from lightning_rl.envs.vector import Envs
from lightning_rl.policies import Actor
from lightning_rl.steps import Steps
from lightning_rl.types import Array, Policy

_MOST_WAITING = 1000


class LeanCollector(CollectorInterface):
    """A TorchRL collector that is a plain loop over NumPy arrays.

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
        actor, envs, rows = Actor(policy or self.policy, self._rng, self._memory), self.envs, []
        self._replayable.shorten_log()
        for _ in range(vector_steps):
            observation, action = envs.observation, actor.act(envs.observation, envs.action_mask)
            outcome = self._replayable.step(action)
            if actor.has_memory:
                actor.note_ends(outcome.terminated | outcome.truncated, envs.restarts_late)
            rows.append((observation, action, *outcome))
        self._memory = actor.state
        return Steps.stack(rows)._replace(memory=actor.memories)

    def rewind(self) -> None:
        """Have `state_dict` describe the latest mark. No collection follows."""
        self._replayable.rewind()
        self._rng.bit_generator.state, self._memory = self._at_mark

    def mark(self) -> None:
        """Note the moment before a collection, which may be cut short."""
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


class LateRestartCollector(LeanCollector):
    """For a vector env that spends a step on each restart. It leaves those steps out.

    An env that restarts less often gets ahead, and its steps wait.
    """

    def set_seed(self, seed: int, static_seed: bool = False) -> int:
        self._waiting: list[Steps] = []
        self._has_ended = np.zeros(self.envs.num_envs, bool)
        return super().set_seed(seed, static_seed)

    def collect(self, vector_steps: int, policy: Policy | None = None) -> Steps:
        while (short := vector_steps - min((len(s.reward) for s in self._waiting), default=0)) > 0:
            steps = super().collect(short, policy)
            ended = steps.terminated | steps.truncated
            is_real, self._has_ended = ~np.vstack([self._has_ended, ended[:-1]]), ended[-1]
            new = [
                Steps._make(None if c is None else c[is_real[:, env], env, None] for c in steps)
                for env in range(self.envs.num_envs)
            ]
            pairs = zip(self._waiting, new, strict=False)
            self._waiting = [Steps.join(pair) for pair in pairs] or new
        ready = Steps.join([each.between(0, vector_steps) for each in self._waiting], axis=1)
        self._waiting = [each.between(vector_steps, len(each.reward)) for each in self._waiting]
        self._hand_over((ready.terminated | ready.truncated)[-1])
        return ready

    def _hand_over(self, has_just_ended: Array) -> None:
        """An env that is far ahead gives whole episodes to the one furthest behind."""
        waiting, lengths = self._waiting, [len(each.reward) for each in self._waiting]
        if max(lengths) <= _MOST_WAITING:
            return
        giver, taker = int(np.argmax(lengths)), int(np.argmin(lengths))
        starts = _starts(waiting[giver])
        starts = starts[starts <= starts[:1].sum() + (lengths[giver] - lengths[taker]) // 2]
        gaps = [0] if has_just_ended[taker] else _starts(waiting[taker]).tolist()
        if len(starts) > 1 and gaps:
            ahead, behind, first, last = waiting[giver], waiting[taker], starts[0], starts[-1]
            before, after = behind.between(0, gaps[0]), behind.between(gaps[0], lengths[taker])
            waiting[taker] = Steps.join([before, ahead.between(first, last), after])
            waiting[giver] = Steps.join(
                [ahead.between(0, first), ahead.between(last, lengths[giver])]
            )

    def mark(self) -> None:
        super().mark()
        self._marked = self._waiting, self._has_ended

    def rewind(self) -> None:
        super().rewind()
        self._waiting, self._has_ended = self._marked

    def state_dict(self) -> dict[str, Any]:
        waiting = [each.as_tensors() for each in self._waiting]
        return {**super().state_dict(), "waiting": waiting, "has_ended": self._has_ended.tolist()}

    def load_state_dict(self, state_dict: dict[str, Any]) -> bool:
        if goes_on := super().load_state_dict(state_dict):
            self._has_ended = np.array(state_dict["has_ended"])
            self._waiting = [Steps.from_tensors(each) for each in state_dict["waiting"]]
        return goes_on


def _starts(steps: Steps) -> Array:
    """The rows of one env's steps that follow an episode's end."""
    return np.flatnonzero(steps.terminated | steps.truncated) + 1
