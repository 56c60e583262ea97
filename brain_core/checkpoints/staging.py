"""Copies of a state in main memory, which a save can write while training changes the original."""

from __future__ import annotations

import contextlib
import io
import weakref
from collections import Counter, OrderedDict, defaultdict
from collections.abc import Hashable
from typing import Any

import torch
from torch import Tensor, nn

from brain_core.tensors import is_plain
from brain_core.trees import is_row, mapped

_CONSTANTS = {type(None), bool, int, float, str, torch.Size, torch.dtype}
_CONTAINERS = {dict, OrderedDict, Counter, list, tuple}
_PINNING = {"cuda", "xpu"}


class Staging:
    """Buffers that each save fills anew. A forked loader worker inherits them, and so can keep an old copy alive."""

    def __init__(self) -> None:
        self._held: dict[Hashable, list[Tensor]] = {}

    def release(self) -> None:
        """Free the buffers, once no write uses them."""
        self._held = {}

    def copy(self, state: Any) -> Any:
        """An encoded state that shares nothing with this one. It holds until the next call."""
        spare = self._held
        self._held = defaultdict(list)  # Buffers that this state has no use for are freed.
        devices = set()
        copies: dict[Hashable, Tensor] = {}

        def fill(tensor: Tensor) -> Tensor:
            device = tensor.device
            form = tensor.shape, tensor.stride(), tensor.dtype, device
            buffer = spare[form].pop() if spare.get(form) else _allocate(tensor)
            self._held[form].append(buffer)
            devices.add(device)
            return buffer.copy_(tensor, non_blocking=True)

        def convert(value: Any) -> Any:
            if type(value) in _CONSTANTS:
                return value
            if type(value) in _CONTAINERS:  # It is a row, since any other container is entered.
                return type(value)(value)
            if not (isinstance(value, Tensor) and is_plain(value)) or vars(value):
                return _through_a_file(value)
            if (identity := _identity(value)) in copies:
                copy = copies[identity].detach()  # Tied weights still share their memory.
            else:
                copy = copies[identity] = fill(value)
            if type(value) is nn.Parameter:
                return nn.Parameter(copy, value.requires_grad)
            return copy.detach().requires_grad_() if value.requires_grad else copy

        # A buffer that was made in inference mode could not be filled outside it.
        with torch.inference_mode(False), torch.no_grad():
            staged = mapped(state, convert, lambda value: type(value) in _CONTAINERS and not is_row(value))
        for device in devices - {torch.device("cpu")}:
            torch.accelerator.synchronize(device)  # Until then a non-blocking copy to the host may not be read.
        return staged


def _identity(tensor: Tensor) -> Hashable:
    """Equal for two tensors that read the same memory in the same way. It keeps neither alive."""
    view = tensor.storage_offset(), tensor.shape, tensor.stride(), tensor.dtype, tensor.is_conj(), tensor.is_neg()
    return weakref.ref(tensor.untyped_storage()), view


def _allocate(like: Tensor) -> Tensor:
    """Pinned if possible, so that the device copies into it by itself and at full speed."""
    if like.device.type in _PINNING:
        with contextlib.suppress(RuntimeError):
            return torch.empty_like(like, device="cpu", pin_memory=True)
    return torch.empty_like(like, device="cpu")


def _through_a_file(value: Any) -> Any:
    """The one way to copy whatever can be saved. The pickle is our own."""
    if type(value) is Tensor and value.is_meta:
        return value
    torch.save(value, file := io.BytesIO())
    file.seek(0)
    return torch.load(file, map_location="cpu", weights_only=False)
