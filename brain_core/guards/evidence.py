"""What a trial of the present weights against older ones shows, worked out from plain numbers."""

from __future__ import annotations

import math
from collections.abc import Sequence
from statistics import fmean
from typing import NamedTuple

#: How many steps a trial probes. It takes up to two more whose losses are far higher still.
PROBES = 3
#: Weights that have lost this share of what was learnt are grossly damaged.
GROSS = 0.5
#: A surrogate loss counts only if it has grown by this factor.
EXPLOSION = 10.0
#: Weights have learnt well if their loss has fallen to this share of an untrained model's.
FALLEN = 1 / 3
# Weights have learnt something if blank ones have a loss that is higher by this share.
_LEARNT = 0.2


class Probe(NamedTuple):
    """The losses of several sets of weights on the same batches, with the same objective and random draws.

    Attributes:
        blank: The loss of weights that are nearly zero. It stands in for that of the initial weights, of which no copy
            is kept. It is NaN if it was not needed, or the model has none.
        has_faded: Whether the present weights have smaller gradients than the old ones, as after a collapse.
        is_comparable: Whether both passes had the same inputs and targets. They have not if the model makes its own,
            as by sampling actions or by bootstrapping.
    """

    present: float
    old: float
    blank: float
    has_faded: bool
    is_comparable: bool


def full_rise(*, old: float, blank: float, first: float) -> float:
    """The rise of the loss that counts as losing everything, for weights that had the loss ``old``.

    As a rule that is what they had learnt. It is less for pretrained weights, so that twice the ``first`` loss of the
    run is gross damage, but never so little that a wobble near zero counts.
    """
    learnt = blank - old
    if learnt <= _LEARNT * old:
        return 2 * old
    return min(max(2 * max(first, old), learnt / 5), learnt)


def has_learnt(probes: Sequence[Probe], first: float) -> bool:
    """Whether the old weights are clearly better than blank ones."""
    return mean_blank(probes, first) > (1 + _LEARNT) * fmean(each.old for each in probes)


def mean_blank(probes: Sequence[Probe], first: float) -> float:
    """The blank weights' mean loss, or else the run's ``first`` loss."""
    return fmean([each.blank for each in probes if math.isfinite(each.blank)] or [first])


def mean_rise(probes: Sequence[Probe]) -> float:
    """How much worse the present weights are than the old ones."""
    return fmean(each.present - each.old for each in probes)


def share_lost(probes: Sequence[Probe], first: float, rise: float) -> float:
    """The share of what the old weights had learnt that this rise of the loss amounts to."""
    scale = full_rise(old=fmean(each.old for each in probes), blank=mean_blank(probes, first), first=first)
    return rise / scale if scale else 0.0


def has_collapsed(probes: Sequence[Probe], first: float, *, have_jumped: bool) -> bool:
    """Whether weights that had learnt well are back at about the loss of blank ones, or beyond it after a jump.

    That counts even where the probes are not comparable. A loss that rises with its own targets does not rest there.
    """
    blank = mean_blank(probes, first)
    old = fmean(each.old for each in probes)
    share = mean_rise(probes) / (blank - old) if old < FALLEN * blank else 0.0
    return share > GROSS and (share < 1 + GROSS or have_jumped)


def is_unanimous(probes: Sequence[Probe]) -> bool:
    """Whether the old weights are better on every batch."""
    return all(each.present > each.old for each in probes)


def has_exploded(probes: Sequence[Probe]) -> bool:
    """Whether the present loss is out of all proportion to both others."""
    others = (max(each.old, each.blank) if math.isfinite(each.blank) else each.old for each in probes)
    return is_unanimous(probes) and fmean(each.present for each in probes) > EXPLOSION * fmean(others)
