"""``Salvage``, and the runner that it gives the loop."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

from brain_core.bad_examples import BadExample
from brain_core.callback import Batches
from brain_core.data.batches import example_ids
from brain_core.data.gaps import Gap
from brain_core.distributed.collectives import gather_from_ranks
from brain_core.guards import settings
from brain_core.protocols import EventSink, Run
from brain_core.records import Step, StepRecord
from brain_core.recovery.rehearsal import Scene
from brain_core.recovery.runner import Passes, Runner, Score
from brain_core.recovery.salvage.dirt import Dirt, Findings
from brain_core.recovery.salvage.ledger import Ledger, shows_in_data
from brain_core.recovery.salvage.limits import Limits, find_limits
from brain_core.recovery.salvage.memory import EvaluationShortage, PredictionShortage, TrainingShortage
from brain_core.recovery.salvage.retakes import Retakes
from brain_core.recovery.salvage.trials import is_out_of_memory, release
from brain_core.spans import Spans
from brain_core.stage import Stage
from brain_core.state.progress import whole_number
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

    def _runner(self, passes: Passes, scene: Scene, folder: Path | None, spans: Spans, event: EventSink) -> Runner:
        return Salvager(passes, scene, Ledger(folder, self.max_share, event), spans, split=self.split)


class _Spoilt(BaseException):
    """Unwinds from an update that is not finite. No ``except Exception`` in a ``fit_batch`` catches it."""


class Salvager(Runner):
    """Runs a window, and when that fails undoes it, has the cause taken out, and runs it again."""

    def __init__(self, passes: Passes, scene: Scene, ledger: Ledger, spans: Spans, *, split: bool) -> None:
        super().__init__(passes)
        self._scene, self._counters = scene, scene.state.counters
        self._ledger, self._spans, self._split = ledger, spans, split
        self._retakes = Retakes(scene, passes)
        self._dirt = Dirt(scene, self._retakes)
        self._training = TrainingShortage(scene, passes.weigh, self._retakes)
        self._evaluation = EvaluationShortage(scene, passes.weigh, passes.logged)
        self._prediction = PredictionShortage(scene, passes.logged)
        self._splits_evaluation = split and not (scene.mesh.ranks > 1 and scene.mesh.evaluates_together)
        self._limits = Limits()
        self._covered: Window | None = None  # The window, while a pass of the loop's is running.
        self._began_clean = True
        self._unproven: list[BadExample] = []

    # What the loop and the update ask for

    def train(self, window: Window) -> None:
        window.dropped += len(self._retakes.batches[-1].dropped) if self._limits.searches else 0
        self._see_through(window, super().train, finishes=False)

    def finish(self, window: Window) -> None:
        self._see_through(window, super().finish, finishes=True)

    def evaluate(self, batch: Any, loader: Any) -> list[Score]:
        if self._splits_evaluation and type(batch) is not Gap:
            return self._evaluation.evaluate(batch, loader, self._passes.evaluate)
        return super().evaluate(batch, loader)

    def predict(self, batch: Any, loader: Any, predict: Callable[[Any], Any]) -> list[tuple[list[int] | None, Any]]:
        if not self._splits_evaluation:
            return super().predict(batch, loader, predict)
        kept, results = self._prediction.run(batch, loader, predict)
        return [(None, results[0])] if kept.parts is None else list(zip(kept.parts, results, strict=True))

    def review(self, window: Window, record: StepRecord) -> None:
        if window is self._covered and record.optimizers and self._can_undo(window) and self._dirt.may_search(record):
            raise _Spoilt

    # The events

    def on_fit_start(self, run: Run) -> None:
        self._limits = find_limits(self._scene, split=self._split)
        self._scene.state.layout.averages_late = self._limits.splits and self._scene.mesh.ranks > 1
        if not self._counters.global_step:
            self._ledger.start_afresh()

    @contextlib.contextmanager
    def _around_batches(self, run: Run, stage: Stage, batches: Batches) -> Iterator[Batches]:
        if stage is Stage.TRAIN:
            self._training.start_stage()
            self._retakes.start_stage()
            yield self._admitted(batches) if self._limits.searches else batches
            self._training.end_stage()
        else:
            self._evaluation.start_stage()
            if stage is Stage.TEST:
                self._prediction.start_stage()
            yield batches

    def on_step_end(self, run: Run, step: Step) -> None:
        batches = self._retakes.batches
        if step.applied:
            for kept in batches:
                self._retakes.spare = self._retakes.spare if kept.is_empty else kept
                if kept.flags:
                    self._dirt.screen.learn(kept)
        reading = step.updates[-1].reading if step.updates else None
        if reading is not None and len(reading.weights) == len(step.weights):
            examples, may_have_dropped = reading.examples, bool(reading.dropped)
        else:  # No update has told the ranks of all the batches.
            examples, may_have_dropped = sum(gather_from_ranks(step.examples)), True
        dropped = self._named({kept: kept.dropped for kept in batches}) if may_have_dropped else []
        # What has cost a whole window is listed once a later update has shown that the model is sound.
        if step.skipped:
            self._unproven = [] if step.alarmed else self._unproven + self._named(self._dirt.unsalvaged)
        elif step.applied and self._unproven:
            self._ledger.write(self._unproven)
            self._unproven = []
        if dropped:  # A model that is blowing up fails on sound examples too. Bad ones will be met again.
            is_blowing_up = self._scene.state.health.is_leaping()
            self._ledger.write([each for each in dropped if not is_blowing_up or shows_in_data(each)])
        if not step.alarmed:
            self._ledger.count(self._counters.global_step, dropped, examples)

    def on_fit_end(self, run: Run, error: BaseException | None) -> None:
        self._scene.state.layout.averages_late = False
        self._retakes.end_fit()
        self._ledger.write(self._unproven if error is None else [])
        self._unproven = []
        self._ledger.sum_up()

    # Details

    def _admitted(self, batches: Batches) -> Batches:
        driver, layout, retakes, dirt = self._scene.driver, self._scene.state.layout, self._retakes, self._dirt
        optimizers = self._scene.state.optimizers.named.values()
        for batch in batches:
            if driver.window is None:
                # A hand-written step may carry gradients on from earlier windows, which could not be made again.
                self._began_clean = not (self._limits.is_hand_written and any(map(has_gradients, optimizers)))
                if layout.averages_late:
                    layout.share_buffers()
                retakes.open()
                dirt.open()
            kept = retakes.keep(batch)
            if dirt.screen.watched:
                dirt.drop_on_sight(kept)
            yield retakes.cutter.part(kept) if kept.dropped else batch

    def _see_through(self, window: Window, work: Callable[[Window], None], *, finishes: bool) -> None:
        if not self._limits.searches:
            work(window)
            return
        should_step = self._scene.run.should_step
        while (trouble := self._attempt(window, work)) is not None:
            with self._spans.span("recovery"):
                release(trouble)
                self._retakes.rewind()
                if isinstance(trouble, _Spoilt):
                    self._dirt.search()
                else:
                    self._training.divide(self._retakes.running, trouble)
            work = functools.partial(self._replay, should_step, finishes)
        self._retakes.after_pass(window)
        if not self._retakes.batches[-1].is_empty:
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
            self._retakes.after_attempt()
        return None

    def _replay(self, should_step: bool, finishes: bool, window: Window) -> None:
        self._retakes.replay(window, should_step=should_step)
        if finishes and not window.updates:
            self._passes.finish(window)

    def _can_undo(self, window: Window) -> bool:
        return self._began_clean and not window.updates and self._scene.driver.is_between_updates()

    def _named(self, findings: Findings) -> list[BadExample]:
        """These, and what the other ranks have found. Every rank must call this."""
        bookmark, rank, own = self._scene.state.bookmark, self._scene.mesh.rank, []
        stage = bookmark.progress.current
        feed = bookmark.feed
        for kept, causes in findings.items():
            names = [example_ids(kept.batch), kept.indices or (causes and feed and feed.indices_of(kept.number))]
            ids, indices = (each if each and len(each) == kept.count else [None] * kept.count for each in names)
            place = (self._counters.global_step, stage.stage.name.lower(), whole_number(stage.epoch), kept.number)
            own += [
                BadExample(ids[row], whole_number(indices[row]), causes[row], *place, row, rank)
                for row in sorted(causes)
            ]
        return [example for found in gather_from_ranks(own) for example in found]

    def state_dict(self) -> dict[str, Any]:
        """Every rank must call this."""
        return {**self._ledger.state_dict(), "screens": gather_from_ranks(self._dirt.screen.state_dict())}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._ledger.load_state_dict(state)
        self._dirt.screen.load_state_dict(state["screens"][self._scene.mesh.rank % len(state["screens"])])
