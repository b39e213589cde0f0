"""A run's learning curve."""

from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from lightning_rl._utils import files
from lightning_rl.data.evaluation.verdict import Score

_POINTS = 100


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
