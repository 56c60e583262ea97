"""Telling DTensors from plain tensors, without the cost of importing them in a run that has none."""

from __future__ import annotations

from typing import Any, TypeGuard

from torch import Tensor

from brain_core.extras import imported


def is_sharded(value: object) -> bool:
    """Whether the value is a DTensor."""
    return isinstance(value, imported("torch.distributed.tensor", "DTensor") or ())


def is_fsdp_unit(module: object) -> TypeGuard[Any]:
    """Whether ``fully_shard`` has been applied to the module."""
    return isinstance(module, imported("torch.distributed.fsdp", "FSDPModule") or ())


def local_part(tensor: Any) -> Tensor:
    """The values that this rank holds, detached: all of them, unless the tensor is sharded."""
    part: Tensor = tensor.detach().to_local() if is_sharded(tensor) else tensor.detach()
    return part


def summed(tensor: Any) -> Any:
    """A DTensor with any pending sum over ranks taken, in a copy: in place, it would round later terms otherwise."""
    from torch.distributed.tensor import Replicate

    placements = tuple(Replicate() if placement.is_partial() else placement for placement in tensor.placements)
    return tensor if placements == tensor.placements else tensor.detach().redistribute(placements=placements)


def with_local_part(like: Any, values: Tensor) -> Tensor:
    """A DTensor that is laid out as ``like`` is, with this rank's ``values`` and on their device."""
    from torch.distributed.tensor import DTensor

    shard = DTensor.from_local(values, like.device_mesh, like.placements, shape=like.shape, stride=like.stride())
    return shard.to(values.device)


def joined(tensor: Any) -> Tensor:
    """All ranks' values, detached. Offloaded shards go to the mesh's device, whose backend may know no other."""
    if not is_sharded(tensor):
        return local_part(tensor)
    whole: Tensor = tensor.detach().to(tensor.device_mesh.device_type).full_tensor()
    return whole


def own_part(whole: Tensor, like: Any) -> Tensor:
    """What this rank would hold of a whole tensor, if that were laid out as ``like`` is."""
    from torch.distributed.tensor import distribute_tensor

    return distribute_tensor(whole, like.device_mesh, like.placements, src_data_rank=None).to_local()
