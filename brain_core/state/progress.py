"""How far a run has come: in its epochs, and in the stage that is under way."""

from __future__ import annotations

import contextlib
import dataclasses
import itertools
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, Literal

from brain_core.counters import Counters
from brain_core.data.lengths import checked_length
from brain_core.distributed.mesh import Mesh
from brain_core.logs import logger
from brain_core.options import RunOptions
from brain_core.stage import Stage


@dataclasses.dataclass(slots=True)
class Position:
    """Where in which epoch a run stands.

    Attributes:
        epoch: The latest value from the epoch counter, if that was a whole number.
        last_finished: The same for the latest finished epoch.
        finished: How many of the counter's values are finished.
        remaining: The stage that the latest epoch must go on with, or ``None`` if it is finished.
    """

    epoch: int | None = None
    last_finished: int | None = None
    finished: int = 0
    remaining: Literal["train", "valid"] | None = None

    def epochs_left(self, epoch_counter: Iterable[Any]) -> Iterator[Any]:
        """Yield the counter's values, less those that are finished."""
        if isinstance(getattr(epoch_counter, "current", None), int):
            if self.epoch is not None:
                epoch_counter.current = self.epoch - (self.remaining is not None)  # type: ignore[attr-defined]
            yield from epoch_counter
            return
        finished, last = self.finished, self.last_finished
        for index, epoch in enumerate(epoch_counter):
            # Going by value as well lets a second fit, over range(3, 6), follow one over range(3).
            later = last is not None and whole_number(epoch) is not None and epoch > last
            if index >= finished or later:
                yield epoch


@dataclasses.dataclass(slots=True)
class CurrentStage:
    """The stage that is under way, or else the last one.

    Attributes:
        epoch: The epoch counter's value.
        resumed: Whether it had begun before the checkpoint.
        batch_size: That of its loader, if that has one.
        length: The number of its last batch, if that is known.
        inside_fit: Whether this is a test that a hook of a fit has asked for.
    """

    stage: Stage
    epoch: Any = None
    resumed: bool = False
    batch_size: int | None = None
    length: int | None = None
    began: float = dataclasses.field(default_factory=time.perf_counter)
    seconds: float = 0.0
    inside_fit: bool = False

    def title(self, epoch: Any) -> str:
        """The stage's name for a reader, with the epoch unless that is ``None``."""
        return self.stage.name.lower() if epoch is None else f"epoch {epoch} {self.stage.name.lower()}"


class Progress:
    """Moves a run through its epochs and stages, and counts them and their batches."""

    def __init__(self, options: RunOptions, mesh: Mesh) -> None:
        self._options, self._mesh = options, mesh
        self.counters = Counters()
        self.position = Position()
        self.current = CurrentStage(Stage.TRAIN)
        self._resume_at: str | None = None
        self._last_stage = Stage.TRAIN

    @property
    def limit_reached(self) -> bool:
        """Whether ``optimizer_step_limit`` updates have been applied."""
        limit = self._options.optimizer_step_limit
        return limit is not None and self.counters.optimizer_step >= limit

    @property
    def moment(self) -> tuple[Any, ...]:
        """Changes whenever the run moves on."""
        return self.counters.global_step, self.position.finished, self.position.remaining

    def has_finished(self, epoch_counter: Any) -> bool:
        """Whether the run is known to stand just at the end of these epochs, or at its limit of updates."""
        position = self.position
        if position.remaining is not None:
            return False
        if self.counters.optimizer_step == self._options.optimizer_step_limit:
            return True
        if isinstance(getattr(epoch_counter, "current", None), int):
            return bool(getattr(epoch_counter, "limit", None) == position.epoch)
        if not isinstance(epoch_counter, Sequence) or list(itertools.islice(position.epochs_left(epoch_counter), 1)):
            return False
        return bool(epoch_counter) and whole_number(epoch_counter[-1]) == position.epoch

    def epochs(self, epoch_counter: Iterable[Any], *, validates: bool) -> Iterator[Any]:
        """Yield each epoch that is left. ``position.remaining`` then says which stage it begins with."""
        position, options, count = self.position, self._options, 0
        self._last_stage = Stage.VALID if validates else Stage.TRAIN
        for epoch in () if self.limit_reached and position.remaining is None else position.epochs_left(epoch_counter):
            self._resume_at = position.remaining if position.epoch in (None, whole_number(epoch)) else None
            position.epoch, position.remaining = whole_number(epoch), self._resume_at or "train"
            yield epoch
            if position.remaining is not None:  # The checkpoint's run had a validation set, and this one has none.
                self._finish_epoch()
            count += 1
            if self.limit_reached or (options.debug and count >= options.debug_epochs):
                return
        if not count:
            logger.warning(
                "No epoch is left to train: the epoch counter or optimizer_step_limit is used up. With a "
                "checkpointer a finished epoch is never repeated, so to train on, count on: range(3, 6) after range(3)."
            )

    @contextlib.contextmanager
    def testing(self, *, inside_fit: bool) -> Iterator[None]:
        """Enter the test stage, and afterwards go back to any stage whose hook has asked for it."""
        before, step = self.current, self.counters.step
        self.current = CurrentStage(Stage.TEST, inside_fit=inside_fit)
        try:
            yield
        finally:
            self.current = before if inside_fit else CurrentStage(Stage.TRAIN)
            if inside_fit:
                self.counters.step = step

    def start_stage(self, stage: Stage, epoch: Any, loader: Any) -> None:
        """Begin a stage. Training that is resumed goes on counting."""
        resumed = self._resume_at == stage.name.lower()
        inside_fit = stage is Stage.TEST and self.current.inside_fit
        self.current = CurrentStage(stage, epoch, resumed, getattr(loader, "batch_size", None), inside_fit=inside_fit)
        if not (resumed and stage is Stage.TRAIN):
            self.counters.step = 0

    def measured(self, batches: Iterator[Any], loader: Any) -> Iterator[Any]:
        """Note the stage's length, and return its batches. A debug run gets only the first few."""
        length = self.current.length = checked_length(loader, self.current.stage, self._mesh)
        if not self._options.debug:
            return batches
        most = self._options.debug_batches
        self.current.length = min(length or most, most)
        return itertools.islice(batches, most)

    def count_batch(self) -> bool:
        """Advance ``step``, and return whether this batch is known to be the stage's last."""
        self.counters.step += 1
        return self.counters.step == self.current.length

    def finish_stage(self) -> None:
        """Move past the stage, so that a checkpoint from its ``on_stage_end`` resumes after it."""
        self.current.seconds = time.perf_counter() - self.current.began
        if self.current.stage is Stage.TRAIN:
            self.position.remaining = "valid"
        if self.current.stage is self._last_stage:
            self._finish_epoch()

    def leave_stage(self) -> None:
        """Called after ``on_stage_end``, which still sees the number of batches."""
        self.counters.step = 0

    def _finish_epoch(self) -> None:
        position = self.position
        position.remaining, position.last_finished = None, position.epoch
        position.finished += 1
        self.counters.epochs += 1

    def state_dict(self) -> dict[str, Any]:
        return {"counters": self.counters.state_dict(), "position": dataclasses.asdict(self.position)}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """An empty position is the start of the epoch counter."""
        self.counters.load_state_dict(state["counters"])
        self.position = Position(**state["position"])


def whole_number(epoch: Any) -> int | None:
    """The epoch as a plain int, if it is any kind of integer."""
    return int(epoch) if hasattr(epoch, "__index__") else None
