"""A folder of checkpoints, in which each one is whole or absent."""

from __future__ import annotations

import contextlib
import hashlib
import itertools
import math
import os
import re
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

from brain_core.checkpoints import folders, speechbrain
from brain_core.checkpoints.checksums import sync
from brain_core.checkpoints.errors import CheckpointError, DamagedCheckpoint
from brain_core.checkpoints.manifest import MANIFEST, PREFIX, Checkpoint, Manifest
from brain_core.logs import logger

FALLBACK = "fallback"
SET_ASIDE = "set_aside"
_PORTABLE = re.compile(r"(?ai)(?!(con|prn|aux|nul|com\d|lpt\d) *(\.|$))\w[\w .,=+@()\[\]-]{0,99}(?<![. ])")


def file_name(name: str, others: Iterable[str]) -> str:
    """A name for the disk that is safe on any system, and that none of the others gets even ignoring case.

    SpeechBrain finds a file by its name alone, so that is kept wherever it can be.
    """
    if _PORTABLE.fullmatch(name) and not any(other != name and other.lower() == name.lower() for other in others):
        return name
    fingerprint = hashlib.sha256(name.encode(errors="surrogatepass")).hexdigest()[:12]
    return f"{re.sub(r'[^A-Za-z0-9_=-]', '_', name)[:60]}~{fingerprint}"


def next_time(earlier: Iterable[Manifest]) -> float:
    """Now, or just after the latest checkpoint if the clock is behind, as on a job's next machine."""
    latest = max((manifest.meta["unixtime"] for manifest in earlier), default=0)
    return max(time.time(), math.nextafter(latest, math.inf))


def show_to_speechbrain(folder: Path) -> None:
    """Give a ``CKPT.yaml`` to each checkpoint of ours that has none, lest SpeechBrain choose among the others alone."""
    for path in folder.glob(f"{PREFIX}*"):
        with contextlib.suppress(CheckpointError, OSError):  # What is wrong with it is said where it is read.
            meta = path / speechbrain.META
            if not (path.is_symlink() or (meta.exists() and meta.stat().st_size)):
                speechbrain.write_meta(path, Manifest.read(path).meta)


