"""Running code that communicates, such that a rank that fails in it leaves no other waiting."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from brain_core.distributed.collectives import largest_over_ranks
from brain_core.distributed.group import world_size

_NAMESPACES = ("c10d", "_c10d_functional", "_c10d_functional_autograd")
_LOCAL = ("wait_tensor", "_wrap_tensor_autograd")


class Abandoned(RuntimeError):
    """Another rank will not come to this collective."""


def is_collective(operator: Any) -> bool:
    """Whether a dispatched operator needs the other ranks."""
    return operator.namespace in _NAMESPACES and operator.overloadpacket.__name__ not in _LOCAL


def has_subclasses(types: Any) -> bool:
    """Whether a dispatch mode should stand back, and see instead what a DTensor or the like turns the call into."""
    return any(kind.__torch_dispatch__ is not Tensor.__torch_dispatch__ for kind in types)


@contextlib.contextmanager
def in_lockstep(device: torch.device) -> Iterator[None]:
    """Raise :class:`Abandoned` from a collective in the block if some rank has left it. All ranks must enter."""
    if world_size() == 1:
        yield
        return
    roll_call = _RollCall(device)
    try:
        with roll_call:
            yield
    finally:
        roll_call.answer(leaving=True)


class _RollCall(TorchDispatchMode):
    """Asks before each collective, whether FSDP's, a DTensor's or the user's, if every rank has come to one."""

    supports_higher_order_operators = True

    def __init__(self, device: torch.device) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._device = device
        self._over = False

    def answer(self, *, leaving: bool) -> None:
        if not self._over:
            self._over = bool(largest_over_ranks([int(leaving)], self._device)[0])

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if has_subclasses(types):
            return NotImplemented
        if is_collective(func):
            self.answer(leaving=False)
            if self._over:
                raise Abandoned("another rank left the rerun early")
        return func(*args, **(kwargs or {}))
