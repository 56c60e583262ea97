"""A batch that is kept for further passes, and cutting it through the user's hook."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable, Sized
from typing import Any

from torch import Tensor

from brain_core.data.gaps import Gap
from brain_core.data.view import BatchView
from brain_core.interception import is_users
from brain_core.protocols import BrainRef
from brain_core.recovery.salvage.search import Rows
from brain_core.torch_private import version_of

#: Gives a batch's weight, and its number of examples.
Weigh = Callable[[Any], tuple[float, float]]


class Uncuttable(Exception):
    """Says why a batch cannot be cut."""


@dataclasses.dataclass(eq=False, slots=True)
class KeptBatch:
    """A batch as it was loaded, and what is to become of its examples.

    Attributes:
        number: The Brain's ``step`` for it.
        indices: Its examples' places in the data set, if the loader has told them.
        versions: Its tensors, each with its count of writes.
        rng: The random state before its first pass.
        count: Its number of examples, once that has been needed.
        dropped: The cause for each row that is left out.
        parts: The rows of each pass, if it is split.
        is_guess: Whether ``parts`` was chosen with no trial.
        flags: The rows that hold each kind of non-finite value in each field, if anything has looked.
    """

    batch: Any
    number: int
    indices: list[int] | None
    versions: list[tuple[Tensor, int]]
    rng: dict[str, Any] = dataclasses.field(default_factory=dict)
    count: int = 0
    dropped: dict[int, str] = dataclasses.field(default_factory=dict)
    parts: list[Rows] | None = None
    flags: dict[tuple[str, str], Rows] | None = None
    is_guess: bool = False

    @property
    def rows(self) -> Rows:
        """The rows that are not dropped. ``count`` must be set."""
        return [row for row in range(self.count) if row not in self.dropped]

    @property
    def is_empty(self) -> bool:
        """Whether it has lost all its examples."""
        return type(self.batch) is Gap or 0 < self.count == len(self.dropped)

    @property
    def was_written_to(self) -> bool:
        """Whether a pass has changed its tensors."""
        return any(version_of(tensor) != version for tensor, version in self.versions)

    def drop(self, causes: dict[int, str]) -> None:
        """Leave these rows out. The rest may now fit whole."""
        if causes:
            self.dropped = self.dropped | causes
            self.parts = None


class Cutter:
    """Keeps batches safe from the passes that they go through, and makes parts of them.

    On the CPU the transfer makes no copy. So a stage's first batch is copied, and if the step turns out to write to
    its batch, so is every other.
    """

    def __init__(self, brain: BrainRef, weigh: Weigh) -> None:
        self._brain = brain
        self._weigh = weigh
        self._copies = False
        self._batch_size: int | None = None
        self._first: KeptBatch | None = None
        self._loaded: Any = None  # The stage's first batch itself, until the next one comes.
        self._has_seen_a_batch = False

    def start_stage(self, batch_size: int | None) -> None:
        """Begin with a loader that has this ``batch_size``."""
        self._batch_size = batch_size
        self._first = self._loaded = None
        self._has_seen_a_batch = False

    def keep(self, batch: Any, number: int, indices: list[int] | None) -> KeptBatch:
        """Called before the batch's first pass."""
        if self._first is not None:
            self._copies = self._copies or self._first.was_written_to
            self._first = self._loaded = None
        if type(batch) is Gap:
            return KeptBatch(batch, number, None, [])
        view = BatchView(batch)
        arrays = view.arrays()
        versions = [(array, version_of(array)) for _, array in arrays if isinstance(array, Tensor)]
        kept = KeptBatch(view.shell(), number, indices, versions)
        if self._has_seen_a_batch and not self._copies and len(versions) == len(arrays):  # NumPy counts no writes.
            return kept
        self._first = kept
        self._loaded = batch
        self._has_seen_a_batch = True
        return KeptBatch(view.copy(), number, indices, [])

    def has_spared_batch(self) -> bool:
        """After the stage's first pass, whether that has neither written to the batch's tensors nor replaced any."""
        first = self._first
        if first is None or self._copies or first.was_written_to:
            return False
        now = [id(array) for _, array in BatchView(self._loaded).arrays()]
        return now == [id(tensor) for tensor, _ in first.versions]

    def count(self, kept: KeptBatch) -> int:
        """The batch's number of examples. Raise :class:`Uncuttable` if it cannot be cut along them."""
        if kept.was_written_to:
            self._copies = True
            raise Uncuttable("the step has written to the batch. From now on each is copied first")
        if not kept.count and type(kept.batch) is not Gap:
            try:
                kept.count = (
                    self._by_trying(kept) if is_users(self._brain(), "select_examples") else self._by_shape(kept)
                )
            except Exception as error:
                raise Uncuttable(f"{error}. Override select_examples(batch, indices) to cut such a batch") from error
        return kept.count

    def part(self, kept: KeptBatch, rows: Rows | None = None) -> Any:
        """A batch of these rows, or else of all that are left, that a pass may do anything to."""
        if rows is None and not kept.dropped:
            return BatchView(kept.batch).copy()
        part = self._brain().select_examples(BatchView(kept.batch).shell(), kept.rows if rows is None else rows)
        return BatchView(part).copy() if self._copies else part

    def shares(self, whole: Any, parts: list[Any], sizes: list[int]) -> list[float]:
        """What each part counts for: by ``batch_weight`` if that adds up over them, and else by its examples."""
        weights: list[float] = [self._weigh(part)[0] for part in parts]
        if not (any(weights) and math.isclose(sum(weights), self._weigh(whole)[0], rel_tol=1e-5)):
            weights = [*sizes]
        return [weight / sum(weights) for weight in weights]

    def _by_shape(self, kept: KeptBatch) -> int:
        batch = kept.batch
        weight, examples = self._weigh(kept.batch)
        count = int(examples)
        known = len(BatchView(batch).ids or kept.indices or ())
        first = self._brain().select_examples(BatchView(batch).shell(), [0])
        # If the cut leaves the weight unchanged, and that is the size of dimension 1, the examples lie along it.
        is_time_first = count > 1 < weight == self._weigh(first)[0] and any(
            array.shape[1:2] == (weight,) for _, array in BatchView(batch).arrays()
        )
        if self._batch_size == 1:  # The collator may hand on a batch that is ready.
            is_other = count > 1 and all(array.shape[1:2] == (1,) for _, array in BatchView(batch).arrays())
        else:
            is_other = count != known if known else count > (self._batch_size or count)
        if is_time_first or is_other:
            raise ValueError(f"the batch's first dimension, of size {count}, does not seem to be its examples")
        return count

    def _by_trying(self, kept: KeptBatch) -> int:
        """The user's batch may be anything. Its count is the number of indices that gives all of it back."""
        batch = kept.batch
        failure = "select_examples does not give the batch back, if asked for all its examples"
        weight, examples = self._weigh(batch)
        size = len(batch) if isinstance(batch, Sized) else 0
        shapes = [array.shape for _, array in BatchView(batch).arrays()]
        guesses = {size, int(examples), int(weight), *(length for shape in shapes for length in shape[:2])} - {1}
        for count in filter(None, [len(BatchView(batch).ids), len(kept.indices or ()), *sorted(guesses), 1]):
            try:
                whole = self._brain().select_examples(BatchView(batch).shell(), list(range(count)))
            except Exception as error:
                failure = f"select_examples has raised {error!r}"
                continue
            if [array.shape for _, array in BatchView(whole).arrays()] == shapes and self._weigh(whole) == (
                weight,
                examples,
            ):
                return count
            counts_tokens = is_users(self._brain(), "batch_weight") or weight != examples
            if counts_tokens and self._weigh(whole)[0] == weight > 1:  # It may trim padding.
                return count
        raise ValueError(failure)
