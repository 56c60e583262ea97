"""A ``fit`` that a hook of another calls, as to train a critic before each epoch.

Its steps are steps of the run: they are guarded, counted and rolled back like any other. Its epochs, its place in
its data and its means are its own, and no automatic checkpoint falls inside it.
"""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import torch

from brain_core.callback import Batches, Callback
from brain_core.callbacks.autosave import Autosave
from brain_core.callbacks.modes import Modes
from brain_core.data.feed import Feed, length_of
from brain_core.data.loader import samplers_of
from brain_core.interception import attribute_restorer
from brain_core.options import RunOptions
from brain_core.protocols import Run
from brain_core.records import Step, Update
from brain_core.recovery.rehearsal import Scene
from brain_core.recovery.replay import replaying
from brain_core.spans import Spans
from brain_core.stage import Stage
from brain_core.state.plan import Plan
from brain_core.state.saves import Saves
from brain_core.telemetry.bars import Bars
from brain_core.telemetry.metrics import Metrics
from brain_core.telemetry.monitors.monitor import Meter
from brain_core.telemetry.outlets import Outlets
from brain_core.update.driver import Driver


@dataclasses.dataclass(eq=False)
class InnerFits:
    """Sets the fit in progress aside for another, and brings it back.

    Attributes:
        users: The user's callbacks, which see an inner fit's steps, but neither its start nor its stages.
        answering: Those that answer an alarm, in an inner fit as in any.
    """

    scene: Scene
    options: RunOptions
    saves: Saves
    autosave: Autosave
    modes: Modes
    outlets: Outlets
    spans: Spans
    users: Sequence[Callback]
    answering: Sequence[Callback]
    _depth: int = 0

    def passes_over(self, driver: Driver) -> bool:
        """Whether a call of ``fit`` comes from a hook, and is to train nothing. ``driver`` is the Brain's now."""
        if not self._depth:
            return False
        bookmark = self.scene.state.bookmark
        if not bookmark.progress.is_under_way:  # It is on_fit_start that calls, or else the replay of an incident.
            return self.saves.is_resuming or replaying()
        return driver is not self.scene.driver or bookmark.repeat_inner_fit() or bookmark.progress.has_ended

    @contextlib.contextmanager
    def entered(self) -> Iterator[bool]:
        """For the whole of any call of ``fit``. Yield whether it is an inner one."""
        with contextlib.ExitStack() as stack:
            if is_inner := self._depth > 0:
                self._check_window()
                stack.enter_context(self.scene.state.bookmark.noting_inner_fit())
                for name in ("train_sampler", "should_step"):
                    stack.callback(setattr, self.scene.run, name, getattr(self.scene.run, name))
            stack.callback(setattr, self, "_depth", self._depth)
            self._depth += 1
            yield is_inner

    @contextlib.contextmanager
    def fitting(
        self, loader: Any, epochs: Iterable[Any], bar: bool | None, outer: Metrics, start: Callable[[], None]
    ) -> Iterator[tuple[Feed, Metrics]]:
        """Begin an inner fit, and yield its feed and its metrics. ``start`` calls ``on_fit_start``."""
        state, driver = self.scene.state, self.scene.driver
        progress, updater = state.bookmark.progress, state.updater
        is_first_to_train = not (progress.is_under_way or progress.is_nested)
        self._check_loader(loader)
        with contextlib.ExitStack() as stack:
            enter = stack.enter_context
            if driver.window is not None:
                stack.callback(updater.buffers.save)
                stack.callback(attribute_restorer(driver))
                driver.drop()
            stopper = self.autosave.for_inner_fit()
            enter(self.modes.paused())
            enter(outer.set_aside())
            enter(self._unmonitored())
            enter(progress.nested(Plan(epochs, length_of(loader), self.options)))
            enter(state.sparing_health())
            start()
            progress.is_starting_inner_fit = False
            enter(driver.fitting() if is_first_to_train else torch.enable_grad())
            metrics = _InnerMetrics(
                self.options, progress, self.scene.mesh, state.optimizers, self.outlets, self.spans, wanted=False
            )
            # From on_fit_start, the outer fit has yet to start its callbacks.
            users, answering = (self.users, self.answering) if progress.is_under_way else ((), ())
            bars = Bars(progress, bar, metrics.describe)
            turns = [metrics, *map(_StepsOnly, users), *metrics.row_writers(), bars, *answering, stopper]
            enter(updater.callbacks.using(turns))
            yield _InnerFeed(loader), metrics

    @contextlib.contextmanager
    def _unmonitored(self) -> Iterator[None]:
        listeners, before = self.spans.listeners, list(self.spans.listeners)
        listeners[:] = [each for each in before if not isinstance(getattr(each, "__self__", None), Meter)]
        try:
            yield
        finally:
            listeners[:] = before

    def _check_window(self) -> None:
        window = self.scene.driver.window
        if window is not None and not window.updates and (window.turns or len(window.batches) > 1):
            raise RuntimeError(
                "fit was called while gradients were waiting for their update, and would lose them. Call it from "
                "on_stage_start, from on_stage_end, or from on_fit_batch_end when should_step is true."
            )

    def _check_loader(self, loader: Any) -> None:
        bookmark = self.scene.state.bookmark
        feed = bookmark.feed
        if feed is not None and feed.loader is loader and feed.taken and getattr(loader, "persistent_workers", False):
            raise ValueError("A fit inside an epoch would restart that epoch's loader. Give it a loader of its own.")


class _InnerFeed(Feed):
    """Its epochs count on from the one that its sampler was built for, which may be that of the outer fit."""

    def __init__(self, loader: Any) -> None:
        super().__init__(loader)
        epochs = (getattr(sampler, "epoch", 0) for sampler in samplers_of(loader))
        self._first_epoch = max((epoch for epoch in epochs if isinstance(epoch, int)), default=0)

    def start(self, epoch: int, saved: Mapping[str, Any] | None = None) -> Iterator[Any]:
        return super().start(self._first_epoch + epoch, saved)


class _InnerMetrics(Metrics):
    """Writes ``train/in_fit/loss`` for ``train/loss``, and no epoch."""

    def _write(self, row: dict[str, float]) -> None:
        names = (name if "/in_fit/" in name else name.replace("/", "/in_fit/", 1) for name in row)
        self._outlets.write(dict(zip(names, row.values(), strict=True)))


class _StepsOnly(Callback):
    def __init__(self, callback: Callback) -> None:
        self._callback = callback

    def _around_batches(self, run: Run, stage: Stage, batches: Batches) -> contextlib.AbstractContextManager[Batches]:
        return self._callback._around_batches(run, stage, batches)

    def _on_update(self, run: Run, update: Update) -> None:
        self._callback._on_update(run, update)

    def on_step_end(self, run: Run, step: Step) -> None:
        self._callback.on_step_end(run, step)
