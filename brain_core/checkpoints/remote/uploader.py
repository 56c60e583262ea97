"""The thread that uploads beside training, and tries again until it succeeds."""

from __future__ import annotations

import os
import threading
import time
from collections.abc import Callable

from brain_core.checkpoints.errors import CheckpointError
from brain_core.checkpoints.remote.storage import Remote
from brain_core.checkpoints.writer import fail_at_exit, wait_for_thread
from brain_core.logs import logger

#: The seconds of failures after which whoever waits for an upload gets an error.
PATIENCE = 600.0
_LONGEST_PAUSE = 30.0


class Uploader:
    """Runs ``upload`` after each request. Requests that come while it runs are served together by the next run.

    So a new checkpoint waits for at most two others. This is not the thread that writes checkpoints, since the next
    save waits for that one.
    """

    def __init__(self, upload: Callable[[], None], remote: Remote) -> None:
        self._upload = upload
        self._remote = remote
        self._changed = threading.Condition()
        self._is_wanted = False
        self._is_running = False
        self._process_id = 0  # Of the process that has made a request.
        self._failures = 0  # In a row.
        self.longest: float | None = None  # The seconds of the slowest upload that has succeeded.
        self._problem = ""
        self._has_given_up = False
        self._retry_now = threading.Event()
        # Unlike atexit's, these handlers run while a driver can still look up a host's name, for which it needs a pool.
        threading._register_atexit(self._finish)  # type: ignore[attr-defined]

    def request(self) -> None:
        """Have everything uploaded that is on the disk now."""
        with self._changed:
            self._is_wanted = True
            self._process_id = os.getpid()
            if not self._is_running:
                threading.Thread(target=self._run, name="checkpoint upload", daemon=True).start()
                self._is_running = True

    def wait(self) -> None:
        """Wait until all requests are served.

        Raises:
            CheckpointError: If uploads still fail after ``PATIENCE``. One outage is waited out only once.
        """
        deadline = time.monotonic() + PATIENCE
        with self._changed:
            self._retry_now.set()
            while self._is_running:
                failures = self._failures
                self._changed.wait()
                if self._failures > failures and (self._has_given_up or time.monotonic() >= deadline):
                    message = (
                        f"The run is saved on this disk, but cannot be uploaded to {self._remote}: {self._problem}. "
                        "Keep the disk, and give the same command again when the remote is back."
                    )
                    if not self._has_given_up:
                        logger.error(message)
                    self._has_given_up = True
                    raise CheckpointError(message)

    def _run(self) -> None:
        while self._take_request():
            start = time.monotonic()
            try:
                self._upload()
            except Exception as error:
                self._note_failure(error)
                self._retry_now.wait(min(0.25 * 2 ** min(self._failures, 10), _LONGEST_PAUSE))
            else:
                self.longest = max(self.longest or 0.0, time.monotonic() - start)
                if self._failures:
                    logger.warning("Uploads to %s work again.", self._remote)
                self._failures = 0
                self._has_given_up = False

    def _take_request(self) -> bool:
        with self._changed:
            self._is_running = self._is_wanted
            self._is_wanted = False
            self._retry_now.clear()
            self._changed.notify_all()
            return self._is_running

    def _note_failure(self, error: Exception) -> None:
        with self._changed:
            self._problem = self._remote.describe(error)
            self._failures += 1
            self._is_wanted = True
            self._changed.notify_all()
        if self._failures % 20 == 1:
            logger.warning("Cannot upload to %s, and will keep trying: %s.", self._remote, self._problem)

    def _finish(self) -> None:
        """A program with a loop of its own must not end as a success either, unless it has been told."""
        wait_for_thread()
        if self._process_id == os.getpid() and not self._has_given_up:  # A forked process has no such thread.
            try:
                self.wait()
            except CheckpointError as error:
                fail_at_exit(error)
