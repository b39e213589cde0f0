"""A study's figure: a panel for each learning curve, and one for each measure."""

import functools
import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter, LogLocator, NullFormatter, StrMethodFormatter

from lightning_rl._utils import files
from lightning_rl.studies import statistics
from lightning_rl.studies.fonts import fonts_for
from lightning_rl.studies.results import Results, describe, short
from lightning_rl.types import Array

# Okabe and Ito's colours, which colour-blind readers can tell apart.
_COLOURS = ["#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000", "#888888"]
_STYLE: Any = {
    "font.size": 9,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.grid": True,
    "grid.alpha": 0.25,
    "legend.frameon": False,
    "legend.fontsize": 8,
    "pdf.fonttype": 42,
    "text.parse_math": False,
    "text.usetex": False,
}
_FORMATS: dict[str, Any] = {"png": {"dpi": 160}, "pdf": {"metadata": {"CreationDate": None}}}
_TIGHT_LEGEND: Any = {"columnspacing": 1, "handlelength": 1.2, "borderaxespad": 0}
_LEGEND_WIDTH_IN_LETTERS = 52
_DASHES = ["-", "--", ":"]
_MOST_LEGEND_ENTRIES = len(_COLOURS) * len(_DASHES)  # Past these, lines look alike.
_MOST_CURVE_POINTS = 100
_FEWEST_SEEDS_FOR_A_BAND = 4
_RANGE_THAT_WANTS_A_LOG_SCALE = 30


def write_figure(results: Results, out: Path) -> None:
    study = results.study
    panels = [(_curves, name) for name in study.curves] + [(_measure, m) for m in study.measures]
    columns = min(3, len(panels))
    rows = math.ceil(len(panels) / columns)
    labels = {str(label) for point in study.points for label in point.labels.values()}
    words = "".join([study.title, *study.axes, *study.curves, *study.measures, *labels])
    with matplotlib.rc_context(_STYLE), fonts_for(words):
        figure = Figure(figsize=(max(4.8, 3.7 * columns), 3.2 * rows), layout="constrained")
        figure.suptitle(study.title, fontsize=10)
        for place, (draw, name) in enumerate(panels, 1):
            draw(figure.add_subplot(rows, columns, place), results, name)
        for kind, options in _FORMATS.items():
            save = functools.partial(figure.savefig, format=kind, **options)
            files.write_whole(save, out / f"figure.{kind}")


