"""How a run went, in plain words and a few figures."""

from __future__ import annotations

import datetime
from typing import NamedTuple

import numpy as np

from brain_core.telemetry.report.runs import Event, Run

_LIFECYCLE = ("end", "alarm", "preempted", "pruned", "crash", "resume", "rollback")
_SIGNS_OF_TRAINING = ("train/loss", "train/grad_norm", "train/step_time")


class Summary(NamedTuple):
    status: str  # finished, recovered, stopped, crashed, preempted, pruned, unfinished or evaluated
    sentence: str
    cause: str  # The message of the alarm or crash that ended the run.
    figures: dict[str, str]


def summarize(run: Run) -> Summary:
    ending = _ending(run)
    step = f"step {run.last_step:,}"
    if ending is None and ("test/loss" in run.series or run.set_names("test")) and not _last_training_step(run):
        status = "evaluated"
        opening = f"This run was only evaluated, at {step}"
    elif not run.series:
        status = "unfinished"
        opening = "This run has logged nothing yet"
    elif ending is None:
        status = "unfinished"
        opening = f"This run is still going or was killed: it has reached {step}"
    else:
        status, opening = {
            "end": ("finished", f"This run finished after {plural(ending.step, 'step')}"),
            "alarm": ("stopped", f"This run was stopped by an alarm at step {ending.step:,}"),
            "crash": ("crashed", f"This run crashed at step {ending.step:,}"),
            "pruned": ("pruned", f"This trial was stopped by its pruner at step {ending.step:,}"),
            "preempted": ("preempted", f"This run was preempted at step {ending.step:,}"),
        }[ending.kind]
    if status == "finished" and run.events.count("rollback"):
        status = "recovered"
    course = _course_of_loss(run)
    findings = len(run.events.findings)
    doubts = f"The checks found {plural(findings, 'possible mistake')}." if findings else ""
    sentence = " ".join(filter(None, [f"{opening}, and {course}." if course else f"{opening}.", _trouble(run), doubts]))
    cause = ending.message if ending is not None and ending.kind in ("alarm", "crash") else ""
    return Summary(status, sentence, cause, _figures(run))


def _ending(run: Run) -> Event | None:
    """The event that ended the run, if one did."""
    events = [event for event in run.events.kept() if event.kind in _LIFECYCLE]
    if not events or events[-1].kind in ("resume", "rollback") or _last_training_step(run) > events[-1].step:
        return None
    return events[-1]


def _last_training_step(run: Run) -> int:
    return max((int(run.series[name].steps[-1]) for name in _SIGNS_OF_TRAINING if name in run.series), default=0)


def _course_of_loss(run: Run) -> str:
    if "train/loss" not in run.series:
        return ""
    last = run.series["train/loss"].values[-1]
    loss = run.finite("train/loss")
    if loss is None or not np.isfinite(last):
        return f"its last training loss was {number(last)}"
    first = loss.values[0]
    if number(first) == number(last):
        return f"its training loss {'was' if loss.values.size == 1 else 'began and ended at'} {number(last)}"
    # A run that collapses often still ends below its start. Medians keep noise from passing for that.
    stretches = [np.median(part) for part in np.array_split(loss.values, min(20, loss.values.size))]
    best = min(stretches)
    end = stretches[-1]
    # The lowest of 20 medians of mere noise lies well below the last one, too.
    jumps = np.abs(np.diff(loss.values.clip(-1e100, 1e100)))
    noise = np.median(jumps) * np.sqrt(len(stretches) / loss.values.size)
    if best < first and end - best > max(0.25 * (first - best), 8 * noise) and last > best:
        low = f"about {number(best)}"
        return f"its training loss fell from {number(first)} to {low}, then rose to {number(last)}"
    return f"its training loss {'fell' if last < first else 'rose'} from {number(first)} to {number(last)}"


