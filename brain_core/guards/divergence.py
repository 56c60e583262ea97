"""When a rise of the loss gets a trial, and when the trials' results become an alarm."""

from __future__ import annotations

import copy
import dataclasses
import math
from collections.abc import Mapping, Sequence
from statistics import fmean
from typing import Any

from brain_core.guards import evidence, settings
from brain_core.guards.evidence import EXPLOSION, GROSS, PROBES, Probe
from brain_core.guards.guard import Guard
from brain_core.guards.history import LossHistory
from brain_core.guards.start import Start
from brain_core.records import APPLY, StepRecord, Verdict

# A suspicion that no trial has backed ends after this many ordinary losses.
_CALM = 3
# A run is healing while the rise of its loss keeps falling below this share of its least so far.
_HEALING = 0.9
# A run takes longer to heal the older it is, so trials of damaged weights are at least this share of its age apart.
_SPACING = 1 / 50
# After each trial that finds no damage the pause before the next doubles, up to this share of the run's age.
_LONGEST_PAUSE = 1 / 4
# The reference is renewed when the run has grown older by this share, so a long run pays for few copies.
_RENEWAL = 1 / 5
# A few small batches may be unlucky, so a rise on them must be this many times the usual change between two losses.
_BEYOND_NOISE = 2.0


@dataclasses.dataclass(slots=True)
class Suspicion:
    """A rise of the loss that has neither passed nor been cleared by a trial.

    Attributes:
        onset: The first step whose loss may have been affected.
        noticed: The first step whose loss is known to have been.
        raised_at: The history's count when the level was last above its limit.
        trial_ends: The history's count at which the trial in progress ends, or 0.
        probed: The training loss of each step that the trial has probed.
        probes: What those probes have shown. One that has failed is missing.
        trials: How many trials have ended.
        rises: The level's rise in each trial that has found damage, since the last that has not.
        lost: The share lost in the latest trial.
        finding: The latest trial's result, for the user.
    """

    onset: int
    noticed: int
    raised_at: int = 0
    trial_ends: int = 0
    probed: list[float] = dataclasses.field(default_factory=list)
    probes: list[Probe] = dataclasses.field(default_factory=list)
    trials: int = 0
    rises: list[float] = dataclasses.field(default_factory=list)
    lost: float = 0.0
    finding: str = ""


@dataclasses.dataclass(slots=True)
class _Schedule:
    """Keeps trials and copies few. Times are in the history's count.

    Attributes:
        due: When the next trial may begin.
        pause: The time between the last trial that found no damage and the next.
        urgent: A level that does not wait for ``due``.
        renewal: When the reference may next be renewed.
        overdue: When it is renewed even if the loss has made no progress.
    """

    due: int = 0
    pause: int = 0
    urgent: float = math.inf
    renewal: int = 0
    overdue: int = 0


