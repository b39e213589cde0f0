"""Small logs drawn at random, with the true gain of any policy and importance sampling's interval.

Both kinds are confounded: a logged column sways the action and the reward alike.
"""

from typing import Any

import numpy as np
import polars as pl
from scipy.special import expit, softmax

from examples.maintenance import GAMMA, KnownProblem
from lightning_rl import DQN


def _width(scores: Any) -> float:
    return float(2 * 1.96 * scores.std(ddof=1) / len(scores) ** 0.5)


class OneStep:
    """Three to eight numbers, and two to four actions. A third of these logs pay in 1 to 5%."""

    def __init__(self, seed: int) -> None:
        rng = self._rng = np.random.default_rng(seed)
        self.is_rare, inputs, actions = seed % 3 == 0, rng.integers(3, 9), rng.integers(2, 5)
        self._habit, self._slopes = rng.normal(size=(2, inputs, actions)) / inputs**0.5
        self._slopes *= rng.choice([0, 0.5])
        self._effects, self._base = (
            rng.normal(size=actions) * rng.choice([0, 0.3]),
            rng.uniform(-4.6, -3),
        )
        x = rng.normal(
            size=(rng.integers(1500, 4000) if self.is_rare else rng.integers(400, 2000), inputs)
        )
        habits, means = self._habits(x), self._means(x)
        self._x, self._action = x, (habits.cumsum(1) > rng.random((len(x), 1))).argmax(1)
        self._propensity, mean = (each[np.arange(len(x)), self._action] for each in (habits, means))
        self._reward = 1.0 * (rng.random(len(x)) < mean) if self.is_rare else rng.normal(mean)
        columns = {f"x{n}": each for n, each in enumerate(x.T)}
        self.table = pl.DataFrame(columns | {"action": self._action, "reward": self._reward})

    def _habits(self, x: Any) -> Any:
        return softmax(0.7 * x @ self._habit, axis=1)

    def _means(self, x: Any) -> Any:
        means = x @ self._habit[:, :1] + np.sin(2 * x[:, :1]) + x @ self._slopes + self._effects
        return expit(self._base + 0.6 * means) if self.is_rare else means

    def _choices(self, model: DQN, x: Any) -> Any:
        labels = np.array(model.spaces.table.actions.labels)
        return labels[model.greedy_policy.greedy(x.astype(np.float32))]

    def gain_of(self, model: DQN) -> float:
        means = self._means(x := self._rng.normal(size=(50_000, self._x.shape[1])))
        chosen = means[np.arange(len(x)), self._choices(model, x)]
        return float((chosen - (self._habits(x) * means).sum(1)).mean())

    def width_by_importance_sampling(self, model: DQN) -> float:
        agrees = self._choices(model, self._x) == self._action
        return _width((agrees / self._propensity - 1) * self._reward)


class Sequential:
    """Five to twelve states, and episodes of three to eight steps on average."""

    def __init__(self, seed: int) -> None:
        rng = np.random.default_rng(seed)
        self.is_rare, states, actions = seed % 3 == 0, rng.integers(5, 13), rng.integers(2, 4)
        worth, ends = rng.normal(size=(states, 2)), 1 / rng.uniform(3, 8)
        habits = softmax(0.6 * worth @ rng.normal(size=(2, actions)), axis=1) * 0.8 + 0.2 / actions
        moves = rng.dirichlet([0.5] * states, (states, actions))
        means = worth[:, :1] + rng.normal(size=(states, actions)) * rng.choice([0.1, 0.5])

        def outcomes(state: int, action: int) -> Any:
            mean, places = means[state, action], [*enumerate(moves[state, action] * (1 - ends))]
            paid = expit(0.6 * mean - 3.8)
            pays = (
                [(paid, 1), (1 - paid, 0)] if self.is_rare else [(0.5, mean - 1), (0.5, mean + 1)]
            )
            return [(p * q, to, r) for to, p in [*places, (None, ends)] for q, r in pays]

        def describe(state: int) -> dict[str, float]:
            return dict(zip("xy", worth[state].round(3), strict=True))

        problem = KnownProblem(
            range(states), [0, 1, 2], range(actions), outcomes, habits.__getitem__, describe
        )
        self._problem, self.table = (
            problem,
            pl.DataFrame(list(problem.log(rng.integers(200, 700), seed))),
        )

    def gain_of(self, model: DQN) -> float:
        return self._problem.value_of(model) - self._problem.value(self._problem.habits)

    def width_by_importance_sampling(self, model: DQN) -> float:
        """Each reward has the weight of the decisions up to it."""
        problem, rows = self._problem, self.table
        state = np.array([problem.rows.index(row) for row in rows["x", "y"].iter_rows(named=True)])
        action = rows["action"].to_numpy()
        ratio = (model.act_batch(problem.rows)[state] == action) / problem.habits[state, action]
        weight = pl.col("ratio").cum_prod().over("episode")
        term = (weight - 1) * GAMMA ** pl.col("step") * pl.col("reward")
        terms = rows.with_columns(ratio=ratio).with_columns(term=term)
        return _width(terms.group_by("episode").sum()["term"].to_numpy())
