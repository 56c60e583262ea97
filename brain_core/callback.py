"""The loop's one extension point: everything that watches a run or reacts to it is called through these events."""

from __future__ import annotations

import contextlib
import enum
import functools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

from torch import Tensor

from brain_core.protocols import BrainRef, Run
from brain_core.records import Step, StepRecord, Update
from brain_core.spans import NOTHING, Context, Spans
from brain_core.stage import Stage

Batches = Iterator[Any]
AnyBrain = Any  # So that an override may name its own class of Brain.


class Callback:
    """Watches a run, or answers it. List it under ``callbacks`` in hparams, and override the events that you need.

    Each event comes on every rank. A callback with ``state_dict`` and ``load_state_dict`` is checkpointed, and
    rewound by a rollback.
    """

    def on_fit_start(self, brain: AnyBrain, /) -> None:
        """The optimizers are built, and any checkpoint is loaded."""

    def on_stage_start(self, brain: AnyBrain, stage: Stage, epoch: Any, /) -> None:
        """A stage begins, or a run resumes inside it. The Brain's own hook comes next. A test has no ``epoch``."""

    def on_step_end(self, brain: AnyBrain, step: Step, /) -> None:
        """A window has ended. ``step.applied`` says if it made an update, and ``step.skipped`` if one was refused."""

    def on_stage_end(self, brain: AnyBrain, stage: Stage, metrics: Mapping[str, float], epoch: Any, /) -> None:
        """A stage has ended, after the Brain's own hook. ``metrics`` has its ``loss``, and what was logged in it."""

    def on_fit_end(self, brain: AnyBrain, error: BaseException | None, /) -> None:
        """The fit has finished, or else ``error`` is on its way out of it."""


class Priority(enum.IntEnum):
    """The order in which callbacks are called. Callbacks of equal priority keep the order that they were given in."""

    SKIP_LOG = enum.auto()
    METRICS = enum.auto()
    USER = enum.auto()  #: Everything listed under ``callbacks``, except ``KeepBest``.
    KEEP_BEST = enum.auto()
    ROWS = enum.auto()  #: A row of metrics includes what the user's callbacks have logged.
    MONITORS = enum.auto()
    CHECKS = enum.auto()
    BARS = enum.auto()
    SALVAGE = enum.auto()
    TRIALS = enum.auto()
    ROLLBACK = enum.auto()  #: Snapshots and checkpoints run last, so they include the other callbacks' state.
    ALARMS = enum.auto()
    CHECKPOINTS = enum.auto()


class BuiltIn(Callback):
    """A callback of the package's own. It has a priority, and events that are not public."""

    priority = Priority.USER
    metric_key = ""  #: The key by which it compares validations, if it does.

    def on_next_fit(self, run: Run, *, starts_over: bool, has_other_scores: bool) -> None:
        """A fit follows a finished one. The flags say if its epochs restart, and if its validation data differs."""

    def on_load(self, run: Run) -> None:
        """A checkpoint has been loaded, in a fit or outside one."""

    def on_loss(self, run: Run, loss: Tensor) -> None:
        """A backward pass is about to begin at this loss, which is not yet weighted or scaled."""

    def on_update(self, run: Run, update: Update) -> None:
        """An update is about to be applied. Its gradients are unscaled, and not yet clipped."""

    def on_bad_update(self, run: Run, record: StepRecord) -> None:
        """An update is not finite, or would ruin normalisation statistics. The guards have not seen it yet."""

    def before_save(self, run: Run) -> None:
        """A checkpoint is about to be saved, whoever has asked for it."""

    def as_validated(self, run: Run) -> Context:
        """A context in which the modules have the weights that this callback swapped in for the last validation."""
        return NOTHING

    def around_batches(self, run: Run, stage: Stage, batches: Batches) -> contextlib.AbstractContextManager[Batches]:
        """A context that lasts while the stage's batches run, and gives the loop those batches."""
        return contextlib.nullcontext(batches)

    def around_span(self, run: Run, name: str) -> Context:
        """The context for a span of that name to run in."""
        return NOTHING


def in_order(callbacks: Iterable[Callback]) -> list[Callback]:
    """The callbacks by priority."""
    return sorted(callbacks, key=lambda each: each.priority if isinstance(each, BuiltIn) else Priority.USER)


def built_in(callbacks: Iterable[Callback]) -> list[BuiltIn]:
    """The callbacks that are ``BuiltIn``, and so have the private events."""
    return [each for each in callbacks if isinstance(each, BuiltIn)]


