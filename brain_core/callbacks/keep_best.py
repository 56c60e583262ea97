"""Keeping the checkpoints of the best validations."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from brain_core.callback import BuiltIn, Priority, built_in
from brain_core.callbacks.criterion import Criterion
from brain_core.checkpoints.checkpointer import rivals_of
from brain_core.distributed.collectives import run_on_main
from brain_core.guards import settings
from brain_core.logs import logger
from brain_core.parts import read_parts
from brain_core.protocols import Run
from brain_core.resume.good import BEST_BY
from brain_core.spans import all_of
from brain_core.stage import Stage


class KeepBest(BuiltIn):
    """Saves after each validation that is among the ``num_to_keep`` best. ``evaluate`` finds the best by the same key.

    It takes its turn after the other callbacks, so that its checkpoint holds what they have made of the validation.

    Of equal validations the earlier is kept, and no retention rule of the user's deletes the best.

    Args:
        min_key, max_key: The metric to lower or to raise: ``loss``, which is the default, or a name given to ``log``.
    """

    priority = Priority.KEEP_BEST

    def __init__(self, *, min_key: str | None = None, max_key: str | None = None, num_to_keep: int = 1) -> None:
        self.num_to_keep = settings.count(self, "num_to_keep", num_to_keep, least=1)
        self._criterion = Criterion(self, min_key, max_key)
        self.metric_key = self._criterion.key
        sign = -1 if self._criterion.is_max else 1
        self._marks = {BEST_BY: self._criterion.key, "best_sign": sign, "best_count": self.num_to_keep}

    def on_fit_start(self, run: Run) -> None:
        if run.checkpointer is None:
            raise ValueError("KeepBest saves checkpoints, so the Brain needs one: Brain(..., checkpointer=...).")

    def on_stage_end(self, run: Run, stage: Stage, metrics: Mapping[str, float], epoch: Any) -> None:
        if stage != Stage.VALID:
            return
        criterion = self._criterion
        value = criterion.read(metrics)
        kept = self._kept(run)
        if criterion.beats(value, None) and sum(not criterion.beats(value, other) for other in kept) < self.num_to_keep:
            self._save(run, value)

    def _save(self, run: Run, value: float) -> None:
        criterion = self._criterion
        key = self._criterion.key
        callbacks = built_in(read_parts(vars(run.hparams)).callbacks)
        with all_of(each.as_validated(run) for each in callbacks):  # The model's file gets the weights that scored.
            run.checkpointer.save_and_keep_only(
                meta={key: value, f"valid/{key}": value, "step": run.global_step, **self._marks},
                num_to_keep=self.num_to_keep,
                keep_recent=False,
                importance_keys=[],  # SpeechBrain's Checkpointer appends to its default.
                ckpt_predicate=self._owns,
                **{"max_keys" if criterion.is_max else "min_keys": [key]},
            )

    def on_fit_end(self, run: Run, error: BaseException | None) -> None:
        if error is None and not self._kept(run):
            logger.warning(f"KeepBest has saved nothing: no validation has had a finite {self._criterion.key}.")

    def _kept(self, run: Run) -> list[float]:
        key = self._criterion.key
        return run_on_main(lambda: [each.meta[key] for each in rivals_of(run.checkpointer) if self._owns(each)])

    def _owns(self, checkpoint: Any) -> bool:
        return bool(checkpoint.meta.get(BEST_BY) == self._criterion.key)
