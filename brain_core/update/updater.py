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
from brain_core.guards.guard import Alarm
from brain_core.guards.health import Health
from brain_core.guards.panel import GuardPanel
from brain_core.logs import logger
from brain_core.protocols import Task
from brain_core.records import Action, Reading, StepRecord, Update
from brain_core.torch_private import has_unscaled
from brain_core.update.buffers import BufferKeeper
from brain_core.update.gradients import clear_gradients, scale_gradients
from brain_core.update.optimizers import Optimizers, has_gradients
from brain_core.update.precision import LossScaling
from brain_core.update.reading import Extras, Gauge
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
        extras = Extras(self.scaling.current(), self.growth())
        reading = self.gauge.read(window, optimizers, parameters, extras)  # The one host read.
        if reading.stop and reading.stop <= self.counters.global_step and window.batches and not window.updates:
            raise Overrun
        norms, factors = reading.norms, {}
        if window.divisor is not None or reading.scale is not None:
            factors = {name: self._correction(window, reading, name, each) for name, each in optimizers.items()}
            norms = {name: norms[name] * factors[name] for name in optimizers}

        record = StepRecord(
            step=self.counters.global_step,
            loss=reading.loss,
            grad_norm=math.hypot(*norms.values()),
            loss_scale=reading.scale,
            optimizers=tuple(sorted(optimizers)),
            epoch=self.counters.epochs,
        )
        if not record.is_finite or (reading.growth and self.guards.statistics.suspects(reading.growth)):
            self.review(window, record)
        verdict, judge = self.guards.judge(record, self.skips.warn, reading.growth)
        self.health.note(record, verdict)
        update = Update(record, verdict, judge, reading, parameters, norms)
        window.updates.append(update)

        passed = verdict.action is Action.APPLY
        if optimizers:
            if passed:
                self._commit(window, update, optimizers, factors)
            clear_gradients(parameters.values())
            self.weighting.note(update)
            if reading.scale is not None:
                self.scaling.note(record)
            self.has_updated = True
        if not passed:
            self._discard(window, update, spared)
        return passed and bool(optimizers)

    def growth(self) -> Tensor | None:
        """How far the window has moved the statistics of normalisation layers, if there are any."""
        return self.buffers.growth(is_first=self.guards.statistics.is_first)

    def count_applied(self, window: Window) -> None:
        """A window counts once, however many of its updates are applied."""
        self.counters.optimizer_step += not window.applied
        window.applied = True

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
        window.is_torn = True
        with self.layout.stepping():
            for name, optimizer in optimizers.items():
                self.optimizers.step(name, optimizer)
        window.is_torn = False
        self.count_applied(window)

    def _discard(self, window: Window, update: Update, spared: Collection[Optimizer]) -> None:
        record, is_alarm = update.record, update.verdict.action is Action.ALARM
        distrust = self.layout.mesh.ranks > 1 and not record.loss_is_finite
        self.buffers.restore(() if is_alarm else spared, distrust=distrust)
        window.skipped = True
        self.counters.skipped_steps += 1
        self.counters.nonfinite_steps += not record.is_finite and not record.overflowed
        message = self.skips.report(update, window, name_optimizers=len(self.optimizers.named) > 1)
        if is_alarm:
            raise Alarm(message, record, update.verdict.since)

    def _correction(self, window: Window, reading: Reading, name: str, optimizer: Optimizer) -> float:
        """What turns the optimizer's gradients into those of the weighted mean loss, unscaled."""
        factor = self.weighting.correction(window, reading, name)
        if reading.scale is None or has_unscaled(self.scaling.scaler, optimizer):
            return factor
        if not window.judged and any(reading.norms.values()):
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
