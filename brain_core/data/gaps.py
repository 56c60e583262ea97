"""Batches that are passed over: a collator has returned ``None``, or ``fit_batch`` has."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from torch.utils.data import default_collate, default_convert

from brain_core.distributed.collectives import gather_from_ranks


class Gap:
    """Takes the place of a batch, with a weight of 0.

    Attributes:
        stand_in: A batch to run all the same, since other ranks wait for this one's passes.
    """

    def __init__(self, stand_in: Any = None) -> None:
        self.stand_in = stand_in


def with_gaps(batches: Iterator[Any], loader: Any, *, in_step: bool) -> Iterator[Any]:
    """Turn each ``None`` into a gap, unless the data is all ``None``, for a step that makes its own.

    Args:
        in_step: Whether the ranks must run equally many passes.
    """
    collates = getattr(loader, "collate_fn", default_collate) not in (default_collate, default_convert)
    latest = None
    for batch in batches:
        if in_step and latest is None and any(gather_from_ranks(batch is None)):
            latest = next((each for each in gather_from_ranks(batch) if each is not None), None)
        if batch is not None:
            latest, collates = batch if in_step else None, True
        yield Gap(latest) if batch is None and collates else batch
