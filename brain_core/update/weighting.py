"""Making a window's gradient that of one big batch, before the weights of all its batches are known."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from brain_core.distributed.collectives import gather_from_ranks
from brain_core.distributed.mesh import Mesh
from brain_core.records import Action, GradStats, Update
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
        """The divisor of a new window's weights, or ``None`` if it has only one batch over all ranks."""
        if self._ranks > 1:
            return size * (self._heaviest or max(gather_from_ranks(first_weight)) or 1.0)
        return size * (max(self._heaviest, first_weight) or 1.0) if size > 1 else None

    def correction(self, window: Window, stats: GradStats, name: str) -> float:
        """The factor for an optimizer's gradients, which come from the batches since its last update."""
        if window.divisor is None or not window.weighted:
            return 1.0
        used = [len(each.stats.weights) for each in window.updates if name in each.parameters]
        first = min(max(used, default=0), len(window.weights) - 1)
        weight = sum(stats.weights[first:])
        return window.divisor * self._ranks / weight if weight else 1.0

    def note(self, update: Update) -> None:
        """Track the largest batch weight, ignoring updates with a bad batch."""
        heaviest = update.stats.heaviest
        if heaviest > self._heaviest and (update.verdict.action is Action.APPLY or update.record.overflowed):
            self._heaviest = heaviest

    def state_dict(self) -> dict[str, Any]:
        return {"heaviest": self._heaviest}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._heaviest = state["heaviest"]
