"""Telling that an allocation has failed, and getting the failed pass's memory back."""

from __future__ import annotations

import contextlib
import gc
import re
import traceback
from collections.abc import Iterator

import torch

# Only some of torch's allocators raise its OutOfMemoryError. cuBLAS and cuDNN allocate too, and report a status.
_NO_MEMORY = re.compile(r"out of memory|can't allocate memory|not enough memory|bad_alloc|ALLOC(ATION)?_FAILED")


def is_out_of_memory(error: BaseException) -> bool:
    """Whether an allocation has failed, on any device."""
    is_typed = isinstance(error, torch.OutOfMemoryError | MemoryError)
    return is_typed or (isinstance(error, RuntimeError) and _NO_MEMORY.search(str(error)) is not None)


def release(error: BaseException | None) -> None:
    """Free the failed pass's tensors, which the error's frames or young cycles hold. Its traceback can be printed."""
    while error is not None:
        traceback.clear_frames(error.__traceback__)
        error = error.__context__
    gc.collect(1)


@contextlib.contextmanager
def without_garbage() -> Iterator[None]:
    """Run one full collection for a block of memory trials, since a collection can take longer than a pass.

    In the block the collector is off, so what a pass makes stays young, and :func:`release` frees all of it.
    """
    gc.collect()
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()
