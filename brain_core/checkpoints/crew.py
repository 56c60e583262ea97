"""The ranks that write one checkpoint, and how they agree while they do."""

from __future__ import annotations

import dataclasses
import datetime
import weakref
from collections.abc import Callable
from typing import Any, TypeVar, cast

import torch.distributed as dist

from brain_core.checkpoints.errors import CheckpointError
from brain_core.distributed.collectives import gather_from_ranks, in_step, run_on_all
from brain_core.distributed.group import TIMEOUT, rank, set_timeout, world_size

T = TypeVar("T")

#: How long gloo may try to connect. Behind a firewall that drops packets, it would try for the whole timeout.
CONNECTING = datetime.timedelta(minutes=3)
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
        """For another thread. In the group that trains, its collectives would come in another order on each rank.

        The first call connects the ranks, and every rank must make it.
        """
        if world_size() == 1:
            return cls(0, 1)
        if (world := dist.group.WORLD) not in _side_groups:
            gather_from_ranks(None)  # A rank that comes late must not use up the time to connect.
            _side_groups[world] = in_step(_connect)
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


def _connect() -> Any:
    """Gloo chooses its network interface by the host's name, and so may fail on a cluster where NCCL works."""
    try:
        group = dist.new_group(backend="gloo", timeout=CONNECTING)
        Crew(rank(), world_size(), group).gather(None)
    except RuntimeError as error:
        raise CheckpointError(
            f"Saves in the background need the ranks to connect through gloo, and rank {rank()} cannot: {error}\n"
            "Export GLOO_SOCKET_IFNAME with a network interface that joins the nodes, or give the Checkpointer "
            "background=False."
        ) from error
    set_timeout(group, TIMEOUT)  # The others wait while rank 0 writes.
    return group
