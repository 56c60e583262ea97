"""Naming a step whose gradient was applied at a size that an adaptive optimizer will not soon forget."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

from brain_core.records import StepRecord

# A gradient this many times the largest so far shrinks Adam's steps some thirtyfold, for thousands of steps.
_GIANT = 1000.0
# The first few norms are compared with each other, since the giant may be among them.
_FIRST = 10


class GiantGradients:
    """Follows the two largest gradient norms that have reached each set of optimizers.

    Args:
        clip_level: Returns the largest norm that clipping lets through.

    Attributes:
        warnings: Those given so far, to be repeated at the run's end.
    """

    storage_key = "GiantGradients"

    def __init__(self, clip_level: Callable[[], float]) -> None:
        self._clip_level = clip_level
        # For each set of optimizers, its first few norms with their steps, sorted. Later only the last one changes.
        self._norms: dict[tuple[str, ...], list[tuple[float, int]]] = {}
        self.warnings: list[str] = []

    def note(self, record: StepRecord) -> str:
        """Take in an update that is applied, and return a warning if one is due."""
        norms = self._norms.get(record.optimizers) or self._norms.setdefault(record.optimizers, [])
        if len(norms) == _FIRST and record.grad_norm <= norms[-1][0]:
            return ""
        entry = (min(record.grad_norm, self._clip_level()), record.step)
        if len(norms) == _FIRST and entry[0] <= norms[-1][0]:
            return ""
        norms[:] = sorted([*norms, entry])[-_FIRST:]
        if len(norms) < _FIRST or not norms[-1][0] > _GIANT * norms[-2][0] > 0:
            return ""
        self.warnings.append(
            f"Step {norms[-1][1]} applied a gradient of norm {norms[-1][0]:.3g}, where no other was above "
            f"{norms[-2][0]:.3g}. An optimizer such as Adam remembers it, and may hardly move those weights for "
            "thousands of steps. Set max_grad_norm, and train again from before that step."
        )
        return self.warnings[-1]

    def state_dict(self) -> dict[str, Any]:
        return {"norms": [(key, list(norms)) for key, norms in self._norms.items()], "warnings": list(self.warnings)}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._norms = {tuple(key): list(norms) for key, norms in state["norms"]}
        self.warnings = list(state["warnings"])
