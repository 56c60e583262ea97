"""The locks that keep two live runs out of each other's files."""

from __future__ import annotations

import contextlib
import functools
import os
import sys
import threading
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import filelock

from brain_core.checkpoints.errors import CheckpointError, folder_error
from brain_core.checkpoints.lock_holder import (
    holder_of,
    names_earlier_attempt,
    wait_for_earlier_attempt,
    write_holder,
    yield_to_later_attempts,
)
from brain_core.logs import logger

#: The lock file in an output folder. A fit holds it for as long as it runs.
METRICS_LOCK = ".metrics.lock"

_holders: dict[Path, str] = {}  # What each folder's lock file said when this process had locked it.
_unlockable: set[Path] = set()
_mutex = threading.RLock()


def acquire(folder: Path, on_locked: Callable[[Path], None]) -> Callable[[], None]:
    """Lock a checkpoint folder, given by its resolved path, and return the function that releases it.

    Calls nest within a process, and ``on_locked`` runs in the outermost one. An inner call raises if the lock file has
    been deleted and another run has locked a new one.

    Where the file system has no locks, leftover ``.incomplete-*`` folders are not cleared, since they may be a live
    run's.
    """
    file = folder / ".lock"
    with _mutex:
        lock = _folder_lock(os.getpid(), file)
        if lock.is_locked:  # A folder that has vanished under a run is an error, and is not made again.
            if _holders[file] and (holder := holder_of(file)) not in ("", _holders[file]):
                raise CheckpointError(
                    f"Another run ({holder}) has taken the checkpoint folder {folder} from this one, which changes "
                    "nothing there any more. Give each run a folder of its own."
                )
            lock.acquire()
            return lock.release
        try:
            folder.mkdir(parents=True, exist_ok=True)
            _create(file)
        except OSError as error:
            raise folder_error(folder, error) from error
        try:
            _take(lock, seconds=0.1)  # `brain-core inspect` holds it for an instant.
        except filelock.Timeout:
            raise CheckpointError(
                f"Another run ({holder_of(file) or 'unknown process'}) is using the checkpoint folder {folder}. "
                "Stop it, or give this run a folder of its own. If its machine has gone down, the file server may "
                f"have kept its locks: delete {file}, and the output folder's .*.lock files."
            ) from None
        except OSError as error:
            if folder not in _unlockable:
                _unlockable.add(folder)
                logger.warning("Cannot lock %s (%s). Make sure that no other run uses it.", folder, error)
            return lambda: None
        with contextlib.ExitStack() as on_failure:
            on_failure.callback(lock.release)
            _holders[file] = holder_of(file)
            on_locked(folder)
            on_failure.pop_all()
        return lock.release


@contextlib.contextmanager
def exclusively(file: Path, seconds: float = 0.0) -> Iterator[bool]:
    """Lock a file inside the block. Yield false if someone else, in any process, holds it for that many seconds."""
    _create(file)
    lock = _lock_for(file)
    try:
        _take(lock, seconds)
        is_ours = True
    except OSError as error:  # Where the file system has no locks, nobody holds one.
        is_ours = not isinstance(error, filelock.Timeout)
    try:
        yield is_ours
    finally:
        lock.release()


def is_held(file: Path) -> bool:
    """Whether a live run has the file locked. Nothing is written, so this works on another user's run too."""
    deadline = time.monotonic() + 0.2  # An evaluation holds the lock on the metrics for an instant.
    while _is_locked(file) and not names_earlier_attempt(file):
        if time.monotonic() > deadline:
            return True
        time.sleep(0.01)
    return False


def _is_locked(file: Path) -> bool:
    try:
        with file.open("rb") as opened:
            if sys.platform == "win32":  # There a lock keeps readers out.
                opened.read(1)
            else:
                import fcntl

                fcntl.flock(opened, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except OSError as error:
        return isinstance(error, PermissionError if sys.platform == "win32" else BlockingIOError)
    return False


def _create(file: Path) -> None:
    """Raise unless the file can be written to. A mounted bucket refuses to touch a file that exists."""
    if not os.access(file, os.W_OK):
        file.touch()


@functools.cache
def _folder_lock(process_id: int, file: Path) -> filelock.BaseFileLock:
    """One for each process, since a fork inherits no lock."""
    return _lock_for(file)


def _lock_for(file: Path) -> filelock.BaseFileLock:
    if tuple(map(int, filelock.__version__.split(".")[:2])) < (3, 32):
        return filelock.FileLock(file, thread_local=False)  # A clone that is not installed may have torch's old one.
    # A background save releases its lock from another thread. A soft lock would outlive a killed run.
    return filelock.FileLock(
        file, thread_local=False, fallback_to_soft=False, preserve_lock_file=True, on_acquired=write_holder
    )


def _take(lock: filelock.BaseFileLock, seconds: float) -> None:
    """Acquire the lock within that time, or else from an earlier attempt of this job."""
    file = Path(lock.lock_file)
    try:
        lock.acquire(timeout=0.1 if names_earlier_attempt(file) else seconds, poll_interval=0.01)
    except filelock.Timeout:
        if not names_earlier_attempt(file):
            raise
        logger.warning("This job has been requeued, and takes over %s from %s.", file, holder_of(file))
        file.unlink(missing_ok=True)
        lock.acquire(timeout=seconds, poll_interval=0.01)
        with contextlib.ExitStack() as on_interrupt:
            on_interrupt.callback(lock.release)
            wait_for_earlier_attempt()
            on_interrupt.pop_all()
    yield_to_later_attempts(file)
