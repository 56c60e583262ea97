"""What happens when a guard raises the alarm."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any, NoReturn

from brain_core.callback import Batches, Callback
from brain_core.checkpoints.errors import NonFiniteState
from brain_core.checkpoints.finiteness import Baseline
from brain_core.checkpoints.wrappers import plain_state
from brain_core.data.gaps import Gap
from brain_core.distributed.collectives import gather_from_ranks
from brain_core.guards.guard import Alarm, TrainingDiverged
from brain_core.logs import logger
from brain_core.options import RunOptions
from brain_core.protocols import EventSink, Run
from brain_core.records import StepRecord
from brain_core.recovery.diagnosis import (
    Failure,
    attempt,
    diagnose_state,
    diagnose_step,
    has_gone_bad,
    nonfinite_optimizer_state,
)
from brain_core.recovery.incidents import Incidents
from brain_core.recovery.rehearsal import Scene
from brain_core.recovery.replay import replaying, take_over
from brain_core.recovery.rerun import FailedStep
from brain_core.recovery.rollback import Rewinder, SearchOver
from brain_core.recovery.values import copy_of, holds_bad_data
from brain_core.rng import capture_rng, preserved_rng
from brain_core.signals import uninterrupted
from brain_core.spans import Spans
from brain_core.stage import Stage
from brain_core.state.saves import Saves
from brain_core.update.reading import to_host
from brain_core.update.window import Window

#: A guard's alarm, and a save that has found state which is not finite, whoever asked for it.
ALARMS = (Alarm, NonFiniteState)
_ARMED_STEPS = 100
_FUTILE = (
    "With those weights, a batch that once trained well has no finite loss either. So the cause is neither the "
    "weights nor the data, and the run stops. Look for what no rollback restores, such as an annealed term or an "
    "attribute that is carried from step to step."
)


class AlarmResponse(Callback):
    """Explains an alarm, recovers from it if there is a ``rewinder``, and otherwise stops the run."""

    def __init__(
        self,
        scene: Scene,
        rewinder: Rewinder | None,
        saves: Saves,
        folder: Path | None,
        options: RunOptions,
        spans: Spans,
        event: EventSink,
    ) -> None:
        self._scene, self._rewinder, self._incidents = scene, rewinder, Incidents(scene, folder)
        self._options, self._spans, self._event = options, spans, event
        self._saves, self._health = saves, scene.state.health
        self._baseline = Baseline(scene.state.layout.modules)
        self._guards = scene.state.updater.guards
        self._skips = self._armed_steps = 0
        self._rng: list[dict[str, Any]] = []
        self._copies: list[Any] = []
        self._applied_by_last_try: int | None = None

    @property
    def is_searching(self) -> bool:
        """Whether a search for a learning rate is under way."""
        return self._rewinder is not None and self._rewinder.is_searching

    def before_fit(self, start_fit: Callable[[], None]) -> None:
        """Called first in ``fit``, before anything is loaded or written. A replay may not return from it."""
        fit = self._incidents.count_fit()
        if replaying():
            take_over(self._scene, fit, start_fit)

    def on_fit_start(self, run: Run) -> None:
        self._baseline.accept(plain_state(run.modules))

    @contextlib.contextmanager
    def _around_batches(self, run: Run, stage: Stage, batches: Batches) -> Iterator[Batches]:
        yield self._keeping_evidence(batches) if stage is Stage.TRAIN else batches
        if stage is Stage.TRAIN:
            self._inspect_modules()

    def on_fit_end(self, run: Run, error: BaseException | None) -> None:
        """A fit that returns has finite weights, and has learnt something."""
        if error is None:
            self._inspect_modules()
            if self._rewinder is not None and (loss := self._rewinder.fatal_loss()):
                self._health.condemn()
                self._event("alarm", loss)
                self._stop(loss)

    @contextlib.contextmanager
    def answering(self) -> Iterator[None]:
        """Answer an alarm from the block. That of a test is for the fit around it to answer, if there is one."""
        try:
            yield
        except ALARMS as alarm:
            if self._scene.state.bookmark.progress.current.stage is Stage.TEST:
                raise
            self.answer(alarm)

    def answer(self, cause: Alarm | NonFiniteState, window: Window | None = None) -> None:
        """Return if training can go on. Raise :class:`TrainingDiverged` if not."""
        now = self._scene.state.counters.global_step
        alarm = cause if isinstance(cause, Alarm) else Alarm(f"Training diverged by step {now}: {cause}")
        with self._spans.span("alarm"), uninterrupted():
            window = window if alarm.record is not None else None
            self._scene.driver.drop()
            with preserved_rng(self._scene.mesh.device):
                explained = attempt(lambda: self._explain(alarm, window))
            if isinstance(explained, Failure):
                explained = f"{alarm}\nThere is no diagnosis ({explained.text}).", ""
            message, incident = explained
            self._event("alarm", message + incident)
            was_finite = alarm.record is None or alarm.record.is_finite
            data_is_bad = alarm.blames_data or (
                window is not None and not was_finite and holds_bad_data(window.batches)
            )
            self._health.blame(now if alarm.since is None else alarm.since, now, data_is_bad=data_is_bad)
            if self._rewinder is not None:
                outcome = self._rewinder.recover(alarm, bad_data=data_is_bad)
                message += f"\n{outcome.message}"
                if outcome.to_step is not None:
                    self._event("rollback", outcome.message, to_step=outcome.to_step)
                    if was_finite or not self._is_futile(self._rewinder):
                        logger.warning(message + incident)
                        return
                    message += f"\n{_FUTILE}"
            self._stop(str(alarm), message.removeprefix(str(alarm)) + incident)

    def _is_futile(self, rewinder: Rewinder) -> bool:
        """After a second rollback with no step between, tell a stretch of bad batches from a fault outside them."""
        before, self._applied_by_last_try, sound = self._applied_by_last_try, rewinder.applied_at, rewinder.sound
        if before != rewinder.applied_at or not all(gather_from_ranks(sound is not None)) or sound is None:
            return False
        with preserved_rng(self._scene.mesh.device):
            return has_gone_bad(self._scene, sound)

    def _stop(self, cause: str, details: str = "") -> NoReturn:
        raise TrainingDiverged("\n".join(filter(None, [cause, self._saves.retreat()])) + details) from None

    def _inspect_modules(self) -> None:
        """Finite losses and gradients can still leave a weight or a buffer that is not."""
        faults = gather_from_ranks(self._baseline.fault(plain_state(self._scene.state.layout.modules)))
        if fault := next(filter(None, faults), None):
            step = self._scene.state.counters.global_step
            self.answer(
                Alarm(
                    f"Training diverged by step {step}: {fault[0]!r} has come to hold {fault[1]}, though no loss or "
                    "gradient showed it. Look for huge values in the data, such as fill values, and for an "
                    "optimizer's eps of 0."
                )
            )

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
                self._copies.append(copy_of(batch.stand_in if type(batch) is Gap else batch))
            if self._armed_steps > 0 or not self._options.nonfinite_patience:
                self._rng.append(capture_rng(self._scene.mesh.device))
            yield batch

    def _explain(self, alarm: Alarm, window: Window | None) -> tuple[str, str]:
        """The alarm with its diagnosis, and the lines on its bundle. Both are the same on every rank."""
        if isinstance(alarm, SearchOver):  # It was planned, so there is nothing to explain.
            return str(alarm), ""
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
        names = [field.name for field in dataclasses.fields(StepRecord)]
        state["ledger"]["recent"] = [{name: getattr(each, name) for name in names} for each in self._guards.recent]
        return state

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        if self._rewinder is not None:
            self._rewinder.load_state_dict(state)
            self._guards.recall(StepRecord(**fields) for fields in state["ledger"]["recent"])
