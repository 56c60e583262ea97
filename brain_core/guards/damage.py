"""The steps whose weights are damaged or in doubt, so that a checkpoint from before them is kept."""

from __future__ import annotations

import dataclasses
import enum
import math
from collections.abc import Mapping
from typing import Any

from brain_core.guards.divergence import DivergenceGuard

_STRETCHES_KEPT = 32


class Doubt(enum.IntEnum):
    """What speaks against the weights after a step."""

    NONE = 0
    SOME = 1
    BAD = 2


@dataclasses.dataclass(slots=True)
class _Stretch:
    """Steps whose weights are in doubt from ``onset`` on, and bad from ``noticed`` to ``end``."""

    onset: float
    noticed: float
    end: float = math.inf

    def doubt(self, step: int) -> Doubt:
        if not self.onset <= step <= self.end:
            return Doubt.NONE
        return Doubt.BAD if step >= self.noticed else Doubt.SOME


class DamageLog:
    """Remembers what alarms have blamed. It is checkpointed, and never rolled back.

    The weights that give a step's loss are those after the step before, so each stretch begins one step early.
    """

    def __init__(self, guard: DivergenceGuard) -> None:
        self._guard = guard
        self._stretches: list[_Stretch] = []

    def proven(self, step: int) -> Doubt:
        """The doubt that an alarm or a trial has backed."""
        stretches = [each for each in self._stretches if each.noticed < math.inf]
        return max(
            (each.doubt(step) for each in stretches + self._suspected(self._guard.shows_damage)), default=Doubt.NONE
        )

    def suspected(self, step: int) -> Doubt:
        """The same, with a rise of the loss that no trial has cleared yet."""
        return max((each.doubt(step) for each in self._stretches + self._suspected(True)), default=Doubt.NONE)

    def blame(self, onset: int, noticed: int) -> None:
        """Take in an alarm for the losses from these steps on."""
        self._stretches = [*self._stretches[1 - _STRETCHES_KEPT :], _Stretch(onset - 1, noticed - 1)]

    def end(self, now: int) -> None:
        """A rollback has brought back earlier weights. What is saved at this step holds those."""
        for stretch in self._stretches:
            stretch.end = min(stretch.end, now - 0.5)

    def _suspected(self, counts: bool) -> list[_Stretch]:
        suspicion = self._guard.suspicion
        return [_Stretch(suspicion.onset - 1, suspicion.noticed - 1)] if suspicion and counts else []

    def state_dict(self) -> dict[str, Any]:
        return {"stretches": [dataclasses.asdict(each) for each in self._stretches]}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._stretches = [_Stretch(**each) for each in state["stretches"]]
