"""Dealing a sampler's output out to ranks."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable, Iterator, Sized
from typing import Any

from brain_core.distributed.collectives import broadcast

_CHUNK = 1024


class Shard:
    """One rank's part of what a sampler or a batch sampler yields.

    Every rank follows the order of rank 0, so no example is missed or repeated however the sampler
    shuffles. With ``ranks=1`` every process gets the whole order.

    Args:
        sampler: Yields indices, or whole batches of them.
        group: How many items make one batch. Every rank then gets the same number of batches, by repeating
            the first items where one would otherwise be a batch short. Such an item is a batch by itself.
            ``None`` never repeats or drops.
        drop_last: Drop the items that do not go round, instead of repeating any.
    """

    def __init__(
        self, sampler: Iterable[Any], rank: int, ranks: int, *, group: int | None, drop_last: bool = False
    ) -> None:
        self.sampler = sampler
        self.rank = rank
        self.ranks = ranks
        self._group = group
        self._drop_last = drop_last

    def __iter__(self) -> Iterator[Any]:
        # All ranks draw, so that those which share a random state go on sharing it.
        if not isinstance(self.sampler, Sized):
            return self._in_chunks(iter(self.sampler))
        order = broadcast(list(self.sampler))
        return itertools.islice(itertools.cycle(order), self.rank, self._total(len(order)), self.ranks)

    def __len__(self) -> int:
        return len(range(self.rank, self._total(len(self.sampler)), self.ranks))  # type: ignore[arg-type]

    @property
    def ends_with_repeat(self) -> bool:
        """Whether this rank's last batch is only there to make the numbers of batches equal."""
        return isinstance(self.sampler, Sized) and len(self) > len(range(self.rank, len(self.sampler), self.ranks))

    def _in_chunks(self, items: Iterator[Any]) -> Iterator[Any]:
        """For a sampler that may be endless. Every rank comes to the end of a chunk at the same batch."""
        size = _CHUNK * self.ranks
        while True:
            chunk = broadcast(list(itertools.islice(items, size)))
            yield from chunk[self.rank :: self.ranks]
            if len(chunk) < size:
                return

    def _total(self, count: int) -> int:
        if self._group is None:
            return count
        if self._drop_last:
            return count - count % self.ranks
        if (count // self.ranks) % self._group:  # The last batches are merely unequal, which weights absorb.
            return count
        return math.ceil(count / self.ranks) * self.ranks


class UnpaddedShard(Shard):
    """Stands for a ``DistributedSampler`` in evaluation, without the examples that it would repeat or drop."""
