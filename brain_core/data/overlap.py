"""Refusing data that gives the same examples to ranks that are to share the work.

A loader without a ``DistributedSampler`` is sound if each rank has data of its own, and only the examples can tell.
"""

from __future__ import annotations

import contextlib
import heapq
import itertools
import random
import zlib
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import BatchSampler, DataLoader, RandomSampler, SequentialSampler, SubsetRandomSampler

from brain_core.data.gaps import Gap
from brain_core.data.loader import datasets_of, innermost, samplers_of, splits_over_ranks
from brain_core.data.sizes import leading_size, size_of_object
from brain_core.distributed.collectives import gather_from_ranks
from brain_core.distributed.mesh import Mesh
from brain_core.rng import capture_own_rng, preserved_rng, restore_own_rng
from brain_core.stage import Stage
from brain_core.tensors import is_dense
from brain_core.trees import is_container, leaves

# Fewer equal batches than this may be a coincidence.
_BATCHES = 8
# At a stream's end: how many of its examples are compared, and the share of them that no two ranks have by chance.
_SAMPLE = 128
_SHARED = 0.75
_VALUES_PER_ROW = 64
_PLAIN = (str, bytes, int, float, type(None))


def refuse_shared_data_set(loader: Any, stage: Stage, mesh: Mesh) -> None:
    """Load a few examples by index on each rank, and compare them. Every rank must call this.

    All ranks use one seed for it, so neither shuffling nor random augmentation hides that the data is the same.
    """
    loader = innermost(loader)
    indices = _indices_read(loader)
    sizes = gather_from_ranks(None if indices is None else len(indices))
    checksums = None
    if indices and sizes.count(len(indices)) > mesh.ranks_per_batch:
        checksums = _probe(loader, indices)
    _refuse_if_shared(checksums and (len(indices or ()), checksums), stage, mesh)


def may_hide_overlap(loader: Any) -> bool:
    """Whether no sampler splits the data, and :func:`refuse_shared_data_set` cannot judge it, as with a stream."""
    inner = innermost(loader)
    return not splits_over_ranks(inner) and _indices_read(inner) is None


def refusing_shared_batches(batches: Iterator[Any], stage: Stage, mesh: Mesh) -> Iterator[Any]:
    """Yield the batches, and compare the ranks' examples, in any order, after the first few and at the end.

    Every rank must have equally many batches.
    """
    first: list[int] = []
    smallest: list[int] = []  # A sample of the examples that is the same whatever their order.
    for number, batch in enumerate(batches, 1):
        checksums = row_checksums(batch)
        smallest = heapq.nsmallest(_SAMPLE, smallest + checksums)
        if number <= _BATCHES:
            first += checksums
        if number == _BATCHES:
            _refuse_if_shared(_are_varied(first) and sorted(first), stage, mesh)
        yield batch
    # With drop_last, ranks that read one stream in orders of their own each leave out a few other examples.
    samples = gather_from_ranks(smallest if _are_varied(first) and _are_varied(smallest) else [])
    alike = (each for each in samples if smallest and len({*each} & {*smallest}) > _SHARED * len({*smallest}))
    _refuse_if_shared(next(alike, None), stage, mesh)


def row_checksums(batch: Any) -> list[int]:
    """One for each example, from a sample of its values. There are none if some field cannot be read at once."""
    is_index = isinstance(batch, Tensor) and batch.ndim <= 1 and not batch.is_floating_point()
    if batch is None or is_index or isinstance(batch, int | Gap):  # The step may make or look up its own data.
        return []
    count = leading_size(batch) or size_of_object(batch) or 1
    checksums = [0] * count
    for _, field in leaves(batch, _has_fields, depth=6):
        if isinstance(field, Tensor):
            if not (field.is_cpu and is_dense(field)):
                return []
        elif isinstance(field, np.ndarray) and field.dtype.kind in "biuf":
            field = torch.from_numpy(field.copy())
        elif not (isinstance(field, (*_PLAIN, np.generic)) or _is_plain_list(field)):
            return []
        rows = _sampled_rows(field, count)
        checksums = list(map(zlib.crc32, itertools.cycle(rows), checksums)) if rows else checksums
    return checksums


