"""Finding the examples that have spoilt a window, and deciding with the other ranks what to do."""

from __future__ import annotations

import functools
import math
import statistics
from collections.abc import Mapping
from typing import NamedTuple

from brain_core.context import RunContext
from brain_core.distributed.collectives import gather_from_ranks
from brain_core.interception import is_users
from brain_core.logs import logger
from brain_core.records import StepRecord
from brain_core.recovery.lockstep import Abandoned
from brain_core.recovery.salvage.batches import KeptBatch, Uncuttable
from brain_core.recovery.salvage.filter import NonFiniteFilter
from brain_core.recovery.salvage.kept_window import KeptWindow
from brain_core.recovery.salvage.search import Fault, Trial, find_culprits
from brain_core.state.backup import is_nonfinite

#: For some batches, the cause for each row at fault.
Findings = Mapping[KeptBatch, dict[int, str]]

# Without its first bad examples a batch gets other random draws, which may bring out more.
_SEARCHES = 3
# A culprit grows the normalisation statistics this many times as much as ordinary examples do (taken as 10% or more).
_POISON = 30
_SAMPLES = 5
_SAMPLE_SIZE = 4


class _Vote(NamedTuple):
    """Whether a rank can go on, why not if the user should know, and whether it has found examples to drop."""

    goes_on: bool
    obstacle: str = ""
    has_found: bool = False


class BadExampleFinder:
    """Drops bad examples: on sight where the filter is sure of them, and otherwise after a search.

    Attributes:
        unsalvaged: The examples at fault in a window that is to be skipped all the same.
    """

    def __init__(self, context: RunContext, window: KeptWindow, known: NonFiniteFilter, *, is_quiet: bool) -> None:
        self._context = context
        self._window = window
        self._cutter = window.cutter
        self.filter = known
        self.unsalvaged: Findings = {}
        self._searches_left = _SEARCHES
        self._is_poisoned = False  # Whether it was the normalisation statistics that the window has spoilt.
        self._has_explained = False
        self._explain = logger.info if is_quiet else logger.warning

    def open(self) -> None:
        """Begin a window."""
        self._searches_left = _SEARCHES
        self.unsalvaged = {}

    def drop_on_sight(self, kept: KeptBatch) -> None:
        """Before the first pass. A batch that would be left with too little is for the search to judge."""
        try:
            count = self._cutter.count(kept)
        except Uncuttable:
            return
        if count - len(causes := self.filter.certain(kept)) >= max(count / 2, 2):
            kept.drop(causes)

    def may_search(self, record: StepRecord) -> bool:
        """Whether the window is worth undoing. Every rank must call this."""
        if not self._searches_left:
            return False
        self._is_poisoned = record.is_finite
        try:
            for kept in self._window.batches:
                self._cutter.count(kept)
            # No example is to blame for what a bad weight does to it.
            weights = self._context.modules.parameters()  # The pass itself may have spoilt a frozen one.
            vote = _Vote(not any(is_nonfinite(weight) for weight in weights if weight.requires_grad))
        except Uncuttable as error:
            vote = _Vote(False, str(error))
        is_routine = record.is_finite or (record.overflowed and (record.loss_scale or 0) > 1)
        return all(each.goes_on for each in self._poll(vote, explain=not is_routine))

    def search(self) -> None:
        """Drop the examples at fault, or else leave the window to fail again. Every rank must call this."""
        findings: Findings = {}
        try:
            findings, blames_data = self._culprits()
            # The user's step may update on a certain batch of the window, which must therefore be run.
            empties = any(len(causes) == len(kept.rows) for kept, causes in findings.items())
            blames_data = blames_data and not (empties and is_users(self._context.brain, "fit_batch"))
            vote = _Vote(blames_data, has_found=any(findings.values()))
        except Abandoned:
            vote = _Vote(False, "the step communicates with other ranks, so no rank can search by itself")
        except Uncuttable as error:
            vote = _Vote(False, str(error))
        except Exception as error:
            vote = _Vote(False, f"a pass over what select_examples gave has raised {error!r:.200}")
        votes = self._poll(vote, explain=not self._is_poisoned)
        if all(each.goes_on for each in votes) and any(each.has_found for each in votes):
            self._searches_left -= 1
            for kept, causes in findings.items():
                kept.drop(causes)
        else:
            self._searches_left = 0
            self.unsalvaged = findings
            if self._is_poisoned and all(each.goes_on for each in votes):
                self._context.guards.statistics.excuse()

    def _culprits(self) -> tuple[Findings, bool]:
        """This rank's bad examples, and whether they are at most half of its window."""
        batches = [kept for kept in self._window.batches if not kept.is_empty]
        examples = sum(kept.count for kept in self._window.batches)
        allowed = examples // 2 - sum(len(kept.dropped) for kept in self._window.batches)
        findings = {}
        for kept in batches:
            if kept.count > 1:
                self._window.check_sizes(kept)
            suspects = self.filter.suspects(kept)
            trial = self._poison_trial(kept) if self._is_poisoned else self._window.trial(kept, for_memory=False)
            faults = find_culprits(kept.rows, suspects, trial, allowed)
            findings[kept] = {row: suspects.get(row, fault.value) for row, fault in faults.items()}
            if (allowed := allowed - len(faults)) < 0:
                # So many failures may be the model's doing. Blame only rows that hold non-finite values.
                shown = [row for row, fault in faults.items() if row in suspects and fault is not Fault.BATCH]
                return findings if examples == 1 else {kept: {row: suspects[row] for row in shown}}, False
            if faults and len(rest := [row for row in kept.rows if row not in faults]) == 1:
                trial(rest)  # If the model cannot take one example alone, raise here and not in the real pass.
        return findings, True

    def _poison_trial(self, kept: KeptBatch) -> Trial:
        """All the data may be on another scale than the statistics, so a culprit must stand out from the others."""
        rows = kept.rows
        growth = functools.partial(self._window.growth, kept)
        size = max(min(len(rows) // _SAMPLES, _SAMPLE_SIZE), 2)
        samples = [rows[start : start + size] for start in range(0, len(rows) - size + 1, size)][:_SAMPLES]
        usual = statistics.median_low([each for each in map(growth, samples) if math.isfinite(each)] or [1.0])
        limit = 1 + _POISON * max(usual - 1, 0.1)
        return lambda part: None if growth(part) <= limit else Fault.STATISTICS

    def _poll(self, vote: _Vote, *, explain: bool) -> list[_Vote]:
        votes = gather_from_ranks(vote)
        if explain and not self._has_explained and (obstacle := max(each.obstacle for each in votes)):
            self._has_explained = True
            self._explain(f"Salvage cannot look for the bad examples, so such a step is skipped whole: {obstacle}.")
        return votes
