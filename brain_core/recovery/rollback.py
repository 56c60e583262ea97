"""Answering an alarm by going back to a snapshot from before the divergence began."""

from __future__ import annotations

import copy
import dataclasses
import math
from collections.abc import Mapping
from typing import Any, NamedTuple

from torch import nn

from brain_core.callback import BuiltIn, Priority
from brain_core.context import RunContext
from brain_core.distributed.collectives import gather_from_ranks
from brain_core.diversion import own_folder
from brain_core.guards import settings
from brain_core.guards.guard import Alarm
from brain_core.logs import logger
from brain_core.protocols import Run
from brain_core.records import Step, StepRecord
from brain_core.recovery.divergence import BadStart, Damaged
from brain_core.recovery.futility import FutilityCheck
from brain_core.recovery.rates import Rates, as_rates, find_onset, limited, lowered_caps, note_highest, within
from brain_core.recovery.repair import RepairCheck
from brain_core.recovery.search import DEPTH, RateSearch
from brain_core.recovery.snapshot_store import SnapshotStore, StoredSnapshot
from brain_core.resume.autosave import SaveRequests
from brain_core.resume.settings import Settings
from brain_core.state.run import tensors_of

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


class Recovery(NamedTuple):
    """The step that the run went back to, or ``None`` if it must stop, and what to tell the user."""

    to_step: int | None
    message: str


class SearchOver(Alarm):
    """A search ends by going too far, so it goes back once more. That is part of the try that began it."""


@dataclasses.dataclass
class _Ledger:
    """What no rollback rewinds, and a checkpoint keeps.

    Attributes:
        undone: How many updates all tries have undone.
        due: The step of the next snapshot.
        answered: The step of the last alarm.
        restored: The step that the last try went back to.
        on_trial_until: A divergence that begins by this step means that the last try has failed.
        highest: The highest learning rates that led to the present weights.
        search: The search for a rate that is under way. It sets the caps.
        has_searched: Whether one was ever begun. A second would find the same.
    """

    tries: int = 0
    undone: int = 0
    due: int = 0
    answered: int = 0
    restored: int = 0
    on_trial_until: int = -1
    caps: Rates = dataclasses.field(default_factory=dict)
    highest: Rates = dataclasses.field(default_factory=dict)
    search: RateSearch | None = None
    has_searched: bool = False


class Rollback:
    """The ``recovery`` that answers an alarm by restoring a snapshot, and going on with the data that comes next.

    It rewinds modules, optimizers, schedulers, the scaler, guard statistics, the checkpointer's other recoverables
    and ``optimizer_step``. Where the learning rate may be the cause, it caps that for the rest of the run. A run
    whose rate was too high from the start begins again, and searches for one that works.

    A resumed run rolls back as an uninterrupted one does, unless it is resumed in its last three steps: it then has
    fewer batches to judge its last weights by.

    Args:
        max_tries: The most rollbacks in a run, over all its resumes. The next alarm stops it.
        lr_factor: The cap, as a share of the learning rate that was in use during the divergence.
        interval: The most steps between two snapshots.
        keep: How many snapshots are kept, each a copy of this rank's weights and optimizer state.
        on_disk: Whether they are kept under ``output_folder`` or in main memory. By default, large ones go to disk.
    """

    def __init__(
        self,
        *,
        max_tries: int = 5,
        lr_factor: float = 0.1,
        interval: int = 200,
        keep: int = 5,
        on_disk: bool | None = None,
    ) -> None:
        self.max_tries = settings.count(self, "max_tries", max_tries, least=0)
        self.lr_factor = settings.positive(self, "lr_factor", lr_factor, most=1.0)
        self.interval = settings.count(self, "interval", interval, least=1)
        self.keep = settings.count(self, "keep", keep, least=2)
        if not isinstance(on_disk, bool | None):
            raise ValueError(f"Rollback's on_disk must be true or false, not {on_disk!r}. It uses output_folder.")
        self.on_disk = on_disk

    def build_rewinder(
        self, context: RunContext, config: Settings, requests: SaveRequests, check: RepairCheck
    ) -> Rewinder:
        """Build the rewinder for one Brain. This object holds settings only, so several Brains can share it."""
        return Rewinder(self, context, config, requests, check)


