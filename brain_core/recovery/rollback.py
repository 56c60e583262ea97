"""Answering an alarm by going back to a snapshot from before the trouble began."""

from __future__ import annotations

import contextlib
import copy
import dataclasses
import math
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from torch import nn

from brain_core.checkpoints.finiteness import kinds_in
from brain_core.distributed.collectives import gather_from_ranks
from brain_core.guards import settings
from brain_core.guards.guard import StepRecord
from brain_core.recovery.rates import Rates, as_rates, find_onset, lowered_caps, note_highest, within
from brain_core.recovery.shelf import Shelf, Snapshot
from brain_core.recovery.values import as_tensor, fields_of, is_mask

if TYPE_CHECKING:
    from brain_core.guards.panel import Alarm
    from brain_core.state import TrainingState
    from brain_core.update.window import Window

# A young run changes fast, so its snapshots are a tenth of its age apart, but at least this many steps.
_LEAST_INTERVAL = 20
# The updates just before the first bad step may be what caused it.
_MARGIN = 5
# A try has succeeded once the run is this many steps past the place where it failed.
_PROBATION = 100
# How many times as many updates may be undone to reach weights that no rate above the cap has touched.
_DETOUR = 3
# How many intervals the snapshots reach back, unless a guard suspects an earlier step.
_REACH = 10
# How long snapshots may hold up the checkpoint of a run that has been told to stop.
_SECONDS_WHEN_PREEMPTED = 2.0


class Outcome(NamedTuple):
    """The step that the run went back to, or ``None`` if it must stop, and what to tell the user."""

    to_step: int | None
    message: str


@dataclasses.dataclass
class _Ledger:
    """What no rollback rewinds, and a checkpoint keeps.

    Attributes:
        due: The step of the next snapshot.
        answered: The step of the last alarm.
        restored: The step that the last try went back to.
        on_trial_until: Trouble that begins by this step means that the last try has failed.
        highest: The highest learning rates that led to the present weights.
        last: The rates last used, as of the last checkpoint or the end of the last ``fit``.
        recent: The recent step records, likewise.
    """

    tries: int = 0
    due: int = 0
    answered: int = 0
    restored: int = 0
    on_trial_until: int = -1
    caps: Rates = dataclasses.field(default_factory=dict)
    highest: Rates = dataclasses.field(default_factory=dict)
    last: Rates = dataclasses.field(default_factory=dict)
    recent: list[dict[str, Any]] = dataclasses.field(default_factory=list)


