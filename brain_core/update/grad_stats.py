"""The update's one host read and, under ranks, its one all-reduce."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple, Protocol

import torch
from torch import Tensor
from torch.optim import Optimizer

from brain_core.distributed.layout import Layout
from brain_core.distributed.mesh import Mesh
from brain_core.host import stacked, to_host
from brain_core.optim import in_model
from brain_core.protocols import Votes
from brain_core.records import GradStats
from brain_core.spans import Spans
from brain_core.update.gradients import gradient_norms
from brain_core.update.window import Loss, Window

Groups = Mapping[str, list[Tensor]]
Read = Callable[[list[Tensor]], list[float]]


class Extras(NamedTuple):
    """The numbers on the device that are read with the losses and norms, where a run has them."""

    scale: Tensor | None
    growth: Tensor | None


class Waiting(Protocol):
    """Holds numbers on the device that are not worth a host read of their own."""

    def unread(self) -> list[Tensor]:
        """The scalars that have not been read to the host yet."""

    def take_read(self, values: Iterator[float]) -> None:
        """Receive the host values of the :meth:`unread` scalars, in the same order."""


class GradStatsReducer:
    """Reads an update's gradient norms, its losses, the ranks' requests and any pending metrics in one host read."""

    def __init__(self, layout: Layout, spans: Spans, votes: Votes, waiting: Waiting | None = None) -> None:
        self._layout = layout
        self._mesh = layout.mesh
        self._spans = spans
        self._votes = votes
        self._waiting = waiting

    def read(
        self, window: Window, optimizers: Mapping[str, Optimizer], parameters: Groups, extras: Extras
    ) -> GradStats:
        """Every rank must call this."""
        if self._mesh.ranks == 1:
            with self._spans.span("grad_norm"):
                return _read_alone(parameters, window, extras, self._mesh, self._to_host)
        with self._spans.span("all_reduce"):
            return self._read_with_others(window, optimizers, parameters, extras)

    def _read_with_others(
        self, window: Window, optimizers: Mapping[str, Optimizer], parameters: Groups, extras: Extras
    ) -> GradStats:
        def read(unsynced: bool) -> GradStats:
            votes = (*self._votes(), unsynced, window.manual.is_absent)
            return _read_together(parameters, window, extras, votes, self._mesh, self._to_host)

        # DDP averages only what went through its forward. Anything else would make the ranks drift apart.
        stepped = [parameter for group in parameters.values() for parameter in group]
        if self._layout.averages_late:
            self._layout.average_late(stepped)
            return read(False)
        own = [each for name, group in parameters.items() for each in in_model(optimizers[name], group)]
        unsynced = self._layout.take_unsynced(stepped, own)
        stats = read(any(unsynced))
        if stats.absent:  # Absent ranks take no part in averaging, and the update is skipped.
            return stats
        if stats.unsynced and math.isfinite(sum(stats.norms.values())):
            self._layout.average_gradients(stepped, unsynced)
            stats = read(False)
        if stats.drifted and math.isfinite(sum(stats.norms.values())):
            self._layout.average_gradients(stepped, [True] * len(stepped))
            stats = read(False)
        return stats

    def _to_host(self, tensors: list[Tensor]) -> list[float]:
        if self._waiting is None or not (unread := self._waiting.unread()):
            return to_host(tensors)
        values = iter(to_host(unread + tensors))
        self._waiting.take_read(itertools.islice(values, len(unread)))
        return list(values)


def _read_alone(parameters: Groups, window: Window, extras: Extras, mesh: Mesh, read: Read) -> GradStats:
    """Read one process's numbers. The host adds them up: that is quicker than more kernels."""
    losses = window.judged
    scalars = []
    places = {}
    for loss in losses:
        scalars.append(loss.value)
    scalars += window.checked
    for name, group in parameters.items():
        start = len(scalars)
        whole, shards = gradient_norms(group, mesh)
        scalars += whole + shards
        places[name] = slice(start, len(scalars))
    for extra in extras:
        if extra is not None:
            scalars.append(extra)
    values = read(scalars)
    growth = None if extras.growth is None else values.pop() or None
    scale = None if extras.scale is None else values.pop()

    mean = values[0] if len(losses) == 1 else _weighted_mean(values, losses)
    if window.checked:
        checked = values[len(losses) : len(losses) + len(window.checked)]
        mean = next(itertools.filterfalse(math.isfinite, checked), mean)
    norms = {}
    for name, place in places.items():
        norms[name] = math.hypot(*values[place])
    weights = tuple(window.weights)
    return GradStats(mean, norms, scale, weights, window.examples, max(weights), window.dropped, growth)


