"""The DataLoader that ``make_dataloader`` builds, which can begin an epoch in its middle."""

from __future__ import annotations

import collections
import itertools
import zlib
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch.utils.data import BatchSampler, DataLoader, IterableDataset, SequentialSampler

from brain_core.data.sharding import Shard
from brain_core.rng import derive_seed, seed_everything
from brain_core.torch_private import SteerableLoader, loader_with


class ResumableLoader(SteerableLoader):
    """Yields the batches that a DataLoader would, and can skip some without loading them.

    A worker's random state would depend on every batch that it has loaded, so workers are seeded afresh for
    each batch, from the epoch's seed and the batch's number.

    Attributes:
        shuffler: The ``generator`` argument.
        data_rank: Keeps the draws of workers apart on ranks that were given equal generators.
        skip: How many batches the next iteration passes over.
    """

    def __init__(self, dataset: Any, **arguments: Any) -> None:
        super().__init__(dataset, **arguments)
        # torch draws the workers' seed from this at each epoch, unless they persist. We draw it ourselves, so
        # that a resumed process and an uninterrupted one take the same number of draws.
        self.shuffler = self.generator
        self.generator = torch.Generator()
        self.data_rank = self.skip = 0
        self.requests = _Requests(self.sampler if self.batch_sampler is None else self.batch_sampler)
        self._issued: collections.deque[tuple[int, Any]] = collections.deque(
            maxlen=self.num_workers * (self.prefetch_factor or 0) + 2
        )

    def __iter__(self) -> Any:
        seed = int(torch.empty((), dtype=torch.int64).random_(generator=self.shuffler))
        self.generator.manual_seed(seed)
        skip = self.skip
        self.skip = 0
        self._issued.clear()
        numbered = enumerate(self.requests.sampler, 1)
        self._issued.extend(itertools.islice(numbered, skip))
        self.requests.pending = self._issue(numbered, seed + self.data_rank)
        return super().__iter__()

    def reading(self, requests: Any) -> ResumableLoader:
        """A copy of this loader that fetches these in place of what its sampler gives."""
        duplicate: ResumableLoader = loader_with(self, requests=_Requests(requests), _issued=self._issued.copy())
        return duplicate

    def request(self, number: int) -> Any:
        """What the sampler gave for a recent batch, counted from 1, or else ``None``."""
        return next((indices for issued, indices in reversed(self._issued) if issued == number), None)

    def fingerprint(self, number: int) -> int | None:
        """A checksum of that."""
        indices = self.request(number)
        return None if indices is None else zlib.crc32(repr(indices).encode())

    def _issue(self, numbered: Iterator[tuple[int, Any]], seed: int) -> Iterator[Any]:
        for entry in numbered:
            self._issued.append(entry)
            yield _SeededRequest(entry[1], derive_seed(seed, entry[0])) if self.num_workers else entry[1]


class _Requests:
    """Stands where torch expects the sampler, and hands it the epoch's prepared iterator."""

    def __init__(self, sampler: Any) -> None:
        self.sampler = sampler
        self.pending: Iterator[Any] = iter(())

    def __iter__(self) -> Iterator[Any]:
        return self.pending

    def __len__(self) -> int:
        return len(self.sampler)


class _SeededRequest:
    """Unpickles in the worker to the bare indices, and seeds the worker on the way. The dataset is untouched."""

    def __init__(self, indices: Any, seed: int) -> None:
        self._arguments = (indices, seed)

    def __reduce__(self) -> tuple[Any, ...]:
        return _seed_worker, self._arguments


def _seed_worker(indices: Any, seed: int) -> Any:
    seed_everything(seed)
    return indices


class _Stream(IterableDataset[Any]):
    def __init__(self, examples: Iterable[Any]) -> None:
        self.dataset = examples

    def __iter__(self) -> Iterator[Any]:
        return iter(self.dataset)


