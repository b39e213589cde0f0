"""A log of maintenance decisions, from a plant that is small enough to be solved exactly.

python examples/maintenance.py machines.csv                  writes the log
python examples/maintenance.py runs/cql-0/best.ckpt          prints what that policy is truly worth
"""

import csv
import itertools
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from lightning_rl import DQN
from lightning_rl.envs.exact.tabular import TabularMDP

GAMMA = 0.99
Outcomes = Iterable[tuple[float, Any, float]]
"""Each with its chance, the next state or `None` for the end, and the reward."""


class KnownProblem:
    """`habit` gives a state's chance of each action in the log, and `describe` its columns."""

    def __init__(
        self,
        states: Sequence[Any],
        starts: Sequence[Any],
        actions: Sequence[Any],
        outcomes: Callable[[Any, Any], Outcomes],
        habit: Callable[[Any], Sequence[float]],
        describe: Callable[[Any], dict[str, Any]],
        most_steps: int = 10_000,
    ) -> None:
        self.actions, self.most_steps = list(actions), most_steps
        self.rows = [describe(state) for state in states]
        self.habits = np.array([habit(state) for state in states])
        number = {state: index for index, state in enumerate(states)} | {None: -1}
        self._outcomes = [
            [[(p, number[to], r) for p, to, r in outcomes(state, action)] for action in actions]
            for state in states
        ]
        moves = np.zeros((len(states), len(actions), len(states) + 1))
        rewards = np.zeros(moves.shape[:2])
        for state, action in np.ndindex(rewards.shape):
            for chance, successor, reward in self._outcomes[state][action]:
                moves[state, action, successor] += chance
                rewards[state, action] += chance * reward
        start = np.array([state in starts for state in states]) / len(starts)
        self.mdp = TabularMDP(moves[..., :-1], rewards, start, np.eye(len(states)))

    def value(self, chances: Any) -> float:
        return float(self.mdp.start @ self.mdp.values(chances, GAMMA))

    def value_of(self, model: DQN) -> float:
        chosen = [self.actions.index(label) for label in model.act_batch(self.rows)]
        return self.value(np.eye(len(self.actions))[chosen])

    def best_value(self) -> float:
        return float(self.mdp.start @ self.mdp.optimal_q(GAMMA).max(axis=1))

    def log(self, episodes: int, seed: int) -> Iterator[dict[str, Any]]:
        rng = np.random.default_rng(seed)

        def draw(chances: Any) -> int:
            return int((np.cumsum(chances) > rng.random()).argmax())

        for episode in range(episodes):
            state = draw(self.mdp.start)
            for step in range(self.most_steps):
                outcomes = self._outcomes[state][action := draw(self.habits[state])]
                _, successor, reward = outcomes[draw([each[0] for each in outcomes])]
                result = {"action": self.actions[action], "reward": reward}
                place = {"episode": episode, "step": step}
                yield {**place, **self.rows[state], **result, "terminated": successor < 0}
                if (state := successor) < 0:
                    break

    def write(self, path: str | Path, episodes: int = 3000, seed: int = 0) -> None:
        rows = list(self.log(episodes, seed))
        with open(path, "w", newline="", encoding="utf-8") as file:
            writer = csv.DictWriter(file, rows[0], lineterminator="\n")
            writer.writeheader()
            writer.writerows(rows)


def week(state: tuple[int, str], action: str) -> Outcomes:
    """A boost pays best, but wrecks a worn machine. Each week, one contract in 15 ends."""
    wear, load = state
    income = (1200 if load == "heavy" else 800) - 60 * wear
    if action == "boost" and wear >= 3:
        return [(1, None, -20_000)]
    wears = 0.6 if load == "heavy" else 0.35
    breaks = {"service": 0, "run": 0.02 * max(0, wear - 3) ** 2, "boost": 0}[action]
    reward = {"service": -900, "run": income, "boost": 2 * income}[action]
    wearing = [(1.0, 0)] if action == "service" else [(1 - wears, wear), (wears, min(wear + 1, 7))]
    later = [
        ((1 - breaks) * 14 / 15 * chance * stays, (worn, next_load), reward)
        for (chance, worn), next_load in itertools.product(wearing, ("light", "heavy"))
        for stays in [0.7 if next_load == load else 0.3]
    ]
    return [*later, (breaks, None, -3000), ((1 - breaks) / 15, None, reward)]


def crews_habit(state: tuple[int, str]) -> list[float]:
    """The crew services late, and boosts only where it knows that to be safe."""
    return [0.6, 0.1, 0.3] if state[0] < 3 else [0.8, 0.2, 0]


MAINTENANCE = KnownProblem(
    states=list(itertools.product(range(8), ("light", "heavy"))),
    starts=[(0, "light"), (0, "heavy"), (1, "light"), (1, "heavy")],
    actions=["run", "service", "boost"],
    outcomes=week,
    habit=crews_habit,
    describe=lambda state: {"vibration": round(1.5 + 0.8 * state[0], 1), "load": state[1]},
)

if __name__ == "__main__":
    if (path := sys.argv[1]).endswith(".ckpt"):
        print(f"This policy: {MAINTENANCE.value_of(DQN.load_from_checkpoint(path)):,.0f}")
        print(f"The crew:    {MAINTENANCE.value(MAINTENANCE.habits):,.0f}")
        print(f"The best:    {MAINTENANCE.best_value():,.0f}")
    else:
        MAINTENANCE.write(path)
