"""The check for a batch that is finite, but would ruin the statistics of a normalisation layer."""

from __future__ import annotations

import collections
import math
from collections.abc import Mapping
from typing import Any

from brain_core.records import APPLY, Verdict

# With BatchNorm's usual momentum, this takes a batch with thirty times the usual variance.
_LEAST_LEAP = 4.0
# Where the statistics swing by themselves, a leap is this many times the largest of the latest swings.
_SWINGS = 10.0
_RECENT = 20
# The first batch may be on any scale. Pixels from 0 to 255 stay below this.
_FIRST_LEAP = 1000.0
_WARNINGS = 5

_ADVICE = "Look for huge values in the data, such as fill values, and for too high a learning rate"


class StatisticsGuard:
    """Judges the factor by which an update's batches have widened or shifted a layer's running statistics.

    The layer normalises such a batch by its own variance, so the loss may look normal until the model is evaluated.

    Args:
        patience: The most leaps in a row that are skipped, or ``None`` only to warn of them.

    Attributes:
        is_first: Whether it has yet to pass an update. That one sets the scale, so it is skipped only if it overflows.
    """

    storage_key = "StatisticsGuard"

    def __init__(self, patience: int | None) -> None:
        self._patience = patience
        self._recent = collections.deque([1.0], maxlen=_RECENT)
        self._streak = self._warnings = 0
        self.is_first = True

    def suspects(self, growth: float) -> bool:
        """Whether such growth is to be kept out of the statistics, if some examples can be blamed for it."""
        return self._patience is not None and self._is_leap(growth)

    def check(self, growth: float) -> Verdict:
        """The verdict on an update that is otherwise finite."""
        if self.is_first and math.isfinite(growth):
            self.is_first = False
            warning = (
                f"the first batch has grown a normalisation layer's running statistics {growth:.3g} times over. Unless "
                "all the data is so large, look for fill values."
            )
            return Verdict.apply(warning if growth > _FIRST_LEAP else "")
        if not self._is_leap(growth):
            self._recent.append(growth)
            self._streak = 0
            return APPLY
        self._streak += 1
        change = f"grown {growth:.3g} times over" if math.isfinite(growth) else "overflowed"
        finding = f"a normalisation layer's running statistics have {change}"
        if self._patience is None:
            self._warnings += 1
            harm = f"{finding}, which spoils evaluation for a while. {_ADVICE}. SpikeGuard would skip it."
            return Verdict.apply(harm if self._warnings <= _WARNINGS else "")
        if self._streak <= self._patience:
            return Verdict.skip(f"{finding}. {_ADVICE}")
        count = self._streak
        self._streak = 0
        if math.isfinite(growth):
            return Verdict.apply(f"{finding}. After {count} such updates, SpikeGuard takes this scale as normal.")
        return Verdict.alarm(f"{finding} in {count} updates in a row. {_ADVICE}")

    def _is_leap(self, growth: float) -> bool:
        return not (growth <= _LEAST_LEAP or growth - 1 <= _SWINGS * (max(self._recent) - 1))

    def state_dict(self) -> dict[str, Any]:
        return {
            "recent": list(self._recent),
            "streak": self._streak,
            "warnings": self._warnings,
            "is_first": self.is_first,
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._recent = collections.deque(state["recent"], maxlen=_RECENT)
        self._streak = state["streak"]
        self._warnings = state["warnings"]
        self.is_first = state["is_first"]
