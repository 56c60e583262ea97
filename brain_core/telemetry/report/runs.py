"""Read a run: its ``metrics.jsonl``, as one array a metric and quickly enough for millions of rows, and its list."""

from __future__ import annotations

import json
import os
import re
from collections import defaultdict, deque
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from brain_core.bad_examples import FILE, BadExample, read_bad_examples
from brain_core.redaction import redact
from brain_core.telemetry.evaluations import TEST_NAME

Array = NDArray[np.float64]
# Rows with the same names form a table, which NumPy converts a chunk at a time.
_Tables = dict[tuple[str, ...], list[Array]]

_CHUNK_BYTES = 1 << 16
_MALFORMED = (ValueError, TypeError, KeyError, AttributeError, OverflowError)
_KEPT_AT_EACH_END = 10


class Series(NamedTuple):
    """One metric, in step order. Values may be non-finite."""

    steps: Array
    values: Array

    def finite(self) -> Series:
        keep = np.isfinite(self.values)
        return self if keep.all() else Series(self.steps[keep], self.values[keep])


class Event(NamedTuple):
    order: int
    step: int
    kind: str
    fields: dict[str, Any]

    @property
    def message(self) -> str:
        return redact(str(self.fields.get("message", "")))


class EventLog:
    """The step of every event, and the first and last few of each kind in full.

    Attributes:
        findings: The first event of each finding of the checks, by name. A resumed run records them again.
    """

    def __init__(self) -> None:
        self.steps: dict[str, list[int]] = {}
        self.findings: dict[str, Event] = {}
        self._first: list[Event] = []
        self._last: dict[str, deque[Event]] = {}
        self._count = 0

    def add(self, step: int, fields: dict[str, Any]) -> None:
        kind = fields["kind"]
        if kind not in self.steps:
            self.steps[kind] = []
            self._last[kind] = deque(maxlen=_KEPT_AT_EACH_END)
        self._count += 1
        steps = self.steps[kind]
        steps.append(step)
        kept = self._first if len(steps) <= _KEPT_AT_EACH_END else self._last[kind]
        kept.append(Event(self._count, step, kind, fields))
        if kind == "finding":
            self.findings.setdefault(str(fields.get("name")), kept[-1])

    def count(self, kind: str) -> int:
        return len(self.steps.get(kind, ()))

    def kept(self) -> list[Event]:
        """The events that are held in full, in the order in which they happened."""
        return sorted(chain(self._first, *self._last.values()))


class Listing(NamedTuple):
    """The run's list of bad examples. Its fields may hold anything, since people edit the file as they mend data."""

    examples: Sequence[BadExample] = ()
    damaged_lines: int = 0


@dataclass
class Run:
    name: str
    file: Path
    series: dict[str, Series] = field(default_factory=dict)
    events: EventLog = field(default_factory=EventLog)
    damaged_lines: int = 0
    listing: Listing = field(default_factory=Listing)

    @property
    def last_step(self) -> int:
        return int(self.series["step"].steps[-1]) if "step" in self.series else 0

    def numbered(self, name: str) -> dict[int, str]:
        """The names of a test metric in each of several evaluations at one step, by their numbers."""
        found = (TEST_NAME.fullmatch(each) for each in self.series)
        return dict(sorted((int(each[2]), each[0]) for each in found if each and each[2] and each[1] + each[3] == name))

    def set_names(self, stage: str) -> list[str]:
        """The names of the run's validation or test sets: those under which that stage has a loss."""
        found = (re.fullmatch(rf"{stage}/(?!(?:in_fit|user|eval_\d+)/)([^/]+)/loss", name) for name in self.series)
        return [each[1] for each in found if each]

    def finite(self, name: str) -> Series | None:
        """The finite points of a metric, or ``None`` if it has none."""
        series = self.series[name].finite() if name in self.series else None
        return series if series is not None and series.steps.size else None


