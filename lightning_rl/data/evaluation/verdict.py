"""Whether a policy has learnt: its score beside a random policy's, in words and as an image."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

import numpy as np
from scipy import stats

from lightning_rl._utils import files
from lightning_rl.types import Array

_LEVEL = 0.025
_POINTS = 100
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
        return float(stats.t.ppf(1 - _LEVEL, count - 1) * self.episodes.std(ddof=1) / count**0.5)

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
    if len(pooled) < 1 / _LEVEL and math.comb(len(pooled), count) < 1 / _LEVEL:
        spread = others.std(ddof=1) if len(others) >= 5 else 0
        return True if 0 < 10 * spread < scores.min() - others.max() else None
    rng, pooled = np.random.default_rng(0), pooled - pooled.mean()
    totals = np.array([rng.permutation(pooled)[:count].sum() for _ in range(1999)])
    rounding = 1e-9 * np.abs(pooled).sum()
    return bool((1 + (totals >= pooled[:count].sum() - rounding).sum()) / 2000 <= _LEVEL)


def is_still_rising(training_scores: Sequence[float], gain: float) -> bool:
    """Whether the last fifth of the episodes beat the fifth before, by a twentieth of `gain`."""
    if (count := min(len(training_scores) // 5, 2000)) < 4:
        return False
    _, _, _, before, last = np.array(training_scores[-(len(training_scores) // 5) * 5 :]).reshape(
        5, -1
    )
    return last.mean() - before.mean() > gain / 20 and bool(
        is_higher(last[-count:], before[:count])
    )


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


@dataclass
class Curve:
    """A run's scores against its env steps, in plain lists that a checkpoint can hold."""

    training: list[list[float]] = field(default_factory=list)
    """The env steps, the episodes since the point before, and their total score."""
    validation: list[list[float]] = field(default_factory=list)
    """The env steps, and the mean score."""

    def add_training(self, env_steps: int, budget: int, episodes: float, total: float) -> None:
        if (
            self.training
            and self.training[-1][0] * _POINTS // budget == env_steps * _POINTS // budget
        ):
            _, earlier, their_total = self.training.pop()
            episodes, total = episodes + earlier, total + their_total
        self.training.append([env_steps, episodes, total])

    def draw(self, path: Path, policy: Score, random: Score, env_steps: int) -> None:
        from matplotlib.figure import Figure  # It takes a second to import.

        figure = Figure(figsize=(6.4, 4))
        figure.subplots_adjust(left=0.13, bottom=0.13, right=0.97, top=0.96)
        axes = figure.subplots()
        steps, episodes, totals = np.reshape(self.training, (-1, 3)).T
        axes.plot(
            steps, totals / episodes, color="C0", alpha=0.6, label="training, while exploring"
        )
        axes.plot(*np.reshape(self.validation, (-1, 2)).T, "o-", color="C1", label="validation")
        label = "the result, on new episodes"
        axes.errorbar(env_steps, policy.mean, policy.margin, fmt="D", color="C2", label=label)
        axes.axhline(random.mean, color="0.4", linestyle="--", label="a random policy")
        axes.set(xlabel="env steps", ylabel="return", xlim=(0, 1.03 * max(env_steps, 1)))
        axes.locator_params(axis="x", nbins=6)
        axes.legend(frameon=False)
        files.write_whole(lambda file: figure.savefig(file, format="png"), path)
