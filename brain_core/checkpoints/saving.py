"""One save, from live objects to a published checkpoint. All ranks go through it together.

It has two stages. ``Draft()`` does all that needs the objects. ``Draft.write`` needs none of them if the draft was
``detached``, and so can run beside training.
"""

from __future__ import annotations

import contextlib
import copy
import functools
import shutil
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from brain_core.checkpoints import folders, sharded, speechbrain
from brain_core.checkpoints.checksums import seal
from brain_core.checkpoints.crew import Crew
from brain_core.checkpoints.devices import devices_in
from brain_core.checkpoints.encoding import encode, write_state
from brain_core.checkpoints.errors import folder_error
from brain_core.checkpoints.frozen import Omissions
from brain_core.checkpoints.hooks import SaveHook, find_inherited_save_hook, find_save_hook
from brain_core.checkpoints.manifest import FORMAT, Checkpoint, Manifest
from brain_core.checkpoints.modes import modes_of
from brain_core.checkpoints.recoverable import Recoverable
from brain_core.checkpoints.store import Store, file_name, next_time
from brain_core.checkpoints.writer import Writer
from brain_core.distributed.collectives import in_step, run_on_main
from brain_core.distributed.group import is_main, rank, world_size
from brain_core.optim import parameters_of


class Draft:
    """A checkpoint in the making. On any failure the folder is left as it was.

    Attributes:
        checkpoint: What it will be.
        others: On rank 0, the checkpoints that it will join.
    """

    def __init__(
        self,
        store: Store,
        writer: Writer,
        items: Sequence[Recoverable],
        omissions: Omissions,
        meta: dict[str, Any],
        name: str | None,
    ) -> None:
        self._store = store
        self._staging = writer.staging
        self._is_first = _writes()
        self._folder: Path | None = None
        self._states: dict[Path, Any] = {}
        self._layouts: dict[Path, dict[str, Any]] = {}
        self._shards: dict[Path, dict[str, Any]] = {}
        # State dicts share their tensors with the objects, so holding all of them copies nothing.
        with writer.collecting() as self._errands:
            taken = [in_step(_capture, item, omissions.reduced(item, in_step(item.state_to_save))) for item in items]
        earlier: list[Manifest] = []
        run_on_main(lambda: earlier.extend(store.scan()))
        meta = {"unixtime": run_on_main(next_time, [earlier]), **meta}
        self.others = [each.checkpoint for each in earlier if name is None or each.name != name]
        with self._undone_on_failure():
            self._folder, place = run_on_main(store.begin, [name, earlier])
            names = [item.name for item in items]
            entries = {}
            for item, (state, shards, notes) in zip(items, taken, strict=True):
                entry = self._add(item, state, shards, self._folder, file_name(item.name, names))
                entries[item.name] = entry | omissions.entry(item) | notes
        self._manifest = Manifest(self._folder, FORMAT, name, meta, entries, {})
        self.checkpoint = Manifest(place, FORMAT, name, copy.deepcopy(meta), entries, {}).checkpoint

    def detach(self) -> None:
        """Copy what this rank has still to write, after which the objects may change."""
        with self._undone_on_failure():
            self._states, self._shards = in_step(self._staging.copy, (self._states, self._shards))

    def write(self, crew: Crew) -> Checkpoint:
        """Write the files, sync them, and publish the checkpoint."""
        with self._undone_on_failure():
            for errand in self._errands:
                errand.write(crew)
            for path, layouts in self._layouts.items():
                crew.each(functools.partial(sharded.write_shards, layouts, self._shards[path], path, crew.group))
            crew.first(self._write_states)
            checkpoint = self._seal_and_publish(crew)
        for errand in self._errands:
            crew.each(errand.tidy)
        return checkpoint

    def _add(self, item: Recoverable, state: Any, shards: dict[str, Any], folder: Path, stem: str) -> dict[str, Any]:
        """Write what only the object can, note the rest, and return its entry in the manifest."""
        path = folder / f"{stem}{speechbrain.SUFFIX}"
        if _write_for_speechbrain(item, state, path):
            path = folder / f"{stem}{speechbrain.OWN_SUFFIX}"
        kind = "hook" if item.save_hook is not None else "sharded" if shards else "state"
        if item.save_hook is not None:
            _write_by_hook(item.save_hook, item.obj, path)
        elif self._is_first:
            self._states[path / sharded.SKELETON if shards else path] = state
        if shards:
            self._layouts[path], self._shards[path] = in_step(sharded.layouts_and_values, shards)
        entry: dict[str, Any] = {"path": path.name, "kind": kind}
        if modes := modes_of(item.obj):
            entry["modes"] = modes
        if item.is_optimizer:
            entry["shapes"] = [list(parameter.shape) for parameter in parameters_of(item.obj)]
        return entry

    def _write_states(self) -> None:
        for path, state in self._states.items():
            write_state(state, path)

    def _seal_and_publish(self, crew: Crew) -> Checkpoint:
        manifest = self._manifest
        folder = manifest.path
        sealers = crew.size if self._shards else 1
        names = crew.first(lambda: sorted(file.relative_to(folder) for file in folder.rglob("*") if file.is_file()))
        share = names[crew.rank :: sealers] if crew.rank < sealers else []
        for digests in crew.each(lambda: {name.as_posix(): seal(folder / name) for name in share}):
            manifest.files |= digests
        return crew.first(lambda: self._store.publish(manifest, self.checkpoint.path))

    @contextlib.contextmanager
    def _undone_on_failure(self) -> Iterator[None]:
        try:
            yield
        except BaseException as error:
            if self._folder is not None and self._is_first:
                folders.abandon(self._folder)
            if (cause := _os_error(error)) is None:
                raise
            raise folder_error(self._store.folder, cause) from error


