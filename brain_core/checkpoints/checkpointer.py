"""The Checkpointer: saves named objects to a folder, finds the best save, and loads it back."""

from __future__ import annotations

import contextlib
import logging
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from brain_core.checkpoints import loading, lock
from brain_core.checkpoints.averaging import average
from brain_core.checkpoints.crew import Crew
from brain_core.checkpoints.errors import CheckpointError, DamagedCheckpoint, refuse_url
from brain_core.checkpoints.finiteness import Baseline
from brain_core.checkpoints.folders import clear_leftovers
from brain_core.checkpoints.frozen import Base, Omissions, left_out, weights_of
from brain_core.checkpoints.hooks import LoadHook, SaveHook, find_load_hook, find_save_hook
from brain_core.checkpoints.manifest import Checkpoint, Manifest, plain_meta, stated_checkpoint
from brain_core.checkpoints.optimizers import names_in
from brain_core.checkpoints.origins import Origins
from brain_core.checkpoints.recoverable import Recoverable
from brain_core.checkpoints.remote.mirror import Mirror
from brain_core.checkpoints.remote.storage import Remote
from brain_core.checkpoints.retention import Cull, ImportanceKey, Predicate, Ranking, Rule, recency
from brain_core.checkpoints.saving import Draft
from brain_core.checkpoints.store import Store, show_to_speechbrain
from brain_core.checkpoints.wrappers import unwrap
from brain_core.checkpoints.writer import Pending, Writer, wait_for_thread, when_idle
from brain_core.distributed.collectives import in_step, run_on_main
from brain_core.distributed.group import working_alone
from brain_core.logs import logger
from brain_core.signals import uninterrupted
from brain_core.spans import Spans


class Client:
    """The run that a checkpointer serves, which has a say in what is deleted and follows what is loaded."""

    def __init__(self) -> None:
        self.spans = Spans()

    def spared(self, checkpoints: Sequence[Checkpoint], unwritten: Checkpoint | None = None) -> set[Path]:
        """Those that no retention rule may delete. One may be ``unwritten``, and then holds the present state."""
        return set()

    def is_rival(self, checkpoint: Checkpoint) -> bool:
        """Whether its scores can be compared with those that the run is getting now."""
        return True

    def note_keys(self, max_keys: Iterable[str], min_keys: Iterable[str]) -> None:
        """A save is about to keep the best by these."""

    @property
    def wants_fallback(self) -> bool:
        """Whether a rule that leaves one checkpoint is to keep another out of sight, in case that one is damaged."""
        return False

    @property
    def is_rerun(self) -> bool:
        """Whether a step is being run again, perhaps under other weights. Nothing is then saved or deleted."""
        return False

    def before_save(self) -> None:
        """The last chance to add a recoverable."""

    def before_load(self, checkpoint: Checkpoint) -> None:
        """Likewise, for one that this checkpoint holds."""

    def loading(self, path: Path) -> contextlib.AbstractContextManager[None]:
        """The context in which that checkpoint is loaded."""
        return contextlib.nullcontext()


