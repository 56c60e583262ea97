"""Counting steps and epochs."""

from __future__ import annotations

import dataclasses
import numbers
from collections.abc import Mapping


@dataclasses.dataclass(slots=True)
class Counters:
    """The run's counts. ``Brain`` documents those that it shows.

    The loop advances ``epochs``, the driver ``global_step``, and the updater the others.

    Attributes:
        nonfinite_steps: The skipped updates that spent patience.
        epochs: Finished epochs.
        inner_steps: The part of ``global_step`` that fits inside hooks have made.
    """

    global_step: int = 0
    optimizer_step: int = 0
    skipped_steps: int = 0
    nonfinite_steps: int = 0
    epochs: int = 0
    inner_steps: int = 0

    @property
    def own_steps(self) -> int:
        """The windows of the outer fit."""
        return self.global_step - self.inner_steps

    def state_dict(self) -> dict[str, int]:
        return dataclasses.asdict(self)

    def load_state_dict(self, state: Mapping[str, int]) -> None:
        """Counts that the state lacks stay as they are."""
        for name, count in state.items():
            setattr(self, name, count)


class EpochCounter:
    """Yields the epochs 1 to ``limit``, and goes on from where a checkpoint left off.

    Attributes:
        current: The epoch in progress; 0 before the first.
        limit: The last epoch. Lower it from a hook to stop early.
    """

    def __init__(self, limit: int) -> None:
        if isinstance(limit, bool) or not isinstance(limit, int | float | numbers.Real) or limit < 0 or limit % 1:
            raise ValueError(f"The number of epochs must be a whole number of at least 0, but is {limit!r}.")
        self.limit: int = int(limit)
        self.current: int = 0
        self._first_limit = self.limit

    def __iter__(self) -> EpochCounter:
        return self

    def __next__(self) -> int:
        if self.current >= self.limit:
            raise StopIteration
        self.current += 1
        return self.current

    def state_dict(self) -> dict[str, int]:
        """The current epoch, and the limit if a hook has changed it."""
        changed = {"limit": self.limit, "first_limit": self._first_limit} if self.limit != self._first_limit else {}
        return {"current": self.current, **changed}

    def load_state_dict(self, state: Mapping[str, int]) -> None:
        """Put back what :meth:`state_dict` returned. A run that is given a new limit keeps that."""
        self.current = state["current"]
        if state.get("first_limit") == self._first_limit:
            self.limit = state["limit"]
