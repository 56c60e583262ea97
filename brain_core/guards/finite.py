"""The finite check, with patience."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable, Mapping
from typing import Any

from brain_core.guards.guard import Guard
from brain_core.records import APPLY, StepRecord, Verdict

_RECENT = 100

_ADVICE = (
    "Look for NaN or infinity in the data, and for a log, root or division that can reach zero; try a lower "
    "learning rate, or bf16 or fp32 in place of fp16. If such updates are expected, raise nonfinite_patience."
)


@dataclasses.dataclass(slots=True)
class _History:
    updates: int = 0
    streak: int = 0
    # The recent non-finite updates, each as (its number among the updates, its step).
    failures: list[tuple[int, int]] = dataclasses.field(default_factory=list)


class FiniteGuard(Guard):
    """Skips non-finite updates, and raises the alarm when they come in a row or make up most of the run.

    Each set of optimizers has its own patience, so a healthy discriminator cannot excuse a NaN generator.
    """

    storage_key = "FiniteGuard"

    def __init__(self, patience: Callable[[], int]) -> None:
        self._patience = patience
        self._histories: dict[tuple[str, ...], _History] = {}

    @property
    def streak(self) -> int:
        """The longest current run of non-finite updates."""
        return max((history.streak for history in self._histories.values()), default=0)

    @streak.setter
    def streak(self, count: int) -> None:
        histories = self._histories.values() or [self._histories.setdefault((), _History())]
        for history in histories:
            history.streak = min(history.streak, count)
        max(histories, key=lambda history: history.streak).streak = count

    def check(self, record: StepRecord) -> Verdict:
        history = self._histories.get(record.optimizers)
        if history is None:
            # A count that was set before the first update belongs to whichever optimizers come first.
            history = self._histories[record.optimizers] = self._histories.pop((), _History())
        if record.is_finite:
            history.updates += 1
            history.streak = 0
            return APPLY
        patience = self._patience()
        if record.overflowed:
            left = max(patience - history.streak, 0)
            return Verdict.skip(f"{_overflow(record.loss_scale or 0.0)} (no patience spent, {left} left)")

        history.updates += 1
        history.streak += 1
        history.failures.append((history.updates, record.step))
        history.failures = [entry for entry in history.failures if entry[0] > history.updates - _RECENT]
        cause = _cause(record)
        failures = len(history.failures)
        if history.streak > patience:
            return Verdict.alarm(
                f"{cause}. That makes {history.streak} non-finite update(s) in a row, and "
                f"nonfinite_patience is {patience}. {_ADVICE}",
                since=history.failures[-min(history.streak, failures)][1],
            )
        # One unbroken streak is for patience alone to judge, however high it is set.
        if failures > max(_RECENT // 2, history.streak):
            return Verdict.alarm(
                f"{cause}. That makes {failures} of the last {_RECENT} updates non-finite, so most of the "
                "data is being thrown away. Find and remove the bad examples, or lower the learning rate.",
                since=history.failures[0][1],
            )
        return Verdict.skip(f"{cause} (patience left: {patience - history.streak} of {patience})")

    def state_dict(self) -> dict[str, Any]:
        return {"histories": [(key, dataclasses.asdict(value)) for key, value in self._histories.items()]}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._histories = {
            tuple(key): _History(value["updates"], value["streak"], list(value["failures"]))
            for key, value in state["histories"]
        }


def _overflow(scale: float) -> str:
    if scale > 1:
        return f"the gradients overflowed at loss scale {scale:g}, so the scale backs off"
    return (
        f"the gradients are not finite even at loss scale {scale:g}, where small ones round to zero. Look for "
        "examples with an infinite derivative, or use bf16"
    )


def _cause(record: StepRecord) -> str:
    if not record.loss_is_finite:
        return f"the loss is {record.loss}"
    if math.isnan(record.grad_norm):
        return "the gradient norm is nan"
    return "the gradient norm is inf (a gradient is infinite, or too large to square)"
