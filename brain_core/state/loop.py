"""Where the loop stands: a stack of frames, one for each stage that is under way."""

from __future__ import annotations

import contextlib
import dataclasses
import itertools
import json
import math
import time
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, Literal

from torch import Tensor

from brain_core.counters import Counters
from brain_core.data.feed import Feed, batches_of
from brain_core.data.gaps import with_gaps
from brain_core.data.lengths import checked_length, is_stream, kept_in_step, runs_in_step
from brain_core.data.sizes import ExampleCounter
from brain_core.distributed.collectives import gather_from_ranks
from brain_core.distributed.mesh import Mesh
from brain_core.logs import logger
from brain_core.options import RunOptions
from brain_core.stage import Stage
from brain_core.state.accumulators import Accumulators
from brain_core.state.means import RunningMetrics
from brain_core.state.plan import Plan


@dataclasses.dataclass(slots=True)
class Position:
    """Where in which epoch a run stands.

    Attributes:
        epoch: The latest value from the epoch counter, if that was a whole number.
        last_finished: The value of ``epoch`` in the latest finished epoch.
        finished: How many of the counter's values are finished.
        remaining: The stage that the latest epoch must go on with, or ``None`` if it is finished.
        validated_at: The step of the last validation inside an epoch.
        stopped: Why the run has been stopped for good, if it has.
        is_unvalidated: Whether ``valid_interval_epochs`` has let the latest epoch finish without its validation.
    """

    epoch: int | None = None
    last_finished: int | None = None
    finished: int = 0
    remaining: Literal["train", "valid"] | None = None
    validated_at: int = 0
    stopped: str | None = None
    is_unvalidated: bool = False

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
        finished = self.finished
        last = self.last_finished
        for index, epoch in enumerate(epoch_counter):
            # Going by value as well lets a second fit, over range(3, 6), follow one over range(3).
            later = last is not None and whole_number(epoch) is not None and epoch > last
            if index >= finished or later:
                yield epoch


@dataclasses.dataclass(eq=False, slots=True)
class FitState:
    """One call of ``fit``: the run's own, or one inside a hook.

    Attributes:
        feed: The training data, from when the fit has reached its resume position until it ends.
        last_stage: The stage that ends each of its epochs.
        resume_at: The stage of this epoch that had begun before the checkpoint, if any had.
        outer_steps: For a fit inside a hook, the run's own steps so far. Otherwise ``None``.
        valid_names: The names of its validation sets, if they have any.
        validations: The step, the epoch and the metrics of each validation so far.
    """

    plan: Plan
    metrics: RunningMetrics
    position: Position = dataclasses.field(default_factory=Position)
    feed: Feed | None = None
    last_stage: Stage = Stage.TRAIN
    resume_at: str | None = None
    outer_steps: int | None = None
    valid_names: list[str] = dataclasses.field(default_factory=list)
    validations: list[dict[str, Any]] = dataclasses.field(default_factory=list)


