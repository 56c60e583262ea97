"""Dropping the examples with a NaN or an infinity before the pass, where such values have proved fatal.

A failed pass and a search cost several passes, and with large batches nearly every batch would need them. But
such values can be meant, as masks and missing labels are. So nothing is dropped on sight until searches have
found it at fault in several batches, and only until it is seen to go through unharmed.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from brain_core.checkpoints.finiteness import is_mask, kinds_in, widened
from brain_core.data.view import BatchView, as_tensor
from brain_core.recovery.salvage.batches import KeptBatch
from brain_core.recovery.salvage.search import Rows
from brain_core.tensors import is_dense
from brain_core.trees import expression

_PROOFS = 3
# With so many spoilt batches behind it, the next is searched again, in case some of its examples are harmless.
_AUDITS = frozenset(4**power for power in range(2, 20))
_HARMLESS = -1


class NonFiniteFilter:
    """Knows, for each field and kind of non-finite value, how many batches it has spoilt."""

    def __init__(self) -> None:
        self._spoilt: dict[tuple[str, str], int] = {}
        #: The fields that are worth a look before each pass. A run on clean data has none.
        self.watched: set[str] = set()

    def certain(self, kept: KeptBatch) -> dict[int, str]:
        """The rows that need no trial, with their causes. The batch must have been counted."""
        kept.flags = _flags(kept, self.watched)
        is_audited = any(self._spoilt.get(key) in _AUDITS for key in kept.flags)
        return {} if is_audited else self._causes(kept, least=_PROOFS)

    def suspects(self, kept: KeptBatch) -> dict[int, str]:
        """The rows with any non-finite value that is not known to be harmless, with their causes."""
        kept.flags = _flags(kept, None)
        return self._causes(kept, least=0)

    def learn(self, kept: KeptBatch) -> None:
        """Take in a batch whose remaining rows have given a finite update."""
        for key, rows in (kept.flags or {}).items():
            spoilt = self._spoilt.get(key, 0)
            is_fatal = spoilt != _HARMLESS and all(row in kept.dropped for row in rows)
            self._spoilt[key] = spoilt + 1 if is_fatal else _HARMLESS
        self._watch()

    def _causes(self, kept: KeptBatch, least: int) -> dict[int, str]:
        flagged = [(key, rows) for key, rows in (kept.flags or {}).items() if self._spoilt.get(key, 0) >= least]
        return {row: f"{field} holds {kind}" for (field, kind), rows in reversed(flagged) for row in rows}

    def _watch(self) -> None:
        self.watched = {field for (field, _), spoilt in self._spoilt.items() if spoilt > 0}

    def state_dict(self) -> dict[str, Any]:
        return {"spoilt": list(self._spoilt.items())}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._spoilt = {tuple(key): spoilt for key, spoilt in state["spoilt"]}
        self._watch()


def _flags(kept: KeptBatch, fields: set[str] | None) -> dict[tuple[str, str], Rows]:
    flags: dict[tuple[str, str], Rows] = {}
    for address, array in BatchView(kept.batch).arrays() if kept.count else ():
        name = expression("batch", address)
        if fields is not None and name not in fields:
            continue
        values = as_tensor(array).detach()
        has_rows = is_dense(values) and values.shape[:1] == (kept.count,)
        if not (has_rows and values.numel() and values.is_floating_point()):
            continue
        # A finite sum clears a row in one pass, with no temporary.
        sums = widened(values).reshape(kept.count, -1).sum(1)
        rows = sums.isfinite().logical_not_().nonzero().flatten().tolist()
        for row in rows if rows and (fields is not None or not is_mask(values)) else ():
            for kind in kinds_in(values[row]):
                flags.setdefault((name, kind), []).append(row)
    return flags
