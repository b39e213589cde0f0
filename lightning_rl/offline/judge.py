"""What one member of `Folds` can say of any policy, on episodes that it did not learn from.

An episode's score is V(s₀) + Σ wₜ·δₜ, with V a guess of the policy's values and δ its TD errors.
The mean score is right if either V or the weights w are. With ρ = π(a|s)/μ(a|s), the doubly robust
score weighs by γᵗ·ρ₀⋯ρₜ (Jiang and Li 2016). Such products explode, so the fitted score weighs by
ρₜ times how much more the policy visits sₜ than the log does (Kallus and Uehara 2020). That ratio
and a correction of V are linear in the member's features, and solve the equations of least-squares
TD (Bradtke and Barto 1996) on the episodes that the member learnt from.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch

from lightning_rl.functional import action_value, greedy_action
from lightning_rl.networks.folds import Folds, Opinion, untried_last
from lightning_rl.offline.log import Log, pieces_to_value
from lightning_rl.types import Array

_SELDOM, _SELDOM_OF_UNIFORM = 0.01, 0.1
_UNLIKELY, _BY_CHANCE = 0.15, 3
_STEPS_PER_FEATURE, _ENOUGH_STEPS = 20, 300
_RIDGES, _MOST_NEGATIVE = [0, *np.geomspace(1e-3, 1e3, 13)], 0.1
_LARGEST_FEATURE, _LEAST_USUAL_VARIANCE = 5, 0.1
_LARGEST_LOG_WEIGHT = 30


class States(NamedTuple):
    """The states before or after the log's steps `rows`, as one member sees them."""

    rows: Array
    is_after: bool
    opinion: Opinion
    mask: torch.Tensor | None


Choice = Callable[[States], Array]
"""A policy's action in each state."""


class Scores(NamedTuple):
    """An entry for each episode."""

    fitted: Array
    doubly_robust: Array
    risk: Array
    """How many times, discounted, the policy takes an action that the log seldom took there."""
    share: Array
    """The sum of its steps' weights."""
    guess: Array
    """V(s₀)."""
    departures: Array
    """The share of its steps at which the policy does not do what the log mostly does."""
    powers: Array
    """Σw², Σw³, Σδ² and Σδ³."""
    overlap: Array
    """For each step, how often the log takes the policy's action in such a state."""


class _Steps(NamedTuple):
    """Whole episodes, laid end to end."""

    firsts: Array
    lengths: Array
    before: States
    after: States
    action: Array
    reward: Array
    discount: Array
    propensity: Array


