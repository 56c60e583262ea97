"""``brain-core inspect``: a run's state, and a table of its checkpoints. It writes nothing."""

from __future__ import annotations

import contextlib
import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from brain_core.checkpoints.errors import CheckpointError
from brain_core.checkpoints.lock import METRICS_LOCK, is_held
from brain_core.checkpoints.manifest import PREFIX
from brain_core.checkpoints.store import SET_ASIDE
from brain_core.redaction import redact
from brain_core.shipping.catalog import LATEST, NO_METRICS, Catalog, Entry, find_checkpoints_dir, is_checkpoint

Row = dict[str, Any]


def describe_run(run: Path) -> str:
    """The text about a run's output folder, or its folder of checkpoints. Every checksum is checked."""
    if is_checkpoint(run):
        raise CheckpointError(f"{run} is one checkpoint. Name the run's folder, or {run.parent}.")
    folder = find_checkpoints_dir(run)
    metrics = run / "metrics.jsonl"
    if folder is None and not metrics.is_file():
        raise CheckpointError(f"{run} holds neither checkpoints nor a metrics.jsonl. Name a run's output folder.")
    folder = folder or run
    # First, so that a run which ends meanwhile is not taken for one that was killed.
    is_live = is_held(run / METRICS_LOCK) or is_held(folder / ".lock")
    last_row, validations = _read_metrics(metrics)
    catalog = Catalog(folder, verify=True)
    lines = [f"{run}: {_status(catalog, last_row, is_live)}", ""]

    rows = [_row(it, catalog, validations.get(it.step, {})) for it in catalog.entries]
    rows += [_row(Entry.read(path), catalog, {}) for path in sorted(folder.glob(f"{SET_ASIDE}/{PREFIX}*"))]
    if not rows:
        return "\n".join([*lines, f"There are no checkpoints in {folder}."])
    lines += [*_table([("checkpoint", "step", "size", "state", "metrics"), *rows]), ""]
    lines += [entry.damage for entry in catalog.entries if entry.damage]
    return "\n".join([*lines, _choice(catalog)])


def _status(catalog: Catalog, last_row: Row, is_live: bool) -> str:
    if not (last_row or is_live or any(entry.brain for entry in catalog.entries)):
        return "not live. No Brain has recorded how far it came."
    step = max([last_row.get("step", 0), *(entry.step or 0 for entry in catalog.entries)])
    if is_live:
        return f"live, at step {step} or later."
    events = [event for event in last_row.get("events", ()) if event["kind"] != "timers"]
    has_gone_on = any(entry.time > last_row.get("time", 0) and not catalog.has_finished for entry in catalog.entries)
    # It was killed, has no metrics, or had nothing left to do.
    if not events or events[-1]["kind"] == "resume" or (events[-1]["kind"] == "end" and has_gone_on):
        return f"{'finished' if catalog.has_finished else 'stopped'} at step {step}."
    state = "finished" if events[-1]["kind"] == "end" else "stopped"
    return f"{state} at step {step}.\nLast event: {redact(events[-1]['message'])}"


def _read_metrics(file: Path) -> tuple[Row, dict[int | None, Row]]:
    """The last whole row, and each validation's values by step. No other row is parsed."""
    last = b""
    validations = {}
    with contextlib.suppress(FileNotFoundError), file.open("rb") as lines:
        for line in lines:
            last = line if line.endswith(b"\n") else last
            if b'"valid/' in line and (row := _parsed(line)):
                validations[row["step"]] = {key: value for key, value in row.items() if key.startswith("valid/")}
    return _parsed(last), validations


def _parsed(line: bytes) -> Row:
    with contextlib.suppress(ValueError):
        if isinstance(row := json.loads(line), dict) and "step" in row:
            return row
    return {}


def _row(entry: Entry, catalog: Catalog, validation: Mapping[str, Any]) -> tuple[str, ...]:
    if entry.damage:
        state = "damaged"
    elif entry.path.parent == catalog.folder / SET_ASIDE or catalog.has_diverged(entry):
        state = "diverged"
    else:
        state = "sound"
    values = {key.removeprefix("valid/"): value for key, value in {**validation, **entry.meta}.items()}
    scores = {key: value for key, value in values.items() if isinstance(value, int | float) and key not in NO_METRICS}
    return (
        str(entry.path.relative_to(catalog.folder)),
        "?" if entry.step is None else str(entry.step),
        _size(entry.path),
        state,
        ", ".join(f"{key} {value:.5g}" for key, value in scores.items()),
    )


def _size(folder: Path) -> str:
    try:
        size = sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())
    except FileNotFoundError:  # A live run is deleting it.
        return "?"
    unit, scale = ("GB", 1e9) if size >= 1e9 else ("MB", 1e6) if size >= 1e6 else ("kB", 1e3)
    return f"{size / scale:.1f} {unit}"


def _table(rows: Sequence[Sequence[str]]) -> list[str]:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]


def _choice(catalog: Catalog) -> str:
    try:
        entry, reason = catalog.choose()
    except CheckpointError as error:
        return f"Best: none. {error}"
    advice = " The run has kept no best by a key: KeepBest does that." if reason == LATEST else ""
    return f"Best: {entry.path} ({reason}){', which is damaged' if entry.damage else ''}.{advice}"
