"""The snapshots that a run keeps: which ones, where, and for how long."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import re
import tempfile
import time
import uuid
import zlib
from collections.abc import Callable, Mapping
from concurrent.futures import Future
from pathlib import Path
from typing import Any

from torch import nn

from brain_core.checkpoints.checkpointer import Checkpointer
from brain_core.checkpoints.crew import Crew
from brain_core.checkpoints.encoding import write_state
from brain_core.checkpoints.errors import CheckpointError, NonFiniteState
from brain_core.checkpoints.finiteness import Baseline
from brain_core.checkpoints.staging import Staging
from brain_core.checkpoints.writer import Errand, Writer, in_background, wait_for_thread
from brain_core.context import RunContext
from brain_core.distributed.collectives import gather_from_ranks
from brain_core.distributed.group import rank, world_size
from brain_core.distributed.shards import local_part
from brain_core.logs import logger
from brain_core.resume.settings import Settings
from brain_core.state.snapshot import Snapshot
from brain_core.storage_keys import storage_key

_FILE = re.compile(r"(step-\d+-[0-9a-f]{8})\.rank-\d+\.pt")
# With more bytes of trainable weights than this on a rank, snapshots go to disk unless told otherwise.
_LARGE = 32 * 2**20


@dataclasses.dataclass(eq=False)
class StoredSnapshot:
    """What was learnt by the end of a step.

    Attributes:
        name: The stem of its files. A run that is resumed twice passes a step twice, so the step is not enough.
        structure: A digest of the objects that it fits.
        notes: Plain values that the caller of ``take`` stores with it.
        content: This rank's copy, if it is in memory.
        written: Whether every rank has it in a file.
    """

    step: int
    name: str
    structure: int
    notes: dict[str, Any]
    content: Snapshot | None = None
    written: bool = True


class SnapshotStore:
    """Holds up to ``keep`` finite snapshots, close together in the recent past and far apart before it.

    The oldest goes once the next is ``reach`` steps old, so that no retry throws away most of a long run.
    Every rank must make the same calls, and then every rank holds snapshots of the same steps.

    Args:
        on_disk: Whether only files hold them, or ``None`` to go by their size.

    Attributes:
        snapshots: Oldest first.
        undone: A state that a rollback has given up. No rollback goes back to it.
        folder: Where files go, while a ``fit`` runs. Without an output folder it is a temporary one, if any.
    """

    def __init__(self, context: RunContext, config: Settings, keep: int, reach: int, *, on_disk: bool | None) -> None:
        self._state = context.state
        self._config = config
        self._keep = keep
        self._reach = reach
        self._on_disk = on_disk
        self.snapshots: list[StoredSnapshot] = []
        self.undone: StoredSnapshot | None = None
        self.folder: Path | None = None
        self._temporary: tempfile.TemporaryDirectory[str] | None = None
        self._own_staging = Staging()
        # The snapshot that is being written, what that will say of a failure, and what then adds it to the others.
        self._writing: tuple[StoredSnapshot, Future[str | None], Callable[[StoredSnapshot], None]] | None = None
        self._baselines: dict[str, Baseline] = {}
        # The files that the last checkpoint, or one being written, lists. They stay after their snapshot is evicted.
        self._promised: set[str] = set()

    def open(self, folder: Path | None, step: int) -> None:
        """Begin a fit at ``step``, with those earlier snapshots that still exist and fit."""
        self.folder = folder
        self._baselines = {}
        for snapshot in self._all():
            exists = folder is not None and self._path(snapshot).is_file()
            snapshot.written = all(gather_from_ranks(snapshot.written and exists))
        usable = [s for s in self._fitting(self._all()) if s.step <= step and (s.written or s.content is not None)]
        self.snapshots = [each for each in usable if each is not self.undone]
        self.undone = self.undone if self.undone in usable else None
        self._sweep()

    def close(self, survivor: StoredSnapshot | None) -> None:
        """End a fit. If it has finished, only ``survivor`` is kept, for a fit that goes on from there."""
        wait_for_thread()
        self._writing = None
        self._staging.release()
        if survivor is not None:
            self.snapshots = [survivor]
            self.undone = None
            self._promised &= {survivor.name}
        for snapshot in self._all():
            snapshot.written = snapshot.written and snapshot.name in self._promised
        self._sweep()
        if self.folder is not None:
            with contextlib.suppress(OSError):
                self.folder.rmdir()
        if self._temporary is not None:
            self._temporary.cleanup()
        self.folder = self._temporary = None

    def loadable(self) -> list[StoredSnapshot]:
        """The snapshots that can be loaded: none from before an optimizer or a parameter was added."""
        self._finish_writing()
        return self._fitting(self.snapshots)

    def take(self, step: int, notes: dict[str, Any], needed: StoredSnapshot | None) -> None:
        """Add a snapshot, unless the state has turned non-finite on some rank. ``needed`` is never evicted."""
        self._finish_writing()
        # If the newer of two were always evicted, it would never grow old enough to be trusted.
        if not (len(self.snapshots) == self._keep == 2 and self.snapshots[0] is needed):
            self._copy(step, notes, functools.partial(self._add, needed))

    def take_undone(self, step: int, notes: dict[str, Any]) -> None:
        """Copy the present state as the ``undone`` one, if it is finite."""
        self._finish_writing()
        self._copy(step, notes, functools.partial(setattr, self, "undone"))
        self._finish_writing()

    def read(self, snapshot: StoredSnapshot) -> Snapshot | None:
        """The snapshot's content, fitted to today's settings. If any rank cannot read it, it is forgotten."""
        content = snapshot.content
        problem = None
        if content is None:  # The file's contents take the place of these buffers in memory.
            wait_for_thread()
            self._staging.release()
        try:
            self._state.find()
            parts = self._state.learnt()
            content = content or Snapshot.read(parts, self._path(snapshot))
            content = Snapshot(self._config.fitted(content.states, snapshot.notes["built"]))
            content.check(parts, self._state.origins)
        except (OSError, KeyError, CheckpointError) as error:
            problem = str(error)
        if problem := next(filter(None, gather_from_ranks(problem)), None):
            logger.warning(f"The snapshot of step {snapshot.step} cannot be read, so it is passed over: {problem}")
            self._forget(lambda each: each is snapshot)
            return None
        return content

    def restore(self, snapshot: StoredSnapshot) -> bool:
        """Load the snapshot and forget the later ones. If any rank cannot read it, load nothing."""
        if not self._fitting([snapshot]) or (content := self.read(snapshot)) is None:
            return False
        self._state.restore(content)
        if snapshot is not self.undone:
            del self.snapshots[self.snapshots.index(snapshot) + 1 :]
        return True

    def state_dict(self, seconds: float) -> list[dict[str, Any]]:
        """List the snapshots, and have the save write those that only memory holds, starting none after ``seconds``.

        A resume passes over any that have no file.
        """
        self._finish_writing()
        listed = [each for each in self._all() if each.written or self.folder is not None]
        if (folder := self.folder) is not None:
            unwritten = {each: self._path(each) for each in listed if not each.written}
            names = {each.name for each in listed}
            outdated = self._promised - names
            self._promised = self._promised | names

            def write(crew: Crew) -> None:
                deadline = time.monotonic() + seconds
                for snapshot, path in unwritten.items():
                    problems = crew.each(functools.partial(_write, path, (snapshot.content or Snapshot({})).write))
                    if not _note_outcome(snapshot, path, problems) or any(crew.gather(time.monotonic() > deadline)):
                        break

            def tidy() -> None:
                self._promised -= outdated
                _delete(folder, outdated.__contains__)

            checkpointer = self._state.discovery.checkpointer
            (checkpointer.writer if isinstance(checkpointer, Checkpointer) else Writer()).hand_in(Errand(write, tidy))
        return [{field: getattr(each, field) for field in ("step", "name", "structure", "notes")} for each in listed]

    def load_state_dict(self, state: list[dict[str, Any]]) -> None:
        listed = [StoredSnapshot(**saved) for saved in state]
        self.snapshots = [each for each in listed if not each.notes.get("is_undone")]
        self.undone = next((each for each in listed if each.notes.get("is_undone")), None)
        self._promised = {snapshot.name for snapshot in listed}

    def _all(self) -> list[StoredSnapshot]:
        return [*self.snapshots, *([self.undone] if self.undone else [])]

    def _forget(self, is_unwanted: Callable[[StoredSnapshot], bool]) -> None:
        self.snapshots = [each for each in self.snapshots if not is_unwanted(each)]
        self.undone = None if self.undone and is_unwanted(self.undone) else self.undone

    def _fitting(self, snapshots: list[StoredSnapshot]) -> list[StoredSnapshot]:
        parts = self._state.declared()
        regrouped = self._config.regrouped
        structure = _structure(parts, {})
        return [
            each
            for each in snapshots
            if each.structure == (_structure(parts, then) if (then := regrouped(each.notes["built"])) else structure)
        ]

    @property
    def _staging(self) -> Staging:
        """Saves in the background have buffers of the same shapes, and take turns with snapshots on one thread."""
        checkpointer = self._state.discovery.checkpointer
        return checkpointer.writer.staging if isinstance(checkpointer, Checkpointer) else self._own_staging

    def _copy(self, step: int, notes: dict[str, Any], keep: Callable[[StoredSnapshot], None]) -> None:
        """Copy the state, and pass it to ``keep``. One for the disk is written beside training, and passed later."""
        weights = (each for each in self._state.discovery.modules.parameters() if each.requires_grad)
        is_large = any(gather_from_ranks(sum(local_part(each).nbytes for each in weights) > _LARGE))
        on_disk = is_large if self._on_disk is None else self._on_disk
        content = self._state.snapshot(lend=on_disk)
        votes = gather_from_ranks((self._is_finite(content), uuid.uuid4().hex[:8]))
        if not all(finite for finite, _ in votes):
            return
        structure = _structure(self._state.declared(), {})
        snapshot = StoredSnapshot(step, f"step-{step}-{votes[0][1]}", structure, notes, written=False)
        if not on_disk:
            snapshot.content = content
            keep(snapshot)
            return
        if self.folder is None:
            self._temporary = tempfile.TemporaryDirectory(prefix="brain_core_snapshots_")
            self.folder = Path(self._temporary.name)
        wait_for_thread()
        write = functools.partial(write_state, self._staging.copy(content.encoded()))
        self._writing = snapshot, in_background(functools.partial(_write, self._path(snapshot), write)), keep

    def _finish_writing(self) -> None:
        """Wait for the snapshot that is being written, and keep it if all ranks have their file."""
        if self._writing is None:
            return
        snapshot, job, keep = self._writing
        self._writing = None
        if _note_outcome(snapshot, self._path(snapshot), gather_from_ranks(job.result())):
            keep(snapshot)
            self._sweep()

    def _add(self, needed: StoredSnapshot | None, snapshot: StoredSnapshot) -> None:
        self.snapshots = [*self._fitting(self.snapshots), snapshot]
        while len(self.snapshots) > self._keep:
            del self.snapshots[self._least_useful(needed)]

    def _least_useful(self, needed: StoredSnapshot | None) -> int:
        """Which snapshot leaves the smallest gap for its age."""
        steps = [snapshot.step for snapshot in self.snapshots]
        if steps[-1] - steps[1] >= self._reach and self.snapshots[0] is not needed:
            return 0
        ages = [2 * steps[-1] - steps[-2] - step for step in steps]
        inner = [index for index in range(1, len(steps) - 1) if self.snapshots[index] is not needed]
        return min(inner, key=lambda index: ages[index - 1] / max(ages[index + 1], 1), default=0)

    def _is_finite(self, content: Snapshot) -> bool:
        """An infinity that an object held at its first snapshot, such as a mask's, is taken to be intended."""
        parts = self._state.learnt()
        try:
            for name, state in Snapshot({name: content.states[name] for name in parts}).plain().items():
                if name not in self._baselines:
                    self._baselines[name] = Baseline(parts[name])
                    self._baselines[name].accept(state)
                self._baselines[name].check(name, state)
        except NonFiniteState:
            return False
        return True

    def _path(self, snapshot: StoredSnapshot) -> Path:
        assert self.folder is not None
        return self.folder / f"{snapshot.name}.rank-{rank()}.pt"

    def _sweep(self) -> None:
        """Delete the files that are of no more use, whichever rank or earlier run wrote them."""
        wanted = self._promised | {snapshot.name for snapshot in self._all() if snapshot.written}
        if self.folder is not None:
            _delete(self.folder, lambda name: name not in wanted)


