"""``Salvage``, and the runner that it gives the loop."""

from __future__ import annotations

import contextlib
import functools
import math
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from brain_core.bad_examples import BadExample
from brain_core.callback import Batches
from brain_core.context import RunContext
from brain_core.data.gaps import Gap
from brain_core.data.ordering import Parts
from brain_core.data.view import BatchView
from brain_core.distributed.collectives import gather_from_ranks
from brain_core.guards import settings
from brain_core.logs import logger
from brain_core.protocols import Run
from brain_core.records import Step, StepRecord
from brain_core.recovery.rerun import sparing_weights
from brain_core.recovery.salvage.allocation import is_out_of_memory, release
from brain_core.recovery.salvage.example_log import BadExampleLog, shows_in_data
from brain_core.recovery.salvage.finder import BadExampleFinder, Findings
from brain_core.recovery.salvage.kept_window import KeptWindow
from brain_core.recovery.salvage.limits import Limits, find_limits
from brain_core.recovery.salvage.memory import EvaluationShortage, PredictionShortage, TrainingShortage
from brain_core.recovery.salvage.validation import SuspectsInTest, ValidationSearch
from brain_core.resume.registry import OptimizerRegistry
from brain_core.runner import Runner, Score
from brain_core.stage import Stage
from brain_core.state.closures import holds_iterator
from brain_core.state.loop import whole_number
from brain_core.update.optimizers import has_gradients
from brain_core.update.window import Window


