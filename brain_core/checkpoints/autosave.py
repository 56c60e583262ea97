"""The Brain's side of checkpointing: what it registers, when it saves, and stopping on a signal."""

from __future__ import annotations

import contextlib
import logging
import signal
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from brain_core.checkpoints.checkpointer import Checkpointer
from brain_core.checkpoints.errors import NonFiniteState
from brain_core.checkpoints.hooks import find_load_hook
from brain_core.checkpoints.preemption import Preemption
from brain_core.checkpoints.registration import unregistered
from brain_core.data.feed import Feed
from brain_core.distributed.collectives import broadcast
from brain_core.distributed.group import is_main
from brain_core.distributed.shards import local_part
from brain_core.guards.guard import Verdict
from brain_core.guards.panel import Alarm
from brain_core.interop import speechbrain
from brain_core.logs import logger
from brain_core.options import RunOptions
from brain_core.rng import capture_rng
from brain_core.state import TrainingState
from brain_core.update.gradients import tensor_norms
from brain_core.update.reading import to_host
from brain_core.update.window import Window

# SpeechBrain's key for the same thing, which its users' retention predicates test for.
AUTOMATIC = "brain_intra_epoch_ckpt"
# One more than the latest, to fall back on if that is damaged.
_KEPT = 2
_END = object()


