"""Two control problems whose Q* the network of Zhang et al.'s eq. 4 can hold exactly."""

import bisect
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import spaces

from lightning_rl.errors import require_between, require_count
from lightning_rl.networks.papers import CONSTANT, RADIUS
from lightning_rl.types import Array


class _TableEnv(gym.Env[Any, Any]):
    """An env that never ends, with its table `P` in the format of Gymnasium's toy-text envs."""

    def __init__(self, transitions: Array, rewards: Array, start: Array) -> None:
        states, actions = rewards.shape
        self.action_space = spaces.Discrete(actions)
        self.initial_state_distrib = start
        self.P = {
            s: {
                a: [(p, t, rewards[s, a], False) for t, p in enumerate(transitions[s, a]) if p]
                for a in range(actions)
            }
            for s in range(states)
        }
        self._cumulative = transitions.cumsum(axis=2)[..., :-1].tolist()
        self._rewards = rewards.tolist()

    def observe(self, state: int) -> Any:
        return state

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        super().reset(seed=seed)
        self._state = int(self.np_random.choice(len(self.P), p=self.initial_state_distrib))
        return self.observe(self._state), {}

    def step(self, action: int) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        reward = self._rewards[self._state][action]
        self._state = bisect.bisect(self._cumulative[self._state][action], self.np_random.random())
        return self.observe(self._state), reward, False, False, {}


class Teacher(_TableEnv):
    """A random MDP whose rewards are set so that three given ReLU units are its Q*.

    An observation holds the features x(s, a) of the state's three actions, a row each.

    Args:
        gamma: The discount for which that holds. It must be the model's.
        num_states: The number of states.
        problem_seed: Draws the features and the successors.
    """

    optimal_weights = np.array([[3.0, 0, 0, 0], [0, 3, 0, 0], [0, 0, 0, 6]])

    def __init__(self, gamma: float = 0.5, num_states: int = 50, problem_seed: int = 0) -> None:
        self.gamma = gamma = require_between("gamma", gamma, 0, 1, ends="[)")
        states, actions = require_count("num_states", num_states, minimum=3), 3
        rng = np.random.default_rng(problem_seed)
        directions = rng.normal(size=(states, actions, 3))
        directions *= RADIUS / np.linalg.norm(directions, axis=2, keepdims=True)
        constant = np.full((states, actions), CONSTANT)
        self._features = np.dstack([directions, constant]).astype(np.float32)
        transitions = np.full((states, actions, states), 0.1 / states)
        for row in transitions.reshape(-1, states):
            row[rng.choice(states, 3, replace=False)] += 0.3
        q = np.maximum(self._features @ self.optimal_weights.T, 0).mean(axis=2)
        rewards = q - gamma * transitions @ q.max(axis=1)
        super().__init__(transitions, rewards, np.full(states, 1 / states))
        self.observation_space = spaces.Box(-1, 1, (actions, 4))

    def observe(self, state: int) -> Array:
        return self._features[state].copy()


class Chain(_TableEnv):
    """A corridor with a small reward at its start and a large one at its far end.

    Action 0 moves left; action 1 moves right, but slips left one time in ten. One move in twenty
    leads back to the start. A learner that does not explore settles for the small reward.
    """

    def __init__(self, num_states: int = 6) -> None:
        states = require_count("num_states", num_states, minimum=2)
        moves, rewards = np.zeros((states, 2, states)), np.zeros((states, 2))
        for state in range(states):
            moves[state, :, max(state - 1, 0)] = 1.0, 0.1
            moves[state, 1, min(state + 1, states - 1)] += 0.9
        start = np.eye(states)[0]
        rewards[0, 0], rewards[-1, 1] = 0.1, 1.0
        super().__init__(0.95 * moves + 0.05 * start, rewards, start)
        self.observation_space = spaces.Discrete(states)


for _env in (Teacher, Chain):
    gym.register(f"lightning_rl/{_env.__name__}-v0", f"{__name__}:{_env.__name__}")
