"""Telling the user about skipped updates, without flooding the log."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from brain_core.callback import BuiltIn, Priority
from brain_core.data.view import BatchView
from brain_core.distributed.collectives import gather_from_ranks
from brain_core.logs import logger, some_of
from brain_core.protocols import EventSink, Run
from brain_core.records import Action, Update
from brain_core.update.window import Window

_ALWAYS_SHOWN = 20
_IDS_SHOWN = 64
_STEPS_KEPT = 10


class SkipLog(BuiltIn):
    """Writes the message for each skip and alarm, records skips as events, and keeps a tally by cause."""

    priority = Priority.SKIP_LOG

    def __init__(self, event: EventSink) -> None:
        self._event = event
        self._tally: dict[str, dict[str, Any]] = {}

    def warn(self, message: str) -> None:
        """Pass on the warning of a guard that let the update through."""
        logger.warning(message)
        self._event("warning", message)

    def report(self, update: Update, window: Window, *, name_optimizers: bool) -> str:
        """Return the message for a refused update. A skip is logged here, and an alarm is left to the caller."""
        record = update.record
        verdict = update.verdict
        cause = _cause(update)
        count = self._count(cause, record.step)
        bad_ranks = list(update.stats.bad_ranks)
        place = f"step {record.step}"
        if name_optimizers and record.optimizers:
            place += f" for {', '.join(record.optimizers)}"
        if bad_ranks:
            place += f" (from rank {', '.join(map(str, bad_ranks))})"
        reason = (verdict.reason or f"{update.judge} refused the update").rstrip(".")
        scale_is_at_fault = record.overflowed and (record.loss_scale or 0.0) > 1
        examples = "" if scale_is_at_fault else _examples(window, bad_ranks)
        if verdict.action is Action.ALARM:
            return f"Training diverged at {place}: {reason}.{examples}"

        outcome = "Skipped" if window.manual.guarded else "Could not guard"
        message = f"{outcome} {place}: {reason}.{examples}"
        self._event("overflow" if record.overflowed else "skip", message)
        _log(message, cause, count)
        return message

    def report_hook_step(self, step: int, name: str, reason: str) -> None:
        """Log and count the skipped step of an optimizer that a hook steps."""
        cause = f"non-finite gradients in {name}"
        self._event("skip", message := f"Skipped {name} at step {step}: {reason}.")
        _log(message, cause, self._count(cause, step))

    def _count(self, cause: str, step: int) -> int:
        entry = self._tally.setdefault(cause, {"count": 0, "steps": []})
        entry["count"] += 1
        if len(entry["steps"]) < _STEPS_KEPT:
            entry["steps"].append(step)
        return int(entry["count"])

    def on_fit_end(self, run: Run, error: BaseException | None) -> None:
        """Say which updates were skipped and why, if any were."""
        if not self._tally:
            return
        lines = [f"This run skipped {sum(entry['count'] for entry in self._tally.values())} update(s):"]
        for cause, entry in self._tally.items():
            steps = ", ".join(map(str, entry["steps"])) + (", ..." if entry["count"] > _STEPS_KEPT else "")
            lines.append(f"  {entry['count']} for {cause}, at step {steps}")
        logger.warning("\n".join(lines))

    def state_dict(self) -> dict[str, Any]:
        return {cause: {**entry, "steps": list(entry["steps"])} for cause, entry in self._tally.items()}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._tally = {cause: {**entry, "steps": list(entry["steps"])} for cause, entry in state.items()}


def _log(message: str, cause: str, count: int) -> None:
    if count < _ALWAYS_SHOWN:
        logger.warning(message)
    elif str(count)[1:].strip("0") == "":  # 20, 30 ... 100, 200 ... 1000, 2000 ...
        logger.warning(f"{message} That makes {count} for {cause}, so only some are logged from here on.")


def _cause(update: Update) -> str:
    record = update.record
    if record.is_finite:
        return f"a verdict of {update.judge}"
    if record.overflowed:
        return "fp16 overflow"
    return "non-finite gradients" if record.loss_is_finite else "a non-finite loss"


def _examples(window: Window, bad_ranks: list[int]) -> str:
    by_rank = gather_from_ranks([name for batch in window.batches for name in BatchView(batch).ids])
    ids = list(dict.fromkeys(name for rank in bad_ranks or range(len(by_rank)) for name in by_rank[rank]))
    if not ids:
        return ""
    return f" Examples: {some_of(ids, _IDS_SHOWN)}."
