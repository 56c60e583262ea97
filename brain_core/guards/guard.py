"""What a guard is, and the error that an alarm becomes."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from brain_core.records import StepRecord, Verdict


class Guard:
    """Judges each update from its :class:`StepRecord`. It holds no tensor and no Brain.

    Every guard sees every record, non-finite ones too, and the worst verdict wins.
    """

    def check(self, record: StepRecord) -> Verdict:
        """Decide what becomes of the update."""
        raise NotImplementedError(f"{type(self).__name__} must implement check(record).")

    def state_dict(self) -> dict[str, Any]:
        """What the guard has learnt, in plain values. It is checkpointed, and rewound by a rollback."""
        return {}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Put back what :meth:`state_dict` returned."""


class TrainingDiverged(ValueError):
    """The run cannot go on. The message says what happened and what to try."""


class Alarm(TrainingDiverged):
    """Unwinds to the loop, which recovers from it or explains it. So nothing is restored under a live graph.

    Attributes:
        record: The update that was refused, or ``None`` if the alarm came from anywhere else.
        since: The step at which the trouble began, if that is known.
        blames_data: Whether the trouble is known to lie in non-finite data, and not in the weights.
    """

    def __init__(
        self, message: str, record: StepRecord | None = None, since: int | None = None, *, blames_data: bool = False
    ) -> None:
        super().__init__(message)
        self.record = record
        self.since = since
        self.blames_data = blames_data
