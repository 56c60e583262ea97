"""Put the page together. Every name and message from a run goes through ``escape``."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Sequence
from html import escape
from importlib import resources
from string import Template

from brain_core.bad_examples import FILE, BadExample
from brain_core.telemetry.report.charts import Chart, color, plan_charts
from brain_core.telemetry.report.drawing import MARKS, draw
from brain_core.telemetry.report.runs import Event, Run
from brain_core.telemetry.report.settings import differing_hparams
from brain_core.telemetry.report.summary import Summary, duration, plural, summarize

# Shared out among all the curves, so that the page's size does not grow with their number.
_COLUMNS_A_PAGE = 60_000
_LONGEST_MESSAGE = 4000
_MOST_LEGEND_ENTRIES = 12
_MOST_EXAMPLES = 100
_MOST_CAUSES = 5
_LONGEST_CELL = 300


def render_page(runs: Sequence[Run]) -> str:
    summaries = [summarize(run) for run in runs]
    standard, others, left_out = plan_charts(runs)
    columns = _COLUMNS_A_PAGE // max(1, sum(len(chart.curves) for chart in standard + others))
    title = runs[0].name if len(runs) == 1 else f"{len(runs)} runs compared"
    # With one run there is nothing to tell apart.
    tags = [""] if len(runs) == 1 else [_tag(run, index) for index, run in enumerate(runs)]
    parts = [
        *map(_verdict, runs, tags, summaries),
        _tiles(summaries[0]) if len(runs) == 1 else _comparison(runs, tags, summaries),
        _section("Possible mistakes", *map(_findings, runs, tags)),
        _section("Curves", _charts(standard, runs, tags, columns)),
        _section("Events", *map(_events, runs, tags)),
        _section("Bad examples", *map(_bad_examples, runs, tags)),
        _section("Where the time went", *map(_time_table, runs, tags)),
        _section("Other metrics", _charts(others, runs, tags, columns), _left_out(left_out)),
    ]
    template = resources.files(__package__).joinpath("page.html").read_text(encoding="utf-8")
    return Template(template).substitute(title=escape(title), body="\n".join(parts))


def _section(heading: str, *parts: str) -> str:
    return f"<section><h2>{heading}</h2>\n{''.join(parts)}</section>" if any(parts) else ""


def _tag(run: Run, index: int) -> str:
    return f'<span class="run"><i style="background:{color(index)}"></i>{escape(run.name)}</span>'


def _table(style: str, head: Iterable[str], rows: Iterable[Iterable[str]]) -> str:
    body = "\n".join(f"<tr>{''.join(f'<td>{cell}</td>' for cell in row)}</tr>" for row in rows)
    heads = "".join(f"<th>{cell}</th>" for cell in head)
    return f'<div class="card"><table class="{style}"><tr>{heads}</tr>\n{body}</table></div>'


def _note(text: str) -> str:
    return f'<p class="note">{escape(text)}</p>'


def _damage(lines: int, file: str) -> str:
    return _note(f"Left out: {plural(lines, 'line')} of {file} that could not be read.") if lines else ""


def _verdict(run: Run, tag: str, summary: Summary) -> str:
    cause = f"<pre>{escape(_cut(summary.cause))}</pre>" if summary.cause else ""
    damage = _damage(run.damaged_lines, run.file.name)
    head = f'<div><span class="badge">{summary.status}</span>{tag}</div>'
    sentence = f'<p class="sentence">{escape(summary.sentence)}</p>'
    return f'<div class="card verdict {summary.status}">{head}{sentence}{cause}{damage}</div>'


def _tiles(summary: Summary) -> str:
    tiles = (f"<div><dt>{escape(name)}</dt><dd>{value}</dd></div>" for name, value in summary.figures.items())
    return f'<dl class="card tiles">{"".join(tiles)}</dl>'


def _comparison(runs: Sequence[Run], tags: Sequence[str], summaries: Sequence[Summary]) -> str:
    hparams = differing_hparams([run.file.parent for run in runs])
    fullest_first = sorted(summaries, key=lambda summary: -len(summary.figures))
    names = list(dict.fromkeys(name for summary in fullest_first for name in summary.figures))
    columns = [tags]
    columns += [[escape(_cut(value)) for value in values] for values in hparams.values()]
    columns += [[summary.figures.get(name, "") for summary in summaries] for name in names]
    return _table("figures", ["Run", *map(escape, [*hparams, *names])], zip(*columns, strict=True))


def _charts(charts: Sequence[Chart], runs: Sequence[Run], tags: Sequence[str], columns: int) -> str:
    figures = []
    for chart in charts:
        svg, marks = draw(chart, runs, max(20, min(columns, 700 if chart.wide else 220)))
        labelled = {curve.label: curve for curve in chart.curves if curve.label}
        ink = 'style="color:{}"' if len(runs) == 1 else ""
        legend = [
            f'<span><i class="{curve.style}" {ink.format(curve.color)}></i>{escape(label)}</span>'
            for label, curve in list(labelled.items())[:_MOST_LEGEND_ENTRIES]
        ]
        if len(labelled) > _MOST_LEGEND_ENTRIES:
            legend.append(f"<span>and {len(labelled) - _MOST_LEGEND_ENTRIES} more</span>")
        if not chart.wide:  # The wide charts, on top, explain the marks that they share with the small ones.
            marks = [mark for mark in marks if mark in (MARKS["overflow"], MARKS["nonfinite"])]
        legend += [f"<span><b {ink.format(mark.color)}>{mark.glyph}</b>{mark.label}</span>" for mark in marks]
        figures.append(
            f'<figure class="card{" wide" * chart.wide}"><figcaption><h3>{escape(chart.title)}</h3>'
            f"{''.join(legend)}</figcaption>{svg}</figure>\n"
        )
    return f'{_subheading("".join(tags))}<div class="charts">{"".join(figures)}</div>' if figures else ""


def _left_out(names: Sequence[str]) -> str:
    shown = ", ".join(names[:5]) + (", …" if len(names) > 5 else "")
    return _note(f"Not charted: {plural(len(names), 'more metric')} ({shown}).") if names else ""


def _findings(run: Run, tag: str) -> str:
    rows = (
        [f"{event.step:,}", f'<span class="badge" data-kind="finding">{escape(name)}</span>', _message(event)]
        for name, event in run.events.findings.items()
    )
    table = _table("events", ["Step", "Finding", "What was seen"], rows)
    return _subheading(tag) + table if run.events.findings else ""


def _events(run: Run, tag: str) -> str:
    in_tables_of_their_own = ("timers", "finding", "salvage") if run.listing.examples else ("timers", "finding")
    events = [event for event in run.events.kept() if event.kind not in in_tables_of_their_own]
    rows = (
        [
            f"{event.step:,}",
            f'<span class="badge" data-kind="{escape(event.kind)}">{escape(event.kind)}</span>',
            _message(event),
        ]
        for event in events
    )
    listed = [event.kind for event in events]
    cuts = [
        f"{listed.count(kind)} of {run.events.count(kind):,} {kind} events"
        for kind in dict.fromkeys(listed)
        if listed.count(kind) < run.events.count(kind)
    ]
    note = _note(f"Listed, from the start and from the end: {'; '.join(cuts)}.") if cuts else ""
    return _subheading(tag) + _table("events", ["Step", "Event", "What happened"], rows) + note if events else ""


def _message(event: Event) -> str:
    first, _, rest = _cut(event.message).strip().partition("\n")
    if not rest:
        return escape(first)
    return f"<details><summary>{escape(first)}</summary><pre>{escape(rest)}</pre></details>"


def _cut(message: str, longest: int = _LONGEST_MESSAGE) -> str:
    """A long message's start and end: a traceback names its error last, and a path its file."""
    half = longest // 2
    return message if len(message) <= longest else f"{message[:half]}\n[…]\n{message[-half:]}"


