"""A study's results as data frames, and the CSV files and the summary that are made of them."""

import html
import math
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from lightning_rl._utils import files
from lightning_rl._utils.spreadsheets import as_cell
from lightning_rl.errors import ConfigurationError, suggestion
from lightning_rl.studies import statistics
from lightning_rl.studies.plan import Study
from lightning_rl.studies.statistics import Estimate
from lightning_rl.studies.trials import Trial
from lightning_rl.types import Array

_SLOPES = {
    "linear": "{y} against {x}",
    "log": "ln {y} against ln {x}",
    "inverse_sqrt": "{y} against 1/√{x}",
}
# An underscore inside a word and a bracket that starts no link are not markup.
_MARKUP = re.compile(r"[\\`*|#]|(?<![^\W_])_|_(?![^\W_])|\](?=[(\[:])")
_UNPRINTABLE = re.compile(r"[\x00-\x1f\x7f-\x9f\u2028\u2029\ud800-\udfff]")


class Results:
    """`values` has a row for each trial and measure, and `curves` one for each logged value."""

    def __init__(self, study: Study, trials: Sequence[Trial]) -> None:
        self.study, self.trials = study, trials
        values, curves, logged = [], [], set[str]()
        places = {point: place for place, point in enumerate(study.points)}
        for trial in sorted(trials, key=lambda trial: places[trial.point]):
            start = [*trial.point.labels.values(), trial.seed]
            status, scalars = trial.status, trial.scalars or {}
            logged.update(scalars)
            for name, measure in study.measures.items():
                value = measure.worst if status == "diverged" else measure.of(scalars)
                values.append([*start, status, name, value])
            curves += [[*start, n, *pair] for n in study.curves for pair in scalars.get(n, ())]
        if logged and (absent := [name for name in study.scalars if name not in logged]):
            raise ConfigurationError(
                f"No trial logged {absent[0]!r}.{suggestion(absent[0], logged)} Fix the study file "
                f"and run it again; finished trials are kept. They log {', '.join(sorted(logged))}."
            )
        keys = [*study.axes, "seed"]
        self.values = pd.DataFrame(values, columns=[*keys, "status", "measure", "value"])
        self.curves = pd.DataFrame(curves, columns=[*keys, "scalar", "env_steps", "value"])

    def of(self, measure: str) -> pd.DataFrame:
        return self.values[self.values["measure"] == measure]

    def mean(self, measure: str, values: Array) -> Estimate:
        is_share = self.study.measures[measure].at_most is not None
        return statistics.share(values) if is_share else statistics.mean(values)

    def summary(self, measure: str, *, pooled: bool = False) -> pd.DataFrame:
        """A row for each point or, if `pooled`, for each point of the axes other than `across`."""
        tasks = [self.study.across] if pooled and self.study.across else []
        rows = []
        for labels, trials in groups(
            self.of(measure), [axis for axis in self.study.axes if axis not in tasks]
        ):
            parts = samples(trials, tasks)
            row: dict[str, Any] = labels | {"measure": measure, "trials": sum(map(len, parts))}
            if not pooled:
                row["mean"] = self.mean(measure, parts[0])
            row["iqm"] = statistics.interquartile_mean(*parts)
            if self.study.measures[measure].at_most is not None:
                row["iqm"] = Estimate(row["iqm"].value)  # Its interval is not for zeros and ones.
            rows.append(row | {"diverged": (trials["status"] == "diverged").sum()})
        return pd.DataFrame(rows)

    def x(self) -> Array | None:
        """The labels on the first axis, if they are distinct numbers that its scale can show."""
        if not self.study.axes:
            return None
        x = pd.to_numeric(self.values[self.study.axes[0]].drop_duplicates(), errors="coerce")
        lowest = -math.inf if self.study.x_scale == "linear" else 0
        if not (x.is_unique and x.between(lowest, math.inf, inclusive="neither").all()):
            return None
        return x.to_numpy(float) ** (-0.5 if self.study.x_scale == "inverse_sqrt" else 1)

    def slope(self, series: pd.DataFrame) -> Estimate:
        """Of a measure against the first axis; on a log scale, of the logarithms of both."""
        if (x := self.x()) is None:
            return Estimate()
        is_log, parts = self.study.x_scale == "log", samples(series, self.study.axes[:1])
        return statistics.slope(np.log(x) if is_log else x, parts, log_y=is_log)


def groups(frame: pd.DataFrame, keys: list[str]) -> list[tuple[dict[str, str], pd.DataFrame]]:
    """Each with its labels, in the order of the study file."""
    pairs = frame.groupby(keys, sort=False) if keys else [((), frame)]
    return [(dict(zip(keys, labels, strict=True)), rows) for labels, rows in pairs]


