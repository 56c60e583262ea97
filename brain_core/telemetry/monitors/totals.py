"""Sums over the elements of tensors that may be sharded, sparse or complex. All ranks call these together."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import TypeVar

import torch
from torch import Tensor

from brain_core.distributed.collectives import gather_from_ranks
from brain_core.distributed.mesh import Mesh
from brain_core.distributed.shards import is_sharded, local_part, summed
from brain_core.host import to_host
from brain_core.update.gradients import tensor_norms

K = TypeVar("K")


def squared_norms(tensors: Mapping[K, Tensor], mesh: Mesh) -> dict[K, float]:
    """The squared norm of each whole tensor."""
    return _totals(tensors, mesh, lambda parts: [norm * norm for norm in to_host(tensor_norms(parts))])


def nonzero_counts(tensors: Mapping[K, Tensor], mesh: Mesh) -> dict[K, float]:
    """How many elements of each whole tensor are not zero."""

    def count(parts: list[Tensor]) -> list[float]:
        return to_host([torch.count_nonzero(part.coalesce().values() if part.is_sparse else part) for part in parts])

    return _totals(tensors, mesh, count)


def _totals(tensors: Mapping[K, Tensor], mesh: Mesh, measure: Callable[[list[Tensor]], list[float]]) -> dict[K, float]:
    sharded = {key: summed(tensor) for key, tensor in tensors.items() if is_sharded(tensor)}
    totals = dict(
        zip(tensors, measure([local_part(tensor) for tensor in {**tensors, **sharded}.values()]), strict=True)
    )
    gathered = gather_from_ranks({key: totals[key] * mesh.share_of(tensor) for key, tensor in sharded.items()})
    return totals | {key: sum(of_rank.get(key, 0.0) for of_rank in gathered) for key in sharded}
