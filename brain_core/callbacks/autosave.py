"""When a run saves by itself, and stopping it on a signal."""

from __future__ import annotations

import contextlib
import signal
import time
from collections.abc import Iterator, Mapping

from torch import Tensor, nn

from brain_core.callback import Batches, Callback
from brain_core.distributed.shards import local_part
from brain_core.guards.guard import Alarm
from brain_core.logs import logger
from brain_core.options import RunOptions
from brain_core.protocols import EventSink, Run
from brain_core.records import Step
from brain_core.signals import Preemption
from brain_core.stage import Stage
from brain_core.state.run import RunState
from brain_core.state.saves import Saves
from brain_core.update.gradients import tensor_norms
from brain_core.update.reading import to_host

_END = object()


class Autosave(Callback):
    """Saves between windows when an interval is up, after each epoch, and before obeying a signal."""

    def __init__(self, saves: Saves, state: RunState, options: RunOptions, event: EventSink) -> None:
        self._saves, self._state, self._options, self._event = saves, state, options, event
        self._mesh, self._counters = state.layout.mesh, state.counters
        self._preemption = Preemption()
        self._weights: list[Tensor] = []
        self._norms_before: list[Tensor] = []
        self._restart_intervals()

    def requests(self) -> tuple[int, bool]:
        """This rank's caught signal, and whether its clock asks for a save. The update tells the other ranks."""
        minutes = self._options.ckpt_interval_minutes
        return self._preemption.caught, bool(minutes and time.monotonic() - self._last_time >= 60 * minutes)

    @contextlib.contextmanager
    def standing_by(self) -> Iterator[None]:
        """Hold the checkpoint folder, and catch signals, from before a checkpoint is loaded."""
        if self._saves.checkpointer is not None:
            with self._saves.holding_folder(), self._preemption.listening():
                yield
            return
        if self._has_interval():
            logger.warning("A checkpoint interval is set, but the Brain has no checkpointer, so nothing is saved.")
        yield

    def on_fit_start(self, run: Run) -> None:
        feed = self._state.bookmark.feed
        if self._saves.checkpointer is not None and self._has_interval() and feed and not feed.resumes_exactly:
            logger.warning(
                "The training loader cannot save its position, so a resume in mid-epoch loads the epoch's "
                "earlier batches again, and may not be exact. Pass fit a map-style data set, or a loader with "
                "state_dict such as torchdata's StatefulDataLoader."
            )
        if self._saves.is_resuming:
            logger.info(message := f"Resuming after step {self._counters.global_step}.")
            self._event("resume", message)
        self._restart_intervals()
        self._note_weights()

    @contextlib.contextmanager
    def around_batches(self, run: Run, stage: Stage, batches: Batches) -> Iterator[Batches]:
        yield self._interruptible(batches) if self._saves.checkpointer is not None and stage is Stage.VALID else batches
        if self._saves.checkpointer is not None:
            self._saves.take_stock()

    def on_step_end(self, run: Run, step: Step) -> None:
        """Save, or save and stop, if that is what the ranks agreed on in the window's update."""
        if self._saves.checkpointer is None or step.alarmed:
            return
        if self._mesh.ranks == 1:
            caught, timed = self.requests()
        elif step.updates:
            caught, timed = step.updates[-1].reading.signal, step.updates[-1].reading.save
        else:
            return
        if caught:
            self._stop(caught)
        steps = self._options.ckpt_interval_steps
        if timed or (steps and self._counters.global_step // steps > self._last_step // steps):
            self._save()

    def on_stage_end(self, run: Run, stage: Stage, metrics: Mapping[str, float]) -> None:
        """After an epoch, save unless a hook just has, and obey any signal."""
        if self._saves.checkpointer is None or self._state.bookmark.progress.position.remaining is not None:
            self._note_weights()
            return
        if not self._saves.is_saved():
            self._save()
        self._restart_intervals()
        if caught := self._mesh.largest(self._preemption.caught)[0]:
            self._stop(caught)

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
                swapped = to_host(self._norms_before) != to_host(self._weight_norms())
                patient = bool(self._mesh.largest(swapped or not self._state.bookmark.attributes.complete)[0])
                if not patient:
                    self._stop(caught)
            if batch is not _END:
                yield batch

    def _stop(self, caught: int) -> None:
        """Save, and exit with the status that a shell gives to death by that signal."""
        outcome = "Run the same command again to resume."
        if not self._saves.is_saved():
            try:
                self._save()
            except Alarm as alarm:
                outcome = f"Nothing was saved. {alarm}"
        message = f"Stopped by {signal.Signals(caught).name} at step {self._counters.global_step}. {outcome}"
        logger.warning(message)
        self._event("preempted", message)
        raise SystemExit(128 + caught)

    def _save(self) -> None:
        try:
            self._saves.save()
        finally:
            self._restart_intervals()

    def _has_interval(self) -> bool:
        return bool(self._options.ckpt_interval_steps or self._options.ckpt_interval_minutes)

    def _restart_intervals(self) -> None:
        self._last_step, self._last_time = self._counters.global_step, time.monotonic()

    def _note_weights(self) -> None:
        """Remember the weights' norms, before any hook or callback of the validation that comes next."""
        if self._saves.checkpointer is not None and self._state.bookmark.progress.position.remaining == "valid":
            self._weights = [weight for weight in self._state.layout.modules.parameters() if weight.requires_grad]
            self._norms_before = self._weight_norms()

    def _weight_norms(self) -> list[Tensor]:
        return tensor_norms([local_part(weight) for weight in self._weights if not nn.parameter.is_lazy(weight)])
