"""Running a batch that does not fit in memory in parts, in training and in evaluation."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch

from brain_core.data.loader import recent_indices
from brain_core.interception import is_users
from brain_core.logs import logger
from brain_core.recovery.lockstep import Abandoned, without_collectives
from brain_core.recovery.rehearsal import Scene
from brain_core.recovery.runner import Passes, Score
from brain_core.recovery.salvage.batches import Cutter, Kept, Uncuttable
from brain_core.recovery.salvage.notes import Notes, put_back
from brain_core.recovery.salvage.retakes import Retakes
from brain_core.recovery.salvage.search import Fault, Rows, find_parts, halves
from brain_core.recovery.salvage.trials import is_out_of_memory, release, without_garbage
from brain_core.spans import NOTHING

_SPLITS_SHOWN = 5


class _Shortage:
    """Tells a few batches that are too big from a model for which nothing is small enough."""

    def __init__(self, scene: Scene) -> None:
        self._scene = scene
        self._lost_in_a_row = self._splits = 0
        self._error: BaseException | None = None
        self._has_fitted = False

    def start_stage(self) -> None:
        """Called before its first batch."""
        self._lost_in_a_row, self._has_fitted, self._error = 0, False, None

    def note_fit(self) -> None:
        """Called when some of a batch has gone through."""
        self._lost_in_a_row, self._has_fitted = 0, True

    def end_stage(self) -> None:
        """A stage in which nothing has fitted is no success."""
        if self._error is not None and not self._has_fitted:
            raise _still_short("no example of this stage fits alone. Use a smaller model") from self._error

    @contextlib.contextmanager
    def _answering(self, error: BaseException, kept: Kept) -> Iterator[None]:
        """For the block that finds the batch's parts."""
        self._error = error
        try:
            yield
        except Uncuttable as obstacle:
            raise _still_short(str(obstacle)) from error
        except Abandoned:
            raise _still_short("its pass communicates with other ranks. Use smaller batches") from error
        self._lost_in_a_row += kept.is_empty
        if self._lost_in_a_row > self._scene.run.nonfinite_patience:
            raise _still_short(
                f"of {self._lost_in_a_row} batch(es) in a row not one example fits alone. Use a smaller model, or look "
                "for a leak. If so many long examples in a row are expected, raise nonfinite_patience"
            ) from error
        self._splits += kept.parts is not None
        if kept.parts is not None and self._splits <= _SPLITS_SHOWN:
            stage = self._scene.state.bookmark.progress.current
            last = " Later ones are not logged." if self._splits == _SPLITS_SHOWN else ""
            if self._splits == 1 and not is_users(self._scene.run, "batch_weight"):
                last = " Each counts by its examples: if the loss is a mean over tokens, override batch_weight."
            logger.warning(
                f"Batch {kept.number} of {stage.title(stage.epoch)} ran out of memory, so its {len(kept.rows)} "
                f"examples run in {len(kept.parts)} parts.{last}"
            )


class TrainingShortage(_Shortage):
    """Finds the parts in which the window is to be run again."""

    def __init__(self, scene: Scene, retakes: Retakes) -> None:
        super().__init__(scene)
        self._retakes = retakes

    def divide(self, kept: Kept, error: BaseException) -> None:
        """Called once the window is undone, with the batch that has failed."""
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
    """Scores a batch, in parts if it must. Each pass that fits counts at once.

    Attributes:
        cut: The stage's batches that have lost an example.
    """

    def __init__(self, scene: Scene, passes: Passes) -> None:
        super().__init__(scene)
        self._passes, self._notes = passes, Notes(scene.run, passes.logged)
        self._cutter = Cutter(scene.run, passes.weigh)
        self._previous: Kept | None = None
        self.cut: list[Kept] = []

    def start_stage(self) -> None:
        super().start_stage()
        self._notes.survey([])
        self._cutter.start_stage(self._scene.state.bookmark.progress.current.batch_size)
        self._previous, self.cut = None, []

    def evaluate(self, batch: Any, loader: Any) -> list[Score]:
        """The scores of the batch, or of its parts."""
        number = self._scene.state.counters.step
        kept = self._cutter.keep(batch, number, recent_indices(loader, number))
        outcome = self._attempt(batch)
        scores = self._in_parts(kept, outcome) if isinstance(outcome, Exception) else [outcome]
        if scores:
            self._previous = kept
            self.note_fit()
        return scores

    def _attempt(self, batch: Any, *, counts: bool = True) -> Score | Exception:
        saved = self._notes.take()
        outcome: Score | Exception
        try:
            outcome = self._passes.evaluate(batch)
        except Exception as error:
            if not is_out_of_memory(error):
                raise
            release(outcome := error)
        if isinstance(outcome, Exception) or not counts:
            put_back(saved)
        elif self._previous is None:
            self._notes.narrow(saved)
        return outcome

    def _in_parts(self, kept: Kept, error: Exception) -> list[Score]:
        cutter, losses, together = self._cutter, [], self._scene.mesh.ranks > 1

        def trial(rows: Rows) -> Fault | None:
            if isinstance(outcome := self._attempt(cutter.part(kept, rows)), Exception):
                return Fault.MEMORY
            losses.append(outcome[0])
            return None

        with self._answering(error, kept), without_garbage(), without_collectives() if together else NOTHING:
            parts, oversized = find_parts(halves(kept.rows), trial) if cutter.count(kept) > 1 else ([], [0])
            kept.drop(dict.fromkeys(oversized, Fault.MEMORY.value))
            kept.parts = parts or None
            if together and not parts:  # Another pass must show that no rank is left waiting inside this one.
                if self._previous is None:
                    raise Uncuttable("nothing has yet fitted on this rank. Use a smaller model")
                self._attempt(cutter.part(self._previous), counts=False)
        if oversized:
            self.cut.append(kept)
        if not parts:
            return []
        whole = cutter.part(kept)
        shares = cutter.shares(whole, [cutter.part(kept, rows) for rows in parts], list(map(len, parts)))
        return [(loss, share * self._passes.weigh(whole)[0]) for loss, share in zip(losses, shares, strict=True)]


def _still_short(why: str) -> Exception:
    return torch.OutOfMemoryError(f"A batch has run out of memory, and Salvage cannot help: {why}.")
