"""Sharing the work of a prediction out among the ranks, and putting its results back in order."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from brain_core.data.loader import ResumableLoader
from brain_core.data.sharding import Shard
from brain_core.distributed.collectives import gather_from_ranks
from brain_core.distributed.mesh import Mesh


def can_deal(loader: Any, mesh: Mesh) -> bool:
    """Whether the loader is ours, and there are ranks that can each work alone."""
    return mesh.ranks > 1 and not mesh.evaluates_together and isinstance(loader, ResumableLoader)


def deal(loader: ResumableLoader, mesh: Mesh) -> ResumableLoader:
    """This rank's loader, such that the ranks take the batches in turn."""
    return loader.reading(Shard(loader.requests.sampler, mesh.rank, mesh.ranks, group=None))


def in_order(results: Iterator[list[Any]]) -> Iterator[list[Any]]:
    """Every rank's results, in the order in which :func:`deal` gave out their batches."""
    while turn := [each for each in gather_from_ranks(next(results, None)) if each is not None]:
        yield from turn
