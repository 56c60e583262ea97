"""Counting the examples in a batch of any shape, with what its loader and the stage's earlier batches have shown."""

from __future__ import annotations

import collections
import math
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence
from torch.utils.data import default_collate

from brain_core.data.loader import recent_indices
from brain_core.logs import logger
from brain_core.trees import children, is_container, is_record

# A stage's first batches are looked at closely. Later ones have the same form.
_INSPECTED = 16
_WHOLE = object()


class ExampleCounter:
    """Counts the batches of one stage.

    Args:
        warns: Whether to say, once, why a count is probably not what the user means.
    """

    def __init__(self, loader: Any = None, *, warns: bool = False) -> None:
        self._loader = loader
        self.warns = warns
        self.has_warned = False
        self.batch_size: int | None = getattr(loader, "batch_size", None)
        self._inspections = _INSPECTED
        self._usual = 0
        self._examples_at: Any = None  # The key of a list with an item for each example, once one is known.

    def count(self, batch: Any, number: int) -> int:
        """The number of examples in the batch. ``number`` is that of the stage's latest batch."""
        if self._loader is None:
            return count_examples(batch)
        if self._examples_at is not None and (items := _lists_in(batch).get(self._examples_at)):
            return len(items)
        size = leading_size(batch) or size_of_object(batch)
        if size and not self._inspections and (size <= (self.batch_size or size) or size == self._usual):
            return size
        self._inspections = max(self._inspections - 1, 0)
        return self._inspect(batch, size, number)

    def _inspect(self, batch: Any, size: int, number: int) -> int:
        # In training a batch is weighed just before it is numbered, so it may be either of these two.
        asked = {len(recent_indices(self._loader, each) or ()) for each in (number, number + 1)} - {0}
        most = self.batch_size or max(asked, default=0)
        if not asked and self.batch_size and number <= 1 and self._inspections == _INSPECTED - 1:
            asked = {self.batch_size}  # A stage's first batch is full, as a rule.
        # torch's own collator stacks the examples, so its lists hold fields.
        lists = {} if getattr(self._loader, "collate_fn", None) is default_collate else _lists_in(batch)
        for key, items in lists.items():
            # Examples of unequal lengths have no size in common, and one alone has a size that is too large.
            if could_be_examples(items, most or len(items)):
                are_ragged = _are_ragged(items) and (size in (0, len(items)) or size > (most or size))
                if are_ragged or (len(items) > 1 and len(items) in asked and size not in asked):
                    self._examples_at = key
                    return len(items)
                if most and not 0 < size <= most:
                    return len(items)
        count = self._usual = count_examples(batch, most)
        if size == 0 and count == 1 and most != 1:
            self._warn(
                f"The examples in a batch of type {type(batch).__name__} cannot be counted, so each batch counts the "
                "same in means and in accumulation. Override batch_weight to return their number."
            )
        elif count > (most or count) > 1:
            self._warn(
                f"A batch of at most {most} example(s) has {count} rows, and counts by those in means and in "
                "accumulation. If the loss is not a mean over them, override batch_weight."
            )
        return count

    def _warn(self, doubt: str) -> None:
        if self.warns and not self.has_warned:
            self.has_warned = True
            logger.warning(doubt)


def count_examples(batch: Any, batch_size: int | None = None) -> int:
    """The leading size that most of the batch's fields share, or 1 if there is none.

    A list may hold fields or examples. The fields beside it tell which, or else the loader's ``batch_size`` does.
    """
    size = leading_size(batch) or size_of_object(batch)
    if batch_size and not 0 < size <= batch_size and could_be_examples(batch, batch_size):
        return len(batch)
    return size or 1


def leading_size(value: Any) -> int:
    """The number of examples that the value's own shape suggests. Zero stands for none."""
    if isinstance(value, (list, tuple)) or type(value) is dict:
        size = 0
        for field in value.values() if type(value) is dict else value:
            shape = field.shape if type(field) is Tensor else ()
            if not shape or not shape[0] or size not in (0, shape[0]):
                break
            size = shape[0]
        else:  # The usual case, without the cost of a vote.
            return size
    if isinstance(value, PackedSequence):
        return int(value.batch_sizes[0])
    if isinstance(value, (list, tuple)):
        return len(value) if value and all(type(item) is str for item in value) else _vote(value)
    if isinstance(value, (Tensor, np.ndarray)):
        return value.shape[0] if value.ndim else 0
    if isinstance(declared := getattr(value, "batchsize", None), int):
        return declared
    return _vote(field for _, field in children(value)) if isinstance(value, Mapping) or is_record(value) else 0


def size_of_object(batch: Any) -> int:
    """The number of examples in a batch of the user's own class: what it declares, or else what its fields suggest."""
    for name in ("num_graphs", "batch_size"):
        if type(declared := getattr(batch, name, None)) is int:
            return declared
    return 0 if is_container(batch) else _vote(field for _, field in children(batch))


def _vote(fields: Iterable[Any]) -> int:
    """Each field votes for its size, and a list of like items for its length too. A tie goes to a size."""
    ballots = [(leading_size(field), len(field) if could_be_examples(field) else 0) for field in fields]
    ballots = [ballot for ballot in ballots if any(ballot)]
    sizes = [size for size, _ in ballots if size]
    votes = collections.Counter(sizes + [length for size, length in ballots if length not in (0, size)])
    size, count = votes.most_common(1)[0] if votes else (0, 0)
    return size if 2 * count > len(ballots) else 0


def could_be_examples(value: Any, most: float = math.inf) -> bool:
    """Whether this is a plain list or tuple whose items are all of one kind."""
    if type(value) not in (list, tuple) or len(value) > most:
        return False
    return len({(type(item), getattr(item, "ndim", None), getattr(item, "dtype", None)) for item in value}) == 1


def _lists_in(batch: Any) -> dict[Any, Any]:
    fields = {_WHOLE: batch, **dict(children(batch) if isinstance(batch, Mapping | list | tuple) else ())}
    return {key: field for key, field in fields.items() if type(field) in (list, tuple)}


def _are_ragged(items: Any) -> bool:
    return len(set(map(leading_size, items))) > 1
