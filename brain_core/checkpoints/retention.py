"""Which checkpoints are best, and which may be deleted."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from brain_core.checkpoints.manifest import Checkpoint

ImportanceKey = Callable[[Checkpoint], Any]
Predicate = Callable[[Checkpoint], bool]


def recency(checkpoint: Checkpoint) -> Any:
    return checkpoint.meta["unixtime"]


@dataclasses.dataclass(frozen=True)
class Ranking:
    """An order of merit: by one of the three keys, else by recency. Ties go to the newer checkpoint."""

    importance_key: ImportanceKey | None = None
    max_key: str | None = None
    min_key: str | None = None

    def __post_init__(self) -> None:
        if sum(key is not None for key in (self.importance_key, self.max_key, self.min_key)) > 1:
            raise ValueError("Give only one of importance_key, max_key and min_key.")

    @property
    def meta_key(self) -> str | None:
        return self.min_key if self.max_key is None else self.max_key

    def split(self, checkpoints: Iterable[Checkpoint]) -> tuple[list[Checkpoint], list[Checkpoint]]:
        """The checkpoints that have the key: those with a score, best first, and those with NaN or None."""
        key = self.meta_key
        scores = {
            checkpoint: (self.importance_key or recency)(checkpoint) if key is None else checkpoint.meta[key]
            for checkpoint in sorted(checkpoints, key=recency, reverse=True)
            if key is None or key in checkpoint.meta
        }
        scored = [checkpoint for checkpoint, score in scores.items() if _is_score(score)]
        scored.sort(key=scores.__getitem__, reverse=self.min_key is None)
        return scored, [checkpoint for checkpoint, score in scores.items() if not _is_score(score)]


def expendable(checkpoints: Sequence[Checkpoint], rankings: Iterable[Ranking], keep: int) -> list[Checkpoint]:
    """The checkpoints that some ranking covers and that none has among its first ``keep``."""
    covered, kept = set(), set()
    for ranking in rankings:
        scored, unscored = ranking.split(checkpoints)
        # NaN comes last but does fill a free place, so that a run with only NaN keeps something.
        covered.update(scored + unscored)
        kept.update((scored + unscored)[:keep])
    return [checkpoint for checkpoint in checkpoints if checkpoint in covered - kept]


def _is_score(value: Any) -> bool:
    if isinstance(value, tuple | list):
        return all(map(_is_score, value))
    return value is not None and bool(value == value)
