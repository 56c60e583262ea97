"""The callback that shows a fit's first steps, its first data and its first validation to the checks."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from typing import Any

from torch import Tensor
from torch.nn.parameter import is_lazy

from brain_core.callback import Batches, BuiltIn, Priority
from brain_core.checks.check import FIRST_BATCHES, Check
from brain_core.checks.findings import Findings, Panel, note_failure
from brain_core.checks.graph import LossGraph, recording_lines
from brain_core.checks.probes import Probes
from brain_core.checks.sample import Sample
from brain_core.context import RunContext
from brain_core.protocols import Run
from brain_core.records import Update
from brain_core.spans import NOTHING, Context
from brain_core.stage import Stage

_FIRST_UPDATES = 10
_MOST_WINDOWS = 32  # fp16 skips some at the start, and a step of the user's may make no update at all.
_FIRST_EPOCHS = 3
_FIRST_FITS = 3  # A program that calls fit again and again pays no more than one that calls it a few times.
_MOST_GRAPHS = 4
_LOOK_EVERY = 3  # Batches between two looks at the progress, at least.

#: The parts of a stage's batches, one after the other.
_Stretches = Generator[Iterable[Any], None, None]


class Watcher(BuiltIn):
    """Hands the loop most batches in stretches that run none of its code, so later steps cost nothing."""

    priority = Priority.CHECKS

    def __init__(self, context: RunContext, kinds: Sequence[type[Check]]) -> None:
        self._context = context
        self._kinds = kinds
        self._findings = Findings(context.event)
        self._fits = 0
        self._fit: _WatchedFit | None = None

    def on_fit_start(self, run: Run) -> None:
        self._fits += 1
        if self._fits <= _FIRST_FITS:
            self._fit = _WatchedFit(self._context, [kind(self._context) for kind in self._kinds], self._findings)

    @contextlib.contextmanager
    def around_batches(self, run: Run, stage: Stage, batches: Batches) -> Iterator[Batches]:
        if self._fit is None or (stretches := self._fit.stretches(stage, batches)) is None:
            yield batches
            return
        with contextlib.closing(stretches):
            yield itertools.chain.from_iterable(stretches)
        self._fit.end_stage(stage)

    def on_fit_end(self, run: Run, error: BaseException | None) -> None:
        fit = self._fit
        self._fit = None
        if fit is not None and error is None:
            fit.finish()
        self._findings.repeat()


class _WatchedFit:
    def __init__(self, context: RunContext, checks: list[Check], findings: Findings) -> None:
        self._context = context
        self._panel = Panel(checks, findings)
        self._steps = _FirstSteps(context, self._panel, findings)
        self._probes = Probes(context, checks, findings) if context.options.is_throwaway else None
        weights = sum(each.numel() for each in context.modules.parameters() if not is_lazy(each))
        self._training = Sample(weights)
        self._validation = Sample(weights)
        self._epochs = self._taken = self._next_look = 0
        self._has_validated = False

    def stretches(self, stage: Stage, batches: Batches) -> _Stretches | None:
        """The stage's batches, if it is watched."""
        if stage is Stage.TRAIN:
            self._epochs += 1
            return self._train(batches) if self._epochs <= _FIRST_EPOCHS or self._steps.are_under_way else None
        # A further validation set is often of another kind on purpose.
        is_watched = stage is Stage.VALID and not (self._has_validated or self._context.loop.frame.is_on_further_set)
        return self._validate(batches) if is_watched else None

    def end_stage(self, stage: Stage) -> None:
        if stage is Stage.TRAIN:
            self._panel.tell(Check.on_progress, self._context.loop.frame.step)
            if self._epochs == 1:
                self._panel.tell(Check.on_training_sample, self._training)
        else:
            self._has_validated = True
            self._panel.tell(Check.on_validation_sample, self._training, self._validation)
            self._validation.batches.clear()
        if self._has_validated and self._context.loop.is_in_turn:
            self._training.batches.clear()

    def finish(self) -> None:
        self._steps.end()
        if self._probes is not None:
            self._probes.run()

    def _train(self, batches: Batches) -> _Stretches:
        """First each batch alone, and then one after each of ever longer gaps."""
        self._taken = 0
        with self._steps.listening():
            while self._steps.are_under_way or self._taken < FIRST_BATCHES:
                if not (watched := self._take(batches)):
                    return
                with self._steps.around_batch():
                    yield watched
        if self._epochs == 1:
            while not self._training.is_full and (watched := self._take(batches)):
                yield watched
            if not watched:
                return
            self._panel.tell(Check.on_training_sample, self._training)
        while watched:
            watched.clear()
            gap = self._taken // 2 + 1  # Uneven gaps, so that no cycle of a schedule is met at one point each time.
            yield itertools.islice(batches, gap)
            self._taken += gap
            yield (watched := self._take(batches))

    def _take(self, batches: Batches) -> list[Any]:
        """Show the next batch to the checks, and return it in a list, which is empty at the epoch's end."""
        taken = list(itertools.islice(batches, 1))
        for batch in taken:
            if self._epochs == 1:
                _safely(self._training.add, batch)
            if self._epochs == 1 and not self._taken:
                self._panel.tell(Check.on_start)
            if self._probes is not None:
                _safely(self._probes.keep, batch)
            if self._taken < FIRST_BATCHES or self._taken >= self._next_look:
                self._next_look = self._taken + _LOOK_EVERY
                self._panel.tell(Check.on_progress, self._taken)
            self._taken += 1
        return taken

    def _validate(self, batches: Batches) -> _Stretches:
        for batch in batches:
            _safely(self._validation.add, batch)
            yield (batch,)
            if self._validation.is_full:
                break
        yield batches


