"""What a policy is worth, judged from a log alone, by episodes that had no part in making it."""

from functools import partial
from typing import Any, NamedTuple

import numpy as np

from lightning_rl.errors import ConfigurationError
from lightning_rl.functional import greedy_action
from lightning_rl.networks.folds import Folds, Member
from lightning_rl.offline import seen
from lightning_rl.offline.critic import fit_critic, split_of
from lightning_rl.offline.findings import Candidate, Finding, findings, written
from lightning_rl.offline.judge import Choice, Judge, States
from lightning_rl.offline.log import Log, pieces_to_value
from lightning_rl.offline.split import Split
from lightning_rl.policies import EpsilonGreedy, RecurrentEpsilonGreedy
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
        gain, low, high = map(written, self.policy.gain)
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
    folds, gamma = seen.folds_in(record, log), model.gamma
    if isinstance(network, Folds) and (folds >= 0).any():
        split = split_of(log, seed, folds, network.count)
        method = (
            "The model has learnt from this log, so each episode judges the one of its "
            f"{network.count} members that never saw it."
        )
        if (folds >= 0).all() and len(folds) == len(record["episodes"]):  # type: ignore[index]
            return _appraisal(split, network, gamma, Judge.own_choice, method)
        # Another log may have been kept under another behaviour policy than the members know.
        critic = fit_critic(split, gamma, seed, updates)
        return _appraisal(split, critic, gamma, partial(_of_member, network, log), method)
    actions, among = actions_of(model.greedy_policy, log), ~seen.surely_used(record, folds)
    if among.sum() < 2:
        found = appraise_actions(log, actions, gamma, seed, updates)
        doubt = (
            "The model has learnt from these episodes and kept none to judge it, so the estimate "
            "is likely too high. Give a log that it has not seen."
        )
        return found._replace(doubts=[doubt, *found.doubts])
    found = appraise_actions(log, actions, gamma, seed, updates, among)
    untouched = f"The model has learnt from this log, so only {among.sum():,} other episodes judge."
    return found if among.all() else found._replace(method=untouched)


def _of_member(network: Folds, log: Log, judge: Judge) -> Choice:
    member = EpsilonGreedy(Member(network, judge.member), network.num_actions)
    return following(actions_of(member, log))(judge)


def appraise_actions(
    log: Log,
    actions: Array | int,
    gamma: float,
    seed: int,
    updates: int,
    among: Array | None = None,
) -> Appraisal:
    """`actions` are a policy's before and after each step, or one for all."""
    split, method = split_of(log, seed), "Each episode judges by networks fitted to the others."
    if isinstance(actions, int):
        policy = _always(actions)
    else:
        policy, split.next_actions = following(actions), actions[1]
    return _appraisal(split, fit_critic(split, gamma, seed, updates), gamma, policy, method, among)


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
    if split.log.stops_beyond_itself():
        doubt = (
            "Most episodes stop in a state beyond all in which the log decides, so it cannot tell "
            "what would follow. Give whole episodes, leave out the column that only counts up, or "
            "if nothing follows, set table.stops_terminate."
        )
        return Appraisal(found, {}, method, [doubt])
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


def actions_of(policy: Policy, log: Log) -> Array:
    """A policy's action before and after each step, shaped `(2, steps)`."""
    actions, rng = np.zeros((2, len(log)), int), np.random.default_rng(0)
    for piece in pieces_to_value(len(log), log.spaces):
        both = log.storage.observations(rows := np.arange(piece.start, piece.stop), rows)
        for is_after in (False, True)[: 1 + log.looks_ahead]:
            mask = log.masks(rows, is_after=is_after)
            actions[int(is_after), rows] = policy(both[is_after].numpy(), rng, mask)
    return actions
