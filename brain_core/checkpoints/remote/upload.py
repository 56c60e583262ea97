"""Bringing the remote up to date, in an order that leaves a run to resume at whatever point it is cut short."""

from __future__ import annotations

import contextlib
import os
import threading
import time
import uuid
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import BinaryIO

from brain_core.checkpoints.errors import DamagedCheckpoint
from brain_core.checkpoints.manifest import MANIFEST, Manifest
from brain_core.checkpoints.remote.layout import (
    JOURNALS,
    MARKS,
    RUN,
    SNAPSHOTS,
    Copy,
    checkpoints_in,
    copies_in,
    run_files_in,
)
from brain_core.checkpoints.remote.run_id import RunId
from brain_core.checkpoints.remote.storage import Remote
from brain_core.checkpoints.store import FALLBACK, SET_ASIDE

# What each start writes to the output folder. The copy of the script stays there, since it may hold a secret.
_RECORD = ("hyperparams.yaml", "command.txt", "environment.txt", "log.txt")

_CHUNK = 1 << 20
_MOST_OPEN = 256  # Well below the usual limit on a process's open files.


class Upload:
    """Copies one moment of a run at each call of ``run``.

    The remote loses a checkpoint only if it is among the ``deleted``, and only once all that the disk had at that
    moment is whole there. So neither an outage nor a lost disk costs it one.

    A checkpoint that retention deletes in mid-upload keeps its disk space until the upload ends.

    Attributes:
        lock: To be held while the checkpoint folder changes. An upload stands still meanwhile.
        deleted: The fingerprints of the checkpoints that retention has deleted from the disk.
        is_outdated: Whether the folder has changed since the moment that is being copied.
    """

    def __init__(self, remote: Remote, folder: Path) -> None:
        self.remote = remote
        self.folder = folder
        self.output_folder: Path | None = None
        self.lock = threading.RLock()
        self.deleted: set[str] = set()
        self.is_outdated = False
        self.run_id = RunId(remote, folder)
        self._is_probed = False
        self._record = f"records/{time.strftime('%Y-%m-%d+%H-%M-%S', time.gmtime())}+{uuid.uuid4().hex[:6]}/"
        self._sent: dict[str, tuple[int, int]] = {}

    def probe(self) -> None:
        """Make sure, once, that the remote can be written to and listed, and holds no other run."""
        if not self._is_probed:
            self.run_id.check(self.remote.probe(), checkpoints_in(self.folder).keys() | self.deleted)
            self._is_probed = True

    def run(self) -> None:
        """Upload what the remote lacks, and then delete what it has too much of."""
        self.probe()
        self._copy(only_newest=False)

    def _copy(self, *, only_newest: bool) -> None:
        listing = self.remote.sizes()
        copies = copies_in(listing)
        with contextlib.ExitStack() as stack:
            with self.lock:
                self.is_outdated = False
                deleted = set(self.deleted)
                local = checkpoints_in(self.folder)
                places = {key: "" if path.parent == self.folder else path.parent.name for key, path in local.items()}
                current = {key: path for key, path in local.items() if not places[key]}
                checkpoints = _files_of(current, copies, 1 if only_newest else None)
                snapshots = self._find(RUN, SNAPSHOTS)
                # An open file outlives its deletion. Else a run that saves faster than it uploads would deliver none.
                opened = {}
                for name, path in snapshots.items():
                    with contextlib.suppress(FileNotFoundError):  # Rollback deletes them without the lock.
                        if listing.get(name) != path.stat().st_size:
                            opened[name] = stack.enter_context(path.open("rb"))
                files = [name for name, path in checkpoints.items() if listing.get(name) != path.stat().st_size]
                unsent = [*opened, *files]
                opened |= {name: stack.enter_context(checkpoints[name].open("rb")) for name in files[:_MOST_OPEN]}
            self.run_id.check(listing, local.keys() | deleted)
            self.run_id.upload(listing)
            self._mark(copies, {key: place for key, place in places.items() if place != FALLBACK})
            self._send_journals(listing)
            for name in unsent:
                with opened.get(name) or checkpoints[name].open("rb") as file:
                    if not name.endswith(f"/{MANIFEST}"):
                        self.remote.upload(name, self._chunks(file), os.fstat(file.fileno()).st_size)
                        continue
                    self.remote.write(name, file.read())
                # A newer checkpoint may be a signal's, and goes next. It only takes turns, so that this moment ends.
                if self.is_outdated and not only_newest and name != unsent[-1]:
                    self._copy(only_newest=True)
        if only_newest or not checkpoints:  # The remote loses nothing until all that replaces it is there.
            return
        self._mark(copies, places)
        for key, copy in copies.items():
            if key not in local and (key in deleted or not copy.is_whole):
                self._delete(copy)
        if self.output_folder is not None:
            self.remote.delete(name for name in run_files_in(listing, SNAPSHOTS) if name not in snapshots)

    def _chunks(self, file: BinaryIO) -> Iterator[bytes]:
        while True:
            with self.lock:
                chunk = file.read(_CHUNK)
            if not chunk:
                return
            yield chunk

    def _send_journals(self, listing: Mapping[str, int]) -> None:
        """They go before a checkpoint, since a resume can cut later rows off, but cannot make up for missing ones."""
        paths = self._find(RUN, *JOURNALS) | self._find(self._record, *_RECORD)
        for name, path in paths.items():
            status = path.stat()
            version = (status.st_size, status.st_mtime_ns)
            if name not in listing or self._sent.get(name) != version:
                self.remote.write(name, path.read_bytes())
                self._sent[name] = version

    def _mark(self, copies: Mapping[str, Copy], places: Mapping[str, str]) -> None:
        """Have the copies follow the checkpoints that have moved."""
        for key in copies.keys() & places.keys():
            folder, files = copies[key]
            for place, mark in MARKS.items():
                if place == places[key] and mark not in files:
                    self.remote.write(f"{folder}/{mark}", b"")
                    files.add(mark)
                elif place not in (places[key], SET_ASIDE) and mark in files:
                    self.remote.delete([f"{folder}/{mark}"])
                    files.remove(mark)

    def _delete(self, copy: Copy) -> None:
        self.remote.delete(f"{copy.folder}/{name}" for name in sorted(copy.files, key=lambda name: name != MANIFEST))
        self.remote.delete_folder(copy.folder)

    def _find(self, prefix: str, *patterns: str) -> dict[str, Path]:
        """Files of the output folder, by their remote names."""
        if (folder := self.output_folder) is None:
            return {}
        return {prefix + path.relative_to(folder).as_posix(): path for each in patterns for path in folder.glob(each)}


def _files_of(checkpoints: Mapping[str, Path], copies: Mapping[str, Copy], most: int | None) -> dict[str, Path]:
    """The files by their remote names, in the order of upload: the newest checkpoint first, and each manifest last."""
    manifests = {}
    for key, path in checkpoints.items():
        with contextlib.suppress(DamagedCheckpoint):
            manifests[key] = Manifest.read(path)
    files: dict[str, Path] = {}
    for key, manifest in sorted(manifests.items(), key=lambda item: -item[1].meta["unixtime"])[:most]:
        folder = copies[key].folder if key in copies else f"{manifest.path.name}~{key}"
        if manifest.format:  # SpeechBrain's lists no files.
            files |= {f"{folder}/{name}": manifest.path / name for name in (*manifest.files, MANIFEST)}
    return files
