"""The check for a batch that is finite, but would ruin the statistics of a normalisation layer."""

from __future__ import annotations

import collections
import math
from collections.abc import Mapping
from typing import Any

from brain_core.guards import settings
from brain_core.guards.guard import Guard
from brain_core.guards.spike import SpikeGuard
from brain_core.records import APPLY, StepRecord, Verdict

# With BatchNorm's usual momentum, this takes a batch with thirty times the usual variance. SpikeGuard asks for it.
_SPIKE = 4.0
# Where no example stands out, the data may have changed its scale. Pixels that go from 0..1 to 0..255 stay below this.
_RESCALED = 1e4
# Where the statistics swing by themselves, a leap is this many times the largest of the latest swings.
_SWINGS = 10.0
_RECENT = 20
_PATIENCE = 5

_ADVICE = "Look for huge values in the data, such as fill values, and for too high a learning rate"


class StatisticsGuard(Guard):
    """Skips an update whose batches have widened or shifted a layer's running statistics by a large factor.

    The layer normalises such a batch by its own variance, so the loss may look normal until the model is evaluated.
    This guard is built in; list your own in ``guards`` to retune it.

    Args:
        max_growth: The largest factor that is always let through. With infinity, only an overflow is skipped.

    Attributes:
        is_first: Whether it has yet to pass an update. That one sets the scale, so it is skipped only if it overflows.
    """

    storage_key = "StatisticsGuard"

    def __init__(self, *, max_growth: float = 100.0) -> None:
        self.max_growth = math.inf if max_growth == math.inf else settings.positive(self, "max_growth", max_growth)
        self._patience = _PATIENCE
        self._recent = collections.deque([1.0], maxlen=_RECENT)
        self._streak = 0
        self._is_excused = False
        self.is_first = True

    @classmethod
    def beside(cls, spikes: SpikeGuard) -> StatisticsGuard:
        """The built-in one for a run whose outliers are known to be junk."""
        guard = cls(max_growth=_SPIKE)
        guard._patience = spikes.patience
        return guard

    def excuse(self) -> None:
        """A search has found that all the examples of the coming update are on its scale."""
        self._is_excused = True

    def check(self, record: StepRecord) -> Verdict:
        if (growth := record.statistics_growth) is None or not record.is_finite:
            return APPLY
        is_alike = self._is_excused
        is_excused = is_alike and self.max_growth > _SPIKE and growth < _RESCALED
        self._is_excused = False
        if self.is_first and math.isfinite(growth):
            self.is_first = False
            warning = (
                f"the first batch has grown a normalisation layer's running statistics {growth:.3g} times over. Unless "
                "all the data is so large, look for fill values."
            )
            return Verdict.apply(warning if growth > max(_RESCALED, self.max_growth) and not is_alike else "")
        if is_excused or not self.is_leap(growth):
            self._recent.append(growth)
            self._streak = 0
            return APPLY
        self._streak += 1
        change = f"grown {growth:.3g} times over" if math.isfinite(growth) else "overflowed"
        finding = f"a normalisation layer's running statistics have {change}"
        if self._streak <= self._patience:
            return Verdict.skip(f"{finding}. {_ADVICE}")
        count = self._streak
        self._streak = 0
        if math.isfinite(growth):
            return Verdict.apply(f"{finding}. After {count} such updates, this scale is taken as normal.")
        return Verdict.alarm(f"{finding} in {count} updates in a row. {_ADVICE}")

    def is_leap(self, growth: float) -> bool:
        """Whether such growth is to be kept out of the statistics."""
        is_usual = growth <= self.max_growth or growth - 1 <= _SWINGS * (max(self._recent) - 1)
        return not (is_usual and math.isfinite(growth))

    def state_dict(self) -> dict[str, Any]:
        return {"recent": list(self._recent), "streak": self._streak, "is_first": self.is_first}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._recent = collections.deque(state["recent"], maxlen=_RECENT)
        self._streak = state["streak"]
        self.is_first = state["is_first"]
