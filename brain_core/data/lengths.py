"""Making sure that a stage has batches, and that every rank runs out of them at the same time."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from typing import Any

import torch
from torch.utils.data import DataLoader, IterableDataset

from brain_core.data.feed import length_of
from brain_core.distributed.collectives import gather_from_ranks, polls
from brain_core.distributed.mesh import Mesh
from brain_core.logs import logger
from brain_core.stage import Stage
from brain_core.trees import tensors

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
    if mesh.needs_every_rank(stage) and len(set(lengths)) > 1:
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


def kept_in_step(batches: Iterator[Any], loader: Any, stage: Stage, mesh: Mesh) -> Iterator[Any]:
    """The loader's batches, which end on all ranks together if they must."""
    if mesh.needs_every_rank(stage) and any(gather_from_ranks(is_stream(loader))):
        batches = _until_shortest(batches)
    return _compared(batches, stage, mesh) if mesh.ranks_per_batch > 1 else batches


def _until_shortest(batches: Iterator[Any]) -> Iterator[Any]:
    has_any_ended = polls()
    while True:
        batch = next(batches, _END)
        if has_any_ended(batch is _END):
            return
        yield batch


def _compared(batches: Iterator[Any], stage: Stage, mesh: Mesh) -> Iterator[Any]:
    """Warn if the first batch is not that of the tensor-parallel neighbours."""
    size = mesh.ranks_per_batch
    for batch in itertools.islice(batches, 1):
        dense = (each for _, each in tensors(batch) if each.layout == torch.strided and not each.is_nested)
        marks = gather_from_ranks(repr([each.flatten()[:: each.numel() // 64 + 1].tolist() for each in dense]))
        if any(mark != marks[rank - rank % size] for rank, mark in enumerate(marks)):
            logger.warning(
                f"Ranks that hold slices of one layer have different {_NAMES[stage]} batches, so their results "
                f"will be mixed up. Have each read part rank // {size} of {mesh.data_ranks} of the data."
            )
        yield batch
    yield from batches
