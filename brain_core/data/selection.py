"""Cutting a batch down to some of its examples."""

from __future__ import annotations

import enum
import numbers
import os
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from brain_core.data.batches import could_be_examples, is_record, leading_size
from brain_core.trees import children, expression, rebuilt

_SHARED = (type(None), str, bytes, numbers.Number, np.generic, enum.Enum, os.PathLike, torch.dtype, torch.device)


def select_examples(batch: Any, indices: Sequence[int], count: int) -> Any:
    """A batch like this one, which has ``count`` examples, with only those at ``indices``.

    Raises:
        TypeError: Some field has neither an entry for each example nor one value for all. To pass it on uncut
            could pair inputs with the wrong targets.
    """
    rows = list(indices)

    def cut(value: Any, name: str) -> Any:
        if isinstance(value, _SHARED):
            return value
        if isinstance(value, Tensor | np.ndarray):
            if value.ndim and len(value) not in (count, 1):
                raise TypeError(f"{name} has the shape {tuple(value.shape)}, in a batch of {count} examples")
            return _rows_of(value, rows) if value.ndim and len(value) == count else value
        if getattr(value, "_fields", None) == ("data", "lengths"):
            return _trimmed(type(value)(*(cut(part, name) for part in value)))
        if type(value) in (list, tuple) and len(value) == count:
            if not _holds_fields(value, count):
                return type(value)(value[row] for row in rows)
            if value is not batch and count > 1 and could_be_examples(value):
                raise TypeError(f"{name} may hold {count} examples or {count} fields")
        is_padded_batch = getattr(value, "batchsize", None) == count
        if not (is_padded_batch or isinstance(value, list | tuple | Mapping) or is_record(value)):
            raise TypeError(f"{name} is a {type(value).__name__}")
        if type(value) in (list, tuple) and value and all(isinstance(item, _SHARED) for item in value):
            raise TypeError(f"{name} has {len(value)} items, in a batch of {count} examples")

        fields = {}
        for key, child in children(value):
            if is_padded_batch and (key == "batchsize" or key.startswith("_")):  # Its size, and its lists of keys.
                fields[key] = len(rows) if type(child) is int else child
            else:
                fields[key] = cut(child, expression(name, (key,)))
        selected = rebuilt(value, fields)
        if isinstance(value, Mapping):  # A tokenizer's batch keeps more about each example beside its items.
            for key, extra in getattr(value, "__dict__", {}).items():
                if type(extra) is list and len(extra) == count:
                    setattr(selected, key, [extra[row] for row in rows])
        return selected

    return cut(batch, "batch")


def _rows_of(array: Any, rows: list[int]) -> Any:
    return array.index_select(0, torch.tensor(rows, device=array.device)) if isinstance(array, Tensor) else array[rows]


def _holds_fields(items: Sequence[Any], count: int) -> bool:
    """A pair of inputs and targets is as long as a batch of two examples, but each of its items is that long too."""
    sizes = [len(item) if could_be_examples(item) and len(item) == count else leading_size(item) for item in items]
    return count in sizes and set(sizes) <= {count, 0} and not all(type(item) is str for item in items)


def _trimmed(padded: Any) -> Any:
    """Without the padding that only the other examples needed, as if these alone had been collated."""
    data, shares = padded
    if data.ndim < 2:
        return padded
    lengths = (shares.double() * data.shape[1]).round()
    longest = max(int(lengths.max()), 1)
    return type(padded)(data[:, :longest].contiguous(), (lengths / longest).to(shares.dtype))
