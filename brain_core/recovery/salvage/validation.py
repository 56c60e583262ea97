"""Finding the examples that make a validation's or a test's loss NaN or infinite."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable
from typing import Any

import torch

from brain_core.checkpoints.finiteness import kinds_in
from brain_core.context import RunContext
from brain_core.data.loader import recent_indices
from brain_core.data.view import BatchView, as_tensor
from brain_core.host import to_host
from brain_core.recovery.lockstep import without_collectives
from brain_core.recovery.salvage.batches import Cutter, KeptBatch, Weigh
from brain_core.recovery.salvage.filter import NonFiniteFilter
from brain_core.recovery.salvage.search import Fault, Rows, find_culprits
from brain_core.rng import preserved_rng
from brain_core.runner import Score
from brain_core.spans import NOTHING
from brain_core.state.discovery import Kind

Scoring = Callable[[Any], list[Score]]

# A test holds on to its suspect batches, and in data with missing labels that may be all of them.
_MOST_KEPT = 16


class ValidationSearch:
    """Leaves out the examples whose data holds NaN or infinity, and names any others whose loss is not finite.

    Those others still count: the fault may be the model's, which a score without them would hide. Looking takes a
    host read for each batch, so only a fit's first validation is searched, and those after one that needed it.

    Attributes:
        clean_sets: The names of the sets that need no more searching. They are the same on every rank.
        examples: How many this rank has had in this validation.
        findings: For the batches of this validation, the cause for each row at fault.
    """

    def __init__(self, context: RunContext, weigh: Weigh, known: NonFiniteFilter) -> None:
        self._context = context
        self._filter = known
        self._cutter = Cutter(context.brain_ref, weigh)
        self._before_pass = context.state.new_transaction(*Kind)
        self._before_search = context.state.new_transaction(*Kind)
        self._can_search = True
        self.clean_sets: set[str | None] = set()
        self.examples = 0
        self.findings: dict[KeptBatch, dict[int, str]] = {}

    @property
    def is_on(self) -> bool:
        """Whether the set that is running is searched."""
        return self._context.loop.frame.data_name not in self.clean_sets

    def start_stage(self) -> None:
        mesh = self._context.mesh
        self._cutter.start_stage(self._context.loop.frame.counter.batch_size)
        self._can_search = not (mesh.ranks > 1 and mesh.evaluates_together)
        self.examples = 0
        self.findings = {}

    def end_stage(self) -> None:
        """Let go of the batches and the Brain."""
        self._before_pass.release()
        self._before_search.release()
        self.findings = {}

    def evaluate(self, batch: Any, loader: Any, score: Scoring) -> list[Score]:
        """The scores of the batch, or of what is left of it."""
        frame = self._context.loop.frame
        kept = self._cutter.keep(batch, frame.step, recent_indices(loader, frame.step))
        logged = len(frame.logged)
        self.examples += frame.count_examples(batch)
        self._before_pass.begin()
        scores = score(batch)
        if _are_finite(scores):
            return scores
        suspects: dict[int, str] = {}
        faults: dict[int, Fault] | None = None
        # The batch may be one that cannot be cut, or the pass may need the other ranks. The first result then stands.
        with contextlib.suppress(Exception):
            self._cutter.count(kept)
            suspects = self._filter.suspects(kept)
            faults = self._search(kept, suspects, score) if self._can_search else None
        if faults is None or any(fault is Fault.BATCH and row not in suspects for row, fault in faults.items()):
            self._can_search = self._can_search and bool(suspects)  # Else the model is at fault, in every batch.
            self.findings[kept] = suspects
            return scores
        self.findings[kept] = {row: suspects.get(row, fault.value) for row, fault in faults.items()}
        kept.drop({row: suspects[row] for row in faults if row in suspects})
        if not kept.dropped:
            return scores
        self._before_pass.undo()
        del frame.logged[logged:]
        return [] if kept.is_empty else score(self._cutter.part(kept))

    def _search(self, kept: KeptBatch, suspects: dict[int, str], score: Scoring) -> dict[int, Fault]:
        frame = self._context.loop.frame

        def trial(rows: Rows) -> Fault | None:
            try:
                with frame.ignoring_logs():
                    return None if _are_finite(score(self._cutter.part(kept, rows))) else Fault.LOSS
            finally:
                self._before_search.undo()

        mesh = self._context.mesh
        self._before_search.begin(wide=True)
        with without_collectives() if mesh.ranks > 1 else NOTHING, preserved_rng(mesh.device):
            return find_culprits(kept.rows, suspects, trial, kept.count)


class SuspectsInTest:
    """Notes the examples of a test whose data holds NaN or infinity, to name them if the test's loss is not finite.

    Nothing is left out, and no pass is made or read: the loaded batch is looked at on the host.
    """

    def __init__(self, context: RunContext, weigh: Weigh, known: NonFiniteFilter) -> None:
        self._context = context
        self._filter = known
        self._cutter = Cutter(context.brain_ref, weigh)
        self._findings: dict[KeptBatch, dict[int, str]] = {}

    def note(self, batch: Any, loader: Any) -> None:
        """Look at the test's next batch."""
        arrays = (as_tensor(array) for _, array in BatchView(batch).arrays())
        with contextlib.suppress(Exception):  # The batch may hold text, or be one whose examples cannot be told apart.
            if len(self._findings) < _MOST_KEPT and any(each.is_cpu and kinds_in(each) for each in arrays):
                frame = self._context.loop.frame
                kept = KeptBatch(batch, frame.step, recent_indices(loader, frame.step), [])
                self._cutter.start_stage(frame.counter.batch_size)
                self._cutter.count(kept)
                if suspects := self._filter.suspects(kept):
                    self._findings[kept] = suspects

    def take(self) -> dict[KeptBatch, dict[int, str]]:
        """The cause for each suspect row, which is then forgotten."""
        findings = self._findings
        self._findings = {}
        return findings


def _are_finite(scores: list[Score]) -> bool:
    """A batch without weight, such as one of padding alone, has no loss that counts."""
    return math.isfinite(sum(to_host([torch.as_tensor(loss) for loss, weight in scores if weight])))
