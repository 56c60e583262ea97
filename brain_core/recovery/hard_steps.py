"""The steps whose loss stood out, for a trial whose latest batches are too easy to tell anything."""

from __future__ import annotations

import collections
import math

from brain_core.guards.evidence import PROBES
from brain_core.guards.history import LossHistory
from brain_core.records import Step

# A step is hard if its loss is this many times the mean loss.
_HARD = 2.0
# It must also beat the loss of the last hard step, which shrinks by this factor with each step.
_FADING = 0.97


class HardSteps:
    """Holds on to a few hard steps. A run whose batches are all alike has none.

    Attributes:
        steps: Each with the number of its last batch.
        unseen_loss: No checkpoint has the steps. So for a window of steps after a resume or a rollback, this stands
            for their loss. It is the second highest that the window had before, since the highest may be junk.
    """

    def __init__(self) -> None:
        self.steps: collections.deque[tuple[Step, int]] = collections.deque(maxlen=PROBES)
        self.unseen_loss = 0.0
        self._seen = 0
        self._loss = 0.0

    def note(self, step: Step, number: int, history: LossHistory) -> None:
        """Take in the step that has just ended."""
        if self._seen < history.window:
            self._seen += 1
            self.unseen_loss = sorted([0.0, 0.0, *history.latest[: -self._seen]])[-2]
        self._loss *= _FADING
        level = history.level
        if max(self._loss, _HARD * level) < abs(history.loss) < math.inf:
            self.steps.append((step, number))
            self._loss = abs(history.loss)
        elif _HARD * self._loss < level:  # They have faded to well below an ordinary step.
            self.steps.clear()
