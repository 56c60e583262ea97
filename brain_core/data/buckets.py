"""Batches of examples of similar length."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Mapping

import numpy as np
import torch
from numpy.typing import NDArray
from torch.utils.data import Sampler

from brain_core.logs import logger

# A bucket reaches down to this share of its longest example. Wider ones would mix better, and pad more.
_BUCKET_WIDTH = 0.9


class BucketBatchSampler(Sampler[list[int]]):
    """Fills each batch with examples of similar length, up to a budget of seconds, tokens or any other unit.

    Every example comes once an epoch, and the number of batches never changes. The order is drawn from torch's
    global generator, so ``Brain.fit`` resumes it and splits it over ranks as it does any other.

    Args:
        lengths: The length of each example in the data set.
        budget: The most that a batch may hold on one rank, padding included: its size times its longest
            example. An example that is over the budget by itself gets a batch of its own.
        shuffle: Whether each epoch has other batches in another order. If not, the longest come first.

    Example:
        >>> list(BucketBatchSampler([1.0, 4.0, 1.5, 3.5, 1.2], budget=8, shuffle=False))
        [[1, 3], [2, 4, 0]]
    """

    def __init__(self, lengths: Iterable[float], budget: float, shuffle: bool = True) -> None:
        if isinstance(lengths, Mapping | set | frozenset):
            raise TypeError(f"lengths must be a list in the data set's order, but is a {type(lengths).__name__}.")
        sizes = np.fromiter(lengths, dtype=np.float64)
        if not 0 < budget < math.inf:
            raise ValueError(f"The budget must be a finite number above 0, but is {budget!r}.")
        if (bad := np.flatnonzero(~np.isfinite(sizes) | (sizes < 0))).size:
            raise ValueError(f"A length must be finite and at least 0, but example {bad[0]} has {sizes[bad[0]]}.")
        if over := int((sizes > budget).sum()):
            logger.warning(
                f"{over} of {len(sizes)} examples exceed the batch budget of {budget:g}, so each gets a batch of "
                f"its own. The longest is example {sizes.argmax()}, at {sizes.max():g}. Are both in the same unit?"
            )
        self._buckets = list(_buckets(sizes, budget))
        self._shuffle = shuffle

    def __len__(self) -> int:
        return sum(count for _, count in self._buckets)

    def __iter__(self) -> Iterator[list[int]]:
        generator = np.random.default_rng(int(torch.randint(2**62, ()))) if self._shuffle else None
        batches = [
            batch
            for members, count in self._buckets
            for batch in np.array_split(members if generator is None else generator.permutation(members), count)
        ]
        order = range(len(batches)) if generator is None else generator.permutation(len(batches))
        return (batches[index].tolist() for index in order)


def _buckets(lengths: NDArray[np.float64], budget: float) -> Iterator[tuple[NDArray[np.intp], int]]:
    """Yield each bucket's examples and its number of batches, from the longest examples to the shortest."""
    order = np.argsort(-lengths, kind="stable")
    ascending = -lengths[order]
    start = 0
    while start < len(order):
        longest = float(lengths[order[start]])
        # The nudge is for lengths such as 0.1, of which a budget of 0.3 should hold three.
        batch_size = max(int(budget / longest + 1e-9), 1) if longest else len(order)
        similar = int(ascending.searchsorted(-_BUCKET_WIDTH * longest, side="right")) - start
        count = math.ceil(similar / batch_size)
        # Shorter examples top the bucket up to whole batches, so that only the last bucket has small ones.
        yield order[start : start + count * batch_size], count
        start += count * batch_size
