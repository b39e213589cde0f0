"""The members' scores, each on its own fold, as a value and a gain with their intervals."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
from scipy import stats

from lightning_rl.errors import ConfigurationError
from lightning_rl.modules.fold_losses import FIRST_LEARNT, JUDGING
from lightning_rl.networks.folds import Folds
from lightning_rl.offline.judge import Choice, Judge, Scores, effective_count
from lightning_rl.offline.log import Log
from lightning_rl.offline.split import Split
from lightning_rl.types import Array

ENOUGH_EPISODES = 30
MOST_STEPS = 200_000
"""Of each fold, in an estimate."""
OVERLAP_BANDS = 0, 0.01, 0.05, 0.2, 0.5, 1
"""Of how often the log takes the policy's action in a state."""
_MOST_RISK = 0.1
_NEGLIGIBLE = 0.02
_SKEW_OF_RARE_REWARDS = 2

Candidate = Callable[[Judge], Choice]
"""A policy, which may be another for each member."""


def written(number: float) -> str:
    return f"{number:,.4g}" if abs(number) < 1000 else f"{number:,.0f}"


class Interval(NamedTuple):
    mean: float
    low: float
    high: float

    @property
    def margin(self) -> float:
        return (self.high - self.low) / 2


class Finding(NamedTuple):
    """What a log says of one policy."""

    value: Interval
    gain: Interval
    logged: Interval
    fitted: float
    doubly_robust: Interval
    episodes: int
    effective_episodes: float
    """How many episodes of equal weight would give an estimate as steady."""
    risk: float
    departure: float
    """The share of the logged states in which the policy does not do what is usual there."""
    overlap: Array
    """The share of the logged states in each of the `OVERLAP_BANDS`."""
    disagrees: bool
    """Whether the two estimates are further apart than chance explains."""

    def doubts(self) -> list[str]:
        """Why the intervals are not to be relied on."""
        doubts = []
        if self.risk > _MOST_RISK:
            doubts.append(
                f"The policy leans on actions that the log seldom or never took in such states, "
                f"about {self.risk:.2g} times an episode. The log cannot tell what those are "
                "worth, so the true value may lie far outside the interval."
            )
        elif self.effective_episodes < ENOUGH_EPISODES:
            doubts.append(
                f"The estimate rests on about {max(1, self.effective_episodes):.0f} of the "
                f"{self.episodes:,} episodes that judge, too few for its interval to hold. Log "
                "more of them, with decisions like the policy's."
            )
        if self.disagrees:
            doubts.append(
                f"The fitted estimate is {written(self.fitted)} and the doubly robust one "
                f"{written(self.doubly_robust.mean)}, so the observation seems to lack something "
                "that the rewards depend on. Add that, such as the step, to the features."
            )
        return doubts


