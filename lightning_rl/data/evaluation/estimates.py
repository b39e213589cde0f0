"""What a policy is worth, judged from a log alone."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch
from scipy import stats

from lightning_rl._base.seeds import Stream, chance_of_its_own, derive_seed
from lightning_rl.data.evaluation.least_squares import Question, Solution, solve
from lightning_rl.data.evaluation.log_networks import (
    Backups,
    LogNetwork,
    fit_habits,
    fit_values,
)
from lightning_rl.data.logs.log import Log, pieces
from lightning_rl.errors import ConfigurationError
from lightning_rl.policies import RecurrentEpsilonGreedy
from lightning_rl.types import Agent, Array, Policy

UPDATES = 1000
_SELDOM, _SELDOM_OF_UNIFORM = 0.02, 0.1
_MOST_RISK = 0.1
_LEAST_EPISODES = 30


class Judgement(NamedTuple):
    value: float
    margin: float
    """Half the width of the 95% interval."""
    risk: float
    """How many times, discounted, the policy takes an action that the log seldom took there."""
    deciding_episodes: float
    """How many episodes of equal weight would give an estimate as steady."""
    worst: float
    best: float
    """The least and the greatest return that the episodes show from any step on."""

    @property
    def cautious_value(self) -> float:
        """As if each venture beyond the log ended like the worst that is in it."""
        return self.value - min(self.risk, 1) * max(self.value - self.worst, 0)


class Estimate(NamedTuple):
    """Mean discounted returns from a log's first states, in its own units."""

    value: float
    low: float
    high: float
    """The ends of a 95% interval, which is widened if the policy leaves what the log covers."""
    logged_value: float
    """That of whatever made the log's decisions."""
    warnings: list[str]
    """Why the numbers are not to be relied on, if they are not."""


class Judge:
    """Values policies on some of a log's episodes, with `updates` for each network that it fits."""

    def __init__(self, log: Log, episodes: Array, gamma: float, seed: int, updates: int) -> None:
        if len(episodes) < 2:
            raise ConfigurationError("An estimate needs at least two episodes. Use a longer log.")
        if gamma == 1 and log.is_cut.all():
            raise ConfigurationError(
                "With gamma=1 the values are not finite, as no episode terminates. Lower gamma."
            )
        self._log, self._gamma, self._seed, self._updates = log, gamma, seed, updates
        self._episodes, self._rows = episodes, log.steps_of(episodes)
        self._firsts, self._lengths = log.bounds[episodes], np.diff(log.bounds)[episodes]
        self._returns = log.returns_to_go(gamma)
        self._unit = float(np.sqrt(np.mean(self._returns[self._rows] ** 2))) or 1.0

    def __call__(self, greedy: Policy) -> Judgement:
        log, rows, count = self._log, self._rows, len(self._episodes)
        first, first_is_rare = self._choices(greedy, self._firsts, is_after=False)
        chosen, is_rare = self._choices(greedy, rows, is_after=True)
        question = Question(self._firsts, first, np.ones(count), is_after=False)
        answers, weight, error = self._solve(log.column("action")[rows], chosen, question)

        starts = self._lengths.cumsum() - self._lengths
        influence = np.add.reduceat(weight * error, starts) + (answers - answers.mean()) / count
        margin = stats.t.ppf(0.975, count - 1) * influence.std(ddof=1) * np.sqrt(count)
        goes_on = self._gamma * ~log.column("terminated")[rows]
        risk = first_is_rare.mean() + max(0, weight @ (goes_on * is_rare))
        shares = np.add.reduceat(weight, starts)
        deciding = shares.sum() ** 2 / max(shares @ shares, np.finfo(float).tiny)
        ends = self._returns[rows].min(), self._returns[rows].max()
        return Judgement(*map(float, (answers.mean(), margin, risk, deciding, *ends)))

    def logged_value(self) -> float:
        """With what would have followed each episode that merely stops, as a policy's value has."""
        seen, is_cut = self._returns[self._firsts].mean(), self._log.is_cut[self._episodes]
        if not is_cut.any():
            return float(seen)
        lasts, weights = self._firsts + self._lengths - 1, self._gamma**self._lengths * is_cut
        question = Question(lasts, np.zeros_like(lasts), weights, is_after=True)
        one_action = np.zeros_like(self._rows)
        return float(seen + self._solve(one_action, one_action, question).answers.mean())

    def _solve(self, taken: Array, chosen: Array, question: Question) -> Solution:
        backups = Backups(self._log, self._rows, taken, chosen, self._gamma, self._unit)
        actions = 1 if question.is_after else self._log.spaces.require_discrete_actions()
        with self._learning():
            fit_values(network := LogNetwork(self._log, actions), backups, self._updates)
            return solve(network, backups, question)

    def _choices(self, greedy: Policy, rows: Array, *, is_after: bool) -> tuple[Array, Array]:
        """The policy's action in each state, and whether the log seldom took it there."""
        log, rng, actions, chances = self._log, np.random.default_rng(self._seed), [], []
        for piece in pieces(len(rows), log.spaces):
            batch = log.transitions(rows[piece])
            seen = batch.next_observation if is_after else batch.observation
            mask = None if log.action_masks is None else log.action_masks[rows[piece]]
            if is_after and batch.next_action_mask is not None:
                mask = batch.next_action_mask.numpy()
            actions.append(greedy(seen.numpy(), rng, mask))
            habits = self._habits(seen).softmax(-1).numpy()
            chances.append(habits[np.arange(len(seen)), actions[-1]])
        seldom = min(_SELDOM, _SELDOM_OF_UNIFORM / log.spaces.require_discrete_actions())
        return np.concatenate(actions), np.concatenate(chances) < seldom

    @cached_property
    def _habits(self) -> LogNetwork:
        with self._learning():
            return fit_habits(self._log, self._updates)

    @contextmanager
    def _learning(self) -> Iterator[None]:
        """A validation runs without gradients, and must leave the training's chance alone."""
        seed = derive_seed(self._seed, Stream.VALIDATION)
        with chance_of_its_own(seed), torch.inference_mode(False), torch.enable_grad():
            yield


def estimate_on(log: Log, model: Agent, seed: int, updates: int) -> Estimate:
    if isinstance(model.greedy_policy, RecurrentEpsilonGreedy):
        raise ConfigurationError(
            "This policy has memory, so its value is not one of the logged observations. Score it "
            "in its env, with `test`."
        )
    judge = Judge(log, np.arange(log.episodes), model.gamma, seed, updates)
    found, warnings = judge(model.greedy_policy), []
    low, high = found.value - found.margin, found.value + found.margin
    if found.risk > _MOST_RISK:
        warnings.append(
            f"The policy leans on actions that the log seldom or never took in such states, about "
            f"{found.risk:.2g} times an episode. The log cannot tell what those are worth, so the "
            "true value may lie far outside the interval."
        )
        reach = min(found.risk, 1)
        low -= reach * max(low - found.worst, 0)
        high += reach * max(found.best - high, 0)
    elif found.deciding_episodes < _LEAST_EPISODES:
        warnings.append(
            f"The estimate rests on about {max(1, found.deciding_episodes):.0f} of the log's "
            f"{log.episodes:,} episodes, too few for its interval to hold. Log more of them, with "
            "decisions like the policy's."
        )
    return Estimate(found.value, low, high, judge.logged_value(), warnings)
