"""When a run saves by itself, and stopping it on a signal or at a deadline."""

from __future__ import annotations

import abc
import contextlib
import signal
import time
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from torch import Tensor, nn

from brain_core.callback import Batches, BuiltIn, Callback, Priority
from brain_core.checkpoints.checkpointer import Checkpointer
from brain_core.checkpoints.errors import CheckpointError, NonFiniteState
from brain_core.context import RunContext
from brain_core.distributed.shards import local_part
from brain_core.exits import is_pruning, say
from brain_core.guards.guard import TrainingDiverged
from brain_core.host import to_host
from brain_core.logs import announce, logger
from brain_core.options import SAVE_MINUTES, RunOptions
from brain_core.protocols import Run
from brain_core.records import Step
from brain_core.resume.fits import Fits
from brain_core.resume.lone_save import LoneSave
from brain_core.resume.marks import state_marks
from brain_core.resume.position import ResumeState
from brain_core.resume.saves import Saves
from brain_core.signals import GivenUp, Preemption
from brain_core.stage import Stage
from brain_core.state.discovery import Discovery
from brain_core.update.gradients import tensor_norms

_END = object()
_RESUME = "Run the same command again to resume."
# The ranks agree on a deadline as on a signal. This is the number of SIGALRM, which no handler of ours catches.
_OUT_OF_TIME = 14


class Deadline(BuiltIn, abc.ABC):
    """A callback that has the run save and stop as a signal does, but only once the fit has made a step."""

    @abc.abstractmethod
    def note_chance(self) -> None:
        """The run could save and stop here."""

    @abc.abstractmethod
    def is_near(self) -> bool:
        """Whether the run must take this chance to stop, or the one at the end of the step in progress."""


class SaveRequests:
    """What this rank wants done between two windows. The update tells the other ranks."""

    def __init__(self, options: RunOptions, discovery: Discovery) -> None:
        self._options = options
        self._discovery = discovery
        self.preemption = Preemption()
        self.deadlines: list[Deadline] = []
        self.last_save = time.monotonic()

    def stop_signal(self) -> int:
        """The signal that this rank has caught, or the one that stands for a deadline, or 0."""
        is_near = self.deadlines and any(deadline.is_near() for deadline in self.deadlines)
        return self.preemption.caught or (_OUT_OF_TIME if is_near else 0)

    def read(self) -> tuple[int, bool]:
        """This rank's :meth:`stop_signal`, and whether it asks for a save.

        A save is requested when the interval is up, or when a background save has failed: the next save raises that.
        """
        minutes = self._options.ckpt_interval_minutes
        checkpointer = self._discovery.checkpointer
        is_due = bool(minutes and time.monotonic() - self.last_save >= 60 * minutes)
        return self.stop_signal(), is_due or (isinstance(checkpointer, Checkpointer) and checkpointer.writer.has_failed)


