"""What happens when a guard raises the alarm."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from brain_core.guards.guard import TrainingDiverged
from brain_core.guards.panel import Alarm
from brain_core.logs import logger
from brain_core.recovery.diagnosis import Failure, attempt, diagnose_state, diagnose_step, nonfinite_optimizer_state
from brain_core.recovery.incidents import count_fit, write_incident
from brain_core.recovery.replay import take_over
from brain_core.recovery.replaying import replaying
from brain_core.recovery.rerun import FailedStep
from brain_core.recovery.values import copy_of
from brain_core.rng import capture_rng, preserved_rng
from brain_core.state import TrainingState
from brain_core.update.reading import to_host
from brain_core.update.window import Window

_ARMED_STEPS = 100


class AlarmResponse:
    """Explains an alarm, recovers from it if the run is set up to, and otherwise stops the run.

    Attributes:
        armed: Whether this window keeps what it takes to rerun it exactly. Unless patience is 0, an alarm for
            non-finite values follows a skip, so a healthy run keeps nothing.
    """

    def __init__(self, brain: Any, state: TrainingState) -> None:
        self._brain = brain
        self._state = state
        self.armed = False
        self._folder: Path | None = None
        self._options: Any = None
        self._fit = ("", 0)
        self._skips = 0
        self._windows_left = 0
        self._follows_skip = False
        self._rng: list[dict[str, Any]] = []
        self._copies: list[Any] = []

    def before_fit(self) -> None:
        """Called first in ``fit``, before anything is loaded or written."""
        self._fit = count_fit(self._brain)
        if replaying():
            take_over(self._brain, self._fit)

    @contextlib.contextmanager
    def watching(self, folder: Path | None) -> Iterator[None]:
        """Stand by during a ``fit`` whose state is loaded and ready."""
        self._folder, self._options = folder, self._brain._core.options
        recovery = self._state.recovery
        with recovery._watch(self._state, folder) if recovery else contextlib.nullcontext():
            yield

    def before_window(self) -> None:
        """Called before the first batch of a window is transferred."""
        skips = self._state.counters.skipped_steps
        if self.armed or skips != self._skips or not self._options.nonfinite_patience:
            self._follows_skip, self._skips = skips != self._skips, skips
            self._windows_left = _ARMED_STEPS if self._follows_skip else self._windows_left - 1
            self.armed = self._windows_left > 0 or not self._options.nonfinite_patience
            self._rng, self._copies = [], []

    def note_batch(self, batch: Any) -> None:
        """Called before each micro-batch is transferred, while ``armed``."""
        if self._follows_skip:  # On the CPU the transfer makes no copy, and the step may write to its batch.
            self._copies.append(copy_of(batch))
        self._rng.append(capture_rng(self._state.layout.mesh.device))

    def after_window(self, window: Window) -> None:
        """Called when a window has ended without an alarm."""
        if self._state.recovery is not None:
            self._state.recovery._after_window(window)

    def respond(self, alarm: Alarm, window: Window | None) -> None:
        """Return if training can go on. Raise :class:`TrainingDiverged` if not."""
        state = self._state
        state.updater.drop_gradients()
        with preserved_rng(state.layout.mesh.device):
            explained = attempt(lambda: self._explain(alarm, window))
        if isinstance(explained, Failure):
            explained = f"{alarm}\nThere is no diagnosis ({explained.text}).", ""
        message, incident = explained
        state.metrics.event("alarm", message + incident)
        if state.recovery is not None:
            outcome = state.recovery._recover(alarm, window)
            if outcome.to_step is not None:
                logger.warning(f"{message}\n{outcome.message}{incident}")
                state.metrics.event("rollback", outcome.message, to_step=outcome.to_step)
                return
            message += f"\n{outcome.message}"
        raise TrainingDiverged(message + incident) from None

    def _explain(self, alarm: Alarm, window: Window | None) -> tuple[str, str]:
        """The alarm with its diagnosis, and the lines on its bundle. Both are the same on every rank."""
        brain, step = self._brain, None
        if window is None or alarm.record is None:
            optimizers = self._state.updater.optimizers.named
            diagnosis = diagnose_state(brain.modules, lambda: nonfinite_optimizer_state(brain.modules, optimizers))
        else:
            step = FailedStep(
                record=alarm.record,
                batches=self._copies or window.batches,
                rng=self._rng or None,
                pristine=bool(self._copies),
                weights=window.weights,
                size=window.size,
                divisor=window.divisor,
                updates=window.updates,
                losses=to_host([loss.value for loss in window.judged]),
            )
            diagnosis = diagnose_step(brain, step, window.reading.bad_ranks)
        message = f"{alarm}\n{diagnosis.text}"
        if self._folder is None:
            return message, ""
        return message, f"\n{write_incident(self._folder, brain, self._fit, step, diagnosis, message)}"
