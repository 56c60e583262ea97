"""A checkpoint folder's tie to its remote: when to download, and when to upload."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from brain_core.checkpoints import lock
from brain_core.checkpoints.errors import CheckpointError, RemoteUnavailable
from brain_core.checkpoints.remote.download import download, repair
from brain_core.checkpoints.remote.layout import checkpoints_in, fingerprint, whole_copies_in
from brain_core.checkpoints.remote.storage import Remote
from brain_core.checkpoints.remote.upload import Upload
from brain_core.checkpoints.remote.uploader import Uploader
from brain_core.logs import announce, logger

_LONGEST_DOWNLOAD = 7200.0  # Seconds for which another process's is waited for.


class Mirror:
    """Fills a folder from the remote at its first use, and from then on has the remote follow each change to it."""

    def __init__(self, remote: Remote, folder: Path, output_folder: Path | None = None) -> None:
        if remote.is_at(folder):
            raise CheckpointError(f"The remote {remote} is the checkpoint folder itself. Give it a place of its own.")
        self.remote = remote
        self._upload = Upload(self.remote, folder.absolute())
        self.uploader = Uploader(self._upload.run, self.remote)
        self._is_fetched = False
        self._tried_repairs: set[str] = set()
        self.follow(output_folder)

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy has a thread and a connection of its own."""
        return Mirror, (self.remote, self._upload.folder, self._upload.output_folder)

    def follow(self, output_folder: Path | None) -> None:
        """Include the metrics, the snapshots and the record of the run that writes to this folder."""
        if output_folder is not None and output_folder.absolute() != self._upload.output_folder:
            self._upload.output_folder = output_folder.absolute()
            self._is_fetched = False

    def fetch(self, *, is_required: bool = True, is_done_elsewhere: bool = False) -> None:
        """Download, once, what the disk lacks.

        Raises:
            CheckpointError: If the remote holds another run, or is unavailable and ``is_required``.
        """
        if not (self._is_fetched or is_done_elsewhere):
            try:
                with self.remote.required("download from"):
                    self._fetch()
            except RemoteUnavailable as error:
                if is_required:
                    raise
                logger.warning("%s Going on with the checkpoints on this disk.", error)
        self._is_fetched = True

    def _fetch(self) -> None:
        upload = self._upload
        with contextlib.suppress(OSError):  # A save would make it anyway, and a file:// remote may be in it.
            upload.folder.parent.mkdir(parents=True, exist_ok=True)
        listing = self.remote.sizes()
        local = checkpoints_in(upload.folder)
        if not whole_copies_in(listing):
            outcome = f"goes on from {upload.folder}" if local else "starts afresh"
            announce(f"No run was found on the remote {self.remote}, so this one {outcome}.")
            return
        if local:
            upload.run_id.check(listing, local)
        with self._downloading():
            if not lock.is_held(upload.folder / ".lock"):  # The folder of a live run is ahead anyway.
                upload.run_id.download(listing)
                upload.deleted |= download(self.remote, listing, upload.folder, upload.output_folder)

    def repair(self, damaged: Iterable[Path]) -> bool:
        """Download these checkpoints again where their copies are intact. Return whether any was new to try."""
        untried = {key: path for path in damaged if (key := fingerprint(path)) and key not in self._tried_repairs}
        self._tried_repairs.update(untried)
        for key, path in untried.items():
            try:
                with self.remote.required("download from"), self._downloading():
                    if copy := whole_copies_in(self.remote.sizes()).get(key):
                        repair(self.remote, copy, path)
                        logger.warning("Checkpoint %s is restored from the remote %s.", path, self.remote)
            except CheckpointError as error:
                logger.warning("Cannot restore %s from the remote %s. %s", path, self.remote, error)
        return bool(untried)

    def _downloading(self) -> contextlib.AbstractContextManager[object]:
        self._upload.folder.mkdir(parents=True, exist_ok=True)
        return lock.exclusively(self._upload.folder / ".download.lock", _LONGEST_DOWNLOAD)

    def probe(self) -> None:
        """Do what an upload does, so that a run fails at its start and not hours later."""
        with self.remote.required("write to and read from"):
            self._upload.probe()

    def paused(self) -> contextlib.AbstractContextManager[object]:
        """For work that training waits for, with which an upload would compete for the processor and the GIL."""
        return self._upload.lock

    @contextlib.contextmanager
    def changing(self, deleted: Path | None) -> Iterator[None]:
        """For a block that publishes, moves or deletes a checkpoint. An upload follows, and sees nothing half done."""
        with self._upload.lock:
            key = None if deleted is None else fingerprint(deleted)
            yield
            self._upload.is_outdated = True
            if key is not None:
                self._upload.deleted.add(key)
        self.uploader.request()
