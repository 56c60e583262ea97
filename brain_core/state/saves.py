"""A run's dealings with its checkpointer: registering its state, resuming from it, and saving through it."""

from __future__ import annotations

import contextlib
import logging
import tempfile
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from brain_core.checkpoints.checkpointer import Checkpointer, Client, expected_of
from brain_core.checkpoints.encoding import decode, read_state
from brain_core.checkpoints.errors import CheckpointError
from brain_core.checkpoints.hooks import find_load_hook
from brain_core.checkpoints.manifest import BRAIN
from brain_core.checkpoints.retention import Predicate
from brain_core.checkpoints.speechbrain import own_file, read_text_state
from brain_core.checkpoints.store import probe
from brain_core.checkpoints.wrappers import write_marks
from brain_core.checkpoints.writer import Writer
from brain_core.distributed.collectives import broadcast, in_step, run_on_main
from brain_core.distributed.group import is_main
from brain_core.logs import announce, logger, some_of
from brain_core.options import RunOptions
from brain_core.spans import Spans
from brain_core.state.brain_file import BrainFile
from brain_core.state.built import Change, changes_between
from brain_core.state.fits import Epochs
from brain_core.state.good import (
    AUTOMATIC,
    SET_ASIDE,
    after_the_last_good,
    check_direction,
    kept_as_best,
    set_aside,
    step_of,
)
from brain_core.state.migrations import migrated
from brain_core.state.registration import unregistered
from brain_core.state.run import RunState

# One more than the latest, to fall back on if that is damaged.
_KEPT = 2
# What must be known of a checkpoint before it is loaded.
_READ_AHEAD = ("built", "replacement", "fits", "position", "counters", "ranked_by")


