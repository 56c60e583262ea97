"""The fits of a program that calls ``fit`` more than once, and which of them a resume is in.

A resume passes over each fit that had finished by loading the checkpoint from its end. The program's own code between
two fits then finds the weights and the random state that it found the first time.
"""

from __future__ import annotations

import dataclasses
import json
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from brain_core.counters import Counters
from brain_core.state.loop import Position, is_counter, whole_number

# Keep the final checkpoints of the last few finished fits, and of more fits if they take little room.
_FEWEST_KEPT = 2
_MOST_KEPT = 32
_ROOM = 2**30


class Epochs(NamedTuple):
    """What can be told of a fit's epochs without going through them.

    Attributes:
        first: Unknown for a counter, which a checkpoint may have moved on.
        counter: The epoch counter's name among the recoverables, if it has one.
        limit: The run's ``optimizer_step_limit``.
    """

    first: int | None = None
    last: int | None = None
    counter: str | None = None
    limit: int | None = None

    @classmethod
    def of(cls, epochs: Any, counter: str | None, limit: int | None) -> Epochs:
        if is_counter(epochs):
            return cls(None, whole_number(getattr(epochs, "limit", None)), counter, limit)
        if isinstance(epochs, Sequence) and epochs:
            return cls(whole_number(epochs[0]), whole_number(epochs[-1]), None, limit)
        return cls(limit=limit)

    def follow(self, epoch: int | None) -> bool:
        """Whether these epochs are known to start after ``epoch``."""
        return self.first is not None and epoch is not None and self.first > epoch

    def exceed(self, other: Epochs) -> bool:
        """Whether these epochs are known to end later than ``other``, or at a higher step limit."""
        ends_later = self.last is not None and other.last is not None and self.last > other.last
        return ends_later or (other.limit is not None and (self.limit is None or self.limit > other.limit))


@dataclasses.dataclass
class Fit:
    """One call of ``fit``. Checkpoints are known by their ``unixtime``.

    Attributes:
        counts_on: Whether its epochs follow those of the fit before it.
        counts_before: The run's steps, applied updates and skipped updates when it began.
        reached: Its last epoch, once it has finished.
        end: Its last checkpoint, once it has finished.
        tested: The checkpoints that were tested after it.
        scores: What each ``evaluate`` after it returned.
        inherited: How many validations it has in common with the fit before it, once it has finished.
        validations: The rest of its history then, as JSON.
        scored_since: The checkpoints up to this one are of another model, or were scored on other validation data.
    """

    epochs: Epochs
    counts_on: bool = False
    counts_before: tuple[int, int, int] = (0, 0, 0)
    reached: int | None = None
    end: float | None = None
    tested: list[float] = dataclasses.field(default_factory=list)
    scores: list[float] = dataclasses.field(default_factory=list)
    scored_since: float = -math.inf
    inherited: int = 0
    validations: str = "[]"


