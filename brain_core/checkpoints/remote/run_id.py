"""The id that ties a remote to one run, so that two runs never merge."""

from __future__ import annotations

import contextlib
import uuid
from collections.abc import Iterable, Mapping
from pathlib import Path

from brain_core.checkpoints.checksums import sync
from brain_core.checkpoints.errors import CheckpointError
from brain_core.checkpoints.remote.layout import RUN_ID, whole_copies_in
from brain_core.checkpoints.remote.storage import Remote


class RunId:
    """A file of the same content in the checkpoint folder and on the remote."""

    def __init__(self, remote: Remote, folder: Path) -> None:
        self._remote = remote
        self._file = folder / RUN_ID
        self._last_known = b""  # For a folder that is emptied under a live run.

    def check(self, listing: Mapping[str, int], own: Iterable[str]) -> None:
        """Raise if the remote has checkpoints of another run. To share one of the ``own`` is to be the same run."""
        copies = whole_copies_in(listing)
        if not copies or copies.keys() & own:
            return
        if not self._here() or self._here() != self._there(listing):
            raise CheckpointError(
                f"The remote {self._remote} holds another run than {self._file.parent} does, and neither is changed. "
                "Give this run a URL of its own, or use an empty folder to go on with the remote's run."
            )

    def download(self, listing: Mapping[str, int]) -> None:
        """Make the folder one of the remote's run."""
        self._keep(self._there(listing))

    def upload(self, listing: Mapping[str, int]) -> None:
        """Make the remote that of the folder's run."""
        self._keep(self._here() or f"{uuid.uuid4().hex}\n".encode())
        if self._there(listing) != self._last_known:
            self._remote.write(RUN_ID, self._last_known)

    def _keep(self, value: bytes) -> None:
        self._last_known = value
        if self._file.parent.exists() and self._read() != value:
            self._file.write_bytes(value)
            sync(self._file)

    def _here(self) -> bytes:
        return self._read() or self._last_known

    def _there(self, listing: Mapping[str, int]) -> bytes:
        return self._remote.read(RUN_ID) if RUN_ID in listing else b""

    def _read(self) -> bytes:
        with contextlib.suppress(FileNotFoundError):
            return self._file.read_bytes()
        return b""