class DivergenceGuard(Guard):
    """Stops a run whose weights are shown to be damaged, and are not healing.

    A rise of the loss only starts a trial, in which the present weights and the last good ones get the same batches.
    Harder data or a new term in the loss costs both alike, so it raises no alarm. One with a ``tolerance`` of 0.5 is
    built in; list your own in ``guards`` to retune it.

    Args:
        tolerance: The share of what was learnt that may be lost. Infinity turns the guard off.
        window: How many updates a mean loss covers, and a trial lasts.
        patience: How many trials in a row must find damage.
    """

    storage_key = "DivergenceGuard"

    def __init__(self, *, tolerance: float = 0.1, window: int = 20, patience: int = 3) -> None:
        self.tolerance = math.inf if tolerance == math.inf else settings.positive(self, "tolerance", tolerance)
        self.window = settings.count(self, "window", window, least=3)
        self.patience = settings.count(self, "patience", patience, least=1)
        self.start_afresh()

    def start_afresh(self) -> None:
        """Forget the losses so far. For a Brain, as are the other methods that ``Guard`` lacks."""
        self.history = LossHistory(self.window, self.tolerance)
        self.start = Start(due_at=self.window)
        self.suspicion: Suspicion | None = None
        self.schedule = _Schedule()

    @property
    def is_on(self) -> bool:
        """An infinite ``tolerance`` turns it off."""
        return self.tolerance < math.inf

    def check(self, record: StepRecord) -> Verdict:
        """Follow the loss. The alarm comes between two steps, where a trial can be made."""
        history = self.history
        is_raised = history.add(record)
        suspicion = self.suspicion
        if suspicion is None:
            if is_raised and self.is_on:
                self.suspect(onset=history.well_at + 1 if history.calm else record.step)
        elif history.level > history.limit:
            suspicion.raised_at = history.count
        elif history.calm >= _CALM and not suspicion.probes:
            # Damage may show in only a few batches, so it takes longer to be sure that it has healed.
            wait = self.patience * self.window if suspicion.rises else 0
            if history.count - suspicion.raised_at >= wait:
                self.suspicion = None
        return APPLY

    def suspect(self, onset: int) -> Suspicion:
        """Return the open suspicion, or else open one."""
        self.suspicion = self.suspicion or Suspicion(onset, self.history.step)
        return self.suspicion

    def sound_until(self) -> float:
        """The earliest step that an alarm could now blame. ``Rollback`` holds on to a snapshot from before it."""
        return math.inf if self.suspicion is None else self.suspicion.onset

    @property
    def shows_damage(self) -> bool:
        """Whether the latest trial has found gross damage, and the loss has not come back since."""
        return self.suspicion is not None and self.suspicion.lost > max(self.tolerance, GROSS) and self.is_raised

    @property
    def is_raised(self) -> bool:
        """Whether a suspicion is open, and the level or one of the latest losses is still high."""
        return self.suspicion is not None and (self.history.level > self.history.limit or self.history.calm < _CALM)

    @property
    def has_exploded(self) -> bool:
        """Whether the latest trial has found the weights worse than untrained ones."""
        return self.suspicion is not None and self.suspicion.lost > 1

    def wants_reference(self) -> bool:
        """Whether the weights that gave the latest loss are to become the reference."""
        history = self.history
        if self.suspicion is not None or not history.is_well:
            return False
        is_progress = abs(history.loss) <= history.level <= history.best
        return is_progress or history.count >= self.schedule.overdue

    def note_reference(self) -> None:
        """The reference has been renewed."""
        count = self.history.count
        gap = max(self.window, int(_RENEWAL * count))
        self.schedule.renewal = count + gap
        self.schedule.overdue = count + 3 * gap

    # A trial

    def wants_probe(self) -> bool:
        """Whether the step that has just ended is to be probed. It may begin a trial."""
        history = self.history
        suspicion = self.suspicion
        if suspicion is None or not history.limit < abs(history.loss) < math.inf:
            return False
        if not suspicion.trial_ends:
            is_due = history.count >= self.schedule.due or history.level > self.schedule.urgent
            if not is_due or history.level <= history.limit or history.step == suspicion.noticed:
                return False
            suspicion.trial_ends = history.count + self.window - 1
        probed = suspicion.probed
        return len(probed) < PROBES or (len(probed) < PROBES + 2 and abs(history.loss) > 2 * max(probed))

    def add_probe(self, probe: Probe | None) -> None:
        """Take in the probe of the latest step, or ``None`` if it has failed."""
        assert self.suspicion is not None
        self.suspicion.probed.append(abs(self.history.loss))
        self.suspicion.probes += [probe] if probe else []

    @property
    def is_trial_over(self) -> bool:
        return self.suspicion is not None and 0 < self.suspicion.trial_ends <= self.history.count

    def end_trial(self, *, have_jumped: bool, can_roll_back: bool) -> bool:
        """Weigh the probes, and return whether to raise the alarm. ``have_jumped`` is about the weights' sizes."""
        history = self.history
        suspicion = self.suspicion
        assert suspicion is not None
        probes = suspicion.probes
        lost = suspicion.lost = 0.0
        if probes:
            # The probed steps had the highest losses. They say how much of the level's rise is due to the weights.
            blame = min(evidence.mean_rise(probes) / (fmean(suspicion.probed) - history.best), 1.0)
            lost = self._share_lost(probes, blame * (history.level - history.best), have_jumped=have_jumped)
            self._note_result(suspicion, probes, lost)
        suspicion.trials += 1
        suspicion.trial_ends = 0
        suspicion.probed = []
        suspicion.probes = []
        # Damage that comes gradually is still slight in its first trial.
        is_worse = suspicion.lost > self.tolerance / (2 if suspicion.trials == 1 else 1)
        suspicion.rises = [*suspicion.rises, history.level - history.best] if is_worse else []
        is_lasting = suspicion.lost > self.tolerance and len(suspicion.rises) >= self.patience
        # Weights that are a little worse and have lively gradients are only disturbed, as by a schedule's restart.
        if is_lasting and lost <= GROSS and 2 * sum(each.has_faded for each in probes) <= len(probes):
            suspicion.rises = []
        if not suspicion.rises:
            self._pause(is_cleared=bool(probes) and lost <= min(self.tolerance, GROSS) / 4)
            return False
        self.schedule.due = history.count + max(int(_SPACING * history.count) - self.window, 0)
        self.schedule.urgent = math.inf
        # Where going back is possible, it is quicker than healing from weights that are worse than untrained ones.
        is_hopeless = can_roll_back and lost > max(self.tolerance, 1 if is_lasting else EXPLOSION)
        return is_hopeless or (is_lasting and not self._is_healing())

    def judge_at_once(self, probes: Sequence[Probe], *, have_jumped: bool) -> bool:
        """Whether the weights are grossly damaged, by a trial on the latest steps. It leaves no time to heal."""
        history = self.history
        # A less confident model wins on junk, and the first updates may overshoot. So old weights that are no better
        # than blank ones prove little.
        has_had_time = have_jumped and history.count >= self.window
        if probes and (has_had_time or evidence.has_learnt(probes, history.first) or evidence.has_exploded(probes)):
            rise = evidence.mean_rise(probes)
            lost = self._share_lost(probes, rise, have_jumped=have_jumped)
            if not (have_jumped or rise > _BEYOND_NOISE * history.noise or evidence.has_exploded(probes)):
                lost = min(lost, GROSS)  # That is enough for a warning, and not for an alarm.
            is_gross = evidence.is_unanimous(probes) and lost > max(self.tolerance, GROSS)
            if is_gross or self.suspicion is not None:
                self._note_result(self.suspect(onset=history.step), probes, lost)
            return is_gross
        return self.shows_damage

    def _share_lost(self, probes: Sequence[Probe], rise: float, *, have_jumped: bool) -> float:
        """The share of what was learnt that is lost, given by how much the weights have raised the mean loss."""
        first = self.history.first
        is_comparable = all(each.is_comparable for each in probes)
        if not (is_comparable or evidence.has_learnt(probes, first)):  # Learning does not even lower this loss.
            self.history.take_for_surrogate()
        if not self.history.is_surrogate and (
            is_comparable or evidence.has_collapsed(probes, first, have_jumped=have_jumped)
        ):
            return evidence.share_lost(probes, first, rise)
        if have_jumped and evidence.has_exploded(probes):
            return fmean(each.present for each in probes) / max(fmean(each.old for each in probes), 1e-30)
        return 0.0

    def _note_result(self, suspicion: Suspicion, probes: Sequence[Probe], lost: float) -> None:
        present = fmean(each.present for each in probes)
        old = fmean(each.old for each in probes)
        blank = evidence.mean_blank(probes, self.history.first)
        if self.history.is_surrogate or present > EXPLOSION * max(old, blank):
            size = "The loss has exploded"
        elif old < present < blank:
            size = f"That is {(present - old) / (blank - old):.0%} of what had been learnt"
        else:
            size = "The present ones are no better than untrained weights"
        suspicion.lost = lost if evidence.is_unanimous(probes) else 0.0
        loss = "an absolute loss" if self.history.is_surrogate else "a loss"
        suspicion.finding = (
            f"on the same batches the present weights have {loss} of {present:.4g}, and those from before step "
            f"{suspicion.onset} have {old:.4g}. {size}"
        )

    def _pause(self, *, is_cleared: bool) -> None:
        """After a trial that has found no damage. If it has cleared the weights, their loss is the new normal."""
        history = self.history
        schedule = self.schedule
        schedule.pause = min(max(2 * schedule.pause, self.window), int(_LONGEST_PAUSE * history.count))
        schedule.due = history.count + schedule.pause
        schedule.urgent = EXPLOSION * max(history.largest, history.level)
        if is_cleared:
            history.accept()
            self.suspicion = None
            schedule.renewal = schedule.overdue = 0

    def _is_healing(self) -> bool:
        """Whether the loss has reached a new low since its peak, in one of the latest trials."""
        assert self.suspicion is not None
        rises = self.suspicion.rises
        since_peak = rises[rises.index(max(rises)) :]
        earlier = max(len(since_peak) - self.patience + 1, 1)
        return min(since_peak[earlier:], default=math.inf) < _HEALING * min(since_peak[:earlier])

    def state_dict(self) -> dict[str, Any]:
        suspicion = self.suspicion and dataclasses.asdict(self.suspicion)
        return {
            "history": dataclasses.asdict(self.history),
            "start": dataclasses.asdict(self.start),
            "suspicion": suspicion and {**suspicion, "probes": [tuple(each) for each in suspicion["probes"]]},
            "schedule": dataclasses.asdict(self.schedule),
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """The command's settings win. A history of another ``window``, or from format 1, is of no use."""
        self.start_afresh()
        if state.get("history", {}).get("window") != self.window:
            return
        state = copy.deepcopy(state)
        self.history = LossHistory(**{**state["history"], "tolerance": self.tolerance})
        self.start = Start(**state["start"])
        self.schedule = _Schedule(**state["schedule"])
        if (suspicion := state["suspicion"]) and self.is_on:
            self.suspicion = Suspicion(**{**suspicion, "probes": [Probe(*each) for each in suspicion["probes"]]})
