"""When a run saves by itself, and stopping it on a signal."""

from __future__ import annotations

import contextlib
import signal
import time
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from torch import Tensor, nn

from brain_core.callback import Batches, Callback
from brain_core.checkpoints.errors import CheckpointError, NonFiniteState
from brain_core.distributed.shards import local_part
from brain_core.exits import say
from brain_core.guards.guard import TrainingDiverged
from brain_core.logs import announce, logger
from brain_core.options import SAVE_MINUTES, RunOptions
from brain_core.protocols import EventSink, Run
from brain_core.records import Step
from brain_core.signals import GivenUp, Preemption
from brain_core.stage import Stage
from brain_core.state.lone_save import LoneSave
from brain_core.state.run import RunState
from brain_core.state.saves import Saves
from brain_core.update.driver import Driver
from brain_core.update.gradients import tensor_norms
from brain_core.update.reading import to_host

_END = object()
_RESUME = "Run the same command again to resume."


class Autosave(Callback):
    """Saves between windows when an interval is up, after each epoch, and before a signal or an error ends the run."""

    def __init__(self, saves: Saves, state: RunState, driver: Driver, options: RunOptions, event: EventSink) -> None:
        self._saves, self._state, self._driver, self._options, self._event = saves, state, driver, options, event
        self._mesh, self._counters = state.layout.mesh, state.counters
        self._preemption = Preemption(lambda: (self._counters.global_step, self._counters.step), self._can_give_up)
        self._weights: list[Tensor] = []
        self._norms_before: list[Tensor] = []
        self._marks: list[Any] = []
        self._lone_save: LoneSave | None = None
        self._is_hook_half_done = False  # It has trained, in a fit of its own.
        self._restart_intervals()

    def requests(self) -> tuple[int, bool]:
        """This rank's caught signal, and whether it asks for a save. The update tells the other ranks.

        It asks when its clock says so, and when a save in the background has failed: the next one raises that error.
        """
        minutes = self._options.ckpt_interval_minutes
        is_due = bool(minutes and time.monotonic() - self._last_time >= 60 * minutes)
        return self._preemption.caught, is_due or self._state.writer.has_failed

    @contextlib.contextmanager
    def standing_by(self) -> Iterator[None]:
        """Hold the checkpoint folder, and catch signals, from before a checkpoint is loaded."""
        if self._saves.checkpointer is not None:
            with self._preemption.listening(), self._saves.holding_folder(), contextlib.ExitStack() as stack:
                stack.push(lambda kind, error, trace: self._saves.finish(error))  # A callback may save at the very end.
                yield
            return
        if self._has_interval():
            logger.warning("A checkpoint interval is set, but the Brain has no checkpointer, so nothing is saved.")
        yield

    def for_inner_fit(self) -> Callback:
        """Save nothing until the hook that has called that fit returns. Give what stands for this callback in it.

        Before an epoch's first batch the last checkpoint has all but that hook, so a signal need not wait for it.
        """
        self._is_hook_half_done = True
        feed, position = self._state.bookmark.feed, self._state.bookmark.progress.outer_position
        is_saved = feed is None or (position.remaining == "train" and not feed.taken)
        return _AfterEachStep(self._give_up) if self._saves.checkpointer is not None and is_saved else Callback()

    def on_fit_start(self, run: Run) -> None:
        self._is_hook_half_done = False
        feed = self._state.bookmark.feed
        if self._saves.checkpointer is not None and self._has_interval() and feed and not feed.resumes_exactly:
            logger.warning(
                "The training loader cannot save its position, so a resume in mid-epoch loads the epoch's "
                "earlier batches again, and may not be exact. Pass fit a map-style data set, or a loader with "
                "state_dict such as torchdata's StatefulDataLoader."
            )
        if self._saves.checkpointer is not None and self._mesh.ranks > 1:
            self._lone_save = LoneSave(self._state, self._saves.checkpointer)
        if self._saves.is_resuming:
            announce(message := f"Resuming after step {self._counters.global_step}.")
            self._event("resume", message)
        if self._saves.checkpointer is not None and self._state.fits.starts_over:
            # Until a checkpoint has this fit, the run looks finished, and would refuse a change that mends a crash.
            with contextlib.suppress(CheckpointError):  # A new lazy layer has no state yet.
                self._save()
        self._restart_intervals()
        self._note_weights()

    @contextlib.contextmanager
    def _around_batches(self, run: Run, stage: Stage, batches: Batches) -> Iterator[Batches]:
        self._is_hook_half_done = False
        yield self._interruptible(batches) if self._saves.checkpointer is not None and stage is Stage.VALID else batches
        if self._saves.checkpointer is not None:
            self._saves.take_stock()
            if stage is Stage.TRAIN:
                self._note_weights()

    def on_step_end(self, run: Run, step: Step) -> None:
        """Save, or save and stop, if that is what the ranks agreed on in the window's update."""
        self._is_hook_half_done = False
        if self._saves.checkpointer is None or (requests := self._agreed_requests(step)) is None:
            return
        caught, timed = requests
        if self._state.callbacks:
            self._saves.outdate()
        if caught:
            self._stop(caught)
        steps = self._options.ckpt_interval_steps
        if self._state.bookmark.progress.is_validation_due:
            self._note_weights()
        if timed or (steps and self._counters.global_step // steps > self._last_step // steps):
            # No code of the user's has run since the turn of the snapshots.
            with self._state.writer.staging.borrowing(self._counters.global_step):
                self._save()

    def on_stage_end(self, run: Run, stage: Stage, metrics: Mapping[str, float], epoch: Any) -> None:
        """After an epoch, save unless a hook just has, and obey any signal."""
        self._is_hook_half_done = False
        if self._saves.checkpointer is None:
            return
        self._note_weights()
        if self._state.bookmark.progress.position.remaining is not None:
            # A resume takes the latest checkpoint, so that must not lack what the callbacks have made of this stage.
            if stage is Stage.VALID and self._saves.has_new() and not self._saves.is_saved():
                self._save()
            return
        if not self._saves.is_saved():
            self._save()
        self._restart_intervals()
        if caught := self._mesh.largest(self._preemption.caught)[0]:
            self._stop(caught)

    def on_fit_end(self, run: Run, error: BaseException | None) -> None:
        """Save the finished steps if the user's code or data has raised an error, or a stuck step was given up."""
        self._saves.finish(error)
        is_the_users = isinstance(error, Exception) and not isinstance(error, TrainingDiverged | CheckpointError)
        if self._saves.checkpointer is None or not (is_the_users or isinstance(error, GivenUp)):
            return
        outcome = self._save_finished_steps()
        if isinstance(error, GivenUp):
            self._say_stopped(self._preemption.caught, outcome or _RESUME)
        elif outcome:
            (say if self._mesh.rank else logger.warning)(outcome)

    def _agreed_requests(self, step: Step) -> tuple[int, bool] | None:
        if step.alarmed or self._driver.is_accumulating or not (step.updates or self._mesh.ranks == 1):
            return None
        if self._mesh.ranks == 1:
            return self.requests()
        return step.updates[-1].reading.signal, step.updates[-1].reading.save

    def _give_up(self, step: Step) -> None:
        if (requests := self._agreed_requests(step)) and (caught := requests[0]):
            self._say_stopped(caught, f"The inner fit is not saved, and will start again. {_RESUME}")
            raise SystemExit(128 + caught)

    def _save_finished_steps(self) -> str:
        obstacle = self._lone_save.obstacle() if self._lone_save else None
        if obstacle or not self._is_whole():
            why = obstacle or "The error has left the state half changed"
            return f"{why}, so the steps since the last checkpoint are not saved."
        with self._lone_save.turn() if self._lone_save else contextlib.nullcontext(True) as is_saver:
            return self._step_back_and_save() if is_saver else ""

    def _step_back_and_save(self) -> str:
        counts, window = self._state.capture(["counters"]), self._driver.window
        cut_short = " What its hooks had still to do is lost." if window is not None and window.applied else ""
        try:
            self._state.bookmark.step_back(self._driver.give_up())
            step = self._counters.global_step
            if not step or self._saves.has_saved(step):
                return ""
            self._save()
            self._saves.wait()
        except Exception as failure:  # The error that led here is the one to raise.
            return f"The steps since the last checkpoint could not be saved: {failure}"
        finally:
            self._state.restore(counts)  # They still say where the error came.
        return f"The run is saved as it was after step {step}.{cut_short} {_RESUME}"

    def _can_give_up(self) -> bool:
        """Whether a stuck step can be left for a save. Among ranks it waits in a collective, and cannot."""
        return self._mesh.ranks == 1 and self._is_whole()

    def _is_whole(self) -> bool:
        """Whether a resume from this process's present state would be right."""
        bookmark = self._state.bookmark
        if bookmark.feed is None:
            return True
        if self._is_hook_half_done:
            return False
        if bookmark.is_among_batches:
            return self._driver.is_between_updates()
        return self._is_as_trained() and self._marks == self._state.marks()  # A resume runs the hook again.

    def _is_as_trained(self) -> bool:
        """Whether no hook has swapped other weights in, and all that training has left the Brain can be saved."""
        return to_host(self._norms_before) == to_host(self._weight_norms()) and self._state.bookmark.attributes.complete

    def _interruptible(self, batches: Batches) -> Batches:
        """Obey a signal between the batches of a validation.

        A hook may have swapped in averaged weights, which must not be saved as the run's own. Then the signal
        waits for the stage's end, as it does if the training stage has left the Brain objects that cannot be saved.
        """
        patient = False
        while True:
            batch = next(batches, _END)
            # With sharded data, a rank that has finished goes on answering until all have.
            busy, caught = self._mesh.largest(batch is not _END, self._preemption.caught)
            if not busy:
                return
            if caught and not patient:
                patient = bool(self._mesh.largest(not self._is_as_trained())[0])
                if not patient:
                    self._stop(caught)
            if batch is not _END:
                yield batch

    def _stop(self, caught: int) -> None:
        """Save, and exit with the status that a shell gives to death by that signal."""
        outcome = _RESUME
        if not self._saves.is_saved():
            try:
                self._save()
            except NonFiniteState as error:
                outcome = f"Nothing was saved. Training diverged by step {self._counters.global_step}: {error}"
        self._saves.wait()
        self._say_stopped(caught, outcome)
        raise SystemExit(128 + caught)

    def _say_stopped(self, caught: int, outcome: str) -> None:
        message = f"Stopped by {signal.Signals(caught).name} at step {self._counters.global_step}. {outcome}"
        logger.warning(message)
        self._event("preempted", message)

    def _save(self) -> None:
        try:
            self._saves.save()
        finally:
            self._restart_intervals()

    def _has_interval(self) -> bool:
        """Whether the user has asked for saves inside an epoch."""
        has_own_minutes = self._options.ckpt_interval_minutes not in (None, 0, SAVE_MINUTES)
        return has_own_minutes or bool(self._options.ckpt_interval_steps)

    def _restart_intervals(self) -> None:
        self._last_step, self._last_time = self._counters.global_step, time.monotonic()

    def _note_weights(self) -> None:
        """Remember enough to tell later whether a hook or a callback has changed the weights or the other state."""
        if self._saves.checkpointer is not None:
            self._weights = [weight for weight in self._state.layout.modules.parameters() if weight.requires_grad]
            self._norms_before, self._marks = self._weight_norms(), self._state.marks()

    def _weight_norms(self) -> list[Tensor]:
        return tensor_norms([local_part(weight) for weight in self._weights if not nn.parameter.is_lazy(weight)])


class _AfterEachStep(Callback):
    def __init__(self, call: Callable[[Step], None]) -> None:
        self._call = call

    def on_step_end(self, run: Run, step: Step) -> None:
        self._call(step)
