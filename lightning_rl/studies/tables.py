"""A study's CSV files and its Markdown summary."""

import csv
import io
import math
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

from lightning_rl._base import files
from lightning_rl.studies import statistics
from lightning_rl.studies.results import Results

_ESTIMATES = [f"{name}{end}" for name in ("mean", "iqm") for end in ("", "_low", "_high")]
_SLOPES = {
    "linear": "{y} against {x}",
    "log": "ln {y} against ln {x}",
    "inverse_sqrt": "{y} against 1/√{x}",
}


def write_tables(results: Results, out: Path) -> str:
    """Returns the summary."""
    axes = results.study.axes
    tables = {
        "results.csv": ([*axes, "seed", "status", "measure", "value"], _result_rows(results)),
        "curves.csv": ([*axes, "seed", "scalar", "env_steps", "value"], _curve_rows(results)),
        "summary.csv": ([*axes, "measure", "trials", *_ESTIMATES], _summary_rows(results)),
    }
    for name, (header, rows) in tables.items():
        text = io.StringIO()
        writer = csv.writer(text, lineterminator="\n")
        writer.writerow(header)
        writer.writerows(["" if cell != cell else cell for cell in row] for row in rows)
        files.write_text(text.getvalue(), out / name)
    summary = "\n".join(_summary_lines(results)) + "\n"
    files.write_text(f"{summary}\n![The study's figure](figure.png)\n", out / "summary.md")
    return summary


def _result_rows(results: Results) -> Iterator[list[Any]]:
    for point in results.study.points:
        for trial, scalars in results.trials(point):
            status = trial.status
            for name, measure in results.study.measures.items():
                yield [*point.labels.values(), trial.seed, status, name, measure.of(scalars or {})]


def _curve_rows(results: Results) -> Iterator[list[Any]]:
    for point in results.study.points:
        for trial, scalars in results.trials(point):
            for name in results.study.curves:
                for step, value in (scalars or {}).get(name, ()):
                    yield [*point.labels.values(), trial.seed, name, step, value]


def _summary_rows(results: Results) -> Iterator[list[Any]]:
    for name in results.study.measures:
        for point in results.study.points:
            values = results.values(point, name)
            estimates = [*statistics.mean(values), *statistics.interquartile_mean(values)]
            yield [*point.labels.values(), name, len(values), *estimates]


def _summary_lines(results: Results) -> Iterator[str]:
    study = results.study
    yield f"# {study.title}\n\nBrackets hold 95% bootstrap intervals over the seeds."
    for name in study.measures:
        yield f"\n## {name}\n"
        rows = [
            [
                *point.labels.values(),
                f"{len(values := results.values(point, name))} of {len(study.seeds)}",
                statistics.mean(values),
                statistics.interquartile_mean(values),
            ]
            for point in study.points
        ]
        yield from _markdown([*study.axes, "trials", "mean", "interquartile mean"], rows)
        finished = sum(len(results.logged(point)) for point in study.points)
        if lacking := finished - sum(len(results.values(point, name)) for point in study.points):
            yield f"\n{lacking} finished trial(s) logged too few finite points for this measure."
        for label, points in results.series.items():
            if not math.isnan((slope := results.slope(points, name)).value):
                fitted = _SLOPES[study.x_scale].format(y=name, x=study.axes[0])
                yield f"\nSlope of {fitted}{f' ({label})' if label else ''}: {slope}"
    trials = (pair for point in study.points for pair in results.trials(point))
    left_out = [trial for trial, logged in trials if logged is None]
    failed = [trial for trial in left_out if trial.status == "failed"]
    if left_out:
        yield "\n## Trials that the statistics lack\n"
        yield f"{len(failed)} failed, and {len(left_out) - len(failed)} have not finished.\n"
    for trial in failed:
        reason = trial.error_path.read_text("utf-8")
        yield f"- {trial.point.folder_name}, seed {trial.seed}: {reason}"


def _markdown(header: Sequence[str], rows: Iterable[Sequence[Any]]) -> Iterator[str]:
    for row in (header, ["---"] * len(header), *rows):
        yield "| " + " | ".join(str(cell).replace("|", "\\|") for cell in row) + " |"
