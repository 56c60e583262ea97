"""The one seam of the loop: all that watches a run or answers it takes its turn through these events."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from brain_core.protocols import Run
from brain_core.records import Step, Update
from brain_core.spans import NOTHING, Context, Spans
from brain_core.stage import Stage

Batches = Iterator[Any]
AnyBrain = Any  # So that an override may name its own class of Brain.


class Callback:
    """Watches a run, or answers it. List it under ``callbacks`` in hparams, and override the events that you need.

    Each event comes on every rank. One that has ``state_dict`` and ``load_state_dict`` is checkpointed, and rewound
    by a rollback.
    """

    def on_fit_start(self, brain: AnyBrain, /) -> None:
        """The optimizers are built, and any checkpoint is loaded."""

    def on_stage_start(self, brain: AnyBrain, stage: Stage, epoch: Any, /) -> None:
        """A stage begins, or a run resumes inside it. The Brain's own hook comes next."""

    def on_step_end(self, brain: AnyBrain, step: Step, /) -> None:
        """A window has ended. ``step.applied`` says if it made an update, and ``step.skipped`` if one was refused."""

    def on_stage_end(self, brain: AnyBrain, stage: Stage, metrics: Mapping[str, float], epoch: Any, /) -> None:
        """A stage has ended, after the Brain's own hook. ``metrics`` has its ``loss``, and what was logged in it."""

    def on_fit_end(self, brain: AnyBrain, error: BaseException | None, /) -> None:
        """The fit has finished, or else ``error`` is on its way out of it."""

    def _on_next_fit(self, run: Run, *, starts_over: bool, has_other_scores: bool) -> None:
        """A fit follows one that has finished: with epochs of its own or counting on, and on which validation data."""

    def _on_load(self, run: Run) -> None:
        """A checkpoint has been loaded, in a fit or outside one."""

    def _as_validated(self, run: Run) -> Context:
        """The context in which the modules hold what this callback had them hold in the last validation."""
        return NOTHING

    def _around_batches(self, run: Run, stage: Stage, batches: Batches) -> contextlib.AbstractContextManager[Batches]:
        """A context that lasts while the stage's batches run, and gives the loop those batches."""
        return contextlib.nullcontext(batches)

    def _around_span(self, run: Run, name: str) -> Context:
        """The context for a span of that name to run in."""
        return NOTHING

    def _on_update(self, run: Run, update: Update) -> None:
        """An update is about to be applied. Its gradients are unscaled, and not yet clipped."""


class Callbacks:
    """Gives each event to the callbacks in their order. What is entered in that order is left in the reverse."""

    def __init__(self, run: Run, spans: Spans) -> None:
        self._run, self._spans = run, spans
        self._for_spans: list[Callable[[str], Context]] = []
        self._take(())
        self._in_test: list[Callback] = []

    @contextlib.contextmanager
    def using(self, members: Sequence[Callback]) -> Iterator[None]:
        """Give the block's events to these."""
        outer = self._members
        self._take(members)
        try:
            yield
        finally:
            self._take(outer)

    @contextlib.contextmanager
    def fitting(self, members: Sequence[Callback]) -> Iterator[None]:
        """Tell these that the block is a fit. Each that has seen it start sees it end."""

        def end(callback: Callback, kind: object, error: BaseException | None, trace: object) -> None:
            callback.on_fit_end(self._run, error)

        with contextlib.ExitStack() as stack:
            for callback in members:
                callback.on_fit_start(self._run)
                stack.push(functools.partial(end, callback))
            yield

    @contextlib.contextmanager
    def testing(self, members: Sequence[Callback]) -> Iterator[None]:
        """:meth:`using`, for a test. Each that has seen the stage start sees it end, if need be with no metrics."""
        outer, self._in_test = self._in_test, []
        try:
            with self.using(members):
                yield
        finally:
            unfinished, self._in_test = self._in_test, outer
            for callback in unfinished:
                with contextlib.suppress(KeyError):  # It has asked for a metric, and there are none.
                    callback.on_stage_end(self._run, Stage.TEST, {}, None)

    def on_stage_start(self, stage: Stage, epoch: Any) -> None:
        for callback in self._members:
            callback.on_stage_start(self._run, stage, epoch)
            if stage is Stage.TEST:
                self._in_test.append(callback)

    @contextlib.contextmanager
    def around_batches(self, stage: Stage, batches: Batches) -> Iterator[Batches]:
        with contextlib.ExitStack() as stack:
            for callback in self._members:
                batches = stack.enter_context(callback._around_batches(self._run, stage, batches))
            yield batches

    def on_update(self, update: Update) -> None:
        for callback in self._for_updates:
            callback._on_update(self._run, update)

    def on_step_end(self, step: Step) -> None:
        for callback in self._for_steps:
            callback.on_step_end(self._run, step)

    def on_stage_end(
        self, stage: Stage, metrics: dict[str, float], epoch: Any, after: Callable[[Callback], Mapping[str, float]]
    ) -> None:
        """``after`` follows each turn, and returns what that has added to the metrics."""
        for callback in self._members:
            if stage is Stage.TEST:
                del self._in_test[0]
            callback.on_stage_end(self._run, stage, metrics, epoch)
            metrics = {**metrics, **after(callback)}

    def _take(self, members: Sequence[Callback]) -> None:
        self._members = members
        # On a tiny model even a call that does nothing shows.
        self._for_updates = [each for each in members if type(each)._on_update is not Callback._on_update]
        self._for_steps = [each for each in members if type(each).on_step_end is not Callback.on_step_end]
        others = [each for each in self._spans.listeners if each not in self._for_spans]
        listening = (each for each in members if type(each)._around_span is not Callback._around_span)
        self._for_spans = [functools.partial(each._around_span, self._run) for each in listening]
        self._spans.listeners[:] = [*self._for_spans, *others]
