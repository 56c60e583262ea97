"""Whether a run's first updates show a learning rate that was far too high from the first step."""

from __future__ import annotations

import dataclasses
import itertools
import math
from collections.abc import Mapping
from statistics import fmean, median

from brain_core.guards.evidence import EXPLOSION, FALLEN, GROSS, PROBES
from brain_core.guards.history import LossHistory

# A start lasts for this many windows of updates.
_WINDOWS = 6
# A loss whose median has fallen by less than this share in a window has stalled.
_STALLED = 0.07
# Where a window's losses span more than this factor, the first batch's says nothing about the initial weights.
_ERRATIC = 30.0
# Without a rollback, a bad start stops the run. So its loss must still be this share of an untrained model's.
_UNTRAINED = 0.95
# A loss that has fallen to this share of an untrained model's shows that something was learnt.
_LEARNT = 0.8
# An untrained model's losses on ordinary batches are within this factor of each other.
_UNEVEN = 3.0
# A first window whose loss leaps by this factor is hard to explain by the data alone.
_HUGE_LEAP = 100.0


@dataclasses.dataclass(slots=True)
class Start:
    """Such a run has no good weights to compare with, so the growth of its weights is the evidence.

    A loss that makes no progress is never enough, since a slow learner and pretrained weights make none either.

    Attributes:
        sizes: Those of the initial weight matrices.
        first_step: The step of the first update.
        windows: How many windows have been looked at.
        median: The median loss of the last of them.
        due_at: The history's count at which to look again.
        spike: The highest loss of the first window, as a multiple of the first loss.
        signs: What the last window has shown, while a trial checks it.
        has_leapt: Whether the signs are a spike and the growth that came with it, whatever was learnt since.
        losses: That trial's losses so far: of the present weights, and of blank ones.
    """

    sizes: dict[str, float] = dataclasses.field(default_factory=dict)
    first_step: int = 0
    windows: int = 0
    due_at: float = 0
    median: float = math.inf
    spike: float = 1.0
    signs: str = ""
    has_leapt: bool = False
    losses: list[tuple[float, float]] = dataclasses.field(default_factory=list)

    def end(self) -> None:
        """Look no further."""
        self.due_at = math.inf
        self.signs = ""
        self.losses = []

    def look(
        self, history: LossHistory, sizes: Mapping[str, float], bar: float, *, is_eager: bool, has_risen: bool
    ) -> None:
        """Set ``signs`` if the weights have grown ``bar`` times to no avail.

        With ``is_eager``, less growth is enough after a spike, even if the loss is falling again. A loss that
        ``has_risen`` only after the first window has sound weights behind it, and is left to the ordinary trial. An
        eager run does not wait for that if the rise is gradual, as in a warm-up: it would start over all the same.
        """
        latest = history.latest
        first = history.first
        before = self.median if self.windows else first
        self.median = median(latest)
        earlier = itertools.accumulate([before, *latest], max)
        has_jumped = self.windows and any(loss > EXPLOSION * most for most, loss in zip(earlier, latest, strict=False))
        if not self.windows and first:
            self.spike = max(latest) / first
        self.windows += 1
        self.due_at = (self.windows + 1) * history.window if self.windows < _WINDOWS else math.inf
        self.has_leapt = is_eager and self.spike > bar
        if has_jumped or history.is_surrogate or (history.best < FALLEN * first and not self.has_leapt):
            self.end()
            return
        if has_risen and not is_eager:
            return
        grown = _growth(self.sizes, sizes)
        spread = max(latest) / min(latest) if min(latest) else math.inf
        growth = f"the weights have grown {grown:.3g}-fold in {history.count} updates"
        if grown > bar and self.median > max((1 - _STALLED) * before, FALLEN * first):
            self.has_leapt = False
            self.signs = f"{growth}, and the loss, which began at {first:.4g}, is at {self.median:.4g} and not falling"
        elif self.has_leapt and grown > 1 + (bar - 1) / 4 and spread <= _ERRATIC and self.spike > bar * spread:
            self.signs = f"the loss leapt from {first:.4g} to {self.spike * first:.4g} at once, and {growth}"

    def has_grown(self, sizes: Mapping[str, float], bar: float) -> bool:
        """Whether the weight matrices have grown ``bar`` times since the start."""
        return _growth(self.sizes, sizes) > bar

    def looks_failed(self, history: LossHistory) -> bool:
        """At the end, whether the loss has relapsed, or has only come back from a huge leap at the start.

        The weights may then have been poor whenever a reference was taken, so no ordinary trial shows the failure.
        """
        return not history.is_surrogate and (_has_relapsed(history) or self._has_only_come_back(history))

    def is_untrained(self, history: LossHistory, present: float, blank: float) -> bool:
        """Whether a trial backs :meth:`looks_failed`, with these losses of the present weights and of blank ones."""
        loss = min(present, history.level)
        if self._has_only_come_back(history) and FALLEN * present < blank <= loss:
            return True
        lowest = history.lowest
        bar = lowest + GROSS * (blank - lowest) if lowest < _LEARNT * blank else (1 + GROSS) * blank
        return _has_relapsed(history) and loss > (bar if _has_lost_its_little(history) else EXPLOSION * blank)

    def _has_only_come_back(self, history: LossHistory) -> bool:
        """After such a leap the loss falls for so long that none of the first windows looks stalled.

        Where some batches are far easier than most, as with sparse targets, a few of them prove nothing.
        """
        has_easy_batches = min(history.first, *history.latest) <= FALLEN * median(history.latest)
        return self.spike > _HUGE_LEAP and history.lowest > FALLEN * history.first and not has_easy_batches

    def confirm(self, history: LossHistory, present: float, blank: float, *, is_eager: bool) -> str:
        """Take in a probe of the ``signs``. After the last, return them if the weights have indeed learnt little.

        Where an untrained model finds some batches far easier than others, as with sparse targets, a few prove nothing,
        and nor does a leap from an easy first batch to a hard one. The trial then lasts for a whole window.
        """
        self.losses.append((present, blank))
        untrained = [history.first, *(each for _, each in self.losses)]
        is_even = max(untrained) <= _UNEVEN * min(untrained)
        if len(self.losses) < (PROBES if is_even else history.window):
            return ""
        present, blank = map(fmean, zip(*self.losses, strict=True))
        signs = self.signs
        self.signs = ""
        self.losses = []
        if self.has_leapt:
            return signs if self.spike * history.first > _UNEVEN * max(untrained) else ""
        # A few small batches may be hard by chance, so the window's median must agree.
        has_learnt = min(present, self.median) <= (FALLEN if is_eager else _UNTRAINED) * blank
        return "" if has_learnt else signs


def _has_relapsed(history: LossHistory) -> bool:
    """Whether the loss has given back its little progress, or has exploded in more than a few batches."""
    has_exploded = EXPLOSION * history.first < history.level < _ERRATIC * median(history.latest)
    return history.level > history.lowest and (_has_lost_its_little(history) or has_exploded)


def _has_lost_its_little(history: LossHistory) -> bool:
    first = history.first
    lowest = history.lowest
    return FALLEN * first < lowest < first and history.level > lowest + GROSS * (first - lowest)


def _growth(initial: Mapping[str, float], now: Mapping[str, float]) -> float:
    """The median factor over the matrices that have changed.

    Growth from a small initialisation up to the usual size does not count, and nor does that of a lone matrix,
    which has no other way to learn.
    """
    factors = [now[key] / max(size, 1.0) for key, size in initial.items() if 0 < now.get(key, size) != size]
    return math.exp(median(map(math.log, factors))) if len(factors) > 1 else 1.0
