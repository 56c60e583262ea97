"""Skipping the update whose loss or gradient norm is a gross outlier."""

from __future__ import annotations

import dataclasses
import math
import statistics
from collections.abc import Mapping
from typing import Any

from brain_core.guards import settings
from brain_core.guards.guard import Guard
from brain_core.records import APPLY, StepRecord, Verdict

# The limits are first set after this many updates, and renewed as often, so that most steps only compare.
_RENEWAL = 20
# So many outliers within so many updates are a part of the data.
_COMMON = 20
_RECENT = 100
# So many outliers at equal distances are a part of the objective.
_BEATS = 4


@dataclasses.dataclass(slots=True)
class _Series:
    """The recent ordinary values of one quantity, and the limit that follows from them.

    The spread has two floors. One is a share of the median, for a value that hardly varies. The other is a share
    of the run's first median, so that a hard example is no outlier merely because the rest have reached zero.
    """

    share_of_median: float
    share_of_first: float
    values: list[float] = dataclasses.field(default_factory=list)
    first: float | None = None
    median: float = 0.0
    limit: float = math.inf

    def renew(self, window: int, threshold: float) -> None:
        del self.values[:-window]
        if not self.values:
            return
        ordered = sorted(self.values)
        middle = statistics.median(ordered)
        tail = ordered[(len(ordered) - 1) * 9 // 10] - middle
        self.median = max(middle, statistics.median(self.values[-10:]))  # The window's own lags behind a climb.
        self.first = self.first or abs(middle)
        spread = max(tail, self.share_of_median * abs(self.median), self.share_of_first * self.first)
        self.limit = self.median + threshold * spread if spread else math.inf

    def is_spike(self, value: float, window: int, threshold: float) -> bool:
        """Whether a value beyond the limit is beyond a renewed one too, and has leapt there rather than climbed."""
        self.renew(window, threshold)
        leap = min((abs(value - recent) for recent in self.values[-5:]), default=0.0)
        return value > self.limit and leap > (self.limit - self.median) / 2


@dataclasses.dataclass(slots=True)
class _Rhythm:
    """Finds outliers that come every so many steps, as from a regulariser that is applied lazily.

    Attributes:
        beats: The latest outliers, each as (its step, its epoch, its gradient norm).
        period: Their distance, once it is known.
    """

    beats: list[tuple[int, int, float]] = dataclasses.field(default_factory=list)
    period: int = 0

    def includes(self, record: StepRecord, threshold: float) -> bool:
        """Take in an outlier, and say whether it is on the beat and about as large as the others."""
        earlier = self.beats
        step = record.step
        self.beats = [*earlier[1 - 3 * _BEATS :], (step, record.epoch, record.grad_norm)]
        if not earlier or record.grad_norm > threshold * statistics.median(norm for _, _, norm in earlier):
            return False
        if self.period and any((step - then) % self.period == 0 for then, _, _ in earlier[-2:]):
            return True
        epochs = {then: epoch for then, epoch, _ in self.beats}
        for gap in (step - then for then, _, _ in reversed(earlier) if step - then > 1):
            found = [epochs.get(step - beat * gap) for beat in range(_BEATS)]
            # Once in every epoch is a bad batch in data that is not shuffled. Neighbours are a change of level.
            if None not in found and len(set(found)) < _BEATS and step - 1 not in epochs:
                self.period = gap
                return True
        return False


@dataclasses.dataclass(slots=True)
class _History:
    loss: _Series = dataclasses.field(default_factory=lambda: _Series(0.05, 0.03))
    norm: _Series = dataclasses.field(default_factory=lambda: _Series(1.0, 0.3))
    updates: int = 0
    # The recent outliers, each as (its number among the updates, its loss, its gradient norm).
    outliers: list[tuple[int, float | None, float]] = dataclasses.field(default_factory=list)
    rhythm: _Rhythm = dataclasses.field(default_factory=_Rhythm)

    def add(self, loss: float | None, norm: float) -> None:
        self.norm.values.append(norm)
        if loss is not None:
            self.loss.values.append(loss)


class SpikeGuard(Guard):
    """Skips an update whose loss or gradient norm is far above those of the recent updates.

    Non-finite values and skipped outliers stay out of its statistics, so neither can blind it. Outliers that
    last, or that make up a fifth of the updates, become the new normal, and those that come at a fixed period
    are let through, so it cannot skip for ever. With it, a batch that would ruin the running variance of a
    normalisation layer is skipped too.

    Args:
        threshold: How many spreads above the median an outlier lies. The spread is the distance from the median
            to the 90th percentile.
        window: How many updates the statistics cover.
        patience: The most outliers in a row that are skipped.
    """

    storage_key = "SpikeGuard"

    def __init__(self, *, threshold: float = 10.0, window: int = 128, patience: int = 5) -> None:
        self.threshold = settings.positive(self, "threshold", threshold)
        self.window = settings.count(self, "window", window, least=_RENEWAL)
        self.patience = settings.count(self, "patience", patience, least=1)
        self._histories: dict[tuple[str, ...], _History] = {}

    def check(self, record: StepRecord) -> Verdict:
        if not record.is_finite:
            return APPLY
        history = self._histories.get(record.optimizers)
        if history is None:
            history = self._histories[record.optimizers] = _History()
        history.updates += 1
        verdict = APPLY
        loss = record.loss
        norm = record.grad_norm
        if loss is not None and loss > history.loss.limit and history.loss.is_spike(loss, self.window, self.threshold):
            verdict = self._judge_outlier(history, record, "loss", loss, history.loss)
        elif norm > history.norm.limit and history.norm.is_spike(norm, self.window, self.threshold):
            verdict = self._judge_outlier(history, record, "gradient norm", norm, history.norm)
        else:
            history.add(loss, norm)
        if history.updates % _RENEWAL == 0:
            self._renew(history)
        return verdict

    def _judge_outlier(self, history: _History, record: StepRecord, name: str, value: float, of: _Series) -> Verdict:
        finding = f"the {name} is {value:.4g}, against a recent median of {of.median:.4g} and a limit of {of.limit:.4g}"
        known_period = history.rhythm.period
        if history.rhythm.includes(record, self.threshold):
            news = f"{finding}. This comes every {history.rhythm.period} steps, so SpikeGuard lets it pass from now on."
            return Verdict.apply("" if history.rhythm.period == known_period else news)

        horizon = history.updates - max(_RECENT, self.patience + 1)
        outliers = [entry for entry in history.outliers if entry[0] > horizon]
        outliers.append((history.updates, record.loss, record.grad_norm))
        history.outliers = outliers
        streak = sum(number == history.updates - age for age, (number, _, _) in enumerate(reversed(outliers)))
        if streak <= self.patience and len(outliers) < max(_COMMON, streak + 1):
            return Verdict.skip(finding)

        # The statistics start again from the outliers, with the ordinary updates that came between them.
        accepted = outliers[-streak:] if streak > self.patience else outliers
        between = history.updates - accepted[0][0] + 1 - len(accepted)
        for series in (history.loss, history.norm):
            series.values = series.values[-between:] if between else []
        for _, loss, norm in accepted:
            history.add(loss, norm)
        history.outliers = []
        self._renew(history)
        return Verdict.apply(f"{finding}. After {len(accepted)} such updates, SpikeGuard takes this level as normal.")

    def _renew(self, history: _History) -> None:
        history.loss.renew(self.window, self.threshold)
        history.norm.renew(self.window, self.threshold)

    def state_dict(self) -> dict[str, Any]:
        return {"histories": [(key, dataclasses.asdict(value)) for key, value in self._histories.items()]}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._histories = {}
        for key, saved in state["histories"]:
            loss, norm = (
                _Series(**{**saved[name], "values": list(saved[name]["values"])}) for name in ("loss", "norm")
            )
            rhythm = _Rhythm(list(saved["rhythm"]["beats"]), saved["rhythm"]["period"])
            self._histories[tuple(key)] = _History(loss, norm, saved["updates"], list(saved["outliers"]), rhythm)