class Store:
    """The checkpoints in one folder, and what this process has learnt about their health.

    Attributes:
        changing: Gives the context of each change to the folder. It is passed the checkpoint, if that is to be deleted.
    """

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.changing: Callable[[Path | None], contextlib.AbstractContextManager[object]] = contextlib.nullcontext
        self.damaged: dict[Path, str] = {}
        self._scanned: dict[Path, bytes] = {}
        # Each verdict on checksums (None: intact) holds until one of the checkpoint's files is touched.
        self._verdicts: dict[Path, tuple[object, str | None]] = {}

    def scan(self) -> list[Manifest]:
        """The checkpoints not known to be damaged, oldest first, or if all are, the fallback.

        The others are noted in ``damaged``.
        """
        manifests: list[Manifest] = []
        damaged: dict[Path, str] = {}
        self._scanned = self._identities()
        for path in self._scanned:
            if path.parent != self.folder and (manifests or not damaged):
                break
            try:
                manifest = Manifest.read(path)
                if (fault := self._known_fault(path)) is not None:
                    raise DamagedCheckpoint(fault)
                manifests.append(manifest)
            except DamagedCheckpoint as error:
                if folders.is_marked(path):
                    if self._identities() == self._scanned:
                        continue
                    return self.scan()
                if self.has_gone(path):  # Then there is a newer one.
                    return self.scan()
                damaged[path] = str(error)
                if path not in self.damaged:
                    logger.warning("%s It is passed over and left on disk.", error)
        self.damaged = damaged
        return sorted(manifests, key=lambda manifest: manifest.meta["unixtime"])

    def has_gone(self, path: Path) -> bool:
        """Whether a live run has deleted or replaced the checkpoint that the last scan found."""
        is_going = folders.is_marked(path) and not _identity(path)
        return is_going or not os.path.lexists(path) or self.was_replaced(path)

    def was_replaced(self, path: Path) -> bool:
        """Whether a namesake has taken its place."""
        return _identity(path) not in (b"", self._scanned.get(path))

    def is_intact(self, manifest: Manifest) -> bool:
        """Whether the checksums hold. Files that are untouched since the last check are not read again."""
        if self._verdicts.get(manifest.path, (None,))[0] != (signature := _signature(manifest.path)):
            try:
                manifest.verify()
                self._verdicts[manifest.path] = (signature, None)
            except DamagedCheckpoint as error:
                self._verdicts[manifest.path] = (signature, str(error))
        return self._verdicts[manifest.path][1] is None

    def are_intact(self, checkpoints: Iterable[Checkpoint]) -> bool:
        """The same for all of these. The next scan passes over any that is not."""
        paths = {checkpoint.path for checkpoint in checkpoints}
        return sum(self.is_intact(manifest) for manifest in self.scan() if manifest.path in paths) == len(paths)

    def note(self, path: Path, fault: str | None) -> None:
        """Remember that a checkpoint is intact, or what is wrong with it."""
        self._verdicts[path] = (_signature(path), fault)

    def begin(self, name: str | None, earlier: Sequence[Manifest]) -> tuple[Path, Path]:
        """Make a folder to write a checkpoint in, which ``scan`` ignores. Return it, and where that will stand."""
        namesakes = [old.path for old in earlier if name is not None and old.name == name]
        first = next(self._places(name, earlier))
        free = next(filter(folders.is_free, self._places(name, earlier)))
        return folders.begin(free), first if first in namesakes else free

    def publish(self, manifest: Manifest, place: Path) -> Checkpoint:
        """Turn a folder of synced files into a checkpoint, replacing any of the same name."""
        draft = manifest.path
        earlier = [] if manifest.name is None else self.scan()
        manifest.write()
        sync(draft / MANIFEST)
        speechbrain.write_meta(draft, manifest.meta)
        for path in [draft / speechbrain.META, *draft.glob("**/")]:
            sync(path)
        # No rename can replace a folder, so a namesake stays until its successor stands beside it.
        places = itertools.chain([place], self._places(manifest.name, earlier))
        with self.changing(None):
            self._move(manifest, draft if folders.is_marked(draft) else next(filter(folders.is_free, places)))
            for old in earlier:
                if old.name == manifest.name:
                    self.remove(old.path)
            if folders.is_free(place):
                self._move(manifest, place)
        self.note(manifest.path, None)
        return manifest.checkpoint

    def remove(self, path: Path) -> None:
        """Delete a checkpoint."""
        with self.changing(path):
            folders.remove(path)
        self._verdicts.pop(path, None)

    def keep_as_fallback(self, path: Path) -> None:
        """Move a checkpoint to where it is seen only if all the others are damaged, in the place of the one there."""
        folder = self.folder / FALLBACK
        if path.parent == folder:
            return
        folders.clear_leftovers(folder)
        for earlier in self._folders(folder):
            self.remove(earlier)
        folder.mkdir(exist_ok=True)
        with self.changing(None):
            folders.move(path, folder / path.name)
        self._verdicts.pop(path, None)

    def _places(self, name: str | None, others: Iterable[Manifest]) -> Iterator[Path]:
        """Where a checkpoint of that name may stand, best first."""
        if name is None:
            stem = time.strftime("%Y-%m-%d+%H-%M-%S")
        else:
            stem = file_name(name, (other.name for other in others if other.name is not None))
            yield self.folder / f"{PREFIX}{stem}"
        yield from (self.folder / f"{PREFIX}{stem}+{number:02d}" for number in itertools.count())

    def _move(self, manifest: Manifest, path: Path) -> None:
        folders.move(manifest.path, path)
        manifest.path = path

    def _identities(self) -> dict[Path, bytes]:
        paths = [*self._folders(self.folder), *self._folders(self.folder / FALLBACK)]
        return {path: _identity(path) for path in paths}

    def _folders(self, folder: Path) -> list[Path]:
        try:
            with os.scandir(folder) as entries:
                paths = [folder / entry.name for entry in entries if entry.name.startswith(PREFIX)]
            # One that has gone since is listed, so that the reader looks again instead of finding none.
            return sorted(path for path in paths if path.is_dir() or not os.path.lexists(path))
        except FileNotFoundError:
            return []
        except OSError as error:
            raise CheckpointError(f"Cannot list the checkpoints in {folder}: {error}.") from error

    def _known_fault(self, path: Path) -> str | None:
        signature, fault = self._verdicts.get(path, (None, None))
        return fault if fault is not None and signature == _signature(path) else None


def _identity(path: Path) -> bytes:
    try:
        return (path / MANIFEST).read_bytes()
    except OSError:
        return b""


def _signature(path: Path) -> dict[Path, Any]:
    signature = {}
    with contextlib.suppress(OSError):
        for file in path.rglob("*"):
            status = file.stat()
            signature[file] = (status.st_size, status.st_mtime_ns, status.st_ctime_ns)
    return signature
