"""Which charts a report has, and which curves each of them shows."""

from __future__ import annotations

import colorsys
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np

from brain_core.telemetry.report.runs import Run, Series

Style = Literal["line", "faint", "dashed", "dots", "star"]

_COLORS = ("#2f7ed8", "#e8731a", "#1fa67a", "#b45fd0", "#c9a400", "#e0559b", "#19a9c4", "#9c7153")
_MOST_OTHER_CHARTS = 18
# Monitors write hundreds of names. Those with one such prefix share a chart.
_FAMILY = re.compile(r"time/|params/[^/]+/")
_NOT_CHARTED = {"step", "time", "epoch", "train/stage_loss", "train/nonfinite_steps", "train/skipped_steps"}


@dataclass(frozen=True)
class Curve:
    series: Series
    label: str
    color: str
    style: Style


@dataclass(frozen=True)
class Chart:
    title: str
    curves: list[Curve]
    scale: Literal["auto", "zero", "log2"] = "auto"  # "zero": linear, with zero in view.
    marks: tuple[str, ...] = ("resume", "rollback", "alarm")
    wide: bool = False


def color(index: int) -> str:
    """Colours that can be told apart, on a light page and on a dark one."""
    if index < len(_COLORS):
        return _COLORS[index]
    return "#" + "".join(f"{round(255 * part):02x}" for part in colorsys.hls_to_rgb(index * 0.382 % 1, 0.5, 0.5))


def plan_charts(runs: Sequence[Run]) -> tuple[list[Chart], list[Chart], list[str]]:
    """The standard charts, charts for the other metrics, and the names that there was no room for."""
    left = {name for run in runs for name in run.series} - _NOT_CHARTED
    sets = {stage: sorted({each for run in runs for each in run.set_names(stage)}) for stage in ("valid", "test")}
    prefixes = [re.escape(f"{stage}/{each}/") for stage, own in sets.items() for each in own]

    def curves(name: str, label: str = "", style: Style = "line", shade: int = 0) -> list[Curve]:
        # In an overlay, colour tells runs apart. With one run it is free to tell metrics apart.
        left.discard(name)
        return [
            Curve(run.series[name], label, color(index if len(runs) > 1 else shade), style)
            for index, run in enumerate(runs)
            if name in run.series
        ]

    def by_stage(name: str) -> list[Curve]:
        training = curves(f"train/{name}", "training")
        test = curves(f"test/{name}", "test", "star", 3)
        numbered = {index: each for run in runs for index, each in run.numbered(f"test/{name}").items()}
        for index, each in numbered.items():
            test += curves(each, f"test {index}", "star", 3 + index)
        for shade, each in enumerate(sets["test"], 4):
            test += curves(f"test/{each}/{name}", f"test {each}", "star", shade)
        named = [f"valid/{each}/{name}" for each in sets["valid"]]
        if any(f"valid/{name}" in run.series and not any(_repeats(run, name, each) for each in named) for run in runs):
            validation = curves(f"valid/{name}", "validation", "dots", 2)
        else:
            left.discard(f"valid/{name}")
            validation = []
        for shade, (each, key) in enumerate(zip(sets["valid"], named, strict=True)):
            validation += curves(key, f"validation {each}", "dots", 1 + shade)
        return training + validation + test

    norms = curves("train/grad_norm_max", "largest applied", "faint") + curves("train/grad_norm", "mean")
    norms += curves("train/clip_level", "clip level", "dashed", 2)
    rates = curves("train/lr")
    for shade, name in enumerate(sorted(name for name in left if name.startswith("train/lr/"))):
        rates += curves(name, name.removeprefix("train/lr/") if len(runs) == 1 else "", shade=shade)
    if all(_same(run, "train/units_per_second", "train/examples_per_second") for run in runs):
        left.discard("train/units_per_second")
        units = []
    else:
        units = curves("train/units_per_second")
    trouble = ("resume", "skip", "rollback", "alarm")
    standard = [
        Chart("Loss", by_stage("loss"), marks=trouble, wide=True),
        Chart("Gradient norm, before clipping", norms, marks=trouble, wide=True),
        Chart("Learning rate", rates, "zero"),
        Chart("Loss scale", curves("train/loss_scale"), "log2", marks=("overflow", *trouble)),
        Chart("Examples a second", curves("train/examples_per_second"), "zero"),
        Chart("Batch-weight units a second", units, "zero"),
        Chart("Share of steps clipped", curves("train/clipped_share"), "zero"),
        Chart("Seconds a step", curves("train/step_time"), "zero"),
        Chart("Peak memory, MiB", curves("train/peak_memory_mb"), "zero"),
    ]
    families: dict[str, list[str]] = {}
    for name in sorted(left):
        if family := _FAMILY.match(name):
            families.setdefault(family[0], []).append(name)
            left.discard(name)
    prefix_or_number = re.compile(f"^({'|'.join([*prefixes, 'train/', 'valid/', 'test/'])})|(?<=/)eval_\\d+/")
    names = sorted({prefix_or_number.sub("", name) for name in left})
    others = [
        Chart(name, (curves(name) if name in left else []) + by_stage(name)) for name in names[:_MOST_OTHER_CHARTS]
    ]
    for prefix, members in families.items():
        # In an overlay colour is taken, so several members could not be told apart.
        shown = sorted(members, key=lambda name: -_peak(runs, name))[: len(_COLORS) if len(runs) == 1 else 1]
        title = prefix[:-1] + (f", the highest {len(shown)} of {len(members):,}" if len(shown) < len(members) else "")
        lines = [curves(name, name.removeprefix(prefix), shade=shade) for shade, name in enumerate(sorted(shown))]
        others.append(Chart(title, [curve for line in lines for curve in line], wide=True))
    return [chart for chart in standard if chart.curves], others, names[_MOST_OTHER_CHARTS:]


def _peak(runs: Sequence[Run], name: str) -> float:
    """The metric's highest value in any run. NaN is the highest of all, since it is what one looks for."""
    return max(float(np.nan_to_num(run.series[name].values.max(), nan=np.inf)) for run in runs if name in run.series)


def _repeats(run: Run, name: str, other: str) -> bool:
    """Whether the validation's bare `name` only repeats the first set's value."""
    series = run.series
    return other in series and np.array_equal(series[f"valid/{name}"].values, series[other].values, equal_nan=True)


def _same(run: Run, name: str, other: str) -> bool:
    """Whether `name` would add nothing to a page that shows `other`."""
    if name not in run.series:
        return True
    return other in run.series and np.array_equal(run.series[name].values, run.series[other].values)
