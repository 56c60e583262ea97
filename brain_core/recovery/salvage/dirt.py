"""Finding the examples that have spoilt a window, and deciding with the other ranks what to do."""

from __future__ import annotations

from collections.abc import Callable, Mapping

from brain_core.checkpoints.finiteness import kinds_in
from brain_core.distributed.collectives import gather_from_ranks
from brain_core.logs import logger
from brain_core.records import StepRecord
from brain_core.recovery.diagnosis import Failure, attempt
from brain_core.recovery.rehearsal import Scene
from brain_core.recovery.salvage.batches import Kept, Uncuttable
from brain_core.recovery.salvage.retakes import Retakes
from brain_core.recovery.salvage.screen import Screen
from brain_core.recovery.salvage.search import find_culprits
from brain_core.recovery.salvage.trials import Question

#: For some batches, the cause for each row at fault.
Findings = Mapping[Kept, dict[int, str]]

# Without its first bad examples a batch gets other random draws, which may bring out more.
_SEARCHES = 3


class Dirt:
    """Drops bad examples: on sight where the screen is sure of them, and otherwise after a search.

    Args:
        report: Lists examples that have cost their whole window. Every rank calls it.
    """

    def __init__(self, scene: Scene, retakes: Retakes, report: Callable[[Findings], object]) -> None:
        self._scene, self._retakes, self._cutter, self._report = scene, retakes, retakes.cutter, report
        self.screen = Screen()
        self._searches_left = _SEARCHES
        self._is_poisoned = False  # Whether it was the normalisation statistics that the window has spoilt.
        self._has_said: set[str] = set()

    def open(self) -> None:
        """Begin a window."""
        self._searches_left = _SEARCHES

    def drop_on_sight(self, kept: Kept) -> None:
        """Before the first pass. A batch that would be left with too little is for the search to judge."""
        try:
            count = self._cutter.count(kept)
        except Uncuttable:
            return
        if count - len(causes := self.screen.certain(kept)) >= max(count / 2, 2):
            kept.drop(causes)

    def may_search(self, record: StepRecord) -> bool:
        """Whether the window is worth undoing. Every rank must call this."""
        if not self._searches_left:
            return False
        obstacle, self._is_poisoned = None, record.is_finite
        try:
            for kept in self._retakes.batches:
                self._cutter.count(kept)
        except Uncuttable as error:
            obstacle = str(error)
        weights = self._scene.run.modules.parameters()
        if obstacle is None and any(set(kinds_in(weight)) - {"-inf"} for weight in weights):
            obstacle = ""  # No example is to blame for what such a weight does to it.
        obstacles = [each for each in gather_from_ranks(obstacle) if each is not None]
        if any(obstacles) and not (record.overflowed and (record.loss_scale or 0) > 1):
            self._say_once("cut", max(obstacles))
        return not obstacles

    def search(self) -> None:
        """Drop the examples at fault, or else leave the window to fail again. Every rank must call this."""
        found = attempt(self._culprits)
        findings, is_dirt = ({}, False) if isinstance(found, Failure) else found
        votes = gather_from_ranks((found if isinstance(found, Failure) else None, is_dirt, any(findings.values())))
        failures, are_dirt, have_found = zip(*votes, strict=True)
        if all(are_dirt) and any(have_found):
            self._searches_left -= 1
            for kept, causes in findings.items():
                kept.drop(causes)
            return
        self._searches_left = 0
        if (failure := next(filter(None, failures), None)) is None:
            self._report(findings)
        elif failure.abandoned:
            self._say_once("ranks", "the step communicates with other ranks, so no rank can search by itself")
        else:
            self._say_once("trial", f"a pass over what select_examples gave has raised {failure.text}")

    def _culprits(self) -> tuple[Findings, bool]:
        """What this rank finds, and whether that is at most half of its window."""
        batches = self._retakes.batches
        examples = sum(kept.count for kept in batches)
        allowed = examples // 2 - sum(len(kept.dropped) for kept in batches)
        suspects, findings = {kept: self.screen.suspects(kept) for kept in batches}, {}
        for kept in batches:
            trial = self._retakes.trial(kept, Question.STATISTICS if self._is_poisoned else Question.FINITE)
            faults = find_culprits(kept.rows, suspects[kept], trial, allowed)
            findings[kept] = {row: suspects[kept].get(row, fault.value) for row, fault in faults.items()}
            if (allowed := allowed - len(faults)) < 0:
                # So many failures may be the model's doing. Only what the data itself shows is held against it.
                return findings if examples == 1 else suspects, False
            if faults and len(rest := [row for row in kept.rows if row not in faults]) == 1:
                trial(rest)  # It raises now, and not in earnest, if the model cannot take one example alone.
        return findings, True

    def _say_once(self, kind: str, obstacle: str) -> None:
        if kind not in self._has_said:
            self._has_said.add(kind)
            logger.warning(f"Salvage cannot look for the bad examples, so such a step is skipped whole: {obstacle}.")
