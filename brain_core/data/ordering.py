"""Putting predictions back in the data's order, where a sampler has taken the examples in another."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Mapping
from typing import Any

from torch.utils.data import BatchSampler, DataLoader, SequentialSampler

from brain_core.data.lengths import is_stream
from brain_core.data.loader import ResumableLoader, samplers_of
from brain_core.data.sizes import leading_size
from brain_core.data.view import BatchView
from brain_core.distributed.collectives import broadcast
from brain_core.torch_private import loader_with
from brain_core.trees import children, is_record, rebuilt

#: The results for one batch. Each comes with its rows of the batch, or ``None`` if it is for all of them.
Parts = list[tuple[list[int] | None, Any]]


def with_known_order(loader: Any, *, shared: bool) -> tuple[Any, list[Any] | None]:
    """A loader that takes its batches in a fixed order, and their indices unless that is the data's order.

    Args:
        shared: Whether every rank is to follow the order of rank 0.
    """
    if not isinstance(loader, DataLoader) or is_stream(loader):
        return loader, None
    if not loader.in_order:
        loader = loader_with(loader, in_order=True)
    if {type(each) for each in samplers_of(loader)} <= {SequentialSampler, BatchSampler}:
        return loader, None
    name = "sampler" if loader.batch_sampler is None else "batch_sampler"
    order = [each.tolist() if hasattr(each, "tolist") else each for each in getattr(loader, name)]
    order = broadcast(order) if shared else order
    loader = loader.reading(order) if isinstance(loader, ResumableLoader) else loader_with(loader, **{name: order})
    indices = [index for each in order for index in (each if isinstance(each, list | tuple) else [each])]
    are_places = all(hasattr(index, "__index__") for index in indices)
    return loader, order if are_places and any(a > b for a, b in itertools.pairwise(indices)) else None


def by_example(turns: Iterator[Parts], order: list[Any]) -> Iterator[Any]:
    """Each example's result as a batch of one, in the data's order. ``order`` has the indices of each turn's batch."""
    indices: list[int] = []
    results: list[Any] = []
    counts: list[int] = []
    for number, parts in enumerate(turns):
        for rows, result in parts:
            request = order[number]
            if not isinstance(request, list | tuple):  # The data set's items are batches already.
                indices.append(request)
            else:
                taken = request if rows is None else [request[row] for row in rows]
                indices += taken
                counts.append(len(taken))
            results.append(result)
            if len(counts) == 1:  # If it cannot be done, say so before all the work.
                _cut(results, counts)
    singles = _cut(results, counts)
    yield from (singles[place] for place in sorted(range(len(indices)), key=indices.__getitem__))


def _cut(results: list[Any], counts: list[int]) -> list[Any]:
    try:
        return results if set(counts) <= {1} else _singles(results, counts)
    except TypeError as error:
        raise TypeError(
            "The sampler changes the order of the examples, and what predict_batch returns cannot be cut to restore "
            f"it: {error}. Return tensors or lists with one row for each example, or drop the sampler."
        ) from error


def _singles(values: list[Any], counts: list[int]) -> list[Any]:
    """One for each example, from one value for each batch.

    A list may hold examples or fields. All batches are looked at together, since in one the two can look alike.
    """
    pairs = list(zip(values, counts, strict=True))
    if all(type(value) is list and len(value) == count for value, count in pairs):
        could_be_fields = all(count in map(leading_size, value) for value, count in pairs) and len(set(counts)) == 1
        if not could_be_fields:
            return [[item] for value in values for item in value]
    first = values[0]
    is_padded = getattr(first, "_fields", None) == ("data", "lengths")
    if (isinstance(first, list | tuple | Mapping) or is_record(first)) and not is_padded:
        fields = [dict(children(value)) for value in values]
        has_own_rows = not all(isinstance(item, str | int | float) for item in fields[0].values())
        if has_own_rows and all(each.keys() == fields[0].keys() for each in fields):
            columns = {key: _singles([each[key] for each in fields], counts) for key in fields[0]}
            rows = zip(*columns.values(), strict=True)
            return [rebuilt(first, dict(zip(columns, row, strict=True))) for row in rows]
    return [BatchView(value).rows([row], count) for value, count in pairs for row in range(count)]
