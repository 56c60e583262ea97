"""Running a batch that does not fit in memory in parts, in training and in evaluation."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import torch

from brain_core.context import RunContext
from brain_core.data.gaps import Gap
from brain_core.data.loader import recent_indices
from brain_core.data.view import BatchView
from brain_core.interception import is_users
from brain_core.logs import logger
from brain_core.recovery.lockstep import Abandoned, without_collectives
from brain_core.recovery.salvage.allocation import is_out_of_memory, release, without_garbage
from brain_core.recovery.salvage.batches import Cutter, KeptBatch, Uncuttable, Weigh
from brain_core.recovery.salvage.kept_window import KeptWindow
from brain_core.recovery.salvage.search import Fault, Rows, find_parts, halves
from brain_core.runner import Score
from brain_core.spans import NOTHING
from brain_core.state.discovery import Kind

_SPLITS_SHOWN = 5


T = TypeVar("T")


class _Shortage:
    """Logs the first few batches that are split for lack of memory."""

    def __init__(self, context: RunContext, weigh: Weigh) -> None:
        self._context = context
        self._weigh = weigh
        self._splits = 0

    def _tell_of_split(self, kept: KeptBatch) -> None:
        self._splits += kept.parts is not None
        if kept.parts is None or self._splits > _SPLITS_SHOWN:
            return
        stage = self._context.loop.frame
        last = " Later ones are not logged." if self._splits == _SPLITS_SHOWN else ""
        if self._splits == 1 and self._may_count_wrongly(kept):
            last = " Each counts by its examples: if the loss is a mean over tokens, override batch_weight."
        logger.warning(
            f"Batch {kept.number} of {stage.title(stage.epoch)} ran out of memory, so its {len(kept.rows)} "
            f"examples run in {len(kept.parts)} parts.{last}"
        )

    def _may_count_wrongly(self, kept: KeptBatch) -> bool:
        weight, examples = self._weigh(kept.batch)
        return weight == examples and not is_users(self._context.brain, "batch_weight")


class TrainingShortage(_Shortage):
    """Finds the parts in which the window is to be run again.

    It tells a few examples that are too big from a model for which nothing is small enough.
    """

    def __init__(self, context: RunContext, weigh: Weigh, window: KeptWindow) -> None:
        super().__init__(context, weigh)
        self._window = window
        self._lost_in_a_row = 0
        self._error: BaseException | None = None
        self._has_fitted = False

    def start_stage(self) -> None:
        """Called before the stage's first batch."""
        self._lost_in_a_row = 0
        self._error = None
        self._has_fitted = False

    def note_fit(self) -> None:
        """Called when some of a batch has gone through."""
        self._lost_in_a_row = 0
        self._has_fitted = True

    def end_stage(self) -> None:
        """Raise if no example of the stage has fitted in memory."""
        if self._error is not None and not self._has_fitted:
            raise _still_short("no example of this stage fits alone. Use a smaller model") from self._error

    @contextlib.contextmanager
    def _answering(self, error: BaseException, kept: KeptBatch) -> Iterator[None]:
        """For the block that finds the batch's parts."""
        self._error = error
        with _explaining(error):
            yield
        self._lost_in_a_row += kept.is_empty
        if self._lost_in_a_row > self._context.brain.nonfinite_patience:
            raise _still_short(
                f"of {self._lost_in_a_row} batch(es) in a row not one example fits alone. Use a smaller model, or look "
                "for a leak. If so many long examples in a row are expected, raise nonfinite_patience"
            ) from error
        self._tell_of_split(kept)

    def divide(self, kept: KeptBatch, error: BaseException) -> None:
        """Called once the window is undone, with the batch that has failed."""
        if type(kept.batch) is Gap and not kept.is_guess and self._window.stand_in() is not None:
            kept.is_guess = True  # Its stand-in was a whole batch. The window's next run takes only a few examples.
            return
        with self._answering(error, kept):
            self._window.cutter.count(kept)
            alone = self._context.mesh.ranks == 1
            if kept.is_empty:
                raise Uncuttable("nor do the examples fit that keep this rank in step. Use a smaller model")
            self._window.check_sizes(kept)
            if kept.parts is None and len(kept.rows) > 3 and alone:  # Halves mostly fit, and a trial costs a pass.
                kept.parts = halves(kept.rows)
                kept.is_guess = True
                return
            if kept.is_guess:  # Old garbage may be all that was in the way of the halves.
                kept.parts = None
                kept.is_guess = False
            with without_garbage():
                for other in () if alone else self._window.batches:  # They are to run again, with no other rank there.
                    if other is not kept and not other.is_empty and self._window.cutter.count(other):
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
                if (stand_in := self._window.stand_in()) is None:
                    raise Uncuttable("nothing has yet fitted that could keep this rank in step. Use a smaller model")
                self._trial(stand_in[0])(stand_in[1])  # It shows that no rank is left waiting inside the pass.

    def _trial(self, kept: KeptBatch) -> Callable[[Rows], Fault | None]:
        trial = self._window.trial(kept, for_memory=True)

        def fits(rows: Rows) -> Fault | None:
            try:
                return trial(rows)
            except ValueError:
                if len(rows) > 1 or self._window.refuses_singles:
                    raise
            self._window.refuses_singles = True
            return trial(rows)

        return fits


