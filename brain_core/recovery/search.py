"""Finding a learning rate for a run that has never had one that works."""

from __future__ import annotations

import copy
import dataclasses
import itertools
import math
from statistics import fmean, median

from brain_core.recovery.rates import Rates

# The climb begins this many times below the rate that failed, and reaches it after so many updates.
DEPTH = 1000
_UPDATES = 120
# How many losses make one mean.
_SMOOTHING = 20
# The loss lags behind the rate, and a short climb survives rates that a whole run does not.
_BACK_OFF = 0.2
# The loss has turned once it has given back this share of its gain, and more than its noise.
_TURN = 0.1
# Two means are equally low if they differ by less than this share of the noise.
_TIE = 0.3


@dataclasses.dataclass
class RateSearch:
    """A range test: the cap climbs geometrically until the loss turns upwards, and then settles below the turn.

    Attributes:
        failed: The rates that were too high.
        steps, losses, rates: For each update of the climb, its step, its loss and the highest rates so far.
    """

    failed: Rates
    steps: list[int] = dataclasses.field(default_factory=list)
    losses: list[float] = dataclasses.field(default_factory=list)
    rates: list[Rates] = dataclasses.field(default_factory=list)

    def caps(self) -> Rates:
        """The caps for the next update."""
        return _scaled(self.failed, DEPTH ** (len(self.steps) / _UPDATES - 1))

    def note(self, step: int, loss: float, highest: Rates) -> None:
        """Take in an update that was applied."""
        self.steps.append(step)
        self.losses.append(loss)
        self.rates.append(copy.deepcopy(highest))

    def rewind(self, step: int) -> None:
        """Forget the updates after that step."""
        kept = sum(each <= step for each in self.steps)
        del self.steps[kept:], self.losses[kept:], self.rates[kept:]

    def is_over(self) -> bool:
        """Whether the loss has turned, or the cap has reached the rate that failed."""
        if not (means := self._means()):
            return False
        turn = max(self._noise(), _TURN * (means[0] - min(means)))
        return len(self.steps) >= _UPDATES or means[-1] - min(means) > turn

    def best_step(self) -> float:
        """The last step of the lowest mean loss so far."""
        return self.steps[self._best() + _SMOOTHING - 1] if self._means() else min(self.steps, default=math.inf)

    def result(self) -> Rates:
        """The caps for the rest of the run."""
        if not self._means():
            return _scaled(self.failed, _BACK_OFF / DEPTH)
        means = self._means()
        middle = (means.index(min(means)) + self._best()) // 2
        return _scaled(self.rates[middle + _SMOOTHING // 2], _BACK_OFF)

    def _means(self) -> list[float]:
        return [fmean(self.losses[end - _SMOOTHING : end]) for end in range(_SMOOTHING, len(self.losses) + 1)]

    def _best(self) -> int:
        """The last mean that is as low as any, within its error. On a plateau the lowest comes early by chance."""
        means = self._means()
        bar = min(means) + _TIE * self._noise()
        return max(index for index, mean in enumerate(means) if mean <= bar)

    def _noise(self) -> float:
        return median(abs(after - before) for before, after in itertools.pairwise(self.losses))


def _scaled(rates: Rates, factor: float) -> Rates:
    """A group that has had no rate yet gets no cap."""
    return {name: [rate * factor or math.inf for rate in own] for name, own in rates.items()}