def build_loader(dataset: Any, arguments: dict[str, Any], shard: tuple[int, int] | None, *, even: bool) -> Any:
    """Make a loader from a dataset and DataLoader's arguments.

    Args:
        shard: This rank's place among the ranks that split the data, and their number; ``None`` for all of it.
        even: Whether every rank must get the same number of batches.
    """
    if isinstance(dataset, IterableDataset) or not hasattr(dataset, "__getitem__"):
        if not isinstance(dataset, Iterable):
            raise TypeError(f"A data set must be a Dataset, a DataLoader or an iterable, but is {dataset!r}.")
        if isinstance(dataset, IterableDataset):
            return DataLoader(dataset, **arguments)
        return DataLoader(_Stream(dataset), **arguments) if arguments else dataset
    if hasattr(dataset, "__len__") and len(dataset) == 0:
        raise ValueError("The data set is empty. Check its path and any filter on it.")

    plain = DataLoader(dataset, **arguments)
    if shard is not None and not splits_over_ranks(plain):
        if arguments.get("batch_sampler") is not None:
            part = Shard(arguments["batch_sampler"], *shard, group=1 if even else None)
            arguments = {**arguments, "batch_sampler": part}
        else:
            group = (plain.batch_size or 1) if even else None
            part = Shard(plain.sampler, *shard, group=group, drop_last=plain.drop_last)
            arguments = {**arguments, "sampler": part, "shuffle": None}
    loader = ResumableLoader(dataset, **arguments)
    loader.data_rank = shard[0] if shard else 0
    return loader


def recent_indices(loader: Any, number: int) -> list[Any] | None:
    """The places in the data set of a recent batch's examples, if the loader remembers them or reads in order."""
    batches = getattr(loader, "batch_sampler", None)
    if type(loader) is DataLoader and type(batches) is BatchSampler and type(batches.sampler) is SequentialSampler:
        return list(range(len(batches.sampler))[(number - 1) * batches.batch_size : number * batches.batch_size])
    remembers = isinstance(loader, ResumableLoader) and loader.in_order
    return indices if remembers and isinstance(indices := loader.request(number), list) else None


def repeated_batch(loader: Any) -> int | None:
    """The number of the batch, from 1, that only repeats examples so that the ranks have equally many batches."""
    repeats = any(isinstance(each, Shard) and each.ends_with_repeat for each in samplers_of(loader))
    return len(loader) if repeats and loader.in_order else None


def innermost(loader: Any) -> Any:
    """The loader inside a looped one, or else the loader itself."""
    return getattr(loader, "loader", loader)


def samplers_of(loader: Any) -> list[Any]:
    """The loader's sampler and batch sampler, and those that they wrap, each once."""
    found: list[Any] = []
    waiting = [loader]
    while waiting:
        holder = waiting.pop()
        for name in ("sampler", "batch_sampler"):
            sampler = getattr(holder, name, None)
            if sampler is not None and not any(sampler is known for known in found):
                found.append(sampler)
                waiting.append(sampler)
    return found


def datasets_of(loader: Any) -> list[Any]:
    """The loader's data set, and those inside it, as in a ``Subset`` or a ``ConcatDataset``."""
    found = [loader.dataset] if hasattr(loader, "dataset") else []
    for dataset in found:
        attributes = getattr(dataset, "__dict__", {})
        inner = attributes.get("datasets")
        inside = [attributes.get("dataset"), *(inner if isinstance(inner, list | tuple) else ())]
        found += [each for each in inside if each is not None and each is not dataset]
    return found


def splits_over_ranks(loader: Any) -> bool:
    """Whether the loader has a sampler that deals with ranks by itself, as DistributedSampler does."""
    return bool(parts_of(loader))


def parts_of(loader: Any) -> list[Any]:
    """Into how many parts each such sampler splits the data."""
    marks = ("ranks", "num_replicas", "world_size", "num_processes")
    return [getattr(sampler, mark) for sampler in samplers_of(loader) for mark in marks if hasattr(sampler, mark)]
