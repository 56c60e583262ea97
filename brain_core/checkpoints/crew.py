"""The ranks that write one checkpoint, and how they agree while they do."""

from __future__ import annotations

import dataclasses
import datetime
import weakref
from collections.abc import Callable
from typing import Any, TypeVar, cast

import torch.distributed as dist

from brain_core.distributed.collectives import run_on_all
from brain_core.distributed.group import rank, world_size

T = TypeVar("T")

_TIMEOUT = datetime.timedelta(hours=2)  # The others wait while rank 0 writes.
_side_groups: weakref.WeakKeyDictionary[Any, Any] = weakref.WeakKeyDictionary()


@dataclasses.dataclass(frozen=True)
class Crew:
    """Collectives that any thread may use, since they do not depend on what the main one is in the middle of."""

    rank: int
    size: int
    group: Any = None

    @classmethod
    def here(cls) -> Crew:
        """For the calling thread. Inside ``run_on_main`` that is one rank."""
        return cls(rank(), world_size()) if world_size() > 1 else cls(0, 1)

    @classmethod
    def beside(cls) -> Crew:
        """For another thread. In the group that trains, its collectives would come in another order on each rank."""
        if world_size() == 1:
            return cls(0, 1)
        if (world := dist.group.WORLD) not in _side_groups:
            _side_groups[world] = dist.new_group(backend="gloo", timeout=_TIMEOUT)
        return cls(rank(), world_size(), _side_groups[world])

    def gather(self, value: T) -> list[T]:
        """Every rank's value."""
        values = [value] * self.size
        if self.size > 1:
            dist.all_gather_object(values, value, self.group)
        return values

    def each(self, func: Callable[[], T]) -> list[T]:
        """Every rank's result. If it raises on one, it raises on all."""
        return run_on_all(func, self.gather)

    def first(self, func: Callable[[], T]) -> T:
        """The same for a call on rank 0 alone."""
        return cast(T, self.each(lambda: None if self.rank else func())[0])
