"""Running code that communicates, such that a rank that fails in it leaves no other waiting."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

from torch import Tensor

from brain_core.distributed.mesh import Mesh
from brain_core.torch_private import COLLECTIVE_NAMESPACES, LOCAL_OPERATORS, DispatchMode


class Abandoned(RuntimeError):
    """Another rank will not come to this collective."""


def is_collective(operator: Any) -> bool:
    """Whether a dispatched operator needs the other ranks."""
    return operator.namespace in COLLECTIVE_NAMESPACES and operator.overloadpacket.__name__ not in LOCAL_OPERATORS


def has_subclasses(types: Any) -> bool:
    """Whether a dispatch mode should defer to a tensor subclass such as DTensor, and see the calls that it makes."""
    return any(kind.__torch_dispatch__ is not Tensor.__torch_dispatch__ for kind in types)


@contextlib.contextmanager
def in_lockstep(mesh: Mesh) -> Iterator[None]:
    """Raise :class:`Abandoned` from a collective in the block if some rank has left it. All ranks must enter."""
    if mesh.ranks == 1:
        yield
        return
    roll_call = _RollCall(mesh)
    try:
        with roll_call:
            yield
    finally:
        roll_call.answer(leaving=True)


@contextlib.contextmanager
def without_collectives() -> Iterator[None]:
    """Raise :class:`Abandoned` from any collective in the block, which only this rank is running."""
    with _RollCall(None):
        yield


class _RollCall(DispatchMode):
    """Asks before each collective, whether FSDP's, a DTensor's or the user's, if every rank has come to one."""

    supports_higher_order_operators = True

    def __init__(self, mesh: Mesh | None) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._mesh = mesh
        self._over = False

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        """Compiled code stays compiled. Its collectives are still dispatched, and so are seen."""
        return True

    def answer(self, *, leaving: bool) -> None:
        if not self._over:
            self._over = self._mesh is None or bool(self._mesh.largest(leaving)[0])

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if has_subclasses(types):
            return NotImplemented
        if is_collective(func):
            self.answer(leaving=False)
            if self._over:
                raise Abandoned("another rank left the rerun early")
        return func(*args, **(kwargs or {}))
