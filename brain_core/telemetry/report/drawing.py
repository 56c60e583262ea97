"""Draw a chart as inline SVG.

No text from the user reaches matplotlib, which would read it as TeX and may lack its glyphs: titles
and legends are the page's job.
"""

from __future__ import annotations

import io
import math
import re
from collections.abc import Sequence
from typing import Any, NamedTuple

import matplotlib.style
import numpy as np
from matplotlib import ticker
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from numpy.typing import ArrayLike

from brain_core.telemetry.report.charts import Chart, Curve, color
from brain_core.telemetry.report.runs import Run, Series


class Mark(NamedTuple):
    label: str
    glyph: str  # The marker's likeness, for the legend.
    marker: str
    color: str
    rule: str | None = None  # The line style, for events that also get a vertical line.


MARKS = {
    "overflow": Mark("fp16 back-off", "●", "o", "#8a94a3"),
    "resume": Mark("resume", "▶", ">", "#8a94a3", ":"),
    "skip": Mark("skipped step", "▼", "v", "#e8960c"),
    "rollback": Mark("rolled back", "◀", "<", "#9160e0"),
    "alarm": Mark("alarm", "◆", "D", "#e03e3e", "-"),
    "nonfinite": Mark("not finite", "✖", "X", "#e03e3e"),
}
_INK = "#7b8594"
_THEME: dict[Any, Any] = {
    "svg.fonttype": "none",
    "font.size": 9,
    "path.simplify": False,
    "axes.grid": True,
    "axes.axisbelow": True,
    "axes.edgecolor": _INK,
    "axes.linewidth": 0.6,
    "grid.color": _INK,
    "grid.alpha": 0.18,
    "grid.linewidth": 0.6,
    **{f"axes.spines.{side}": False for side in ("left", "top", "right")},
    **{f"{axis}tick.color": _INK for axis in "xy"},
    **{f"{axis}tick.{which}.size": 0 for axis in "xy" for which in ("major", "minor")},
}
_STYLES: dict[str, dict[str, Any]] = {
    "line": {"linewidth": 1.3},
    "faint": {"linewidth": 0.9, "alpha": 0.45},
    "dashed": {"linewidth": 1.0, "linestyle": (0, (5, 3))},
    "dots": {"linewidth": 1.0, "linestyle": ":", "marker": "o", "markersize": 4},
    "star": {"linewidth": 0, "marker": "*", "markersize": 10},
}
_MOST_RULES = 20  # More vertical lines would hide the curves.
_LARGEST = 1e100  # Near the largest float, matplotlib's own arithmetic overflows.


def draw(chart: Chart, runs: Sequence[Run], columns: int) -> tuple[str, list[Mark]]:
    """The SVG of `chart`, resolved into at most `columns` along the steps, and the marks that it shows."""
    # The salt keeps one chart's ids apart from the next one's, and the same from call to call.
    theme = {**_THEME, "svg.hashsalt": ascii(chart.title)}
    with matplotlib.style.context(["default", theme]):
        width, height = (11.4, 2.9) if chart.wide else (3.6, 1.8)
        top = 0.12 + 0.11 * min(len(runs), 6)
        figure = Figure(figsize=(width, height + top))
        box = (0.6 / width, 0.25 / (height + top), 1 - 0.8 / width, (height - 0.25) / (height + top))
        axes = figure.add_axes(box)
        last = max(1, *(run.last_step for run in runs))
        axes.set_xlim(0, last * (1.008 if chart.wide else 1.025))
        axes.xaxis.set_major_locator(ticker.MaxNLocator(10 if chart.wide else 5, steps=[1, 2, 5], integer=True))
        _set_scale(axes, chart)
        for curve in chart.curves:
            _draw_curve(axes, curve, last / columns)
        if chart.scale == "zero" and axes.get_yscale() == "linear" and axes.dataLim.ymin >= 0:
            axes.set_ylim(0, axes.dataLim.ymax * 1.08 or 1)
        marks = _draw_marks(axes, chart, runs, last / min(columns, 12 * width), lane=(top - 0.06) / height)
        for axis in (axes.xaxis, axes.yaxis):
            axis.set_major_formatter(_tick_label)
            axis.set_minor_locator(ticker.NullLocator())
        if chart.scale == "log2" and axes.get_yscale() == "log":
            axes.yaxis.set_major_formatter(_power_of_two)
        svg = io.StringIO()
        metadata = dict.fromkeys(("Creator", "Date", "Format", "Type"))
        figure.savefig(svg, format="svg", transparent=True, metadata=metadata)
    return _inline(svg.getvalue()), marks


