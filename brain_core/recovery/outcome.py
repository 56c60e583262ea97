"""Warning if a run ends far worse than its best."""

from __future__ import annotations

from brain_core.callback import BuiltIn, Priority
from brain_core.context import RunContext
from brain_core.logs import logger
from brain_core.protocols import Run
from brain_core.resume.saves import Saves


class Outcome(BuiltIn):
    """Warns of a run that ends far worse than its best with no alarm, since ``fit`` then returns as if it succeeded."""

    priority = Priority.OUTCOME

    def __init__(self, context: RunContext, saves: Saves) -> None:
        self._health = context.health
        self._event = context.event
        self._saves = saves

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