def findings(
    split: Split,
    network: Folds,
    gamma: float,
    policies: Sequence[Candidate],
    *,
    among: Array | None = None,
    most_steps: int = MOST_STEPS,
) -> list[Finding]:
    """Only the episodes that are `among` judge, if that is given."""
    log, by_member = split.log, []
    for member in range(split.count):
        if len(judging := split.episodes(member, [JUDGING], most_steps, among)):
            judge = judge_of(split, network, gamma, member, most_steps // 3)
            steps = judge.steps(judging)
            choices = [None, *(policy(judge) for policy in policies)]
            by_member.append([judge.scores(choice, steps) for choice in choices])
    logged, *others = (
        Scores(*map(np.concatenate, zip(*parts, strict=True)))
        for parts in zip(*by_member, strict=True)
    )
    limits = Limits.of(log, gamma)
    return [_finding(log, scores, logged, limits) for scores in others]


def judge_of(split: Split, network: Folds, gamma: float, member: int, most_steps: int) -> Judge:
    learnt = split.episodes(member, range(FIRST_LEARNT, split.count), most_steps)
    return Judge(split.log, network, member, gamma, learnt)


class Limits(NamedTuple):
    """How bad and how good a log's returns are, and could be by its rewards."""

    worst: float
    best: float
    size: float
    possible: tuple[float, float]

    @classmethod
    def of(cls, log: Log, gamma: float) -> "Limits":
        if gamma == 1 and log.is_cut.all():
            raise ConfigurationError(
                "With gamma=1 the values are not finite, as no episode terminates. Lower gamma."
            )
        seen, whole = log.returns_to_go(gamma), log.whole_returns(gamma)
        rewards = np.array([log.column("reward").min(), log.column("reward").max()], float)
        ends = [*rewards, *rewards / (max(1 - gamma, 1e-30) if log.looks_ahead else 1)]
        size = float(np.sqrt(np.mean(whole**2))) or 1.0
        extremes = float(np.min([seen, whole])), float(np.max([seen, whole]))
        return cls(*extremes, size, (min(ends), max(ends)))


def _finding(log: Log, scores: Scores, logged: Scores, limits: Limits) -> Finding:
    # The returns themselves need no model, unless episodes merely stop.
    baseline = logged.fitted if log.is_cut.any() else logged.doubly_robust
    own, lean = scores.fitted, _lean(scores)
    value, gain = _interval(own, lean), _interval(own - baseline, lean)
    robust, gap = _interval(scores.doubly_robust, lean), _interval(scores.doubly_robust - own)
    disagrees = abs(gap.mean) > 2 * gap.margin + _NEGLIGIBLE * limits.size
    low, high, risk = value.low, value.high, max(0.0, float(scores.risk.mean()))
    if risk > _MOST_RISK:
        low -= min(risk, 1) * max(low - limits.worst, 0)
        high += min(risk, 1) * max(limits.best - high, 0)
    if disagrees:
        low, high = min(low, robust.low), max(high, robust.high)
    gain = Interval(gain.mean, gain.low + low - value.low, gain.high + high - value.high)
    value, of_log = (
        Interval(*np.clip(each, *limits.possible).tolist())
        for each in ((value.mean, low, high), _interval(baseline, _lean(logged)))
    )
    reach = limits.possible[0] - of_log.high, limits.possible[1] - of_log.low
    return Finding(
        value=value,
        gain=Interval(*np.clip([value.mean - of_log.mean, *gain[1:]], *reach).tolist()),
        logged=of_log,
        fitted=float((own if log.looks_ahead else scores.guess).mean()),
        doubly_robust=robust,
        episodes=len(own),
        effective_episodes=effective_count(scores.share),
        risk=risk,
        departure=float(scores.departures.mean()),
        overlap=np.histogram(scores.overlap, OVERLAP_BANDS)[0] / len(scores.overlap),
        disagrees=bool(disagrees),
    )


def _lean(scores: Scores) -> float:
    """How fast the estimate's variance grows with its mean. That is about the worth of one more
    rare reward, and is taken from all steps, as those that agree with the policy may have none."""
    weight_2, weight_3, error_2, error_3 = scores.powers.sum(0)
    if error_3**2 * len(scores.overlap) <= _SKEW_OF_RARE_REWARDS**2 * error_2**3:
        return 0.0
    return float(weight_3 * error_3 / max(weight_2 * error_2, 1e-300) / len(scores.powers))


def _interval(scores: Array, lean: float = 0.0) -> Interval:
    """Student's 95% interval, and on the side of rare rewards Wilson's, which is the wider."""
    mean, count = float(scores.mean()), len(scores)
    if count < 2:
        return Interval(mean, -np.inf, np.inf)
    z = float(stats.t.ppf(0.975, count - 1))
    margin, shift = z * float(scores.std(ddof=1)) / count**0.5, z * z * lean / 2
    leaning = float(np.hypot(shift, margin))
    return Interval(mean, mean - max(margin, leaning - shift), mean + max(margin, leaning + shift))


def cautious_value(found: Finding, limits: Limits) -> float:
    """What the checkpoints of a single network are ranked by."""
    value, margin = found.value.mean, found.value.margin
    # As if each venture beyond the log ended like the worst in it.
    ventures = min(found.risk, 1) * max(value - limits.worst, 0)
    # Where a few episodes decide, an apparent gain is no reason to leave the behaviour policy.
    doubt = margin * found.departure * ENOUGH_EPISODES / max(found.effective_episodes, 10)
    return value - ventures - doubt - margin**2 / limits.size
