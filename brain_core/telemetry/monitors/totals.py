"""Sums over the elements of tensors that may be sharded, sparse or complex. All ranks call these together."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any, TypeVar

import torch
from torch import Tensor

from brain_core.distributed.collectives import gather_from_ranks
from brain_core.distributed.shards import is_sharded, local_part
from brain_core.update.gradients import tensor_norms
from brain_core.update.reading import to_host

K = TypeVar("K")


def squared_norms(tensors: Mapping[K, Tensor]) -> dict[K, float]:
    """The squared norm of each whole tensor."""
    return _totals(tensors, lambda parts: [norm * norm for norm in to_host(tensor_norms(parts))])


def nonzero_counts(tensors: Mapping[K, Tensor]) -> dict[K, float]:
    """How many elements of each whole tensor are not zero."""

    def count(parts: list[Tensor]) -> list[float]:
        return to_host([torch.count_nonzero(part.coalesce().values() if part.is_sparse else part) for part in parts])

    return _totals(tensors, count)


def _totals(tensors: Mapping[K, Tensor], measure: Callable[[list[Tensor]], list[float]]) -> dict[K, float]:
    parts, shares = {}, {}
    for key, tensor in tensors.items():
        if is_sharded(tensor):
            parts[key], shares[key] = local_part(_summed(tensor))
        else:
            parts[key] = tensor.detach()
    totals = dict(zip(parts, measure(list(parts.values())), strict=True))
    gathered = gather_from_ranks({key: totals[key] * share for key, share in shares.items()})
    return totals | {key: sum(of_rank.get(key, 0.0) for of_rank in gathered) for key in shares}


def _summed(tensor: Any) -> Any:
    """Take a pending sum over ranks in a copy: doing so in place would change how later terms are rounded."""
    from torch.distributed.tensor import Replicate

    placements = [Replicate() if placement.is_partial() else placement for placement in tensor.placements]
    return tensor.detach().redistribute(placements=placements)