def _curves(axes: Axes, results: Results, scalar: str) -> None:
    lows, means = [], []
    entries: list[tuple[Any, str]] = []
    for index, point in enumerate(results.study.points):
        curves = [np.array(s[scalar]).T for s in results.logged(point) if s.get(scalar)]
        if not curves:
            continue
        steps, values = _on_common_steps(curves)
        mean, low, high = np.array([statistics.mean(column) for column in values.T]).T
        round_of_colours, place = divmod(index, len(_COLOURS))
        colour, dashes = _COLOURS[place], _DASHES[round_of_colours % len(_DASHES)]
        (line,) = axes.plot(steps, mean, dashes, color=colour, marker="." * (len(steps) < 25))
        entries.append((line, describe(point, results.study.axes)))
        if len(curves) < _FEWEST_SEEDS_FOR_A_BAND:
            axes.plot(steps, values.T, color=colour, alpha=0.4, linewidth=0.7)
        else:
            axes.fill_between(steps, low, high, color=colour, alpha=0.15, linewidth=0)
        lows.append(values.min())
        means += mean.tolist()
    is_error = "error" in scalar and lows and min(lows) > 0
    if is_error and max(means) > _RANGE_THAT_WANTS_A_LOG_SCALE * min(means):
        _log_y(axes)
    axes.set(xlabel="env steps", ylabel=scalar)
    axes.xaxis.set_major_formatter(EngFormatter(sep=""))
    if results.study.axes and lows:
        longest = max(len(label) for _, label in entries)
        columns = max(1, _LEGEND_WIDTH_IN_LETTERS // (longest + 5))
        above = {"loc": "lower center", "bbox_to_anchor": (0.5, 1), "ncols": columns}
        _legend(axes, entries, **above, **_TIGHT_LEGEND)


def _legend(axes: Axes, entries: Sequence[tuple[Any, str]], **options: Any) -> None:
    if 0 < len(entries) <= _MOST_LEGEND_ENTRIES:
        # Labelled afterwards, as Matplotlib drops an entry that starts with an underscore.
        legend = axes.legend([drawn for drawn, _ in entries], ["-"] * len(entries), **options)
        for text, (_, label) in zip(legend.get_texts(), entries, strict=True):
            text.set_text(label)


def _on_common_steps(curves: Sequence[Array]) -> tuple[Array, Array]:
    """Each seed's curve, over the stretch that all of them cover."""
    first, last = max(x[0] for x, _ in curves), min(x[-1] for x, _ in curves)
    steps = np.unique(np.concatenate([x for x, _ in curves]))
    steps = steps[(steps >= min(first, last)) & (steps <= last)]
    if len(steps) > _MOST_CURVE_POINTS:
        steps = np.linspace(first, last, _MOST_CURVE_POINTS)
    return steps, np.array([np.interp(steps, x, y) for x, y in curves])


def _measure(axes: Axes, results: Results, name: str) -> None:
    study, series = results.study, results.series
    entries = []
    for index, (label, points) in enumerate(series.items()):
        colour, numbers = _COLOURS[index % len(_COLOURS)], results.x(points)
        x = np.arange(len(points)) + 0.1 * index if numbers is None else numbers
        samples = [results.values(point, name) for point in points]
        mean, low, high = np.array([statistics.mean(sample) for sample in samples]).T
        for place, sample in zip(x, samples, strict=True):
            axes.plot(np.full(len(sample), place), sample, ".", color=colour, alpha=0.2, ms=4)
        slope = None if study.x_scale == "linear" else results.slope(points, name)
        if slope is not None and not math.isnan(slope.value):
            label = f"{label}{': ' * bool(label)}slope {slope}"
            _fitted_line(axes, x, mean, slope.value, colour, is_log=study.x_scale == "log")
        is_joined = numbers is not None and study.x_scale == "linear"
        errors = np.nan_to_num([mean - low, high - mean]).clip(0)
        style = "o-" if is_joined else "o"
        bars = axes.errorbar(x, mean, errors, fmt=style, color=colour, capsize=3, ms=4)
        entries += [(bars, label)] if label else []
    title = short(study.axes[0]) if study.axes and study.axes[0] != "variant" else ""
    labels = [str(label) for label in results.first_labels(points)]
    is_usual = labels == [str(label.value) for label in results.first_labels(points)]
    if numbers is None:
        slant: Any = {"rotation": 30, "ha": "right"} if len("".join(labels)) > 32 else {}
        axes.set_xticks(range(len(labels)), labels, **slant)
        axes.set_xlim(-0.5, len(labels) - 0.5)
    elif study.x_scale == "log":
        axes.set_xscale("log")
        axes.set_xticks(x, [f"{number:,.10g}" for number in x] if is_usual else labels)
        axes.set_xticks([], minor=True)
        if all((results.values(point, name) > 0).all() for point in study.points):
            _log_y(axes)
    elif study.x_scale == "inverse_sqrt":
        title = f"1/√{title}"
        axes.locator_params(axis="x", nbins=4)  # Such numbers have many digits.
    elif not is_usual:  # Such as 010 or 1.10
        axes.set_xticks(x, labels)
    axes.set(xlabel=title, ylabel=short(name))
    _legend(axes, entries)


def _fitted_line(
    axes: Axes, x: Array, y: Array, slope: float, colour: str, *, is_log: bool
) -> None:
    u, v = (np.log(x), np.log(y)) if is_log else (x, y)
    fitted = v.mean() + slope * (u - u.mean())
    axes.plot(x, np.exp(fitted) if is_log else fitted, color=colour, linewidth=1, alpha=0.7)


def _log_y(axes: Axes) -> None:
    axes.set_yscale("log")
    low, high = axes.get_ylim()
    coarse = (1, 2, 5) if high < 200 * low else (1,)
    steps = (1, 1.5, 2, 3, 4, 5, 6, 8) if high < 4 * low else coarse
    axes.yaxis.set_major_locator(LogLocator(subs=steps))
    axes.yaxis.set_major_formatter(StrMethodFormatter("{x:g}"))
    axes.yaxis.set_minor_formatter(NullFormatter())
