"""The one seam of the loop: all that watches a run or answers it takes its turn through these events."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from brain_core.protocols import Run
from brain_core.records import Step, Update
from brain_core.stage import Stage

Batches = Iterator[Any]


class Callback:
    """Override the events that you need. They come on every rank, and a stage's surround the Brain's own hooks.

    One that has ``state_dict`` and ``load_state_dict`` is checkpointed, and rewound by a rollback.
    """

    def on_fit_start(self, run: Run) -> None:
        """The optimizers are built, and any checkpoint is loaded."""

    def on_stage_start(self, run: Run, stage: Stage) -> None:
        """A stage begins, or a run resumes inside it."""

    def around_batches(self, run: Run, stage: Stage, batches: Batches) -> contextlib.AbstractContextManager[Batches]:
        """A context that lasts while the stage's batches run, and gives the loop those batches."""
        return contextlib.nullcontext(batches)

    def on_update(self, run: Run, update: Update) -> None:
        """An update is about to be applied. Its gradients are unscaled, and not yet clipped."""

    def on_step_end(self, run: Run, step: Step) -> None:
        """A window has ended, applied or not."""

    def on_stage_end(self, run: Run, stage: Stage, metrics: Mapping[str, float]) -> None:
        """A stage has ended, with its ``loss`` and what was logged in it."""

    def on_fit_end(self, run: Run, error: BaseException | None) -> None:
        """The fit has finished, or else ``error`` is on its way out of it."""


class Callbacks:
    """Gives each event to the callbacks in their order. What is entered in that order is left in the reverse."""

    def __init__(self, run: Run) -> None:
        self._run = run
        self._take(())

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
        """Likewise, for a block that is a fit. Each that has seen it start sees it end."""

        def end(callback: Callback, kind: object, error: BaseException | None, trace: object) -> None:
            callback.on_fit_end(self._run, error)

        with self.using(members), contextlib.ExitStack() as stack:
            for callback in members:
                callback.on_fit_start(self._run)
                stack.push(functools.partial(end, callback))
            yield

    def on_stage_start(self, stage: Stage) -> None:
        for callback in self._members:
            callback.on_stage_start(self._run, stage)

    @contextlib.contextmanager
    def around_batches(self, stage: Stage, batches: Batches) -> Iterator[Batches]:
        with contextlib.ExitStack() as stack:
            for callback in self._members:
                batches = stack.enter_context(callback.around_batches(self._run, stage, batches))
            yield batches

    def on_update(self, update: Update) -> None:
        for callback in self._for_updates:
            callback.on_update(self._run, update)

    def on_step_end(self, step: Step) -> None:
        for callback in self._for_steps:
            callback.on_step_end(self._run, step)

    def on_stage_end(self, stage: Stage, metrics: Mapping[str, float]) -> None:
        for callback in self._members:
            callback.on_stage_end(self._run, stage, metrics)

    def _take(self, members: Sequence[Callback]) -> None:
        self._members = members
        # On a tiny model even a call that does nothing shows.
        self._for_updates = [each for each in members if type(each).on_update is not Callback.on_update]
        self._for_steps = [each for each in members if type(each).on_step_end is not Callback.on_step_end]
