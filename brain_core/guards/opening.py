"""Whether a run's first updates show a learning rate that was far too high from the start."""

from __future__ import annotations

import dataclasses
import itertools
import math
from statistics import median

from brain_core.guards.levels import BLOCK

UPDATES = 6 * BLOCK
# A loss that has fallen by less than this share since the block before has stalled.
_STALLED = 0.07
# Where a block's losses span more than this factor, the first batch's says nothing about the initial weights.
_ERRATIC = 30.0
# Multiples of the first loss: one that no bump stays above, and one that no bump reaches.
_FAR = 100.0
_ABSURD = 1e5


@dataclasses.dataclass(slots=True)
class Opening:
    """The first losses and gradient norms. The harm is done within a block, so only the very first loss is sound.

    Pretrained weights may bump and then rest at their first loss, and a slow learner rests there too. So a loss
    that makes no progress is never enough. Each method's ``bar`` is the least factor that counts as large.
    """

    first_step: int
    losses: list[float] = dataclasses.field(default_factory=list)
    norms: list[float] = dataclasses.field(default_factory=list)

    def leap(self) -> float:
        """The first block's peak over its first loss, if it got there by a jump, as data sorted by length does not."""
        early = self.losses[:BLOCK]
        highest = itertools.accumulate(early, max)
        jumped = any(loss > 2 * before > 0 for before, loss in zip(highest, early[1:], strict=False))
        return max(early) / early[0] if jumped and early[0] > 0 else 1.0

    def judge_losses(self, bar: float) -> str | None:
        """What is wrong, if the loss has leapt, and has stayed far up or come to rest with nothing learnt."""
        if (leap := self.leap()) < bar:
            return None
        first = self.losses[0]
        level = median(self.losses[-BLOCK:])
        spread = self._spread()
        lowest = min(self.losses[BLOCK:]) / first
        is_stuck = lowest > max(bar / 2, math.sqrt(leap) / 2)
        has_faded = spread < 2 and bar * median(self.norms[-BLOCK:]) < self.norms[0]
        is_dead = level > (1 - 2 * _STALLED) * first and (has_faded or leap > _ABSURD)
        if lowest > max(bar, _FAR) or ((is_stuck or is_dead) and spread <= _ERRATIC and self._has_stalled()):
            return f"the loss leapt from {first:.4g} to {leap * first:.4g} at once, and is still at {level:.4g}"
        return None

    def judge_growth(self, growth: float, bar: float) -> str | None:
        """What is wrong, given the factor by which the weights have grown: it is large, and has done no good."""
        if len(self.losses) < BLOCK:
            return None
        first = self.losses[0]
        level = median(self.losses[-BLOCK:])
        spread = self._spread()
        grown = f"the weights have grown {growth:.3g}-fold in {len(self.losses)} updates"
        if growth > 1 + (bar - 1) / 4 and spread <= _ERRATIC and self.leap() > bar * spread:
            return f"the loss leapt from {first:.4g} to {self.leap() * first:.4g} at once, and {grown}"
        # A loss that has fallen to a third may simply have converged.
        if growth > bar and first - level < 2 / 3 * abs(first) and self._has_stalled():
            return f"{grown}, and the loss, which began at {first:.4g}, is at {level:.4g} and not falling"
        return None

    def _spread(self) -> float:
        latest = self.losses[-BLOCK:]
        return max(latest) / min(latest) if min(latest) > 0 else math.inf

    def _has_stalled(self) -> bool:
        before = self.losses[-2 * BLOCK : -BLOCK] if len(self.losses) >= 2 * BLOCK else self.losses[:1]
        return median(before) - median(self.losses[-BLOCK:]) < _STALLED * abs(median(before))
