"""Sharing the work of a prediction out among the ranks, and putting its results back in order."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from brain_core.data.loader import ResumableLoader, parts_of
from brain_core.data.sharding import Shard
from brain_core.distributed.collectives import gather_from_ranks
from brain_core.distributed.mesh import Mesh


def deal(loader: Any, mesh: Mesh) -> bool:
    """Have the ranks take the loader's batches in turn, if it is ours and they can work alone. Return whether so."""
    if any(parts not in (1, None) for parts in parts_of(loader)):
        raise ValueError(
            "The loader splits its data over the ranks, so predict would lose the order and repeat some examples. "
            "Pass the data set instead, with no sampler."
        )
    if mesh.ranks == 1 or mesh.evaluates_together or not isinstance(loader, ResumableLoader):
        return False
    loader.requests.sampler = Shard(loader.requests.sampler, mesh.rank, mesh.ranks, group=None)
    return True


def in_order(results: Iterator[list[Any]]) -> Iterator[list[Any]]:
    """Every rank's results, in the order in which :func:`deal` gave out their batches."""
    while turn := [each for each in gather_from_ranks(next(results, None)) if each is not None]:
        yield from turn
