"""Making sure that a stage has batches, and that every rank runs out of them at the same time."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from typing import Any

from torch.utils.data import DataLoader, IterableDataset

from brain_core.data.feed import length_of
from brain_core.data.gaps import Gap
from brain_core.data.loader import samplers_of
from brain_core.data.overlap import may_hide_overlap, refusing_shared_batches, row_checksums
from brain_core.data.sharding import UnpaddedShard
from brain_core.distributed.collectives import gather_from_ranks, polls
from brain_core.distributed.group import world_size
from brain_core.distributed.mesh import Mesh
from brain_core.logs import logger
from brain_core.stage import Stage

_END = object()
_NAMES = {Stage.TRAIN: "training", Stage.VALID: "validation", Stage.TEST: "test"}


def checked_length(loader: Any, stage: Stage, mesh: Mesh) -> int | None:
    """The loader's length, if every rank knows its own. An empty set is refused, and so is one that would hang."""
    length = length_of(loader)
    lengths = gather_from_ranks(length)
    if None in lengths:
        return None
    if not any(lengths):
        raise no_batches(stage)
    # An evaluation fills in for a rank that has fewer. Training cannot, since its schedules go by the length.
    size = mesh.ranks if stage is Stage.TRAIN else mesh.ranks_per_batch
    if any(each != lengths[rank - rank % size] for rank, each in enumerate(lengths)):
        raise ValueError(
            f"The ranks have unequal numbers of {_NAMES[stage]} batches ({', '.join(map(str, lengths))}), so some "
            "would wait for ever. Pass the same data set on every rank, or use a DistributedSampler."
        )
    return length


def no_batches(stage: Stage) -> ValueError:
    """The error for a stage that had nothing to run."""
    return ValueError(
        f"The {_NAMES[stage]} set gave no batches: it is empty or exhausted. A generator can be read only once, "
        "so pass something that can be iterated again; with drop_last, a set smaller than one batch is empty."
    )


def is_stream(loader: Any) -> bool:
    """Whether the loader's length is unknown, or a mere estimate."""
    streams = isinstance(loader, DataLoader) and isinstance(loader.dataset, IterableDataset)
    return streams or length_of(loader) is None


def runs_in_step(loader: Any, stage: Stage, mesh: Mesh) -> bool:
    """Whether all ranks must run equally many batches. Code that was given a sampler which pads may count on that."""
    was_padded = any(isinstance(each, UnpaddedShard) for each in samplers_of(loader))
    return mesh.needs_every_rank(stage) or (was_padded and world_size() > 1)


def kept_in_step(batches: Iterator[Any], loader: Any, stage: Stage, mesh: Mesh) -> Iterator[Any]:
    """The loader's batches. Where the ranks must keep in step, one that has run out gets gaps until all have."""
    if world_size() == 1:  # As inside run_on_main.
        return batches
    watches = mesh.splits(stage) and any(gather_from_ranks(may_hide_overlap(loader)))
    if watches or runs_in_step(loader, stage, mesh):
        lengths = gather_from_ranks(None if is_stream(loader) else length_of(loader))
        if None in lengths or len(set(lengths)) > 1:
            batches = _until_longest(batches)
    if watches:
        batches = refusing_shared_batches(batches, stage, mesh)
    return _compared(batches, stage, mesh) if mesh.ranks_per_batch > 1 else batches


def _until_longest(batches: Iterator[Any]) -> Iterator[Any]:
    has_any_a_batch = polls()
    batch = None
    while True:
        if batch is not _END:  # Some iterators begin again if they are asked after their end.
            batch = next(batches, _END)
        if not has_any_a_batch(batch is not _END):
            return
        yield Gap(is_filler=True) if batch is _END else batch


def _compared(batches: Iterator[Any], stage: Stage, mesh: Mesh) -> Iterator[Any]:
    """Warn if the first batch is not that of the tensor-parallel neighbours."""
    size = mesh.ranks_per_batch
    for batch in itertools.islice(batches, 1):
        marks = gather_from_ranks(row_checksums(batch))
        if any(mark != marks[rank - rank % size] for rank, mark in enumerate(marks)):
            logger.warning(
                f"Ranks that hold slices of one layer have different {_NAMES[stage]} batches, so their results "
                f"will be mixed up. Have each read part rank // {size} of {mesh.data_ranks} of the data."
            )
        yield batch
    yield from batches