class Saves(Client):
    """Keeps a run in its checkpointer. Without one, it does nothing.

    Args:
        adapt: Gives a checkpointer that is not ours the methods ``add_recoverable`` and ``_serve`` of ours.
        on_load: Is called after each load.

    Attributes:
        changes: The settings of optimizers and schedulers that differ from those of the loaded checkpoint's command.
        kept_from_checkpoint: Those in which a checkpoint without a record of its command has won.
    """

    def __init__(
        self,
        state: RunState,
        file: BrainFile,
        options: RunOptions,
        spans: Spans,
        adapt: Callable[[Any], Any],
        on_load: Callable[[], None],
    ) -> None:
        self._state, self._file, self._options, self.spans, self._adapt = state, file, options, spans, adapt
        self.checkpointer: Any = None
        self._fit_finished = self._has_fitted = False
        self._earlier: set[tuple[Any, ...]] = set()
        self._source: Path | None = None
        self.changes: list[Change] = []
        self.kept_from_checkpoint: list[Change] = []
        self._on_load = on_load
        self._is_current = False  # Memory holds the weights to go on with, so no checkpoint need be loaded.
        self._is_testing = self._is_recovering = False
        self._marks_after_test: object = None
        self._end_of_fit: Mapping[str, Any] = {}
        self._prepare: Callable[[], None] | None = None

    @property
    def is_resuming(self) -> bool:
        """Whether the fit goes on from a checkpoint."""
        return self._file.was_loaded

    @property
    def loaded_identity(self) -> Mapping[str, Any]:
        """What that checkpoint says of its experiment."""
        return self._file.identity if self._file.was_loaded else {}

    @property
    def has_loaded_this_fit(self) -> bool:
        """Whether it was saved in the fit that the Brain is now making again."""
        return self._file.was_loaded and self._file.fit == self._state.fits.number

    # Registering

    def use(self, checkpointer: Any) -> None:
        """Checkpoint through this object from now on."""
        self.checkpointer = checkpointer
        if checkpointer is None:
            return
        self._store = checkpointer if isinstance(checkpointer, Checkpointer) else self._adapt(checkpointer)
        # A later Brain on the same checkpointer, as in a notebook, takes over the names that this one adds.
        self._own: set[str] = vars(checkpointer).setdefault("_added_by_brain", set())
        self._state.settings.shared = vars(checkpointer).setdefault("_built_for_brain", {})
        if self._options.is_throwaway:  # It must neither resume a real run nor push out its checkpoints.
            self._scratch = tempfile.TemporaryDirectory(prefix="brain_core_debug_")
            checkpointer.checkpoints_dir = Path(broadcast(self._scratch.name))
        self._state.follow(checkpointer.recoverables)
        if isinstance(checkpointer, Checkpointer):
            self._state.origins = checkpointer._origins
        self._state.writer = checkpointer._writer if isinstance(checkpointer, Checkpointer) else Writer()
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
            self._add(name, part, optional=optional or self._has_fitted)  # Earlier checkpoints lack what a hook adds.
        self._state.settings.note()
        return bool(missing)

    def replace(self, old: object, new: object) -> None:
        """Save a part under the names that the one before it had."""
        for name in self.names_of(old) if new is not old else ():
            self._store.add_recoverable(name, new, optional_load=False)

    def names_of(self, part: object) -> list[str]:
        """Those under which it is among the recoverables."""
        return [name for name, each in getattr(self.checkpointer, "recoverables", {}).items() if each is part]

    def restores(self, loader: Any) -> bool:
        """Whether the checkpointer puts this loader back in its place."""
        return bool(self.names_of(loader)) and find_load_hook(loader) is not None

    # Loading

    def choose_fit(self, epochs: Epochs) -> None:
        """Find which of the run's fits a call with these epochs is, and so which checkpoint it goes on from."""
        fits = self._state.fits
        if not self._fit_finished:
            self._read_fits()
        fits.choose(epochs)
        is_altered = self._marks_after_test not in (None, write_marks(self._state.layout.modules))
        self._is_current = (self._is_current or is_altered) and fits.is_next and self._fit_finished
        if self._is_current and self._file.was_loaded:
            # The user has chosen or altered a checkpoint's weights. The run goes on with them, from where it had come.
            self._state.bookmark.go_on_from(self._end_of_fit)
            self._file.was_loaded = False

    def record(self, max_key: str | None = None, min_key: str | None = None) -> dict[str, Any]:
        """The Brain's state in the checkpoint that is about to be loaded, but for each rank's own."""
        self.wait()  # A failed save must not be among the errors that are passed over.
        self.register()  # What the command has built is noted first.
        if not self._would_load(max_key, min_key):
            return {}
        if not self._has_fitted and self._state.fits.number < 0:
            self._read_fits()
        return self._read(max_key, min_key, self._choice(max_key, min_key))

    def resume(self) -> None:
        """Load the latest checkpoint. A lower rate for a run that has diverged is tried on its last good one."""
        self._recover()
        rates = [(old, new) for _, setting, old, new in self.changes if setting == "lr" and None not in (old, new)]
        is_lowered, health = any(new < old for old, new in rates), self._state.health
        if self.is_resuming and is_lowered and health.is_wrecked() and not self._state.fits.is_passed_over:
            good, later = self._good_and_later(since_best=True)
            if good is not None and later:
                logger.warning(
                    f"By the latest checkpoint {health.findings()[0]}. {self.retreat(since_best=True)} If that was "
                    "meant to happen, put them back and move the good one away."
                )
                epochs = self._state.fits.epochs
                self._read_fits()
                self._state.fits.choose(epochs)
                self._recover()

    @contextlib.contextmanager
    def choosing_for_test(self) -> Iterator[None]:
        """For ``on_evaluate_start``. What that loads is for the test alone, and no fit goes on from it."""
        self._is_testing = True
        try:
            yield
        finally:
            self._is_testing = False

    @contextlib.contextmanager
    def testing(self) -> Iterator[None]:
        """For a whole test. The next fit must keep what the user does to the weights that it leaves."""
        try:
            yield
        finally:
            if self.checkpointer is not None and self._state.bookmark.feed is None:
                self._marks_after_test = write_marks(self._state.layout.modules)

    def choose_for_test(self, hparams: Mapping[str, Any], max_key: str | None, min_key: str | None) -> None:
        """Load the best checkpoint by a key, or else the run's latest weights, unless memory holds those.

        Raises:
            CheckpointError: If the weights that are asked for cannot be had.
        """
        key = min_key if max_key is None else max_key
        if self._state.bookmark.feed is not None or self.checkpointer is None:
            if key is not None:
                reason = (
                    "the Brain has no checkpointer" if self.checkpointer is None else "inside fit nothing is loaded"
                )
                raise CheckpointError(
                    f"There is no checkpoint to choose by {key!r}, since {reason}. To test the weights in memory, give "
                    "no key."
                )
            return
        if self.register() and self._is_current and self._file.was_loaded:
            self._load_again()
        if self._would_load(max_key, min_key):
            self._state.identity.note_settings(hparams, Path(self.checkpointer.checkpoints_dir))
            check_direction(self.record(max_key, min_key), max_key, min_key)
            self._check_found(self._recover(max_key, min_key), max_key, min_key)
        if self._source is not None and self._state.health.is_wrecked() and (good := self.describe_good()):
            logger.warning(f"The weights being tested are from after the run had diverged. {good}")

    def describe_weights(self) -> str:
        """Where the weights in memory come from."""
        step = self._state.counters.global_step
        if self._source is not None and self._state.bookmark.feed is None:
            return f"the weights of step {step}, from {self._source}"
        return f"the weights in memory, at step {step}" if step else "the weights that the modules were built with"

    def announce_weights(self, use: str) -> None:
        """Say which weights a test has. Unless they are those just trained, that is news in a notebook too."""
        is_news = self.checkpointer is not None and not self._is_current and self._state.bookmark.feed is None
        (announce if is_news else logger.info)(f"{use} {self.describe_weights()}.")

    @contextlib.contextmanager
    def before_each_load(self, prepare: Callable[[], None]) -> Iterator[None]:
        """Inside the block a hook may load by itself, and what it has built must be known before that."""
        outer, self._prepare = self._prepare, prepare
        try:
            yield
        finally:
            self._prepare = outer

    @contextlib.contextmanager
    def loading(self, path: Path) -> Iterator[None]:
        if self._prepare is not None:
            self._prepare()
        settings = self._state.settings
        settings.note()
        self._file.built = None
        self._file.identity = {}
        yield
        if self._state.bookmark.feed is None:  # What the user loads by hand is what they ask for.
            self._is_current = not (self._is_testing or self._is_recovering or self._prepare)
        self._on_load()
        self._source, built = path, self._file.built
        self.changes = [] if built is None else changes_between(built, settings.built)
        self.kept_from_checkpoint = settings.discrepancies() if built is None and self._file.was_loaded else []
        settings.apply(built)

    def _would_load(self, max_key: str | None, min_key: str | None) -> bool:
        return self.checkpointer is not None and not (self._is_current and max_key is None and min_key is None)

    def _choice(self, max_key: str | None, min_key: str | None) -> Predicate | None:
        """Which checkpoints a load may choose among."""
        fits = self._state.fits
        if not self._is_testing:
            return fits.holds_state
        if fits.is_passed_over and not fits.keeps_checkpoints:
            return None
        if max_key is None and min_key is None:
            return fits.holds_state if fits.is_passed_over else None
        return fits.is_rival

    def _recover(self, max_key: str | None = None, min_key: str | None = None) -> Any:
        self.register()
        if not self._would_load(max_key, min_key):
            return None
        choice = self._choice(max_key, min_key)
        if not self._is_testing and self._state.fits.is_passed_over and not self._read(None, None, choice):
            return None
        self._is_recovering = True
        try:
            return self.checkpointer.recover_if_possible(max_key=max_key, min_key=min_key, ckpt_predicate=choice)
        finally:
            self._is_recovering = False

    def _load_again(self) -> None:
        """The user has loaded a checkpoint before the modules were among the recoverables."""
        self._is_current = False
        for checkpoint in self.checkpointer.list_checkpoints():
            if checkpoint.path == self._source:
                self.checkpointer.load_checkpoint(checkpoint)
                self._is_current = True

    def _check_found(self, found: Any, max_key: str | None, min_key: str | None) -> None:
        folder, key = self.checkpointer.checkpoints_dir, min_key if max_key is None else max_key
        if found is None:
            if (key is not None or self._options.test_only) and not self._options.is_throwaway:
                cause = "test_only is set" if key is None else f"The best checkpoint by {key!r} is asked for"
                raise CheckpointError(
                    f"{cause}, but there is no {'such ' * (key is not None)}checkpoint in {folder}. Check that path. "
                    "To test the weights in memory, give no key and leave test_only unset, or use no checkpointer."
                )
            return
        if isinstance(self.checkpointer, Checkpointer):
            run_on_main(
                self.checkpointer._refuse_second_best, [found, max_key, min_key, self._choice(max_key, min_key)]
            )
        self._state.fits.note_test(found.meta["unixtime"])
        if not self._has_fitted and (
            differences := self._state.identity.differences(self._file.identity, of_fit=False)
        ):
            logger.warning(
                f"The command differs from the one that trained these weights: {some_of(differences, 8, '; ')}."
            )

    def _read_fits(self) -> None:
        if self.checkpointer is not None:
            self.wait()
            self._state.fits.read(self._read(None, None, None))

    def _read(self, max_key: str | None, min_key: str | None, choice: Predicate | None) -> dict[str, Any]:
        def read() -> dict[str, Any]:
            with contextlib.suppress(CheckpointError, OSError, LookupError):  # The load will say what is wrong.
                for found in self.checkpointer.find_checkpoints(None, max_key, min_key, choice, max_num_checkpoints=1):
                    path = own_file(Path(found.paramfiles[BRAIN]))
                    state = read_text_state(None, path, found.meta.get("end-of-epoch", True)) or read_state(path)
                    saved = migrated(state, self._state.layout.mesh)
                    return {key: decode(saved.get(key)) for key in _READ_AHEAD} | {"meta": found.meta}
            return {}

        return run_on_main(read)

    # A fit

    @contextlib.contextmanager
    def holding_folder(self) -> Iterator[None]:
        """Keep other runs out of the checkpoint folder inside the block, and make sure now that it can be used."""
        is_ours = isinstance(self.checkpointer, Checkpointer)
        with self.checkpointer._claimed() if is_ours else contextlib.nullcontext():
            if is_ours:
                run_on_main(probe, [self.checkpointer.checkpoints_dir])
            yield

    def catch_up(self) -> None:
        """An ``on_fit_start`` of the user's may have loaded a checkpoint before all that it holds was registered."""
        if self.register() and self._file.was_loaded:
            self._recover()

    @contextlib.contextmanager
    def fitting(self) -> Iterator[bool]:
        """Yield whether the fit goes on from an earlier one."""
        resume = self.checkpointer is not None and (self._file.was_loaded or self._fit_finished)
        self.changes = (self.changes if self._file.was_loaded else []) + self._state.switches.start()
        if not self._file.was_loaded:
            self._state.health.begin()
        self._fit_finished = self._is_current = False
        self._has_fitted = True
        self._marks_after_test = None
        try:
            yield resume
            self._fit_finished = True
            self._end_of_fit = self._state.bookmark.progress.state_dict()
            self._is_current = self.has_loaded_this_fit or not self._state.fits.is_passed_over
            latest = run_on_main(lambda: max((unixtime for _, unixtime in self._listing()), default=None))
            self._state.fits.finish(self._state.bookmark.progress.position.epoch, latest)
        finally:
            self._file.was_loaded, self._source = False, None

    # Saving

    def save(self) -> None:
        """Save, and keep the latest of such saves."""
        position, step = self._state.bookmark.progress.position, self._state.counters.global_step
        epoch = position.finished + (position.remaining is not None) if position.epoch is None else position.epoch
        try:
            self.checkpointer.save_and_keep_only(
                meta={AUTOMATIC: True, "epoch": epoch, "step": step},
                end_of_epoch=position.remaining is None,
                num_to_keep=_KEPT,
                importance_keys=[],  # SpeechBrain's Checkpointer appends to its default, and slows with each save.
                ckpt_predicate=lambda checkpoint: AUTOMATIC in checkpoint.meta,
                verbosity=logging.DEBUG,
            )
        except BaseException:
            self._file.saved_at = None
            raise

    def wait(self, *, together: bool = True) -> None:
        """Wait for a save in the background, and raise its error: on all ranks, if they call this ``together``."""
        if not (writer := self._state.writer).background:
            return
        try:
            with self.spans.span("checkpoint"):
                in_step(writer.wait) if together else writer.wait()
        except BaseException:
            self._file.saved_at = None
            raise

    def finish(self, error: BaseException | None) -> None:
        """The same at the end of a fit. If an error has ended that, it goes first, and the save's is in the log."""
        with contextlib.nullcontext() if error is None else contextlib.suppress(Exception):
            self.wait(together=error is None)

    def take_stock(self) -> None:
        """Note the checkpoints that are there, to tell whether a hook leaves a new one."""
        self._earlier = self._listing()

    def has_new(self) -> bool:
        """Whether a hook or a callback has left one since. Its retention rule may have deleted what it has saved."""
        return broadcast(bool(self._listing() - self._earlier))

    def is_saved(self) -> bool:
        """Whether a checkpoint holds this moment."""
        return broadcast(self._file.saved_at == self._state.bookmark.progress.moment) and self.has_new()

    def outdate(self) -> None:
        """Called when a callback may have changed its state, with no step made."""
        self._file.saved_at = self._file.saved_at and self._file.saved_at[:1]

    def has_saved(self, step: int) -> bool:
        """Whether the last save or load was at that step."""
        return self._file.saved_at is not None and self._file.saved_at[0] == step

    # The last good checkpoint

    def spared(self, checkpoints: Sequence[Any], unwritten: Any = None) -> set[Path]:
        """The last from before the present trouble, the last from before a rise that has lasted, and the best."""
        health = self._state.health
        found = [self._split(checkpoints, doubt, unwritten) for doubt in (health.doubt, health.doubt_since_best)]
        good = [good for good, later in found if good is not None and later]
        needed = [each for each in checkpoints if each.meta["unixtime"] in self._state.fits.needed()]
        return {each.path for each in (*good, *needed, *kept_as_best([*filter(self.is_rival, checkpoints)]))}

    def is_rival(self, checkpoint: Any) -> bool:
        return self._state.fits.is_rival(checkpoint)

    def note_keys(self, max_keys: Iterable[str], min_keys: Iterable[str]) -> None:
        self._file.ranked_by |= {(key, "max") for key in max_keys} | {(key, "min") for key in min_keys}

    @property
    def wants_fallback(self) -> bool:
        return self._state.bookmark.feed is not None

    def describe_good(self) -> str:
        """A sentence that names the last good checkpoint, if later ones are bad. Every rank must call this."""
        good, later = self._good_and_later(since_best=True)
        return f"The last good checkpoint is {good.path}, of step {step_of(good)}." if good and later else ""

    def retreat(self, *, since_best: bool = False) -> str:
        """Have the same command go on from the last good checkpoint, and return what to tell the user of that."""
        if self.checkpointer is None:
            return ""
        folder, (good, later) = Path(self.checkpointer.checkpoints_dir), self._good_and_later(since_best=since_best)
        told = f"The last good checkpoint is {good.path}, of step {step_of(good)}." if good else ""
        if not later:
            return told and f"{told} The same command goes on from it."
        try:
            run_on_main(set_aside, [later, folder])
        except OSError as error:
            return f"{told} The later ones are bad, but cannot be moved ({error}): move them away before you resume."
        self._file.saved_at, aside = None, folder / SET_ASIDE
        if good is None:
            return f"No checkpoint is from before the trouble. All are now in {aside}, so the run starts afresh."
        return f"{told} The run goes on from it, and the {len(later)} later one(s) are now in {aside}."

    # Details

    def _good_and_later(self, *, since_best: bool) -> tuple[Any, list[Any]]:
        if self.checkpointer is None:
            return None, []
        doubt = self._state.health.doubt_since_best if since_best else self._state.health.doubt
        return run_on_main(lambda: self._split(self.checkpointer.list_checkpoints(), doubt))

    def _split(
        self, checkpoints: Sequence[Any], doubt_at: Callable[[int], int], unwritten: Any = None
    ) -> tuple[Any, list[Any]]:
        now = self._state.counters.global_step
        return after_the_last_good(checkpoints, lambda each: doubt_at(now if each is unwritten else step_of(each)))

    def _listing(self) -> set[tuple[Any, ...]]:
        found = expected_of(self.checkpointer) if is_main() and self.checkpointer is not None else []
        return {(path, meta["unixtime"]) for path, meta, _ in found}

    def _take_over(self) -> None:
        self._add(BRAIN, self._file, optional=True)
        self._store._serve(self)

    def _add(self, name: str, part: Any, *, optional: bool) -> None:
        self._own.add(name)
        self._store.add_recoverable(name, part, optional_load=optional)
