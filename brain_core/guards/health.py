"""Always on, and with no say in an update: in which steps a run was in trouble, judged by its training losses."""

from __future__ import annotations

import collections
import copy
import dataclasses
import math
from collections.abc import Callable, Mapping
from statistics import median
from typing import Any

from brain_core.guards.divergence import DivergenceGuard
from brain_core.guards.levels import BLOCK, Levels
from brain_core.records import Action, StepRecord, Verdict

# Updates are looked at in batches, which costs a tiny model's step far less.
_BATCH = 64
# How many ordinary losses say what is ordinary, and how many in a row end a leap or make it a lasting one.
_MEMORY = 40
_RUN = 3
# A gradient this many times the largest so far shrinks Adam's steps some thirtyfold, for thousands of steps.
_GIANT = 1000.0
_FIRST_NORMS = 10
_STRETCHES_KEPT = 32


@dataclasses.dataclass(slots=True)
class _Stretch:
    """Steps whose weights are in doubt from ``onset`` on, and known to be bad from ``noticed`` to ``end``."""

    onset: float
    noticed: float
    end: float = math.inf
    by_skips_alone: bool = True


@dataclasses.dataclass(slots=True)
class _Trend:
    """One set of optimizers' losses.

    Attributes:
        ordinary: The latest that were no leap.
        leapt_at, bad_at: The first and the last step that was a leap or was refused, until all is ordinary again.
        bad_run, refused_run: How many such steps came in a row, and how many refused ones.
        calm_run: How many ordinary ones have come since.
        finding: What is lastingly wrong, if anything.
        peak, survived: The highest loss of this leap, and of those that ended by themselves.
    """

    ordinary: list[float] = dataclasses.field(default_factory=list)
    leapt_at: int = 0
    bad_at: int | None = None
    bad_run: int = 0
    refused_run: int = 0
    calm_run: int = 0
    regressed: bool = False
    finding: str = ""
    slow_finding: str = ""
    norms: list[float] = dataclasses.field(default_factory=list)
    giant_step: int = 0
    peak: float = -math.inf
    survived: float = -math.inf
    levels: Levels = dataclasses.field(default_factory=Levels)

    def summary(self) -> str:
        """What is lastingly wrong. An explosion stays wrong when it has lasted long enough to be the ordinary."""
        has_settled_high = self.bad_at is None and self.levels.is_worse()
        return self.slow_finding or self.finding or (self.levels.explosion() if has_settled_high else "")


