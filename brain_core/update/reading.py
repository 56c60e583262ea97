"""The update's one host read and, under ranks, its one all-reduce."""

from __future__ import annotations

import dataclasses
import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from brain_core.distributed.group import rank, world_size
from brain_core.update.window import Loss, Window

Norms = tuple[list[Tensor], list[Tensor]]


@dataclasses.dataclass(slots=True)
class Reading:
    """The numbers of one update, summed over ranks and the same on all of them.

    Attributes:
        loss: The weighted mean of the losses, or the first non-finite one; ``None`` if there are none.
        norms: Each optimizer's gradient norm, still scaled and uncorrected.
        scale: The loss scale, if the scaler is on.
        weights: Each micro-batch's weight.
        heaviest: The largest weight of a micro-batch on any one rank.
        signal: The number of a signal that any rank has caught, or 0.
        save: Whether any rank's clock asks for a checkpoint.
        bad_ranks: The ranks whose own numbers are not finite, unless that is all of them.
        unsynced: Whether some rank knows of gradients that were not averaged.
        drifted: Whether gradients that should be the same on every rank are not.
    """

    loss: float | None
    norms: list[float]
    scale: float | None
    weights: list[float]
    examples: float
    heaviest: float
    signal: int = 0
    save: bool = False
    bad_ranks: Sequence[int] = ()
    unsynced: bool = False
    drifted: bool = False


class Votes(NamedTuple):
    """What one rank asks of the others."""

    signal: int
    save: bool
    unsynced: bool


def to_host(scalars: list[Tensor]) -> list[float]:
    """Read scalar tensors, with one device sync for all."""
    return _stack(scalars).tolist() if scalars else []


def read_alone(
    norms: list[Norms], losses: list[Loss], checked: list[Tensor], scale: Tensor | None, window: Window
) -> Reading:
    """Read one process's numbers. The host adds them up: that is quicker than more kernels."""
    scalars = []
    for loss in losses:
        scalars.append(loss.value)
    scalars += checked
    start = len(scalars)
    for whole, shards in norms:
        scalars += whole
        scalars += shards
    if scale is not None:
        scalars.append(scale)
    values = to_host(scalars)

    mean = values[0] if len(losses) == 1 else _weighted_mean(values, losses)
    if checked:
        mean = next(itertools.filterfalse(math.isfinite, values[len(losses) : start]), mean)
    totals = []
    for whole, shards in norms:
        end = start + len(whole) + len(shards)
        totals.append(math.hypot(*values[start:end]))
        start = end
    weights = window.weights
    return Reading(mean, totals, None if scale is None else values[-1], weights, window.examples, max(weights))


def read_together(
    norms: list[Norms],
    losses: list[Loss],
    checked: list[Tensor],
    scale: Tensor | None,
    window: Window,
    votes: Votes,
    device: torch.device,
) -> Reading:
    """Read every rank's numbers.

    Each rank fills its own row of a table of zeros, and the all-reduce sums the tables. So all ranks work
    from the same bits, and can name the rank that a bad number came from.
    """
    zero = torch.zeros((), device=device)
    parts = [part for pair in norms for part in pair]
    scalars = [
        *(torch.linalg.vector_norm(_stack(part).double()) if part else zero for part in parts),
        sum((loss.value.double() * loss.weight for loss in losses if loss.weight), zero),
        _stack(checked).double().sum() if checked else zero,
        zero if scale is None else scale,
    ]
    known = [*votes, len(losses), _weight(losses), window.examples, *window.weights]
    table = torch.zeros(world_size(), len(scalars) + len(known), dtype=torch.float64, device=device)
    row = table[rank()]
    row[: len(scalars)] = _stack(scalars)
    row[len(scalars) :].copy_(torch.tensor(known, dtype=torch.float64), non_blocking=True)
    dist.all_reduce(table)
    columns = table.T.tolist()

    whole, shards = columns[: len(parts) : 2], columns[1 : len(parts) : 2]
    sums, checks, scales, signals, saves, unsynced, counts, loss_weights, examples, *weights = columns[len(parts) :]
    mean = _mean(sum(sums), sum(loss_weights)) if any(counts) else None
    totals = [
        math.hypot(math.hypot(*copies) / math.sqrt(len(copies)), *pieces)
        for copies, pieces in zip(whole, shards, strict=True)
    ]
    return Reading(
        loss=mean if math.isfinite(sum(checks)) else sum(checks),
        norms=totals,
        scale=None if scale is None else scales[0],
        weights=[sum(column) for column in weights],
        examples=sum(examples),
        heaviest=max(map(max, weights)),
        signal=int(max(signals)),
        save=any(saves),
        bad_ranks=_bad_ranks([sums, checks]) or _bad_ranks(whole),
        unsynced=any(unsynced),
        drifted=any(not math.isclose(min(copies), max(copies), rel_tol=1e-5) for copies in whole),
    )


def _stack(scalars: list[Tensor]) -> Tensor:
    try:
        return torch.stack(scalars)
    except RuntimeError:  # The model spans devices.
        device = next((scalar.device for scalar in scalars if not scalar.is_cpu), "cpu")
        return torch.stack([scalar.to(device, non_blocking=True) for scalar in scalars])


def _weighted_mean(values: list[float], losses: list[Loss]) -> float | None:
    """A micro-batch without weight, such as one of padding alone, has no mean loss, and adds nothing."""
    total = sum(value * loss.weight for value, loss in zip(values, losses, strict=False) if loss.weight)
    return _mean(total, _weight(losses)) if losses else None


def _weight(losses: list[Loss]) -> float:
    """The losses' total weight. Several losses of one micro-batch add up, so its weight counts once."""
    return sum(loss.weight for loss in losses) / max(len({loss.turn for loss in losses}), 1)


def _mean(total: float, weight: float) -> float:
    return total / weight if weight else total


def _bad_ranks(columns: list[list[float]]) -> list[int]:
    rows = list(zip(*columns, strict=True))
    bad = [index for index, row in enumerate(rows) if not all(map(math.isfinite, row))]
    return bad if len(bad) < len(rows) else []
