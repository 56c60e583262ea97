"""The training losses so far, and the one trigger that asks for a trial."""

from __future__ import annotations

import dataclasses
import itertools
import math
from statistics import fmean

from brain_core.guards.evidence import EXPLOSION, full_rise
from brain_core.records import StepRecord

# A mean must exceed the lowest one by this many standard errors. Both are extremes, so fewer would be met by chance.
_STANDARD_ERRORS = 6.0
# In the first window, a loss is a spike if it is this many times the highest so far.
_YOUNG_SPIKE = 3.0


@dataclasses.dataclass(slots=True)
class LossHistory:
    """Says whether the loss has risen. It cannot say why: the weights may be worse, or the data harder.

    A *level* is the mean of ``window`` losses. Sizes are kept, not signs: a negative loss is a surrogate.

    Attributes:
        tolerance: A level has risen once it shows half of the damage that the guard tolerates.
        count: How many finite losses there have been.
        latest: The last ``window`` of them.
        is_surrogate: Whether the loss may say nothing of quality, so that only an explosion counts.
        best: The lowest level since the loss last rose for a harmless reason.
        lowest, lowest_at: The lowest level of all, and its step.
        noise: The usual change from one loss to the next.
        largest: The highest level that was accepted.
        limit: A level above this has risen.
        ceiling: A single loss above this is a spike.
        well_at: The first step of the last window whose level was near the best.
        calm: How many losses in a row have been finite and below the ceiling.
        turns: The sets of optimizers that have stepped, the latest last.
    """

    window: int
    tolerance: float
    count: int = 0
    latest: list[float] = dataclasses.field(default_factory=list)
    first: float = 0.0
    is_surrogate: bool = False
    best: float = math.inf
    lowest: float = math.inf
    lowest_at: int = 0
    noise: float = 0.0
    largest: float = 0.0
    limit: float = math.inf
    ceiling: float = math.inf
    well_at: int = 0
    calm: int = 0
    step: int = 0
    loss: float = 0.0
    turns: list[tuple[str, ...]] = dataclasses.field(default_factory=list)

    @property
    def level(self) -> float:
        """The mean of the latest losses."""
        return sum(self.latest) / (len(self.latest) or 1)

    @property
    def is_well(self) -> bool:
        """Whether the latest loss is ordinary, and the level is near the best."""
        return self.calm > 0 and (self.limit == math.inf or 2 * self.level <= self.best + self.limit)

    def add(self, record: StepRecord) -> bool:
        """Take in an update, and return whether its loss is a spike or the level has risen."""
        loss = record.loss
        if loss is None or (record.step == self.step and loss == self.loss):  # Several optimizers share one loss.
            return False
        if not self.turns or record.optimizers != self.turns[-1]:
            self._change_turn(record)
        self.step = record.step
        self.loss = loss
        if not math.isfinite(loss):
            self.calm = 0
            return True
        if loss < 0:
            self.take_for_surrogate()
            loss = -loss
        latest = self.latest
        latest.append(loss)
        self.count += 1
        self.calm = self.calm + 1 if loss <= self.ceiling else 0
        if self.count > self.window:
            del latest[0]
        elif loss <= _YOUNG_SPIKE * self.ceiling:  # The first few losses may be low by chance.
            self.first = latest[0]
            self.well_at = self.well_at or record.step
            self.ceiling = max(_YOUNG_SPIKE * loss, self.ceiling if self.count > 1 else 0.0)
        if not self.count % self.window:
            self._end_window()
        return not self.calm or sum(latest) > self.limit * len(latest)

    def accept(self) -> None:
        """Take the present level for the new normal, since a trial has cleared the weights."""
        self.best = self.level
        self.noise = self._latest_noise()
        self.calm = max(self.calm, 1)
        self._accept_level()

    def take_for_surrogate(self) -> None:
        """From now on only an explosion counts as a rise."""
        if not self.is_surrogate:
            self.is_surrogate = True
            self.limit = EXPLOSION * self.largest or math.inf

    def _change_turn(self, record: StepRecord) -> None:
        """Optimizers that take turns may be rivals, as in a GAN, where one side's loss rises when the other learns."""
        if record.step == self.step or record.optimizers in self.turns:
            self.take_for_surrogate()
        self.turns = [*(each for each in self.turns if each != record.optimizers), record.optimizers]

    def _end_window(self) -> None:
        level = self.level
        if level < self.lowest:
            self.lowest = level
            self.lowest_at = self.step
        if self.count == self.window and not self.is_surrogate and level > 2 * self.first:
            # The harm of a bad start is done within a window, so only the very first loss is known to be sound.
            self.best = self.largest = self.first
            self.limit = 2 * self.first
        elif level <= self.limit:
            self.best = min(self.best, level)
            self.noise += (self._latest_noise() - self.noise) / (3 if self.noise else 1)
            self._accept_level()

    def _accept_level(self) -> None:
        level = self.level
        self.largest = max(self.largest, level)
        if self.is_surrogate:
            self.limit = EXPLOSION * self.largest or math.inf
        else:
            # The first loss may be far above that of blank weights, so it is not trusted to say what is small.
            by_damage = self.tolerance / 2 * full_rise(old=self.best, blank=self.first, first=2 * self.best)
            self.limit = self.best + max(by_damage, _STANDARD_ERRORS * self.noise / math.sqrt(self.window))
        self.ceiling = max(self.limit, level + 3 * (max(self.latest) - level))
        if self.is_well:
            self.well_at = max(self.well_at, self.step - self.window + 1)

    def _latest_noise(self) -> float:
        return fmean([abs(after - before) for before, after in itertools.pairwise(self.latest)] or [0.0])
