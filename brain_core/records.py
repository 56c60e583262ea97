"""The frozen results of an update and of a step, which everything downstream of them reads."""

from __future__ import annotations

import dataclasses
import enum
import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from torch import Tensor


@dataclasses.dataclass(frozen=True, slots=True, kw_only=True)
class StepRecord:
    """One update in plain numbers, the same on every rank.

    Attributes:
        step: The ``global_step`` of the update.
        loss: The unscaled loss, as a weighted mean over the window and all ranks. ``None`` only if a
            hand-written ``fit_batch`` made its gradients without a backward pass from a scalar.
        grad_norm: The gradient norm over the optimizers being stepped, unscaled and before clipping.
        loss_scale: The GradScaler's scale in fp16, else ``None``.
        optimizers: The names of the optimizers being stepped, sorted. A guard that keeps statistics should
            keep them for each value of this field.
        epoch: How many epochs were finished before this update.
        statistics_growth: The largest factor by which its batches have grown a normalisation layer's running
            statistics, if the model has any.
    """

    step: int
    loss: float | None
    grad_norm: float
    loss_scale: float | None = None
    optimizers: tuple[str, ...] = ()
    epoch: int = 0
    statistics_growth: float | None = None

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


class GradStats(NamedTuple):
    """What an update has read from the device, summed over ranks and the same on all of them.

    Attributes:
        loss: The weighted mean of the losses, or the first non-finite one; ``None`` if there are none.
        norms: Each optimizer's gradient norm, still scaled and uncorrected.
        scale: The loss scale, if the scaler is on.
        weights: Each micro-batch's weight.
        heaviest: The largest weight of a micro-batch on any one rank.
        dropped: How many examples were left out of the micro-batches.
        growth: The most that the statistics of a normalisation layer have grown by, if there is one.
        signal: The number of a signal that any rank has caught, or 0.
        save: Whether any rank's clock asks for a checkpoint.
        stop: The first step that some rank has asked not to be made, or 0.
        has_logged: Whether any rank has given a value to ``log`` in training.
        bad_ranks: The ranks whose own numbers are not finite, unless that is all of them.
        unsynced: Whether some rank knows of gradients that were not averaged.
        drifted: Whether gradients that should be the same on every rank are not.
        absent: The ranks on which a hand-written step has left this update out, unless that is all of them.
    """

    loss: float | None
    norms: Mapping[str, float]
    scale: float | None
    weights: Sequence[float]
    examples: float
    heaviest: float
    dropped: int = 0
    growth: float | None = None
    signal: int = 0
    save: bool = False
    stop: int = 0
    has_logged: bool = False
    bad_ranks: Sequence[int] = ()
    unsynced: bool = False
    drifted: bool = False
    absent: Sequence[int] = ()


class Update(NamedTuple):
    """One update, measured and judged. One without optimizers has judged the window's losses alone.

    Attributes:
        judge: The class of the guard whose verdict it is, by name.
        parameters: Those of each optimizer.
        norms: The norm of each optimizer's gradients, unscaled and before clipping.
        by_user: Whether the user's code makes the step, and so does any clipping.
        factor: What gives the gradients their true size, if the user's scaler has yet to unscale them.
    """

    record: StepRecord
    verdict: Verdict
    judge: str
    stats: GradStats
    parameters: Mapping[str, list[Tensor]]
    norms: Mapping[str, float]
    by_user: bool = False
    factor: float = 1.0


class Step(NamedTuple):
    """A window that has ended. With several optimizers it may be both ``applied`` and ``skipped``.

    Attributes:
        batches: This rank's micro-batches, as they were loaded.
        weights: Their ``batch_weight``.
        losses: What it adds to this rank's mean training loss, as values with their weights.
        alarmed: Whether an alarm has cut it short, and is about to be answered.
    """

    batches: Sequence[Any]
    weights: Sequence[float]
    examples: float
    losses: Sequence[tuple[float | Tensor, float]]
    updates: Sequence[Update]
    applied: bool
    skipped: bool
    alarmed: bool