class Salvage:
    """Keeps the good examples of a bad batch, and splits one that runs out of memory.

    It is on by default. Under ``salvage`` in hparams, one of these tunes it and ``false`` turns it off.
    The update is that of the batch without its bad examples, which are listed in ``bad_examples.jsonl`` in the output
    folder. ``Brain.select_examples`` cuts the batches.

    Listing one in hparams also turns on what costs a healthy run time: searching after an fp16 overflow, and splitting
    under DDP. For that, gradients are averaged after the backward pass, which on three or more ranks rounds them
    differently. A listed one warns where it cannot work.

    Args:
        max_share: The alarm is raised if more than this share of the last 100 steps' examples was dropped.
        split: Whether to answer running out of memory. Under DDP, gradients are then averaged after the backward
            pass and not during it. So the default one splits no training batch there.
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
        return Salvager(context, registry, log, split=self.split, was_asked_for=True)


class DefaultSalvage(Salvage):
    """The one of a run that has not asked for it, and so must neither pay for it nor hear of its limits."""

    def build_runner(self, context: RunContext, registry: OptimizerRegistry, log: BadExampleLog) -> Runner:
        return Salvager(context, registry, log, split=self.split, was_asked_for=False)


class _Spoilt(BaseException):
    """Unwinds from an update that is not finite. No ``except Exception`` in a ``fit_batch`` catches it."""


class Salvager(Runner):
    """Runs a window, and when that fails undoes it, has the cause taken out, and runs it again."""

    def __init__(
        self, context: RunContext, registry: OptimizerRegistry, log: BadExampleLog, *, split: bool, was_asked_for: bool
    ) -> None:
        super().__init__(context, registry)
        plain = Runner(context, registry)
        self._log = log
        self._was_asked_for = was_asked_for
        self._split = split and (was_asked_for or context.mesh.ranks == 1)
        self._window = KeptWindow(context, plain)
        self._finder = BadExampleFinder(context, self._window, log.filter, is_quiet=not was_asked_for)
        self._validation = ValidationSearch(context, plain.weigh, log.filter)
        self._suspects = SuspectsInTest(context, plain.weigh, log.filter)
        self._training = TrainingShortage(context, plain.weigh, self._window)
        self._evaluation = EvaluationShortage(context, plain.weigh)
        self._prediction = PredictionShortage(context)
        self._splits_evaluation = split and not (context.mesh.ranks > 1 and context.mesh.evaluates_together)
        self._limits = Limits()
        self._covered: Window | None = None  # The window, while a pass of the loop's is running.
        self._began_clean = True
        self._is_idle = False  # Whether windows are not being kept. Ranks may differ in this.

    # What the loop asks for. The list of bad examples is of the run's own data, so an inner fit is left alone.

    def train(self, window: Window) -> None:
        if self._is_idle and self._loop.frame is self._loop.bottom:
            if self._window.draws or window.size > 1:
                self._window.note(window)
            if (failure := self._attempt(window, Runner.train)) is not None:
                self._see_through(window, failure, finishes=False)
                del failure  # Its traceback holds this frame.
        elif self._limits.searches and not self._loop.is_nested:
            window.dropped += len(self._window.batches[-1].dropped)
            self._see_through(window, self._attempt(window, Runner.train), finishes=False)
        else:
            super().train(window)

    def finish(self, window: Window) -> None:
        if self._limits.searches and not self._loop.is_nested:
            self._see_through(window, self._attempt(window, Runner.finish), finishes=True)
        else:
            super().finish(window)

    def evaluate(self, batch: Any, loader: Any) -> list[Score]:
        if type(batch) is Gap or self._loop.is_nested:
            return super().evaluate(batch, loader)
        if self._validation.is_on and self._loop.frame.stage is Stage.VALID:
            return self._validation.evaluate(batch, loader, functools.partial(self._score, loader))
        if self._loop.frame.stage is Stage.TEST:
            self._suspects.note(batch, loader)
        return self._score(loader, batch)

    def predict(self, batch: Any, loader: Any, predict: Callable[[Any], Any]) -> Parts:
        if not self._splits_evaluation:
            return super().predict(batch, loader, predict)
        kept, results = self._prediction.run(batch, loader, predict)
        return [(None, results[0])] if kept.parts is None else list(zip(kept.parts, results, strict=True))

    # The events

    def on_bad_update(self, run: Run, record: StepRecord) -> None:
        window = self._covered
        is_covered = window is not None and window is self._driver.window and record.optimizers
        # A healthy fp16 run overflows now and then, and must not get extra passes for it unasked.
        is_routine = record.overflowed and (record.loss_scale or 0) > 1
        is_wanted = self._was_asked_for or not (is_routine or holds_iterator(run, run.hparams))
        if window is not None and is_covered and is_wanted and self._can_undo(window):
            self._wake(window)
            if self._finder.may_search(record):
                raise _Spoilt

    def on_fit_start(self, run: Run) -> None:
        self._limits = find_limits(self._context, split=self._split, is_quiet=not self._was_asked_for)
        self._validation.clean_sets.clear()
        self._context.layout.averages_late = self._limits.splits and self._context.mesh.ranks > 1
        if not self._context.counters.global_step:
            self._log.start_afresh()

    @contextlib.contextmanager
    def around_batches(self, run: Run, stage: Stage, batches: Batches) -> Iterator[Batches]:
        if stage is Stage.TRAIN:
            self._is_idle = False
            self._training.start_stage()
            self._window.start_stage()
            yield self._admitted(batches) if self._limits.searches else batches
            self._training.end_stage()
        else:
            self._suspects.take()  # Those of a test that has failed.
            with self._evaluation.stage(), self._prediction.stage() if stage is Stage.TEST else self._validating():
                yield batches

    def on_stage_end(self, run: Run, stage: Stage, metrics: Mapping[str, float], epoch: Any) -> None:
        suspects = self._suspects.take()
        if all(math.isfinite(metrics[key]) for key in metrics if key.split("/")[-1] == "loss"):
            return
        if stage is Stage.VALID:
            self._validation.clean_sets.clear()
        elif stage is Stage.TEST:
            self._log.write(self._named(suspects), "These examples may be why the test's loss is not finite")

    def on_step_end(self, run: Run, step: Step) -> None:
        stats = step.updates[-1].stats if step.updates else None
        if self._is_idle and stats and not (step.skipped or stats.dropped):
            return
        batches = self._window.batches
        if step.applied:
            for kept in batches:
                self._window.spare = self._window.spare if kept.is_empty else kept
                if kept.flags:
                    self._finder.filter.learn(kept)
        examples = stats.examples if stats else 0.0
        may_have_dropped = bool(stats and stats.dropped)
        if stats is None or len(stats.weights) != len(step.weights):  # No update has told the ranks of all the batches.
            may_have_dropped |= self._limits.splits or not self._log.is_blank
            examples = sum(gather_from_ranks(step.examples)) if may_have_dropped else examples
        dropped = self._named({kept: kept.dropped for kept in batches}) if may_have_dropped else []
        if step.skipped:
            self._log.unproven = [] if step.alarmed else self._log.unproven + self._named(self._finder.unsalvaged)
        elif step.applied and self._log.unproven:
            self._log.write(self._log.unproven)
            self._log.unproven = []
        if dropped:  # A model that is blowing up fails on sound examples too. Bad ones will be met again.
            is_blowing_up = not self._context.guards.divergence.history.calm
            self._log.write([each for each in dropped if not is_blowing_up or shows_in_data(each)])
        if not step.alarmed:
            self._log.count(self._context.counters.global_step, dropped, examples)
        needs_windows = self._finder.filter.watched or self._context.layout.averages_late or not self._log.is_blank
        self._is_idle = self._limits.searches and self._window.touches_little and not needs_windows
        if self._is_idle:
            self._window.batches = []

    def on_fit_end(self, run: Run, error: BaseException | None) -> None:
        self._context.layout.averages_late = False
        self._is_idle = False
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
        is_hand_written = self._limits.is_hand_written
        for batch in batches:
            if is_hand_written and driver.window is None:
                # Such a step may carry gradients on from earlier windows, which could not be made again.
                self._began_clean = not any(map(has_gradients, optimizers))
            if self._is_idle:
                yield batch
                continue
            if driver.window is None:
                if layout.averages_late:
                    layout.share_buffers()
                window.open()
                finder.open()
            kept = window.keep(batch)
            if finder.filter.watched:
                finder.drop_on_sight(kept)
            yield window.cutter.part(kept) if kept.dropped else batch

    def _wake(self, window: Window) -> None:
        """Keep this window, which has failed, and the rest of the stage's."""
        self._window.touches_little = False
        if self._is_idle:
            self._is_idle = False
            self._window.adopt(window)
            self._finder.open()

    def _see_through(self, window: Window, failure: BaseException | None, *, finishes: bool) -> None:
        if failure is None and self._is_idle:
            return
        replay = functools.partial(Salvager._replay, should_step=self._context.brain.should_step, finishes=finishes)
        while failure is not None:
            with self._context.spans.span("recovery"):
                release(failure)
                self._wake(window)
                self._window.rewind()
                with sparing_weights(self._context):
                    if isinstance(failure, _Spoilt):
                        self._finder.search()
                    else:
                        self._training.divide(self._window.running, failure)
            failure = self._attempt(window, replay)
        self._window.after_pass(window)
        if not self._window.batches[-1].is_empty:
            self._training.note_fit()

    def _attempt(self, window: Window, work: Callable[[Salvager, Window], None]) -> BaseException | None:
        self._covered = window
        try:
            work(self, window)
        except _Spoilt as spoilt:
            return spoilt
        except Exception as error:
            # Once the update has begun, it is the optimizer or the other ranks that need the memory.
            if not (self._limits.splits and is_out_of_memory(error) and not window.judged and self._can_undo(window)):
                raise
            return error
        finally:
            self._covered = None
            if not self._is_idle:
                self._window.after_attempt()
        return None

    def _replay(self, window: Window, *, should_step: bool, finishes: bool) -> None:
        self._window.replay(window, should_step=should_step)
        if finishes and not window.updates:
            super().finish(window)

    def _score(self, loader: Any, batch: Any) -> list[Score]:
        if self._splits_evaluation:
            return self._evaluation.evaluate(batch, loader, self.evaluation_pass)
        return [self.evaluation_pass(batch)]

    @contextlib.contextmanager
    def _validating(self) -> Iterator[None]:
        search = self._validation
        if not search.is_on or self._loop.is_nested:
            yield
            return
        search.start_stage()
        try:
            yield
            left_out = self._named({kept: kept.dropped for kept in search.findings})
            examples = sum(gather_from_ranks(search.examples))
            others = [each for each in self._named(search.findings) if each not in left_out]
        finally:
            search.end_stage()
        if not left_out:
            search.clean_sets.add(self._loop.frame.data_name)
        on_set = "" if self._loop.frame.data_name is None else f" on {self._loop.frame.data_name}"
        self._log.write(left_out, f"Left out of every validation{on_set}")
        if len(left_out) > self._log.max_share * examples:
            logger.warning(f"{len(left_out)} of {examples} validation examples are bad, so the loss is given as NaN.")
            self._loop.frame.fit.metrics.means.add(Stage.VALID.value, math.nan, 1.0)
        self._log.write(others, "These examples keep the validation's loss from being finite")

    def _can_undo(self, window: Window) -> bool:
        has_trained = window.updates or window.has_inner_fit
        return self._began_clean and not has_trained and self._context.driver.is_between_updates()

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
                "/".join(filter(None, [stage.stage.name.lower(), stage.data_name])),
                whole_number(stage.epoch),
                kept.number,
            )
            own += [
                BadExample(ids[row], whole_number(indices[row]), causes[row], *place, row, rank)
                for row in sorted(causes)
            ]
        return [example for found in gather_from_ranks(own) for example in found]
