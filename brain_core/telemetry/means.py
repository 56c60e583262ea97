"""Running weighted means that take tensors without reading them."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping
from typing import Any

from torch import Tensor

from brain_core.distributed.collectives import gather_from_ranks
from brain_core.update.reading import to_host

_MOST_UNREAD = 1024


class Means:
    """Named weighted means. Tensors wait for an update's read, or until a mean is asked for."""

    def __init__(self) -> None:
        self._sums: dict[Any, list[float]] = {}
        self._unread: list[tuple[Any, Tensor, float, bool]] = []

    def add(self, name: Any, value: float | Tensor, weight: float = 1.0, finite_only: bool = False) -> None:
        """Count one value in. Without weight it counts for nothing, even if it is NaN, as the mean of nothing is."""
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
        """The means whose names are text with this prefix, over all ranks if ``together``. They start afresh."""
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
        """The tensors that wait."""
        return [tensor for _, tensor, _, _ in self._unread] if self._unread else []

    def take_read(self, values: Iterable[float]) -> None:
        """Take their values from the front of these."""
        unread, self._unread = self._unread, []
        for (name, _, weight, finite_only), value in zip(unread, values, strict=False):
            self.add(name, value, weight, finite_only)

    def _read(self) -> None:
        self.take_read(to_host(self.unread()))

    def state_dict(self) -> dict[Any, list[float]]:
        self._read()
        return {name: list(sums) for name, sums in self._sums.items()}

    def load_state_dict(self, state: Mapping[Any, list[float]]) -> None:
        self._sums, self._unread = {name: list(sums) for name, sums in state.items()}, []


def _mean(sums: list[list[float]]) -> float:
    """A value that the ranks agree on keeps its bits."""
    total, weight = sums[0] if sums.count(sums[0]) == len(sums) else map(sum, zip(*sums, strict=True))
    return total / weight