def _bad_examples(run: Run, tag: str) -> str:
    examples, damaged_lines = run.listing
    parts = []
    if examples:
        causes = Counter(_cut(str(each.cause), _LONGEST_CELL) for each in examples)
        counts = [f"{cause} ({count:,})" for cause, count in causes.most_common(_MOST_CAUSES)]
        parts.append(_note(f"By cause: {'; '.join(counts)}{'; and others' * (len(causes) > _MOST_CAUSES)}."))
        head = ["Example", "Index", "Cause", "Stage", "First met at step"]
        parts.append(_table("examples", head, map(_example_row, examples[:_MOST_EXAMPLES])))
    elif run.events.count("salvage") and not damaged_lines:
        parts.append(_note(f"No {FILE} with their names was found beside {run.file.name}."))
    if len(examples) > _MOST_EXAMPLES:
        parts.append(_note(f"These are the first {_MOST_EXAMPLES} of {len(examples):,}. All are in {FILE}."))
    body = "".join(parts) + _damage(damaged_lines, FILE)
    return body and _subheading(tag) + body


def _example_row(example: BadExample) -> list[str]:
    step = f"{example.step:,}" if isinstance(example.step, int) else example.step
    cells = [example.name, example.index, example.cause, example.stage, step]
    return ["" if cell is None else escape(_cut(str(cell), _LONGEST_CELL)) for cell in cells]


def _time_table(run: Run, tag: str) -> str:
    timed = [event.fields for event in run.events.kept() if event.kind == "timers" and event.fields.get("table")]
    if not timed:
        return ""
    total = float(timed[-1]["seconds"])
    rows = []
    for name, timer in sorted(timed[-1]["table"].items(), key=lambda item: -item[1]["seconds"]):
        seconds = timer["seconds"]
        calls = timer["calls"]
        share = seconds / total if total else 0.0
        bar = f'<span class="bar"><i style="width:{min(share, 1):.1%}"></i></span>'
        each = duration(seconds / calls) if calls else ""
        rows.append([escape(name), f"{calls:,}" if calls else "", duration(seconds), each, f"{share:.1%}", bar])
    table = _table("figures timers", ["Timer", "Calls", "Total", "A call", "Share", ""], rows)
    return _subheading(tag) + table + _note(f"Shares are of {duration(total)} of wall time.")


def _subheading(tag: str) -> str:
    return f'<p class="key">{tag}</p>' if tag else ""
