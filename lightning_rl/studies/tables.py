"""A study's CSV files and its Markdown summary."""

import csv
import html
import io
import math
import re
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

from lightning_rl._utils import files
from lightning_rl._utils.spreadsheets import as_cell
from lightning_rl.studies import statistics
from lightning_rl.studies.labels import Label, one_line
from lightning_rl.studies.results import Results

_ESTIMATES = [f"{name}{end}" for name in ("mean", "iqm") for end in ("", "_low", "_high")]
_SLOPES = {
    "linear": "{y} against {x}",
    "log": "ln {y} against ln {x}",
    "inverse_sqrt": "{y} against 1/√{x}",
}
# An underscore inside a word and a bracket that starts no link are not markup.
_MARKUP = re.compile(r"[\\`*|#]|(?<![^\W_])_|_(?![^\W_])|\](?=[(\[:])")


def write_tables(results: Results, out: Path) -> str:
    """Returns the summary, for a terminal."""
    axes = results.study.axes
    tables = {
        "results.csv": ([*axes, "seed", "status", "measure", "value"], _result_rows(results)),
        "curves.csv": ([*axes, "seed", "scalar", "env_steps", "value"], _curve_rows(results)),
        "summary.csv": ([*axes, "measure", "trials", *_ESTIMATES], _summary_rows(results)),
    }
    if results.study.across:
        header = [*_other_axes(results), "measure", "trials", *_ESTIMATES[3:]]
        tables["across.csv"] = header, _pooled_rows(results)
    for name, (header, rows) in tables.items():
        text = io.StringIO()
        writer = csv.writer(text, lineterminator="\n")
        writer.writerows(map(_cell, row) for row in (header, *rows))
        files.write_text(text.getvalue(), out / name)
    summary = "\n".join(_summary_lines(results)) + "\n"
    files.write_text(f"{summary}\n![The study's figure](figure.png)\n", out / "summary.md")
    return html.unescape(re.sub(r"\\(.)", r"\1", summary))


def _cell(content: Any) -> Any:
    if not isinstance(content, str | Label):
        return "" if content != content else content
    return as_cell(one_line(str(content)))


def _text(content: object) -> str:
    """The Markdown that shows `content` as it is."""
    text = html.escape(_MARKUP.sub(r"\\\g<0>", one_line(str(content))), quote=False)
    return text.replace("$", "&#36;").replace("~", "&#126;")  # Not every dialect has `\$`.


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


def _other_axes(results: Results) -> list[str]:
    return [axis for axis in results.study.axes if axis != results.study.across]


def _pooled_rows(results: Results) -> Iterator[list[Any]]:
    for name in results.study.measures:
        for labels, trials, estimate in results.pooled(name):
            yield [*labels, name, trials, *estimate]


def _summary_lines(results: Results) -> Iterator[str]:
    study = results.study
    yield f"# {_text(study.title)}\n\nBrackets hold 95% bootstrap intervals over the seeds."
    for name in study.measures:
        yield f"\n## {_text(name)}\n"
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
        if study.across:
            yield f"\nAcross {_text(study.across)}:\n"
            pooled = ([*labels, *rest] for labels, *rest in results.pooled(name))
            yield from _markdown([*_other_axes(results), "trials", "interquartile mean"], pooled)
            empty = (point for point in study.points if not len(results.values(point, name)))
            for label in dict.fromkeys(str(point.labels[study.across]) for point in empty):
                yield "\n" + _text(f"A pool is empty because {label} has no value.")
        finished = sum(len(results.logged(point)) for point in study.points)
        if lacking := finished - sum(len(results.values(point, name)) for point in study.points):
            yield f"\n{lacking} finished trial(s) logged too few finite points for this measure."
        for label, points in results.series.items():
            if not math.isnan((slope := results.slope(points, name)).value):
                fitted = _SLOPES[study.x_scale].format(y=name, x=study.axes[0])
                yield "\n" + _text(f"Slope of {fitted}{f' ({label})' if label else ''}: {slope}")
    trials = (pair for point in study.points for pair in results.trials(point))
    left_out = [trial for trial, logged in trials if logged is None]
    failed = [trial for trial in left_out if trial.status == "failed"]
    if left_out:
        yield "\n## Trials that the statistics lack\n"
        yield f"{len(failed)} failed, and {len(left_out) - len(failed)} have not finished.\n"
    for trial in failed:
        reason = trial.error_path.read_text("utf-8", "replace")
        yield "- " + _text(f"{trial.folder.parent.name}, seed {trial.seed}: {reason}")


def _markdown(header: Sequence[str], rows: Iterable[Sequence[Any]]) -> Iterator[str]:
    for row in (header, ["---"] * len(header), *rows):
        yield "| " + " | ".join(map(_text, row)) + " |"
