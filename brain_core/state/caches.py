"""The buffers that a state dict leaves out. Most are constants or caches, but training may change one."""

from __future__ import annotations

from collections.abc import Mapping

import torch
from torch import Tensor, nn

from brain_core.checkpoints.wrappers import plain_key
from brain_core.logs import logger
from brain_core.torch_private import BufferSlot, buffer_slots, version_of

# Every rank saves its own, so those with more elements are only named.
_LARGEST = 1 << 20


class Caches:
    """Saves the non-persistent buffers that have changed since the first fit began. The others are the command's."""

    def __init__(self, modules: nn.Module) -> None:
        self._modules = modules
        self._first: dict[str, Tensor | tuple[int, int]] | None = None

    def start(self) -> None:
        """Begin a fit, before anything is restored."""
        if self._first is None:
            self._first = {key: _mark(slot.tensor) for key, slot in self._slots().items() if slot.tensor is not None}

    def state_dict(self) -> dict[str, Tensor | None]:
        present = {key: slot.tensor for key, slot in self._slots().items() if slot.tensor is not None}
        marks = {key: _mark(tensor) for key, tensor in present.items()} if self._first is not None else {}
        changed = {key: mark for key, mark in marks.items() if not _is_same(mark, (self._first or {}).get(key))}
        return {key: mark if isinstance(mark, Tensor) else None for key, mark in changed.items()}

    def put_back(self, state: Mapping[str, Tensor | None]) -> None:
        """Set those that the state has. They go with its weights, even if those are only to be tested."""
        self.start()
        slots = self._slots()
        for key, saved in state.items():
            if saved is not None and (slot := slots.get(key)) is not None:
                beside = slot.tensor if slot.tensor is not None else next(self._modules.parameters(), saved)
                slot.table[slot.name] = saved.to(beside.device, copy=True)

    def load_state_dict(self, state: Mapping[str, Tensor | None]) -> None:
        self.put_back(state)
        slots = self._slots()
        if lost := [key for key, saved in state.items() if saved is None or key not in slots]:
            logger.warning(
                f"Training had changed the non-persistent buffers {', '.join(lost)}, which the checkpoint cannot put "
                "back. Unless they are caches, this resume is not exact: register them as persistent."
            )

    def _slots(self) -> dict[str, BufferSlot]:
        slots = (slot for slot in buffer_slots(self._modules) if not slot.is_persistent)
        return {plain_key(self._modules, slot.key): slot for slot in slots}


def _mark(tensor: Tensor) -> Tensor | tuple[int, int]:
    """A copy, or else what shows whether the tensor has been written to or replaced."""
    if type(tensor) is Tensor and tensor.layout == torch.strided and not tensor.is_meta and tensor.numel() <= _LARGEST:
        return tensor.detach().to("cpu", copy=True)
    return id(tensor), version_of(tensor)


def _is_same(mark: object, first: object) -> bool:
    if not (isinstance(mark, Tensor) and isinstance(first, Tensor)):
        return type(mark) is type(first) and mark == first
    return mark.shape == first.shape and mark.dtype == first.dtype and torch.equal(_bytes(mark), _bytes(first))


def _bytes(tensor: Tensor) -> Tensor:
    return tensor.contiguous().view(-1).view(torch.uint8)