class _FirstSteps(BuiltIn):
    """Takes the loop's events for as long as the first steps last."""

    priority = Priority.CHECKS

    def __init__(self, context: RunContext, panel: Panel, findings: Findings) -> None:
        self._context = context
        self._panel = panel
        self._findings = findings
        self._last_window = context.counters.global_step + _MOST_WINDOWS
        self._last_update = context.counters.optimizer_step + _FIRST_UPDATES
        self._batches = self._graphs = 0
        self._suspects: list[Check] = []
        self._has_ended = False

    @property
    def are_under_way(self) -> bool:
        counters = self._context.counters
        if counters.optimizer_step >= self._last_update or counters.global_step >= self._last_window:
            self.end()
        return not self._has_ended

    def listening(self) -> Context:
        return NOTHING if self._has_ended else self._context.callbacks.including(self)

    def around_batch(self) -> Context:
        """A suspect graph is looked at again in the second batch, which records the line behind each node."""
        self._batches += 1
        self._graphs = 0
        return recording_lines() if self._batches == 2 and self._suspects else NOTHING

    def end(self) -> None:
        if not self._has_ended:
            self._has_ended = True
            self._panel.tell(Check.after_first_steps)

    def on_loss(self, run: Run, loss: Tensor) -> None:
        if self._context.loop.frame.is_rerun or not getattr(loss, "requires_grad", False):
            return
        self._panel.tell(Check.on_backward)
        self._graphs += 1
        if self._graphs > _MOST_GRAPHS or not (self._batches == 1 or (self._batches == 2 and self._suspects)):
            return
        _safely(self._read_graph, loss)

    def on_update(self, run: Run, update: Update) -> None:
        self._panel.tell(Check.on_update, update)

    def _read_graph(self, loss: Tensor) -> None:
        window = self._context.driver.window
        graph = LossGraph(loss, batch=window.batches[-1] if window and window.batches else None)
        for check, seen in self._panel.ask(Check.on_graph, graph).items():
            if self._batches == 1:
                self._suspects.append(check)
            elif check in self._suspects:
                self._findings.add(check, seen)


def _safely(read: Callable[[Any], None], value: Any) -> None:
    try:
        read(value)
    except Exception:
        note_failure(read.__name__)
