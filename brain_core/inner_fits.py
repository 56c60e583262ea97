"""A ``fit`` called from a hook of another fit, for example to train a critic before each epoch.

Its steps are steps of the run: they are guarded, counted and rolled back like any other. Its epochs, its place in
its data and its means are in a frame of its own, and no automatic checkpoint falls inside it.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import torch

from brain_core.callback import Batches, BuiltIn, Callback
from brain_core.data.feed import Feed, length_of
from brain_core.data.loader import samplers_of
from brain_core.interception import attribute_restorer
from brain_core.protocols import Run
from brain_core.records import Step, Update
from brain_core.recovery.replay import replaying
from brain_core.runtime import Runtime
from brain_core.stage import Stage
from brain_core.state.plan import Plan
from brain_core.telemetry.bars import Bars


def is_passed_over(runtime: Runtime) -> bool:
    """Whether a fit that a hook has called is to train nothing."""
    loop = runtime.context.loop
    if not loop.is_fitting:  # The caller is on_fit_start, or the replay of an incident.
        return runtime.saves.is_resuming or replaying()
    return loop.frame.is_rerun or runtime.start_hooks.repeat_inner_fit() or loop.has_ended


@contextlib.contextmanager
def inner_fit(
    runtime: Runtime, data: Any, arguments: Mapping[str, Any] | None, epochs: Iterable[Any], bar: bool | None
) -> Iterator[Feed]:
    """Set the fit in progress aside, begin another on this data, and yield its feed."""
    context = runtime.context
    brain = context.brain
    loop = context.loop
    driver = context.driver
    _check_window(runtime)
    with contextlib.ExitStack() as stack:
        enter = stack.enter_context
        for name in ("train_sampler", "should_step"):
            stack.callback(setattr, brain, name, getattr(brain, name))
        loader = runtime.loader(data, Stage.TRAIN, arguments)
        _check_loader(loop.run.feed, loader)
        is_first_to_train = not (loop.is_fitting or loop.is_nested)
        if driver.window is not None:
            driver.window.has_inner_fit = True
            stack.callback(context.state.transaction.begin)
            stack.callback(attribute_restorer(driver))
            driver.drop()
        stopper = runtime.autosave.for_inner_fit()
        enter(runtime.setting_aside())
        fit = enter(loop.nested_fit(Plan(epochs, length_of(loader), context.options)))
        runtime.start_fit()
        fit.feed = _InnerFeed(loader)
        enter(driver.fitting() if is_first_to_train else torch.enable_grad())
        turns: list[Callback] = [*runtime.metrics.callbacks(), Bars(loop, bar, runtime.metrics.describe), stopper]
        if loop.is_fitting:  # From on_fit_start, the outer fit has yet to start its callbacks.
            turns += [*map(_StepsOnly, runtime.users), *runtime.recovery]
        enter(context.callbacks.using(turns))
        yield fit.feed
    runtime.start_hooks.note_inner_fit()


def _check_window(runtime: Runtime) -> None:
    window = runtime.context.driver.window
    if window is not None and not window.updates and (window.turns or len(window.batches) > 1):
        raise RuntimeError(
            "fit was called while gradients were waiting for their update, and would lose them. Call it from "
            "on_stage_start, from on_stage_end, or from on_fit_batch_end when should_step is true."
        )


def _check_loader(outer: Feed | None, loader: Any) -> None:
    if outer is not None and outer.loader is loader and outer.taken and getattr(loader, "persistent_workers", False):
        raise ValueError("A fit inside an epoch would restart that epoch's loader. Give it a loader of its own.")


class _InnerFeed(Feed):
    """A feed whose epochs count on from its sampler's current epoch, which may be the outer fit's."""

    def __init__(self, loader: Any) -> None:
        super().__init__(loader)
        epochs = (getattr(sampler, "epoch", 0) for sampler in samplers_of(loader))
        self._first_epoch = max((epoch for epoch in epochs if isinstance(epoch, int)), default=0)

    def start(self, epoch: int, saved: Mapping[str, Any] | None = None) -> Iterator[Any]:
        return super().start(self._first_epoch + epoch, saved)


class _StepsOnly(BuiltIn):
    """A user's callback sees an inner fit's steps, but neither its start nor its stages."""

    def __init__(self, callback: Callback) -> None:
        self._callback = callback
        self._built_in = callback if isinstance(callback, BuiltIn) else BuiltIn()

    def around_batches(self, run: Run, stage: Stage, batches: Batches) -> contextlib.AbstractContextManager[Batches]:
        return self._built_in.around_batches(run, stage, batches)

    def on_update(self, run: Run, update: Update) -> None:
        self._built_in.on_update(run, update)

    def on_step_end(self, run: Run, step: Step) -> None:
        self._callback.on_step_end(run, step)
