"""How far a run has come: in its epochs, and in the stage that is under way."""

from __future__ import annotations

import contextlib
import dataclasses
import itertools
import math
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, Literal

from brain_core.counters import Counters
from brain_core.data.batches import count_examples
from brain_core.data.counting import Counting
from brain_core.data.gaps import with_gaps
from brain_core.data.lengths import checked_length, is_stream, runs_in_step
from brain_core.distributed.collectives import gather_from_ranks
from brain_core.distributed.mesh import Mesh
from brain_core.logs import logger
from brain_core.options import RunOptions
from brain_core.stage import Stage
from brain_core.state.plan import Plan


@dataclasses.dataclass(slots=True)
class Position:
    """Where in which epoch a run stands.

    Attributes:
        epoch: The latest value from the epoch counter, if that was a whole number.
        last_finished: The same for the latest finished epoch.
        finished: How many of the counter's values are finished.
        remaining: The stage that the latest epoch must go on with, or ``None`` if it is finished.
        validated_at: The step of the last validation inside an epoch.
        stopped: Why the run has been stopped for good, if it has.
    """

    epoch: int | None = None
    last_finished: int | None = None
    finished: int = 0
    remaining: Literal["train", "valid"] | None = None
    validated_at: int = 0
    stopped: str | None = None

    @property
    def counter_value(self) -> int | None:
        """The ``current`` of an epoch counter that goes on from here."""
        return None if self.epoch is None else self.epoch - (self.remaining is not None)

    def epochs_left(self, epoch_counter: Iterable[Any]) -> Iterator[Any]:
        """Yield the counter's values, less those that are finished."""
        if is_counter(epoch_counter):
            if self.epoch is not None:
                epoch_counter.current = self.counter_value  # type: ignore[attr-defined]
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
        count: Gives the number of examples in one of its batches.
        batch_size: That of its loader, if that has one.
        length: Its number of batches, if the loader says.
        last: The number of its last batch, if that can be relied on.
        inside_fit: Whether it has interrupted another stage of a fit.
        passed_over: How many of its batches were.
        is_inner: Whether it belongs to a fit that a hook has called.
    """

    stage: Stage
    epoch: Any = None
    resumed: bool = False
    count: Callable[[Any], int] = count_examples
    batch_size: int | None = None
    length: int | None = None
    last: int | None = None
    began: float = dataclasses.field(default_factory=time.perf_counter)
    seconds: float = 0.0
    inside_fit: bool = False
    passed_over: int = 0
    is_inner: bool = False

    def title(self, epoch: Any) -> str:
        """The stage's name for a reader, with the epoch unless that is ``None``."""
        name = self.stage.name.lower() if epoch is None else f"epoch {epoch} {self.stage.name.lower()}"
        return f"inner fit, {name}" if self.is_inner else name