def read_runs(paths: Sequence[Path]) -> list[Run]:
    """Read each run once, and name it by as much of its path as tells it from the others."""
    files = list({file.resolve(): file for file in map(_metrics_file, paths)}.values())
    places = [Path(os.path.abspath(file.parent if file.name == "metrics.jsonl" else file)) for file in files]
    root = os.path.commonpath([place.parent for place in places])
    if any(os.path.relpath(place, root).isdecimal() for place in places):  # A seed alone names nothing.
        root = os.path.dirname(root)
    return [_read(Run(os.path.relpath(place, root), file)) for place, file in zip(places, files, strict=True)]


def _metrics_file(path: Path) -> Path:
    if path.is_file():
        return path
    if not path.is_dir():
        raise FileNotFoundError(f"{path} does not exist. Name a run's output folder, or its metrics.jsonl.")
    if (path / "metrics.jsonl").is_file():
        return path / "metrics.jsonl"
    below = sorted(chain(path.glob("*/metrics.jsonl"), path.glob("*/*/metrics.jsonl")))
    hint = f"Did you mean {below[0].parent}?" if below else "A run writes one when its output_folder is set."
    raise FileNotFoundError(f"{path} holds no metrics.jsonl. {hint}")


def _read(run: Run) -> Run:
    tables: _Tables = defaultdict(list)
    with run.file.open("rb") as file:
        while lines := file.readlines(_CHUNK_BYTES):
            # A live run's last line may be half written. If it is, its rest must not be read as a new line.
            torn = None if lines[-1].endswith(b"\n") else lines.pop()
            try:
                # One call for many lines lets the parser reuse the names that it has decoded.
                _add_rows(run, tables, json.loads(b"[%b]" % b",".join(lines)))
            except _MALFORMED:
                run.damaged_lines += sum(not _try_line(run, tables, line) for line in lines)
            if torn is not None:
                _try_line(run, tables, torn)
                break
    if run.damaged_lines and not tables:
        raise ValueError(f"{run.file} is not a metrics.jsonl: none of its lines is a row with a step.")

    pieces: dict[str, list[Series]] = defaultdict(list)
    while tables:
        names, chunks = tables.popitem()
        columns = np.concatenate([chunk.T for chunk in chunks], axis=1)
        steps = columns[names.index("step")]
        for name, values in zip(names, columns, strict=True):
            pieces[name].append(Series(steps, values))
    while pieces:
        name, parts = pieces.popitem()
        steps, values = (np.concatenate(side) for side in zip(*parts, strict=True))
        order = np.argsort(steps, kind="stable")
        run.series[name] = Series(steps[order], values[order])
    if run.file.name == "metrics.jsonl":  # One of another name may be any run's.
        run.listing = _read_listing(run.file.with_name(FILE))
    return run


def _read_listing(file: Path) -> Listing:
    try:
        examples = read_bad_examples(file)
        lines = sum(bool(line.strip()) for line in file.read_bytes().splitlines())
    except OSError:
        return Listing()
    return Listing(examples, max(lines - len(examples), 0))


def _try_line(run: Run, tables: _Tables, line: bytes) -> bool:
    try:
        _add_rows(run, tables, [json.loads(line)] if line.strip() else [])
    except _MALFORMED:
        return False
    return True


def _add_rows(run: Run, tables: _Tables, parsed: Iterable[dict[str, Any]]) -> None:
    """Add all of the `parsed` rows, or raise and add none."""
    rows: dict[tuple[str, ...], list[Iterable[Any]]] = defaultdict(list)
    events = []
    for row in parsed:
        step = row["step"]
        if type(step) is not int:
            raise TypeError("A step is a whole number.")
        for event in row.pop("events", ()):
            if type(event["kind"]) is not str:
                raise TypeError("An event's kind is text.")
            events.append((step, event))
        rows[tuple(row)].append(row.values())
    # NumPy also reads the strings "NaN", "Infinity" and "-Infinity".
    chunks = {names: np.fromiter(chain.from_iterable(values), np.float64) for names, values in rows.items()}
    for names, chunk in chunks.items():
        tables[names].append(chunk.reshape(-1, len(names)))
    for step, event in events:
        run.events.add(step, event)
