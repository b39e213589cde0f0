"""Valuing a policy on some of a log's episodes."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property, partial
from typing import NamedTuple

import numpy as np
import torch
from scipy import stats

from lightning_rl._utils.seeds import Stream, chance_of_its_own, derive_seed
from lightning_rl.errors import ConfigurationError
from lightning_rl.offline.backups import Backups
from lightning_rl.offline.least_squares import Question, solve
from lightning_rl.offline.log import Log, pieces
from lightning_rl.offline.log_networks import LogNetwork, fit_habits, fit_values
from lightning_rl.types import Array, Policy

_SELDOM, _SELDOM_OF_UNIFORM = 0.02, 0.1
_MOST_STEPS_IN_A_BACKUP = 16
_NEGLIGIBLE = 0.02
ENOUGH_EPISODES = 30


class Judgement(NamedTuple):
    value: float
    margin: float
    """Half the width of the 95% interval."""
    risk: float
    """How many times, discounted, the policy takes an action that the log seldom took there."""
    deciding_episodes: float
    """How many episodes of equal weight would give an estimate as steady."""
    rival: float | None = None
    """The value by backups of another length, if that is further off than chance explains."""
    departure: float = 0.0
    """The share of the logged states in which the policy does not do what is usual there."""


class Judge:
    """Fitted Q evaluation on `episodes`, with `updates` for each network that it fits."""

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
        returns = log.returns_to_go(gamma)
        self._seen_value, seen = returns[self._firsts].mean(), returns[self._rows]
        whole = seen + _usual_tails(log, gamma)[self._rows]
        self.worst, self.best = float(np.min([seen, whole])), float(np.max([seen, whole]))
        self._unit = float(np.sqrt(np.mean(whole**2))) or 1.0
        rewards = np.array([log.column("reward").min(), log.column("reward").max()], float)
        ends = [*rewards, *(rewards / max(1 - gamma, np.finfo(np.float32).tiny))]
        self.possible = float(min(ends)), float(max(ends))
        """The range of all returns that the log's rewards could add up to."""

    def __call__(self, greedy: Policy) -> Judgement:
        log, rows = self._log, self._rows
        first, first_is_rare, _ = self._choices(greedy, self._firsts, is_after=False)
        chosen, is_rare, is_usual = self._choices(greedy, rows, is_after=True)
        backups = partial(Backups.of, log, rows, log.column("action")[rows], chosen, self._gamma)
        long = backups(_MOST_STEPS_IN_A_BACKUP)
        network = self._fitted(long, log.spaces.require_discrete_actions())
        question = Question(self._firsts, first, np.ones(len(first)), is_after=False)
        # One step makes the most of a log if the features tell all states apart. If they do not,
        # its errors pile up over the horizon, and longer backups are the steadier.
        found = (self._solved(network, each, question, is_rare) for each in (backups(1), long))
        steadier, other = sorted(found, key=lambda judgement: judgement.margin)
        chance = steadier.margin + other.margin + _NEGLIGIBLE * self._unit
        return steadier._replace(
            value=float(np.clip(steadier.value, *self.possible)),
            rival=other.value if abs(other.value - steadier.value) > chance else None,
            risk=steadier.risk + float(first_is_rare.mean()),
            departure=1 - float(is_usual.mean()),
        )

    def cautious_value(self, found: Judgement) -> float:
        """What checkpoints are ranked by."""
        # As if each venture beyond the log ended like the worst in it.
        ventures = min(found.risk, 1) * max(found.value - self.worst, 0)
        # Where a few episodes decide, an apparent gain is no reason to leave the log's habits.
        doubt = found.margin * found.departure * ENOUGH_EPISODES / max(found.deciding_episodes, 10)
        return found.value - ventures - doubt - found.margin**2 / self._unit

    def logged_value(self) -> float:
        """With what would have followed each episode that merely stops, as a policy's value has."""
        if not (is_cut := self._log.is_cut[self._episodes]).any():
            return float(self._seen_value)
        same = np.zeros_like(self._rows)  # One action: to do as the log does.
        backups = Backups.of(
            self._log, self._rows, same, same, self._gamma, _MOST_STEPS_IN_A_BACKUP
        )
        lasts, weights = self._firsts + self._lengths - 1, self._gamma**self._lengths * is_cut
        question = Question(lasts, np.zeros_like(lasts), weights, is_after=True)
        tails = solve(self._fitted(backups, 1), backups, question).answers
        return float(np.clip(self._seen_value + tails.mean(), *self.possible))

    def _fitted(self, backups: Backups, actions: int) -> LogNetwork:
        with self._learning():
            fit_values(
                network := LogNetwork(self._log, actions, self._unit), backups, self._updates
            )
        return network

    def _solved(
        self, network: LogNetwork, backups: Backups, question: Question, is_rare: Array
    ) -> Judgement:
        """The interval comes from how far each episode, taken whole, moves the estimate."""
        answers, weight, error = solve(network, backups, question)
        count, starts = len(answers), self._lengths.cumsum() - self._lengths
        influence = np.add.reduceat(weight * error, starts) + (answers - answers.mean()) / count
        margin = stats.t.ppf(0.975, count - 1) * influence.std(ddof=1) * np.sqrt(count)
        risk = weight @ (backups.discount * is_rare[np.searchsorted(self._rows, backups.last)])
        shares = np.add.reduceat(weight, starts)
        deciding = shares.sum() ** 2 / max(shares @ shares, np.finfo(float).tiny)
        return Judgement(*map(float, (answers.mean(), margin, max(risk, 0), deciding)))

    def _choices(self, greedy: Policy, rows: Array, *, is_after: bool) -> tuple[Array, ...]:
        """The policy's action in each state, and whether it is rare and whether usual there."""
        log, rng, parts = self._log, np.random.default_rng(self._seed), []
        seldom = min(_SELDOM, _SELDOM_OF_UNIFORM / log.spaces.require_discrete_actions())
        for piece in pieces(len(rows), log.spaces):
            batch = log.transitions(rows[piece])
            seen = batch.next_observation if is_after else batch.observation
            mask = None if log.action_masks is None else log.action_masks[rows[piece]]
            if is_after and batch.next_action_mask is not None:
                mask = batch.next_action_mask.numpy()
            action, habits = greedy(seen.numpy(), rng, mask), self._habits(seen).softmax(-1).numpy()
            chance = habits[np.arange(len(seen)), action]
            parts.append((action, chance < seldom, chance == habits.max(1)))
        return tuple(map(np.concatenate, zip(*parts, strict=True)))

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


def _usual_tails(log: Log, gamma: float) -> Array:
    """For each step, a rough guess of what its return lacks because its episode merely stops."""
    horizon = 1 / (1 - gamma * (1 - log.column("terminated").mean()))
    lengths = np.diff(log.bounds)
    steps_left = np.repeat(log.bounds[1:], lengths) - np.arange(len(log))
    return (
        np.repeat(log.is_cut, lengths) * gamma**steps_left * log.column("reward").mean() * horizon
    )