class Judge:
    """Member `member` of `network`, with some of the episodes `learnt` that it learnt from."""

    def __init__(self, log: Log, network: Folds, member: int, gamma: float, learnt: Array) -> None:
        self._log, self._network, self._gamma = log, network, gamma
        self.member, self._members = member, slice(member, member + 1)
        self.learnt = self.steps(learnt)
        features = self.learnt.before.opinion.features.double()
        self._center = features.mean(0)
        centred = features - self._center
        variances, directions = torch.linalg.eigh(centred.T @ centred / len(features))
        varies = variances > 1e-6 * variances.max().clamp(min=1e-6)
        whitening = (directions[:, varies] / variances[varies].sqrt()).flip(1)
        # A feature that only a handful of states set off cannot be solved for.
        usual = (centred @ whitening).clamp(-_LARGEST_FEATURE, _LARGEST_FEATURE)
        self._whitening = whitening[:, usual.square().mean(0) > _LEAST_USUAL_VARIANCE]

    def steps(self, episodes: Array) -> _Steps:
        log, lengths = self._log, np.diff(self._log.bounds)[episodes]
        before = self._states(rows := log.steps_of(episodes), is_after=False)
        after = self._states(rows, is_after=True) if log.looks_ahead else before
        action, reward = log.column("action")[rows], log.column("reward")[rows].astype(float)
        if log.propensities is None:
            propensity = _pick(before.opinion.propensities, action).clip(self._seldom)
        else:
            propensity = log.propensities[rows]
        discount = self._gamma * ~log.column("terminated")[rows]
        firsts = lengths.cumsum() - lengths
        return _Steps(firsts, lengths, before, after, action, reward, discount, propensity)

    @property
    def _seldom(self) -> float:
        return min(_SELDOM, _SELDOM_OF_UNIFORM / self._network.num_actions)

    @torch.no_grad()
    def _states(self, rows: Array, *, is_after: bool) -> States:
        parts, device = [], self._network.unit.device
        for piece in pieces_to_value(len(rows), self._log.spaces):
            seen = self._log.storage.observations(rows[piece], rows[piece])[is_after]
            with torch.autocast("cpu", enabled=False), torch.autocast("cuda", enabled=False):
                opinion = self._network.opinion(seen.to(device), self._members)
            parts.append([each[0].cpu() for each in opinion])
        opinion = Opinion(*map(torch.cat, zip(*parts, strict=True)))
        mask = self._log.masks(rows, is_after=is_after)
        return States(rows, is_after, opinion, None if mask is None else torch.from_numpy(mask))

    def candidate(self, index: int) -> Choice:
        """One of the member's own `CANDIDATES`."""

        def choice(states: States) -> Array:
            network, opinion = self._network, states.opinion
            there = Opinion(*(each[None].to(network.unit.device) for each in opinion))
            q = network.candidates(there, self._members)[index][0].cpu()
            q = untried_last(q, opinion.propensities, float(network.unit))
            return greedy_action(q, states.mask).numpy()

        return choice

    def own_choice(self) -> Choice:
        return self.candidate(int(self._network.choice[self._members]))

    def scores(self, choice: Choice | None, steps: _Steps) -> Scores:
        """Those of a policy, or with `None` of whatever made the log."""
        ratio, value, next_value, chosen, next_chosen = self._terms(choice, steps)
        weight, total = ratio, lambda each: np.add.reduceat(each, steps.firsts)
        if self._log.looks_ahead:
            solution = self._solved(choice)
            (value, visits), (next_value, _) = (
                solution(steps.before, value),
                solution(steps.after, next_value),
            )
            weight = ratio * visits
        error = steps.reward + steps.discount * next_value - value
        products = _running_products(ratio, steps.firsts, steps.lengths)
        products *= self._gamma ** (np.arange(len(ratio)) - np.repeat(steps.firsts, steps.lengths))
        propensities = steps.before.opinion.propensities
        overlap, later = (
            _pick(propensities, chosen),
            _pick(steps.after.opinion.propensities, next_chosen),
        )
        seldom = self._seldom_for(choice)
        ventures = total(weight * steps.discount * (later < seldom))
        return Scores(
            fitted=value[steps.firsts] + total(weight * error),
            doubly_robust=value[steps.firsts] + total(products * error),
            risk=(overlap[steps.firsts] < seldom) + ventures,
            share=total(weight),
            guess=value[steps.firsts],
            departures=total(1.0 * (chosen != propensities.argmax(1).numpy())) / steps.lengths,
            powers=np.column_stack([total(each**n) for each in (weight, error) for n in (2, 3)]),
            overlap=overlap,
        )

    def _seldom_for(self, choice: Choice | None) -> float:
        """A network is slow to learn that an action is never taken, so its word is checked against
        the count of the steps at which it deems the policy's action unlikely."""
        if choice is None:
            return 0.0
        chosen = choice(self.learnt.before)
        expected = _pick(self.learnt.before.opinion.propensities, chosen)
        is_unlikely = expected < _UNLIKELY
        found = (chosen == self.learnt.action)[is_unlikely].sum()
        excess = expected[is_unlikely].sum() / (found + _BY_CHANCE)
        return float(np.clip(self._seldom * excess, self._seldom, _UNLIKELY))

    def _terms(self, choice: Choice | None, steps: _Steps) -> tuple[Array, ...]:
        """ρ, the member's guess of the values before and after each step, and the choices there."""
        both = steps.before, steps.after
        if choice is None:
            values = (each.opinion.logged_value[:, 0].double().numpy() for each in both)
            return np.ones(len(steps.action)), *values, steps.action, steps.action
        if not self._log.looks_ahead:
            value = _pick(steps.before.opinion.logged_q, chosen := choice(steps.before))
            return (chosen == steps.action) / steps.propensity, value, value, chosen, chosen
        choices = [choice(each) for each in both]
        values = (_pick(s.opinion.best_q, a) for s, a in zip(both, choices, strict=True))
        return (choices[0] == steps.action) / steps.propensity, *values, *choices

    def _solved(self, choice: Choice | None) -> Callable[[States, Array], tuple[Array, Array]]:
        """From states and the guesses of their values, to V and the ratio of visits."""
        steps = self.learnt
        ratio, value, next_value, *_ = self._terms(choice, steps)
        # Few steps that agree with the policy bear only a few features.
        effective = effective_count(ratio)
        whitening = self._whitening[:, : int(effective / _STEPS_PER_FEATURE)]
        center, unit = value.mean(), max(value.std(), 1e-3 * float(self._network.unit))

        def basis(states: States, values: Array) -> Array:
            features = ((states.opinion.features.double() - self._center) @ whitening).numpy()
            features = features.clip(-_LARGEST_FEATURE, _LARGEST_FEATURE)
            return np.column_stack([np.ones(len(values)), (values - center) / unit, features])

        before, after = basis(steps.before, value), basis(steps.after, next_value)
        weighted = (before * ratio[:, None]).T
        system = weighted @ (before - steps.discount[:, None] * after)
        residual = weighted @ (steps.reward + steps.discount * next_value - value)
        starts, held = before[steps.firsts].sum(0), np.diag([1e-9, *[1] * (len(system) - 1)])
        # Off policy the equations can be near singular, or lean on a few steps far out. That shows
        # in the ratios, and a ridge then draws them together, and V towards the member's guess.
        enough = min(_ENOUGH_STEPS, effective / 2)
        for ridge in (1 + len(ratio) * share for share in _RIDGES):
            visits = np.linalg.solve((system + ridge * held).T, starts)
            weight = ratio * (before @ visits)
            is_positive = -weight.clip(max=0).sum() <= _MOST_NEGATIVE * weight.sum()
            if is_positive and effective_count(weight) >= enough:
                break
        both = np.column_stack([np.linalg.solve(system + ridge * held, residual), visits])
        # A unit that is seldom active can send a new state far beyond all that were solved for.
        solved = (before[ratio > 0] if ratio.any() else before) @ both
        low, high = solved.min(0) - np.ptp(solved, 0), solved.max(0) + np.ptp(solved, 0)

        def solution(states: States, values: Array) -> tuple[Array, Array]:
            correction, ratios = (basis(states, values) @ both).clip(low, high).T
            return values + correction, ratios

        return solution


def effective_count(weights: Array) -> float:
    """How many samples of equal weight would give a mean as steady."""
    return float(weights.sum() ** 2 / max(weights @ weights, 1e-300))


def _pick(values: torch.Tensor, action: Array) -> Array:
    return action_value(values, torch.from_numpy(action).long()).double().numpy()


def _running_products(factors: Array, firsts: Array, lengths: Array) -> Array:
    """Those within each episode, up to and with each step."""

    def running(terms: Array) -> Array:
        return (sums := terms.cumsum()) - np.repeat((sums - terms)[firsts], lengths)

    logs = running(np.log(factors, out=np.zeros_like(factors), where=factors > 0))
    return np.exp(logs.clip(max=_LARGEST_LOG_WEIGHT)) * (running((factors == 0) * 1) == 0)
