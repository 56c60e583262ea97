"""``Salvage``, and the runner that it gives the loop."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

from brain_core.bad_examples import BadExample
from brain_core.callback import Batches
from brain_core.context import RunContext
from brain_core.data.gaps import Gap
from brain_core.data.ordering import Parts
from brain_core.data.view import BatchView
from brain_core.distributed.collectives import gather_from_ranks
from brain_core.guards import settings
from brain_core.protocols import Run
from brain_core.records import Step, StepRecord
from brain_core.recovery.salvage.allocation import is_out_of_memory, release
from brain_core.recovery.salvage.example_log import BadExampleLog, shows_in_data
from brain_core.recovery.salvage.finder import BadExampleFinder, Findings
from brain_core.recovery.salvage.kept_window import KeptWindow
from brain_core.recovery.salvage.limits import Limits, find_limits
from brain_core.recovery.salvage.memory import EvaluationShortage, PredictionShortage, TrainingShortage
from brain_core.resume.registry import OptimizerRegistry
from brain_core.runner import Runner, Score
from brain_core.spans import NOTHING
from brain_core.stage import Stage
from brain_core.state.loop import whole_number
from brain_core.update.optimizers import has_gradients
from brain_core.update.window import Window


class Salvage:
    """Under ``salvage`` in hparams, keeps the good examples of a bad batch, and splits one that runs out of memory.

    The update is that of the batch without its bad examples, which are listed in ``bad_examples.jsonl`` in the output
    folder. ``Brain.select_examples`` cuts the batches.

    Args:
        max_share: The alarm is raised if more than this share of the last 100 steps' examples was dropped.
        split: Whether to answer running out of memory. Under DDP, gradients are then averaged after the backward
            pass and not during it.
    """

    def __init__(self, *, max_share: float = 0.2, split: bool = True) -> None:
        self.max_share = settings.positive(self, "max_share", max_share, most=1.0)
        if not isinstance(split, bool):
            raise ValueError(f"Salvage's split must be true or false, not {split!r}.")
        self.split = split

    def build_log(self, context: RunContext) -> BadExampleLog:
        """Build the log for one Brain. This object holds settings only, so several Brains can share it."""
        return BadExampleLog(context, self.max_share)

    def build_runner(self, context: RunContext, registry: OptimizerRegistry, log: BadExampleLog) -> Runner:
        return Salvager(context, registry, log, split=self.split)


class _Spoilt(BaseException):
    """Unwinds from an update that is not finite. No ``except Exception`` in a ``fit_batch`` catches it."""


class Salvager(Runner):
    """Runs a window, and when that fails undoes it, has the cause taken out, and runs it again."""

    def __init__(self, context: RunContext, registry: OptimizerRegistry, log: BadExampleLog, *, split: bool) -> None:
        super().__init__(context, registry)
        plain = Runner(context, registry)
        self._log = log
        self._split = split
        self._window = KeptWindow(context, plain)
        self._finder = BadExampleFinder(context, self._window, log.filter)
        self._training = TrainingShortage(context, plain.weigh, self._window)
        self._evaluation = EvaluationShortage(context, plain.weigh)
        self._prediction = PredictionShortage(context)
        self._splits_evaluation = split and not (context.mesh.ranks > 1 and context.mesh.evaluates_together)
        self._limits = Limits()
        self._covered: Window | None = None  # The window, while a pass of the loop's is running.
        self._began_clean = True

    # What the loop asks for. The list of bad examples is of the run's own data, so an inner fit is left alone.

    def train(self, window: Window) -> None:
        if self._limits.searches and not self._loop.is_nested:
            window.dropped += len(self._window.batches[-1].dropped)
            self._see_through(window, super().train, finishes=False)
        else:
            super().train(window)

    def finish(self, window: Window) -> None:
        if self._limits.searches and not self._loop.is_nested:
            self._see_through(window, super().finish, finishes=True)
        else:
            super().finish(window)

    def evaluate(self, batch: Any, loader: Any) -> list[Score]:
        if self._splits_evaluation and type(batch) is not Gap and not self._loop.is_nested:
            return self._evaluation.evaluate(batch, loader, self.evaluation_pass)
        return super().evaluate(batch, loader)

    def predict(self, batch: Any, loader: Any, predict: Callable[[Any], Any]) -> Parts:
        if not self._splits_evaluation:
            return super().predict(batch, loader, predict)
        kept, results = self._prediction.run(batch, loader, predict)
        return [(None, results[0])] if kept.parts is None else list(zip(kept.parts, results, strict=True))

    # The events

    def on_bad_update(self, run: Run, record: StepRecord) -> None:
        window = self._covered
        is_covered = window is not None and window is self._driver.window and record.optimizers
        if window is not None and is_covered and self._can_undo(window) and self._finder.may_search(record):
            raise _Spoilt

    def on_fit_start(self, run: Run) -> None:
        self._limits = find_limits(self._context, split=self._split)
        self._context.layout.averages_late = self._limits.splits and self._context.mesh.ranks > 1
        if not self._context.counters.global_step:
            self._log.start_afresh()

    @contextlib.contextmanager
    def around_batches(self, run: Run, stage: Stage, batches: Batches) -> Iterator[Batches]:
        if stage is Stage.TRAIN:
            self._training.start_stage()
            self._window.start_stage()
            yield self._admitted(batches) if self._limits.searches else batches
            self._training.end_stage()
        else:
            with self._evaluation.stage(), self._prediction.stage() if stage is Stage.TEST else NOTHING:
                yield batches

    def on_step_end(self, run: Run, step: Step) -> None:
        batches = self._window.batches
        if step.applied:
            for kept in batches:
                self._window.spare = self._window.spare if kept.is_empty else kept
                if kept.flags:
                    self._finder.filter.learn(kept)
        stats = step.updates[-1].stats if step.updates else None
        if stats is not None and len(stats.weights) == len(step.weights):
            examples = stats.examples
            may_have_dropped = bool(stats.dropped)
        else:  # No update has told the ranks of all the batches.
            examples = sum(gather_from_ranks(step.examples))
            may_have_dropped = True
        dropped = self._named({kept: kept.dropped for kept in batches}) if may_have_dropped else []
        if step.skipped:
            self._log.unproven = [] if step.alarmed else self._log.unproven + self._named(self._finder.unsalvaged)
        elif step.applied and self._log.unproven:
            self._log.write(self._log.unproven)
            self._log.unproven = []
        if dropped:  # A model that is blowing up fails on sound examples too. Bad ones will be met again.
            is_blowing_up = self._context.health.is_leaping()
            self._log.write([each for each in dropped if not is_blowing_up or shows_in_data(each)])
        if not step.alarmed:
            self._log.count(self._context.counters.global_step, dropped, examples)

    def on_fit_end(self, run: Run, error: BaseException | None) -> None:
        self._context.layout.averages_late = False
        self._window.end_fit()
        self._log.write(self._log.unproven if error is None else [])
        self._log.unproven = []
        self._log.sum_up()

    # Details

    def _admitted(self, batches: Batches) -> Batches:
        driver = self._driver
        layout = self._context.layout
        window = self._window
        finder = self._finder
        optimizers = self._context.optimizers.named.values()
        for batch in batches:
            if driver.window is None:
                # A hand-written step may carry gradients on from earlier windows, which could not be made again.
                self._began_clean = not (self._limits.is_hand_written and any(map(has_gradients, optimizers)))
                if layout.averages_late:
                    layout.share_buffers()
                window.open()
                finder.open()
            kept = window.keep(batch)
            if finder.filter.watched:
                finder.drop_on_sight(kept)
            yield window.cutter.part(kept) if kept.dropped else batch

    def _see_through(self, window: Window, work: Callable[[Window], None], *, finishes: bool) -> None:
        should_step = self._context.brain.should_step
        while (failure := self._attempt(window, work)) is not None:
            with self._context.spans.span("recovery"):
                release(failure)
                self._window.rewind()
                if isinstance(failure, _Spoilt):
                    self._finder.search()
                else:
                    self._training.divide(self._window.running, failure)
            work = functools.partial(self._replay, should_step, finishes)
        self._window.after_pass(window)
        if not self._window.batches[-1].is_empty:
            self._training.note_fit()

    def _attempt(self, window: Window, work: Callable[[Window], None]) -> BaseException | None:
        self._covered = window
        try:
            work(window)
        except _Spoilt as spoilt:
            return spoilt
        except Exception as error:
            # Once the update has begun, it is the optimizer or the other ranks that need the memory.
            if not (self._limits.splits and is_out_of_memory(error) and not window.judged and self._can_undo(window)):
                raise
            return error
        finally:
            self._covered = None
            self._window.after_attempt()
        return None

    def _replay(self, should_step: bool, finishes: bool, window: Window) -> None:
        self._window.replay(window, should_step=should_step)
        if finishes and not window.updates:
            super().finish(window)

    def _can_undo(self, window: Window) -> bool:
        return self._began_clean and not window.updates and self._context.driver.is_between_updates()

    def _named(self, findings: Findings) -> list[BadExample]:
        """The findings of all ranks, as :class:`BadExample` records. Every rank must call this."""
        stage = self._loop.frame
        rank = self._context.mesh.rank
        own = []
        for kept, causes in findings.items():
            names = [BatchView(kept.batch).ids, kept.indices]
            ids, indices = (each if each and len(each) == kept.count else [None] * kept.count for each in names)
            place = (
                self._context.counters.global_step,
                stage.stage.name.lower(),
                whole_number(stage.epoch),
                kept.number,
            )
            own += [
                BadExample(ids[row], whole_number(indices[row]), causes[row], *place, row, rank)
                for row in sorted(causes)
            ]
        return [example for found in gather_from_ranks(own) for example in found]
