"""Counting a stage's batches by their examples, with what its loader and its earlier batches have shown."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

from torch.utils.data import default_collate

from brain_core.data.batches import could_be_examples, count_examples, leading_size, size_of_object
from brain_core.data.loader import recent_indices
from brain_core.trees import children

# A stage's first batches are looked at closely. Later ones have the same form.
_INSPECTED = 16
_WHOLE = object()


class Counting:
    """Counts the batches of one stage.

    Args:
        number: Returns that of the latest batch.
        doubt: Is told why a count is probably not what the user means.
    """

    def __init__(self, loader: Any, number: Callable[[], int], doubt: Callable[[str], None]) -> None:
        self._loader, self._number, self._doubt = loader, number, doubt
        self._batch_size: int | None = getattr(loader, "batch_size", None)
        self._inspections, self._usual = _INSPECTED, 0
        self._examples_at: Any = None  # The key of a list with an item for each example, once one is known.

    def __call__(self, batch: Any) -> int:
        if self._examples_at is not None and (items := _lists_in(batch).get(self._examples_at)):
            return len(items)
        size = leading_size(batch) or size_of_object(batch)
        if size and not self._inspections and (size <= (self._batch_size or size) or size == self._usual):
            return size
        self._inspections = max(self._inspections - 1, 0)
        return self._inspect(batch, size)

    def _inspect(self, batch: Any, size: int) -> int:
        # In training a batch is weighed just before it is numbered, so it may be either of these two.
        number = self._number()
        asked = {len(recent_indices(self._loader, each) or ()) for each in (number, number + 1)} - {0}
        most = self._batch_size or max(asked, default=0)
        if not asked and self._batch_size and number <= 1 and self._inspections == _INSPECTED - 1:
            asked = {self._batch_size}  # A stage's first batch is full, as a rule.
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
            self._doubt(
                f"The examples in a batch of type {type(batch).__name__} cannot be counted, so each batch counts the "
                "same in means and in accumulation. Override batch_weight to return their number."
            )
        elif count > (most or count) > 1:
            self._doubt(
                f"A batch of at most {most} example(s) has {count} rows, and counts by those in means and in "
                "accumulation. If the loss is not a mean over them, override batch_weight."
            )
        return count


def _lists_in(batch: Any) -> dict[Any, Any]:
    fields = {_WHOLE: batch, **dict(children(batch) if isinstance(batch, Mapping | list | tuple) else ())}
    return {key: field for key, field in fields.items() if type(field) in (list, tuple)}


def _are_ragged(items: Any) -> bool:
    return len(set(map(leading_size, items))) > 1