class Autosave:
    """Saves between windows when an interval is up, after each epoch, and before obeying a signal."""

    def __init__(self, checkpointer: Any, state: TrainingState, options: RunOptions) -> None:
        self.checkpointer = checkpointer
        self._state, self._options = state, options
        self._preemption = Preemption()
        self._last_step, self._last_time = 0, 0.0
        # A later Brain on the same checkpointer, as in a notebook, takes over the names that this one adds.
        self._own: set[str] = vars(checkpointer).setdefault("_added_by_brain", set())
        self._earlier: set[tuple[Any, ...]] = set()
        self._weights: list[nn.Parameter] = []
        if options.debug:
            self._redirect()
        state.recoverables = checkpointer.recoverables
        state.updater.requests = self._requests
        self._add_state()

    def register(self) -> bool:
        """Add what the user has not of the modules, optimizers and schedulers. Return whether anything was new."""
        recoverables = self.checkpointer.recoverables
        if vars(self.checkpointer)["_last_brain"] is not self._state:
            self._add_state()
        missing = unregistered(self._state, list(recoverables.values()))
        for name, (part, optional) in missing.items():
            while name in recoverables and name not in self._own:
                name += "_"
            self._add(name, part, optional=optional)
        return bool(missing)

    def recover(self, max_key: str | None = None, min_key: str | None = None) -> None:
        """Load the latest checkpoint, or the best by a key, unless memory holds it already."""
        self.register()
        if max_key is not None or min_key is not None or not self._state.is_current:
            found = self.checkpointer.recover_if_possible(max_key=max_key, min_key=min_key)
            if found is None and self._options.test_only and not self._options.debug:
                logger.warning(
                    f"test_only found no checkpoint in {self.checkpointer.checkpoints_dir}, so the weights "
                    "being tested are those that the modules were built with."
                )

    @contextlib.contextmanager
    def holding_folder(self) -> Iterator[None]:
        """Keep other runs out of the checkpoint folder, and catch signals, inside the block."""
        with contextlib.ExitStack() as stack:
            if isinstance(self.checkpointer, Checkpointer):
                self.checkpointer._claim()
                stack.callback(self.checkpointer._release)
            stack.enter_context(self._preemption.listening())
            yield

    def start(self, feed: Feed) -> None:
        """Take on a fit's training data."""
        registered = any(part is feed.loader for part in self.checkpointer.recoverables.values())
        feed.restored_elsewhere = registered and find_load_hook(feed.loader) is not None
        if (self._options.ckpt_interval_steps or self._options.ckpt_interval_minutes) and not feed.resumes_exactly:
            logger.warning(
                "The training loader cannot save its position, so a resume in mid-epoch loads the epoch's "
                "earlier batches again, and may not be exact. Pass fit a map-style data set, or a loader with "
                "state_dict such as torchdata's StatefulDataLoader."
            )

    @contextlib.contextmanager
    def validating(self) -> Iterator[Callable[[Iterator[Any]], Iterator[Any]]]:
        """Enter before ``on_stage_start``. Yields a wrapper for the batches, which obeys a signal between them.

        A hook may have swapped in averaged weights, which must not be saved as the run's own. Then the signal
        waits for the stage's end, as it does if the training stage has left the Brain objects that cannot be saved.
        """
        self._weights = [weight for weight in self._state.layout.modules.parameters() if weight.requires_grad]
        before = self._weight_norms()

        def interruptible(batches: Iterator[Any]) -> Iterator[Any]:
            device = self._state.layout.mesh.device
            self._state.validation_rng = capture_rng(device)
            patient = False
            while True:
                batch = next(batches, _END)
                # With sharded data, a rank that has finished goes on answering until all have.
                busy, caught = self._state.layout.mesh.largest(batch is not _END, self._preemption.caught)
                if not busy:
                    return
                if caught and not patient:
                    changed = to_host(before) != to_host(self._weight_norms()) or not self._state.attributes.complete
                    patient = bool(self._state.layout.mesh.largest(changed)[0])
                    if not patient:
                        self.stop(caught)
                if batch is not _END:
                    yield batch

        try:
            yield interruptible
        finally:
            self._state.validation_rng = None

    def restart_intervals(self) -> None:
        """Count the intervals from now."""
        self._last_step, self._last_time = self._state.counters.global_step, time.monotonic()

    def after_window(self, window: Window) -> None:
        """Save, or save and stop, if that is what the ranks agreed on in the window's update."""
        if self._state.layout.mesh.ranks == 1:
            caught, timed = self._requests()
        elif window.reading is not None:
            caught, timed = window.reading.signal, window.reading.save
        else:
            return
        if caught:
            self.stop(caught)
        steps = self._options.ckpt_interval_steps
        if timed or (steps and self._state.counters.global_step // steps > self._last_step // steps):
            self._save()

    def before_stage_end(self) -> None:
        """Note the checkpoints that are there, to tell whether ``on_stage_end`` leaves a new one."""
        self._earlier = self._listing()

    def after_epoch(self) -> None:
        """Save, unless a hook just has, and obey any signal."""
        if not self._is_saved():
            self._save()
        self.restart_intervals()
        if caught := self._state.layout.mesh.largest(self._preemption.caught)[0]:
            self.stop(caught)

    def stop(self, caught: int) -> None:
        """Save, and exit with the status that a shell gives to death by that signal."""
        outcome = "Run the same command again to resume."
        if not self._is_saved():
            try:
                self._save()
            except Alarm as alarm:
                outcome = f"Nothing was saved. {alarm}"
        message = f"Stopped by {signal.Signals(caught).name} at step {self._state.counters.global_step}. {outcome}"
        logger.warning(message)
        self._state.metrics.event("preempted", message)
        raise SystemExit(128 + caught)

    def _is_saved(self) -> bool:
        """A hook's retention rule may have deleted what it has just saved."""
        return broadcast(self._state.saved_at == self._state.moment and bool(self._listing() - self._earlier))

    def _listing(self) -> set[tuple[Any, ...]]:
        found = self.checkpointer.list_checkpoints() if is_main() else []
        return {(checkpoint.path, checkpoint.meta["unixtime"]) for checkpoint in found}

    def _requests(self) -> tuple[int, bool]:
        minutes = self._options.ckpt_interval_minutes
        return self._preemption.caught, bool(minutes and time.monotonic() - self._last_time >= 60 * minutes)

    def _weight_norms(self) -> list[Tensor]:
        weights = [weight for weight in self._weights if not nn.parameter.is_lazy(weight)]
        return tensor_norms([local_part(weight) for weight in weights])

    def _save(self) -> None:
        position, step = self._state.position, self._state.counters.global_step
        epoch = position.finished + (position.remaining is not None) if position.epoch is None else position.epoch
        self.restart_intervals()
        try:
            self.checkpointer.save_and_keep_only(
                meta={AUTOMATIC: True, "epoch": epoch, "step": step},
                end_of_epoch=position.remaining is None,
                num_to_keep=_KEPT,
                importance_keys=[],  # SpeechBrain's Checkpointer appends to its default, and slows with each save.
                ckpt_predicate=_is_automatic,
                verbosity=logging.DEBUG,
            )
        except NonFiniteState as error:
            self._state.saved_at = None
            raise Alarm(f"Training diverged by step {step}: {error}", Verdict.alarm(str(error)), None, None) from None
        self.restart_intervals()

    def _add_state(self) -> None:
        vars(self.checkpointer)["_last_brain"] = self._state
        self._add("brain", self._state, optional=True)

    def _add(self, name: str, part: Any, *, optional: bool) -> None:
        self._own.add(name)
        if isinstance(self.checkpointer, Checkpointer):
            self.checkpointer.add_recoverable(name, part, optional_load=optional)
        else:
            speechbrain.add_recoverable(self.checkpointer, name, part)

    def _redirect(self) -> None:
        """A debug run must neither resume a real run nor push out its checkpoints."""
        self._scratch = tempfile.TemporaryDirectory(prefix="brain_core_debug_")
        self.checkpointer.checkpoints_dir = Path(broadcast(self._scratch.name))


def _is_automatic(checkpoint: Any) -> bool:
    meta: Mapping[str, Any] = checkpoint.meta
    return AUTOMATIC in meta
