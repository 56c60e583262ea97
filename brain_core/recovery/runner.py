"""Who runs a batch for the loop. This one runs it once, as it is; Salvage's may run it again, or in parts."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from torch import Tensor

from brain_core.callback import Callback
from brain_core.data.gaps import Gap, without_gradients
from brain_core.protocols import Run
from brain_core.records import StepRecord
from brain_core.recovery.salvage.notes import Notes, put_back
from brain_core.stage import Stage
from brain_core.update.window import Window

#: A loss, and its weight in the stage's mean.
Score = tuple[Tensor | float, float]


class Passes(NamedTuple):
    """The Brain's ways with a batch as it was loaded.

    Attributes:
        weigh: Gives its weight, and its number of examples.
        train: Moves it to the device, trains on it, and returns its loss.
        evaluate: Likewise in the present stage of evaluation.
        finish: Makes any update that a window still owes.
        logged: The values that the passes have logged, until their step or batch has ended.
    """

    weigh: Callable[[Any], tuple[float, float]]
    train: Callable[[Any], Tensor | float]
    evaluate: Callable[[Any], Score]
    finish: Callable[[Window], None]
    logged: list[Any]


class Runner(Callback):
    """Runs each pass once."""

    def __init__(self, passes: Passes) -> None:
        self._passes = passes
        self._run: Run | None = None

    def on_stage_start(self, run: Run, stage: Stage, epoch: Any) -> None:
        self._run = run

    def train(self, window: Window) -> None:
        """Train on the window's latest batch."""
        batch = window.batches[-1]
        if type(batch) is not Gap or batch.stand_in is None:
            window.returned.append(self._passes.train(batch))
            return
        window.batches[-1] = batch.stand_in  # Callbacks and the diagnosis see the batch that ran, with a weight of 0.
        with without_gradients():
            window.returned.append(self._passes.train(batch))

    def finish(self, window: Window) -> None:
        """End a window that has had no update."""
        self._passes.finish(window)

    def evaluate(self, batch: Any, loader: Any) -> list[Score]:
        """Score a batch of the loader's."""
        if type(batch) is not Gap or batch.stand_in is None or self._run is None:
            return [self._passes.evaluate(batch)]
        # The stand-in's examples are scored elsewhere, so the user's own tallies must not count them again.
        notes = Notes(self._run, self._passes.logged)
        notes.survey([])
        saved = notes.take()
        score = self._passes.evaluate(batch)
        put_back(saved)
        return [score]

    def predict(self, batch: Any, loader: Any, predict: Callable[[Any], Any]) -> list[tuple[list[int] | None, Any]]:
        """What ``predict`` gives for the batch. Each result comes with its rows, or ``None`` if it is for all."""
        return [(None, predict(batch))]

    def review(self, window: Window, record: StepRecord) -> None:
        """See an update before the guards do, if it is not finite or would ruin normalisation statistics."""

    def state_dict(self) -> dict[str, Any] | None:
        return None

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """A run may drop Salvage when it resumes."""
