"""What a policy is worth, judged from a log alone."""

from typing import NamedTuple

import numpy as np

from lightning_rl.errors import ConfigurationError
from lightning_rl.offline.judge import ENOUGH_EPISODES, Judge
from lightning_rl.offline.log import Log
from lightning_rl.policies import RecurrentEpsilonGreedy
from lightning_rl.types import Agent

UPDATES = 1500
_MOST_RISK = 0.1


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
        low -= reach * max(low - judge.worst, 0)
        high += reach * max(judge.best - high, 0)
    elif found.deciding_episodes < ENOUGH_EPISODES:
        warnings.append(
            f"The estimate rests on about {max(1, found.deciding_episodes):.0f} of the log's "
            f"{log.episodes:,} episodes, too few for its interval to hold. Log more of them, with "
            "decisions like the policy's."
        )
    if found.rival is not None:
        warnings.append(
            f"Backups of two lengths give {found.value:,.4g} and {found.rival:,.4g}, so the "
            "observation seems to lack something that the rewards depend on. Add that, such as the "
            "step, to the features."
        )
        low, high = min(low, found.rival - found.margin), max(high, found.rival + found.margin)
    low, high = np.clip([low, high], *judge.possible).tolist()
    return Estimate(
        found.value, low, high, judge.logged_value(), not warnings, log.warnings + warnings
    )
