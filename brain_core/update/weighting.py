"""Making a window's gradient that of one big batch, before the weights of all its batches are known."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from brain_core.distributed.collectives import gather_from_ranks
from brain_core.distributed.mesh import Mesh
from brain_core.records import Action, Reading, Update
from brain_core.update.window import Window


class Weighting:
    """Divides each weight by the largest so far, and corrects for that at the update.

    So weighted losses stay near their own size, where raw token counts would overflow fp16, and every rank knows
    the divisor without asking the others.
    """

    def __init__(self, mesh: Mesh) -> None:
        self._ranks = mesh.ranks
        self._heaviest = 0.0

    def divisor(self, size: int, first_weight: float) -> float | None:
        """That of a new window, or ``None`` if it has only one batch in all."""
        if self._ranks > 1:
            return size * (self._heaviest or max(gather_from_ranks(first_weight)) or 1.0)
        return size * (max(self._heaviest, first_weight) or 1.0) if size > 1 else None

    def correction(self, window: Window, reading: Reading, name: str) -> float:
        """The factor for an optimizer's gradients, which come from the batches since its last update."""
        if window.divisor is None or not window.weighted:
            return 1.0
        first = min(window.marks.get(name, 0), len(window.weights) - 1)
        window.marks[name] = len(window.weights)
        weight = sum(reading.weights[first:])
        return window.divisor * self._ranks / weight if weight else 1.0

    def note(self, update: Update) -> None:
        """Learn from the update's weights, unless a bad batch is among them."""
        heaviest = update.reading.heaviest
        if heaviest > self._heaviest and (update.verdict.action is Action.APPLY or update.record.overflowed):
            self._heaviest = heaviest

    def state_dict(self) -> dict[str, Any]:
        return {"heaviest": self._heaviest}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._heaviest = state["heaviest"]