def _set_scale(axes: Axes, chart: Chart) -> None:
    """Go logarithmic where one spike would flatten all the rest."""
    values = np.concatenate([curve.series.finite().values for curve in chart.curves])
    sizes = np.abs(values[values != 0]).clip(1 / _LARGEST, _LARGEST)
    axes.yaxis.set_major_locator(ticker.MaxNLocator(5, steps=[1, 2, 5]))
    if not sizes.size:
        return
    positive = values.min() > 0
    typical = float(np.median(sizes[:: 1 + sizes.size // 10_000]))
    if positive and chart.scale == "log2":
        axes.set_yscale("log", base=2)
        axes.yaxis.set_major_locator(ticker.LogLocator(base=2, numticks=7))
        axes.set_ylim(sizes.min() / 2.2, sizes.max() * 2.2)
    elif positive and chart.scale == "auto" and sizes.max() > 20 * sizes.min():
        axes.set_yscale("log")
        subs = (1, 2, 5) if sizes.max() < 300 * sizes.min() else (1,)
        axes.yaxis.set_major_locator(ticker.LogLocator(subs=subs, numticks=8))
    elif chart.scale == "auto" and sizes.max() > 100 * typical:
        axes.set_yscale("symlog", linthresh=10 ** np.ceil(np.log10(typical)))
        axes.yaxis.get_major_locator().set_params(numticks=7)  # type: ignore[call-arg]


def _draw_curve(axes: Axes, curve: Curve, column: float) -> None:
    steps, values = curve.series.finite()
    series = Series(steps, values.clip(-_LARGEST, _LARGEST))
    style = {**_STYLES[curve.style], "color": curve.color}
    if steps.size > 60 and curve.style == "dots":
        style["marker"] = None
    if steps.size == 1:
        style.setdefault("marker", "o")
    if not steps.size or steps.size <= 2 * (steps[-1] / column + 1):
        axes.plot(*series, **style)
        return
    mean, extremes = thin(series, column)
    axes.plot(*extremes, **_STYLES["faint"], color=curve.color)
    if curve.style != "faint":
        axes.plot(*mean, **style)


def thin(series: Series, column: float) -> tuple[Series, Series]:
    """For each `column` steps: their mean, and their lowest and highest value, so that no spike is lost."""
    steps, values = series
    starts = np.unique(np.searchsorted(steps, np.arange(steps[0], steps[-1] + column, column)))
    starts = starts[starts < steps.size]
    counts = np.diff(starts, append=steps.size)
    middles = np.add.reduceat(steps, starts) / counts
    extremes = np.stack([np.minimum.reduceat(values, starts), np.maximum.reduceat(values, starts)], axis=1)
    return Series(middles, np.add.reduceat(values, starts) / counts), Series(middles.repeat(2), extremes.ravel())


def _draw_marks(axes: Axes, chart: Chart, runs: Sequence[Run], column: float, lane: float) -> list[Mark]:
    """Put each run's events in a lane above the curves, at most one of a kind to a column."""
    shown: dict[Mark, None] = {}
    edge: dict[str, Any] = {"transform": axes.get_xaxis_transform(), "clip_on": False}

    def place(mark: Mark, steps: ArrayLike, height: float, ink: str) -> None:
        at = np.asarray(steps, np.float64)
        at = at[np.unique(at // column, return_index=True)[1]]
        if at.size:
            shown[mark] = None
            axes.plot(at, np.full_like(at, height), mark.marker, color=ink, ms=5.5, markeredgewidth=0, **edge)
        if mark.rule and 0 < at.size <= _MOST_RULES:
            axes.vlines(at, 0, 1, colors=ink, linestyle=mark.rule, linewidth=0.8, alpha=0.6, **edge)

    for index, run in enumerate(runs):
        for kind in chart.marks:
            ink = MARKS[kind].color if len(runs) == 1 else color(index)
            steps = run.events.steps.get(kind, [])
            if kind == "rollback":
                # Its own step has the alarm's mark. Shade what was undone, and mark where that began.
                undone = [event for event in run.events.kept() if event.kind == kind]
                steps = [event.fields.get("to_step", event.step) for event in undone]
                for start, event in zip(steps, undone, strict=True):
                    axes.axvspan(start, event.step, color=ink, alpha=0.12, linewidth=0)
            place(MARKS[kind], steps, 1 + lane * (1 - (index + 0.5) / len(runs)), ink)
    for curve in chart.curves:
        ink = MARKS["nonfinite"].color if len(runs) == 1 else curve.color
        place(MARKS["nonfinite"], curve.series.steps[~np.isfinite(curve.series.values)], 0.97, ink)
    return list(shown)


def _tick_label(value: float, position: float) -> str:
    for suffix, size in (("T", 1e12), ("G", 1e9), ("M", 1e6), ("k", 1e3)):
        if size <= abs(value) < 1000 * size:
            return f"{value / size:g}{suffix}"
    if 1e-4 <= abs(value) < 1000 or value == 0:
        return f"{value:g}"
    return re.sub(r"\.?0*e\+?(-?)0*", r"e\1", f"{value:.3e}")


def _power_of_two(value: float, position: float) -> str:
    return "2" + str(round(math.log2(value))).translate(str.maketrans("-0123456789", "⁻⁰¹²³⁴⁵⁶⁷⁸⁹"))


def _inline(svg: str) -> str:
    """Keep the ``<svg>`` element, less what only makes it longer: group ids, indents and hair-fine digits."""
    svg = svg[svg.index("<svg") :]
    svg = re.sub(r'<g id="[^"]*"', "<g", re.sub(r"\s+", " ", svg))
    return re.sub(r' d="[^"]*"', lambda path: re.sub(r"(\.\d\d)\d+", r"\1", path[0]), svg)
