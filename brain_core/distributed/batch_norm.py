"""Having BatchNorm take its statistics over all ranks, or over one, and stay the object that it was."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterator
from typing import Any

from torch import Tensor, nn

from brain_core.torch_private import plain_batch_norm

_PLAIN = (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d)


class _Unsynced(nn.SyncBatchNorm):
    def forward(self, input: Tensor) -> Tensor:
        return plain_batch_norm(self, input)


def synchronise(modules: nn.Module) -> None:
    """torch's own conversion makes new layers, which lack a subclass's ``forward``, its submodules and any hooks."""
    for module in modules.modules():
        if isinstance(module, _PLAIN) and not isinstance(module, nn.SyncBatchNorm):
            _rest_on(module, nn.SyncBatchNorm)
            vars(module)["process_group"] = None


@contextlib.contextmanager
def unsynchronised(modules: nn.Module) -> Iterator[None]:
    """Run each SyncBatchNorm on this rank's batch alone inside the block."""
    with contextlib.ExitStack() as stack:
        for module in modules.modules():
            if isinstance(module, nn.SyncBatchNorm):
                stack.callback(setattr, module, "__class__", type(module))
                _rest_on(module, _Unsynced)
        yield


def _rest_on(module: Any, base: type) -> None:
    module.__class__ = _resting_on(module.__class__, base)


@functools.cache
def _resting_on(kind: type, base: type[Any]) -> type[Any]:
    """A class like ``kind``, in which ``super().forward`` is that of ``base``."""
    if kind in (*_PLAIN, nn.SyncBatchNorm):
        return base
    # Pickle could not find the new class by its name.
    reduce = {"__reduce__": lambda self: (_empty, (kind, base), self.__getstate__())}
    return type(kind.__name__, (kind, base), reduce)


def _empty(kind: type, base: type) -> Any:
    return object.__new__(_resting_on(kind, base))
