"""A run's last words, if it ends in worse shape than it has been."""

from __future__ import annotations

from brain_core.callback import Callback
from brain_core.guards.health import Health
from brain_core.logs import logger
from brain_core.protocols import EventSink, Run
from brain_core.state.saves import Saves


class LastWords(Callback):
    """No guard has raised the alarm, so ``fit`` returns. It must not pass for a success all the same."""

    def __init__(self, health: Health, saves: Saves, event: EventSink) -> None:
        self._health, self._saves, self._event = health, saves, event

    def on_fit_end(self, run: Run, error: BaseException | None) -> None:
        if error is not None:
            return
        for warning in self._health.warnings():
            logger.warning(warning)
        if findings := self._health.findings():
            good = self._saves.describe_good()
            if not self._health.is_wrecked():
                cure = "Unless harder data or a new term in the loss explains that, try a lower learning rate."
            elif good:
                cure = "The same command with a lower learning rate goes on from it."
            else:
                cure = "Try a lower learning rate."
            message = (
                f"This run ends far worse than its best: {findings[0]}. {good and good + ' '}{cure} "
                "With DivergenceGuard in guards and Rollback as recovery, a run repairs this by itself."
            )
            logger.warning(message)
            self._event("warning", message)
