"""The parts behind a Brain, wired together, and the bookkeeping around its loops."""

from __future__ import annotations

import contextlib
import time
import traceback
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from brain_core.attributes import HookAttributes
from brain_core.checkpoints.autosave import Autosave
from brain_core.data.feed import Feed, batches_of
from brain_core.data.lengths import kept_in_step, no_batches
from brain_core.distributed.collectives import gather_from_ranks
from brain_core.distributed.group import ddp_init_group, select_device
from brain_core.distributed.layout import Layout
from brain_core.guards.guard import TrainingDiverged
from brain_core.guards.panel import Alarm, GuardPanel
from brain_core.interop import speechbrain
from brain_core.logs import logger
from brain_core.options import RunOptions
from brain_core.parts import Parts
from brain_core.progress import Counters, whole_number
from brain_core.recovery.replaying import replaying
from brain_core.recovery.response import AlarmResponse
from brain_core.rng import capture_rng
from brain_core.stage import Stage
from brain_core.state import TrainingState
from brain_core.telemetry.metrics import Metrics
from brain_core.telemetry.outlets import Outlets
from brain_core.telemetry.skips import SkipLog
from brain_core.update.gradients import parameters_of
from brain_core.update.optimizers import Optimizers, refuse_closures
from brain_core.update.precision import LossScaling, build_scaler, refuse_fp16_weights
from brain_core.update.updater import Updater
from brain_core.update.window import Window


