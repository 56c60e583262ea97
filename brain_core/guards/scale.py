"""A floor and a ceiling for the fp16 loss scale."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from brain_core.guards.guard import Guard
from brain_core.records import APPLY, StepRecord, Verdict


class ScaleGuard(Guard):
    """Stops a run whose loss scale has collapsed, and warns of one that grows without end.

    A GradScaler halves its scale for as long as gradients overflow. It has no floor: at zero, the next clean
    batch writes NaN into the weights. This guard is built in; list your own in ``guards`` to retune it.

    Args:
        min_scale: A scale below this is an alarm.
        max_scale: A scale above this gives a warning.
    """

    storage_key = "ScaleGuard"

    def __init__(self, *, min_scale: float = 1e-4, max_scale: float = 2.0**32) -> None:
        if not 0 < min_scale < max_scale:
            raise ValueError(f"ScaleGuard needs 0 < min_scale < max_scale, but got {min_scale}, {max_scale}.")
        self.min_scale = min_scale
        self.max_scale = max_scale
        self._warned = False
        self._falling_since: int | None = None
        self._last_scale = 0.0

    def check(self, record: StepRecord) -> Verdict:
        scale = record.loss_scale
        if scale is None:
            return APPLY
        if scale > self._last_scale:
            self._falling_since = None
        elif scale < self._last_scale and self._falling_since is None:
            self._falling_since = record.step - 1
        self._last_scale = scale

        if scale < self.min_scale:
            return Verdict.alarm(
                f"the loss scale has collapsed to {scale:g}, below the floor of {self.min_scale:g}: the "
                "gradients are not finite at any useful scale. Try bf16 or fp32, or a lower learning rate, "
                "and look for an operation whose derivative is infinite, such as sqrt(0).",
                since=self._falling_since,
            )
        if scale > self.max_scale and not self._warned:
            self._warned = True
            return Verdict.apply(
                f"the loss scale has grown to {scale:g} without an overflow, so the gradients are zero or "
                "nearly so. Check that the loss depends on the weights."
            )
        return APPLY

    def state_dict(self) -> dict[str, Any]:
        return {"warned": self._warned, "falling_since": self._falling_since, "last_scale": self._last_scale}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._warned = state["warned"]
        self._falling_since = state["falling_since"]
        self._last_scale = state["last_scale"]