class Progress:
    """Moves a run through its epochs and stages, and counts them and their batches.

    Args:
        doubt: Is told why the count of a batch's examples may be wrong.

    Attributes:
        plan: The epochs and the training data of the fit, from before its first hook.
        wish: The first step that this rank has asked not to be made, and why, until the ranks have agreed on it.
        is_under_way: Whether a fit has gone to its place in the run.
        is_starting_inner_fit: Whether the ``on_fit_start`` of a fit inside a hook is running.
    """

    def __init__(self, options: RunOptions, mesh: Mesh, doubt: Callable[[str], None]) -> None:
        self._options, self._mesh, self._doubt = options, mesh, doubt
        self.counters = Counters()
        self.position = Position()
        self.current = CurrentStage(Stage.TRAIN)
        self.plan = Plan(None, None, options)
        self.wish: tuple[int, str] | None = None
        self.is_under_way = self.is_starting_inner_fit = False
        self._promised: int | None = None
        self._resume_at: str | None = None
        self._peeked: Iterator[Any] | None = None
        self._last_stage = Stage.TRAIN
        # What a checkpoint gets in the place of the present values: the counts of the stage that is interrupted,
        # and the outer fit's position and number of steps.
        self._paused: dict[str, int] | None = None
        self._outer: tuple[Position, int] | None = None

    @property
    def has_ended(self) -> bool:
        """Whether no more updates are to be made."""
        return self.position.stopped is not None or self.limit_reached

    @property
    def is_paused(self) -> bool:
        """Whether a stage has been interrupted by another."""
        return self._paused is not None

    @property
    def is_nested(self) -> bool:
        """Whether a fit that a hook has called is running. ``position`` and ``plan`` are then its own."""
        return self._outer is not None

    @property
    def outer_position(self) -> Position:
        """That of the run itself."""
        return self.position if self._outer is None else self._outer[0]

    @property
    def is_validation_due(self) -> bool:
        """Whether the last step asks for a validation, other than the one at its epoch's end."""
        interval, step = self._options.valid_interval_steps, self.counters.own_steps
        if not interval or step % interval or step == self.position.validated_at or not self.counters.step:
            return False
        if self.is_nested:
            return False
        return self._last_stage is Stage.VALID and not (self.has_ended or self.counters.step == self.current.last)

    def total_steps(self) -> int:
        """The run's number of updates, for a schedule that is being built."""
        self._promised = self.plan.total_steps()
        return self._promised

    def ask_to_stop(self, reason: str) -> None:
        """End the run after this window."""
        self.wish = self.wish or (self.counters.global_step + 1, reason)
        if self._mesh.ranks == 1 and self.is_under_way:
            self.agree_on_stop()

    def agree_on_stop(self) -> None:
        """Stop if any rank has asked to. Every rank must call this."""
        wishes, self.wish = gather_from_ranks(self.wish), None
        if any(wishes) and self.position.stopped is None:
            self.position.stopped = min(filter(None, wishes))[1]
            logger.info(f"Training stops after step {self.counters.global_step}: {self.position.stopped}.")

    @property
    def limit_reached(self) -> bool:
        """Whether ``optimizer_step_limit`` updates have been applied."""
        limit = self._options.optimizer_step_limit
        return limit is not None and self.counters.optimizer_step >= limit

    @property
    def moment(self) -> tuple[Any, ...]:
        """Changes whenever the run moves on."""
        return self.counters.global_step, dataclasses.astuple(self.position), getattr(self.plan.epochs, "limit", None)

    def has_nothing_left(self, epoch_counter: Any) -> bool:
        """Whether :meth:`epochs` will yield none. An iterator is read up to the first that is left."""
        position = self.position
        if self.has_ended and position.remaining is None:
            return True
        if is_counter(epoch_counter):
            current: Any = epoch_counter.current if position.epoch is None else position.counter_value
            return bool(current >= getattr(epoch_counter, "limit", math.inf))
        left = position.epochs_left(epoch_counter)
        first = list(itertools.islice(left, 1))
        self._peeked = itertools.chain(first, left) if first else None
        return not first

    def epochs(self, epoch_counter: Iterable[Any], *, validates: bool) -> Iterator[Any]:
        """Yield each epoch that is left. ``position.remaining`` then says which stage it begins with."""
        position, options, count = self.position, self._options, 0
        left = self._peeked or position.epochs_left(epoch_counter)
        self._peeked = None
        self._last_stage = Stage.VALID if validates else Stage.TRAIN
        if options.valid_interval_steps and not (validates or self.is_nested):
            logger.warning("valid_interval_steps is set, but fit has no valid_set, so nothing is validated.")
        if position.stopped is not None and position.remaining is None:
            logger.warning(
                f"Nothing is trained, since this run was stopped at step {self.counters.global_step}: "
                f"{position.stopped}. To train on, start a run in another output folder from its weights."
            )
            return
        for epoch in () if self.limit_reached and position.remaining is None else left:
            self._resume_at = position.remaining if position.epoch in (None, whole_number(epoch)) else None
            position.epoch, position.remaining = whole_number(epoch), self._resume_at or "train"
            if not count and position.remaining == "train":
                self._check_promise(epoch)
            yield epoch
            if position.remaining is not None:  # The checkpoint's run had a validation set, and this one has none.
                self._finish_epoch()
            count += 1
            if self.has_ended or count == options.most_epochs:
                return
        if not count:
            logger.warning(
                "No epoch is left to train: the epoch counter or optimizer_step_limit is used up. To train on, raise "
                "it. To start afresh, use another folder."
            )

    @contextlib.contextmanager
    def interlude(self, stage: Stage, *, inside_fit: bool) -> Iterator[None]:
        """Enter a stage out of turn, and afterwards go back to any that it has interrupted."""
        before, outer = self.current, self._paused
        counts = {"step": self.counters.step, "step_shift": self.counters.step_shift}
        self.current = CurrentStage(stage, inside_fit=inside_fit)
        self._paused = counts if inside_fit and outer is None else outer
        try:
            yield
        finally:
            self.current, self._paused = before if inside_fit else CurrentStage(Stage.TRAIN), outer
            if inside_fit:
                self.counters.load_state_dict(counts)

    @contextlib.contextmanager
    def nested(self, plan: Plan) -> Iterator[None]:
        """Move through the epochs of a fit that a hook has called, and then go back. If it stops, so does the run."""
        position, own_steps = self.position, self.counters.own_steps
        if self._promised is not None:
            logger.warning(
                f"TotalSteps counts the {self._promised} updates of the outer fit alone, but those of a fit inside a "
                "hook move an optimizer's schedule too. If both fits step one optimizer, give its schedule a number."
            )
            self._promised = None
        kept = self.plan, self._outer, self._resume_at, self._last_stage
        with self.interlude(Stage.TRAIN, inside_fit=True):
            self._outer = self._outer or (position, own_steps)
            self.position, self.plan, self.is_starting_inner_fit = Position(), plan, True
            try:
                yield
            finally:
                position.stopped = position.stopped or self.position.stopped
                self.position, self.is_starting_inner_fit = position, False
                self.plan, self._outer, self._resume_at, self._last_stage = kept
                self.counters.inner_steps = self.counters.global_step - own_steps

    def start_stage(self, stage: Stage, epoch: Any, loader: Any) -> None:
        """Begin a stage. Training that is resumed goes on counting."""
        resumed, counters = self._resume_at == stage.name.lower(), self.counters
        count = Counting(loader, lambda: counters.step, self._doubt)
        batch_size = getattr(loader, "batch_size", None)
        self.current = CurrentStage(stage, epoch, resumed, count, batch_size, inside_fit=self.is_paused)
        self.current.is_inner = self.is_nested
        if not (resumed and stage is Stage.TRAIN):
            counters.step = counters.step_shift = 0

    def measured(self, batches: Iterator[Any], loader: Any) -> Iterator[Any]:
        """Note the stage's length, and return its batches. A debug run gets only the first few."""
        current = self.current
        current.length = checked_length(loader, current.stage, self._mesh)
        # Each worker of a stream ends on a short batch of its own, which the stream's length leaves out.
        current.last = None if is_stream(loader) and getattr(loader, "num_workers", 0) > 1 else current.length
        batches = with_gaps(batches, loader, self.counters, in_step=runs_in_step(loader, current.stage, self._mesh))
        if (most := self._options.most_batches) is None:
            return batches
        current.length = current.last = min(current.length or most, most)
        return itertools.islice(batches, most)

    def count_batch(self) -> bool:
        """Advance ``step``, and return whether this batch is known to be the stage's last."""
        self.counters.step += 1
        return self.counters.step == self.current.last

    def finish_stage(self) -> None:
        """Move past the stage, so that a checkpoint from its ``on_stage_end`` resumes after it."""
        current, position, step = self.current, self.position, self.counters.own_steps
        current.seconds = time.perf_counter() - current.began
        if current.stage is Stage.TRAIN:
            position.remaining = "valid"
        if current.stage is Stage.VALID and current.inside_fit:
            position.validated_at = step
        elif current.stage is self._last_stage or (current.stage is Stage.TRAIN and 0 < step == position.validated_at):
            self._finish_epoch()

    def leave_stage(self) -> None:
        """Called after ``on_stage_end``, which still sees the number of batches."""
        self.counters.step = self.counters.step_shift = 0

    def _check_promise(self, epoch: Any) -> None:
        end = self.counters.optimizer_step + (self.plan.steps_left(self.counters, epoch) or 0)
        if self._promised is not None and end > self._promised:
            logger.warning(
                f"The schedule was built for TotalSteps of {self._promised}, but this fit goes on to update {end}, "
                "where its rate may be zero. Give a new Brain all the run's epochs, as in range(6) for range(3, 6): "
                "it resumes, so the finished ones are not repeated."
            )

    def _finish_epoch(self) -> None:
        position = self.position
        position.remaining, position.last_finished = None, position.epoch
        position.finished += 1
        self.counters.epochs += not self.is_nested

    def state_dict(self) -> dict[str, Any]:
        counts = self.counters.state_dict() | (self._paused or {})
        if self._outer is not None:
            counts["inner_steps"] = self.counters.global_step - self._outer[1]
        return {"counters": counts, "position": dataclasses.asdict(self.outer_position)}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """An empty position is the start of the epoch counter."""
        self.counters.load_state_dict(state["counters"])
        self.position = Position(**state["position"])


def is_counter(epochs: Any) -> bool:
    """Whether the epochs come from an object that keeps its own place, as ``EpochCounter`` does."""
    return isinstance(getattr(epochs, "current", None), int) and isinstance(epochs, Iterable)


def whole_number(epoch: Any) -> int | None:
    """The epoch as a plain int, if it is any kind of integer."""
    return int(epoch) if hasattr(epoch, "__index__") else None
