"""Reading numbers from the device with a single wait for it."""

from __future__ import annotations

import itertools

from torch import Tensor

from brain_core.torch_private import flattened


def to_host(tensors: list[Tensor]) -> list[float]:
    """Read all the numbers in these tensors, with one device sync."""
    try:
        return flattened(tensors).tolist() if tensors else []
    except RuntimeError:  # They span devices. Tensors on the host stay there: the device may lack their dtype.
        read = iter(stacked([each for each in tensors if not each.is_cpu]).tolist())
        parts = (each.flatten().tolist() if each.is_cpu else itertools.islice(read, each.numel()) for each in tensors)
        return list(itertools.chain.from_iterable(parts))


def stacked(scalars: list[Tensor]) -> Tensor:
    """The scalars as one vector, which is on an accelerator if any of them is."""
    try:
        return flattened(scalars)  # Quicker than stack.
    except RuntimeError:  # The model spans devices.
        device = next((scalar.device for scalar in scalars if not scalar.is_cpu), "cpu")
        return flattened([scalar.to(device, non_blocking=True) for scalar in scalars])
