"""Running a batch that does not fit in memory in parts, in training and in evaluation."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import torch

from brain_core.data.batches import example_ids
from brain_core.data.gaps import Gap
from brain_core.data.loader import recent_indices
from brain_core.interception import is_users
from brain_core.logs import logger
from brain_core.recovery.lockstep import Abandoned, without_collectives
from brain_core.recovery.rehearsal import Scene
from brain_core.recovery.runner import Score
from brain_core.recovery.salvage.batches import Cutter, Kept, Uncuttable, Weigh
from brain_core.recovery.salvage.notes import Notes, put_back
from brain_core.recovery.salvage.retakes import Retakes
from brain_core.recovery.salvage.search import Fault, Rows, find_parts, halves
from brain_core.recovery.salvage.trials import is_out_of_memory, release, without_garbage
from brain_core.spans import NOTHING

_SPLITS_SHOWN = 5


T = TypeVar("T")


class _Shortage:
    """Tells of the first few batches that are split."""

    def __init__(self, scene: Scene, weigh: Weigh) -> None:
        self._scene = scene
        self._weigh = weigh
        self._splits = 0

    def _tell_of_split(self, kept: Kept) -> None:
        self._splits += kept.parts is not None
        if kept.parts is None or self._splits > _SPLITS_SHOWN:
            return
        stage = self._scene.state.bookmark.progress.current
        last = " Later ones are not logged." if self._splits == _SPLITS_SHOWN else ""
        if self._splits == 1 and self._may_count_wrongly(kept):
            last = " Each counts by its examples: if the loss is a mean over tokens, override batch_weight."
        logger.warning(
            f"Batch {kept.number} of {stage.title(stage.epoch)} ran out of memory, so its {len(kept.rows)} "
            f"examples run in {len(kept.parts)} parts.{last}"
        )

    def _may_count_wrongly(self, kept: Kept) -> bool:
        weight, examples = self._weigh(kept.batch)
        return weight == examples and not is_users(self._scene.run, "batch_weight")


class TrainingShortage(_Shortage):
    """Finds the parts in which the window is to be run again.

    It tells a few examples that are too big from a model for which nothing is small enough.
    """

    def __init__(self, scene: Scene, weigh: Weigh, retakes: Retakes) -> None:
        super().__init__(scene, weigh)
        self._retakes = retakes
        self._lost_in_a_row = 0
        self._error: BaseException | None = None
        self._has_fitted = False

    def start_stage(self) -> None:
        """Called before its first batch."""
        self._lost_in_a_row = 0
        self._error = None
        self._has_fitted = False

    def note_fit(self) -> None:
        """Called when some of a batch has gone through."""
        self._lost_in_a_row = 0
        self._has_fitted = True

    def end_stage(self) -> None:
        """A stage in which nothing has fitted is no success."""
        if self._error is not None and not self._has_fitted:
            raise _still_short("no example of this stage fits alone. Use a smaller model") from self._error

    @contextlib.contextmanager
    def _answering(self, error: BaseException, kept: Kept) -> Iterator[None]:
        """For the block that finds the batch's parts."""
        self._error = error
        with _explaining(error):
            yield
        self._lost_in_a_row += kept.is_empty
        if self._lost_in_a_row > self._scene.run.nonfinite_patience:
            raise _still_short(
                f"of {self._lost_in_a_row} batch(es) in a row not one example fits alone. Use a smaller model, or look "
                "for a leak. If so many long examples in a row are expected, raise nonfinite_patience"
            ) from error
        self._tell_of_split(kept)

    def divide(self, kept: Kept, error: BaseException) -> None:
        """Called once the window is undone, with the batch that has failed."""
        if type(kept.batch) is Gap and not kept.is_guess and self._retakes.stand_in() is not None:
            kept.is_guess = True  # Its stand-in was a whole batch. The window's next run takes only a few examples.
            return
        with self._answering(error, kept):
            self._retakes.cutter.count(kept)
            alone = self._scene.mesh.ranks == 1
            if kept.is_empty:
                raise Uncuttable("nor do the examples fit that keep this rank in step. Use a smaller model")
            self._retakes.check_sizes(kept)
            if kept.parts is None and len(kept.rows) > 3 and alone:  # Halves mostly do, and a trial costs a pass.
                kept.parts, kept.is_guess = halves(kept.rows), True
                return
            if kept.is_guess:  # Old garbage may be all that was in the way of the halves.
                kept.parts, kept.is_guess = None, False
            with without_garbage():
                for other in () if alone else self._retakes.batches:  # They are to run again, with no other rank there.
                    if other is not kept and not other.is_empty and self._retakes.cutter.count(other):
                        self._trial(other)((other.parts or [other.rows])[0])
                found, oversized = find_parts(kept.parts or halves(kept.rows), self._trial(kept))
            if found == kept.parts:  # Each fits in a trial, but not beside the gradients of those before it.
                if len(largest := max(found, key=len)) == 1:
                    raise Uncuttable("even single examples do not fit beside the gradients. Use a smaller model")
                found = [part for rows in found for part in (halves(rows) if len(rows) == len(largest) else [rows])]
            elif len(kept.rows) == 1:
                oversized = kept.rows
            kept.parts = found
            kept.drop(dict.fromkeys(oversized, Fault.MEMORY.value))
            if kept.is_empty and not alone:
                if (stand_in := self._retakes.stand_in()) is None:
                    raise Uncuttable("nothing has yet fitted that could keep this rank in step. Use a smaller model")
                self._trial(stand_in[0])(stand_in[1])  # It shows that no rank is left waiting inside the pass.

    def _trial(self, kept: Kept) -> Callable[[Rows], Fault | None]:
        trial = self._retakes.trial(kept, to_update=False)

        def fits(rows: Rows) -> Fault | None:
            try:
                return trial(rows)
            except ValueError:
                if len(rows) > 1 or self._retakes.refuses_singles:
                    raise
            self._retakes.refuses_singles = True
            return trial(rows)

        return fits


