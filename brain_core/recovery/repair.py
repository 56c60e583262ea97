"""Making a repair prove itself against the weights that it has undone."""

from __future__ import annotations

import statistics
from typing import NamedTuple

from brain_core.guards import evidence
from brain_core.guards.divergence import DivergenceGuard
from brain_core.recovery.reference import Reference
from brain_core.recovery.snapshot_store import SnapshotStore
from brain_core.recovery.trial import Prober

# The undone weights are taken back only if the present ones lack this share of what they had learnt.
_CLEARLY = 0.02


class Failed(NamedTuple):
    """A repair that has not helped: what to tell the user, and whether the undone weights are clearly the better."""

    finding: str
    is_worse: bool


class RepairCheck:
    """Says which undone state is worth keeping, and compares it with the run's last weights."""

    def __init__(self, guard: DivergenceGuard, reference: Reference, prober: Prober) -> None:
        self._guard = guard
        self._reference = reference
        self._prober = prober

    def is_worth_keeping(self, store: SnapshotStore) -> bool:
        """Whether the weights that are about to be undone are the best so far that a rollback has given up."""
        history = self._guard.history
        is_wrecked = history.level > 2 * history.first or self._guard.has_exploded
        is_best = store.undone is None or history.level < store.undone.notes["level"]
        return self._guard.is_on and bool(history.count) and is_best and not (is_wrecked or history.is_surrogate)

    def failure(self, store: SnapshotStore) -> Failed | None:
        """After the last update, how the repair has failed, if it has. Every rank must call this."""
        undone = store.undone
        if undone is None or not self._prober.recent or (content := store.read(undone)) is None:
            return None
        probes = self._prober.probe_recent(self._reference.matched(content.local_values("modules")))
        if not probes or not all(each.is_comparable for each in probes) or (rise := evidence.mean_rise(probes)) < 0:
            return None
        old = statistics.fmean(each.old for each in probes)
        finding = (
            f"The rollback at step {undone.step} has not helped: on the last batches the weights that it undid have a "
            f"loss of {old:.4g}, and the run has ended at {old + rise:.4g}."
        )
        lost = evidence.share_lost(probes, self._guard.history.first, rise)
        return Failed(finding, evidence.is_unanimous(probes) and lost > _CLEARLY)