def _read_together(
    parameters: Groups, window: Window, extras: Extras, votes: tuple[int, ...], mesh: Mesh, read: Read
) -> GradStats:
    """Read every rank's numbers.

    Each rank fills its own row of a table of zeros, and the all-reduce sums the tables. So all ranks work
    from the same bits, and can name the rank that a bad number came from.
    """
    losses = window.judged
    checked = list(window.checked)
    zero = torch.zeros((), device=mesh.device)
    parts = [part for group in parameters.values() for part in gradient_norms(group, mesh)]
    scalars = [
        *(torch.linalg.vector_norm(stacked(part).double()) if part else zero for part in parts),
        sum((loss.value.double() * loss.weight for loss in losses if loss.weight), zero),
        stacked(checked).double().sum() if checked else zero,
        *(zero if extra is None else extra for extra in extras),
    ]
    known = [*votes, len(losses), _weight(losses), window.examples, window.dropped, *window.weights]
    table = torch.zeros(mesh.ranks, len(scalars) + len(known), dtype=torch.float64, device=mesh.device)
    row = table[mesh.rank]
    row[: len(scalars)] = stacked(scalars)
    row[len(scalars) :].copy_(torch.tensor(known, dtype=torch.float64), non_blocking=True)
    values = read([mesh.sum_(table)])
    width = len(row)
    columns = [values[column::width] for column in range(width)]

    whole = columns[: len(parts) : 2]
    shards = columns[1 : len(parts) : 2]
    sums, checks, scales, growths = columns[len(parts) : len(scalars)]
    signals, saves, stops, logs, unsynced, absent = columns[len(scalars) : len(scalars) + len(votes)]
    counts, loss_weights, examples, dropped, *weights = columns[len(scalars) + len(votes) :]
    mean = _mean(sum(sums), sum(loss_weights)) if any(counts) else None
    totals = {
        name: math.hypot(math.hypot(*copies) / math.sqrt(len(copies)), *pieces)
        for name, copies, pieces in zip(parameters, whole, shards, strict=True)
    }
    return GradStats(
        loss=mean if math.isfinite(sum(checks)) else sum(checks),
        norms=totals,
        scale=None if extras.scale is None else max(scales),
        weights=[sum(column) for column in weights],
        examples=sum(examples),
        heaviest=max(map(max, weights)),
        dropped=int(sum(dropped)),
        growth=(sum(growths) if math.isnan(sum(growths)) else max(growths)) or None,
        signal=int(max(signals)),
        save=any(saves),
        stop=int(min(filter(None, stops), default=0)),
        has_logged=any(logs),
        bad_ranks=_bad_ranks([sums, checks]) or _bad_ranks(whole),
        unsynced=any(unsynced),
        drifted=any(not math.isclose(min(copies), max(copies), rel_tol=1e-5) for copies in whole),
        absent=[] if all(absent) else [rank for rank, each in enumerate(absent) if each],
    )


def _weighted_mean(values: list[float], losses: Sequence[Loss]) -> float | None:
    """A micro-batch without weight, such as one of padding alone, has no mean loss, and adds nothing."""
    total = sum(value * loss.weight for value, loss in zip(values, losses, strict=False) if loss.weight)
    return _mean(total, _weight(losses)) if losses else None


def _weight(losses: Sequence[Loss]) -> float:
    """The losses' total weight. Several losses of one micro-batch add up, so its weight counts once."""
    return sum(loss.weight for loss in losses) / max(len({loss.turn for loss in losses}), 1)


def _mean(total: float, weight: float) -> float:
    return total / weight if weight else total


def _bad_ranks(columns: list[list[float]]) -> list[int]:
    rows = list(zip(*columns, strict=True))
    bad = [index for index, row in enumerate(rows) if not all(map(math.isfinite, row))]
    return bad if len(bad) < len(rows) else []
