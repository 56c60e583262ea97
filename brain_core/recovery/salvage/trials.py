"""One pass over some examples, on this rank alone, to see whether it is finite and whether it fits."""

from __future__ import annotations

import contextlib
import gc
import math
import re
import traceback
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from brain_core.distributed.batch_norm import unsynchronised
from brain_core.recovery.lockstep import without_collectives
from brain_core.recovery.rehearsal import Reached, Rehearsal, Scene, disarmed
from brain_core.recovery.salvage.search import Fault
from brain_core.update.gradients import gradient_norms
from brain_core.update.reading import to_host
from brain_core.update.window import Window

# Only some of torch's allocators raise its OutOfMemoryError.
_NO_MEMORY = re.compile(r"out of memory|can't allocate memory|not enough memory|bad_alloc|ALLOC_FAILED")
# In fp16 nothing overflows at this loss scale, the lowest that a run may reach, unless it would at any.
_LOW_SCALE = 1e-4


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
    """For trials of what fits. A full collection can take longer than a pass, so one must do for all of them.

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


class _Trial(Rehearsal):
    """Spares itself the backward pass of a loss that is not finite."""

    def backward(self, loss: Tensor) -> None:
        if not math.isfinite(sum(to_host([loss.detach().sum()]))):
            self.check(loss)
            raise Reached
        super().backward(loss)


def try_batch(scene: Scene, batch: Any, share: float, *, to_update: bool) -> Fault | None:
    """What is wrong with the batch, if anything. The caller undoes the pass.

    Args:
        share: Its share of the whole batch, so that each example's gradient is as large as it was there.
        to_update: Whether to go up to the update. If not, it runs as an early batch of a window, with all its hooks.

    Raises:
        Abandoned: The pass needs the other ranks.
    """
    run, scale = scene.run, _LOW_SCALE if scene.driver.scaling.scaler.is_enabled() else None
    driver = (_Trial if to_update else Rehearsal)(scene.driver, 1, scale)
    window = driver.window = Window(1, 1.0)
    window.add(batch, share, 0.0)
    try:
        with contextlib.suppress(Reached), disarmed(scene, driver), _on_this_rank(scene):
            run.should_step = to_update
            run.fit_batch(run.transfer_batch_to_device(batch))
    except Exception as error:
        if not is_out_of_memory(error):
            raise
        release(error)
        return Fault.MEMORY
    if not math.isfinite(sum(to_host([*(loss.value for loss in window.judged), *driver.checked]))):
        return Fault.LOSS
    norms = to_host(gradient_norms(driver.stepping, scene.mesh)[0])
    return None if math.isfinite(math.hypot(*norms)) else Fault.GRADIENT


@contextlib.contextmanager
def _on_this_rank(scene: Scene) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        if scene.mesh.ranks > 1:
            stack.enter_context(without_collectives())
            stack.enter_context(unsynchronised(scene.run.modules))
        yield