class Health:
    """Sees trouble at once when the loss leaps or updates are refused, and in time when the loss creeps up.

    Args:
        clip_level: Returns the largest gradient norm that reaches an optimizer.
        warn: Passes a warning on to the user.
    """

    def __init__(self, clip_level: Callable[[], float], warn: Callable[[str], None]) -> None:
        self._clip_level = clip_level
        self._warn = warn
        self._pending: list[tuple[StepRecord, Verdict]] = []
        self._stretches: list[_Stretch] = []
        self._warnings: list[str]
        self._start_afresh()

    def begin(self) -> None:
        """Another fit may have another objective, so its losses stand alone unless trouble is under way."""
        self._catch_up()
        if self._open() is None:
            self._start_afresh()

    def note(self, record: StepRecord, verdict: Verdict) -> None:
        """Take in an update."""
        self._pending.append((record, verdict))
        if len(self._pending) >= _BATCH:
            self._catch_up()

    def doubt(self, step: int) -> int:
        """0 if nothing speaks against the weights after that step, 1 if they are in doubt, and 2 if they are bad."""
        self._catch_up()
        around = (each for each in self._stretches if each.onset <= step <= each.end)
        return max((1 + (step >= each.noticed) for each in around), default=0)

    def doubt_since_best(self, step: int) -> int:
        """As :meth:`doubt`, for one who does not take a lasting rise for the new normal."""
        doubt = self.doubt(step)
        for levels in (trend.levels for trend in self._trends.values()):
            # Where optimizers take turns, one side's loss rises when the other learns.
            is_worse = levels.is_worse() and (len(self._trends) == 1 or levels.explosion())
            if is_worse and step > levels.well_at:
                doubt = max(doubt, 1 + (step > levels.well_at + BLOCK))
        return doubt

    def is_wrecked(self) -> bool:
        """Whether the loss has exploded or updates are being refused, which no user can have meant."""
        trends = self._trends.values()
        return bool(self.findings()) and any(each.levels.explosion() or each.refused_run >= _RUN for each in trends)

    def is_leaping(self) -> bool:
        """Whether the latest finite losses are far above the ordinary ones."""
        self._catch_up()
        return any(trend.finding and trend.peak > -math.inf for trend in self._trends.values())

    def findings(self) -> list[str]:
        """What is lastingly wrong with the latest losses."""
        self._catch_up()
        return [text for trend in self._trends.values() if (text := trend.summary())]

    def warnings(self) -> list[str]:
        """What else the run is still suffering from."""
        self._catch_up()
        return list(self._warnings)

    def blame(self, since: int, now: int, *, data_is_bad: bool) -> None:
        """Take in an alarm. Skips of batches that were themselves not finite say nothing against the weights."""
        self._catch_up()
        stretch = self._begin(since, now)
        if stretch.noticed == now:  # Only the guard has seen anything.
            stretch.onset = min(stretch.onset, since)
        if data_is_bad and not any(trend.levels.explosion() for trend in self._trends.values()):
            self._stretches.pop()

    def condemn(self) -> None:
        """Take all steps so far for bad."""
        self._stretches.append(_Stretch(0, 0))

    def outlook(self) -> dict[str, Any]:
        """What the losses say of the present weights, for :meth:`rewind`."""
        self._catch_up()
        trends = [(key, dataclasses.asdict(trend)) for key, trend in self._trends.items()]
        return {"trends": trends, "slow": copy.deepcopy(self._slow.state_dict()), "warnings": list(self._warnings)}

    def rewind(self, now: int, outlook: Mapping[str, Any] | None) -> None:
        """A rollback has brought back earlier weights, and with them any trouble that they were in."""
        self._catch_up()
        if (stretch := self._open()) is not None:
            stretch.end = now - 0.5  # What is saved at this step holds the restored weights.
        self._adopt(outlook)
        if self._is_in_trouble():
            self._begin(now, now).by_skips_alone = False

    def _adopt(self, outlook: Mapping[str, Any] | None) -> None:
        self._start_afresh()
        if outlook is not None:
            outlook = copy.deepcopy(outlook)
            for key, trend in outlook["trends"]:
                self._trends[tuple(key)] = _Trend(**{**trend, "levels": Levels(**trend["levels"])})
            self._slow.load_state_dict(outlook["slow"])
            self._warnings = outlook["warnings"]

    def _is_in_trouble(self) -> bool:
        return any(trend.bad_at or trend.regressed for trend in self._trends.values())

    def _start_afresh(self) -> None:
        self._slow = DivergenceGuard()
        self._trends: dict[tuple[str, ...], _Trend] = collections.defaultdict(_Trend)
        self._warnings = []

    def _open(self) -> _Stretch | None:
        return self._stretches[-1] if self._stretches and self._stretches[-1].end == math.inf else None

    def _catch_up(self) -> None:
        pending = self._pending
        self._pending = []
        for record, verdict in pending:
            trend = self._trends[record.optimizers]
            if verdict.action is Action.APPLY:
                self._look_at_norm(trend, record)
            # An overflow that the scale can still answer is routine.
            refused = verdict.action is not Action.APPLY and not (record.overflowed and (record.loss_scale or 0) > 1)
            trend.refused_run = trend.refused_run + 1 if refused else 0
            self._look_for_leap(trend, record, refused)
            if record.loss is not None and math.isfinite(record.loss):
                leap = (max(trend.ordinary), trend.leapt_at - 1) if trend.bad_at and trend.ordinary else None
                trend.levels.add(record.loss, record.step, leap)
            self._look_for_creep(trend, record)

    def _look_for_leap(self, trend: _Trend, record: StepRecord, refused: bool) -> None:
        loss = record.loss
        ordinary = trend.ordinary
        excess = 0.0
        if loss is not None and ordinary and math.inf > loss > (high := max(ordinary)):
            usual = median(ordinary)
            margin = max(2 * (high - usual), abs(usual) / 10 if len(ordinary) >= 10 else abs(high))
            excess = (loss - high) / margin if margin else math.inf
        if refused or excess > 1:
            # The weights that gave this loss are those after the step before.
            self._begin(record.step - 1, record.step).by_skips_alone &= excess <= 1
            trend.leapt_at = record.step if trend.bad_at is None else trend.leapt_at
            trend.bad_at = record.step
            trend.bad_run = trend.bad_run + 1
            trend.calm_run = 0
            if loss is not None and excess > 1:
                trend.peak = max(trend.peak, loss)
                is_known = loss <= trend.survived + abs(trend.survived)  # As from hard data in each epoch.
                if (trend.bad_run >= _RUN or excess > 30) and not is_known:
                    trend.finding = f"the loss has leapt from about {median(ordinary):.4g} to {loss:.4g}"
            elif trend.refused_run >= _RUN:
                trend.finding = f"the last {trend.refused_run} updates were refused"
        elif trend.bad_at is None:
            trend.ordinary = ordinary if loss is None else [*ordinary[1 - _MEMORY :], loss]
        elif not excess:
            trend.bad_run = 0
            trend.calm_run = trend.calm_run + 1
            trend.finding = ""
            if trend.calm_run >= _RUN:
                trend.survived = max(trend.survived, trend.peak)
                self._settle(trend, trend.bad_at - 1)

    def _look_for_creep(self, trend: _Trend, record: StepRecord) -> None:
        verdict = self._slow.follow(record)  # A bad start has no better weights to protect.
        if (block := self._slow.last_block(record)) is None:
            return
        was_regressed = trend.regressed
        trend.regressed = block.regressed
        trend.slow_finding = self._slow.finding_in(verdict)
        if block.regressed:
            self._begin(block.sound_step, record.step).by_skips_alone = False
        elif block.is_sound and trend.bad_at is not None and block.first_step >= trend.leapt_at:
            trend.ordinary = []  # The leap was to a level that the data explains.
            self._settle(trend, block.first_step - 1)
        elif was_regressed and trend.bad_at is None:
            self._settle(trend, record.step - 1)

    def _look_at_norm(self, trend: _Trend, record: StepRecord) -> None:
        """``norms`` holds the first few, and from then on the largest is last."""
        norms = trend.norms
        if len(norms) < _FIRST_NORMS:
            norm = min(record.grad_norm, self._clip_level())
            trend.giant_step = record.step if norm > max(norms, default=0.0) else trend.giant_step
            norms.append(norm)
            norms.sort()
            step = trend.giant_step
            norm = norms[-1]
            usual = norms[-2] if len(norms) == _FIRST_NORMS else 0.0
        elif record.grad_norm > norms[-1]:
            step = record.step
            norm = min(record.grad_norm, self._clip_level())
            usual = norms[-1]
            norms[-1] = max(norm, usual)
        else:
            return
        if norm > _GIANT * usual > 0:
            self._warnings.append(
                f"Step {step} applied a gradient of norm {norm:.3g}, where no other was above {usual:.3g}. An "
                "optimizer such as Adam remembers it, and may hardly move those weights for thousands of steps. Set "
                "max_grad_norm or add SpikeGuard to guards, and train again from before that step."
            )
            self._warn(self._warnings[-1])

    def _begin(self, onset: int, noticed: int) -> _Stretch:
        if (stretch := self._open()) is None:
            self._stretches = [*self._stretches[1 - _STRETCHES_KEPT :], stretch := _Stretch(onset, noticed)]
        return stretch

    def _settle(self, trend: _Trend, last_bad: int) -> None:
        trend.bad_at = None
        trend.bad_run = 0
        trend.finding = ""
        trend.peak = -math.inf
        if (stretch := self._open()) and not self._is_in_trouble():
            stretch.end = last_bad
            if stretch.by_skips_alone or last_bad < stretch.noticed:  # The losses since vouch for those weights.
                self._stretches.pop()

    def state_dict(self) -> dict[str, Any]:
        return {**self.outlook(), "stretches": [dataclasses.asdict(each) for each in self._stretches]}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._pending = []
        self._stretches = [_Stretch(**each) for each in state["stretches"]]
        self._adopt(state)
