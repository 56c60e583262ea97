"""A fit's running metrics: weighted means that take tensors without a host read, and totals for the next row."""

from __future__ import annotations

import dataclasses
import math
import time
from collections.abc import Iterable, Mapping
from typing import Any

from torch import Tensor

from brain_core.distributed.collectives import gather_from_ranks
from brain_core.host import to_host
from brain_core.state.accumulators import Accumulators

_MOST_UNREAD = 1024


class Means:
    """Named weighted means. Tensors wait for an update's read, or until a mean is asked for."""

    def __init__(self) -> None:
        self._sums: dict[Any, list[float]] = {}
        self._unread: list[tuple[Any, Tensor, float, bool]] = []

    def add(self, name: Any, value: float | Tensor, weight: float = 1.0, finite_only: bool = False) -> None:
        """Add a value to a mean. A value with zero weight is ignored, even NaN, which is the mean of an empty batch."""
        if type(value) is not float and isinstance(value, Tensor):
            self._unread.append((name, value, weight, finite_only))
            if len(self._unread) >= _MOST_UNREAD:
                self._read()
        elif weight and (not finite_only or math.isfinite(value)):
            sums = self._sums.get(name) or self._sums.setdefault(name, [0.0, 0.0])
            sums[0] += value * weight
            sums[1] += weight

    def sums(self, name: Any) -> tuple[float, float]:
        """The weighted total and the total weight."""
        if any(each[0] == name for each in self._unread):
            self._read()
        total, weight = self._sums.get(name, (0.0, 0.0))
        return total, weight

    def take(self, prefix: str = "", *, together: bool = False) -> dict[str, float]:
        """Return and reset the means whose names start with ``prefix``, over all ranks if ``together``."""
        self._read()
        names = [name for name in self._sums if isinstance(name, str) and name.startswith(prefix)]
        own = {name: self._sums.pop(name) for name in names}
        by_rank = gather_from_ranks(own) if together else [own]
        found = {name: [sums[name] for sums in by_rank if name in sums] for each in by_rank for name in each}
        return {name: _mean(sums) for name, sums in found.items()}

    def clear(self, name: Any) -> None:
        """Start one mean afresh."""
        self._read()
        self._sums.pop(name, None)

    def unread(self) -> list[Tensor]:
        """The tensors that have not been read to the host yet."""
        return [tensor for _, tensor, _, _ in self._unread] if self._unread else []

    def take_read(self, values: Iterable[float]) -> None:
        """Add the host values of the :meth:`unread` tensors, which come first in ``values``."""
        unread = self._unread
        self._unread = []
        for (name, _, weight, finite_only), value in zip(unread, values, strict=False):
            self.add(name, value, weight, finite_only)

    def _read(self) -> None:
        self.take_read(to_host(self.unread()))

    def state_dict(self) -> dict[Any, list[float]]:
        self._read()
        return {name: list(sums) for name, sums in self._sums.items()}

    def load_state_dict(self, state: Mapping[Any, list[float]]) -> None:
        self._sums = {name: list(sums) for name, sums in state.items()}
        self._unread = []


@dataclasses.dataclass(slots=True)
class RowStats:
    """What the training steps have added up since the last row of metrics.

    Attributes:
        due_at: The ``global_step`` of the next row.
        began: The clock's reading at the last row, moved on by the time of any evaluation since.
        units: The sum of the batches' weights.
    """

    due_at: int = 0
    began: float = dataclasses.field(default_factory=time.perf_counter)
    steps: int = 0
    examples: float = 0.0
    units: float = 0.0
    largest_norm: float = -math.inf


@dataclasses.dataclass(slots=True)
class RunningMetrics:
    """All that one fit has measured and not yet written. A fit inside a hook has its own."""

    accumulators: Accumulators
    means: Means = dataclasses.field(default_factory=Means)
    row: RowStats = dataclasses.field(default_factory=RowStats)
    last_norm: float | None = None
    loss_scale: float | None = None

    def state_dict(self) -> dict[str, Any]:
        row = self.row
        return {
            "means": self.means.state_dict(),
            "largest_norm": row.largest_norm,
            "accumulators": self.accumulators.state_dict(),
            "row": (row.steps, row.examples, row.units, time.perf_counter() - row.began, self.loss_scale),
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.means.load_state_dict(state["means"])
        self.accumulators.load_state_dict(state["accumulators"])
        steps, examples, units, seconds, self.loss_scale = state["row"]
        self.row = RowStats(0, time.perf_counter() - seconds, steps, examples, units, state["largest_norm"])


def _mean(sums: list[list[float]]) -> float:
    """If all ranks have the same sums, use one rank's, so that adding them up cannot change the rounding."""
    total, weight = sums[0] if sums.count(sums[0]) == len(sums) else map(sum, zip(*sums, strict=True))
    return total / weight
