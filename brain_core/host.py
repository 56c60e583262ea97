"""Copies between the host and the device, with as few waits for the device as can be."""

from __future__ import annotations

import itertools

import torch
from torch import Tensor

from brain_core.tensors import is_plain
from brain_core.torch_private import flattened

#: The types of device on which non-blocking copies are safe. Others may go on reading host memory after it is freed.
NON_BLOCKING = {"cuda"}
_CHUNK_BYTES = 2**26


def sent(tensor: Tensor, device: torch.device) -> Tensor:
    """The tensor on the device, ready for use there. A copy to the host blocks, or it could be read too early."""
    return tensor.to(device, non_blocking=device.type in NON_BLOCKING)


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
        device = next((scalar.device for scalar in scalars if not scalar.is_cpu), torch.device("cpu"))
        return flattened([sent(scalar, device) for scalar in scalars])


class HostCopier:
    """Copies tensors to pageable main memory, with one device sync for each chunk of them and not for each tensor.

    Use it in a ``with`` block. The copies hold their values once the block has ended.
    """

    def __init__(self) -> None:
        self._in_flight: list[tuple[Tensor, Tensor]] = []
        self._devices: set[torch.device] = set()
        self._size = 0

    def __enter__(self) -> HostCopier:
        return self

    def __exit__(self, *error: object) -> None:
        self._finish()

    def copy(self, tensor: Tensor, reused: Tensor | None = None) -> Tensor:
        """A detached copy. The tensor itself may be changed at once.

        Args:
            reused: An earlier copy to write over, if it fits. New memory takes several times as long to fill.
        """
        tensor = tensor.detach()
        if not is_plain(tensor):
            del reused  # Freed first, so that there is never a second copy.
            return tensor.to("cpu", copy=True)
        fits = type(reused) is Tensor and (reused.shape, reused.dtype) == (tensor.shape, tensor.dtype)
        copy = reused if reused is not None and fits else torch.empty_like(tensor, device="cpu")
        if tensor.device.type not in NON_BLOCKING or tensor.nbytes > _CHUNK_BYTES:
            return copy.copy_(tensor)
        if self._size + tensor.nbytes > _CHUNK_BYTES:
            self._finish()
        # A non-blocking copy goes to pinned memory, which torch never gives back. So only one chunk at a time is there.
        self._in_flight.append((tensor.to("cpu", non_blocking=True), copy))
        self._devices.add(tensor.device)
        self._size += tensor.nbytes
        return copy

    def _finish(self) -> None:
        while self._devices:
            torch.accelerator.synchronize(self._devices.pop())
        for pinned, copy in self._in_flight:
            copy.copy_(pinned)
        self._in_flight = []
        self._size = 0
