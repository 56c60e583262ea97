"""Telling a stretch of bad batches, which more rollbacks may get past, from a fault that no rollback can undo."""

from __future__ import annotations

import math
from typing import Any

from brain_core.checkpoints.finiteness import is_mask, kinds_in
from brain_core.context import RunContext
from brain_core.data.view import BatchView, as_tensor
from brain_core.distributed.collectives import gather_from_ranks
from brain_core.records import Step
from brain_core.recovery.diagnosis import FailedStep, Failure, attempt, rerun_everywhere
from brain_core.recovery.rerun import SavedWindow

FUTILE = (
    "With those weights, a batch that once trained well has no finite loss either. So the cause is neither the "
    "weights nor the data, and the run stops. Look for what no rollback restores, such as an annealed term or an "
    "attribute that is carried from step to step."
)


class FutilityCheck:
    """Keeps a window that trained well, and reruns it after two rollbacks with no applied update between them.

    Attributes:
        applied_at: The latest step with an applied update.
    """

    def __init__(self, context: RunContext) -> None:
        self._context = context
        self.applied_at = 0
        self._applied_at_last_rollback: int | None = None
        self._sound: FailedStep | None = None

    def keep(self, step: Step | None) -> None:
        """Replace the kept window. Its batches are copied, since a loader may fill the same memory again."""
        self._sound = None
        if step is not None and step.updates:
            batches = attempt(lambda: [BatchView(batch).copy() for batch in step.batches])
            if not isinstance(batches, Failure):
                window = SavedWindow(batches, [*step.weights], 0, None, len(batches), None, len(step.updates))
                self._sound = FailedStep(step.updates[-1].record, window, False, [])

    def is_futile(self) -> bool:
        """Called on every rank after each rollback for a non-finite step."""
        is_stuck = self._applied_at_last_rollback == self.applied_at
        self._applied_at_last_rollback = self.applied_at
        sound = self._sound
        if not is_stuck or not all(gather_from_ranks(sound is not None and all(sound.window.weights))):
            return False
        assert sound is not None
        sound.window.last_batch = self._context.loop.frame.step  # The fault may lie in what goes by the step.
        return not holds_bad_data(sound.window.batches) and all(
            not (isinstance(trace, Failure) or trace.changed_batch or math.isfinite(sum(trace.losses)))
            for trace in rerun_everywhere(self._context, sound, in_fp32=False)
        )


def holds_bad_data(batches: list[Any]) -> bool:
    """Whether the batches have non-finite values on any rank, other than in a mask."""
    fields = (as_tensor(field) for _, field in BatchView(batches).fields())
    return any(gather_from_ranks(any(kinds_in(field) and not is_mask(field) for field in fields)))
