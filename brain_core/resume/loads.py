"""Which checkpoint a fit goes on from, and which one a test uses."""

from __future__ import annotations

import contextlib
import copy
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from brain_core.callback import BuiltIn
from brain_core.checkpoints.checkpointer import Checkpointer, place_of
from brain_core.checkpoints.encoding import decode, read_state
from brain_core.checkpoints.errors import CheckpointError
from brain_core.checkpoints.manifest import BRAIN
from brain_core.checkpoints.retention import Predicate
from brain_core.checkpoints.speechbrain import own_file, read_text_state
from brain_core.context import RunContext
from brain_core.distributed.collectives import gather_from_ranks, run_on_main
from brain_core.logs import announce, logger
from brain_core.migrations import migrated_brain
from brain_core.resume.brain_file import BrainFile
from brain_core.resume.fits import Epochs, Fits
from brain_core.resume.good import check_direction
from brain_core.resume.identity import Identity, describe_differences
from brain_core.resume.marks import statistics_marks, weight_marks
from brain_core.resume.optimizer_config import Change, changes_between
from brain_core.resume.position import ResumeState
from brain_core.resume.saves import Saves
from brain_core.resume.settings import Settings
from brain_core.state.run import is_address

# What must be known of a checkpoint before it is loaded.
_READ_AHEAD = ("built", "replacement", "fits", "position", "counters", "ranked_by")


