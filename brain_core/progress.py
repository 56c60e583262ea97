"""How far a run has come."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable, Iterator
from typing import Any, Literal


@dataclasses.dataclass(slots=True)
class Counters:
    """The run's counts. ``Brain`` documents those that it shows.

    Attributes:
        nonfinite_steps: The skipped updates that spent patience.
        epochs: Finished epochs.
    """

    step: int = 0
    global_step: int = 0
    optimizer_step: int = 0
    skipped_steps: int = 0
    nonfinite_steps: int = 0
    epochs: int = 0


class Count:
    """Shows one of the counters as a writable attribute of its owner."""

    def __set_name__(self, owner: type, name: str) -> None:
        self._name = name

    def __get__(self, instance: Any, owner: type | None = None) -> int:
        count: int = self if instance is None else getattr(instance._core.counters, self._name)  # type: ignore[assignment]
        return count

    def __set__(self, instance: Any, value: int) -> None:
        setattr(instance._core.counters, self._name, value)


@dataclasses.dataclass(slots=True)
class Position:
    """Where in which epoch a run stands.

    Attributes:
        epoch: The latest value from the epoch counter, if that was a whole number.
        last_finished: The same for the latest finished epoch.
        finished: How many of the counter's values are finished.
        remaining: The stage that the latest epoch must go on with, or ``None`` if it is finished.
    """

    epoch: int | None = None
    last_finished: int | None = None
    finished: int = 0
    remaining: Literal["train", "valid"] | None = None

    def epochs_left(self, epoch_counter: Iterable[Any]) -> Iterator[Any]:
        """Yield the counter's values, less those that are finished."""
        if isinstance(getattr(epoch_counter, "current", None), int):
            if self.epoch is not None:
                epoch_counter.current = self.epoch - (self.remaining is not None)  # type: ignore[attr-defined]
            yield from epoch_counter
            return
        finished, last = self.finished, self.last_finished
        for index, epoch in enumerate(epoch_counter):
            # Going by value as well lets a second fit, over range(3, 6), follow one over range(3).
            later = last is not None and whole_number(epoch) is not None and epoch > last
            if index >= finished or later:
                yield epoch


def whole_number(epoch: Any) -> int | None:
    """The epoch as a plain int, if it is any kind of integer."""
    return int(epoch) if hasattr(epoch, "__index__") else None