class Rollback:
    """The ``recovery`` that answers an alarm by restoring a snapshot, and going on with the data that comes next.

    It rewinds modules, optimizers, schedulers, the scaler, guard statistics, the checkpointer's other recoverables
    and ``optimizer_step``. Where the learning rate may be the cause, it caps that for the rest of the run.

    Args:
        max_tries: The most rollbacks in a run, over all its resumes. The next alarm stops it.
        lr_factor: The cap, as a share of the learning rate that was in use during the trouble.
        interval: The most steps between two snapshots.
        keep: How many snapshots are kept, each a copy of this rank's weights and optimizer state in main memory.
            One more exists while a snapshot is being taken or restored.
        on_disk: Keep them under ``output_folder`` instead.
    """

    def __init__(
        self, *, max_tries: int = 5, lr_factor: float = 0.1, interval: int = 200, keep: int = 5, on_disk: bool = False
    ) -> None:
        self.max_tries = settings.count(self, "max_tries", max_tries, least=0)
        self.lr_factor = settings.positive(self, "lr_factor", lr_factor, most=1.0)
        self.interval = settings.count(self, "interval", interval, least=1)
        self.keep = settings.count(self, "keep", keep, least=2)
        if not isinstance(on_disk, bool):
            raise ValueError(f"Rollback's on_disk must be true or false, not {on_disk!r}. It uses output_folder.")
        self.on_disk = on_disk
        self._ledger = _Ledger()
        self._shelf = self._empty_shelf()
        self._state: TrainingState | None = None

    @contextlib.contextmanager
    def _watch(self, state: TrainingState, folder: Path | None) -> Iterator[None]:
        if self.on_disk and folder is None:
            raise ValueError("Rollback(on_disk=True) keeps its snapshots under output_folder. Set that run option.")
        step, optimizers = state.counters.global_step, state.updater.optimizers
        if not step:  # This object may have served another run.
            self._ledger, self._shelf = _Ledger(), self._empty_shelf()
        self._state, survivor = state, None
        optimizers.lr_caps = self._ledger.caps
        optimizers.last_lrs.update(self._ledger.last)
        state.updater.guards.recent.clear()
        state.updater.guards.recent.extend(StepRecord(**fields) for fields in self._ledger.recent)
        self._shelf.open(folder and folder / "snapshots", state.learnt(), step)
        try:
            if not self._shelf.snapshots:
                self._take_snapshot(state)
            yield
            survivor = self._needed(state, state.learnt())
        finally:
            self._catch_up(state)
            self._state = None
            self._shelf.close(survivor)

    def _after_window(self, window: Window) -> None:
        state = self._state
        assert state is not None
        if window.applied:
            note_highest(self._ledger.highest, state.updater.optimizers.last_lrs)
            if not window.skipped and state.counters.global_step >= self._ledger.due:
                self._take_snapshot(state)

    def _recover(self, alarm: Alarm, window: Window | None) -> Outcome:
        state, ledger = self._state, self._ledger
        assert state is not None
        if ledger.tries >= self.max_tries:
            return Outcome(None, f"Rollback has used all {self.max_tries} of its tries (max_tries), so the run stops.")
        now, applied = state.counters.global_step, state.counters.optimizer_step
        record, since = alarm.record, now if alarm.verdict.since is None else min(alarm.verdict.since, now)
        # What a save finds has spoilt no loss yet, so no update is known to be at fault.
        bad_data, sudden = False, True
        if record is not None:
            bad_data = not record.is_finite and window is not None and _holds_bad_data(window)
            alike = [each for each in state.updater.guards.recent if each.optimizers == record.optimizers]
            since, sudden = find_onset([each for each in alike if each.step > ledger.answered], since)
        failed_again = since <= ledger.on_trial_until and not bad_data

        parts = state.learnt()
        candidates = self._candidates(parts, since, failed_again)
        caps, left_because = ledger.caps, "nothing points to it"
        if bad_data:
            left_because = "the batches held non-finite values"
        elif record is not None and not record.optimizers:
            left_because = "fit_batch steps the optimizer by itself"
        elif candidates and candidates[0].notes["optimizer_step"] < applied:
            caps = self._lowered_caps(state, candidates[0], suspect=failed_again or not sudden)
            candidates = self._gentlest_first(candidates, caps, applied)
        snapshot = next((each for each in candidates if self._shelf.restore(parts, each)), None)
        if snapshot is None:
            return Outcome(None, f"Rollback has no snapshot from before step {since}, so the run stops.")
        state.counters.optimizer_step = snapshot.notes["optimizer_step"]
        state.updater.buffers.expect_changes()

        undone, capped = applied - state.counters.optimizer_step, caps != ledger.caps
        ledger.caps = state.updater.optimizers.lr_caps = caps
        ledger.highest = copy.deepcopy(snapshot.notes["highest"])
        ledger.tries += 1
        ledger.answered = now
        if not bad_data:  # Else the weights were never at fault, and later trouble is no return of this.
            ledger.restored, ledger.on_trial_until = snapshot.step, now + undone + _PROBATION
        ledger.due = now + self._gap(state)
        rates = f"may be the cause, so {self._caps(state)}" if capped else f"is left as it is: {left_because}"
        return Outcome(
            snapshot.step,
            f"Rolled back to step {snapshot.step}, undoing {undone} update(s), and going on with the next batch "
            f"(try {ledger.tries} of {self.max_tries}). The learning rate {rates}.",
        )

    def _state_dict(self) -> dict[str, Any]:
        preempted = False
        if self._state is not None:
            self._catch_up(self._state)
            preempted = any(gather_from_ranks(self._state.updater.requests()[0]))
        snapshots = self._shelf.state_dict(_SECONDS_WHEN_PREEMPTED if preempted else math.inf)
        return {"ledger": dataclasses.asdict(self._ledger), "snapshots": snapshots}

    def _load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._ledger = _Ledger(**copy.deepcopy(state["ledger"]))
        self._shelf.load_state_dict(state["snapshots"])

    def _catch_up(self, state: TrainingState) -> None:
        """Copy what else an answer depends on, so that a resumed run gives the same one."""
        self._ledger.last = as_rates(state.updater.optimizers.last_lrs)
        self._ledger.recent = [dataclasses.asdict(record) for record in state.updater.guards.recent]

    def _take_snapshot(self, state: TrainingState) -> None:
        modules, ledger, used = state.layout.modules, self._ledger, state.updater.optimizers.last_lrs
        if any(map(nn.parameter.is_lazy, (*modules.parameters(), *modules.buffers()))):
            return
        note_highest(ledger.highest, used, read_tensors=True)
        notes = {
            "optimizer_step": state.counters.optimizer_step,
            "highest": copy.deepcopy(ledger.highest),
            "rates": as_rates(used),
        }
        parts = state.learnt()
        self._shelf.take(parts, state.counters.global_step, notes, self._needed(state, parts))
        ledger.due = state.counters.global_step + self._gap(state)

    def _needed(self, state: TrainingState, parts: Mapping[str, Any]) -> Snapshot | None:
        """The snapshot that would be restored if what the guards now suspect became an alarm."""
        doubts = [guard._sound_until() for guard in state.updater.guards.guards if hasattr(guard, "_sound_until")]
        since = max(min([state.counters.global_step, *doubts]), 1)
        return next(iter(self._candidates(parts, since, failed_again=False)), None)

    def _empty_shelf(self) -> Shelf:
        return Shelf(self.keep, _REACH * max(self.interval, _PROBATION), self.on_disk)

    def _gap(self, state: TrainingState) -> int:
        return min(self.interval, max(_LEAST_INTERVAL, state.counters.optimizer_step // 10))

    def _candidates(self, parts: Mapping[str, Any], since: int, failed_again: bool) -> list[Snapshot]:
        """The snapshots from before the trouble, best first: the latest that is clear of it, and of a failed try."""
        clear = min(since - _MARGIN, self._ledger.restored) if failed_again else since - _MARGIN
        before = [each for each in self._shelf.fitting(parts) if each.step < since]
        return [each for each in reversed(before) if each.step < clear] + [e for e in before if e.step >= clear]

    def _gentlest_first(self, candidates: list[Snapshot], caps: Rates, applied: int) -> list[Snapshot]:
        """A warm-up that goes too high harms the weights before the loss shows it, so prefer some that it spared."""
        best = candidates[0].notes
        if caps == self._ledger.caps or best["highest"] == self._ledger.highest:
            return candidates
        earliest = applied - _DETOUR * (applied - best["optimizer_step"])
        spared = [s for s in candidates if s.notes["optimizer_step"] >= earliest and within(s.notes["highest"], caps)]
        return spared + [each for each in candidates if each not in spared]

    def _lowered_caps(self, state: TrainingState, snapshot: Snapshot, *, suspect: bool) -> Rates:
        ledger, optimizers = self._ledger, state.updater.optimizers
        note_highest(ledger.highest, optimizers.last_lrs, read_tensors=True)
        # A schedule with restarts may happen to be near zero at either end of the trouble.
        last = as_rates(optimizers.last_lrs)
        note_highest(last, snapshot.notes["rates"])
        return lowered_caps(
            ledger.caps, snapshot.notes["highest"], ledger.highest, last, self.lr_factor, suspect=suspect
        )

    def _caps(self, state: TrainingState) -> str:
        shown = {name: ", ".join(f"{cap:.3g}" for cap in own) for name, own in self._ledger.caps.items()}
        several = len(state.updater.optimizers.named) > 1
        listing = " and ".join(f"{text} for {name}" if several else text for name, text in shown.items())
        return f"from here on it is capped at {listing}"


def _holds_bad_data(window: Window) -> bool:
    """Whether the window's batches have non-finite values on any rank, other than in a mask."""
    fields = (as_tensor(field) for _, field in fields_of(window.batches))
    return any(gather_from_ranks(any(kinds_in(field) and not is_mask(field) for field in fields)))
