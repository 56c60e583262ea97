"""A run's dealings with its checkpointer: registering its state, and saving through it."""

from __future__ import annotations

import contextlib
import logging
import tempfile
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

from torch.nn.parameter import is_lazy

from brain_core.callback import built_in
from brain_core.checkpoints.checkpointer import Checkpointer, Client, expected_of
from brain_core.checkpoints.errors import CheckpointError
from brain_core.checkpoints.hooks import find_load_hook
from brain_core.checkpoints.manifest import BRAIN, REFERENCE
from brain_core.checkpoints.preflight import try_checkpoint_folder
from brain_core.checkpoints.remote.mirror import Mirror
from brain_core.checkpoints.store import SET_ASIDE
from brain_core.context import RunContext
from brain_core.distributed.collectives import broadcast, in_step, run_on_main
from brain_core.distributed.group import is_main
from brain_core.guards.damage import Doubt
from brain_core.protocols import Stateful
from brain_core.resume.brain_file import BrainFile
from brain_core.resume.fits import Fits
from brain_core.resume.good import AUTOMATIC, after_the_last_good, kept_as_best, set_aside, step_of
from brain_core.resume.marks import state_marks
from brain_core.resume.registration import FoundParts, unregistered
from brain_core.resume.settings import Settings
from brain_core.signals import uninterrupted
from brain_core.spans import NOTHING, Context
from brain_core.state.run import is_address

# One more than the latest, to fall back on if that is damaged.
_KEPT = 2
_BYTES_PER_WEIGHT = 12  # In fp32, with Adam's two moments.
_SCRATCH = "brain_core_debug_"


