"""Having a validation or test loader give each of its examples exactly once."""

from __future__ import annotations

import collections
from typing import Any

from torch.utils.data import BatchSampler, DataLoader, DistributedSampler

from brain_core.data.feed import length_of
from brain_core.data.loader import parts_of, samplers_of
from brain_core.data.sharding import Shard, UnpaddedShard
from brain_core.distributed.collectives import gather_from_ranks
from brain_core.distributed.group import world_size
from brain_core.distributed.mesh import Mesh
from brain_core.rng import preserved_rng
from brain_core.stage import Stage
from brain_core.torch_private import loader_with


def unpadded(sampler: Any) -> Any:
    """The sampler, or if it is a ``DistributedSampler`` that repeats or drops examples, one that does neither."""
    if type(sampler) is not DistributedSampler or not (count := length_of(sampler.dataset) or 0) % sampler.num_replicas:
        return sampler
    order: Any = DistributedSampler(range(count), 1, 0, sampler.shuffle, sampler.seed)  # type: ignore[arg-type]
    return UnpaddedShard(order, sampler.rank, sampler.num_replicas, group=None)


def without_padding(loader: Any) -> Any:
    """The loader, or a copy whose sampler is :func:`unpadded`."""
    if type(loader) is not DataLoader:
        return loader
    batches = loader.batch_sampler
    sampler = batches.sampler if type(batches) is BatchSampler else loader.sampler
    if (exact := unpadded(sampler)) is sampler:
        return loader
    if type(batches) is BatchSampler:
        batches = BatchSampler(exact, batches.batch_size, batches.drop_last)
    return loader_with(loader, sampler=exact, batch_sampler=batches)


def check_coverage(loader: Any, stage: Stage, mesh: Mesh) -> None:
    """Refuse a loader that would leave examples out of a score, or repeat some. Every rank must call this."""
    if any(gather_from_ranks(any(map(_drops_examples, samplers_of(loader))))):
        raise ValueError(
            f"The {stage.name} loader has drop_last, so its result would leave examples out. Turn that off. If the "
            "model takes only full batches, cut the data to a multiple of the batch size."
        )
    parts = max((each for each in parts_of(loader) if isinstance(each, int)), default=1)
    if parts > world_size():
        raise ValueError(
            f"The {stage.name} loader splits its data into {parts} parts, but the result would come from only "
            f"{world_size()}. Pass the data set instead, with no sampler."
        )
    is_ours = any(isinstance(each, Shard) for each in samplers_of(loader))
    if all(gather_from_ranks(parts > 1 and not is_ours and length_of(loader) is not None)):
        by_rank = gather_from_ranks(_indices(loader))[:: mesh.ranks_per_batch]
        readers = collections.Counter(index for indices in by_rank for index in indices)
        if repeats := sum(readers.values()) - len(readers):
            raise ValueError(
                f"The {stage.name} loader's sampler pads the data, so {repeats} example(s) would count twice. Pass the "
                "data set instead, with shard_evaluation in the parallel plan to have the ranks share the work."
            )


def _drops_examples(sampler: Any) -> bool:
    if not getattr(sampler, "drop_last", False):
        return False
    if isinstance(sampler, DistributedSampler):
        return bool((length_of(sampler.dataset) or 0) % sampler.num_replicas)
    if isinstance(sampler, BatchSampler) and hasattr(sampler, "sampler"):
        count = length_of(sampler.sampler)
        return count is None or bool(count % sampler.batch_size)
    return False


def _indices(loader: Any) -> set[int]:
    with preserved_rng():
        requests = list(loader.sampler if loader.batch_sampler is None else loader.batch_sampler)
    batches = (each if isinstance(each, list | tuple) else [each] for each in requests)
    return {int(index) for batch in batches for index in batch if hasattr(index, "__index__")}