class Loads:
    """Loads the requested checkpoint, unless memory holds the weights to use. Also tracks the user's own loads.

    Args:
        callbacks: Are told of each load.

    Attributes:
        changes: The settings of optimizers and schedulers that differ from those of the loaded checkpoint's command.
        kept_from_checkpoint: The settings that a checkpoint has overridden, since it has no record of its command.
    """

    def __init__(
        self,
        context: RunContext,
        saves: Saves,
        file: BrainFile,
        resume: ResumeState,
        settings: Settings,
        fits: Fits,
        identity: Identity,
        callbacks: Sequence[BuiltIn],
    ) -> None:
        self._context = context
        self._loop = context.loop
        self._saves = saves
        self._file = file
        self._resume = resume
        self._settings = settings
        self._fits = fits
        self._identity = identity
        self._callbacks = callbacks
        self.changes: list[Change] = []
        self.kept_from_checkpoint: list[Change] = []
        self._source: Path | None = None
        self._is_current = False  # Memory holds what the last fit has left, or what the user has put there since.
        self._is_testing = False
        self._prepare: Callable[[], None] | None = None
        self._marks_after_test: object = None
        self._marks_after_fit: object = None
        self._end_of_fit: Mapping[str, Any] | None = None  # The loop's state after the last fit, if it has finished.
        self._folder_of_fits: Path | None = None
        self._last_read: tuple[object, dict[str, Any]] = (None, {})
        saves.around_load = weakref.WeakMethod(self._loading)

    @property
    def loaded_identity(self) -> Mapping[str, Any]:
        """What the checkpoint that the fit goes on from says of its experiment."""
        return self._file.identity if self._file.was_loaded else {}

    @property
    def has_loaded_this_fit(self) -> bool:
        """Whether the loaded checkpoint was saved in the fit that the Brain is now making again."""
        return self._file.was_loaded and self._file.fit == self._fits.number

    def record(self, max_key: str | None = None, min_key: str | None = None) -> dict[str, Any]:
        """Some of the Brain's state in the checkpoint that is about to be loaded, and that checkpoint's ``meta``."""
        self._saves.wait()  # Outside ``_read``, which would swallow a failed save's error.
        self._saves.register()  # What the command has built is noted first.
        if not self._would_load(max_key, min_key):
            return {}
        if self._fits.number < 0:
            self._read_fits()
        return self._read(max_key, min_key, self._choice(max_key, min_key))

    # For a fit

    def choose_fit(self, epochs: Epochs) -> None:
        """Find which of the run's fits a call with these epochs is, and so which checkpoint it goes on from."""
        if self._end_of_fit is None or self._folder_of_fits != self._folder:
            self._read_fits()
        self._fits.choose(epochs)
        self._keep_alterations()
        self._is_current = self._is_current and self._fits.is_next and self._end_of_fit is not None
        if self._is_current and self._file.was_loaded and self._end_of_fit is not None:
            # The user has chosen or altered a checkpoint's weights. The run goes on with them, from where it had come.
            self._resume.go_on_from(self._end_of_fit)
            self._file.was_loaded = False

    @contextlib.contextmanager
    def starting_fit(self, prepare: Callable[[], None]) -> Iterator[None]:
        """Wrap ``on_fit_start``, which may load by itself. Before a load, ``prepare`` registers what it has built."""
        outer = self._prepare
        self._prepare = prepare
        try:
            yield
        finally:
            self._prepare = outer

    def resume(self) -> None:
        """Load the fit's latest checkpoint. A lower rate for a run that has diverged is tried on its last good one."""
        self._recover()
        rates = [(old, new) for _, setting, old, new in self.changes if setting == "lr" and None not in (old, new)]
        is_lowered = any(new < old for old, new in rates)
        guard = self._context.guards.divergence
        if not (self._file.was_loaded and is_lowered and guard.shows_damage) or self._fits.is_passed_over:
            return
        if guard.suspicion is not None and self._saves.describe_good():
            logger.warning(f"The latest checkpoint is damaged: {guard.suspicion.finding}. {self._saves.retreat()}")
            self._read_fits()
            self._fits.choose(self._fits.epochs)
            self._recover()

    def catch_up(self) -> None:
        """Load again if the user's ``on_fit_start`` loaded a checkpoint before all of its parts were built."""
        self._load_late_parts(has_new=self._saves.register())

    def catch_up_after_callbacks(self) -> None:
        """Likewise for what the callbacks' ``on_fit_start`` has built. For a new fit, that stays as it was built."""
        has_new = self._saves.register(may_be_absent=True)
        if not self._fits.is_next:
            self._load_late_parts(has_new=has_new)

    def catch_up_after_hook(self) -> None:
        """Load again if an ``on_stage_start``, rerun by a resume, has built a module that the checkpoint has."""
        if self._saves.checkpointer is not None and self._saves.found.has_late_parts():
            self._load_source()

    def has_loaded(self, key: str, part: Any) -> bool:
        """Whether a learnt part has its state from the checkpoint, and is no constant that was merely found."""
        address = key.removeprefix("recoverable ")
        return not is_address(address) or self._saves.found.loaded.get(address) is part

    @property
    def has_finished_a_fit(self) -> bool:
        """Whether this Brain's last fit has come to its end."""
        return self._end_of_fit is not None

    def _load_late_parts(self, *, has_new: bool) -> None:
        if self._file.was_loaded and (self._saves.found.has_late_parts() or has_new or self._has_late_holders()):
            self._recover()

    def _has_late_holders(self) -> bool:
        return any(gather_from_ranks(self._context.state.attributes.has_late_holders()))

    @contextlib.contextmanager
    def fitting(self) -> Iterator[bool]:
        """Yield whether the fit goes on from an earlier one."""
        resumes = self._saves.checkpointer is not None and (self._file.was_loaded or self._end_of_fit is not None)
        if not self._file.was_loaded:
            self.changes = []
        # What the program has done to the weights between two fits, such as pruning them, is no damage.
        guard = self._context.guards.divergence
        is_altered = any(
            gather_from_ranks((marks := self._marks_after_fit) is None or marks != weight_marks(self._context.modules))
        )
        if is_altered and not (self.has_loaded_this_fit or guard.shows_damage):
            guard.start_afresh()
        self._saves.has_fitted = True
        self._is_current = False
        self._end_of_fit = self._marks_after_test = None
        try:
            yield resumes
            self._end_of_fit = self._loop.state_dict()
            self._marks_after_fit = weight_marks(self._context.modules) if guard.is_on else None
            self._fits.finish(self._loop.position.epoch, self._saves.latest_time(), was_loaded=self._file.was_loaded)
            self._fits.note_history(self._loop.run.validations)
            self._is_current = not self._fits.lacks_weights
        finally:
            self._file.was_loaded = False
            self._source = None

    # For a test

    @contextlib.contextmanager
    def testing(self) -> Iterator[None]:
        """Wrap a test, and mark the weights at its end, to detect whether the user alters them afterwards."""
        try:
            yield
        finally:
            if self._saves.checkpointer is not None and not self._loop.is_fitting:
                self._marks_after_test = self._marks()
        # A process that only tests must not write over the metrics that a live run has uploaded.
        if self._saves.has_fitted and not self._loop.is_fitting:
            self._saves.upload()

    @contextlib.contextmanager
    def starting_test(self, use: str) -> Iterator[None]:
        """Wrap ``on_evaluate_start``, whose loads are for the test alone. Then log ``use`` and which weights it has."""
        self._keep_alterations()
        self._is_testing = True
        try:
            yield
        finally:
            self._is_testing = False
        step = self._context.counters.global_step
        is_outside_fit = not self._loop.is_fitting
        if self._source is not None and is_outside_fit:
            weights = f"the weights of step {step}, from {self._source}"
        elif step:
            weights = f"the weights in memory, at step {step}"
        else:
            weights = "the weights that the modules were built with"
        is_news = self._saves.checkpointer is not None and is_outside_fit and not self._is_current
        (announce if is_news else logger.info)(f"{use} {weights}.")

    def choose_for_test(self, hparams: Mapping[str, Any], max_key: str | None, min_key: str | None) -> None:
        """Load the best checkpoint by a key, or else the run's latest weights, unless memory holds those to use.

        Raises:
            CheckpointError: If the weights that are asked for cannot be had.
        """
        key = min_key if max_key is None else max_key
        if self._folder is None or self._loop.is_fitting:
            if key is not None:
                reason = "the Brain has no checkpointer" if self._folder is None else "inside fit nothing is loaded"
                raise CheckpointError(
                    f"There is no checkpoint to choose by {key!r}, since {reason}. To test the weights in memory, give "
                    "no key."
                )
            return
        if self._fits.lacks_weights:
            raise CheckpointError(
                f"The run in {self._folder} has gone on to later fits, and has no checkpoint left from the end of fit "
                f"{self._fits.number + 1}, so those weights cannot be used. Have the program leave this call out when "
                "it resumes, or use another folder."
            )
        if self._saves.register() and self._is_current and self._source is not None:
            # The user has loaded a checkpoint before the modules were among the recoverables.
            self._is_current = self._load_source()
        if self._would_load(max_key, min_key):
            self._identity.note_settings(hparams, self._saves.checkpointer)
            check_direction(self.record(max_key, min_key), max_key, min_key)
            if (found := self._recover(max_key, min_key)) is not None:
                self._check_found(found, max_key, min_key)
            elif (key is not None or self._context.options.test_only) and not self._context.options.is_throwaway:
                wish = "test_only is set" if key is None else f"The best checkpoint by {key!r} is asked for"
                raise CheckpointError(
                    f"{wish}, but there is no {'such ' * (key is not None)}checkpoint in "
                    f"{place_of(self._saves.checkpointer)}. Check that path. To test the weights in memory, use no "
                    "checkpointer, or neither a key nor test_only."
                )
        is_damaged = self._source is not None and self._context.guards.divergence.shows_damage
        if is_damaged and (good := self._saves.describe_good()):
            logger.warning(f"The weights being tested are from after the run had diverged. {good}")

    def _check_found(self, found: Any, max_key: str | None, min_key: str | None) -> None:
        checkpointer = self._saves.checkpointer
        if isinstance(checkpointer, Checkpointer):
            run_on_main(checkpointer.refuse_second_best, [found, max_key, min_key, self._choice(max_key, min_key)])
        self._fits.note_test(found.meta["unixtime"])
        differences = [] if self._saves.has_fitted else self._identity.differences(self._file.identity, of_fit=False)
        if differences:
            listed = describe_differences(differences)
            logger.warning(f"The command differs from the one that trained these weights: {listed}.")

    def _load_source(self) -> bool:
        """Load the last checkpoint once more, and return whether it was still there."""
        checkpointer = self._saves.checkpointer
        same = [each for each in checkpointer.list_checkpoints() if each.path == self._source]
        for checkpoint in same:
            checkpointer.load_checkpoint(checkpoint)
        return bool(same)

    # For both

    @property
    def _folder(self) -> Path | None:
        checkpointer = self._saves.checkpointer
        return None if checkpointer is None else Path(checkpointer.checkpoints_dir)

    def _marks(self) -> dict[str, object]:
        return weight_marks(self._context.modules) | statistics_marks(self._context.modules)

    def _keep_alterations(self) -> None:
        """No load may undo what the user has done to the weights since a test, such as pruning them."""
        marks = self._marks_after_test
        if marks is not None and any(gather_from_ranks(marks != self._marks())):
            self._is_current = True
            self._source = None

    @contextlib.contextmanager
    def _loading(self, path: Path) -> Iterator[None]:
        if self._prepare is not None:
            self._prepare()
        settings = self._settings
        settings.note()
        self._file.built = None
        self._file.identity = {}
        yield
        if not self._loop.is_fitting:  # What the user loads by hand is what they ask for.
            self._is_current = not (self._is_testing or self._prepare)
        self._marks_after_test = None
        for callback in self._callbacks:
            callback.on_load(self._context.brain)
        self._source = path
        built = self._file.built
        self.changes = [] if built is None else changes_between(built, settings.built)
        self.kept_from_checkpoint = settings.discrepancies() if built is None and self._file.was_loaded else []
        settings.apply(built)

    def _would_load(self, max_key: str | None, min_key: str | None) -> bool:
        return self._folder is not None and not (self._is_current and max_key is None and min_key is None)

    def _choice(self, max_key: str | None, min_key: str | None) -> Predicate | None:
        """Which checkpoints a load may choose among."""
        fits = self._fits
        if not self._is_testing:
            return fits.holds_state
        if max_key is None and min_key is None:
            return fits.holds_state if fits.is_passed_over else None
        return fits.is_rival

    def _recover(self, max_key: str | None = None, min_key: str | None = None) -> Any:
        self._saves.register()
        if not self._would_load(max_key, min_key):
            return None
        choice = self._choice(max_key, min_key)
        if not self._is_testing and self._fits.is_passed_over and not self._read(None, None, choice):
            return None
        found = self._saves.checkpointer.recover_if_possible(max_key=max_key, min_key=min_key, ckpt_predicate=choice)
        self._is_current = False
        return found

    def _read_fits(self) -> None:
        """A Brain that moves on to an empty folder keeps the fits that it knows."""
        if self._folder is not None:
            self._saves.wait()
            if (latest := self._read(None, None, None)) or self._end_of_fit is None:
                self._fits.read(latest)
            self._folder_of_fits = self._folder

    def _read(self, max_key: str | None, min_key: str | None, choice: Predicate | None) -> dict[str, Any]:
        def read() -> dict[str, Any]:
            with contextlib.suppress(CheckpointError, OSError, LookupError):  # The load will say what is wrong.
                for found in self._saves.checkpointer.find_checkpoints(None, max_key, min_key, choice, 1):
                    return self._read_ahead(found)
            return {}

        return run_on_main(read)

    def _read_ahead(self, found: Any) -> dict[str, Any]:
        """A resume asks more than once, and the file is slow to unpickle, so the last answer is kept."""
        path = own_file(Path(found.paramfiles[BRAIN]))
        if (identity := (path, found.meta["unixtime"])) != self._last_read[0]:
            state = read_text_state(None, path, found.meta.get("end-of-epoch", True)) or read_state(path)
            saved = migrated_brain(state, self._context.mesh)
            self._last_read = identity, {key: decode(saved.get(key)) for key in _READ_AHEAD}
        return copy.deepcopy(self._last_read[1]) | {"meta": found.meta}