def samples(frame: pd.DataFrame, keys: list[str]) -> list[Array]:
    return [rows["value"].dropna().to_numpy() for _, rows in groups(frame, keys)]


def describe(labels: dict[str, str]) -> str:
    words = (v if axis == "variant" else f"{short(axis)} = {v}" for axis, v in labels.items())
    return one_line(", ".join(words))


def short(name: str) -> str:
    """A setting's or a measure's name for a reader."""
    last_word = re.sub(r"^([a-z_]\w*\.)+(?=[A-Za-z_])", "", name)
    return re.sub(r"(?<=\w)_(?=\w)", " ", last_word)


def one_line(text: str) -> str:
    """With each line break or other control character spelt out, as `\\n`."""
    return _UNPRINTABLE.sub(lambda match: repr(match[0])[1:-1], text)


def write_tables(results: Results, out: Path) -> str:
    """Returns the summary, for a terminal."""
    _write_csv(results.values.replace([math.inf, -math.inf], math.nan), out / "results.csv")
    _write_csv(results.curves, out / "curves.csv")
    for name, pooled in {"summary.csv": False, "across.csv": True}.items():
        if results.study.across or not pooled:
            table = pd.concat(results.summary(m, pooled=pooled) for m in results.study.measures)
            for column in table.columns.intersection(["mean", "iqm"]):
                table[[column, f"{column}_low", f"{column}_high"]] = table.pop(column).tolist()
            _write_csv(table.assign(diverged=table.pop("diverged")), out / name)
    summary = "\n\n".join(_summary_paragraphs(results)) + "\n"
    files.write_text(f"{summary}\n![The study's figure](figure.png)\n", out / "summary.md")
    return html.unescape(re.sub(r"\\(.)", r"\1", summary))


def _write_csv(frame: pd.DataFrame, path: Path) -> None:
    def cell(content: object) -> object:
        return as_cell(one_line(content)) if isinstance(content, str) else content

    text = frame.map(cell).rename(columns=cell).to_csv(index=False, lineterminator="\n")
    files.write_text(text, path)


def _summary_paragraphs(results: Results) -> Iterator[str]:
    study = results.study
    yield f"# {_text(study.title)}"
    yield (
        "Brackets hold 95% intervals over the seeds. Except for a share, an interval needs "
        f"{statistics.FEWEST_SEEDS} seeds that do not all agree."
    )
    for name in study.measures:
        yield f"## {_text(name)}"
        summary, trials = results.summary(name), results.of(name)
        yield _markdown(
            summary.assign(trials=summary["trials"].map(f"{{}} of {len(study.seeds)}".format))
        )
        if study.across:
            yield f"Across {_text(study.across)}:"
            yield _markdown(results.summary(name, pooled=True))
            for label in summary[study.across][summary["trials"] == 0].unique():
                yield _text(f"A pool is empty because {label} has no value.")
        if lacking := trials["value"][trials["status"] == "finished"].isna().sum():
            yield f"{lacking} finished trial(s) logged too few points for this measure."
        for labels, series in groups(trials, study.axes[1:]):
            if not math.isnan((slope := results.slope(series)).value):
                fitted = _SLOPES[study.x_scale].format(y=name, x=study.axes[0])
                where = f" ({describe(labels)})" if labels else ""
                yield _text(f"Slope of {fitted}{where}: {slope}")
    statuses = [trial.status for trial in results.trials]
    if set(statuses) != {"finished"}:
        yield "## Trials without a result"
        yield (
            f"{statuses.count('diverged')} diverged, and rank below all others. The statistics "
            f"lack {statuses.count('failed')} that failed and {statuses.count('unfinished')} that "
            "have not finished."
        )
    for trial, status in zip(results.trials, statuses, strict=True):
        if status in ("diverged", "failed"):
            reason = trial.error_path.read_text("utf-8", "replace")
            yield "- " + _text(f"{trial.folder.parent.name}, seed {trial.seed}: {reason}")


def _markdown(summary: pd.DataFrame) -> str:
    hidden = ["measure"] if summary["diverged"].any() else ["measure", "diverged"]
    table = summary.drop(columns=hidden).rename(columns={"iqm": "interquartile mean"})
    rows = [table.columns, ["---"] * table.shape[1], *table.itertuples(index=False)]
    return "\n".join(f"| {' | '.join(map(_text, row))} |" for row in rows)


def _text(content: object) -> str:
    """The Markdown that shows `content` as it is."""
    text = html.escape(_MARKUP.sub(r"\\\g<0>", one_line(str(content))), quote=False)
    return text.replace("$", "&#36;").replace("~", "&#126;")  # Not every dialect has `\$`.
