"""One view of a batch of any shape: its size, its examples' ids, its fields, and some of its rows."""

from __future__ import annotations

import contextlib
import copy
import enum
import numbers
import os
import types
import uuid
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from brain_core.data.sizes import could_be_examples, count_examples, leading_size
from brain_core.trees import Address, children, expression, is_record, leaves, rebuilt

_NAMES = (str, bytes, numbers.Integral, os.PathLike, uuid.UUID)
_SHARED = (type(None), str, bytes, numbers.Number, np.generic, enum.Enum, os.PathLike, torch.dtype, torch.device)
_FIELD = Tensor | np.ndarray | float
_CLOSED = _FIELD | str | bytes | int | type | types.ModuleType | nn.Module
_DEPTH = 6


class BatchView:
    """Answers questions about a batch, and never changes it."""

    __slots__ = ("batch",)

    def __init__(self, batch: Any) -> None:
        self.batch = batch

    @property
    def size(self) -> int:
        """Its number of examples, as far as the batch alone shows that."""
        return len(self.ids) or count_examples(self.batch)

    @property
    def ids(self) -> list[Any]:
        """The contents of its ``id`` or ``ids`` field, if it has one."""
        batch = self.batch
        for name in ("id", "ids"):
            ids = batch.get(name) if isinstance(batch, Mapping) else getattr(batch, name, None)
            if isinstance(ids, Tensor | np.ndarray) and ids.ndim == 1:
                return list(ids.tolist())
            if isinstance(ids, list | tuple) and all(isinstance(item, _NAMES) for item in ids):
                return [int(item) if isinstance(item, numbers.Integral) else str(item) for item in ids]
        return []

    def arrays(self) -> list[tuple[Address, Any]]:
        """Each tensor and array in it, with its address."""
        if type(self.batch) in (list, tuple) and all(type(field) is Tensor for field in self.batch):
            return [((index,), field) for index, field in enumerate(self.batch)]  # Without the cost of a walk.
        found = leaves(self.batch, _may_hold_arrays, _DEPTH)
        return [(address, leaf) for address, leaf in found if isinstance(leaf, Tensor | np.ndarray)]

    def fields(self, name: str = "batch") -> list[tuple[str, Any]]:
        """Each tensor, array and float in it, with the expression that reaches it from ``name``."""
        found = leaves(self.batch, lambda value: not isinstance(value, _CLOSED), _DEPTH)
        return [(expression(name, address), leaf) for address, leaf in found if isinstance(leaf, _FIELD)]

    def rows(self, indices: Sequence[int], size: int) -> Any:
        """A batch like this one, which has ``size`` examples, with only those at ``indices``.

        Raises:
            TypeError: Some field has neither an entry for each example nor one value for all. To pass it on uncut
                could pair inputs with the wrong targets.
        """
        return _select(self.batch, list(indices), size)

    def shell(self) -> Any:
        """A copy that shares the fields. Some batches move to the device in place, and hooks assign to fields."""
        with contextlib.suppress(Exception):
            return copy.copy(self.batch)
        return self.batch

    def copy(self) -> Any:
        """A copy that a step may change at will, or the batch itself if it cannot be copied."""
        with contextlib.suppress(Exception):
            # Left to itself, deepcopy would copy the whole data set that a batch is a slice of.
            held = (field for _, field in self.arrays() if isinstance(field, Tensor))
            clones = {id(field): field.detach().clone().requires_grad_(field.requires_grad) for field in held}
            return copy.deepcopy(self.batch, clones)
        return self.batch


def as_tensor(field: Any) -> Tensor:
    """One of a batch's fields as a tensor, which is empty for an array of anything but floats."""
    if isinstance(field, Tensor):
        return field
    array = np.asarray(field)
    if array.dtype.kind not in "fc":
        return torch.empty(0, dtype=torch.float64)
    return torch.from_numpy(array.astype(complex if array.dtype.kind == "c" else float))


def _may_hold_arrays(value: Any) -> bool:
    """A list of ids or numbers is not worth a walk."""
    is_flat_list = type(value) is list and set(map(type, value)) <= {str, bytes, int, float}
    return not (isinstance(value, _CLOSED) or is_flat_list)


def _select(batch: Any, rows: list[int], count: int) -> Any:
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
    """A padded field less the padding that only the dropped examples needed, as if the rest were collated alone."""
    data, shares = padded
    if data.ndim < 2:
        return padded
    lengths = (shares.double() * data.shape[1]).round()
    longest = max(int(lengths.max()), 1)
    return type(padded)(data[:, :longest].contiguous(), (lengths / longest).to(shares.dtype))
