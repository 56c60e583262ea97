"""Finding the arrays inside a batch, and the non-finite values inside an array."""

from __future__ import annotations

import copy
import dataclasses
import math
import types
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from brain_core.data.batches import count_examples, example_ids
from brain_core.distributed.shards import is_sharded

_EXAMPLES_SHOWN = 16
_DEPTH = 6


def numbers_of(tensor: Any) -> Tensor | None:
    """This rank's floating-point values of a tensor, as a plain dense one; ``None`` if it has none."""
    if is_sharded(tensor):
        tensor = tensor._local_tensor
    if not isinstance(tensor, Tensor) or nn.parameter.is_lazy(tensor) or tensor.is_meta:
        return None
    if tensor.is_nested or tensor.layout != torch.strided:
        tensor = tensor._values() if tensor.is_sparse else tensor.values()
    has_numbers = (tensor.is_floating_point() or tensor.is_complex()) and tensor.numel()
    return tensor.detach() if has_numbers and tensor.untyped_storage().nbytes() else None


def kinds_in(tensor: Any) -> list[str]:
    """Which of NaN, inf and -inf the tensor holds, in that order."""
    if (values := numbers_of(tensor)) is None:
        return []
    if values.is_complex():
        values = torch.view_as_real(values.resolve_conj())
    elif values.element_size() == 1:  # Float8 has few kernels.
        values = values.float()
    if math.isfinite(values.sum().item()):
        return []
    tests = {"NaN": values.isnan, "inf": values.isposinf, "-inf": values.isneginf}
    return [kind for kind, test in tests.items() if test().any()]


def is_mask(tensor: Any) -> bool:
    """Whether the tensor is an additive mask: zeros and -inf, and nothing else."""
    values = numbers_of(tensor)
    return values is not None and kinds_in(values) == ["-inf"] and bool(((values == 0) | values.isinf()).all())


def fields_of(value: Any, name: str = "batch", above: tuple[int, ...] = ()) -> Iterator[tuple[str, Any]]:
    """Each tensor, array and float in a batch, with the expression that reaches it."""
    if isinstance(value, Tensor | np.ndarray | float):
        yield name, value
    elif len(above) < _DEPTH and id(value) not in above:
        for suffix, item in _children(value):
            yield from fields_of(item, name + suffix, (*above, id(value)))


def as_tensor(field: Any) -> Tensor:
    """One of :func:`fields_of` as a tensor, which is empty for an array of anything but floats."""
    if isinstance(field, Tensor):
        return field
    array = np.asarray(field)
    return torch.from_numpy(
        array.astype(complex if array.dtype.kind == "c" else float) if array.dtype.kind in "fc" else np.empty(0)
    )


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
    names = ", ".join(str(ids[row] if ids else row) for row in rows[:_EXAMPLES_SHOWN])
    more = f" and {len(rows) - _EXAMPLES_SHOWN} more" if len(rows) > _EXAMPLES_SHOWN else ""
    return f" in {'example' if ids else 'row'}{'s' * (len(rows) > 1)} {names}{more}"


def _children(value: Any) -> list[tuple[str, Any]]:
    if isinstance(value, Mapping):
        return [(f"[{key!r}]", item) for key, item in value.items()]
    if isinstance(value, tuple) and hasattr(value, "_fields"):
        return [(f".{name}", item) for name, item in zip(value._fields, value, strict=False)]
    if isinstance(value, list | tuple):
        return [(f"[{index}]", item) for index, item in enumerate(value)]
    if isinstance(value, type | types.ModuleType | nn.Module):
        return []
    if dataclasses.is_dataclass(value):
        return [(f".{field.name}", getattr(value, field.name, None)) for field in dataclasses.fields(value)]
    return [(f".{name}", item) for name, item in getattr(value, "__dict__", {}).items()]
