"""Ending a run that has stopped getting better."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any

from brain_core.callback import BuiltIn, Callback
from brain_core.callbacks.criterion import Criterion
from brain_core.guards import settings
from brain_core.logs import logger
from brain_core.protocols import Run
from brain_core.stage import Stage

_NO_GAIN = "validation(s) have not beaten the best"


class EarlyStopping(BuiltIn):
    """Stops the fit after ``patience`` validations in a row with no gain, counted from the first finite one.

    Args:
        min_key, max_key: The metric to lower or to raise: ``loss``, which is the default, or a name given to ``log``.
        min_delta: A gain must beat the best so far by more than this.
    """

    storage_key = "EarlyStopping"

    def __init__(
        self, *, patience: int = 3, min_key: str | None = None, max_key: str | None = None, min_delta: float = 0.0
    ) -> None:
        self.patience = settings.count(self, "patience", patience, least=1)
        self.min_delta = min_delta if min_delta == 0 else settings.positive(self, "min_delta", min_delta)
        self._criterion = Criterion(self, min_key, max_key)
        self.metric_key = self._criterion.key
        self._best: float | None = None
        self._waited = 0
        self._has_validated = False

    def on_fit_start(self, run: Run) -> None:
        if not run.global_step:  # It may have served another run.
            self._best = None
            self._waited = 0

    def on_next_fit(self, run: Run, *, starts_over: bool, has_other_scores: bool) -> None:
        if has_other_scores:
            self._best = None
        if has_other_scores or starts_over or self.is_out_of_patience():
            self._waited = 0

    def is_out_of_patience(self) -> bool:
        return self._waited >= self.patience

    def on_stage_end(self, run: Run, stage: Stage, metrics: Mapping[str, float], epoch: Any) -> None:
        if stage != Stage.VALID:
            return
        value = self._criterion.read(metrics)
        if self._criterion.beats(value, self._best, self.min_delta):
            self._best = value
            self._waited = 0
            return
        self._has_validated = True
        if self._best is None:  # No value has been finite yet, as with a bad example, so there is none to beat.
            return
        self._waited += 1
        if self.is_out_of_patience():
            run.stop_training(f"{self._waited} {_NO_GAIN} {self._criterion.key}, {self._best:.4g}")

    def on_fit_end(self, run: Run, error: BaseException | None) -> None:
        if error is None and self._best is None:
            cause = f"no finite {self._criterion.key}" if self._has_validated else "no validation. Give fit a valid_set"
            logger.warning(f"EarlyStopping has seen {cause}.")

    def state_dict(self) -> dict[str, Any]:
        return {
            "key": self._criterion.key,
            "is_max": self._criterion.is_max,
            "best": self._best,
            "waited": self._waited,
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """A run that resumes with another key starts its count afresh."""
        is_same = (state["key"], state["is_max"]) == (self._criterion.key, self._criterion.is_max)
        self._best, self._waited = (state["best"], state["waited"]) if is_same else (None, 0)


def is_stop_lifted(callbacks: Iterable[Callback], reason: str) -> bool:
    """Whether a run was stopped early, and the command now has more patience, another key, or no such callback."""
    stoppers = (each for each in callbacks if isinstance(each, EarlyStopping))
    return _NO_GAIN in reason and not any(each.is_out_of_patience() for each in stoppers)
