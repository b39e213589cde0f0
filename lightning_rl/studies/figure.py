"""A study's figure: a panel for each learning curve, and one for each measure."""

import functools
import math
from pathlib import Path
from typing import Any

import matplotlib
import numpy as np
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.font_manager import get_font_names
from matplotlib.ticker import EngFormatter, LogLocator

from lightning_rl._utils import files
from lightning_rl.studies import statistics
from lightning_rl.studies.report import Results, describe, groups, one_line, samples, short

_COLOURS = matplotlib.color_sequences["petroff10"][:8]  # Colour-blind readers can tell them apart.
_DASHES = ["-", "--", ":"]
_FONTS = ["DejaVu Sans", "Noto Sans CJK SC", "Microsoft YaHei", "Malgun Gothic", "Arial Unicode MS"]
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
_MOST_CURVE_POINTS = 100
_RANGE_THAT_WANTS_A_LOG_SCALE = 30


def write_figure(results: Results, out: Path) -> None:
    study = results.study
    panels = [(_curves, name) for name in study.curves] + [(_measure, m) for m in study.measures]
    columns = min(3, len(panels))
    rows = math.ceil(len(panels) / columns)
    fonts = [name for name in _FONTS if name in get_font_names()]
    with matplotlib.rc_context(_STYLE | {"font.family": fonts}):
        figure = Figure(figsize=(max(4.8, 3.7 * columns), 3.2 * rows), layout="constrained")
        figure.suptitle(study.title, fontsize=10)
        for place, (draw, name) in enumerate(panels, 1):
            draw(figure.add_subplot(rows, columns, place), results, name)
        for kind, options in _FORMATS.items():
            save = functools.partial(figure.savefig, format=kind, **options)
            files.write_whole(save, out / f"figure.{kind}")


def _curves(axes: Axes, results: Results, scalar: str) -> None:
    """The mean and its band, or else each seed. With a diverged trial there is no mean to show."""
    logged, keys = results.curves[results.curves["scalar"] == scalar], results.study.axes
    curves = {str(labels): rows for labels, rows in groups(logged, keys) if len(rows)}
    legend: list[tuple[Artist, str]] = []
    for index, (labels, trials) in enumerate(groups(results.values, keys)):
        if (rows := curves.get(str(labels))) is None:
            continue
        seeds = rows.pivot(index="env_steps", columns="seed", values="value")
        seeds = seeds.interpolate("index", limit_area="inside").dropna()
        seeds = seeds[:: 1 + len(seeds) // _MOST_CURVE_POINTS]
        bands = np.reshape([statistics.mean(each) for each in seeds.to_numpy()], (-1, 3))
        diverged = trials["seed"][trials["status"] == "diverged"].nunique()
        mean, low, high = bands.T * (math.nan if diverged else 1)
        colour, dashes = _COLOURS[index % len(_COLOURS)], _DASHES[index // len(_COLOURS) % 3]
        (line,) = axes.plot(seeds.index, mean, dashes, color=colour, marker="." * (len(seeds) < 25))
        axes.fill_between(seeds.index, low, high, color=colour, alpha=0.15, linewidth=0)
        if np.isnan(low).all():
            axes.plot(seeds.index, seeds.to_numpy(), color=colour, alpha=0.4, linewidth=0.7)
        legend.append((line, describe(labels) + f" ({diverged} diverged)" * bool(diverged)))
    lowest, highest = logged["value"].min(), logged["value"].max()
    if "error" in scalar and 0 < _RANGE_THAT_WANTS_A_LOG_SCALE * lowest < highest:
        _log_y(axes)
        axes.set_ylim(lowest / 1.5, highest * 1.5)  # A band may reach below 0.
    axes.set(xlabel="env steps", ylabel=scalar)
    axes.xaxis.set_major_formatter(EngFormatter(sep=""))
    _legend(axes, legend)


def _measure(axes: Axes, results: Results, name: str) -> None:
    """Against the first axis, with a series for each point of the others."""
    study, trials, numbers = results.study, results.of(name), results.x()
    first = study.axes[:1]
    ticks = [one_line("".join(labels.values())) for labels, _ in groups(trials, first)]
    is_log = numbers is not None and study.x_scale == "log"
    legend: list[tuple[Artist, str]] = []
    for index, (labels, series) in enumerate(groups(trials, study.axes[1:])):
        colour, label, parts = (
            _COLOURS[index % len(_COLOURS)],
            describe(labels),
            samples(series, first),
        )
        x = np.arange(len(parts)) + 0.1 * index if numbers is None else numbers
        mean, low, high = np.array([results.mean(name, part) for part in parts]).T
        is_joined = numbers is not None and study.x_scale == "linear"
        (line,) = axes.plot(x, mean, "o-" if is_joined else "o", color=colour, ms=4)
        axes.vlines(x, low, high, color=colour)
        axes.update_datalim(np.column_stack([x, x]), updatey=False)  # Also points with no value
        for place, part in zip(x, parts, strict=True):
            axes.plot(np.full(len(part), place), part, ".", color=colour, alpha=0.3, ms=4)
            if diverged := np.isinf(part).sum():
                note: Any = {"transform": axes.get_xaxis_transform(), "rotation": 90, "va": "top"}
                axes.text(place, 0.98, f"{diverged} diverged", color=colour, ha="right", **note)
        if study.x_scale != "linear" and not math.isnan((slope := results.slope(series)).value):
            label = f"{label}{': ' * bool(label)}slope {slope}"
            u, v = (np.log(x), np.log(mean)) if is_log else (x, mean)
            fitted = v.mean() + slope.value * (u - u.mean())
            axes.plot(x, np.exp(fitted) if is_log else fitted, color=colour, lw=1, alpha=0.7)
        legend.append((line, label))
    title = short(first[0]) if first and first != ["variant"] else ""
    if is_log:
        axes.set_xscale("log")
        axes.set_xticks([], minor=True)
        if 0 < trials["value"].min() < math.inf:
            _log_y(axes)
    if numbers is None:
        slant: Any = {"rotation": 30, "ha": "right"} if len("".join(ticks)) > 32 else {}
        axes.set_xticks(range(len(ticks)), ticks, **slant)
        axes.set_xlim(-0.5, len(ticks) - 0.5)
    elif study.x_scale == "inverse_sqrt":
        title = f"1/√{title}"
        axes.locator_params(axis="x", nbins=4)  # Such numbers have many digits.
    elif is_log or first == ["variant"]:
        axes.set_xticks(numbers, ticks)
    axes.set(xlabel=title, ylabel=short(name))
    _legend(axes, legend)


def _legend(axes: Axes, entries: list[tuple[Artist, str]]) -> None:
    entries = [(line, label) for line, label in entries if label]
    if 0 < len(entries) <= len(_COLOURS) * len(_DASHES):  # Past these, lines look alike.
        lines, labels = zip(*entries, strict=True)
        columns = max(1, 52 // (max(map(len, labels)) + 8))
        axes.legend(lines, labels, loc="lower center", bbox_to_anchor=(0.5, 1), ncols=columns)


def _log_y(axes: Axes) -> None:
    """With plain numbers, as the usual ones are mathtext."""
    axes.set_yscale("log")
    axes.yaxis.set_major_formatter("{x:g}")
    axes.yaxis.set_minor_formatter("")
    low, high = axes.get_ylim()
    axes.yaxis.set_major_locator(LogLocator(subs=(1, 2, 5) if high < 200 * low else (1,)))
