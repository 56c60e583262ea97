"""What can be done with a batch of any shape: move it, count its examples, and name them."""

from __future__ import annotations

import collections
import copy
import dataclasses
import types
from collections.abc import Iterable, Mapping, MutableMapping
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence


def to_device(batch: Any, device: torch.device) -> Any:
    """Move every tensor in the batch, and anything else with a ``to`` method. Containers keep their types."""
    if isinstance(batch, Tensor):
        if batch.device == device:
            return batch
        # On other devices a non-blocking copy may still be reading memory that the loader has reused.
        return batch.to(device, non_blocking=device.type == "cuda")
    if type(batch) in (list, tuple):
        return type(batch)([to_device(item, device) for item in batch])
    if callable(getattr(type(batch), "to", None)):
        moved = batch.to(device)
        return batch if moved is None else moved
    if isinstance(batch, Mapping):
        items = {key: to_device(value, device) for key, value in batch.items()}
        if type(batch) is dict or not isinstance(batch, MutableMapping):
            return items
        moved = copy.copy(batch)
        moved.update(items)
        return moved
    if isinstance(batch, tuple) and hasattr(batch, "_fields"):
        return type(batch)(*(to_device(item, device) for item in batch))
    if isinstance(batch, list | tuple | collections.deque):
        return type(batch)(to_device(item, device) for item in batch)
    if fields := _attributes(batch):
        moved = copy.copy(batch)
        for name, value in fields.items():
            object.__setattr__(moved, name, to_device(value, device))  # The dataclass may be frozen.
        return moved
    return batch


def count_examples(batch: Any, batch_size: int | None = None) -> int:
    """The leading size that most of the batch's fields share, or 1 if there is none.

    A list may hold fields or examples. The fields beside it tell which, or else the loader's ``batch_size`` does.
    """
    size = _leading_size(batch)
    if batch_size and not 0 < size <= batch_size and _could_be_examples(batch) and len(batch) <= batch_size:
        return len(batch)
    return size or 1


def example_ids(batch: Any) -> list[Any]:
    """The contents of the batch's ``id`` or ``ids`` field, if it has one."""
    for name in ("id", "ids"):
        ids = batch.get(name) if isinstance(batch, Mapping) else getattr(batch, name, None)
        if isinstance(ids, Tensor | np.ndarray) and ids.ndim == 1:
            return list(ids.tolist())
        if isinstance(ids, list | tuple) and all(isinstance(item, str | int) for item in ids):
            return list(ids)
    return []


def _leading_size(value: Any) -> int:
    """Zero stands for none."""
    if isinstance(value, (list, tuple)):
        if value and type(value[0]) is Tensor and value[0].ndim:  # The usual case, without the cost of a vote.
            size: int = value[0].shape[0]
            for field in value:
                if type(field) is not Tensor or not field.ndim or field.shape[0] != size:
                    break
            else:
                return size
        if isinstance(value, PackedSequence):
            return int(value.batch_sizes[0])
        return len(value) if value and all(type(item) is str for item in value) else _vote(value)
    if isinstance(value, (Tensor, np.ndarray)):
        return value.shape[0] if value.ndim else 0
    if isinstance(declared := getattr(value, "batchsize", None), int):
        return declared
    return _vote((value if isinstance(value, Mapping) else _attributes(value)).values())


def _vote(fields: Iterable[Any]) -> int:
    """Each field votes for its size, and a list of like items for its length too. A tie goes to a size."""
    ballots = [(_leading_size(field), len(field) if _could_be_examples(field) else 0) for field in fields]
    ballots = [ballot for ballot in ballots if any(ballot)]
    sizes = [size for size, _ in ballots if size]
    votes = collections.Counter(sizes + [length for size, length in ballots if length not in (0, size)])
    size, count = votes.most_common(1)[0] if votes else (0, 0)
    return size if 2 * count > len(ballots) else 0


def _could_be_examples(value: Any) -> bool:
    """Whether this is a plain list or tuple whose items are all of one kind."""
    if type(value) not in (list, tuple):
        return False
    return len({(type(item), getattr(item, "ndim", None), getattr(item, "dtype", None)) for item in value}) == 1


def _attributes(value: Any) -> dict[str, Any]:
    """The fields of a dataclass or a simple namespace."""
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        names = [field.name for field in dataclasses.fields(value)]
        return {name: getattr(value, name) for name in names if hasattr(value, name)}
    return vars(value) if isinstance(value, types.SimpleNamespace) else {}
