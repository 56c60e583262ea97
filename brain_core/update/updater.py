"""The guarded update: measure, judge, then commit or discard."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable, Collection, Mapping
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from brain_core.callback import Callbacks
from brain_core.counters import Counters
from brain_core.distributed.layout import Layout
from brain_core.guards.finite import FiniteGuard
from brain_core.guards.guard import Alarm
from brain_core.guards.health import Health
from brain_core.guards.panel import GuardPanel
from brain_core.logs import logger
from brain_core.protocols import Task
from brain_core.records import Action, Reading, StepRecord, Update, Verdict
from brain_core.torch_private import has_unscaled
from brain_core.update.buffers import BufferKeeper
from brain_core.update.gradients import clear_gradients, scale_gradients
from brain_core.update.optimizers import Optimizers, has_gradients
from brain_core.update.precision import LossScaling
from brain_core.update.reading import Extras, Gauge, Groups
from brain_core.update.skips import SkipLog
from brain_core.update.weighting import Weighting
from brain_core.update.window import Window


class Overrun(BaseException):
    """Unwinds from a window that should not have begun. Ranks learn of each other's wish to stop only in an update."""


@dataclasses.dataclass(eq=False)
class Updater:
    """Makes one update from the gradients that a window has accumulated. A driver says when.

    Attributes:
        review: Sees a spoilt update before the guards do, and may raise to have its window run again.
        has_updated: Whether any optimizer's update has been judged.
    """

    task: Task
    layout: Layout
    counters: Counters
    optimizers: Optimizers
    scaling: LossScaling
    weighting: Weighting
    buffers: BufferKeeper
    gauge: Gauge
    guards: GuardPanel
    health: Health
    skips: SkipLog
    callbacks: Callbacks
    review: Callable[[Window, StepRecord], None]
    has_updated: bool = False

    def update(self, window: Window, optimizers: Mapping[str, Optimizer], spared: Collection[Optimizer] = ()) -> bool:
        """Update with these optimizers, add the result to the window, and return whether it was applied.

        With no optimizers, patience and the buffers are still kept. The ``spared`` ones have their turn later.
        """
        parameters = self.optimizers.gather(optimizers)
        reading = self.read(window, optimizers, parameters, self.scaling)
        factors = {}
        if window.divisor is not None or reading.scale is not None:
            factors = {name: self._correction(window, reading, name, each) for name, each in optimizers.items()}
        update = self.judge(window, reading, parameters, factors, self.scaling if optimizers else None)

        passed = update.verdict.action is Action.APPLY
        if optimizers:
            if passed:
                self._commit(window, update, optimizers, factors)
            clear_gradients(parameters.values())
            self.weighting.note(update)
        if not passed:
            self.discard(window, update, spared)
        return passed and bool(optimizers)

    def read(
        self, window: Window, optimizers: Mapping[str, Optimizer], parameters: Groups, scaling: LossScaling | None
    ) -> Reading:
        """Scan the gradients, and make the update's one host read. Every rank must call this."""
        extras = Extras(None if scaling is None else scaling.current(), self.growth())
        reading = self.gauge.read(window, optimizers, parameters, extras)
        if reading.stop and reading.stop <= self.counters.global_step and window.batches and not window.updates:
            raise Overrun
        return reading

    def judge(
        self,
        window: Window,
        reading: Reading,
        parameters: Groups,
        factors: Mapping[str, float],
        scaling: LossScaling | None,
    ) -> Update:
        """Ask the guards, and tell the window and the scaler. The ``factors`` give the gradients their true size."""
        norms = {name: reading.norms[name] * factors[name] for name in factors} if factors else reading.norms
        record = StepRecord(
            step=self.counters.global_step,
            loss=reading.loss,
            grad_norm=math.hypot(*norms.values()),
            loss_scale=reading.scale,
            optimizers=tuple(sorted(parameters)),
            epoch=self.counters.epochs,
        )
        is_finite = record.is_finite
        if is_finite and reading.absent:
            verdict, judge = Verdict.skip(f"fit_batch has left it out on rank {reading.absent[0]}"), "fit_batch"
        elif not is_finite and window.owes_skip and record.loss_is_finite:
            record, verdict, judge = dataclasses.replace(record, loss=math.nan), Verdict.skip(), ""
        elif not is_finite and not record.overflowed and _has_just_failed(window, record.optimizers):
            verdict, judge = Verdict.skip("it is not finite, like the step's update before it"), FiniteGuard.__name__
        else:
            is_spoilt = not is_finite or (reading.growth and self.guards.statistics.suspects(reading.growth))
            if is_spoilt and not reading.absent:
                self.review(window, record)
            verdict, judge = self.guards.judge(record, self.skips.warn, reading.growth)
            self.health.note(record, verdict)
        if scaling is not None and reading.scale is not None:
            scaling.note(record)
        window.updates.append(Update(record, verdict, judge, reading, parameters, norms))
        return window.updates[-1]

    def apply(
        self, window: Window, optimizers: Mapping[str, Optimizer], step: Callable[[], object] | None = None
    ) -> None:
        """Step the optimizers and their schedules. ``step`` is the call that the user's code has made for that."""
        window.is_torn = True
        with self.layout.stepping():
            for name, optimizer in optimizers.items():
                self.optimizers.step(name, optimizer, step)
        window.is_torn, self.has_updated = False, True

    def discard(self, window: Window, update: Update, spared: Collection[Optimizer] = ()) -> None:
        """Put the buffers back, and report the skip or raise the alarm."""
        record, is_alarm = update.record, update.verdict.action is Action.ALARM
        distrust = self.layout.mesh.ranks > 1 and not record.loss_is_finite
        self.buffers.restore(() if is_alarm else spared, distrust=distrust)
        window.skipped = True
        self.has_updated |= bool(record.optimizers)
        if not update.judge:  # It is the rest of a skip that has been counted.
            return
        self.counters.skipped_steps += 1
        self.counters.nonfinite_steps += _is_nonfinite(record)
        name_optimizers = len(self.optimizers.named) != 1 or not self.optimizers.named.keys() >= {*record.optimizers}
        message = self.skips.report(update, window, name_optimizers=name_optimizers)
        if is_alarm:
            raise Alarm(message, record, update.verdict.since)

    def growth(self) -> Tensor | None:
        """How far the window has moved the statistics of normalisation layers, if there are any."""
        return self.buffers.growth(is_first=self.guards.statistics.is_first)

    def _commit(
        self, window: Window, update: Update, optimizers: Mapping[str, Optimizer], factors: Mapping[str, float]
    ) -> None:
        for name, factor in factors.items():
            if factor != 1.0:
                scale_gradients(update.parameters[name], factor)
        self.callbacks.on_update(update)
        if not self.has_updated and not any(map(has_gradients, optimizers.values())):
            logger.warning("No parameter of the optimizer has a gradient. Is the model that is called in modules?")
        for name, norm in update.norms.items():
            self.task.clip_gradients(update.parameters[name], norm)
        self.apply(window, optimizers)
        self.counters.optimizer_step += not window.applied  # A window counts once, however many updates it has.
        window.applied = True

    def _correction(self, window: Window, reading: Reading, name: str, optimizer: Optimizer) -> float:
        """What turns the optimizer's gradients into those of the weighted mean loss, unscaled."""
        factor = self.weighting.correction(window, reading, name)
        if reading.scale is None or has_unscaled(self.scaling.scaler, optimizer):
            return factor
        if not any(loss.is_scaled for loss in window.judged) and any(reading.norms.values()):
            raise RuntimeError(
                "These gradients were not scaled, so fp16 cannot unscale them. Call self.backward(loss) "
                "or self.scaler.scale(loss).backward() in place of loss.backward()."
            )
        return factor / reading.scale if reading.scale else math.nan

    def state_dict(self) -> dict[str, Any]:
        return {**self.weighting.state_dict(), "scaler": self.scaling.state_dict(), "guards": self.guards.state_dict()}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.weighting.load_state_dict(state)
        self.scaling.load_state_dict(state["scaler"])
        self.guards.load_state_dict(state["guards"])
        self.buffers.expect_changes()  # The modules are loaded too.


def _is_nonfinite(record: StepRecord) -> bool:
    return not record.is_finite and not record.overflowed


def _has_just_failed(window: Window, optimizers: tuple[str, ...]) -> bool:
    """A bad batch spends patience once, however often a critic is stepped on it."""
    earlier = [each.record for each in window.updates if each.record.optimizers == optimizers]
    return bool(earlier) and _is_nonfinite(earlier[-1])
