"""The actors: a policy's choices over the steps of a set of envs."""

from typing import Any

import numpy as np

from lightning_rl._utils.seams import Actor
from lightning_rl.envs.vector import Envs, Outcome
from lightning_rl.policies import RecurrentEpsilonGreedy
from lightning_rl.steps import Steps
from lightning_rl.types import Array, Policy


def actor_for(policy: Policy, rng: np.random.Generator, state: Any = None) -> Actor:
    """`state` is that of the actor before, or `None` if all episodes start now."""
    if isinstance(policy, RecurrentEpsilonGreedy):
        return RecurrentActor(policy, rng, state)
    return PolicyActor(policy, rng)


class PolicyActor:
    """The `Actor` of a policy without memory."""

    state = None

    def __init__(self, policy: Policy, rng: np.random.Generator) -> None:
        self.policy, self.rng = policy, rng

    def act(self, envs: Envs) -> Array:
        return self.policy(envs.observation, self.rng, envs.action_mask)

    def overrule(self, actions: Array) -> None:
        pass

    def note(self, outcome: Outcome) -> None:
        pass

    def annotated(self, steps: Steps) -> Steps:
        return steps


class RecurrentActor:
    """Carries each env's memory from step to step."""

    def __init__(
        self, policy: RecurrentEpsilonGreedy, rng: np.random.Generator, state: Any
    ) -> None:
        self._policy, self._rng = policy, rng
        self._memory: Any = state[0] if state else None
        self._has_ended: Any = state[1] if state else False
        self._earlier: list[Array] = []

    @property
    def state(self) -> Any:
        return self._memory, self._has_ended

    def act(self, envs: Envs) -> Array:
        self._before, self._restarts_late = self._memory, envs.restarts_late
        seen, mask = envs.observation, envs.action_mask
        actions, self._memory = self._policy.step(seen, self._before, self._rng, mask)
        return actions

    def overrule(self, actions: Array) -> None:
        self._memory = self._policy.memory_after(self._memory, actions)

    def note(self, outcome: Outcome) -> None:
        self._earlier.append(np.zeros_like(self._memory) if self._before is None else self._before)
        ended = outcome.terminated | outcome.truncated
        self._memory[ended | (self._has_ended & self._restarts_late)] = 0
        self._has_ended = ended

    def annotated(self, steps: Steps) -> Steps:
        return steps._replace(memory=np.array(self._earlier))