@dataclasses.dataclass(eq=False, slots=True)
class Frame:
    """A stage that is under way. The stages of one fit take turns in one frame.

    Attributes:
        interrupts_fit: Whether it has interrupted a stage of a fit.
        is_rerun: Whether it reruns a window as a dry run.
        data_name: The name of the validation or test set that is running, if it has one.
        resumed: Whether the stage had begun before the checkpoint.
        step: Its batches so far, the current one included.
        step_shift: What a hook has added to the Brain's ``step``. The loop's own count does not change.
        length: Its number of batches, if the loader says.
        last: The number of its last batch, if that can be relied on.
        passed_over: How many of its batches were ``None``, or only kept this rank in step.
        fillers: How many of the ``passed_over`` batches only kept this rank in step, and so lost no data.
        logged: The name, value and weight of each ``log`` call, pending until the batch is known to count.
        weight: What a logged value counts for, unless it is given a weight.
        figures: The stage's metrics so far, by their own names. They have a ``loss`` once its batches have ended.
        hook_rng: The random state before ``on_stage_start``, for a resume that calls that hook again.
        inner_fit_rngs: The random state after each fit that ``on_stage_start`` has called, since a resume skips them.
        resume_rng: The random state that a checkpoint from inside a validation goes on with.
        rng_before_stand_in: Likewise, for a checkpoint from a hook that runs on a stand-in batch.
    """

    fit: FitState
    stage: Stage = Stage.TRAIN
    interrupts_fit: bool = False
    is_rerun: bool = False
    epoch: Any = None
    data_name: str | None = None
    resumed: bool = False
    step: int = 0
    step_shift: int = 0
    length: int | None = None
    last: int | None = None
    passed_over: int = 0
    fillers: int = 0
    counter: ExampleCounter = dataclasses.field(default_factory=ExampleCounter)
    began: float = dataclasses.field(default_factory=time.perf_counter)
    seconds: float = 0.0
    logged: list[tuple[str, float | Tensor, float]] = dataclasses.field(default_factory=list)
    weight: float = 1.0
    figures: dict[str, float] = dataclasses.field(default_factory=dict)
    hook_rng: dict[str, Any] | None = None
    inner_fit_rngs: list[dict[str, Any]] = dataclasses.field(default_factory=list)
    resume_rng: dict[str, Any] | None = None
    rng_before_stand_in: dict[str, Any] | None = None

    @property
    def is_on_further_set(self) -> bool:
        """Whether the batches are those of a validation set other than the first."""
        return self.stage is Stage.VALID and self.data_name in self.fit.valid_names[1:]

    def count_examples(self, batch: Any) -> int:
        """The number of examples in one of the stage's batches."""
        return self.counter.count(batch, self.step)

    @contextlib.contextmanager
    def ignoring_logs(self) -> Iterator[None]:
        """Drop what is logged inside the block, and what is added to metric objects."""
        count = len(self.logged)
        try:
            with self.fit.metrics.accumulators.undone():
                yield
        finally:
            del self.logged[count:]

    def title(self, epoch: Any) -> str:
        """The stage's name for a reader, with the epoch unless that is ``None``."""
        name = self.stage.name.lower() if epoch is None else f"epoch {epoch} {self.stage.name.lower()}"
        if self.data_name is not None and (self.stage is Stage.TEST or "loss" not in self.figures):
            name += f" {self.data_name}"
        return name if self.fit.outer_steps is None else f"inner fit, {name}"


