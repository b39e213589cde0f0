"""What a search has found, once its best trials have run again on new seeds."""

import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import optuna
from matplotlib.figure import Figure
from optuna.trial import FrozenTrial, TrialState
from scipy import stats

from lightning_rl._utils import files
from lightning_rl.data.evaluation.verdict import LEVEL, Score
from lightning_rl.tuning.search import described
from lightning_rl.tuning.space import Space
from lightning_rl.types import Array


class Finalist(NamedTuple):
    number: int
    params: Mapping[str, Any]
    scores: Array
    """One for each new seed, or NaN where that run failed."""

    def __str__(self) -> str:
        score = Score(self.scores[np.isfinite(self.scores)])
        text = str(score).replace("episode", "run") if len(score.episodes) else "no score"
        if failed := len(self.scores) - len(score.episodes):
            text += f", and {failed} failed"
        return f"Trial {self.number}, {described(self.params)}\n    {text}"


def best_trials(trials: Sequence[FrozenTrial], count: int) -> list[FrozenTrial]:
    scored = [trial for trial in trials if trial.state == TrialState.COMPLETE and trial.number]
    return sorted(scored, key=lambda trial: -(trial.value or 0))[:count]


def winner(given: Finalist, others: Sequence[Finalist]) -> Finalist:
    """The given settings, unless others are better than chance explains, by Welch's test."""
    baseline = given.scores[np.isfinite(given.scores)]

    def is_better(scores: Array) -> bool:
        if len(baseline) < 2:
            return True
        if not (np.ptp(scores) or np.ptp(baseline)):
            return scores[0] > baseline[0]
        summaries = [
            x for each in (scores, baseline) for x in (each.mean(), each.std(ddof=1), len(each))
        ]
        test = stats.ttest_ind_from_stats(*summaries, equal_var=False, alternative="greater")
        return test.pvalue < LEVEL

    better = [each for each in others if np.isfinite(each.scores).all() and is_better(each.scores)]
    return max(better, key=lambda each: each.scores.mean(), default=given)


def draw_settings(record: optuna.Study, space: Space, path: Path) -> None:
    """Each trial's score against each setting, with the setting that mattered most first."""
    trials = [trial for trial in record.trials if trial.number and trial.value is not None]
    shares = _importances(trials)
    keys, columns = sorted(space, key=lambda key: -shares.get(key, 0)), min(3, len(space))
    rows = math.ceil(len(keys) / columns)
    figure = Figure(figsize=(3.4 * columns, 2.8 * rows), layout="constrained")
    for place, key in enumerate(keys, 1):
        axes, choices = figure.add_subplot(rows, columns, place), getattr(space[key], "choices", ())
        for state, marker in (TrialState.COMPLETE, "o"), (TrialState.PRUNED, "x"):
            shown = [trial for trial in trials if trial.state == state]
            x = [space[key].to_internal_repr(trial.params[key]) for trial in shown]
            axes.plot(x, [trial.value or 0 for trial in shown], marker, label=state.name.lower())
        if (given := record.trials[0].value) is not None:
            axes.axhline(given, color="0.4", linestyle="--", label="the given settings")
        if choices:
            axes.set_xticks(range(len(choices)), choices, parse_math=False)
        elif getattr(space[key], "log", False):
            axes.set_xscale("log")
        share = f": {shares[key]:.0%}" if key in shares else ""
        axes.set_title(f"{key}{share}", fontsize="medium", parse_math=False)
    figure.supylabel("score")
    figure.legend(*axes.get_legend_handles_labels(), loc="outside lower center", ncols=3)
    files.write_whole(lambda file: figure.savefig(file, format="png"), path)


def _importances(trials: Sequence[FrozenTrial]) -> dict[str, float]:
    """A pruned trial counts with its last score, as it is what shows a setting to be bad."""
    if len(trials) < 3 or not np.ptp([trial.value or 0 for trial in trials]):
        return {}
    record = optuna.create_study(direction="maximize")
    for trial in trials:
        parts: Any = {"params": trial.params, "distributions": trial.distributions}
        record.add_trial(optuna.trial.create_trial(value=trial.value, **parts))
    evaluator = optuna.importance.PedAnovaImportanceEvaluator(target_quantile=0.3)
    return optuna.importance.get_param_importances(record, evaluator=evaluator)