class EvaluationShortage(_Shortage):
    """Runs a batch of a validation, a test or a prediction, in parts if it must. No example is ever left out.

    Args:
        weigh: Gives a batch's weight, and its number of examples.
    """

    def __init__(self, context: RunContext, weigh: Weigh) -> None:
        super().__init__(context, weigh)
        self._transaction = context.state.new_transaction(*Kind)
        self._cutter = Cutter(context.brain_ref, weigh)

    @contextlib.contextmanager
    def stage(self) -> Iterator[None]:
        """For the block that runs a stage's batches."""
        self._cutter.start_stage(self._context.loop.frame.counter.batch_size)
        try:
            yield
        finally:
            self._transaction.release()

    def evaluate(self, batch: Any, loader: Any, score: Callable[[Any], Score]) -> list[Score]:
        """The scores of the batch, or of its parts."""
        kept, scores = self.run(batch, loader, score)
        if kept.parts is None:
            return scores
        whole = self._cutter.part(kept)
        parts = [self._cutter.part(kept, rows) for rows in kept.parts]
        shares = self._cutter.shares(whole, parts, list(map(len, kept.parts)))
        return [(loss, share * self._weigh(whole)[0]) for (loss, _), share in zip(scores, shares, strict=True)]

    def run(self, batch: Any, loader: Any, work: Callable[[Any], T]) -> tuple[KeptBatch, list[T]]:
        """The batch, whose ``parts`` say how it was split, and what ``work`` has given for each pass."""
        number = self._context.loop.frame.step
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

        together = self._context.mesh.ranks > 1
        with _explaining(error), without_garbage(), without_collectives() if together else NOTHING:
            self._cutter.count(kept)
            kept.parts = find_parts(halves(kept.rows), trial)[0]
        self._tell_of_split(kept)
        return kept, results

    def _attempt(self, batch: Any, work: Callable[[Any], T], results: list[T]) -> Exception | None:
        """Add the pass's result to ``results``, or else undo the pass and return its lack of memory."""
        logged = self._context.loop.frame.logged
        count = len(logged)
        self._transaction.begin()
        try:
            results.append(work(batch))
        except Exception as error:
            if not is_out_of_memory(error):
                raise
            release(error)
            self._transaction.undo()
            del logged[count:]
            return error
        return None

    def _too_big(self, kept: KeptBatch, row: int) -> str:
        stage = self._context.loop.frame
        name = f"row {row} of batch {kept.number}"
        if len(ids := BatchView(kept.batch).ids) == kept.count:
            name = f"the example {ids[row]}"
        elif kept.indices and len(kept.indices) == kept.count:
            name = f"the example at index {kept.indices[row]}"
        return (
            f"{name} of {stage.title(stage.epoch)} does not fit alone, and a result without it would be wrong. "
            "Shorten that example, take it out of the data, or use a device with more memory"
        )


class PredictionShortage(EvaluationShortage):
    """Counts by examples alone, since ``batch_weight`` may need labels."""

    def __init__(self, context: RunContext) -> None:
        def weigh(batch: Any) -> tuple[float, float]:
            count = context.loop.frame.count_examples(batch)
            return count, count

        super().__init__(context, weigh)

    def _may_count_wrongly(self, kept: KeptBatch) -> bool:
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