def _sampled_rows(field: Any, count: int) -> list[Any]:
    """The field's bytes for each example, or once for all if it has no row for each."""
    if not isinstance(field, Tensor):
        rows = field if _is_plain_list(field) and len(field) == count else [field]
        return [repr(row).encode() for row in rows]
    if not field.numel():
        return []
    table = field.detach().reshape(count if field.shape[:1] == (count,) else 1, -1)
    sample = table[:, :: table.shape[1] // _VALUES_PER_ROW + 1].clone(memory_format=torch.contiguous_format)
    return list(sample.flatten().view(torch.uint8).view(len(table), -1).numpy())


def _has_fields(value: Any) -> bool:
    if isinstance(value, Tensor) or _is_plain_list(value):
        return False
    return is_container(value) or bool(getattr(value, "__dict__", None))


def _is_plain_list(value: Any) -> bool:
    return type(value) in (list, tuple) and all(isinstance(item, _PLAIN) for item in value)


def _are_varied(checksums: list[int]) -> bool:
    """Made-up data often repeats one example or one batch, which is then the same on every rank."""
    return len(set(checksums)) > max(len(checksums) / 2, 1)


def _indices_read(loader: Any) -> Any:
    """Those that an epoch reads, in rising order, if torch's own samplers choose them."""
    if getattr(type(loader), "__iter__", None) is not DataLoader.__iter__:  # A subclass may split by itself.
        return None
    samplers = samplers_of(loader)
    kinds = {type(each) for each in samplers}
    if not kinds <= {BatchSampler, SequentialSampler, RandomSampler, SubsetRandomSampler}:
        return None
    if type(loader.batch_sampler) is not BatchSampler and BatchSampler in kinds:  # The data set takes lists.
        return None
    sampler: Any = getattr(loader.batch_sampler, "sampler", loader.sampler)
    if type(sampler) is SubsetRandomSampler:
        return sorted(map(int, sampler.indices))
    draws_a_part = type(sampler) is RandomSampler and (sampler.replacement or len(sampler) != len(sampler.data_source))
    return None if draws_a_part else range(len(sampler))


def _probe(loader: Any, indices: Any) -> list[int] | None:
    """Checksums of a few batches from all over the data set, unless those do not depend on the index."""
    size = getattr(loader.batch_sampler, "batch_size", 1)
    starts = sorted({(len(indices) - size) * part // 3 for part in range(4)}) if len(indices) > size else [0]
    requests = [list(indices[start : start + size]) for start in starts]
    checksums = _load(loader, requests)
    # Random data that ignores its index gives the same batch from any place.
    if len(requests) > 1 and _load(loader, requests[-1:]) == checksums[:1]:
        return None
    flat = list(itertools.chain.from_iterable(checksums))
    return flat if len(set(flat)) > 1 else None


def _load(loader: Any, requests: list[list[int]]) -> list[list[int]]:
    """The checksums of these batches, loaded from a fixed seed."""
    settings: dict[str, Any] = {"batch_sampler": requests}
    if loader.batch_sampler is None:
        settings = {"sampler": [request[0] for request in requests], "batch_size": None}
    if loader.num_workers:  # The data set may open its files in a worker only.
        settings["num_workers"] = 1
        settings["worker_init_fn"] = loader.worker_init_fn
        settings["multiprocessing_context"] = loader.multiprocessing_context
    holders = [*datasets_of(loader), loader.collate_fn]
    holders += [getattr(each, "transform", None) for each in holders]
    with preserved_rng(), contextlib.ExitStack() as stack:
        for holder in holders:
            stack.callback(restore_own_rng, holder, capture_own_rng(holder))
        random.seed(0)
        np.random.seed(0)
        torch.default_generator.manual_seed(0)  # torch.manual_seed would reach the accelerators too.
        batches = DataLoader(loader.dataset, collate_fn=loader.collate_fn, **settings)
        return [row_checksums(batch) for batch in batches]


def _refuse_if_shared(summary: Any, stage: Stage, mesh: Mesh) -> None:
    """``summary`` stands for this rank's examples. One that is empty or false is like no other."""
    summaries = gather_from_ranks(summary)[:: mesh.ranks_per_batch]
    twins = [place for place, each in enumerate(summaries) if each and summaries.count(each) > 1]
    if twins:
        ranks = ", ".join(str(place * mesh.ranks_per_batch) for place in twins)
        raise ValueError(
            f"Ranks {ranks} have the same examples in their {stage.name} data, so each example would count more than "
            "once. Pass the data set in place of a DataLoader, or give the loader a DistributedSampler. A stream must "
            "read only its own rank's part, as with itertools.islice or datasets' split_dataset_by_node. If every "
            "rank is meant to read all of a data set, give its loader DistributedSampler(data, num_replicas=1, rank=0)."
        )
