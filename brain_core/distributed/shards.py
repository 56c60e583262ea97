"""Telling DTensors from plain tensors, without the cost of importing them in a run that has none."""

from __future__ import annotations

import sys
from typing import Any

from torch import Tensor


def is_sharded(value: object) -> bool:
    """Whether the value is a DTensor."""
    module = sys.modules.get("torch.distributed.tensor")
    return module is not None and isinstance(value, module.DTensor)


def local_part(tensor: Any) -> tuple[Tensor, float]:
    """This rank's part of a DTensor, and one over the number of ranks in the group that hold that part."""
    mesh = tensor.device_mesh
    copies = sys.modules["torch.distributed"].get_world_size()
    for dimension, placement in enumerate(tensor.placements):
        if not placement.is_replicate():
            copies /= mesh.size(dimension)
    return tensor.detach().to_local(), 1 / copies