def _skipped(run: Run) -> int:
    total = run.finite("train/skipped_steps")
    counted, until = (0, -1) if total is None else (int(total.values[-1]), total.steps[-1])
    # The skips just before a kill may be in no total yet.
    steps = np.array(run.events.steps.get("skip", []) + run.events.steps.get("overflow", []))
    return counted + np.unique(steps[steps > until]).size


def _trouble(run: Run) -> str:
    skipped = _skipped(run)
    count = run.events.count
    share = "" if count("overflow") >= skipped else f"{count('overflow'):,} of them "
    routine = f" ({share}for routine fp16 back-off)" if count("overflow") else ""
    listed = len(run.listing.examples)
    dropped = (listed or count("salvage")) and f"dropped {plural(listed, 'bad example') if listed else 'bad examples'}"
    deeds = [
        dropped,
        skipped and f"skipped {plural(skipped, 'step')}{routine}",
        count("rollback") and f"rolled back {_times(count('rollback'))}",
        count("warning") and f"gave {plural(count('warning'), 'warning')}",
        count("resume") and f"was resumed {_times(count('resume'))}",
    ]
    none_skipped = not skipped and "train/skipped_steps" in run.series
    if not (done := [deed for deed in deeds if isinstance(deed, str)]):
        return "No step was skipped." if none_skipped else ""
    if dropped and none_skipped:
        done.insert(1, "skipped no step")
    return f"It {', '.join(done[:-1])}{' and ' if done[:-1] else ''}{done[-1]}."


def _figures(run: Run) -> dict[str, str]:
    figures = {"Steps": f"{run.last_step:,}"}
    if "train/loss" in run.series:
        figures["Last training loss"] = number(run.series["train/loss"].values[-1])
    if valid := run.finite("valid/loss"):
        figures["Best validation loss"] = number(valid.values.min())
    for name in run.set_names("valid"):
        if valid := run.finite(f"valid/{name}/loss"):
            figures.pop("Best validation loss", None)
            figures[f"Best validation loss, {name}"] = number(valid.values.min())
    figures |= {
        f"Test loss, {name}": number(run.series[f"test/{name}/loss"].values[-1]) for name in run.set_names("test")
    }
    if "test/loss" in run.series:
        last = run.series["test/loss"]
        each = {f"Test loss {index}": run.series[name] for index, name in run.numbered("test/loss").items()}
        each = {label: series for label, series in each.items() if series.steps[-1] == last.steps[-1]}
        figures |= {label: number(series.values[-1]) for label, series in (each or {"Test loss": last}).items()}
    if "train/skipped_steps" in run.series or _skipped(run):
        figures["Skipped steps"] = f"{_skipped(run):,}"
    if run.listing.examples:
        figures["Bad examples"] = f"{len(run.listing.examples):,}"
    if step_time := run.finite("train/step_time"):
        figures["Median step"] = duration(float(np.median(step_time.values)))
    if speed := run.finite("train/examples_per_second"):
        figures["Examples a second"] = number(float(np.median(speed.values)))
    if memory := run.finite("train/peak_memory_mb"):
        figures["Peak memory"] = f"{memory.values.max():,.0f} MiB"
    if clock := run.finite("time"):
        moment = datetime.datetime.fromtimestamp(clock.values[-1], datetime.timezone.utc)
        figures["Last row (UTC)"] = f"{moment:%Y-%m-%d %H:%M}"
    return figures


def number(value: float) -> str:
    if not np.isfinite(value):
        return "NaN" if np.isnan(value) else "infinite"
    return f"{value:,.0f}" if 1000 <= abs(value) < 1e7 else f"{value:.4g}"


def duration(seconds: float) -> str:
    for unit, size in (("h", 3600), ("min", 60), ("s", 1), ("ms", 1e-3)):
        if seconds >= size:
            return f"{number(float(f'{seconds / size:.3g}'))} {unit}"
    return f"{seconds * 1e6:.0f} µs"


def plural(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def _times(count: int) -> str:
    return {1: "once", 2: "twice"}.get(count, f"{count:,} times")
