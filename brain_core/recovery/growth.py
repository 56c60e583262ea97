"""How much a run's weight matrices have grown, read from the copies that snapshots have put in main memory."""

from __future__ import annotations

import math
from collections.abc import Mapping
from statistics import median
from typing import Any

import torch
from torch import Tensor

from brain_core.distributed.collectives import gather_from_ranks


def sizes_in(modules_state: Mapping[str, Any]) -> dict[str, float]:
    """Each matrix's or kernel's root mean square, where 1 is that of torch's default initialisation.

    Every rank must call this, and all get the same answer.
    """
    own = {}
    for key, value in modules_state.items():
        local = getattr(value, "local", value)  # A shard's ``shape`` is that of the whole.
        if isinstance(local, Tensor) and local.layout is torch.strided and local.is_floating_point() and local.ndim > 1:
            norm = torch.linalg.vector_norm(local.float()).item()
            own[key] = 3 * math.prod(value.shape[1:]) * norm * norm, local.numel()
    totals: dict[str, tuple[float, int]] = {}
    for each in gather_from_ranks(own):
        for key, (squares, count) in each.items():
            before = totals.get(key, (0.0, 0))
            totals[key] = before[0] + squares, before[1] + count
    return {key: math.sqrt(squares / count) for key, (squares, count) in totals.items() if count}


def growth(initial: Mapping[str, float], now: Mapping[str, float]) -> float:
    """The median factor over the matrices that have changed.

    Growth from a small initialisation up to the usual size does not count, and nor does that of a lone matrix,
    which has no other way to learn.
    """
    factors = [now[key] / max(size, 1.0) for key, size in initial.items() if 0 < now.get(key, size) != size]
    return math.exp(median(map(math.log, factors))) if len(factors) > 1 else 1.0
