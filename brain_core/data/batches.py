"""What can be done with a batch of any shape: move it, count its examples, and name them."""

from __future__ import annotations

import collections
import copy
import dataclasses
import types
from collections.abc import Mapping, MutableMapping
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
    if isinstance(batch, list | tuple):
        return type(batch)(to_device(item, device) for item in batch)
    if fields := _attributes(batch):
        moved = copy.copy(batch)
        for name, value in fields.items():
            object.__setattr__(moved, name, to_device(value, device))  # The dataclass may be frozen.
        return moved
    return batch


def count_examples(batch: Any) -> int:
    """The leading size that most of the batch's fields share, or 1 if there is none."""
    sizes: list[int] = []
    _collect_sizes(batch, sizes)
    if not sizes:
        return 1
    if sizes.count(sizes[0]) == len(sizes):
        return sizes[0]
    size, votes = collections.Counter(sizes).most_common(1)[0]
    return size if 2 * votes > len(sizes) else 1


def example_ids(batch: Any) -> list[Any]:
    """The contents of the batch's ``id`` or ``ids`` field, if it has one."""
    for name in ("id", "ids"):
        ids = batch.get(name) if isinstance(batch, Mapping) else getattr(batch, name, None)
        if isinstance(ids, Tensor | np.ndarray) and ids.ndim == 1:
            return list(ids.tolist())
        if isinstance(ids, list | tuple) and all(isinstance(item, str | int) for item in ids):
            return list(ids)
    return []


def _collect_sizes(value: Any, sizes: list[int]) -> None:
    if isinstance(value, (list, tuple)):
        if isinstance(value, PackedSequence):
            sizes.append(int(value.batch_sizes[0]))
        elif value and type(value[0]) is str and all(type(item) is str for item in value):
            sizes.append(len(value))
        else:
            for item in value:
                if type(item) is Tensor and item.ndim:  # The usual case, without the cost of a call.
                    sizes.append(item.shape[0])
                else:
                    _collect_sizes(item, sizes)
    elif isinstance(value, (Tensor, np.ndarray)):
        sizes += value.shape[:1]
    elif isinstance(size := getattr(value, "batchsize", None), int):
        sizes.append(size)
    else:
        for item in (value if isinstance(value, Mapping) else _attributes(value)).values():
            _collect_sizes(item, sizes)


def _attributes(value: Any) -> dict[str, Any]:
    """The fields of a dataclass or a simple namespace."""
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        names = [field.name for field in dataclasses.fields(value)]
        return {name: getattr(value, name) for name in names if hasattr(value, name)}
    return vars(value) if isinstance(value, types.SimpleNamespace) else {}
