"""Places without a batch: a collator or ``fit_batch`` has returned ``None``, or a rank has run out of data."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.utils.data import default_collate, default_convert

from brain_core.counters import Counters
from brain_core.distributed.collectives import gather_from_ranks
from brain_core.interception import patching
from brain_core.torch_private import NormLayer


class Gap:
    """Takes the place of a batch, with a weight of 0.

    Attributes:
        stand_in: A batch to run all the same, since other ranks wait for this one's passes.
        is_filler: Whether no data is lost by it, since the rank merely has fewer batches than another.
    """

    def __init__(self, stand_in: Any = None, *, is_filler: bool = False) -> None:
        self.stand_in = stand_in
        self.is_filler = is_filler


def with_gaps(batches: Iterator[Any], loader: Any, counters: Counters, *, in_step: bool) -> Iterator[Any]:
    """Turn each ``None`` into a gap, unless the data is all ``None``, for a step that makes its own.

    A gap without a stand-in gets this rank's latest batch, or else another rank's. After a skipped update it goes back
    to one that has trained well, since a NaN would spoil every step that it stood in for.

    Args:
        in_step: Whether the ranks must run equally many passes.
    """
    collates = getattr(loader, "collate_fn", default_collate) not in (default_collate, default_convert)
    latest = sound = None
    applied = counters.optimizer_step
    skipped = counters.skipped_steps
    for batch in batches:
        if in_step:
            if counters.skipped_steps != skipped:
                latest = sound
            elif counters.optimizer_step != applied:
                sound = latest
            applied = counters.optimizer_step
            skipped = counters.skipped_steps
        is_filler = type(batch) is Gap
        loaded = batch.stand_in if is_filler else batch
        if in_step and latest is None and any(gather_from_ranks(loaded is None)):
            latest = next((each for each in gather_from_ranks(loaded) if each is not None), None)
        if loaded is not None:
            latest = loaded if in_step else None
            collates = True
        yield Gap(latest, is_filler=is_filler) if is_filler or (batch is None and collates) else batch


@contextlib.contextmanager
def sparing_statistics(modules: torch.nn.Module, counters: Counters) -> Iterator[None]:
    """Keep a stand-in out of the running statistics of normalisation layers. A skip has put them back already."""
    layers = (each for each in modules.modules() if isinstance(each, NormLayer) and each.training)
    buffers = (each for layer in layers for each in layer.buffers() if not torch.nn.parameter.is_lazy(each))
    saved = [(buffer, buffer.clone()) for buffer in buffers]
    skipped = counters.skipped_steps
    yield
    for buffer, values in saved if counters.skipped_steps == skipped else ():
        buffer.data.copy_(values)


def without_gradients() -> contextlib.AbstractContextManager[None]:
    """Have each backward pass in the block add zeros. A step that calls torch's own ``backward`` knows no weights."""

    def backward(original: Callable[..., None], tensors: Any, *args: Any, **kwargs: Any) -> None:
        for loss in [tensors] if isinstance(tensors, torch.Tensor) else tensors:
            loss.register_hook(torch.zeros_like)
        original(tensors, *args, **kwargs)

    return patching(torch.autograd, "backward", backward)