class Checkpointer:
    """Saves and restores named objects. Saves are atomic, synced and checksummed.

    Under torchrun, all ranks call the methods that save, load or delete.

    Args:
        checkpoints_dir: The folder, which is made by the first save.
        recoverables: Objects by name, each with ``state_dict`` and ``load_state_dict``, or with hooks.
        custom_load_hooks: By name, a ``hook(obj, path, end_of_epoch)`` that loads the object.
        custom_save_hooks: By name, a ``hook(obj, path)`` that saves the object. It runs on every rank, and of files
            with one name the lowest rank's is kept.
        allow_partial_load: Whether a checkpoint may lack some of the recoverables.
        skip_frozen: Whether to leave out the weights that are frozen and still have the values that they were built
            with. Such a checkpoint loads only into modules that have those same values. Buffers, tensor subclasses
            other than DTensor, and modules with a save hook are always saved.
        background: Whether a save returns once the state is copied to main memory, and is written by a thread. The
            next call of any method that reads or writes checkpoints waits for it, and raises its error if it has one.
            Save hooks and importance keys still run during the call. By default it is on only with a ``remote``.
        remote: An fsspec URL, such as ``s3://bucket/run``. Checkpoints are uploaded to it beside training, and those
            that the folder lacks are downloaded when it is first used.
    """

    def __init__(
        self,
        checkpoints_dir: str | os.PathLike[str],
        recoverables: Mapping[str, Any] | None = None,
        custom_load_hooks: Mapping[str, LoadHook] | None = None,
        custom_save_hooks: Mapping[str, SaveHook] | None = None,
        allow_partial_load: bool = False,
        skip_frozen: bool = False,
        background: bool | None = None,
        remote: str | None = None,
    ) -> None:
        self.client = Client()
        self.writer = Writer(remote is not None if background is None else background)
        self.mirror: Mirror | None = None
        self.checkpoints_dir = checkpoints_dir
        if remote is not None:
            self.mirror = Mirror(Remote(remote), self.checkpoints_dir)
            self._store.changing = self.mirror.changing
        self.recoverables: dict[str, Any] = {}
        self.optional_recoverables: dict[str, bool] = {}
        self.custom_load_hooks = dict(custom_load_hooks or {})
        self.custom_save_hooks = dict(custom_save_hooks or {})
        self.allow_partial_load = allow_partial_load
        self._skip_frozen = skip_frozen
        self.origins = Origins()
        self._has_begun = False
        self._takes_lock = True
        self._baselines: dict[str, Baseline] = {}
        if recoverables is not None:
            self.add_recoverables(recoverables)

    @property
    def checkpoints_dir(self) -> Path:
        """The folder. It may be set to another, which has no ``remote``."""
        return self._store.folder

    @checkpoints_dir.setter
    def checkpoints_dir(self, folder: str | os.PathLike[str]) -> None:
        refuse_url(folder)
        if self.mirror is not None:
            if Path(folder).absolute() == self.checkpoints_dir.absolute():
                return
            logger.warning("The checkpoints now go to %s, and are not uploaded to %s.", folder, self.mirror.remote)
            self.mirror = None
        # The working directory may change while a save is in flight.
        self._store = Store(Path(folder).absolute() if self.writer.background else Path(folder))
        self._forecast: list[Checkpoint] | None = None

    def add_recoverable(
        self,
        name: str,
        obj: Any,
        custom_load_hook: LoadHook | None = None,
        custom_save_hook: SaveHook | None = None,
        optional_load: bool = False,
    ) -> None:
        """Include an object in every checkpoint. With ``optional_load``, a checkpoint may lack it."""
        if custom_load_hook is not None:
            self.custom_load_hooks[name] = custom_load_hook
        if custom_save_hook is not None:
            self.custom_save_hooks[name] = custom_save_hook
        item = self._describe(name, obj, {})
        self.recoverables[name] = obj
        self.optional_recoverables[name] = optional_load
        if item.is_checked and not item.is_loader:
            # An object may have no state to give yet. If it never has, the first save says so.
            with working_alone(), contextlib.suppress(Exception):
                item.baseline.accept(item.state())
                if self._skip_frozen:  # One that is known may have trained since.
                    self.origins.note_built([each for each in weights_of(item).values() if each not in self.origins])

    def add_recoverables(self, recoverables: Mapping[str, Any]) -> None:
        """Include several objects, by name."""
        if not hasattr(recoverables, "items"):
            raise CheckpointError(f"recoverables must map names to objects, not be {recoverables!r}.")
        for name, obj in recoverables.items():
            self.add_recoverable(name, obj, optional_load=self.optional_recoverables.get(name, False))

    def save_checkpoint(
        self,
        meta: Mapping[str, Any] | None = None,
        end_of_epoch: bool = True,
        name: str | None = None,
        verbosity: int = logging.INFO,
    ) -> Checkpoint:
        """Save all recoverables, and return the checkpoint once it is safely on disk.

        With ``background`` it is returned sooner, and its ``path`` and ``paramfiles`` wait until then.

        Args:
            meta: Values to choose checkpoints by. ``unixtime`` and ``end-of-epoch`` are added.
            end_of_epoch: Whether the epoch is complete. Load hooks are told.
            name: Names the checkpoint instead of the time, and replaces an earlier one of that name.
            verbosity: The level at which the save is logged.

        Raises:
            CheckpointError: If a tensor has turned non-finite, or the save fails. Nothing is lost.
        """
        plain = {"end-of-epoch": bool(end_of_epoch), **in_step(plain_meta, {} if meta is None else meta)}
        if self.client.is_rerun:
            return Checkpoint(Path(self.checkpoints_dir), plain, {})
        no_uploads = contextlib.nullcontext() if self.mirror is None else self.mirror.paused()
        with self.client.spans.span("checkpoint"), uninterrupted(), self.claimed(), no_uploads:
            self.client.before_save()
            items = self._items()
            self._has_begun = True
            omissions = Omissions(items, self.origins, skip_frozen=self._skip_frozen)
            name = None if name is None else str(name)
            draft = Draft(self._store, self.writer, items, omissions, plain, name)

            def write(crew: Crew) -> Checkpoint:
                checkpoint = draft.write(crew)
                logger.log(verbosity, "Saved checkpoint %s", checkpoint.path)
                return checkpoint

            if not self.writer.defers:
                return write(Crew.here())
            draft.detach()
            pending = Pending(*draft.checkpoint)
            pending.writer = self.writer
            pending.written = self.writer.start(write)
            self._forecast = [*draft.others, pending]
            return pending

    def save_and_keep_only(
        self,
        meta: Mapping[str, Any] | None = None,
        end_of_epoch: bool = True,
        name: str | None = None,
        num_to_keep: int = 1,
        keep_recent: bool = True,
        importance_keys: Iterable[ImportanceKey] | None = None,
        max_keys: Iterable[str] | None = None,
        min_keys: Iterable[str] | None = None,
        ckpt_predicate: Predicate | None = None,
        verbosity: int = logging.INFO,
    ) -> None:
        """``save_checkpoint``, then ``delete_checkpoints``, with recency as a key if ``keep_recent``."""
        if self.client.is_rerun:
            return
        keys = [*(importance_keys or ()), *([recency] if keep_recent else [])]
        rule = Rule.of(num_to_keep, keys, max_keys, min_keys, ckpt_predicate)
        ranked = rule.rankings
        self.client.note_keys(filter(None, (r.max_key for r in ranked)), filter(None, (r.min_key for r in ranked)))
        with self.client.spans.span("checkpoint"), uninterrupted(), self.claimed():
            saved = self.save_checkpoint(meta, end_of_epoch, name, verbosity)
            if isinstance(saved, Pending):
                self._delete_after(saved, rule, verbosity)
            else:
                self._delete(rule, verbosity)

    def delete_checkpoints(
        self,
        *,
        num_to_keep: int = 1,
        min_keys: Iterable[str] | None = None,
        max_keys: Iterable[str] | None = None,
        importance_keys: Iterable[ImportanceKey] | None = (recency,),
        ckpt_predicate: Predicate | None = None,
        verbosity: int = logging.INFO,
    ) -> None:
        """Keep the best ``num_to_keep`` checkpoints by each key, and delete the rest.

        A checkpoint is also spared if it is damaged, fails ``ckpt_predicate`` or has none of the keys.
        """
        rule = Rule.of(num_to_keep, importance_keys, max_keys, min_keys, ckpt_predicate)
        if not self.client.is_rerun:
            self._delete(rule, verbosity)

    def list_checkpoints(self) -> list[Checkpoint]:
        """All checkpoints that are not known to be damaged, oldest first."""
        self.writer.wait()
        if self.mirror is None:
            return self.expected()
        self.mirror.fetch()
        found = self.expected()
        return self.expected() if self.mirror.repair(self._store.damaged) else found

    def find_checkpoints(
        self,
        importance_key: ImportanceKey | None = None,
        max_key: str | None = None,
        min_key: str | None = None,
        ckpt_predicate: Predicate | None = None,
        max_num_checkpoints: int | None = None,
    ) -> list[Checkpoint]:
        """The checkpoints that pass ``ckpt_predicate``, best first: by one of the keys, else the newest.

        Those that lack ``max_key`` or ``min_key`` in their meta, or hold NaN there, are left out.
        """
        ranking = Ranking(importance_key, max_key, min_key)
        if max_num_checkpoints is not None and max_num_checkpoints < 0:
            raise ValueError(f"max_num_checkpoints must not be negative, but is {max_num_checkpoints}.")
        return ranking.split(filter(ckpt_predicate, self.list_checkpoints()))[0][:max_num_checkpoints]

    def find_checkpoint(
        self,
        importance_key: ImportanceKey | None = None,
        max_key: str | None = None,
        min_key: str | None = None,
        ckpt_predicate: Predicate | None = None,
    ) -> Checkpoint | None:
        """The first of ``find_checkpoints``, or None."""
        return next(iter(self.find_checkpoints(importance_key, max_key, min_key, ckpt_predicate)), None)

    def load_checkpoint(self, checkpoint: Checkpoint) -> None:
        """Load all recoverables from a checkpoint. If it is damaged or does not fit, none is changed."""
        self._wait()
        manifest = loading.verify(Path(checkpoint.path))
        self.client.before_load(checkpoint)
        items = self._items()
        absent = [item.name for item in items if item.name not in checkpoint.paramfiles]
        # SpeechBrain saves only what the recipe has registered, so never an Fbank or a frozen encoder.
        excused = vars(self).get("_added_by_brain", ()) if manifest.format == 0 else ()
        required = [name for name in absent if not self.optional_recoverables.get(name) and name not in excused]
        if required and not self.allow_partial_load:
            raise CheckpointError(
                f"Checkpoint {checkpoint.path} lacks {required}; it holds {list(checkpoint.paramfiles)}. To "
                "load the rest, add them with optional_load=True, or set allow_partial_load=True."
            )
        self._begin()
        with self.client.loading(checkpoint.path):
            loading.load(checkpoint, manifest, [item for item in items if item.name not in absent], self.origins)
        if absent:
            logger.warning("Checkpoint %s lacks %s, which stay as they are.", checkpoint.path, absent)
        logger.info("Loaded checkpoint %s", checkpoint.path)

    def recover_if_possible(
        self,
        importance_key: ImportanceKey | None = None,
        max_key: str | None = None,
        min_key: str | None = None,
        ckpt_predicate: Predicate | None = None,
    ) -> Checkpoint | None:
        """Load and return the best checkpoint that is intact, or return None if there is none to choose from.

        Raises:
            CheckpointError: If there are checkpoints, but all are damaged or none has a value for the key.
        """
        ranking = Ranking(importance_key, max_key, min_key)
        self._wait()
        while candidates := run_on_main(self._candidates, [ranking, ckpt_predicate]):
            path = candidates[0].path
            try:
                self.load_checkpoint(candidates[0])
            except CheckpointError as error:
                if run_on_main(self._store.has_gone, [path]):
                    continue
                if not isinstance(error, DamagedCheckpoint):
                    raise
                self._store.note(path, str(error))
            else:
                if not run_on_main(self._store.was_replaced, [path]):  # If it was, the files may be a mixture.
                    return candidates[0]
        self._begin()
        return None

    def average_checkpoints(
        self,
        name: str,
        *,
        max_key: str | None = None,
        min_key: str | None = None,
        max_num_checkpoints: int | None = None,
        ckpt_predicate: Predicate | None = None,
    ) -> dict[str, Any]:
        """The mean state dict of recoverable ``name`` over the best intact checkpoints.

        Floating-point tensors are summed in fp32 or better. Integer ones are those of the best checkpoint.

        For ``skip_frozen`` checkpoints of a sharded model, every rank must make the call.
        """
        if max_num_checkpoints is not None and max_num_checkpoints < 1:
            raise ValueError(f"max_num_checkpoints must be at least 1, but is {max_num_checkpoints}.")
        ranking = Ranking(None, max_key, min_key)
        while True:
            chosen = self._candidates(ranking, ckpt_predicate)[:max_num_checkpoints]
            try:
                if all(self._store.is_intact(Manifest.read(checkpoint.path)) for checkpoint in chosen):
                    mean = self._average(name, chosen)
                    break
            except Exception:
                if not any(self._store.has_gone(checkpoint.path) for checkpoint in chosen):
                    raise
        if len(chosen) < (max_num_checkpoints or 0):
            logger.warning("Averaging %d checkpoints, not %d: there are no more.", len(chosen), max_num_checkpoints)
        return mean

    def _average(self, name: str, chosen: Sequence[Checkpoint]) -> dict[str, Any]:
        if not chosen:
            raise CheckpointError(f"There is no checkpoint to average in {self.checkpoints_dir}.")
        for checkpoint in chosen:
            if name not in checkpoint.paramfiles:
                held = list(checkpoint.paramfiles)
                raise CheckpointError(f"Checkpoint {checkpoint.path} lacks {name!r}; it holds {held}.")
        mean: dict[str, Any] = average(self._read_whole(name, checkpoint) for checkpoint in chosen)
        return mean

    def _read_whole(self, name: str, checkpoint: Checkpoint) -> Any:
        state = loading.read_whole(checkpoint.paramfiles[name])
        if not left_out(entry := Manifest.read(checkpoint.path).recoverables[name]):
            return state
        if name not in self.recoverables:
            raise CheckpointError(
                f"Checkpoint {checkpoint.path} was saved with skip_frozen, and leaves out the frozen weights of "
                f"{name!r}. To average it, add the model that has them as that recoverable."
            )
        item = self._describe(name, self.recoverables[name], {})
        with loading.blaming(item, checkpoint):
            base = Base(item, entry, self.origins)
            base.check()
        return base.completed(state, whole=True)

    def _begin(self) -> None:
        """Where a command first looks for a checkpoint, its weights are those that a resume will find there."""
        if self._skip_frozen and not self._has_begun:
            items = [self._describe(name, obj, {}) for name, obj in self.recoverables.items()]
            weights = {weight for item in items for weight in weights_of(item).values()}
            for replaced in self.origins.keys() - weights:  # As by shards.
                del self.origins[replaced]
            self.origins.note_built(weights)
        self._has_begun = True

    def serve(self, client: Client) -> None:
        """For a Brain, as are the other methods that docs/checkpoints.md leaves out."""
        self.client = client

    def _wait(self, *, needs_remote: bool = True) -> None:
        """Wait for any save in the background and any download, and raise errors on all ranks. All must call this."""
        if self.writer.background:
            in_step(self.writer.wait)
        wait_for_thread()
        if self.writer.defers:
            Crew.beside()  # If the ranks cannot connect for it, that shows at a run's start, in a user's own loop too.
        if self.mirror is not None:
            run_on_main(self.mirror.fetch, kwargs={"is_required": needs_remote})
            self.mirror.fetch(is_done_elsewhere=True)

    def expected(self) -> list[Checkpoint]:
        """On rank 0, the checkpoints as they will be if a save in the background goes well. It is not waited for."""
        if self._forecast is not None and self.writer.is_busy:
            return self._forecast
        wait_for_thread()
        return [manifest.checkpoint for manifest in self._store.scan()]

    @contextlib.contextmanager
    def claimed(self, *, needs_remote: bool = False) -> Iterator[None]:
        """Have the folder to oneself, inside the block and for any save that it leaves in the background.

        All ranks must enter, but a rank that has failed can leave alone. A save does without the remote, so that an
        outage cannot cost it. The start of a fit ``needs_remote``.
        """
        self._wait(needs_remote=needs_remote)
        with contextlib.ExitStack() as stack:

            def acquire() -> None:
                folder = Path(os.path.realpath(self.checkpoints_dir))
                stack.callback(when_idle, lock.acquire(folder, on_locked=_tidy))
                if needs_remote and self.mirror is not None:
                    self.mirror.probe()

            if self._takes_lock:
                run_on_main(acquire)
            yield

    @contextlib.contextmanager
    def under_anothers_lock(self) -> Iterator[None]:
        """For a rank that saves in the place of rank 0, which holds the folder."""
        self._takes_lock = False
        try:
            yield
        finally:
            self._takes_lock = True

    def _items(self) -> list[Recoverable]:
        """``recoverables`` and the hooks are open dicts, so they are looked at afresh each time."""
        names = names_in(self.recoverables)
        items = [self._describe(name, obj, names) for name, obj in self.recoverables.items()]
        for item in items:
            for hook, method in ((item.save_hook, "state_dict"), (item.load_hook, "load_state_dict")):
                if hook is None and not callable(getattr(item.obj, method, None)):
                    raise CheckpointError(
                        f"The recoverable {item.name!r}, a {type(item.obj).__name__}, has no {method}. "
                        "Give it that method, or add it with custom_save_hook and custom_load_hook."
                    )
        return items

    def _describe(self, name: str, obj: Any, names: Mapping[Any, str]) -> Recoverable:
        if not isinstance(name, str):
            raise CheckpointError(f"The name of a recoverable must be text, not {name!r}.")
        if isinstance(obj, type):
            raise CheckpointError(f"The recoverable {name!r} is the class {obj.__name__}. Add an instance.")
        obj = unwrap(obj)
        if name not in self._baselines or self._baselines[name].owner is not obj:
            self._baselines[name] = Baseline(obj)
        save_hook = self.custom_save_hooks.get(name) or find_save_hook(obj)
        load_hook = self.custom_load_hooks.get(name) or find_load_hook(obj)
        return Recoverable(name, obj, save_hook, load_hook, self._baselines[name], names)

    def _candidates(self, ranking: Ranking, predicate: Predicate | None) -> list[Checkpoint]:
        """The checkpoints to load from, best first. Having none is an error unless none was ever saved."""
        eligible = list(filter(predicate, self.list_checkpoints()))
        if ranked := ranking.split(eligible)[0]:
            return ranked
        if self._store.damaged:
            raise CheckpointError(
                f"No usable checkpoint is left in {place_of(self)}. Restore one from a backup, or move "
                "the damaged ones away to start afresh.\n" + "\n".join(self._store.damaged.values())
            )
        if eligible:
            keys = sorted({key for checkpoint in eligible for key in checkpoint.meta})
            raise CheckpointError(
                f"No checkpoint in {self.checkpoints_dir} has a value other than NaN for "
                f"{ranking.meta_key or 'importance_key'!r}. Their meta has the keys {keys}; choose by one of "
                "those, or give no key to get the latest."
            )
        return []

    def refuse_second_best(
        self, found: Checkpoint, max_key: str | None, min_key: str | None, predicate: Predicate | None
    ) -> None:
        """Raise if a checkpoint that is damaged would have been chosen in the place of this one."""
        damaged = [each for path in self._store.damaged if (each := stated_checkpoint(path)) is not None]
        for best in Ranking(None, max_key, min_key).split([found, *filter(predicate, damaged)])[0][:1]:
            if best.path != found.path:
                raise CheckpointError(
                    f"{self._store.damaged[best.path]} It is the one to test. Restore it from a backup, or move it "
                    f"away to test {found.path} instead."
                )

    def _delete(self, rule: Rule, verbosity: int) -> None:
        with self.claimed():
            while not run_on_main(lambda: self._cull(rule).carry_out(verbosity)):
                pass

    def _delete_after(self, saved: Pending, rule: Rule, verbosity: int) -> None:
        """The rule is applied now, since it may look at the run. If damage comes to light, the next save catches up."""
        culls: list[Cull] = []  # Only rank 0 gets one.
        run_on_main(lambda: culls.append(self._cull(rule, saved)))

        def delete(crew: Crew) -> None:
            if saved.written.exception() is None:
                crew.first(lambda: culls[0].carry_out(verbosity))

        self.writer.start(delete)

    def _cull(self, rule: Rule, saved: Pending | None = None) -> Cull:
        everything = self.expected()
        goes_by_scores = any(ranking.meta_key for ranking in rule.rankings)
        rivals, doomed = rule.apply(filter(self.client.is_rival, everything) if goes_by_scores else everything)
        if not doomed:
            return Cull(self._store, [], [])
        planned = {each: Checkpoint(*each) for each in everything}  # These do not wait.
        spared = self.client.spared(list(planned.values()), saved and planned.get(saved))
        doomed = [each for each in doomed if planned[each].path not in spared]
        self._forecast = [each for each in everything if each not in doomed]
        is_only_one_left = len(self._forecast) == 1 and self.client.wants_fallback
        return Cull(self._store, doomed, rivals, max(doomed, key=recency) if doomed and is_only_one_left else None)


def _tidy(folder: Path) -> None:
    clear_leftovers(folder)
    show_to_speechbrain(folder)


def place_of(checkpointer: Any) -> str:
    """Where any checkpointer keeps its run, for a message."""
    mirror = checkpointer.mirror if isinstance(checkpointer, Checkpointer) else None
    return f"{checkpointer.checkpoints_dir}{'' if mirror is None else f' (with the remote {mirror.remote})'}"


def expected_of(checkpointer: Any) -> list[Any]:
    """What any checkpointer's ``list_checkpoints`` would give on rank 0, without the wait for a save."""
    return checkpointer.expected() if isinstance(checkpointer, Checkpointer) else checkpointer.list_checkpoints()


def rivals_of(checkpointer: Any) -> list[Any]:
    """Those of them whose scores can be compared with what the run is getting now."""
    return list(filter(checkpointer.client.is_rival, expected_of(checkpointer)))