class Autosave(BuiltIn):
    """Saves between windows when an interval is up, after each epoch, and before a signal or an error ends the run."""

    priority = Priority.CHECKPOINTS

    def __init__(
        self, context: RunContext, saves: Saves, resume: ResumeState, fits: Fits, requests: SaveRequests
    ) -> None:
        self._context = context
        self._loop = context.loop
        self._mesh = context.mesh
        self._counters = context.counters
        self._options = context.options
        self._driver = context.driver
        self._saves = saves
        self._resume = resume
        self._fits = fits
        self._requests = requests
        self._preemption = requests.preemption
        self._last_step = 0
        self._has_stepped = False
        self._lone_save: LoneSave | None = None
        self._is_hook_half_done = False  # The running hook has already trained, in an inner fit.
        # What tells whether a hook has changed the run since the last training batch.
        self._weights: list[Tensor] = []
        self._norms_before: list[Tensor] = []
        self._marks: list[Any] = []
        # The Brain's objects before the epoch's training, and whether training has added or replaced any.
        self._objects_before: dict[str, int] = {}
        self._has_left_objects = False

    @contextlib.contextmanager
    def standing_by(self) -> Iterator[None]:
        """Hold the checkpoint folder, and catch signals, from before a checkpoint is loaded."""
        if self._saves.checkpointer is not None:
            listening = self._preemption.listening(self._progress, self._can_give_up)
            with listening, self._saves.holding_folder(), contextlib.ExitStack() as stack:
                stack.callback(setattr, self, "_lone_save", None)
                stack.callback(self._requests.deadlines.clear)
                stack.push(lambda kind, error, trace: self._saves.finish(error))  # A callback may save at the very end.
                yield
            return
        if self._has_interval():
            logger.warning("A checkpoint interval is set, but the Brain has no checkpointer, so nothing is saved.")
        yield

    def for_inner_fit(self) -> Callback:
        """Save nothing until the hook that called the inner fit returns. Return this callback's stand-in for that fit.

        Before an epoch's first batch the last checkpoint lacks only that hook's work, so a signal need not wait.
        """
        self._is_hook_half_done = True
        feed = self._loop.run.feed
        position = self._loop.run.position
        is_saved = feed is None or (position.remaining == "train" and not feed.taken)
        return _AfterEachStep(self._give_up) if self._saves.checkpointer is not None and is_saved else Callback()

    def on_fit_start(self, run: Run) -> None:
        self._is_hook_half_done = False
        self._has_stepped = False
        self._requests.deadlines[:] = [each for each in self._context.callbacks.members if isinstance(each, Deadline)]
        feed = self._loop.run.feed
        if self._saves.checkpointer is not None and self._has_interval() and feed and not feed.resumes_exactly:
            logger.warning(
                "The training loader cannot save its position, so a resume in mid-epoch loads the epoch's "
                "earlier batches again, and may not be exact. Pass fit a map-style data set, or a loader with "
                "state_dict such as torchdata's StatefulDataLoader."
            )
        if self._saves.checkpointer is not None and self._mesh.ranks > 1:
            self._lone_save = LoneSave(self._context)
        if self._saves.is_resuming:
            announce(message := f"Resuming after step {self._counters.global_step}.")
            self._context.event("resume", message)
        if self._saves.checkpointer is not None and self._fits.starts_over:
            # Until a checkpoint has this fit, the run looks finished, and would refuse a change that mends a crash.
            with contextlib.suppress(CheckpointError):  # A new lazy layer has no state yet.
                self._save()
        self._restart_intervals()
        self._note_weights()
        self._has_left_objects = False
        self._note_objects()

    @contextlib.contextmanager
    def around_batches(self, run: Run, stage: Stage, batches: Batches) -> Iterator[Batches]:
        self._is_hook_half_done = False
        yield self._interruptible(batches) if self._saves.checkpointer is not None and stage is Stage.VALID else batches
        if self._saves.checkpointer is not None:
            self._saves.note_listing()
            if stage is Stage.TRAIN:
                self._note_weights()

    def on_step_end(self, run: Run, step: Step) -> None:
        """Save, or save and stop, if that is what the ranks agreed on in the window's update."""
        self._is_hook_half_done = False
        if not self._saves.has_checkpointer or (requests := self._agreed_requests(step)) is None:
            return
        caught, timed = requests
        self._has_stepped = True
        self._note_chance()
        if self._context.state.callbacks:
            self._saves.outdate()
        if caught:
            self._stop(caught)
        steps = self._options.ckpt_interval_steps
        if self._loop.is_validation_due:
            self._note_weights()
        if timed or (steps and self._counters.global_step // steps > self._last_step // steps):
            self._save()

    def on_stage_end(self, run: Run, stage: Stage, metrics: Mapping[str, float], epoch: Any) -> None:
        """After an epoch, save unless a hook just has, and obey any signal.

        A deadline waits for the next step, since this epoch may have been the last.
        """
        self._is_hook_half_done = False
        if self._saves.checkpointer is None:
            return
        self._note_weights()
        if self._loop.is_in_turn:
            before = self._objects_before
            self._note_objects()
            self._has_left_objects = stage is Stage.TRAIN and bool(self._objects_before.items() - before.items())
        if self._loop.position.remaining is not None:
            # A resume takes the latest checkpoint, so it must include the callbacks' state after this stage.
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
        self._saves.finish(error, uploads=error is None)  # After an error the save comes first.
        is_the_users = isinstance(error, Exception) and not isinstance(error, TrainingDiverged | CheckpointError)
        if self._saves.checkpointer is None or is_pruning(error) or not (is_the_users or isinstance(error, GivenUp)):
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
            return self._requests.read()
        return step.updates[-1].stats.signal, step.updates[-1].stats.save

    def _binding(self, caught: int) -> int:
        """The signal to obey where a stop discards work. A deadline waits for a step, so that each start gets on."""
        return 0 if caught == _OUT_OF_TIME and not self._has_stepped else caught

    def _note_chance(self) -> None:
        for deadline in self._requests.deadlines:
            deadline.note_chance()

    def _give_up(self, step: Step) -> None:
        if (requests := self._agreed_requests(step)) is None:
            return
        self._note_chance()
        if caught := self._binding(requests[0]):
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
        before = self._loop.state_dict()
        window = self._driver.window
        cut_short = " What its hooks had still to do is lost." if window is not None and window.applied else ""
        try:
            self._resume.step_back(self._driver.give_up())
            step = self._counters.global_step
            if not step or self._saves.has_saved(step):
                return ""
            self._save()
            self._saves.wait_for_writer()
        except Exception as failure:  # The error that led here is the one to raise.
            return f"The steps since the last checkpoint could not be saved: {failure}"
        finally:
            self._loop.load_state_dict(before)  # The counters still say where the error came.
        with contextlib.suppress(CheckpointError):  # It is logged.
            self._saves.upload()  # Now, since the other ranks wait for this one, and then exit.
        return f"The run is saved as it was after step {step}.{cut_short} {_RESUME}"

    def _can_give_up(self) -> bool:
        """Whether a stuck step can be abandoned for a save. With several ranks it cannot: it waits in a collective."""
        return self._mesh.ranks == 1 and self._is_whole()

    def _is_whole(self) -> bool:
        """Whether a resume from this process's present state would be right."""
        if not self._loop.is_fitting:
            return True
        if self._is_hook_half_done:
            return False
        if self._resume.is_among_batches:
            return self._driver.is_between_updates()
        return self._is_as_trained() and self._marks == state_marks(
            self._context.state
        )  # A resume runs the hook again.

    def _is_as_trained(self) -> bool:
        """Whether no hook has swapped other weights in, and training has left no unsavable objects on the Brain."""
        return to_host(self._norms_before) == to_host(self._weight_norms()) and not self._has_left_objects

    def _interruptible(self, batches: Batches) -> Batches:
        """Obey a signal or a deadline between the batches of a validation.

        A hook may have swapped in averaged weights, which must not be saved as the run's own. Then the signal
        waits for the stage's end, as it does if the training stage has left the Brain objects that cannot be saved.
        """
        patient = False
        has_chances = bool(self._requests.deadlines) and self._is_as_trained()
        while True:
            batch = next(batches, _END)
            if has_chances:
                self._note_chance()
            # With sharded data, a rank that has finished goes on answering until all have.
            busy, caught = self._mesh.largest(batch is not _END, self._binding(self._requests.stop_signal()))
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
        cause = "the time limit" if caught == _OUT_OF_TIME else signal.Signals(caught).name
        message = f"Stopped by {cause} at step {self._counters.global_step}. {outcome}"
        logger.warning(message)
        self._context.event("preempted", message)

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
        self._last_step = self._counters.global_step
        self._requests.last_save = time.monotonic()

    def _note_weights(self) -> None:
        """Remember enough to tell later whether a hook or a callback has changed the weights or the other state."""
        if self._saves.checkpointer is not None:
            self._weights = [weight for weight in self._context.modules.parameters() if weight.requires_grad]
            self._norms_before = self._weight_norms()
            self._marks = state_marks(self._context.state)

    def _note_objects(self) -> None:
        """A resume at the validation would lack an object that the training stage's hooks have made for it."""
        if self._saves.checkpointer is not None:
            self._objects_before = self._context.state.attributes.own_objects()

    def _progress(self) -> object:
        return self._counters.global_step, self._loop.frame.step

    def _weight_norms(self) -> list[Tensor]:
        return tensor_norms([local_part(weight) for weight in self._weights if not nn.parameter.is_lazy(weight)])


class _AfterEachStep(BuiltIn):
    priority = Priority.CHECKPOINTS

    def __init__(self, call: Callable[[Step], None]) -> None:
        self._call = call

    def on_step_end(self, run: Run, step: Step) -> None:
        self._call(step)
