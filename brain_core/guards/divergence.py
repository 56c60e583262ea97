"""The alarm for a loss that is finite, but has become much worse and stays so."""

from __future__ import annotations

import copy
import dataclasses
import itertools
import math
from collections.abc import Mapping
from statistics import fmean, median
from typing import Any

from brain_core.guards import settings
from brain_core.guards.guard import APPLY, Guard, StepRecord, Verdict

# A regression must exceed this many times the loss's usual change from one update to the next.
_NOISE = 2.5
# Growth of the loss or gradient norm that no order of the data explains, and the same for rival losses.
_EXPLOSION, _RIVAL_EXPLOSION = 15.0, 100.0
# Gradients that have grown by this factor show a model that is disturbed, as by a restart, but still learning.
_LIVELY = 1.5
# A loss is level if it moves by less than this share of its rise in a third of the time. A steady climb gives 1/3.
_LEVEL = 1 / 12

_ADVICE = (
    "Lower the learning rate or lengthen its warm-up. If the loss is meant to rise here, as when the data or the "
    "objective changes, raise DivergenceGuard's tolerance or patience."
)


@dataclasses.dataclass(slots=True)
class _EpochProfile:
    """The lowest level that earlier epochs had at each place, so that an order in the data is no regression."""

    lowest: dict[int, float] = dataclasses.field(default_factory=dict)
    current: dict[int, float] = dataclasses.field(default_factory=dict)
    epoch: int | None = None
    began: int = 0
    length: int = 0

    def enter(self, record: StepRecord, previous_step: int) -> None:
        """Begin the record's epoch."""
        began = record.step
        if self.epoch is not None and record.step == previous_step + 1:
            self.length = record.step - self.began
        elif self.epoch is not None and self.length:  # A rollback has hidden the epoch's first step.
            began = min(began, self.began + self.length * (record.epoch - self.epoch))
        for place, level in self.current.items():
            self.lowest[place] = min(level, self.lowest.get(place, level))
        self.current, self.epoch, self.began = {}, record.epoch, began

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
        sound_norm: That block's median gradient norm.
        noise: The loss's usual change from one update to the next, over such blocks.
        trail: The levels since that block.
        regressed: How many blocks in a row have been beyond the tolerance.
        largest: The largest size of a level before those.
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
    largest: float = 0.0
    profile: _EpochProfile = dataclasses.field(default_factory=_EpochProfile)


class DivergenceGuard(Guard):
    """Raises the alarm when the loss has exploded, or has collapsed to a worse level and stays there.

    It follows the median loss of each ``window`` updates, skipped ones included, so skipping hides nothing from
    it. It lets pass a loss that is on its way back down, a rise that earlier epochs had at the same place, and
    a steady climb in the first epoch. Where optimizers take turns, as in a GAN, it looks only for an explosion.

    Args:
        tolerance: The least rise that counts, as a share of the best loss or of the progress made towards it,
            whichever is larger.
        window: How many updates make one median.
        patience: How many medians in a row must be beyond the tolerance.
    """

    def __init__(self, *, tolerance: float = 0.12, window: int = 20, patience: int = 3) -> None:
        self.tolerance = settings.positive(self, "tolerance", tolerance)
        self.window = settings.count(self, "window", window, least=3)
        self.patience = settings.count(self, "patience", patience, least=1)
        self._histories: dict[tuple[str, ...], _History] = {}

    def check(self, record: StepRecord) -> Verdict:
        history = self._histories.get(record.optimizers)
        if history is None:
            history = self._histories[record.optimizers] = _History()
        if record.epoch != history.profile.epoch:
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
        history.losses, history.norms = [], []
        return APPLY if finding is None else Verdict.alarm(f"{finding}. {_ADVICE}", since=history.sound_step)

    def _judge(self, history: _History) -> str | None:
        level, norm = median(history.losses), median(history.norms)
        noise = median(abs(after - before) for before, after in itertools.pairwise(history.losses))
        if history.start is None:
            history.start, history.noise = fmean(history.losses), noise
        history.best = min(history.best, level)
        expected = history.profile.visit(history.last_step, self.window, level)
        reference = history.best if expected is None else max(history.best, expected)
        rise, scale = level - reference, max(history.start - history.best, abs(reference))
        allowance = max(self.tolerance * scale, _NOISE * history.noise)

        if rise <= allowance / 4:
            history.sound_step, history.sound_norm, history.trail = history.first_step, norm, []
            history.noise += (noise - history.noise) / 3
            history.largest = max(history.largest, abs(level))
        history.trail.append(level)
        history.regressed = history.regressed + 1 if rise > allowance else 0
        if history.regressed < self.patience:
            return None

        change = f"from {reference:.4g} to {level:.4g} since step {history.sound_step} (medians of {self.window})"
        grown = rise > _EXPLOSION * abs(reference) or norm > _EXPLOSION * history.sound_norm
        if grown and level > history.start:
            return f"the loss has exploded {change}"
        if norm > _LIVELY * history.sound_norm and rise < scale / 2:
            return None
        third = max(len(history.trail) // 3, 1)
        trend = (median(history.trail[-third:]) - median(history.trail[-2 * third : -third])) / rise
        if trend < -_LEVEL or (trend > _LEVEL and expected is None):
            return None
        return f"the loss has risen {change}, and is not coming back"

    def _judge_rival(self, history: _History) -> str | None:
        """One side's loss rises whenever the other side learns, so only its size tells anything."""
        level = median(history.losses)
        largest = max(other.largest for other in self._histories.values())
        if history.largest and abs(level) > _RIVAL_EXPLOSION * largest:
            history.regressed += 1
        else:
            history.regressed, history.largest = 0, max(history.largest, abs(level))
            if abs(level) <= 2 * largest or not history.sound_step:
                history.sound_step = history.first_step
        if history.regressed < self.patience:
            return None
        return f"the loss has exploded from at most {largest:.4g} to {level:.4g} since step {history.sound_step}"

    def state_dict(self) -> dict[str, Any]:
        return {"histories": [(key, dataclasses.asdict(value)) for key, value in self._histories.items()]}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._histories = {
            tuple(key): _History(**{**saved, "profile": _EpochProfile(**saved["profile"])})
            for key, saved in copy.deepcopy(state["histories"])
        }