def _writes() -> bool:
    return is_main() or world_size() == 1


def _capture(item: Recoverable, state: Any) -> tuple[Any, dict[str, Any], dict[str, Any]]:
    """The encoded state without its shards, the shards, and what the manifest must say of the state."""
    if item.is_checked:
        item.baseline.check(item.name, state)
    if item.save_hook is not None:
        return None, {}, {}
    skeleton, shards = sharded.split(item.name, state)
    on_device = list(devices_in(item.obj, state))
    return encode(skeleton, (item.name,)), shards, {"on_device": on_device} if on_device else {}


def _write_for_speechbrain(item: Recoverable, state: Any, path: Path) -> bool:
    """Write the form that SpeechBrain reads, and return true, if ours is another."""
    if item.save_hook is None:
        return run_on_main(speechbrain.write_text_state, [item.obj, state, path])
    inherited = find_inherited_save_hook(item.obj) if item.save_hook is find_save_hook(item.obj) else None
    if inherited is not None:
        _write_by_hook(inherited, item.obj, path)
    return inherited is not None


def _write_by_hook(hook: SaveHook, obj: Any, path: Path) -> None:
    """Every rank calls a hook, since it may communicate, but no two are given the same file."""

    def call() -> None:
        folder = path.parent if _writes() else path.parent / f".rank-{rank()}"
        if not _writes():
            folder.mkdir(parents=True)
        hook(obj, folder / path.name)

    in_step(call)
    run_on_main(_collect_rank_files, [path.parent])


def _collect_rank_files(staging: Path) -> None:
    """Keep the files that only another rank's hook wrote."""
    for folder in sorted(staging.glob(".rank-*")):
        for file in list(folder.rglob("*")):
            if file.is_file() and not (target := staging / file.relative_to(folder)).exists():
                target.parent.mkdir(parents=True, exist_ok=True)
                folders.move_file(file, target)
        shutil.rmtree(folder, ignore_errors=True)  # On a mounted bucket it has vanished with its last file.


def _os_error(error: BaseException) -> OSError | None:
    """The failed write behind an error. ``torch.save`` buries it under one from closing its archive."""
    cause = error.__context__ if type(error) is RuntimeError else error
    return cause if isinstance(cause, OSError) else None
