"""A checkpoint folder's tie to its remote: when to download, and when to upload."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from pathlib import Path

from brain_core.checkpoints import lock
from brain_core.checkpoints.remote.download import download
from brain_core.checkpoints.remote.layout import fingerprint
from brain_core.checkpoints.remote.storage import Remote
from brain_core.checkpoints.remote.upload import Upload
from brain_core.checkpoints.remote.uploader import Uploader

_LONGEST_DOWNLOAD = 7200.0  # Seconds for which another process's is waited for.


class Mirror:
    """Fills a folder from the remote at its first use, and from then on has the remote follow each change to it."""

    def __init__(self, url: str, folder: Path) -> None:
        self.remote = Remote(url)
        self._upload = Upload(self.remote, folder.absolute())
        self.uploader = Uploader(self._upload.run, self.remote)
        self._is_fetched = False
        self._is_probed = False

    def follow(self, output_folder: Path | None) -> None:
        """Include the metrics, the snapshots and the record of the run that writes to this folder."""
        if output_folder is not None and output_folder.absolute() != self._upload.output_folder:
            self._upload.output_folder = output_folder.absolute()
            self._is_fetched = False

    def fetch(self, *, is_done_elsewhere: bool = False) -> None:
        """Download, once, what the disk lacks. The folder of a live run is left alone, and is ahead anyway."""
        upload = self._upload
        if not (self._is_fetched or is_done_elsewhere):
            with self.remote.required("download from"):
                if listing := self.remote.sizes():
                    upload.folder.mkdir(parents=True, exist_ok=True)
                    with lock.exclusively(upload.folder / ".download.lock", _LONGEST_DOWNLOAD):
                        if not lock.is_held(upload.folder / ".lock"):
                            upload.deleted |= download(self.remote, listing, upload.folder, upload.output_folder)
        self._is_fetched = True

    def probe(self) -> None:
        """Make sure, once, that the remote can be written to."""
        if not self._is_probed:
            self.remote.probe()
            self._is_probed = True

    def paused(self) -> contextlib.AbstractContextManager[object]:
        """For work that training waits for, with which an upload would compete for the processor and the GIL."""
        return self._upload.lock

    @contextlib.contextmanager
    def changing(self, deleted: Path | None) -> Iterator[None]:
        """For a block that publishes, moves or deletes a checkpoint. An upload follows, and sees nothing half done."""
        with self._upload.lock:
            key = None if deleted is None else fingerprint(deleted)
            yield
            if key is not None:
                self._upload.deleted.add(key)
        self.uploader.request()