class Rewinder(BuiltIn):
    """Takes one Brain's snapshots, and goes back to them, as a :class:`Rollback` says.

    Args:
        config: What the command has built the optimizers and schedulers with.
    """

    priority = Priority.ROLLBACK

    def __init__(
        self, settings: Rollback, context: RunContext, config: Settings, requests: SaveRequests, check: RepairCheck
    ) -> None:
        self._settings = settings
        self._context = context
        self._config = config
        self._requests = requests
        self._counters = context.counters
        self._optimizers = context.optimizers
        self._guard = context.guards.divergence
        self._check = check
        self._has_failed = False  # Whether the repair has ended no better than what it undid.
        self._stepped: list[Any] = []
        self.futility = FutilityCheck(context)
        self._start_afresh()

    @property
    def is_searching(self) -> bool:
        """Whether a search for a learning rate is under way."""
        return self._ledger.search is not None

    def can_reach(self, step: int) -> bool:
        """Whether a try is left, and a snapshot from before that step. Every rank must call this."""
        return self._ledger.tries < self._settings.max_tries and any(
            each.step < step for each in self._store.loadable()
        )

    def on_fit_start(self, run: Run) -> None:
        if self._settings.on_disk and self._context.folder is None:
            raise ValueError("Rollback(on_disk=True) keeps its snapshots under output_folder. Set that run option.")
        self._has_failed = False
        if not self._counters.global_step:
            self._start_afresh()
        settings = self._config
        settings.fit_rates(self._ledger.caps)
        settings.fit_rates(self._ledger.highest)
        self._optimizers.cap(self._ledger.caps)
        # An optimizer's state in a snapshot goes by the order of its parameters.
        self._store.snapshots = [
            each
            for each in self._store.snapshots
            if settings.has_same_order(each.notes.setdefault("built", settings.built))
        ]
        for each in self._store.snapshots:
            settings.fit_rates(each.notes["highest"], each.notes["built"])
            settings.fit_rates(each.notes["rates"], each.notes["built"])
        folder = own_folder(self._context.folder)
        self._store.open(folder and folder / "snapshots", self._counters.global_step)
        if self._store.snapshots:  # Those of an earlier process leave out weights that may yet be written to.
            self._context.state.note_frozen()
        else:
            self._take_snapshot()

    def on_step_end(self, run: Run, step: Step) -> None:
        if step.alarmed:
            return
        with self._context.spans.span("recovery"):
            if step.applied:
                self.futility.applied_at = self._counters.global_step
                note_highest(self._ledger.highest, self._optimizers.last_lrs)
                if self._ledger.search is not None:
                    self._climb(self._ledger.search, step)
                if not step.skipped and (self._counters.global_step >= self._ledger.due or self._has_none_to_fit()):
                    self._take_snapshot()
                    self.futility.keep(step)

    def on_fit_end(self, run: Run, error: BaseException | None) -> None:
        self.futility.keep(None)
        self._store.close(self._needed() if error is None else None)
        if error is not None:
            return
        if self._ledger.caps and not self._has_failed:
            logger.warning(self._verdict_on_rate())
        if loss := self._loss(1):
            logger.warning(f"The model may be undertrained: {loss}. Raise the number of epochs to train on.")

    def recover(self, alarm: Alarm, *, bad_data: bool) -> Recovery:
        """Go back to before the divergence. ``bad_data`` says that the alarm's batches were not finite themselves."""
        context = self._context
        ledger = self._ledger
        tries = self._settings.max_tries
        is_a_try = not isinstance(alarm, SearchOver)
        if is_a_try and ledger.tries >= tries:
            return Recovery(None, f"Rollback has used all {tries} of its tries (max_tries), so the run stops.")
        now = self._counters.global_step
        applied = self._counters.optimizer_step
        record = context.guards.recent[-1] if isinstance(alarm, Damaged) and context.guards.recent else alarm.record
        is_users = (
            alarm.record is not None and alarm.record.is_finite
        )  # The user's guard knows more than the loss shows.
        since = now if alarm.since is None else min(alarm.since, now)
        # Non-finite state that a save finds has affected no loss yet, so no update is known to be at fault.
        sudden = not isinstance(alarm, BadStart | SearchOver)
        if record is not None:
            alike = [each for each in context.guards.recent if each.optimizers == record.optimizers]
            since, sudden = find_onset([each for each in alike if each.step > ledger.answered], since)
        failed_again = since <= ledger.on_trial_until and not bad_data

        candidates = self._candidates(since, failed_again)
        caps = ledger.caps
        search = ledger.search
        suspect = failed_again or not sudden
        rates = "is left as it is: nothing points to it"
        if bad_data:
            rates = "is left as it is: the batches held non-finite values"
        elif record is not None and not record.optimizers:
            rates = "is left as it is: the updates of fit_batch are unguarded"
        elif search is not None:
            if suspect:
                caps = search.result()
                candidates = self._candidates(min(since, search.best_step()), False)
                # A resume may have lost the snapshots from before the best point, which is no reason to stop.
                candidates = candidates or self._store.loadable()
                search = None
                rates = f"is capped at {self._listed(caps)} from here on"
        elif candidates and candidates[0].notes["optimizer_step"] < applied:
            caps = self._lowered_caps(candidates[0], suspect=suspect)
            gentlest = self._gentlest_first(candidates, caps, applied) if caps != ledger.caps else candidates
            # After an explosion, a tenth of the rate may still be far too high.
            start = gentlest[0] if self._guard.has_exploded else candidates[0]
            # Slight damage comes from a rate that is only a little too high, so a cap is quicker than a search.
            is_slight = isinstance(alarm, Damaged) and not self._guard.shows_damage
            if not (is_users or is_slight) and (search := self._new_search(start, suspect=suspect)):
                candidates = gentlest if start is gentlest[0] else candidates
                failed = self._listed(search.failed)
                rates = f"now climbs from 1/{DEPTH} of {failed} until the loss turns, to find one that works"
            elif caps != ledger.caps:
                candidates = gentlest
                rates = f"may be the cause, so from here on it is capped at {self._listed(caps)}"
        if candidates and is_a_try and not is_users and self._check.is_worth_keeping(self._store):
            self._store.take_undone(now, {**self._notes(), "is_undone": True, "level": self._guard.history.level})
        snapshot = next((each for each in candidates if self._restore(each)), None)
        if snapshot is None:
            return Recovery(None, f"Rollback has no snapshot from before step {since}, so the run stops.")

        undone = applied - self._counters.optimizer_step
        begins_search = search and not ledger.search
        if search is not None:
            search.rewind(snapshot.step)
            caps = search.caps()
            ledger.has_searched = True
        if ledger.has_searched:
            self._guard.start.end()
        ledger.caps = caps
        ledger.search = search
        self._optimizers.cap(caps)
        ledger.highest = copy.deepcopy(snapshot.notes["highest"])
        ledger.tries += is_a_try
        ledger.undone += undone
        ledger.answered = now
        if not (bad_data or begins_search):  # Else a later alarm has no weights or rates of this try to blame.
            ledger.restored = snapshot.step
            ledger.on_trial_until = now + undone + _PROBATION
        ledger.due = now + self._gap()
        return Recovery(
            snapshot.step,
            f"Rolled back to step {snapshot.step}, undoing {undone} update(s), and going on with the next batch "
            f"(try {ledger.tries} of {tries}). The learning rate {rates}.",
        )

    def prove_repair(self) -> bool:
        """After the last update, say if a rollback has not helped. Return whether what it undid was put back."""
        if (failed := self._check.failure(self._store)) is None:
            return False
        self._has_failed = True
        undone = self._store.undone
        applied = self._counters.optimizer_step
        had_reached_limit = self._context.loop.limit_reached
        is_back = failed.is_worse and undone is not None and self._restore(undone)
        if had_reached_limit:  # Else the run would go on.
            self._counters.optimizer_step = applied
        self._ledger.undone += applied - self._counters.optimizer_step
        message = failed.finding + " So the run ends with those weights." * is_back
        logger.warning(message)
        self._context.event("warning", message)
        return is_back

    def fatal_loss(self) -> str:
        """If the tries have left next to nothing learnt, what to tell the user."""
        ledger = self._ledger
        keeps_failing = ledger.tries > 1 and self._counters.global_step <= ledger.on_trial_until
        # A run that is shorter than the gap between two snapshots loses most of its updates to any rollback.
        loss = self._loss(2 if keeps_failing and ledger.undone > _LEAST_INTERVAL else 10)
        return loss and f"Training has failed: {loss}. Mend the cause that their alarms name."

    def _loss(self, factor: int) -> str:
        """What the tries have cost, if that is over ``factor`` times what is left and nothing has made up for it."""
        ledger = self._ledger
        kept = self._counters.optimizer_step
        if self._context.loop.limit_reached or ledger.undone <= factor * kept:
            return ""
        return (
            f"{ledger.tries} rollback(s) have undone {ledger.undone} of the run's {kept + ledger.undone} updates, "
            "and the data has run out"
        )

    def state_dict(self) -> dict[str, Any]:
        preempted = any(gather_from_ranks(self._requests.preemption.caught))
        snapshots = self._store.state_dict(_SECONDS_WHEN_PREEMPTED if preempted else math.inf)
        # A rollback looks at the recent updates, and a resumed run must give the same answer.
        names = [field.name for field in dataclasses.fields(StepRecord)]
        recent = [{name: getattr(each, name) for name in names} for each in self._context.guards.recent]
        return {"ledger": {**dataclasses.asdict(self._ledger), "recent": recent}, "snapshots": snapshots}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        known = {field.name for field in dataclasses.fields(_Ledger)}
        self._ledger = _Ledger(**{name: value for name, value in state["ledger"].items() if name in known})
        self._ledger.search = RateSearch(**search) if (search := state["ledger"].get("search")) else None
        self._store.load_state_dict(state["snapshots"])
        self._context.guards.recall(StepRecord(**fields) for fields in state["ledger"]["recent"])

    def _start_afresh(self) -> None:
        settings = self._settings
        reach = _REACH * max(settings.interval, _PROBATION)
        self._ledger = _Ledger()
        self._store = SnapshotStore(self._context, self._config, settings.keep, reach, on_disk=settings.on_disk)

    def _take_snapshot(self) -> None:
        if not any(map(nn.parameter.is_lazy, tensors_of(self._context.modules))):
            self._store.take(self._counters.global_step, self._notes(), self._needed())
            self._ledger.due = self._counters.global_step + self._gap()

    def _notes(self) -> dict[str, Any]:
        used = self._optimizers.last_lrs
        note_highest(self._ledger.highest, used, read_tensors=True)
        return {
            "optimizer_step": self._counters.optimizer_step,
            "highest": copy.deepcopy(self._ledger.highest),
            "rates": as_rates(used),
            "built": self._config.built,
        }

    def _restore(self, snapshot: StoredSnapshot) -> bool:
        if not self._store.restore(snapshot):
            return False
        self._counters.optimizer_step = snapshot.notes["optimizer_step"]
        self._config.apply(snapshot.notes["built"])
        self._context.damage.end(self._counters.global_step)
        return True

    def _has_none_to_fit(self) -> bool:
        """Whether a hook has just put in an optimizer that cannot load any of the snapshots."""
        before = self._stepped
        self._stepped = [*self._optimizers.named.values()]
        return before != self._stepped and not self._store.loadable()

    def _new_search(self, snapshot: StoredSnapshot, *, suspect: bool) -> RateSearch | None:
        """Start a rate search if the divergence goes back to the initial weights, since no rate is known to work."""
        guard = self._guard
        is_off = guard.history.is_surrogate or not guard.is_on
        rose_at_once = guard.sound_until() <= guard.start.first_step + _MARGIN
        if is_off or self._ledger.has_searched or not _is_initial(snapshot) or not (suspect or rose_at_once):
            return None
        note_highest(self._ledger.highest, self._optimizers.last_lrs, read_tensors=True)
        return RateSearch(copy.deepcopy(self._ledger.highest)) if any(map(any, self._ledger.highest.values())) else None

    def _climb(self, search: RateSearch, step: Step) -> None:
        ledger = self._ledger
        now = self._counters.global_step
        note_highest(ledger.highest, self._optimizers.last_lrs, read_tensors=True)
        search.note(now, sum(update.record.loss or 0.0 for update in step.updates), ledger.highest)
        ledger.caps = search.caps()
        self._optimizers.cap(ledger.caps)
        if search.is_over():
            best = int(search.best_step())
            raise SearchOver(
                f"The search for a learning rate is over at step {now}: the loss was lowest by step {best}.", since=best
            )

    def _needed(self) -> StoredSnapshot | None:
        """The snapshot that would be restored if what the guards now suspect became an alarm."""
        guards = self._context.guards.guards
        doubts = [guard.sound_until() for guard in guards if hasattr(guard, "sound_until")]
        if self._ledger.search is not None:
            doubts = [self._ledger.search.best_step()]
        since = max(min([self._counters.global_step, *doubts]), 1)
        return next(iter(self._candidates(since, failed_again=False)), None)

    def _gap(self) -> int:
        return min(self._settings.interval, max(_LEAST_INTERVAL, self._counters.optimizer_step // 10))

    def _candidates(self, since: float, failed_again: bool) -> list[StoredSnapshot]:
        """The snapshots from before ``since``, best first: the latest that is well before it and any failed try."""
        clear = min(since - _MARGIN, self._ledger.restored) if failed_again else since - _MARGIN
        before = [each for each in self._store.loadable() if each.step < since]
        return [each for each in reversed(before) if each.step < clear] + [e for e in before if e.step >= clear]

    def _gentlest_first(self, candidates: list[StoredSnapshot], caps: Rates, applied: int) -> list[StoredSnapshot]:
        """Prefer snapshots whose rates stayed within the caps: a warm-up can harm weights before the loss shows it."""
        best = candidates[0].notes
        if best["highest"] == self._ledger.highest:
            return candidates
        earliest = applied - _DETOUR * (applied - best["optimizer_step"])
        spared = [s for s in candidates if s.notes["optimizer_step"] >= earliest and within(s.notes["highest"], caps)]
        return spared + [each for each in candidates if each not in spared]

    def _lowered_caps(self, snapshot: StoredSnapshot, *, suspect: bool) -> Rates:
        ledger = self._ledger
        optimizers = self._optimizers
        note_highest(ledger.highest, optimizers.last_lrs, read_tensors=True)
        # A schedule with restarts may happen to be near zero at the snapshot or at the alarm.
        last = as_rates(optimizers.last_lrs)
        note_highest(last, snapshot.notes["rates"])
        return lowered_caps(
            ledger.caps, snapshot.notes["highest"], ledger.highest, last, self._settings.lr_factor, suspect=suspect
        )

    def _verdict_on_rate(self) -> str:
        ledger = self._ledger
        if ledger.search is not None or self._counters.global_step < ledger.answered + _LEAST_INTERVAL:
            return "The run has ended before Rollback could show that a lower learning rate works. Train for longer."
        return (
            f"The learning rate that worked is {self._listed(limited(ledger.highest, ledger.caps))}. "
            "Use it for your next run, in a new output folder, as the peak if there is a schedule."
        )

    def _listed(self, rates: Rates) -> str:
        shown = {name: ", ".join(f"{rate:.3g}" for rate in own) for name, own in rates.items()}
        several = len(self._optimizers.named) > 1
        return " and ".join(f"{text} for {name}" if several else text for name, text in shown.items())


def _is_initial(snapshot: StoredSnapshot) -> bool:
    """A lazy module has no weights before its first update."""
    return bool(snapshot.notes["optimizer_step"] <= 1)
