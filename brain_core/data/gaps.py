"""Places without a batch: a collator or ``fit_batch`` has returned ``None``, or a rank has run out of data."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.utils.data import default_collate, default_convert

from brain_core.distributed.collectives import gather_from_ranks
from brain_core.interception import patching


class Gap:
    """Takes the place of a batch, with a weight of 0.

    Attributes:
        stand_in: A batch to run all the same, since other ranks wait for this one's passes.
        is_filler: Whether no data is lost by it, since the rank merely has fewer batches than another.
    """

    def __init__(self, stand_in: Any = None, *, is_filler: bool = False) -> None:
        self.stand_in = stand_in
        self.is_filler = is_filler


def with_gaps(batches: Iterator[Any], loader: Any, *, in_step: bool) -> Iterator[Any]:
    """Turn each ``None`` into a gap, unless the data is all ``None``, for a step that makes its own.

    A gap without a stand-in gets this rank's latest batch, or else another rank's.

    Args:
        in_step: Whether the ranks must run equally many passes.
    """
    collates = getattr(loader, "collate_fn", default_collate) not in (default_collate, default_convert)
    latest = None
    for batch in batches:
        is_filler = type(batch) is Gap
        loaded = batch.stand_in if is_filler else batch
        if in_step and latest is None and any(gather_from_ranks(loaded is None)):
            latest = next((each for each in gather_from_ranks(loaded) if each is not None), None)
        if loaded is not None:
            latest = loaded if in_step else None
            collates = True
        yield Gap(latest, is_filler=is_filler) if is_filler or (batch is None and collates) else batch


def without_gradients() -> contextlib.AbstractContextManager[None]:
    """Have each backward pass in the block add zeros. A step that calls torch's own ``backward`` knows no weights."""

    def backward(original: Callable[..., None], tensors: Any, *args: Any, **kwargs: Any) -> None:
        for loss in [tensors] if isinstance(tensors, torch.Tensor) else tensors:
            loss.register_hook(torch.zeros_like)
        original(tensors, *args, **kwargs)

    return patching(torch.autograd, "backward", backward)
