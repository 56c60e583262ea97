"""The alarm for a loss that is finite, but has become much worse and stays so."""

from __future__ import annotations

import copy
import dataclasses
import itertools
import math
from collections.abc import Mapping
from statistics import fmean, median
from typing import Any, NamedTuple

from brain_core.guards import settings
from brain_core.guards.guard import Guard
from brain_core.guards.levels import BLOCK
from brain_core.guards.opening import UPDATES, Opening
from brain_core.records import APPLY, StepRecord, Verdict

# A regression must exceed this many times the loss's usual change from one update to the next.
_NOISE = 2.0
# Growth of the loss or gradient norm that no order of the data explains, and the same for rival losses.
_EXPLOSION = 15.0
_RIVAL_EXPLOSION = 100.0
# Gradients that have grown by this factor show a model that is disturbed, as by a restart, but still learning.
_LIVELY = 1.5
# A loss is level if it moves by less than this share of its rise in a third of the time. A steady climb gives 1/3.
_LEVEL = 1 / 12
# A rise that has been level and harmless for this many blocks is no longer the beginning of any later trouble.
_SETTLED = 25
# At the start, a factor is large if it exceeds 1 by this many times the tolerance.
_LARGE = 30

_ADVICE = (
    "Lower the learning rate or lengthen its warm-up. If the loss is meant to rise here, as when the data or the "
    "objective changes, raise DivergenceGuard's tolerance or patience."
)
_BAD_START = (
    "The learning rate is probably far too high from the first step. Lower it tenfold or more, or let Rollback as "
    "recovery find one. If this start is meant, raise DivergenceGuard's tolerance."
)


@dataclasses.dataclass(slots=True)
class _EpochProfile:
    """The lowest level that earlier epochs had at each place, so that an order in the data is no regression."""

    lowest: dict[int, float] = dataclasses.field(default_factory=dict)
    current: dict[int, float] = dataclasses.field(default_factory=dict)
    epoch: int | None = None
    began: int = 0
    length: int = 0
    finished: int = 0

    def enter(self, record: StepRecord, previous_step: int) -> None:
        """Begin the record's epoch."""
        began = record.step
        if self.epoch is not None and record.step == previous_step + 1:
            self.length = record.step - self.began
        elif self.epoch is not None and self.length:  # A rollback has hidden the epoch's first step.
            began = min(began, self.began + self.length * (record.epoch - self.epoch))
        self.finished += bool(self.current)
        for place, level in self.current.items():
            self.lowest[place] = min(level, self.lowest.get(place, level))
        self.current = {}
        self.epoch = record.epoch
        self.began = began

    def visit(self, step: int, window: int, level: float) -> float | None:
        """Note the level, and return what earlier epochs lead one to expect about here."""
        place = (step - self.began) // window
        self.current[place] = level
        return max((self.lowest[near] for near in (place - 1, place, place + 1) if near in self.lowest), default=None)


@dataclasses.dataclass(slots=True)
class _History:
    """One set of optimizers' updates, in blocks. A block's *level* is its median loss.

    Attributes:
        start: The mean loss of the first block.
        best: The lowest level.
        sound_step: The first step of the last block that was near the best. Trouble began no earlier.
        sound_norm: The median gradient norm of the last block that was no worse than expected.
        noise: The loss's usual change from one update to the next, over such blocks.
        trail: The levels since that block.
        regressed: How many blocks in a row have been beyond the tolerance.
        shocked: Whether the loss has been explosive for several updates in a row since it was sound.
        largest: The largest size of a level that was no explosion.
        opening: The first updates, while they last.
    """

    losses: list[float] = dataclasses.field(default_factory=list)
    norms: list[float] = dataclasses.field(default_factory=list)
    first_step: int = 0
    last_step: int = 0
    start: float | None = None
    best: float = math.inf
    sound_step: int = 0
    sound_norm: float = 0.0
    noise: float = 0.0
    trail: list[float] = dataclasses.field(default_factory=list)
    regressed: int = 0
    shocked: bool = False
    largest: float = 0.0
    profile: _EpochProfile = dataclasses.field(default_factory=_EpochProfile)
    opening: Opening | None = None

    def mark_sound(self, level: float, norm: float, noise: float) -> None:
        self.sound_norm = norm
        self.trail = []
        self.shocked = False
        self.noise += (noise - self.noise) / 3
        self.largest = max(self.largest, abs(level))


