"""What happens when a guard raises the alarm."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

from brain_core.callback import Batches, Callback
from brain_core.guards.guard import Alarm, TrainingDiverged
from brain_core.logs import logger
from brain_core.options import RunOptions
from brain_core.protocols import EventSink, Run
from brain_core.records import StepRecord
from brain_core.recovery.diagnosis import Failure, attempt, diagnose_state, diagnose_step, nonfinite_optimizer_state
from brain_core.recovery.incidents import Incidents
from brain_core.recovery.replay import replaying, take_over
from brain_core.recovery.rerun import FailedStep, Scene
from brain_core.recovery.rollback import Rewinder
from brain_core.recovery.values import copy_of
from brain_core.rng import capture_rng, preserved_rng
from brain_core.spans import Spans
from brain_core.stage import Stage
from brain_core.update.reading import to_host
from brain_core.update.window import Window

_ARMED_STEPS = 100


class AlarmResponse(Callback):
    """Explains an alarm, recovers from it if there is a ``rewinder``, and otherwise stops the run."""

    def __init__(
        self,
        scene: Scene,
        rewinder: Rewinder | None,
        folder: Path | None,
        options: RunOptions,
        spans: Spans,
        event: EventSink,
    ) -> None:
        self._scene, self._rewinder, self._incidents = scene, rewinder, Incidents(scene, folder)
        self._options, self._spans, self._event = options, spans, event
        self._guards = scene.state.updater.guards
        self._skips = self._armed_steps = 0
        self._rng: list[dict[str, Any]] = []
        self._copies: list[Any] = []

    def before_fit(self, start_fit: Callable[[], None]) -> None:
        """Called first in ``fit``, before anything is loaded or written. A replay may not return from it."""
        fit = self._incidents.count_fit()
        if replaying():
            take_over(self._scene, fit, start_fit)

    def around_batches(self, run: Run, stage: Stage, batches: Batches) -> contextlib.AbstractContextManager[Batches]:
        return contextlib.nullcontext(self._keeping_evidence(batches) if stage is Stage.TRAIN else batches)

    def answer(self, alarm: Alarm, window: Window | None = None) -> None:
        """Return if training can go on. Raise :class:`TrainingDiverged` if not."""
        with self._spans.span("alarm"):
            window = window if alarm.record is not None else None
            self._scene.driver.drop()
            with preserved_rng(self._scene.mesh.device):
                explained = attempt(lambda: self._explain(alarm, window))
            if isinstance(explained, Failure):
                explained = f"{alarm}\nThere is no diagnosis ({explained.text}).", ""
            message, incident = explained
            self._event("alarm", message + incident)
            if self._rewinder is not None:
                outcome = self._rewinder.recover(alarm, window.batches if window else ())
                if outcome.to_step is not None:
                    logger.warning(f"{message}\n{outcome.message}{incident}")
                    self._event("rollback", outcome.message, to_step=outcome.to_step)
                    return
                message += f"\n{outcome.message}"
            raise TrainingDiverged(message + incident) from None

    def _keeping_evidence(self, batches: Batches) -> Iterator[Any]:
        """Keep what it takes to rerun a window exactly.

        Unless patience is 0, an alarm for non-finite values follows a skip, so a healthy run keeps nothing.
        """
        counters, driver, follows_skip = self._scene.state.counters, self._scene.driver, False
        for batch in batches:
            if driver.window is None and (self._rng or counters.skipped_steps != self._skips):
                follows_skip, self._skips = counters.skipped_steps != self._skips, counters.skipped_steps
                self._armed_steps = _ARMED_STEPS if follows_skip else self._armed_steps - 1
                self._rng, self._copies = [], []
            if follows_skip:  # On the CPU the transfer makes no copy, and the step may write to its batch.
                self._copies.append(copy_of(batch))
            if self._armed_steps > 0 or not self._options.nonfinite_patience:
                self._rng.append(capture_rng(self._scene.mesh.device))
            yield batch

    def _explain(self, alarm: Alarm, window: Window | None) -> tuple[str, str]:
        """The alarm with its diagnosis, and the lines on its bundle. Both are the same on every rank."""
        state, step = self._scene.state, None
        if window is None or alarm.record is None:
            modules = state.layout.modules
            diagnosis = diagnose_state(modules, lambda: nonfinite_optimizer_state(modules, state.optimizers.named))
        else:
            step = FailedStep(
                record=alarm.record,
                batches=self._copies or window.batches,
                rng=self._rng if len(self._rng) == len(window.batches) else None,
                pristine=bool(self._copies),
                weights=window.weights,
                size=window.size,
                divisor=window.divisor,
                updates=sum(bool(update.record.optimizers) for update in window.updates),
                losses=to_host([loss.value for loss in window.judged]),
            )
            diagnosis = diagnose_step(self._scene, step, window.updates[-1].reading.bad_ranks)
        message = f"{alarm}\n{diagnosis.text}"
        return message, self._incidents.write(step, diagnosis, message)

    def state_dict(self) -> dict[str, Any] | None:
        """A rollback looks at the recent updates, and a resumed run must give the same answer."""
        if self._rewinder is None:
            return None
        state = self._rewinder.state_dict()
        state["ledger"]["recent"] = [dataclasses.asdict(record) for record in self._guards.recent]
        return state

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        if self._rewinder is not None:
            self._rewinder.load_state_dict(state)
            self._guards.recall(StepRecord(**fields) for fields in state["ledger"]["recent"])