class EvaluationShortage(_Shortage):
    """Runs a batch of a validation, a test or a prediction, in parts if it must. No example is ever left out.

    Args:
        weigh: Gives a batch's weight, and its number of examples.
        logged: The values that the passes have logged.
    """

    def __init__(self, scene: Scene, weigh: Weigh, logged: list[Any]) -> None:
        super().__init__(scene, weigh)
        self._notes = Notes(scene.run, logged)
        self._cutter = Cutter(scene.run, weigh)
        self._is_first_pass = True

    def start_stage(self) -> None:
        self._notes.survey([])
        self._cutter.start_stage(self._scene.state.bookmark.progress.current.batch_size)
        self._is_first_pass = True

    def evaluate(self, batch: Any, loader: Any, score: Callable[[Any], Score]) -> list[Score]:
        """The scores of the batch, or of its parts."""
        kept, scores = self.run(batch, loader, score)
        if kept.parts is None:
            return scores
        whole = self._cutter.part(kept)
        parts = [self._cutter.part(kept, rows) for rows in kept.parts]
        shares = self._cutter.shares(whole, parts, list(map(len, kept.parts)))
        return [(loss, share * self._weigh(whole)[0]) for (loss, _), share in zip(scores, shares, strict=True)]

    def run(self, batch: Any, loader: Any, work: Callable[[Any], T]) -> tuple[Kept, list[T]]:
        """The batch, whose ``parts`` say how it was split, and what ``work`` has given for each pass."""
        number = self._scene.state.counters.step
        kept = self._cutter.keep(batch, number, recent_indices(loader, number))
        results: list[T] = []
        if (error := self._attempt(batch, work, results)) is None:
            return kept, results

        def trial(rows: Rows) -> Fault | None:
            if self._attempt(self._cutter.part(kept, rows), work, results) is None:
                return None
            if len(rows) == 1:
                raise Uncuttable(self._too_big(kept, rows[0]))
            return Fault.MEMORY

        together = self._scene.mesh.ranks > 1
        with _explaining(error), without_garbage(), without_collectives() if together else NOTHING:
            self._cutter.count(kept)
            kept.parts = find_parts(halves(kept.rows), trial)[0]
        self._tell_of_split(kept)
        return kept, results

    def _attempt(self, batch: Any, work: Callable[[Any], T], results: list[T]) -> Exception | None:
        """Add the pass's result to ``results``, or else undo the pass and return its lack of memory."""
        saved = self._notes.take()
        try:
            results.append(work(batch))
        except Exception as error:
            if not is_out_of_memory(error):
                raise
            release(error)
            put_back(saved)
            return error
        if self._is_first_pass:
            self._notes.narrow(saved)
            self._is_first_pass = False
        return None

    def _too_big(self, kept: Kept, row: int) -> str:
        stage = self._scene.state.bookmark.progress.current
        name = f"row {row} of batch {kept.number}"
        if len(ids := example_ids(kept.batch)) == kept.count:
            name = f"the example {ids[row]}"
        elif kept.indices and len(kept.indices) == kept.count:
            name = f"the example at index {kept.indices[row]}"
        return (
            f"{name} of {stage.title(stage.epoch)} does not fit alone, and a result without it would be wrong. "
            "Shorten that example, take it out of the data, or use a device with more memory"
        )


class PredictionShortage(EvaluationShortage):
    """Counts by examples alone, since ``batch_weight`` may need labels."""

    def __init__(self, scene: Scene, logged: list[Any]) -> None:
        def weigh(batch: Any) -> tuple[float, float]:
            count = scene.state.bookmark.progress.current.count(batch)
            return count, count

        super().__init__(scene, weigh, logged)

    def _may_count_wrongly(self, kept: Kept) -> bool:
        return False


@contextlib.contextmanager
def _explaining(error: BaseException) -> Iterator[None]:
    """Turn whatever keeps the block from splitting a batch into an error that says so."""
    try:
        yield
    except Uncuttable as obstacle:
        raise _still_short(str(obstacle)) from error
    except Abandoned:
        raise _still_short("its pass communicates with other ranks. Use smaller batches") from error


def _still_short(why: str) -> Exception:
    return torch.OutOfMemoryError(f"A batch has run out of memory, and Salvage cannot help: {why}.")
