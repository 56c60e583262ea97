"""A small copy of a stage's data, which is cheap to take and is looked at later."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from brain_core.data.gaps import Gap
from brain_core.data.view import BatchView
from brain_core.tensors import is_dense
from brain_core.trees import Address, expression

# A sample grows with the model, so that it costs no more than a few of its steps.
_FEWEST_EXAMPLES = 256
_MOST_EXAMPLES = 2048
_WEIGHTS_PER_EXAMPLE = 256
_BATCHES = 64
_ROWS_OF_A_BATCH = 256
# Of a long example: its first values, and then some at fixed places, so that padding does not move them.
_HEAD = 1024
_SPREAD = slice(_HEAD, _HEAD + 251 * 512, 251)
_NOT_CONTENT = frozenset({"id", "ids", "idx", "index", "lengths"})


class Field(NamedTuple):
    """One field of one batch, with a row of values for each example. ``ndim`` is that of the field itself."""

    rows: Any
    ndim: int


class Sample:
    """Some of a stage's batches, in their order. Fields that are not in main memory are left out.

    Args:
        weights: How many values the model has.

    Attributes:
        batches: The fields of each, by address.
    """

    def __init__(self, weights: int) -> None:
        self.batches: list[dict[Address, Field]] = []
        self._wanted = min(max(weights // _WEIGHTS_PER_EXAMPLE, _FEWEST_EXAMPLES), _MOST_EXAMPLES)

    @property
    def is_full(self) -> bool:
        """Whether it has enough of the stage's first batches."""
        return self._wanted <= 0 or len(self.batches) >= _BATCHES

    def add(self, batch: Any) -> None:
        fields: dict[Address, Field] = {}
        self.batches.append(fields)  # A batch that cannot be read counts too.
        for address, array in () if type(batch) is Gap else BatchView(batch).arrays():
            if (rows := _rows_of(array)) is not None:
                fields[address] = Field(rows, array.ndim)
        self._wanted -= size_of(fields)

    def addresses(self) -> list[Address]:
        """Those of the first batch's fields."""
        return list(self.batches[0]) if self.batches else []

    def column(self, address: Address) -> list[Field]:
        """That field of each batch."""
        return [batch[address] for batch in self.batches if address in batch]


def size_of(batch: dict[Address, Field]) -> int:
    """How many of its examples were kept."""
    return max([len(field.rows) for field in batch.values()], default=0)


def field_name(address: Address) -> str:
    return expression("batch", address)


def fingerprints(batch: dict[Address, Field]) -> list[int]:
    """A hash of each example, which does not depend on how far it is padded."""
    fields = [field.rows for address, field in batch.items() if field.ndim > 1 or _NOT_CONTENT.isdisjoint(address)]
    mask = next((field.rows for address, field in batch.items() if address == ("attention_mask",)), None)
    count = max((len(field.rows) for field in batch.values() if field.ndim > 1), default=0)
    columns = []
    for rows in fields:
        if len(rows) == count:
            values = np.maximum(rows, 0) if rows.dtype.kind == "i" else rows  # Labels are padded with -100.
            values = values * (mask != 0) if mask is not None and mask.shape == rows.shape else values
            as_bytes = np.frombuffer(values.tobytes(), f"S{values.nbytes // count}")  # This drops trailing zeros.
            columns.append(as_bytes.tolist())
    return list(map(hash, zip(*columns, strict=True)))


def _rows_of(array: Any) -> Any:
    if isinstance(array, Tensor):
        if type(array) is not Tensor or not array.is_cpu or not is_dense(array):
            return None
    elif array.dtype.kind not in "biuf":
        return None
    if not array.ndim or 0 in array.shape:
        return None
    rows = array if array.ndim == 2 else array.reshape(len(array), -1)
    if len(rows) > _ROWS_OF_A_BATCH:
        rows = rows[:_ROWS_OF_A_BATCH]
    if not isinstance(array, Tensor):
        return np.concatenate([rows[:, :_HEAD], rows[:, _SPREAD]], 1)
    copy = rows.clone() if rows.shape[1] <= _HEAD else torch.cat([rows[:, :_HEAD], rows[:, _SPREAD]], 1)
    return (copy.float() if copy.dtype is torch.bfloat16 else copy).numpy(force=True)