class Fits:
    """Matches each call of ``fit`` with one that the run has made before, or else adds it.

    Attributes:
        records: The run's fits so far.
        number: The index in ``records`` of the current fit, or else of this Brain's last one.
        is_new: Whether that fit comes after all recorded fits.
        epochs: The epochs given to that fit.
        has_run_finished: Whether the latest checkpoint is from the end of its fit.
        lacks_weights: Whether the last fit was passed over with no checkpoint left to load.
        has_gap: Whether any fit was passed over that way, so the program's data may differ from the first time.
    """

    def __init__(self) -> None:
        self.records: list[Fit] = []
        self.number = -1
        self.is_new = True
        self.has_run_finished = self.lacks_weights = self.has_gap = False
        self._scores: Iterator[float] = iter(())
        self._next = 0
        self.epochs = Epochs()
        self._recorded = Epochs()  # The fit's epochs when the run last made it.
        self._is_used_up = False  # The last fit has reached the end of its epochs, or its limit.
        self._extends = False  # The command gives that fit more epochs or a higher limit.

    @property
    def is_passed_over(self) -> bool:
        """Whether the run had finished this fit, and begun a later one."""
        return 0 <= self.number < len(self.records) - 1

    @property
    def is_next(self) -> bool:
        """Whether this fit is the program's next after one that has finished."""
        return self.is_new and self.number > 0 and not self._extends

    @property
    def starts_over(self) -> bool:
        """Whether this is the program's next fit, and its epochs do not count on from the last one's."""
        return self.is_next and not self.records[-1].counts_on

    @property
    def changed_epochs(self) -> str | None:
        """How the command has changed the fit's epochs, if that is known."""
        then = self._recorded
        now = self.epochs
        is_known = None not in (then.last, now.last)
        return f"the last epoch from {then.last} to {now.last}" if is_known and then.last != now.last else None

    @property
    def changed_values(self) -> list[tuple[str, str]]:
        """The old and the new number of epochs and of steps, in each form that a key of hparams may have them."""
        then = self._recorded
        now = self.epochs
        pairs = [(then.limit, now.limit), (then.last, now.last)]
        if then.last is not None and now.last is not None:
            pairs.append((then.last + 1, now.last + 1))
        return [(str(old), str(new)) for old, new in pairs]

    def overshoot(self, epoch: int | None, updates: int) -> str | None:
        """If the command has lowered the fit's end to before ``epoch`` or ``updates``, describe that change."""
        then = self._recorded
        now = self.epochs
        if self.changed_epochs and epoch is not None and now.last is not None and epoch > now.last:
            return self.changed_epochs
        if then not in (Epochs(), now) and now.limit is not None and updates > now.limit:
            return f"optimizer_step_limit from {then.limit} to {now.limit}"
        return None

    def read(self, latest: Mapping[str, Any]) -> None:
        """Learn the run's fits from the Brain's state in its latest checkpoint, with that checkpoint's ``meta``."""
        state = latest.get("fits") or {"records": []}
        self.records = [Fit(**{**record, "epochs": Epochs(*record["epochs"])}) for record in state["records"]]
        self.has_run_finished = self._is_used_up = False
        if self.records and state["number"] == len(self.records) - 1:  # Else it was saved between two earlier fits.
            last = self.records[-1]
            position = Position(**latest["position"])
            last.end = latest["meta"]["unixtime"]
            last.reached = position.epoch
            is_at_end = last.epochs.last is not None and position.epoch == last.epochs.last
            is_at_end = is_at_end or latest["counters"]["optimizer_step"] == last.epochs.limit
            self.has_run_finished = position.remaining is None and (is_at_end or position.stopped is not None)
            self._is_used_up = self.has_run_finished and position.stopped is None

    def choose(self, epochs: Epochs) -> None:
        """Find the fit that a call with these epochs makes again, or else the place for a new one."""
        self.lacks_weights = False
        self.epochs = epochs
        self.number = self._match(epochs)
        self._recorded = self.records[self.number].epochs if self.number < len(self.records) else epochs
        # More epochs for a finished fit make a new one, so that the shorter command still gets its own weights.
        self._extends = self.number == len(self.records) - 1 and self._is_used_up and epochs.exceed(self._recorded)
        self.number += self._extends
        self.is_new = self.number == len(self.records)

    def _match(self, epochs: Epochs) -> int:
        records = self.records
        ahead = range(self._next, len(records))  # The fits that this Brain has not come to yet.
        with_counter = [
            at for at in ahead if epochs.counter is not None and records[at].epochs.counter == epochs.counter
        ]
        # A new Brain may begin at any fit that counts on, since its epochs tell which that is.
        candidates = with_counter or [at for at in ahead if at == self._next or records[at].counts_on]
        for at in candidates:
            if records[at].epochs == epochs:
                return at
        has_new_counter = epochs.counter and not with_counter and all(records[at].epochs.counter for at in ahead)
        if not ahead or has_new_counter or epochs.follow(records[-1].epochs.last):
            return len(records)
        # The command has changed a fit's epochs. One longer fit may stand for several that count on.
        return next(at for at in candidates if at + 1 not in candidates)

    def start(self, epochs: Any, position: Position, *, has_other_scores: bool) -> None:
        """Record the fit, once any checkpoint is loaded."""
        if self.is_passed_over:
            return
        self._is_used_up = False
        if not self.is_new:
            self.records[-1].epochs = self.epochs
            self.records[-1].end = None
            return
        self.records.append(fit := Fit(self.epochs))
        if self.number:
            before = self.records[-2]
            fit.scored_since = (before.end or -math.inf) if has_other_scores else before.scored_since
            if is_counter(epochs):
                follows = epochs.current > 0 and position.counter_value in (None, epochs.current)
            else:
                follows = self.epochs.follow(position.epoch if before.epochs.last is None else before.epochs.last)
            fit.counts_on = follows or self._extends

    def note_counts(self, counters: Counters) -> None:
        """Before a new fit's first step, record how far the run has come."""
        if self.is_new:
            self.records[-1].counts_before = counters.global_step, counters.optimizer_step, counters.skipped_steps

    def idle_steps(self, counters: Counters) -> int:
        """The fit's steps if the guards have skipped them all, and else 0. Idle fits at a run's start add up."""
        steps, applied, skipped = self.records[-1].counts_before if counters.optimizer_step else (0, 0, 0)
        steps = counters.global_step - steps
        is_idle = counters.skipped_steps - skipped >= steps and counters.optimizer_step <= applied
        return steps if is_idle and not self.is_passed_over else 0

    def finish(self, epoch: int | None, unixtime: float | None, *, was_loaded: bool) -> None:
        """End the fit, given the run's epoch, its latest checkpoint, and whether the fit began by loading one."""
        self.lacks_weights = self.is_passed_over and not was_loaded
        self.has_gap |= self.lacks_weights
        self._scores = iter(self.records[self.number].scores if self.lacks_weights else ())
        if not self.is_passed_over:
            self.records[-1].reached = epoch
            self.records[-1].end = unixtime
            self.records[-1].scores = []
        self._next = self.number + 1

    def note_history(self, validations: list[dict[str, Any]]) -> None:
        """Record a finished fit's history, since a resume that passes over it may no longer have its checkpoint."""
        if not self.is_passed_over:
            fit = self.records[-1]
            earlier = self.history(len(self.records) - 2) if fit.counts_on else []
            is_continued = json.dumps(validations[: len(earlier)]) == json.dumps(earlier)  # As text, NaN equals NaN.
            fit.inherited = len(earlier) * is_continued
            fit.validations = json.dumps(validations[fit.inherited :])

    def history(self, number: int) -> list[dict[str, Any]]:
        """The validations that a finished fit has returned."""
        first = next(at for at in range(number, -1, -1) if not self.records[at].inherited)
        return [each for fit in self.records[first : number + 1] for each in json.loads(fit.validations)]

    def note_test(self, unixtime: float) -> None:
        """A resume that passes over the last fit will test this checkpoint again."""
        if self.number >= 0 and not self.is_passed_over and unixtime not in self.records[-1].tested:
            self.records[-1].tested.append(unixtime)

    def note_score(self, loss: float) -> None:
        """Record a test loss, since a resume that passes over the last fit may no longer have its weights."""
        if self.number >= 0 and not self.is_passed_over:
            self.records[-1].scores.append(loss)

    def recorded_score(self) -> float | None:
        """If the fit was passed over without its weights, what the next ``evaluate`` returned the first time."""
        return next(self._scores, None)

    def holds_state(self, checkpoint: Any) -> bool:
        """Whether the checkpoint has a state of this fit that it can go on from."""
        unixtime = checkpoint.meta["unixtime"]
        if self.is_passed_over:
            return bool(unixtime == self.records[self.number].end)
        if self.is_new or self.number < 0 or self.records[-1].end is None:
            return True
        begun = self.records[-2].end if self.number else None
        end = self.records[-1].end
        # A fit that has trained nothing ends at the checkpoint of the one before it.
        return bool(unixtime == end or (begun or -math.inf) < unixtime <= end)

    def is_rival(self, checkpoint: Any) -> bool:
        """Whether the checkpoint's scores are on this fit's validation data, and were there by its end."""
        if not self.records:
            return True
        fit = self.records[min(self.number, len(self.records) - 1)]
        end = fit.end if self.is_passed_over and fit.end else math.inf
        return bool(fit.scored_since < checkpoint.meta["unixtime"] <= max([end, *fit.tested]))

    def needed(self, checkpoint_size: int) -> set[float | None]:
        """The checkpoints that a resume would load for the finished fits, if each has about so many bytes."""
        count = min(max(_ROOM // max(checkpoint_size, 1), _FEWEST_KEPT), _MOST_KEPT)
        return {unixtime for fit in self.records[-1 - count : -1] for unixtime in (fit.end, *fit.tested)}

    def state_dict(self) -> dict[str, Any] | None:
        records = [{**dataclasses.asdict(fit), "epochs": tuple(fit.epochs)} for fit in self.records]
        number = len(records) - 1 if self.number < 0 else min(self.number, len(records) - 1)
        return {"records": records, "number": number} if records else None