class Saves(Client):
    """Keeps a run in its checkpointer. Without one, it does nothing.

    Args:
        adapt: Wraps another library's checkpointer, to give it our ``add_recoverable`` and ``serve``.
        reference: The last good weights, which a checkpoint holds only if it ``needs_reference``.

    Attributes:
        around_load: Gives the context in which a checkpoint is loaded, whoever asks for that.
        has_fitted: Whether a fit has begun.
    """

    def __init__(
        self,
        context: RunContext,
        file: BrainFile,
        settings: Settings,
        fits: Fits,
        adapt: Callable[[Any], Any],
        reference: Stateful,
        needs_reference: Callable[[], bool],
    ) -> None:
        self._context = context
        self._file = file
        self._settings = settings
        self._fits = fits
        self._adapt = adapt
        self._reference = reference
        self._needs_reference = needs_reference
        self.spans = context.spans
        self.found = FoundParts(context.state)
        self.around_load: weakref.WeakMethod[Callable[[Path], Context]] | None = None
        self.has_fitted = False
        self._earlier: set[tuple[Any, ...]] = set()
        self.has_checkpointer = False
        self._is_saving_unasked = False
        self._has_changed_since_save: Callable[[], bool] = bool

    @property
    def checkpointer(self) -> Any:
        """The Brain's checkpointer. It is looked up and not stored, since it holds this object."""
        return self._context.state.discovery.checkpointer

    @property
    def is_resuming(self) -> bool:
        """Whether the fit goes on from a checkpoint."""
        return self._file.was_loaded

    # What the checkpointer asks of its client

    @property
    def is_rerun(self) -> bool:
        return self._context.loop.frame.is_rerun

    def before_save(self) -> None:
        context = self._context
        for callback in built_in(dict.fromkeys([*context.callbacks.members, *context.state.callbacks.values()])):
            callback.before_save(context.brain)
        self._register_found(self.found.changed())
        self._register_reference(self._context.loop.is_fitting and self._needs_reference())
        if self._context.loop.is_fitting and not self._is_saving_unasked:
            self._has_changed_since_save = self._watch_state()

    def before_load(self, checkpoint: Any) -> None:
        self._register_found(self.found.named(checkpoint.paramfiles))
        self._reference.load_state_dict({"weights": {}, "sizes": {}})
        self._register_reference(REFERENCE in checkpoint.paramfiles)

    def loading(self, path: Path) -> Context:
        around = None if self.around_load is None else self.around_load()
        return NOTHING if around is None else around(path)

    def spared(self, checkpoints: Sequence[Any], unwritten: Any = None) -> set[Path]:
        """The checkpoints that retention must keep: the last good ones, those of finished fits, and the best."""
        last_good, later = self._split(checkpoints, self._context.damage.suspected, unwritten)
        good = [last_good] if last_good is not None and later else []
        weights = (each for each in self._context.modules.parameters() if not is_lazy(each))
        times = self._fits.needed(sum(each.numel() for each in weights) * _BYTES_PER_WEIGHT)
        needed = [each for each in checkpoints if each.meta["unixtime"] in times]
        return {each.path for each in (*good, *needed, *kept_as_best([*filter(self.is_rival, checkpoints)]))}

    def is_rival(self, checkpoint: Any) -> bool:
        return self._fits.is_rival(checkpoint)

    def note_keys(self, max_keys: Iterable[str], min_keys: Iterable[str]) -> None:
        self._file.ranked_by |= {(key, "max") for key in max_keys} | {(key, "min") for key in min_keys}

    @property
    def wants_fallback(self) -> bool:
        return self._context.loop.is_fitting

    # Registering

    def use(self, checkpointer: Any) -> None:
        """Checkpoint through this object from now on. The caller keeps it alive."""
        self._context.state.discovery.checkpointer = checkpointer
        self.has_checkpointer = checkpointer is not None
        if checkpointer is None:
            return
        # A later Brain on the same checkpointer, as in a notebook, takes over the names that this one adds.
        self._own: set[str] = vars(checkpointer).setdefault("_added_by_brain", set())
        self._settings.shared = vars(checkpointer).setdefault("_built_for_brain", {})
        self._take_over()
        if self._context.options.is_throwaway:  # It must neither resume a real run nor push out its checkpoints.
            # Ranks on other nodes see the real folder's file system, and not this node's temporary files.
            shared = _nearest_folder(checkpointer.checkpoints_dir) if self._context.mesh.ranks > 1 else None
            self._scratch = tempfile.TemporaryDirectory(prefix=_SCRATCH, dir=shared if is_main() else None)
            checkpointer.checkpoints_dir = Path(broadcast(self._scratch.name))
        if self._mirror is not None:
            self._mirror.follow(self._context.folder)

    def register(self, *, may_be_absent: bool = False) -> bool:
        """Add the modules, optimizers and schedulers that the user has not registered. Return whether any was new.

        Earlier checkpoints may lack what a hook adds once a fit has begun, and with ``may_be_absent`` any new part.
        """
        if self.checkpointer is None:
            return False
        recoverables = self.checkpointer.recoverables
        if recoverables.get(BRAIN) is not self._file:
            self._take_over()
        declared = [part for name, part in recoverables.items() if not is_address(name)]
        missing = unregistered(self._context, declared)
        for name, (part, optional) in missing.items():
            while name in recoverables and name not in self._own:
                name += "_"
            self._add(name, part, optional=optional or may_be_absent or self.has_fitted)
        self._context.state.find()
        self._settings.note()
        return bool(missing)

    def replace(self, old: object, new: object) -> None:
        """Register ``new`` under the names that ``old`` had."""
        for name in self.names_of(old) if new is not old else ():
            self._store.add_recoverable(name, new, optional_load=False)

    def names_of(self, part: object) -> list[str]:
        """The part's names among the recoverables."""
        return [name for name, each in getattr(self.checkpointer, "recoverables", {}).items() if each is part]

    def restores(self, loader: Any) -> bool:
        """Whether the checkpointer puts this loader back in its place."""
        return bool(self.names_of(loader)) and find_load_hook(loader) is not None

    # Saving

    @contextlib.contextmanager
    def holding_folder(self) -> Iterator[None]:
        """Keep other runs out of the checkpoint folder inside the block, and make sure now that it can be used."""
        is_ours = isinstance(self.checkpointer, Checkpointer)
        try:
            with self.checkpointer.claimed(needs_remote=True) if is_ours else contextlib.nullcontext():
                if is_ours:
                    try_checkpoint_folder(self.checkpointer.checkpoints_dir)
                yield
        finally:
            self._has_changed_since_save = bool

    def save(self) -> None:
        """Save an automatic checkpoint, and delete all but the latest automatic ones."""
        position = self._context.loop.position
        epoch = position.finished + (position.remaining is not None) if position.epoch is None else position.epoch
        self._has_changed_since_save = bool  # No user code runs before the next check.
        self._is_saving_unasked = True
        try:
            self.checkpointer.save_and_keep_only(
                meta={AUTOMATIC: True, "epoch": epoch, "step": self._context.counters.global_step},
                end_of_epoch=position.remaining is None,
                num_to_keep=_KEPT,
                importance_keys=[],  # SpeechBrain's Checkpointer appends to its default, and slows with each save.
                ckpt_predicate=lambda checkpoint: AUTOMATIC in checkpoint.meta,
                verbosity=logging.DEBUG,
            )
        except BaseException:
            self._file.saved_at = None
            raise
        finally:
            self._is_saving_unasked = False

    def wait(self, *, together: bool = True) -> None:
        """Wait until all saves are written and uploaded, and raise errors: on all ranks, if they call ``together``."""
        self.wait_for_writer(together=together)
        self._wait_for_uploads(together=together)

    def finish(self, error: BaseException | None, *, uploads: bool = True) -> None:
        """Wait for saves and ``uploads`` at a fit's end. If ``error`` ended the fit, a failure is only logged."""
        with contextlib.nullcontext() if error is None else contextlib.suppress(Exception):
            self.wait_for_writer(together=error is None)
        if uploads and not isinstance(error, KeyboardInterrupt):
            with contextlib.nullcontext() if error is None else contextlib.suppress(Exception):
                self.upload(together=error is None)

    def upload(self, *, together: bool = True) -> None:
        """Bring any remote up to date, with the metrics since the last save, and wait for that."""
        if self._mirror is not None and is_main():
            self._mirror.uploader.request()
        self._wait_for_uploads(together=together)

    def latest_time(self) -> float | None:
        """The ``unixtime`` of the latest checkpoint, if there is one. Every rank must call this."""
        return run_on_main(lambda: max((unixtime for _, unixtime in self._listing()), default=None))

    def note_listing(self) -> None:
        """Note the checkpoints that are there, to tell whether a hook leaves a new one."""
        self._earlier = self._listing()

    def has_new(self) -> bool:
        """Whether a checkpoint has appeared since :meth:`note_listing`. A hook's retention may delete its own save."""
        return broadcast(bool(self._listing() - self._earlier))

    def is_saved(self) -> bool:
        """Whether a checkpoint holds this moment, with all that the hook which saved it has done since."""
        is_same_moment = broadcast(self._file.saved_at == self._context.loop.moment)
        return is_same_moment and self.has_new() and not self._context.mesh.largest(self._has_changed_since_save())[0]

    def outdate(self) -> None:
        """Called when a callback may have changed its state, with no step made."""
        self._file.saved_at = self._file.saved_at and self._file.saved_at[:1]

    def has_saved(self, step: int) -> bool:
        """Whether the last save or load was at that step."""
        return self._file.saved_at is not None and self._file.saved_at[0] == step

    # The last good checkpoint

    def describe_good(self) -> str:
        """A sentence that names the last good checkpoint, if later ones are bad. Every rank must call this."""
        good, later = self._good_and_later()
        return f"The last good checkpoint is {good.path}, of step {step_of(good)}." if good and later else ""

    def retreat(self) -> str:
        """Have the same command go on from the last good checkpoint, and return what to tell the user of that."""
        if self.checkpointer is None:
            return ""
        folder = Path(self.checkpointer.checkpoints_dir)
        good, later = self._good_and_later()
        told = f"The last good checkpoint is {good.path}, of step {step_of(good)}." if good else ""
        if not later:
            return told and f"{told} The same command goes on from it."
        try:
            run_on_main(set_aside, [later, folder])
        except OSError as error:
            return f"{told} The later ones are bad, but cannot be moved ({error}): move them away before you resume."
        self._file.saved_at = None
        with contextlib.suppress(CheckpointError):  # It is logged, and tried again.
            self.upload()  # On every rank, since a launcher kills the rest once one has exited.
        aside = folder / SET_ASIDE
        if good is None:
            return f"No checkpoint is from before the trouble. All are now in {aside}, so the run starts afresh."
        return f"{told} The run goes on from it, and the {len(later)} later one(s) are now in {aside}."

    # Details

    def _good_and_later(self) -> tuple[Any, list[Any]]:
        if self.checkpointer is None:
            return None, []
        return run_on_main(lambda: self._split(self.checkpointer.list_checkpoints(), self._context.damage.proven))

    def _split(
        self, checkpoints: Sequence[Any], doubt_at: Callable[[int], Doubt], unwritten: Any = None
    ) -> tuple[Any, list[Any]]:
        now = self._context.counters.global_step
        return after_the_last_good(checkpoints, lambda each: doubt_at(now if each is unwritten else step_of(each)))

    def _listing(self) -> set[tuple[Any, ...]]:
        found = expected_of(self.checkpointer) if is_main() and self.checkpointer is not None else []
        return {(path, meta["unixtime"]) for path, meta, _ in found}

    def _watch_state(self) -> Callable[[], bool]:
        context = self._context
        marks = state_marks(context.state)
        options = dict(vars(context.options))
        has_other_attributes = context.state.attributes.watch()
        return lambda: marks != state_marks(context.state) or options != vars(context.options) or has_other_attributes()

    def _register_found(self, parts: dict[str, Any]) -> None:
        recoverables = self.checkpointer.recoverables
        for name in [name for name in recoverables if name in self._own and is_address(name) and name not in parts]:
            del recoverables[name]
        for name, part in parts.items():
            if recoverables.get(name) is not part:
                self._add(name, part, optional=True)

    def _register_reference(self, is_wanted: bool) -> None:
        if is_wanted:
            self._add(REFERENCE, self._reference, optional=True)
        else:
            self.checkpointer.recoverables.pop(REFERENCE, None)

    def wait_for_writer(self, *, together: bool = True) -> None:
        """The first half of :meth:`wait`: all saves are on the disk."""
        checkpointer = self.checkpointer
        if not (isinstance(checkpointer, Checkpointer) and checkpointer.writer.background):
            return
        try:
            with self.spans.span("checkpoint"):
                in_step(checkpointer.writer.wait) if together else checkpointer.writer.wait()
        except BaseException:
            self._file.saved_at = None
            raise

    def _wait_for_uploads(self, *, together: bool) -> None:
        if (mirror := self._mirror) is not None:
            with self.spans.span("checkpoint"), uninterrupted():
                in_step(mirror.uploader.wait) if together else mirror.uploader.wait()

    @property
    def _mirror(self) -> Mirror | None:
        return self.checkpointer.mirror if isinstance(self.checkpointer, Checkpointer) else None

    @property
    def _store(self) -> Any:
        checkpointer = self.checkpointer
        return checkpointer if isinstance(checkpointer, Checkpointer) else self._adapt(checkpointer)

    def _take_over(self) -> None:
        self._add(BRAIN, self._file, optional=True)
        self._store.serve(self)

    def _add(self, name: str, part: Any, *, optional: bool) -> None:
        self._own.add(name)
        self._store.add_recoverable(name, part, optional_load=optional)


def _nearest_folder(path: Path) -> Path:
    """The path or the first of its parents that exists, and that an earlier debug run will not delete."""
    path = Path(path).absolute()
    return next(each for each in (path, *path.parents) if each.is_dir() and not each.name.startswith(_SCRATCH))
