"""How a run's loss stands against the best level that it has had, however long ago that was."""

from __future__ import annotations

import dataclasses
import math
from statistics import median

BLOCK = 20
# In tolerances: a level this far above the best is an explosion, which no change of data or objective explains.
_EXPLODED = 30
# A few losses count as a level only if the first block is this many times the highest of them.
_EARLY_LEAP = 100


@dataclasses.dataclass(slots=True)
class Levels:
    """The medians of one set of optimizers' losses, block by block.

    Attributes:
        latest: The last finite losses, up to a block of them.
        noise: How far the best block reached above its median.
        well_at: The end of the last block that was near the best.
    """

    latest: list[float] = dataclasses.field(default_factory=list)
    count: int = 0
    first: float = 0.0
    best: float = math.inf
    noise: float = 0.0
    level: float = -math.inf
    well_at: int = 0

    @property
    def tolerance(self) -> float:
        """How far above the best a level is still near it. The floor is for a loss that has come close to zero."""
        return max(abs(self.best), self.noise, (self.first - self.best) / 50)

    def add(self, loss: float, step: int, leap: tuple[float, int] | None) -> None:
        """Take in a finite loss. During a leap, ``leap`` has the highest loss before it and the last step."""
        self.latest = [*self.latest[1 - BLOCK :], loss]
        self.count = self.count + 1
        if self.count % BLOCK:
            return
        self.level = median(self.latest)
        if self.count == BLOCK:
            self.first = self.level
            if leap is not None and self.level > _EARLY_LEAP * leap[0] > 0:
                self.first, self.well_at = leap
                self.best = self.first
        if self.level < self.best:
            self.best = self.level
            self.noise = sorted(self.latest)[-2] - self.level
        if not self.is_worse():
            self.well_at = step

    def is_worse(self) -> bool:
        """Whether the last block was clearly worse than the best."""
        return self.level - self.best > self.tolerance

    def explosion(self) -> str:
        """What to tell the user, if the very last losses are out of all proportion to the best level."""
        if self.count < BLOCK or not (now := median(self.latest[-5:])) - self.best > _EXPLODED * self.tolerance > 0:
            return ""
        return f"the loss has gone from {self.best:.4g} to {now:.4g}"
