"""The guarded update: measure, judge, then commit or discard."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable, Collection, Mapping
from typing import Any

from torch.optim import Optimizer

from brain_core.callback import Callbacks
from brain_core.counters import Counters
from brain_core.distributed.layout import Layout
from brain_core.guards.finite import FiniteGuard
from brain_core.guards.guard import Alarm
from brain_core.guards.panel import GuardPanel
from brain_core.logs import logger
from brain_core.protocols import BrainRef
from brain_core.records import Action, GradStats, StepRecord, Update, Verdict
from brain_core.state.loop import LoopState
from brain_core.state.transaction import Transaction
from brain_core.torch_private import has_unscaled
from brain_core.update.grad_stats import Extras, GradStatsReducer, Groups
from brain_core.update.gradients import clear_gradients, scale_gradients
from brain_core.update.optimizers import Optimizers, has_gradients
from brain_core.update.precision import LossScaling
from brain_core.update.skips import SkipLog
from brain_core.update.weighting import Weighting
from brain_core.update.window import Window


class Overrun(BaseException):
    """Aborts a window that began after another rank asked to stop, which ranks learn only in an update."""


class Refused(BaseException):
    """Aborts an optimizer's step when the guards refuse the gradients from its closure."""


@dataclasses.dataclass(eq=False)
class Updater:
    """Makes one update from the gradients that a window has accumulated. A driver says when.

    Attributes:
        transaction: Holds what the window's passes have changed, for a skip to put back.
        has_updated: Whether any optimizer's update has been judged.
    """

    storage_key = "Updater"

    brain: BrainRef
    layout: Layout
    loop: LoopState
    counters: Counters
    optimizers: Optimizers
    scaling: LossScaling
    weighting: Weighting
    transaction: Transaction
    reducer: GradStatsReducer
    guards: GuardPanel
    skips: SkipLog
    callbacks: Callbacks
    has_updated: bool = False

    def update(self, window: Window, optimizers: Mapping[str, Optimizer], spared: Collection[Optimizer] = ()) -> bool:
        """Update with these optimizers, add the result to the window, and return whether it was applied.

        With no optimizers, patience and the modules' state are still guarded. The ``spared`` ones step later.
        """
        parameters = self.optimizers.gather(optimizers)
        stats = self.read(window, optimizers, parameters, self.scaling)
        factors = {}
        if window.divisor is not None or stats.scale is not None:
            factors = {name: self._correction(window, stats, name, each) for name, each in optimizers.items()}
        update = self.judge(window, stats, parameters, factors, self.scaling if optimizers else None)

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
    ) -> GradStats:
        """Scan the gradients, and make the update's one host read. Every rank must call this."""
        if self.transaction.is_probing:
            self.transaction.end_probe(each for group in parameters.values() for each in group)
        growth = self.transaction.norm_growth(is_first=self.guards.statistics.is_first)
        extras = Extras(None if scaling is None else scaling.current(), growth)
        stats = self.reducer.read(window, optimizers, parameters, extras)
        if stats.stop and stats.stop <= self.counters.global_step and window.batches and not window.updates:
            raise Overrun
        return stats

    def judge(
        self,
        window: Window,
        stats: GradStats,
        parameters: Groups,
        factors: Mapping[str, float],
        scaling: LossScaling | None,
    ) -> Update:
        """Ask the guards, and tell the window and the scaler. The ``factors`` give the gradients their true size."""
        norms = {name: stats.norms[name] * factors[name] for name in factors} if factors else stats.norms
        record = StepRecord(
            step=self.counters.global_step,
            loss=stats.loss,
            grad_norm=math.hypot(*norms.values()),
            loss_scale=stats.scale,
            optimizers=tuple(sorted(parameters)),
            epoch=self.counters.epochs,
            statistics_growth=stats.growth,
        )
        is_finite = record.is_finite
        if is_finite and stats.absent:
            verdict = Verdict.skip(f"fit_batch has left it out on rank {stats.absent[0]}")
            judge = "fit_batch"
        elif not is_finite and window.manual.owes_skip and record.loss_is_finite:
            record = dataclasses.replace(record, loss=math.nan)
            verdict = Verdict.skip()
            judge = ""
        elif not is_finite and not record.overflowed and _has_just_failed(window, record.optimizers):
            verdict = Verdict.skip("it is not finite, like the step's update before it")
            judge = FiniteGuard.__name__
        else:
            is_spoilt = not is_finite or (stats.growth and self.guards.statistics.is_leap(stats.growth))
            if is_spoilt and not stats.absent:
                self.callbacks.on_bad_update(record)
            verdict, judge = self.guards.judge(record, self.skips.warn)
        if scaling is not None and stats.scale is not None:
            scaling.note(record)
        window.updates.append(Update(record, verdict, judge, stats, parameters, norms))
        return window.updates[-1]

    def apply(
        self, window: Window, optimizers: Mapping[str, Optimizer], step: Callable[[], object] | None = None
    ) -> None:
        """Step the optimizers and their schedules. ``step`` is the call that the user's code has made for that."""
        window.is_torn = True
        try:
            with self.layout.stepping():
                for name, optimizer in optimizers.items():
                    self.optimizers.step(name, optimizer, step)
        except Refused:
            window.is_torn = False
            raise
        window.is_torn = False
        self.has_updated = True

    def discard(self, window: Window, update: Update, spared: Collection[Optimizer] = ()) -> None:
        """Undo what the passes have done to the modules, and report the skip or raise the alarm."""
        record = update.record
        is_alarm = update.verdict.action is Action.ALARM
        distrust = self.layout.mesh.ranks > 1 and not record.loss_is_finite
        self.transaction.undo_modules(() if is_alarm else spared, distrust=distrust)
        if not window.skipped:  # The user's code goes on, and may move a scheduler or a teacher all the same.
            self.transaction.widen()
        window.skipped = True
        self.has_updated |= bool(record.optimizers)
        if not update.judge:  # This continues a skip that was already counted.
            return
        self.counters.skipped_steps += 1
        self.counters.nonfinite_steps += _is_nonfinite(record)
        name_optimizers = len(self.optimizers.named) != 1 or not self.optimizers.named.keys() >= {*record.optimizers}
        message = self.skips.report(update, window, name_optimizers=name_optimizers)
        if is_alarm:
            raise Alarm(message, record, update.verdict.since)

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
            self.brain().clip_gradients(update.parameters[name], norm)
        self.apply(window, optimizers)
        self.counters.optimizer_step += not window.applied  # A window counts once, however many updates it has.
        window.applied = True

    def _correction(self, window: Window, stats: GradStats, name: str, optimizer: Optimizer) -> float:
        """The factor that turns the optimizer's gradients into those of the weighted mean loss, unscaled."""
        factor = self.weighting.correction(window, stats, name)
        if stats.scale is None or has_unscaled(self.scaling.scaler, optimizer):
            return factor
        if not any(loss.is_scaled for loss in window.judged) and any(stats.norms.values()):
            raise RuntimeError(
                "These gradients were not scaled, so fp16 cannot unscale them. Call self.backward(loss) "
                "or self.scaler.scale(loss).backward() in place of loss.backward()."
            )
        return factor / stats.scale if stats.scale else math.nan

    def state_dict(self) -> dict[str, Any]:
        return {**self.weighting.state_dict(), "scaler": self.scaling.state_dict(), "guards": self.guards.state_dict()}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.weighting.load_state_dict(state)
        self.scaling.load_state_dict(state["scaler"])
        self.guards.load_state_dict(state["guards"])
        self.transaction.expect_changes()  # The modules are loaded too.


def _is_nonfinite(record: StepRecord) -> bool:
    return not record.is_finite and not record.overflowed


def _has_just_failed(window: Window, optimizers: tuple[str, ...]) -> bool:
    """A bad batch spends patience once, however often a critic is stepped on it."""
    earlier = [each.record for each in window.updates if each.record.optimizers == optimizers]
    return bool(earlier) and _is_nonfinite(earlier[-1])
