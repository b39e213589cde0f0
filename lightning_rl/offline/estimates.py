"""What a policy is worth, judged from a log alone, by episodes that had no part in making it."""

from typing import Any, NamedTuple

import numpy as np

from lightning_rl.errors import ConfigurationError
from lightning_rl.functional import greedy_action
from lightning_rl.networks.folds import Folds
from lightning_rl.offline import seen
from lightning_rl.offline.critic import fit_critic
from lightning_rl.offline.findings import Candidate, Finding, findings
from lightning_rl.offline.judge import Judge, States
from lightning_rl.offline.log import Log, pieces
from lightning_rl.offline.split import Split
from lightning_rl.policies import RecurrentEpsilonGreedy
from lightning_rl.types import Array, Policy

UPDATES = 1500
NOT_COVERED = (
    "The intervals cover the chance in which episodes were logged. They do not cover what the "
    "deciders knew and the log does not show, a column that was filled in after the decision, or a "
    "world that has changed since."
)
_MOST_CONSTANTS = 12


class Estimate(NamedTuple):
    """Mean discounted returns from a log's first states, in its own units."""

    value: float
    low: float
    high: float
    """The ends of a 95% interval, which is widened if the policy leaves what the log covers."""
    logged_value: float
    """That of whatever made the log's decisions."""
    reliable: bool
    """False if the log cannot tell the policy's value."""
    warnings: list[str]
    """Why not, and whatever else looks wrong in the log."""
    gain: float
    """`value` less `logged_value`."""
    gain_low: float
    gain_high: float


class Appraisal(NamedTuple):
    """All that an estimate finds."""

    policy: Finding
    constants: dict[Any, Finding]
    """By the labels of the log's most frequent actions."""
    method: str
    """Which episodes have judged."""
    doubts: list[str]

    def estimate(self, log: Log) -> Estimate:
        found, warnings = self.policy, log.warnings + self.doubts
        return Estimate(*found.value, found.logged.mean, not self.doubts, warnings, *found.gain)

    @property
    def verdict(self) -> str:
        gain, low, high = (f"{each:,.4g}" for each in self.policy.gain)
        interval = f"a 95% interval from {low} to {high}"
        if self.doubts:
            return "This log cannot tell whether the policy is better than the logged decisions."
        if self.policy.gain.low > 0:
            return f"The policy gains {gain} an episode over the logged decisions, with {interval}."
        if self.policy.gain.high < 0:
            return f"The policy is worse than the logged decisions: its gain has {interval}."
        return f"No gain over the logged decisions can be shown: the gain has {interval}."


def appraise(log: Log, model: Any, seed: int, updates: int) -> Appraisal:
    """The greedy policy of a `DQN` or a `PQN`."""
    if isinstance(model.greedy_policy, RecurrentEpsilonGreedy):
        raise ConfigurationError(
            "This policy has memory, so its value is not one of the logged observations. Score it "
            "in its env, with `test`."
        )
    record, network = getattr(model, "seen_episodes", None), getattr(model, "network", None)
    folds = seen.folds_in(record, log)
    if folds is not None and isinstance(network, Folds):
        drawn = Split.drawn(log, network.count, np.random.default_rng(seed)).folds
        split = Split(log, np.where(folds < 0, drawn, folds), network.count)
        method = (
            "The model has learnt from this log, so each episode judges the one of its "
            f"{network.count} members that never saw it."
        )
        return _appraisal(split, network, model.gamma, Judge.own_choice, method)
    actions = actions_of(model.greedy_policy, log)
    if folds is None and not (record and record.get("source") == log.name):
        return appraise_actions(log, actions, model.gamma, seed, updates)
    if folds is not None and (among := folds != seen.USED).sum() > 1:
        method = (
            f"The model has learnt from this log, so only {among.sum():,} untouched episodes judge."
        )
        return appraise_actions(log, actions, model.gamma, seed, updates, among, method)
    found = appraise_actions(log, actions, model.gamma, seed, updates)
    doubt = (
        "The model has learnt from these episodes and kept none to judge it, so the estimate is "
        "likely too high. Give a log that it has not seen, or train anew with the default settings."
    )
    return found._replace(doubts=[doubt, *found.doubts])


def appraise_actions(
    log: Log,
    actions: Array,
    gamma: float,
    seed: int,
    updates: int,
    among: Array | None = None,
    method: str = "Each episode judges by networks that were fitted to the others.",
) -> Appraisal:
    """`actions` are a policy's before and after each step."""
    split, network = fit_critic(log, gamma, seed, updates, actions[1])
    return _appraisal(split, network, gamma, following(actions), method, among)


def _appraisal(
    split: Split,
    network: Folds,
    gamma: float,
    policy: Candidate,
    method: str,
    among: Array | None = None,
) -> Appraisal:
    counts = np.bincount(split.log.column("action"))
    common = sorted(np.argsort(-counts, kind="stable")[: min(_MOST_CONSTANTS, (counts > 0).sum())])
    found, *others = findings(split, network, gamma, [policy, *map(_always, common)], among=among)
    constants = {
        split.log.labels[action]: each for action, each in zip(common, others, strict=True)
    }
    return Appraisal(found, constants, method, found.doubts())


def following(actions: Array) -> Candidate:
    return lambda _: lambda states: actions[int(states.is_after), states.rows]


def _always(action: int) -> Candidate:
    """Where it is illegal, the most usual of the legal actions."""

    def choice(states: States) -> Array:
        preference = states.opinion.propensities.clone()
        preference[:, action] = 2
        return greedy_action(preference, states.mask).numpy()

    return lambda _: choice


def actions_of(policy: Policy, log: Log, rows: Array | None = None) -> Array:
    """A policy's action before and after each step, or each of `rows`, shaped `(2, steps)`."""
    actions, rng = np.zeros((2, len(log)), int), np.random.default_rng(0)
    rows = np.arange(len(log)) if rows is None else rows
    for piece in pieces(len(rows), log.spaces):
        both = log.storage.observations(here := rows[piece], here)
        for is_after in (False, True)[: 1 + log.looks_ahead]:
            mask = log.masks(here, is_after=is_after)
            actions[int(is_after), here] = policy(both[is_after].numpy(), rng, mask)
    return actions
