"""A run's dealings with its checkpointer: registering its state, resuming from it, and saving through it."""

from __future__ import annotations

import contextlib
import logging
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from brain_core.checkpoints.checkpointer import Checkpointer
from brain_core.checkpoints.errors import NonFiniteState
from brain_core.checkpoints.hooks import find_load_hook
from brain_core.distributed.collectives import broadcast
from brain_core.distributed.group import is_main
from brain_core.guards.guard import Alarm
from brain_core.logs import logger
from brain_core.options import RunOptions
from brain_core.spans import Spans
from brain_core.state.brain_file import BrainFile
from brain_core.state.registration import unregistered
from brain_core.state.run import BRAIN, RunState

# SpeechBrain's key for the same thing, which its users' retention predicates test for.
_AUTOMATIC = "brain_intra_epoch_ckpt"
# One more than the latest, to fall back on if that is damaged.
_KEPT = 2


class Saves:
    """Keeps a run in its checkpointer. Without one, it does nothing.

    Args:
        add_to_foreign: Adds a recoverable, by name, to a checkpointer that is not ours.
    """

    def __init__(
        self,
        state: RunState,
        file: BrainFile,
        options: RunOptions,
        spans: Spans,
        add_to_foreign: Callable[[Any, str, Any], None],
    ) -> None:
        self._state, self._file, self._options, self._spans = state, file, options, spans
        self._add_to_foreign = add_to_foreign
        self.checkpointer: Any = None
        self._fit_finished = False
        self._earlier: set[tuple[Any, ...]] = set()

    @property
    def is_resuming(self) -> bool:
        """Whether the fit goes on from a checkpoint."""
        return self._file.was_loaded

    def use(self, checkpointer: Any) -> None:
        """Checkpoint through this object from now on."""
        self.checkpointer = checkpointer
        if checkpointer is None:
            return
        # A later Brain on the same checkpointer, as in a notebook, takes over the names that this one adds.
        self._own: set[str] = vars(checkpointer).setdefault("_added_by_brain", set())
        if self._options.debug:  # It must neither resume a real run nor push out its checkpoints.
            self._scratch = tempfile.TemporaryDirectory(prefix="brain_core_debug_")
            checkpointer.checkpoints_dir = Path(broadcast(self._scratch.name))
        self._state.follow(checkpointer.recoverables)
        self._take_over()

    def register(self) -> bool:
        """Add what the user has not of the modules, optimizers and schedulers. Return whether anything was new."""
        if self.checkpointer is None:
            return False
        recoverables = self.checkpointer.recoverables
        if recoverables.get(BRAIN) is not self._file:
            self._take_over()
        missing = unregistered(self._state, list(recoverables.values()))
        for name, (part, optional) in missing.items():
            while name in recoverables and name not in self._own:
                name += "_"
            self._add(name, part, optional=optional)
        return bool(missing)

    def recover(self, max_key: str | None = None, min_key: str | None = None) -> None:
        """Load the latest checkpoint, or the best by a key, unless memory holds the end of the last fit."""
        self.register()
        is_current = self._fit_finished and not self._file.was_loaded
        if self.checkpointer is None or (is_current and max_key is None and min_key is None):
            return
        found = self.checkpointer.recover_if_possible(max_key=max_key, min_key=min_key)
        if found is None and self._options.test_only and not self._options.debug:
            logger.warning(
                f"test_only found no checkpoint in {self.checkpointer.checkpoints_dir}, so the weights "
                "being tested are those that the modules were built with."
            )

    def restores(self, loader: Any) -> bool:
        """Whether the checkpointer puts this loader back in its place."""
        recoverables = self.checkpointer.recoverables.values() if self.checkpointer is not None else ()
        return any(part is loader for part in recoverables) and find_load_hook(loader) is not None

    def holding_folder(self) -> contextlib.AbstractContextManager[None]:
        """Keep other runs out of the checkpoint folder inside the block."""
        return self.checkpointer._claimed() if isinstance(self.checkpointer, Checkpointer) else contextlib.nullcontext()

    @contextlib.contextmanager
    def fitting(self) -> Iterator[bool]:
        """Yield whether the fit goes on from an earlier one."""
        # An on_fit_start of the user's may have loaded a checkpoint before all that it holds was registered.
        if self.register() and self._file.was_loaded:
            self.recover()
        resume = self.checkpointer is not None and (self._file.was_loaded or self._fit_finished)
        self._fit_finished = False
        try:
            yield resume
            self._fit_finished = True
        finally:
            self._file.was_loaded = False

    def save(self) -> None:
        """Save, and keep the latest of such saves. State that is not finite is an alarm."""
        position, step = self._state.bookmark.progress.position, self._state.counters.global_step
        epoch = position.finished + (position.remaining is not None) if position.epoch is None else position.epoch
        try:
            self.checkpointer.save_and_keep_only(
                meta={_AUTOMATIC: True, "epoch": epoch, "step": step},
                end_of_epoch=position.remaining is None,
                num_to_keep=_KEPT,
                importance_keys=[],  # SpeechBrain's Checkpointer appends to its default, and slows with each save.
                ckpt_predicate=lambda checkpoint: _AUTOMATIC in checkpoint.meta,
                verbosity=logging.DEBUG,
            )
        except NonFiniteState as error:
            self._file.saved_at = None
            raise Alarm(f"Training diverged by step {step}: {error}") from None

    def take_stock(self) -> None:
        """Note the checkpoints that are there, to tell whether a hook leaves a new one."""
        self._earlier = self._listing()

    def is_saved(self) -> bool:
        """Whether a checkpoint holds this moment. A hook's retention rule may have deleted what it has just saved."""
        # A hook saves before the callbacks have had their turn.
        is_this_moment = self._file.saved_at == self._state.bookmark.progress.moment and not self._state.callbacks
        return broadcast(is_this_moment and bool(self._listing() - self._earlier))

    def _listing(self) -> set[tuple[Any, ...]]:
        found = self.checkpointer.list_checkpoints() if is_main() else []
        return {(checkpoint.path, checkpoint.meta["unixtime"]) for checkpoint in found}

    def _take_over(self) -> None:
        self._add(BRAIN, self._file, optional=True)
        if isinstance(self.checkpointer, Checkpointer):
            self.checkpointer._report_to(self._spans)

    def _add(self, name: str, part: Any, *, optional: bool) -> None:
        self._own.add(name)
        if isinstance(self.checkpointer, Checkpointer):
            self.checkpointer.add_recoverable(name, part, optional_load=optional)
        else:
            self._add_to_foreign(self.checkpointer, name, part)
