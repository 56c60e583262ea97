"""The snapshots that a run keeps: which ones, where, and for how long."""

from __future__ import annotations

import contextlib
import dataclasses
import re
import time
import uuid
import zlib
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from torch import nn

from brain_core.checkpoints.checkpointer import Checkpointer
from brain_core.checkpoints.crew import Crew
from brain_core.checkpoints.errors import CheckpointError, NonFiniteState
from brain_core.checkpoints.finiteness import Baseline
from brain_core.checkpoints.writer import Errand, Writer
from brain_core.context import RunContext
from brain_core.distributed.collectives import gather_from_ranks
from brain_core.distributed.group import rank, world_size
from brain_core.logs import logger
from brain_core.recovery.growth import sizes_in
from brain_core.resume.settings import Settings
from brain_core.state.snapshot import Snapshot
from brain_core.storage_keys import storage_key

_FILE = re.compile(r"(step-\d+-[0-9a-f]{8})\.rank-\d+\.pt")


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

    Attributes:
        snapshots: Oldest first.
        folder: Where files go, while a ``fit`` with an output folder runs.
    """

    def __init__(self, context: RunContext, config: Settings, keep: int, reach: int, *, on_disk: bool) -> None:
        self._state = context.state
        self._config = config
        self._keep = keep
        self._reach = reach
        self._on_disk = on_disk
        self.snapshots: list[StoredSnapshot] = []
        self.folder: Path | None = None
        self._baselines: dict[str, Baseline] = {}
        # The files that the last checkpoint, or one being written, lists. They stay after their snapshot is evicted.
        self._promised: set[str] = set()

    def open(self, folder: Path | None, step: int) -> None:
        """Begin a fit at ``step``, with those earlier snapshots that still exist and fit."""
        self.folder = folder
        self._baselines = {}
        for snapshot in self.snapshots:
            exists = folder is not None and self._path(snapshot).is_file()
            snapshot.written = all(gather_from_ranks(snapshot.written and exists))
        self.snapshots = [s for s in self.loadable() if s.step <= step and (s.written or s.content is not None)]
        self._sweep()

    def close(self, survivor: StoredSnapshot | None) -> None:
        """End a fit. If it has finished, only ``survivor`` is kept, for a fit that goes on from there."""
        if survivor is not None:
            self.snapshots = [survivor]
            self._promised &= {survivor.name}
        for snapshot in self.snapshots:
            snapshot.written = snapshot.written and snapshot.name in self._promised
        self._sweep()
        if self.folder is not None:
            with contextlib.suppress(OSError):
                self.folder.rmdir()
        self.folder = None

    def loadable(self) -> list[StoredSnapshot]:
        """The snapshots that can be loaded: none from before an optimizer or a parameter was added."""
        parts = self._state.declared()
        regrouped = self._config.regrouped
        structure = _structure(parts, {})
        return [
            each
            for each in self.snapshots
            if each.structure == (_structure(parts, then) if (then := regrouped(each.notes["built"])) else structure)
        ]

    def take(self, step: int, notes: dict[str, Any], needed: StoredSnapshot | None, *, measure: bool) -> None:
        """Add a snapshot, unless the state has turned non-finite on some rank. ``needed`` is never evicted.

        With ``measure``, the ``sizes`` of the weights are added to the notes.
        """
        if len(self.snapshots) == self._keep == 2 and self.snapshots[0] is needed:
            return  # If the newer one were always evicted, it would never grow old enough to be trusted.
        content = self._state.snapshot(lend=self._on_disk)
        votes = gather_from_ranks((self._is_finite(content), uuid.uuid4().hex[:8]))
        if not all(finite for finite, _ in votes):
            return
        if measure:
            notes["sizes"] = sizes_in(content.states["modules"])
        structure = _structure(self._state.declared(), {})
        snapshot = StoredSnapshot(step, f"step-{step}-{votes[0][1]}", structure, notes, content, written=False)
        if self._on_disk:
            if not _write(snapshot, self._path(snapshot), Crew.here()):
                return
            snapshot.content = None
        self.snapshots = [*self.loadable(), snapshot]
        while len(self.snapshots) > self._keep:
            del self.snapshots[self._least_useful(needed)]
        if self._on_disk:
            self._sweep()

    def restore(self, snapshot: StoredSnapshot) -> bool:
        """Load the snapshot and forget the later ones. If any rank cannot read it, forget it and load nothing."""
        content = snapshot.content
        problem = None
        try:
            self._state.find()
            parts = self._state.learnt()
            content = content or Snapshot.read(parts, self._path(snapshot))
            content = Snapshot(self._config.fitted(content.states, snapshot.notes["built"]))
            content.check(parts, self._state.origins)
        except (OSError, KeyError, CheckpointError) as error:
            problem = str(error)
        if (problem := next(filter(None, gather_from_ranks(problem)), None)) or content is None:
            logger.warning(f"The snapshot of step {snapshot.step} cannot be read, so it is passed over: {problem}")
            self.snapshots.remove(snapshot)
            return False
        self._state.restore(content)
        del self.snapshots[self.snapshots.index(snapshot) + 1 :]
        return True

    def state_dict(self, seconds: float) -> list[dict[str, Any]]:
        """List the snapshots, and have the save write those that only memory holds, starting none after ``seconds``.

        A resume passes over any that have no file.
        """
        listed = [each for each in self.snapshots if each.written or self.folder is not None]
        if (folder := self.folder) is not None:
            unwritten = {each: self._path(each) for each in listed if not each.written}
            names = {each.name for each in listed}
            outdated = self._promised - names
            self._promised = self._promised | names

            def write(crew: Crew) -> None:
                deadline = time.monotonic() + seconds
                for snapshot, path in unwritten.items():
                    if not _write(snapshot, path, crew) or any(crew.gather(time.monotonic() > deadline)):
                        break

            def tidy() -> None:
                self._promised -= outdated
                _delete(folder, outdated.__contains__)

            checkpointer = self._state.discovery.checkpointer
            (checkpointer.writer if isinstance(checkpointer, Checkpointer) else Writer()).hand_in(Errand(write, tidy))
        return [{field: getattr(each, field) for field in ("step", "name", "structure", "notes")} for each in listed]

    def load_state_dict(self, state: list[dict[str, Any]]) -> None:
        self.snapshots = [StoredSnapshot(**saved) for saved in state]
        self._promised = {snapshot.name for snapshot in self.snapshots}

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
        wanted = self._promised | {snapshot.name for snapshot in self.snapshots if snapshot.written}
        if self.folder is not None:
            _delete(self.folder, lambda name: name not in wanted)


def _write(snapshot: StoredSnapshot, path: Path, crew: Crew) -> bool:
    """Write the snapshot, and return whether all ranks did. A failure, such as a full disk, is only a warning."""

    def attempt() -> str | None:
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            (snapshot.content or Snapshot({})).write(path)
        except (OSError, RuntimeError, CheckpointError) as error:
            return str(error)
        return None

    if problem := next(filter(None, crew.each(attempt)), None):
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