def _write(path: Path, write: Callable[[Path], None]) -> str | None:
    """Write this rank's file, and return what has gone wrong, if anything."""
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        write(path)
    except (OSError, RuntimeError, CheckpointError) as error:
        return str(error)
    return None


def _note_outcome(snapshot: StoredSnapshot, path: Path, problems: list[str | None]) -> bool:
    """Return whether all ranks have written the snapshot. A failure, such as a full disk, is only a warning."""
    if problem := next(filter(None, problems), None):
        logger.warning(f"The snapshot of step {snapshot.step} could not be written to {path.parent}: {problem}")
        with contextlib.suppress(OSError):
            path.unlink()
    snapshot.written = problem is None
    return snapshot.written


def _delete(folder: Path, is_unwanted: Callable[[str], bool]) -> None:
    for path in folder.glob("step-*.pt"):
        if (match := _FILE.fullmatch(path.name)) and is_unwanted(match[1]):
            with contextlib.suppress(OSError):
                path.unlink()


def _structure(parts: Mapping[str, Any], regrouped: Mapping[str, list[list[str]]]) -> int:
    outline: list[Any] = [world_size()]
    for name, part in sorted(parts.items()):
        groups = regrouped.get(name) or [group["params"] for group in getattr(part, "param_groups", ())]
        outline += [name, storage_key(part), [len(group) for group in groups]]
        if isinstance(part, nn.Module):
            outline += [
                (key, type(weight).__name__, None if nn.parameter.is_lazy(weight) else tuple(weight.shape))
                for key, weight in part.named_parameters()
            ]
    return zlib.crc32(repr(outline).encode())