class Block(NamedTuple):
    """The latest block's first step, and whether it was near the best, or beyond the tolerance since ``sound_step``."""

    first_step: int
    is_sound: bool
    regressed: bool
    sound_step: int


class DivergenceGuard(Guard):
    """Raises the alarm when the loss has exploded, or has collapsed to a worse level and stays there.

    It follows the median loss of each ``window`` updates, skipped ones included, so skipping hides nothing from
    it. It lets pass a loss that is on its way back down, a rise that earlier epochs had at the same place, and
    a steady climb in the first epoch. Where optimizers take turns, as in a GAN, it looks only for an explosion.

    It also sees a bad start: a loss that leaps in the first updates and then stalls, or, where a ``Rollback`` has
    snapshots to compare, weights that grow severalfold in those updates to no avail.

    Args:
        tolerance: The least rise that counts, as a share of the best loss or of the progress made towards it,
            whichever is larger.
        window: How many updates make one median.
        patience: How many medians in a row must be beyond the tolerance.
    """

    storage_key = "DivergenceGuard"

    def __init__(self, *, tolerance: float = 0.1, window: int = 20, patience: int = 3) -> None:
        self.tolerance = settings.positive(self, "tolerance", tolerance)
        self.window = settings.count(self, "window", window, least=3)
        self.patience = settings.count(self, "patience", patience, least=1)
        self._histories: dict[tuple[str, ...], _History] = {}

    def check(self, record: StepRecord) -> Verdict:
        if record.optimizers not in self._histories:
            self._histories[record.optimizers] = _History(opening=Opening(record.step))
        verdict = self.follow(record)
        history = self._histories[record.optimizers]
        if (opening := history.opening) is None or record.loss is None or not record.is_finite:
            return verdict
        if len(opening.losses) == UPDATES or self.has_rivals():
            history.opening = None
            return verdict
        opening.losses.append(record.loss)
        opening.norms.append(record.grad_norm)
        count = len(opening.losses)
        is_due = count % BLOCK == 0 and count >= max(self.window * self.patience, 2 * BLOCK)
        if is_due and (finding := opening.judge_losses(1 + _LARGE * self.tolerance)):
            return Verdict.alarm(f"{finding}. {_BAD_START}", since=opening.first_step)
        return verdict

    def follow(self, record: StepRecord) -> Verdict:
        """Judge the record against the best level so far."""
        history = self._histories.get(record.optimizers)
        if history is None:
            history = self._histories[record.optimizers] = _History()
        if record.epoch != history.profile.epoch:
            if not history.profile.finished and not history.shocked:
                history.regressed = 0  # The first epoch's climb was excused, so it must not count against the second.
            history.profile.enter(record, history.last_step)
        history.last_step = record.step
        if record.loss is None or not record.is_finite:
            return APPLY
        if not history.losses:
            history.first_step = record.step
        history.losses.append(record.loss)
        history.norms.append(record.grad_norm)
        if len(history.losses) < self.window:
            return APPLY

        has_rival = sum(other.last_step >= history.first_step for other in self._histories.values()) > 1
        finding = self._judge_rival(history) if has_rival else self._judge(history)
        history.losses = []
        history.norms = []
        return APPLY if finding is None else Verdict.alarm(f"{finding}. {_ADVICE}", since=history.sound_step)

    def _judge(self, history: _History) -> str | None:
        level = median(history.losses)
        norm = median(history.norms)
        noise = median(abs(after - before) for before, after in itertools.pairwise(history.losses))
        if history.start is None:
            history.start = fmean(history.losses)
            history.noise = noise
        history.best = min(history.best, level)
        expected = history.profile.visit(history.last_step, self.window, level)
        reference = history.best if expected is None else max(history.best, expected)
        rise = level - reference
        scale = max(history.start - history.best, abs(reference))
        # Progress makes a small rise harmless, but not one that an explosion has left behind.
        allowance = max(self.tolerance * (abs(reference) if history.shocked else scale), _NOISE * history.noise)
        explosive = max(history.start, reference + _EXPLOSION * abs(reference), reference + 4 * allowance)

        if rise <= allowance / 4:
            history.mark_sound(level, norm, noise)
            # The first epoch's high losses may have come from an untrained model. They excuse, but prove nothing.
            if history.profile.finished > 1 or level - history.best <= allowance / 4:
                history.sound_step = history.first_step
        history.trail.append(level)
        if not history.shocked and max(history.losses) > explosive:
            triples = zip(history.losses, history.losses[1:], history.losses[2:], strict=False)
            history.shocked = max(map(min, triples)) > explosive
        # The bar is lower once it has been passed, or noise would keep breaking the count.
        history.regressed = history.regressed + 1 if rise > allowance * (0.75 if history.regressed else 1) else 0

        third = max(len(history.trail) // 3, 1)
        drift = median(history.trail[-third:]) - median(history.trail[-2 * third : -third] or [level])
        # A model that has collapsed loses its gradients, and then less is asked of the loss to count as level.
        flat = _LEVEL * rise * (2 if _LIVELY * norm < history.sound_norm else 1)
        falling = drift < -flat
        climbing = drift > flat
        if history.regressed >= self.patience:
            change = f"{reference:.4g} to {level:.4g} since step {history.sound_step} (medians of {self.window})"
            if history.shocked or (level > history.start and norm > _EXPLOSION * history.sound_norm):
                return f"the loss has exploded, and has gone from {change}"
            lively = norm > _LIVELY * history.sound_norm and rise < scale / 2
            if not (lively or falling or (climbing and expected is None)):
                return f"the loss has risen from {change}, and is not coming back"
        if len(history.trail) >= _SETTLED and not (falling or climbing or 0 < history.regressed < self.patience):
            history.best = level if history.regressed else history.best
            history.mark_sound(level, norm, noise)
            history.sound_step = history.first_step
        return None

    def _judge_rival(self, history: _History) -> str | None:
        """One side's loss rises whenever the other side learns, so only its size tells anything."""
        level = median(history.losses)
        largest = max(other.largest for other in self._histories.values())
        if history.largest and abs(level) > _RIVAL_EXPLOSION * largest:
            history.regressed += 1
        else:
            history.regressed = 0
            history.largest = max(history.largest, abs(level))
            if abs(level) <= 2 * largest or not history.sound_step:
                history.sound_step = history.first_step
        if history.regressed < self.patience:
            return None
        return f"the loss has exploded from at most {largest:.4g} to {level:.4g} since step {history.sound_step}"

    def has_rivals(self) -> bool:
        return len(self._histories) > 1

    def opening(self) -> Opening | None:
        """The run's first updates, while they last. Where optimizers take turns, their losses tell nothing."""
        return next(iter(self._histories.values())).opening if len(self._histories) == 1 else None

    def judge_growth(self, growth: float) -> str:
        """The reason for an alarm, if there is one, given the factor by which the weights have grown so far."""
        opening = self.opening()
        finding = opening and opening.judge_growth(growth, 1 + _LARGE * self.tolerance)
        return f"{finding}. {_BAD_START}" if finding else ""

    def last_block(self, record: StepRecord) -> Block | None:
        """The block that the record has just completed, if it has."""
        history = self._histories[record.optimizers]
        if history.losses or record.loss is None or not record.is_finite:
            return None
        return Block(history.first_step, len(history.trail) <= 1, history.regressed > 0, history.sound_step)

    @staticmethod
    def finding_in(verdict: Verdict) -> str:
        return verdict.reason.removesuffix(f". {_ADVICE}")

    def sound_until(self) -> float:
        """The earliest step that an alarm could now blame. ``Rollback`` holds on to a snapshot from before it."""
        if (opening := self.opening()) is not None and opening.leap() > 1:
            return opening.first_step
        now = max((history.last_step for history in self._histories.values()), default=0)
        active = [history for history in self._histories.values() if history.last_step >= now - 10 * self.window]
        return min((history.sound_step or history.first_step or math.inf for history in active), default=math.inf)

    def state_dict(self) -> dict[str, Any]:
        return {"histories": [(key, dataclasses.asdict(value)) for key, value in self._histories.items()]}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._histories = {}
        for key, saved in copy.deepcopy(state["histories"]):
            saved["profile"] = _EpochProfile(**saved["profile"])
            saved["opening"] = saved.get("opening") and Opening(**saved["opening"])
            self._histories[tuple(key)] = _History(**saved)
