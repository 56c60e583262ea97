"""Norms of gradients, and scaling them, for every kind of tensor that a model may bring."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from brain_core.distributed.mesh import Mesh
from brain_core.distributed.shards import is_sharded, local_part
from brain_core.host import sent
from brain_core.torch_private import flattened, foreach_mul_, foreach_norm

HALVES = (torch.float16, torch.bfloat16)
_FP32 = torch.float32
# The CPU has no fused foreach kernel, so up to this size concatenating gradients is cheaper than a norm for each.
_SMALL = 2048


def gradient_norms(parameters: Sequence[Tensor], mesh: Mesh) -> tuple[list[Tensor], list[Tensor]]:
    """Scan the gradients once, and return two lists of norms: for unsharded gradients, and for this rank's shards.

    The squares of the shards' norms add up over all ranks to the true square, however often each shard is
    replicated. Nothing is read back to the host.
    """
    usual: list[Tensor] = []
    small: list[Tensor] = []
    others: list[Tensor] = []
    for parameter in parameters:
        grad = parameter.grad
        if type(grad) is Tensor and grad.dtype is _FP32 and not grad.is_sparse:
            (small if grad.is_cpu and grad.numel() <= _SMALL else usual).append(grad)
        elif grad is not None:
            others.append(parameter)
    norms = [*foreach_norm(usual)] if usual else []
    if small:
        norms.append(torch.linalg.vector_norm(flattened(small)))
    if not others:
        return norms, []

    whole = []
    shards = []
    for parameter in others:
        if is_sharded(parameter.grad):
            shards.append(_reduced_gradient(parameter))
        elif parameter.grad is not None:
            whole.append(parameter.grad)
    shard_norms = tensor_norms([local_part(shard) for shard in shards])
    if shards:
        foreach_mul_(shard_norms, [math.sqrt(mesh.share_of(shard)) for shard in shards])
    return [*norms, *tensor_norms(whole)], shard_norms


def tensor_norms(tensors: Sequence[Tensor]) -> list[Tensor]:
    """The norm of each tensor, in at least fp32, with one foreach kernel for each dtype."""
    groups: dict[torch.dtype, dict[int, Tensor]] = {}
    for index, tensor in enumerate(tensors):
        # Coalescing sums the repeated indices of a sparse gradient, as the optimizer will.
        groups.setdefault(tensor.dtype, {})[index] = tensor.coalesce().values() if tensor.is_sparse else tensor
    norms: dict[int, Tensor] = {}
    for dtype, group in groups.items():
        wide = torch.float32 if dtype in HALVES else None
        norms.update(zip(group, foreach_norm(list(group.values()), 2, dtype=wide), strict=True))
    return [norms[index] for index in range(len(tensors))]


def scale_gradients(parameters: Iterable[Tensor], factor: float) -> None:
    """Multiply every gradient by ``factor``, in place."""
    dense = []
    with torch.no_grad():
        for parameter in parameters:
            grad = parameter.grad
            if grad is None:
                continue
            if type(grad) is not Tensor and is_sharded(grad):
                grad = local_part(grad)
            if grad.is_sparse or grad.dtype in HALVES:
                # The foreach kernel may round the factor itself to half precision.
                grad.mul_(factor)
            else:
                dense.append(grad)
        if dense:
            foreach_mul_(dense, factor)


def spoil_gradients(parameters: Sequence[Tensor], condition: Tensor) -> None:
    """If the flag is set, make one of the gradients infinite, so that their next scan fails. Nothing is read back."""
    for parameter in reversed(parameters):
        if parameter.grad is not None and not parameter.grad.is_sparse and (grad := local_part(parameter.grad)).numel():
            grad.detach().masked_fill_(sent(condition, grad.device), math.inf)
            return


def clear_gradients(groups: Iterable[Iterable[Tensor]]) -> None:
    """Free the gradients of each group of parameters."""
    for group in groups:
        for parameter in group:
            parameter.grad = None


def _reduced_gradient(parameter: Any) -> Tensor:
    """Reduce a gradient that tensor parallelism has left as partial sums, whose norms would mean nothing."""
    if any(placement.is_partial() for placement in parameter.grad.placements):
        parameter.grad = parameter.grad.redistribute(placements=parameter.placements)
    grad: Tensor = parameter.grad
    return grad
