"""When a divergence began, whether the learning rate may have caused it, and what to cap the rate at."""

from __future__ import annotations

import math
import statistics
from collections.abc import Mapping, Sequence
from typing import Any

from brain_core.records import StepRecord

# For each optimizer's name, a learning rate for each of its groups. It is 0 where none is known.
Rates = dict[str, list[float]]

# Multiples of the usual gradient norm: beyond the first it is raised, and beyond the second it has jumped.
_RAISED = 4.0
_JUMPED = 30.0
# A rate is suspect if it is this many times the highest that the run has survived.
_JUMP = 10.0


def note_highest(highest: Rates, used: Mapping[str, Sequence[Any]], *, read_tensors: bool = False) -> None:
    """Raise ``highest`` to the rates last used. Reading a rate on a GPU syncs, so that needs ``read_tensors``."""
    for name, rates in used.items():
        known = highest.setdefault(name, [])
        known += [0.0] * (len(rates) - len(known))
        for group, rate in enumerate(rates):
            if rate is not None and (read_tensors or getattr(rate, "is_cpu", True)) and rate > known[group]:
                known[group] = float(rate)


def as_rates(used: Mapping[str, Sequence[Any]]) -> Rates:
    """The rates last used, as plain numbers."""
    return {name: [float(rate or 0.0) for rate in rates] for name, rates in used.items()}


def find_onset(records: Sequence[StepRecord], since: int) -> tuple[int, bool]:
    """The step at which the gradients began to grow, if that was before ``since``, and whether they jumped at once.

    Too high a rate makes gradients grow gradually, while a damaged weight or bad data makes them huge in one step.
    """
    # An fp16 overflow is routine, unless it is what raised the alarm.
    records = [record for record in records if not record.overflowed or record is records[-1]]
    finite = [record for record in records if record.is_finite]
    calm = max(sum(record.step < since for record in finite), 5)
    usual = statistics.median([record.grad_norm for record in finite[:calm]] or [0.0])
    norms = [record.grad_norm if record.is_finite else math.inf for record in records]
    raised = [norm > _RAISED * usual for norm in norms]
    first = next((index for index, record in enumerate(records) if record.step >= since and raised[index]), None)
    if first is None:
        return since, False
    while first and raised[first - 1]:
        first -= 1
    return min(since, records[first].step), norms[first] > _JUMPED * usual


def lowered_caps(caps: Rates, survived: Rates, highest: Rates, last: Rates, factor: float, *, suspect: bool) -> Rates:
    """The caps after an alarm.

    Args:
        caps: The current caps.
        survived: The highest rates up to the snapshot that is restored.
        highest: The highest rates up to the alarm.
        last: The higher of the rates at the snapshot and at the alarm.
        factor: What a rate under suspicion is multiplied by.
        suspect: Whether to cap even a rate that is not far above ``survived``.
    """
    lowered = {name: list(each) for name, each in caps.items()}
    for name, peaks in highest.items():
        for group, peak in enumerate(peaks):
            safe = _of(survived, name, group)
            culprit = peak if peak > safe else _of(last, name, group)
            if culprit and (suspect or (safe and peak > _JUMP * safe)):
                own = lowered.setdefault(name, [])
                own += [math.inf] * (len(peaks) - len(own))
                own[group] = min(own[group], factor * culprit, safe or math.inf)
    return lowered


def limited(rates: Rates, caps: Rates) -> Rates:
    """The rates, with none above its cap."""
    return {
        name: [min(rate, _of(caps, name, group) or math.inf) for group, rate in enumerate(own)]
        for name, own in rates.items()
    }


def within(rates: Rates, caps: Rates) -> bool:
    """Whether no rate is above its cap."""
    return all(_of(rates, name, group) <= cap for name, own in caps.items() for group, cap in enumerate(own))


def _of(rates: Rates, name: str, group: int) -> float:
    own = rates.get(name, [])
    return own[group] if group < len(own) else 0.0
