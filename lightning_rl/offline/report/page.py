"""The page and its plots. The template escapes all text, and a plot is an image."""

import base64
import io
import warnings
from collections.abc import Mapping

import jinja2
import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter

from lightning_rl.offline.estimates import NOT_COVERED, Appraisal
from lightning_rl.offline.findings import OVERLAP_BANDS, Interval, written
from lightning_rl.offline.log import Log
from lightning_rl.offline.report.explanation import Explanation
from lightning_rl.types import Array

_OURS, _LOGGED, _OTHER = "#1f63c4", "#8a8f98", "#444b55"
_MOST_ACTIONS, _LONGEST_LABEL = 12, 32


def page_of(log: Log, found: Appraisal, explanation: Explanation, gamma: float) -> str:
    loader = jinja2.PackageLoader(__package__, ".")
    templates = jinja2.Environment(loader=loader, autoescape=True, undefined=jinja2.StrictUndefined)
    templates.filters["number"] = written
    templates.filters["percent"] = "{:.0%}".format
    values = {"The logged decisions": found.policy.logged}
    values = values if found.doubts else {"The policy": found.policy.value, **values}
    values |= {f"Always {name}": c.value for name, c in found.constants.items() if not c.doubts()}
    logged = np.bincount(log.column("action"), minlength=len(log.labels)) / len(log)
    shown = np.sort(np.argsort(-(logged + explanation.mix), kind="stable")[:_MOST_ACTIONS])
    style = {"svg.fonttype": "none", "svg.hashsalt": "", "text.parse_math": False}
    # The browser draws the letters, so it does not matter which of them Matplotlib's font lacks.
    with matplotlib.rc_context(style), warnings.catch_warnings(action="ignore"):  # type: ignore[arg-type]
        plots = {
            "values": _values(values),
            "mix": _mix([log.labels[n] for n in shown], explanation.mix[shown], logged[shown]),
        }
    return templates.get_template("report.html").render(
        log=log,
        found=found,
        explanation=explanation,
        gamma=gamma,
        plots=plots,
        untold=[name for name, each in found.constants.items() if each.doubts()],
        overlap=zip(OVERLAP_BANDS, OVERLAP_BANDS[1:], found.policy.overlap, strict=False),
        reading=log.summary(log.name).splitlines(),
        not_covered=NOT_COVERED,
    )


def _values(values: Mapping[str, Interval]) -> str:
    axes = _axes(list(values))
    for row, (name, (mean, low, high)) in enumerate(values.items()):
        colour = {"The policy": _OURS, "The logged decisions": _LOGGED}.get(name, _OTHER)
        axes.plot([low, high], [row, row], color=colour, linewidth=2.5)
        axes.plot(mean, row, "o", color=colour, markersize=7)
    axes.axvline(values["The logged decisions"].mean, color=_LOGGED, linestyle=":")
    axes.set_xlabel("Mean return of an episode")
    return _as_url(axes)


def _mix(labels: list[object], policy: Array, logged: Array) -> str:
    axes, rows = _axes(labels), np.arange(len(labels))
    axes.barh(rows - 0.18, policy, 0.36, color=_OURS, label="The policy")
    axes.barh(rows + 0.18, logged, 0.36, color=_LOGGED, label="The logged decisions")
    axes.xaxis.set_major_formatter(PercentFormatter(1))
    axes.legend(frameon=False, loc="lower left", bbox_to_anchor=(0, 1), ncols=2)
    return _as_url(axes)


def _axes(labels: list[object]) -> Axes:
    axes = Figure((7.5, 0.9 + 0.36 * len(labels)), layout="constrained").subplots()
    texts = ["".join(filter(str.isprintable, str(label))) for label in labels]
    short = [text if len(text) <= _LONGEST_LABEL else f"{text[:_LONGEST_LABEL]}…" for text in texts]
    axes.set_yticks(range(len(labels)), short)
    axes.set_ylim(len(labels) - 0.5, -0.5)
    axes.spines[["top", "right", "left"]].set_visible(False)
    axes.tick_params(left=False)
    return axes


def _as_url(axes: Axes) -> str:
    axes.figure.savefig(image := io.BytesIO(), format="svg", metadata={"Date": None})  # type: ignore[union-attr]
    return f"data:image/svg+xml;base64,{base64.b64encode(image.getvalue()).decode()}"
