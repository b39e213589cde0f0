"""Whether a policy has learnt: its score beside a random policy's, in words."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy import stats

from lightning_rl.types import Array

LEVEL = 0.025
_TO_TRY = (
    "Raise data.total_env_steps, search for settings with `lightning-rl tune`, or if the "
    "observation hides part of the state, use --config pqn/memory."
)


class Score(NamedTuple):
    """The scores of some episodes."""

    episodes: Array

    @property
    def mean(self) -> float:
        return float(self.episodes.mean())

    @property
    def margin(self) -> float:
        """Half of Student's 95% interval, which one episode does not give."""
        if (count := len(self.episodes)) < 2:
            return math.nan
        return float(stats.t.ppf(1 - LEVEL, count - 1) * self.episodes.std(ddof=1) / count**0.5)

    def __str__(self) -> str:
        count, mean, margin = len(self.episodes), self.mean, self.margin
        if count == 1:
            return f"{mean:.4g} in one episode"
        if not np.ptp(self.episodes):
            return f"{mean:.4g} in each of {count:,} episodes"
        return f"{mean:.4g} (95%: {mean - margin:.4g} to {mean + margin:.4g}) in {count:,} episodes"


def is_higher(scores: Array, others: Array) -> bool | None:
    """Whether their mean is higher than chance explains, or `None` if they are too few to tell.

    It is a permutation test, which holds for scores of any distribution. Where there are too few
    permutations for that, only a gap of many spreads counts.
    """
    pooled, count = np.concatenate([scores, others]), len(scores)
    if len(pooled) < 1 / LEVEL and math.comb(len(pooled), count) < 1 / LEVEL:
        spread = others.std(ddof=1) if len(others) >= 5 else 0
        return True if 0 < 10 * spread < scores.min() - others.max() else None
    rng, pooled = np.random.default_rng(0), pooled - pooled.mean()
    totals = np.array([rng.permutation(pooled)[:count].sum() for _ in range(1999)])
    rounding = 1e-9 * np.abs(pooled).sum()
    return bool((1 + (totals >= pooled[:count].sum() - rounding).sum()) / 2000 <= LEVEL)


def is_still_rising(training_scores: Sequence[float], gain: float) -> bool:
    """Whether the last fifth of the episodes beat the fifth before, by a twentieth of `gain`."""
    if (count := min(len(training_scores) // 5, 2000)) < 4:
        return False
    before, last = np.reshape(training_scores[-2 * (len(training_scores) // 5) :], (2, -1))
    has_risen = last.mean() - before.mean() > gain / 20
    return bool(has_risen and is_higher(last[-count:], before[:count]))


def in_words(name: str, policy: Score, random: Score, training_scores: Sequence[float] = ()) -> str:
    wins, gain = is_higher(policy.episodes, random.episodes), abs(policy.mean - random.mean)
    findings = {
        True: "It beats a random policy.",
        False: f"It has not been shown to do better than random. {_TO_TRY}",
        None: "These episodes are too few to compare. Run `test` on it, with data.test_episodes.",
    }
    lines = [f"{name} scores {policy}.", f"A random policy scores {random}.", findings[wins]]
    if is_still_rising(training_scores, gain):
        lines.append("The score was still rising. Resume with a larger data.total_env_steps.")
    return "\n".join(lines)
