"""What can be done with a batch of any shape: move it, count its examples, and name them."""

from __future__ import annotations

import collections
import dataclasses
import functools
import math
import numbers
import os
import types
import uuid
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence

from brain_core.trees import children, is_container, mapped

_NAMES = (str, bytes, numbers.Integral, os.PathLike, uuid.UUID)


def to_device(batch: Any, device: torch.device) -> Any:
    """Move every tensor in the batch, and anything else with a ``to`` method. Containers keep their types."""
    if type(batch) in (list, tuple, dict):
        for field in batch.values() if type(batch) is dict else batch:
            if type(field) is not Tensor or field.device != device:
                break
        else:  # The usual case on the CPU, without the cost of a walk.
            return type(batch)(batch)
    return mapped(batch, functools.partial(_moved, device=device), _is_moved_by_parts)


def count_examples(batch: Any, batch_size: int | None = None) -> int:
    """The leading size that most of the batch's fields share, or 1 if there is none.

    A list may hold fields or examples. The fields beside it tell which, or else the loader's ``batch_size`` does.
    """
    size = leading_size(batch) or size_of_object(batch)
    if batch_size and not 0 < size <= batch_size and could_be_examples(batch, batch_size):
        return len(batch)
    return size or 1


def example_ids(batch: Any) -> list[Any]:
    """The contents of the batch's ``id`` or ``ids`` field, if it has one."""
    for name in ("id", "ids"):
        ids = batch.get(name) if isinstance(batch, Mapping) else getattr(batch, name, None)
        if isinstance(ids, Tensor | np.ndarray) and ids.ndim == 1:
            return list(ids.tolist())
        if isinstance(ids, list | tuple) and all(isinstance(item, _NAMES) for item in ids):
            return [int(item) if isinstance(item, numbers.Integral) else str(item) for item in ids]
    return []


def leading_size(value: Any) -> int:
    """The number of examples that the value's own shape suggests. Zero stands for none."""
    if isinstance(value, (list, tuple)) or type(value) is dict:
        size = 0
        for field in value.values() if type(value) is dict else value:
            shape = field.shape if type(field) is Tensor else ()
            if not shape or not shape[0] or size not in (0, shape[0]):
                break
            size = shape[0]
        else:  # The usual case, without the cost of a vote.
            return size
    if isinstance(value, PackedSequence):
        return int(value.batch_sizes[0])
    if isinstance(value, (list, tuple)):
        return len(value) if value and all(type(item) is str for item in value) else _vote(value)
    if isinstance(value, (Tensor, np.ndarray)):
        return value.shape[0] if value.ndim else 0
    if isinstance(declared := getattr(value, "batchsize", None), int):
        return declared
    return _vote(field for _, field in children(value)) if isinstance(value, Mapping) or is_record(value) else 0


def size_of_object(batch: Any) -> int:
    """The same for a batch of the user's own class: what it declares, or else what its fields suggest."""
    for name in ("num_graphs", "batch_size"):
        if type(declared := getattr(batch, name, None)) is int:
            return declared
    return 0 if is_container(batch) else _vote(field for _, field in children(batch))


def _vote(fields: Iterable[Any]) -> int:
    """Each field votes for its size, and a list of like items for its length too. A tie goes to a size."""
    ballots = [(leading_size(field), len(field) if could_be_examples(field) else 0) for field in fields]
    ballots = [ballot for ballot in ballots if any(ballot)]
    sizes = [size for size, _ in ballots if size]
    votes = collections.Counter(sizes + [length for size, length in ballots if length not in (0, size)])
    size, count = votes.most_common(1)[0] if votes else (0, 0)
    return size if 2 * count > len(ballots) else 0


def could_be_examples(value: Any, most: float = math.inf) -> bool:
    """Whether this is a plain list or tuple whose items are all of one kind."""
    if type(value) not in (list, tuple) or len(value) > most:
        return False
    return len({(type(item), getattr(item, "ndim", None), getattr(item, "dtype", None)) for item in value}) == 1


def _moved(leaf: Any, device: torch.device) -> Any:
    if isinstance(leaf, Tensor):
        # On other devices a non-blocking copy may still be reading memory that the loader has reused.
        return leaf if leaf.device == device else leaf.to(device, non_blocking=device.type == "cuda")
    moved = leaf.to(device) if _moves_itself(leaf) else None
    return leaf if moved is None else moved


def _moves_itself(value: object) -> bool:
    return callable(getattr(type(value), "to", None))


def _is_moved_by_parts(value: object) -> bool:
    return not _moves_itself(value) and (is_container(value) or is_record(value))


def is_record(value: object) -> bool:
    """Whether the value is a dataclass or a namespace."""
    return isinstance(value, types.SimpleNamespace) or (dataclasses.is_dataclass(value) and not isinstance(value, type))