class Core:
    """Builds a Brain's parts from its arguments, and tells each of them when a fit, stage or window ends.

    Attributes:
        brain: The owner, for the parts that rerun or time its hooks.
        hand_written: Whether the owner has its own ``fit_batch`` or ``optimizers_step``.
        autosave: ``None`` without a checkpointer.
        batch_size: That of the stage's loader, if it has one.
    """

    def __init__(self, brain: Any, modules: nn.ModuleDict, hparams: Mapping[str, Any], run_opts: Any) -> None:
        self.brain = brain
        self.hand_written = brain._overrides("fit_batch") or brain._overrides("optimizers_step")
        options = self.options = RunOptions.resolve(speechbrain.explicit_run_opts(run_opts, hparams), hparams)
        parts = self.parts = Parts.from_hparams(hparams)
        ddp_init_group(vars(options))
        device = self.device = select_device(options.device)
        options.device = str(device)

        self.counters = Counters()
        self.layout = Layout(modules, device, parts.parallel)
        speechbrain.place_statistics(modules, device)
        self.optimizers = Optimizers(parts.scheduler_factory)
        outlets = Outlets([] if replaying() else parts.loggers, hparams, device)
        self.metrics = Metrics(options, self.counters, self.layout, self.optimizers, outlets)
        self.updater = Updater(
            self.layout,
            self.counters,
            LossScaling(build_scaler(parts.scaler_factory, device, options.precision), device),
            self.optimizers,
            GuardPanel(parts.guards, lambda: options.nonfinite_patience),
            SkipLog(self.metrics.event),
            hand_written=self.hand_written,
        )
        self.updater.observers.append(self.metrics.note_update)
        self.updater.buffers.extras += speechbrain.statistics_savers(modules, hparams)
        self.state = TrainingState(self.updater, self.metrics, parts.recovery, HookAttributes(brain))
        self.state.hooked = speechbrain.hooked_modules(modules, hparams)
        self.alarms = AlarmResponse(brain, self.state)
        self.autosave: Autosave | None = None
        self.batch_size: int | None = None
        self._folder = _output_folder(options)
        self._stage_began = 0.0

    def set_checkpointer(self, checkpointer: Any) -> None:
        """Checkpoint through this object from now on, or not at all if it is ``None``."""
        self.autosave = None if checkpointer is None else Autosave(checkpointer, self.state, self.options)

    def adopt(self, optimizers: Mapping[str, Optimizer]) -> None:
        """Check the optimizers that are new, and have them scheduled, watched and checkpointed."""
        new = self.optimizers.adopt(optimizers)
        if not self.hand_written:
            refuse_closures(new)
        for name, optimizer in new.items():
            parameters = parameters_of(optimizer)
            refuse_fp16_weights(parameters, self.updater.scaling.scaler)
            self.layout.adopt(parameters)
            if self.hand_written:
                self.optimizers.watch(name)
        if new and self.autosave is not None and self.state.feed is not None:
            self.autosave.register()

    @property
    def limit_reached(self) -> bool:
        """Whether ``optimizer_step_limit`` updates have been applied."""
        limit = self.options.optimizer_step_limit
        return limit is not None and self.counters.optimizer_step >= limit

    def holding_folder(self) -> contextlib.AbstractContextManager[None]:
        """Lock the checkpoint folder and catch signals, if there is a checkpointer."""
        options = self.options
        if self.autosave is None and (options.ckpt_interval_steps or options.ckpt_interval_minutes):
            logger.warning("A checkpoint interval is set, but the Brain has no checkpointer, so nothing is saved.")
        return self.autosave.holding_folder() if self.autosave else contextlib.nullcontext()

    def recording(self, *, training: bool) -> contextlib.AbstractContextManager[None]:
        """Write metrics inside the block."""
        return self.metrics.recording(self._folder, bool(self.parts.loggers), training=training)

    @contextlib.contextmanager
    def fitting(self, feed: Feed) -> Iterator[None]:
        """Go to the checkpoint's place in the run, start the optional parts, and record how the fit ends."""
        state, autosave = self.state, self.autosave
        if autosave is not None:
            # An on_fit_start of the user's may have loaded a checkpoint before all that it holds was registered.
            if autosave.register() and state.was_loaded:
                autosave.recover()
            autosave.start(feed)
        resume = autosave is not None and (state.was_loaded or state.is_current)
        state.begin_fit(feed, resume=resume, limit_reached=self.limit_reached)
        finished = False
        with contextlib.ExitStack() as stack:
            stack.callback(lambda: state.end_fit(finished=finished))
            stack.callback(self.updater.drop_gradients)
            stack.enter_context(self.recording(training=True))
            stack.enter_context(self._reporting())
            stack.enter_context(torch.enable_grad())
            if self.hand_written:
                self.optimizers.stepped_by_user.clear()
                stack.enter_context(self.updater.scaling.watching(self.updater.note))
            for monitor in self.parts.monitors:
                stack.enter_context(monitor._watch(self))
            stack.enter_context(self.alarms.watching(self._folder))
            if autosave is not None:
                autosave.restart_intervals()
            yield
            finished = True

    def epochs(self, epoch_counter: Iterable[Any]) -> Iterator[tuple[Any, str | None]]:
        """Yield each epoch that is left, with the stage to resume it at if a checkpoint left it unfinished."""
        position, count = self.state.position, 0
        left = self.state.epochs_left(epoch_counter)
        for epoch in () if self.limit_reached and position.remaining is None else left:
            resume_at = position.remaining if position.epoch in (None, whole_number(epoch)) else None
            position.epoch, position.remaining = whole_number(epoch), resume_at or "train"
            if resume_at != "train":
                self.state.take_saved_feed()
            yield epoch, resume_at
            if position.remaining is not None:
                self._finish_epoch()
            if self.autosave is not None:
                try:
                    self.autosave.after_epoch()
                except Alarm as alarm:
                    self.alarms.respond(alarm, None)
            count += 1
            if self.limit_reached or (self.options.debug and count >= self.options.debug_epochs):
                return
        if not count:
            logger.warning(
                "No epoch is left to train: the epoch counter or optimizer_step_limit is used up. With a "
                "checkpointer a finished epoch is never repeated, so to train on, count on: range(3, 6) after range(3)."
            )

    def start_stage(
        self, stage: Stage, epoch: Any, loader: Any, *, resumed: bool
    ) -> contextlib.AbstractContextManager[None]:
        """Begin a stage. The context is for ``on_stage_start``, which a resumed stage has been through once."""
        self._stage_began, self.batch_size = time.perf_counter(), getattr(loader, "batch_size", None)
        self.metrics.start_stage(stage, whole_number(epoch), resumed=resumed)
        if not (resumed and stage is Stage.TRAIN):
            self.counters.step = 0
        if stage is Stage.TRAIN:
            self.state.attributes.start_training()
        if self.brain._overrides("on_stage_start") and stage is not Stage.TEST:
            if resumed:
                return self.state.unchanged()
            self.state.hook_rng = capture_rng(self.device)
        return contextlib.nullcontext()

    def start_epoch_data(self, feed: Feed) -> Iterator[Any]:
        """The epoch's training batches, from where a checkpoint left them."""
        position = self.state.position
        epoch = position.finished if position.epoch is None else position.epoch
        batches = kept_in_step(
            feed.start(epoch, self.state.take_saved_feed()), feed.loader, Stage.TRAIN, self.layout.mesh
        )
        self.updater.buffers.expect_changes()
        self.metrics.start_training_clock()
        return batches

    def end_epoch_data(self, feed: Feed, last_step: int | None) -> None:
        """Refuse an epoch that had no batches, and remember the place in one that was cut short."""
        if self.limit_reached:
            if self.counters.step != last_step:
                self.state.mark_cut()
        elif not all(gather_from_ranks(feed.taken)):
            raise no_batches(Stage.TRAIN)
        feed.finish()
        self.updater.end_epoch()

    def evaluation_data(self, loader: Any, stage: Stage) -> Iterator[Any]:
        """The batches of a validation or test stage."""
        batches = batches_of(loader, used_before=stage is Stage.VALID and self.state.position.finished > 0)
        return kept_in_step(batches, loader, stage, self.layout.mesh)

    def evaluating(self, stage: Stage) -> contextlib.AbstractContextManager[Callable[..., Iterator[Any]]]:
        """Yield a wrapper for the stage's batches, which lets a signal end a validation early."""
        if stage is Stage.VALID and self.autosave is not None:
            return self.autosave.validating()
        return contextlib.nullcontext(iter)

    @contextlib.contextmanager
    def testing(self) -> Iterator[None]:
        """Enter the test stage, and leave any stage that is in progress as it was: a hook may have asked for it."""
        modes = {module: module.training for module in self.layout.modules.modules()}
        before = self.counters.step, self.metrics.stage, self.metrics.epoch, self._stage_began, self.batch_size
        self.metrics.stage = Stage.TEST
        try:
            yield
        finally:
            self.metrics.stage = Stage.TRAIN
        if self.state.feed is not None:
            self.counters.step, self.metrics.stage, self.metrics.epoch, self._stage_began, self.batch_size = before
            for module, training in modes.items():
                module.training = training

    @contextlib.contextmanager
    def ending_stage(self, stage: Stage, *, ends_epoch: bool) -> Iterator[float]:
        """Yield the stage's loss for ``on_stage_end``. A checkpoint saved there resumes after the stage."""
        seconds = time.perf_counter() - self._stage_began
        if stage is Stage.TRAIN:
            self.metrics.write_training_row()
            self.state.position.remaining, self.state.hook_rng = "valid", None
        if ends_epoch:
            self._finish_epoch()
        loss = self.metrics.stage_loss()
        self.metrics.write_stage_loss(loss)
        if self.autosave is not None:
            self.autosave.before_stage_end()
        yield loss
        if stage is Stage.TRAIN:
            self.state.attributes.end_training()
        self.metrics.end_stage(loss, seconds)
        self.counters.step = 0

    def add_to_window(self, batch: Any, weight: float, examples: float) -> Window:
        """Count a micro-batch in, and open a window for it if none is open."""
        self.counters.step += 1
        window = self.updater.window
        if window is None:
            self.counters.global_step += 1
            self.alarms.before_window()
            window = self.updater.open_window(weight, self.options.grad_accumulation_factor)
        if self.alarms.armed:
            self.alarms.note_batch(batch)
        window.batches.append(batch)
        window.weights.append(weight)
        window.examples += examples
        window.turns = 0
        return window

    def close_window(self, window: Window) -> None:
        """Let the metrics, the recovery and the checkpoints have their turn, in that order."""
        self.updater.close_window(window)
        self.metrics.note_window(window)
        self.alarms.after_window(window)
        if self.autosave is not None:
            self.autosave.after_window(window)

    def answer(self, alarm: Alarm, window: Window) -> None:
        """End the window that an alarm has cut short, and recover or raise."""
        if alarm.record is not None:
            self.metrics.note_window(window)
        self.alarms.respond(alarm, window if alarm.record is not None else None)

    def _finish_epoch(self) -> None:
        position = self.state.position
        position.remaining, position.last_finished = None, position.epoch
        position.finished += 1
        self.counters.epochs += 1

    @contextlib.contextmanager
    def _reporting(self) -> Iterator[None]:
        if self.state.was_loaded:
            message = f"Resuming after step {self.counters.global_step}."
            logger.info(message)
            self.metrics.event("resume", message)
        try:
            yield
        except (TrainingDiverged, SystemExit):
            raise
        except BaseException as error:
            self.metrics.event("crash", "".join(traceback.format_exception_only(error)).strip())
            raise
        else:
            self.metrics.event("end", f"Training finished at step {self.counters.global_step}.")
        finally:
            if summary := self.updater.skips.summary():
                logger.warning(summary)


def _output_folder(options: RunOptions) -> Path | None:
    if options.output_folder is None or replaying():
        return None
    folder = Path(options.output_folder)
    # A debug run starts from step 0, and would set a real run's metrics aside.
    return folder / "debug" if options.debug and (folder / "metrics.jsonl").exists() else folder