class LoopState:
    """Moves a run through its epochs and stages, and counts them and their batches.

    The bottom frame is the run's own, and is the only one that a checkpoint holds. Whatever interrupts it pushes
    another: a validation inside an epoch, a test, a prediction, a rerun, or a fit inside a hook.

    Attributes:
        frame: The top of the stack.
        bottom: The run's own frame.
        run: The run's own fit, which is that of the bottom frame.
        stop_request: This rank's request, until the ranks agree on it: the first step not to run, and the reason.
        warns_of_counts: Whether a doubtful count of examples is still worth a warning.
    """

    def __init__(self, options: RunOptions, mesh: Mesh) -> None:
        self._options = options
        self._mesh = mesh
        self.counters = Counters()
        self.run = self.new_fit(Plan(None, None, options))
        self.frame = self.bottom = Frame(self.run)
        self.frames = [self.bottom]
        self.stop_request: tuple[int, str] | None = None
        self.warns_of_counts = True
        self._promised_steps: int | None = None
        self._peeked_epochs: Iterator[Any] | None = None

    # Where the loop stands

    @property
    def position(self) -> Position:
        """The position of the innermost fit."""
        return self.frame.fit.position

    @property
    def is_fitting(self) -> bool:
        """Whether the outermost fit has reached its resume position, and has not ended."""
        return self.run.feed is not None

    @property
    def is_nested(self) -> bool:
        """Whether a fit that a hook has called is running."""
        return self.frame.fit is not self.run

    @property
    def is_in_turn(self) -> bool:
        """Whether the stage is the training of one of the run's epochs, or the validation that follows it."""
        return self.frame is self.bottom

    @property
    def has_ended(self) -> bool:
        """Whether no more updates are to be made."""
        has_limit = self._options.optimizer_step_limit is not None
        return self.frame.fit.position.stopped is not None or (has_limit and self.limit_reached)

    @property
    def is_last_epoch(self) -> bool:
        """Whether the run's own fit is known to train no epoch after this one."""
        return not self.is_nested and (self.has_ended or self.run.plan.epochs_after(self.frame.epoch) == 0)

    @property
    def limit_reached(self) -> bool:
        """Whether ``optimizer_step_limit`` updates have been applied."""
        limit = self._options.optimizer_step_limit
        return limit is not None and self.counters.optimizer_step >= limit

    @property
    def is_validation_due(self) -> bool:
        """Whether the last step asks for a validation, other than the one at its epoch's end."""
        if not (interval := self._options.valid_interval_steps) or self.is_nested:
            return False
        frame = self.frame
        step = self.counters.own_steps
        if step % interval or step == self.position.validated_at or not frame.step:
            return False
        return self.run.last_stage is Stage.VALID and not (self.has_ended or frame.step == frame.last)

    @property
    def moment(self) -> tuple[Any, ...]:
        """A value that changes whenever the run moves on."""
        limit = getattr(self.frame.fit.plan.epochs, "limit", None)
        return self.counters.global_step, dataclasses.astuple(self.position), limit

    # The stack

    @contextlib.contextmanager
    def push(self, frame: Frame) -> Iterator[Frame]:
        """Have the frame on top inside the block. The one that it interrupts is left as it is."""
        self.frames.append(frame)
        self.frame = frame
        try:
            yield frame
        finally:
            self.frames.remove(frame)  # A prediction that its reader has dropped may end late.
            self.frame = self.frames[-1]

    def interrupting(self, stage: Stage) -> contextlib.AbstractContextManager[Frame]:
        """Push a frame for a validation or a test outside the usual order of stages."""
        return self.push(Frame(self.frame.fit, stage, interrupts_fit=self.is_fitting))

    def new_fit(self, plan: Plan) -> FitState:
        """The state of a fit before its first epoch."""
        return FitState(plan, RunningMetrics(Accumulators(self._mesh)))

    @contextlib.contextmanager
    def nested_fit(self, plan: Plan) -> Iterator[FitState]:
        """Push a frame for a fit that a hook has called. If that fit stops, so does the run."""
        if self._promised_steps is not None:
            logger.warning(
                f"TotalSteps counts the {self._promised_steps} updates of the outer fit alone, but those of a fit "
                "inside a hook move an optimizer's schedule too. If both fits step one optimizer, give its schedule a "
                "number."
            )
            self._promised_steps = None
        outer = self.frame.fit
        inner = self.new_fit(plan)
        inner.outer_steps = self.counters.own_steps if outer.outer_steps is None else outer.outer_steps
        try:
            with self.push(Frame(inner, interrupts_fit=True)):
                yield inner
        finally:
            outer.position.stopped = outer.position.stopped or inner.position.stopped
            self.counters.inner_steps = self.counters.global_step - inner.outer_steps

    # Epochs

    def total_steps(self) -> int:
        """The fit's number of updates, for a schedule that is being built."""
        self._promised_steps = self.frame.fit.plan.total_steps()
        return self._promised_steps

    def steps_left(self, epoch: Any) -> int | None:
        """The fit's updates that are still to come in that epoch's training and later, if they are known."""
        return self.frame.fit.plan.steps_left(epoch, self.frame.step, self.counters.optimizer_step)

    def has_nothing_left(self, epoch_counter: Any) -> bool:
        """Whether :meth:`epochs` will yield nothing. An iterator is read up to the first epoch that is left."""
        position = self.position
        if self.has_ended and position.remaining is None:
            return True
        if is_counter(epoch_counter):
            current: Any = epoch_counter.current if position.epoch is None else position.counter_value
            return bool(current >= getattr(epoch_counter, "limit", math.inf))
        left = position.epochs_left(epoch_counter)
        first = list(itertools.islice(left, 1))
        self._peeked_epochs = itertools.chain(first, left) if first else None
        return not first

    def epochs(self, epoch_counter: Iterable[Any], *, validates: bool) -> Iterator[Any]:
        """Yield each epoch that is left. ``position.remaining`` then says which stage it begins with."""
        fit = self.frame.fit
        position = self.position
        left = self._peeked_epochs or position.epochs_left(epoch_counter)
        self._peeked_epochs = None
        fit.last_stage = Stage.VALID if validates else Stage.TRAIN
        if self._options.valid_interval_steps and not (validates or self.is_nested):
            logger.warning("valid_interval_steps is set, but fit has no valid_set, so nothing is validated.")
        if validates and position.is_unvalidated and self.has_ended:
            yield from self._closing_epoch()
            return
        if position.stopped is not None and position.remaining is None:
            logger.warning(
                f"Nothing is trained, since this run was stopped at step {self.counters.global_step}: "
                f"{position.stopped}. To train on, start a run in another output folder from its weights."
            )
            return
        count = 0
        for epoch in () if self.limit_reached and position.remaining is None else left:
            fit.resume_at = position.remaining if position.epoch in (None, whole_number(epoch)) else None
            position.epoch = whole_number(epoch)
            position.is_unvalidated = False
            position.remaining = "valid" if fit.resume_at == "valid" else "train"
            if not count and position.remaining == "train":
                self._check_promised_steps(epoch)
            yield epoch
            if position.remaining is not None:  # The checkpoint's run had a validation set, and this one has none.
                self._finish_epoch()
            count += 1
            if self.has_ended or count == self._options.most_epochs:
                break
        if validates and position.is_unvalidated:
            yield from self._closing_epoch()
        elif not count:
            logger.warning(
                "No epoch is left to train: the epoch counter or optimizer_step_limit is used up. To train on, raise "
                "it. To start afresh, use another folder, and another remote if the run has one."
            )

    def _closing_epoch(self) -> Iterator[Any]:
        """Open the latest epoch again for its validation, since it has turned out to be the last."""
        position = self.position
        position.is_unvalidated = False
        position.remaining = "valid"
        position.finished -= 1
        self.counters.epochs -= not self.is_nested
        self.frame.fit.resume_at = None
        yield self.frame.epoch if position.epoch is None else position.epoch

    def _validates_this_epoch(self) -> bool:
        options = self._options
        epochs = options.valid_interval_epochs
        steps = options.valid_interval_steps
        is_due = epochs and (self.position.finished + 1) % epochs == 0
        is_due_by_steps = steps and not self.is_nested and self.counters.own_steps % steps == 0
        return bool(is_due or is_due_by_steps or options.debug or self.is_last_epoch)

    def ask_to_stop(self, reason: str) -> None:
        """End the run after this window. A rerun may have other weights, so it cannot ask."""
        if self.frame.is_rerun:
            return
        self.stop_request = self.stop_request or (self.counters.global_step + 1, reason)
        if self._mesh.ranks == 1 and self.is_fitting:
            self.agree_on_stop()

    def agree_on_stop(self) -> None:
        """Stop if any rank has asked to. Every rank must call this."""
        requests = gather_from_ranks(self.stop_request)
        self.stop_request = None
        if any(requests) and self.position.stopped is None:
            self.position.stopped = min(filter(None, requests))[1]
            logger.info(f"Training stops after step {self.counters.global_step}: {self.position.stopped}.")

    # Stages

    def start_stage(self, stage: Stage, epoch: Any, loader: Any, name: str | None = None) -> None:
        """Begin a stage in the top frame. Training that is resumed goes on counting its batches."""
        frame = self.frame
        frame.stage = stage
        frame.epoch = epoch
        frame.resumed = frame.fit.resume_at == stage.name.lower()
        frame.figures = {}
        frame.passed_over = frame.fillers = 0
        frame.began = time.perf_counter()
        self.start_data(name, loader)

    def start_data(self, name: str | None, loader: Any) -> None:
        """Have the stage go on with this set."""
        frame = self.frame
        self.warns_of_counts &= not frame.counter.has_warned
        frame.data_name = name
        frame.counter = ExampleCounter(loader, warns=self.warns_of_counts)
        frame.length = frame.last = None
        if not (frame.resumed and frame.stage is Stage.TRAIN):
            frame.step = frame.step_shift = 0

    def evaluation_batches(self, loader: Any, *, in_step: bool = True) -> Iterator[Any]:
        """The batches of a stage other than training. With ``in_step``, ranks that run in lockstep get equally many."""
        stage = self.frame.stage
        position = self.position
        has_validated = position.finished > 0 or position.validated_at > 0
        batches = batches_of(loader, used_before=stage is Stage.VALID and has_validated)
        return self.measured(kept_in_step(batches, loader, stage, self._mesh) if in_step else batches, loader)

    def measured(self, batches: Iterator[Any], loader: Any) -> Iterator[Any]:
        """Note the stage's length, and return its batches. A debug run gets only the first few."""
        frame = self.frame
        frame.length = checked_length(loader, frame.stage, self._mesh)
        # Each worker of a stream ends on a short batch of its own, which the stream's length leaves out.
        frame.last = None if is_stream(loader) and getattr(loader, "num_workers", 0) > 1 else frame.length
        batches = with_gaps(batches, loader, self.counters, in_step=runs_in_step(loader, frame.stage, self._mesh))
        if (most := self._options.most_batches) is None:
            return batches
        frame.length = frame.last = min(frame.length or most, most)
        return itertools.islice(batches, most)

    def finish_stage(self) -> None:
        """Move past the stage, so that a checkpoint from its ``on_stage_end`` resumes after it."""
        frame = self.frame
        position = self.position
        step = self.counters.own_steps
        frame.seconds = time.perf_counter() - frame.began
        if frame.stage is Stage.TRAIN:
            position.remaining = "valid"
        was_just_validated = frame.stage is Stage.TRAIN and 0 < step == position.validated_at
        if frame.stage is Stage.VALID and frame.interrupts_fit:
            position.validated_at = step
        elif frame.stage is frame.fit.last_stage or was_just_validated:
            self._finish_epoch()
        elif frame.stage is Stage.TRAIN and not self._validates_this_epoch():
            self._finish_epoch()
            position.is_unvalidated = True

    def leave_stage(self) -> None:
        """Called after ``on_stage_end``, which still sees the number of batches."""
        frame = self.frame
        self.warns_of_counts &= not frame.counter.has_warned
        frame.step = frame.step_shift = 0
        frame.counter = ExampleCounter()  # Dropping the loader frees its workers.

    def _check_promised_steps(self, epoch: Any) -> None:
        end = self.counters.optimizer_step + (self.steps_left(epoch) or 0)
        if self._promised_steps is not None and end > self._promised_steps and not self._options.most_epochs:
            logger.warning(
                f"The schedule was built for TotalSteps of {self._promised_steps}, but this fit goes on to update "
                f"{end}, where its rate may be zero. Give a new Brain all the run's epochs, as in range(6) for "
                "range(3, 6): it resumes, so the finished ones are not repeated."
            )

    def _finish_epoch(self) -> None:
        position = self.position
        position.remaining = None
        position.last_finished = position.epoch
        position.finished += 1
        self.counters.epochs += not self.is_nested

    def state_dict(self) -> dict[str, Any]:
        """The counters, and the place of the bottom frame."""
        counts = {**self.counters.state_dict(), "step": self.bottom.step, "step_shift": self.bottom.step_shift}
        if (outer_steps := self.frame.fit.outer_steps) is not None:
            counts["inner_steps"] = self.counters.global_step - outer_steps
        history = json.dumps(self.run.validations)  # As text, thousands of them are still quick to save and to load.
        return {"counters": counts, "position": dataclasses.asdict(self.run.position), "history": history}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Counts that the state lacks stay as they are. An empty position is the start of the epoch counter."""
        counts = dict(state["counters"])
        self.bottom.step = counts.pop("step", self.bottom.step)
        self.bottom.step_shift = counts.pop("step_shift", self.bottom.step_shift)
        self.counters.load_state_dict(counts)
        self.run.position = Position(**state["position"])
        self.run.validations = json.loads(state.get("history", "[]"))


def is_counter(epochs: Any) -> bool:
    """Whether the epochs come from an object that keeps its own place, as ``EpochCounter`` does."""
    return isinstance(getattr(epochs, "current", None), int) and isinstance(epochs, Iterable)


def whole_number(epoch: Any) -> int | None:
    """The epoch as a plain int, if it is any kind of integer."""
    return int(epoch) if hasattr(epoch, "__index__") else None
