"""What happens when a guard raises the alarm."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from brain_core.guards.guard import TrainingDiverged
from brain_core.guards.panel import Alarm
from brain_core.logs import logger
from brain_core.state import TrainingState
from brain_core.update.window import Window


class AlarmResponse:
    """Recovers from an alarm if the run is set up to, and otherwise stops the run."""

    def __init__(self, brain: Any, state: TrainingState) -> None:
        self._brain = brain
        self._state = state

    def before_fit(self) -> None:
        """Called first in ``fit``, before anything is loaded or written."""

    @contextlib.contextmanager
    def watching(self, folder: Path | None) -> Iterator[None]:
        """Stand by during a ``fit`` whose state is loaded and ready."""
        recovery = self._state.recovery
        with recovery._watch(self._state, folder) if recovery else contextlib.nullcontext():
            yield

    def before_window(self) -> None:
        """Called before the first batch of a window is transferred."""

    def after_window(self, window: Window) -> None:
        """Called when a window has ended without an alarm."""
        if self._state.recovery is not None:
            self._state.recovery._after_window(window)

    def respond(self, alarm: Alarm, window: Window | None) -> None:
        """Return if training can go on. Raise :class:`TrainingDiverged` if not."""
        state, message = self._state, str(alarm)
        state.updater.drop_gradients()
        state.metrics.event("alarm", message)
        if state.recovery is not None:
            outcome = state.recovery._recover(alarm)
            if outcome.to_step is not None:
                logger.warning(f"{message}\n{outcome.message}")
                state.metrics.event("rollback", outcome.message, to_step=outcome.to_step)
                return
            message += f"\n{outcome.message}"
        raise TrainingDiverged(message) from None
