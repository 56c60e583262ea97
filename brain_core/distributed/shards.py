"""Telling DTensors from plain tensors, without the cost of importing them in a run that has none."""

from __future__ import annotations

from typing import Any

from torch import Tensor

from brain_core.extras import imported


def is_sharded(value: object) -> bool:
    """Whether the value is a DTensor."""
    return isinstance(value, imported("torch.distributed.tensor", "DTensor") or ())


def local_part(tensor: Any) -> Tensor:
    """The values that this rank holds, detached: all of them, unless the tensor is sharded."""
    part: Tensor = tensor.detach().to_local() if is_sharded(tensor) else tensor.detach()
    return part


def summed(tensor: Any) -> Any:
    """A DTensor with any pending sum over ranks taken, in a copy: in place, it would round later terms otherwise."""
    from torch.distributed.tensor import Replicate

    placements = tuple(Replicate() if placement.is_partial() else placement for placement in tensor.placements)
    return tensor if placements == tensor.placements else tensor.detach().redistribute(placements=placements)
