"""Which checkpoints are best, and which may be deleted."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from brain_core.checkpoints.manifest import Checkpoint
from brain_core.checkpoints.store import Store
from brain_core.logs import logger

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


@dataclasses.dataclass(frozen=True)
class Rule:
    """Of the checkpoints that pass ``predicate``, the best ``keep`` by each ranking stay."""

    rankings: Sequence[Ranking]
    keep: int
    predicate: Predicate | None

    @classmethod
    def of(
        cls,
        num_to_keep: int,
        importance_keys: Iterable[ImportanceKey] | None,
        max_keys: Iterable[str] | None,
        min_keys: Iterable[str] | None,
        predicate: Predicate | None,
    ) -> Rule:
        if num_to_keep < 0:
            raise ValueError(f"num_to_keep must not be negative, but is {num_to_keep}.")
        for keys in (max_keys, min_keys):
            if isinstance(keys, str):
                raise ValueError(f"max_keys and min_keys are lists of keys: write [{keys!r}].")
        rankings = [
            *(Ranking(importance_key=key) for key in importance_keys or ()),
            *(Ranking(max_key=key) for key in max_keys or ()),
            *(Ranking(min_key=key) for key in min_keys or ()),
        ]
        return cls(rankings, num_to_keep, predicate)

    def apply(self, checkpoints: Iterable[Checkpoint]) -> tuple[list[Checkpoint], list[Checkpoint]]:
        """The checkpoints that it compares, and those of them that may go."""
        rivals = list(filter(self.predicate, checkpoints))
        for key in (ranking.meta_key for ranking in self.rankings):
            if key is not None and rivals and not any(key in each.meta for each in rivals):
                logger.warning("No checkpoint has %r in its meta, so none is kept for being best at it.", key)
        return rivals, expendable(rivals, self.rankings, self.keep)


@dataclasses.dataclass(frozen=True)
class Cull:
    """The checkpoints that are to go, provided that the ``rivals`` among which they were chosen are intact.

    Attributes:
        fallback: The one of them that is only to go out of sight.
    """

    store: Store
    doomed: Sequence[Checkpoint]
    rivals: Sequence[Checkpoint]
    fallback: Checkpoint | None = None

    def carry_out(self, verbosity: int) -> bool:
        """Return false, and delete nothing, if one is damaged: it must neither take a good one's place nor go."""
        if self.rivals and not self.store.are_intact(self.rivals):
            return False
        for checkpoint in self.doomed:
            try:
                (self.store.keep_as_fallback if checkpoint is self.fallback else self.store.remove)(checkpoint.path)
            except OSError as error:
                logger.warning("Cannot delete checkpoint %s: %s", checkpoint.path, error)
            else:
                logger.log(verbosity, "Deleted checkpoint %s", checkpoint.path)
        return True


def expendable(checkpoints: Sequence[Checkpoint], rankings: Iterable[Ranking], keep: int) -> list[Checkpoint]:
    """The checkpoints that some ranking covers and that none has among its first ``keep``."""
    covered = set()
    kept = set()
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