class Callbacks:
    """Sends each event to the callbacks by priority. ``on_fit_end`` and context exits go in reverse order.

    Attributes:
        members: The callbacks that get the events now.
        hears_losses: Whether any of them wants ``on_loss``.
    """

    def __init__(self, brain: BrainRef, spans: Spans) -> None:
        self._brain = brain
        self._spans = spans
        self._for_spans: list[Callable[[str], Context]] = []
        self._in_test: list[Callback] = []
        self._take(())

    @contextlib.contextmanager
    def using(self, members: Iterable[Callback]) -> Iterator[None]:
        """Send events to ``members`` inside the block."""
        outer = self.members
        self._take(in_order(members))
        try:
            yield
        finally:
            self._take(outer)

    def including(self, member: Callback) -> Context:
        """Send events to one more callback inside the block."""
        return self.using([*self.members, member])

    @contextlib.contextmanager
    def fitting(self, members: Iterable[Callback]) -> Iterator[None]:
        """Call each member's ``on_fit_start`` before the block, and ``on_fit_end`` after it on each that started."""
        brain = self._brain()

        def end(callback: Callback, kind: object, error: BaseException | None, trace: object) -> None:
            callback.on_fit_end(brain, error)

        with contextlib.ExitStack() as stack:
            for callback in in_order(members):
                callback.on_fit_start(brain)
                stack.push(functools.partial(end, callback))
            yield

    @contextlib.contextmanager
    def testing(self, members: Iterable[Callback]) -> Iterator[None]:
        """:meth:`using`, for a test. Each started callback gets ``on_stage_end``, with no metrics if need be."""
        outer = self._in_test
        self._in_test = []
        try:
            with self.using(members):
                yield
        finally:
            unfinished = self._in_test
            self._in_test = outer
            for callback in unfinished:
                with contextlib.suppress(KeyError):  # The callback has looked up a metric, and there are none.
                    callback.on_stage_end(self._brain(), Stage.TEST, {}, None)

    def on_stage_start(self, stage: Stage, epoch: Any) -> None:
        for callback in self.members:
            callback.on_stage_start(self._brain(), stage, epoch)
            if stage is Stage.TEST:
                self._in_test.append(callback)

    @contextlib.contextmanager
    def around_batches(self, stage: Stage, batches: Batches) -> Iterator[Batches]:
        with contextlib.ExitStack() as stack:
            for callback in built_in(self.members):
                batches = stack.enter_context(callback.around_batches(self._brain(), stage, batches))
            yield batches

    def on_loss(self, loss: Tensor) -> None:
        for callback in self._for_losses:
            callback.on_loss(self._brain(), loss)

    def on_update(self, update: Update) -> None:
        for callback in self._for_updates:
            callback.on_update(self._brain(), update)

    def on_bad_update(self, record: StepRecord) -> None:
        for callback in built_in(self.members):
            callback.on_bad_update(self._brain(), record)

    def on_step_end(self, step: Step) -> None:
        for callback in self._for_steps:
            callback.on_step_end(self._brain(), step)

    def on_stage_end(
        self, stage: Stage, metrics: dict[str, float], epoch: Any, after: Callable[[Callback], Mapping[str, float]]
    ) -> None:
        """``after`` is called after each callback, and returns the metrics that the callback has added."""
        for callback in self.members:
            if stage is Stage.TEST:
                del self._in_test[0]
            callback.on_stage_end(self._brain(), stage, metrics, epoch)
            metrics = {**metrics, **after(callback)}

    def _take(self, members: Sequence[Callback]) -> None:
        self.members = members
        ours = built_in(members)
        # Leave out callbacks that do not override an event: on a tiny model even an empty call is measurable.
        self._for_losses = [each for each in ours if type(each).on_loss is not BuiltIn.on_loss]
        self.hears_losses = bool(self._for_losses)
        self._for_updates = [each for each in ours if type(each).on_update is not BuiltIn.on_update]
        self._for_steps = [each for each in members if type(each).on_step_end is not Callback.on_step_end]
        others = [each for each in self._spans.listeners if each not in self._for_spans]
        listening = (each for each in ours if type(each).around_span is not BuiltIn.around_span)
        self._for_spans = [functools.partial(each.around_span, self._brain()) for each in listening]
        self._spans.listeners[:] = [*self._for_spans, *others]
