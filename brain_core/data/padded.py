"""Collating examples of unequal length."""

from __future__ import annotations

import functools
import numbers
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from brain_core.host import NON_BLOCKING
from brain_core.trees import mapped


class PaddedData(NamedTuple):
    """One field of a batch: the padded examples, and each one's length as a share of the longest."""

    data: Tensor
    lengths: Tensor

    @property
    def abs_lengths(self) -> Tensor:
        """The lengths as whole numbers. Truncating ``lengths * data.shape[1]`` would be one short at times."""
        return (self.lengths * self.data.shape[1]).round().long()


class PaddedBatch:
    """A ``collate_fn`` for examples that are dicts. Each key becomes an attribute.

    Tensors and arrays are padded at the end of every dimension, and become a pair of the data and the relative
    lengths of the first dimension. Numbers become one tensor. Anything else, such as text, becomes a list.

    Args:
        examples: Mappings with the same keys.
        padding_values: What to pad with, for the keys where that is not 0.

    Attributes:
        batchsize: The number of examples.

    Example:
        >>> batch = PaddedBatch([{"id": "a", "sig": torch.ones(2)}, {"id": "b", "sig": torch.ones(4)}])
        >>> wavs, lens = batch.sig
        >>> batch.id, wavs.shape, lens
        (['a', 'b'], torch.Size([2, 4]), tensor([0.5000, 1.0000]))
    """

    def __init__(
        self, examples: Sequence[Mapping[str, Any]], padding_values: Mapping[str, float] | None = None
    ) -> None:
        self._keys = _common_keys(examples)
        self.batchsize = len(examples)
        padding_values = padding_values or {}
        if unknown := [key for key in padding_values if key not in self._keys]:
            raise ValueError(f"padding_values names {unknown[0]!r}, but the examples' keys are {self._keys}.")
        for key in self._keys:
            if not isinstance(key, str) or hasattr(self, key):
                raise ValueError(f"PaddedBatch cannot have an attribute {key!r}. Rename that key of the examples.")
            setattr(self, key, _collate(key, [example[key] for example in examples], padding_values.get(key)))

    if TYPE_CHECKING:

        def __getattr__(self, key: str) -> Any: ...

    def __len__(self) -> int:
        return self.batchsize

    def __getitem__(self, key: str) -> Any:
        if key not in self._keys:
            raise KeyError(f"The batch has no {key!r}. Its keys are {self._keys}.")
        return getattr(self, key)

    def __contains__(self, key: object) -> bool:
        return key in self._keys

    def __iter__(self) -> Iterator[Any]:
        """The fields in the order of the keys, for unpacking."""
        return (getattr(self, key) for key in self._keys)

    def __repr__(self) -> str:
        return f"PaddedBatch({self.batchsize} examples of {', '.join(self._keys)})"

    def to(self, device: torch.device | str | int, non_blocking: bool | None = None) -> PaddedBatch:
        """Return the batch on ``device``, and leave this one as it is. By default a copy to CUDA does not block."""
        target = torch.device(device)
        asynchronous = target.type in NON_BLOCKING if non_blocking is None else non_blocking
        return self._map(lambda tensor: tensor.to(target, non_blocking=asynchronous))

    def pin_memory(self) -> PaddedBatch:
        """Return the batch in pinned memory. A DataLoader with ``pin_memory=True`` calls this."""
        return self._map(lambda tensor: tensor.pin_memory())

    def _map(self, change: Callable[[Tensor], Tensor]) -> PaddedBatch:
        changed: PaddedBatch = mapped(
            self,
            lambda leaf: change(leaf) if isinstance(leaf, Tensor) else leaf,
            lambda value: value is self or isinstance(value, PaddedData),
        )
        return changed


def _common_keys(examples: Sequence[Mapping[str, Any]]) -> list[str]:
    if isinstance(examples, Mapping) or not all(isinstance(example, Mapping) for example in examples):
        raise TypeError('PaddedBatch takes a list of dicts. Have the data set return {"id": ..., "sig": ...}.')
    if not examples:
        raise ValueError("PaddedBatch needs at least one example.")
    for index, example in enumerate(examples):
        if example.keys() != examples[0].keys():
            raise ValueError(
                f"Example {example.get('id', index)!r} has the keys {list(example)}, but the first in its batch "
                f"has {list(examples[0])}. Give every example the same keys."
            )
    return list(examples[0])


def _collate(key: str, values: list[Any], padding: float | None) -> Any:
    numeric = [_is_numeric(value) for value in values]
    if not any(numeric):
        if padding is not None:
            raise TypeError(
                f"padding_values names {key!r}, but a {type(values[0]).__name__} is not padded. Use tensors."
            )
        return values
    if not all(numeric):
        odd = type(values[numeric.index(False)]).__name__
        raise TypeError(f"{key!r} is numeric in some examples and a {odd} in others. Give it one type.")
    # The copy is for arrays that torch cannot share: those that are read-only or reversed.
    tensors = [torch.as_tensor(value.copy() if isinstance(value, np.ndarray) else value) for value in values]
    if len({tensor.ndim for tensor in tensors}) > 1:
        shapes = list(dict.fromkeys(tuple(tensor.shape) for tensor in tensors))
        raise ValueError(f"{key!r} has the shapes {shapes} in one batch. Give it one number of dimensions.")
    return _pad(key, tensors, padding or 0) if tensors[0].ndim else torch.stack(tensors)


def _is_numeric(value: object) -> bool:
    if isinstance(value, np.ndarray | np.generic):
        return value.dtype.kind in "biufc"
    return isinstance(value, Tensor | numbers.Complex)


def _pad(key: str, tensors: list[Tensor], padding: float) -> PaddedData:
    shape = [max(sizes) for sizes in zip(*(tensor.shape for tensor in tensors), strict=True)]
    # An empty tensor has no say in the type: torch.tensor([]) is a float even where tokens were meant.
    dtypes = {tensor.dtype for tensor in tensors if tensor.numel()} or {tensors[0].dtype}
    dtype = functools.reduce(torch.promote_types, dtypes)
    if padding and not _holds(dtype, padding):
        raise ValueError(f"{key!r} is {dtype}, which cannot hold the padding value {padding}. Give it a wider type.")
    data = tensors[0].new_full((len(tensors), *shape), padding, dtype=dtype)
    for index, tensor in enumerate(tensors):
        data[index][tuple(slice(size) for size in tensor.shape)] = tensor
    lengths = [len(tensor) / max(shape[0], 1) for tensor in tensors]
    return PaddedData(data, torch.tensor(lengths, dtype=torch.float32, device=data.device))


def _holds(dtype: torch.dtype, value: float) -> bool:
    """Whether the type can take the value. torch would turn -100 into 156 for bytes, and into True for a mask."""
    if dtype.is_floating_point or dtype.is_complex:
        return True
    least, most = (0, 1) if dtype == torch.bool else (torch.iinfo(dtype).min, torch.iinfo(dtype).max)
    return least <= value <= most and value == int(value)
