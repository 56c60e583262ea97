"""Finding the arrays inside a batch, and the examples in which they are not finite."""

from __future__ import annotations

import copy
import types
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from brain_core.checkpoints.finiteness import kinds_in, numbers_of
from brain_core.data.batches import count_examples, example_ids
from brain_core.distributed.collectives import gather_from_ranks
from brain_core.logs import some_of
from brain_core.trees import expression, leaves

_EXAMPLES_SHOWN = 16
_DEPTH = 6
_FIELD = Tensor | np.ndarray | float
_CODE = type | types.ModuleType | nn.Module


def is_mask(tensor: Any) -> bool:
    """Whether the tensor is an additive mask: zeros and -inf, and nothing else."""
    values = numbers_of(tensor)
    return values is not None and kinds_in(values) == ["-inf"] and bool(((values == 0) | values.isinf()).all())


def fields_of(value: Any, name: str = "batch") -> Iterator[tuple[str, Any]]:
    """Each tensor, array and float in a batch, with the expression that reaches it."""
    for address, leaf in leaves(value, lambda each: not isinstance(each, _FIELD | _CODE), _DEPTH):
        if isinstance(leaf, _FIELD):
            yield expression(name, address), leaf


def as_tensor(field: Any) -> Tensor:
    """One of :func:`fields_of` as a tensor, which is empty for an array of anything but floats."""
    if isinstance(field, Tensor):
        return field
    array = np.asarray(field)
    return torch.from_numpy(
        array.astype(complex if array.dtype.kind == "c" else float) if array.dtype.kind in "fc" else np.empty(0)
    )


def holds_bad_data(batches: Sequence[Any]) -> bool:
    """Whether the batches have non-finite values on any rank, other than in a mask."""
    fields = (as_tensor(field) for _, field in fields_of(batches))
    return any(gather_from_ranks(any(kinds_in(field) and not is_mask(field) for field in fields)))


def copy_of(batch: Any) -> Any:
    """A copy that a step may change at will, or the batch itself if it cannot be copied."""
    try:
        # Left to itself, deepcopy would copy the whole data set that a batch is a slice of.
        memo = {
            id(field): field.detach().clone().requires_grad_(field.requires_grad)
            for _, field in fields_of(batch)
            if isinstance(field, Tensor)
        }
        return copy.deepcopy(batch, memo)
    except Exception:
        return batch


def bad_examples(field: Tensor, batch: Any) -> str:
    """Which examples of the field are not finite, by id or else by position, if it has a row for each."""
    ids = example_ids(batch)
    if field.is_nested or field.layout != torch.strided or field.shape[:1] != (len(ids) or count_examples(batch),):
        return ""
    rows = (~field.isfinite()).reshape(len(field), -1).any(1).nonzero().flatten().tolist()
    names = some_of([ids[row] for row in rows] if ids else rows, _EXAMPLES_SHOWN)
    return f" in {'example' if ids else 'row'}{'s' * (len(rows) > 1)} {names}"
