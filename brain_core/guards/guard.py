"""What a guard sees, what it answers, and the error that an alarm becomes."""

from __future__ import annotations

import dataclasses
import enum
import math
from collections.abc import Mapping
from typing import Any


@dataclasses.dataclass(frozen=True, slots=True, kw_only=True)
class StepRecord:
    """One update in plain numbers, the same on every rank.

    Attributes:
        step: The ``global_step`` of the update.
        loss: The unscaled loss, as a weighted mean over the window and all ranks. ``None`` only if a
            hand-written ``fit_batch`` showed its loss to neither ``backward`` nor the scaler.
        grad_norm: The gradient norm over the optimizers being stepped, unscaled and before clipping.
        loss_scale: The GradScaler's scale in fp16, else ``None``.
        optimizers: The names of the optimizers being stepped, sorted. A guard that keeps statistics should
            keep them for each value of this field.
        epoch: How many epochs were finished before this update.
    """

    step: int
    loss: float | None
    grad_norm: float
    loss_scale: float | None = None
    optimizers: tuple[str, ...] = ()
    epoch: int = 0

    @property
    def loss_is_finite(self) -> bool:
        """Whether the loss is free of NaN and infinity."""
        return self.loss is None or math.isfinite(self.loss)

    @property
    def is_finite(self) -> bool:
        """Whether both the loss and the gradients are."""
        return math.isfinite(self.grad_norm) and math.isfinite(self.loss or 0.0)

    @property
    def overflowed(self) -> bool:
        """Whether this is an fp16 overflow: a finite loss whose scaled gradients are not."""
        return self.loss_scale is not None and self.loss_is_finite and not math.isfinite(self.grad_norm)


class Action(enum.IntEnum):
    """What to do with an update, from best to worst."""

    APPLY = 0
    SKIP = 1
    ALARM = 2


@dataclasses.dataclass(frozen=True, slots=True)
class Verdict:
    """A guard's answer. Make one with :meth:`apply`, :meth:`skip` or :meth:`alarm`; they compare by action.

    Attributes:
        reason: What the guard saw, for the log or the error.
        since: For an alarm, the step at which the trouble began, if the guard can tell.
    """

    action: Action
    reason: str = dataclasses.field(default="", compare=False)
    since: int | None = dataclasses.field(default=None, compare=False)

    @staticmethod
    def apply(warning: str = "") -> Verdict:
        """Let the update through, with a warning in the log if one is given."""
        return Verdict(Action.APPLY, warning) if warning else APPLY

    @staticmethod
    def skip(reason: str = "") -> Verdict:
        """Drop the update and go on."""
        return Verdict(Action.SKIP, reason)

    @staticmethod
    def alarm(reason: str = "", *, since: int | None = None) -> Verdict:
        """Drop the update, then recover if the run is set up to, or else stop it."""
        return Verdict(Action.ALARM, reason, since)


APPLY = Verdict(Action.APPLY)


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
