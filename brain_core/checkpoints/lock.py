"""The locks that keep two live runs out of each other's files. The system releases a lock when its process dies."""

from __future__ import annotations

import contextlib
import os
import socket
import threading
from collections.abc import Callable, Iterator
from pathlib import Path

import filelock

from brain_core.checkpoints.errors import CheckpointError, folder_error
from brain_core.logs import logger

#: The lock file in an output folder. A fit holds it for as long as it runs.
METRICS_LOCK = ".metrics.lock"

_folder_locks: dict[tuple[int, Path], filelock.BaseFileLock] = {}  # By process, since a fork inherits no lock.
_unlockable: set[Path] = set()
_mutex = threading.RLock()


def acquire(folder: Path, on_locked: Callable[[Path], None]) -> Callable[[], None]:
    """Lock a checkpoint folder, given by its resolved path, and return the function that releases it.

    Calls nest within a process, and ``on_locked`` runs in the outermost one.
    """
    file = folder / ".lock"
    with _mutex:
        lock = _folder_locks.setdefault((os.getpid(), folder), _lock_for(file, _write_owner))
        try:
            if not lock.is_locked:  # A folder that has vanished under a run is an error, and is not made again.
                folder.mkdir(parents=True, exist_ok=True)
                file.touch()
        except OSError as error:
            raise folder_error(folder, error) from error
        try:
            lock.acquire(timeout=0.1, poll_interval=0.01)  # `brain-core inspect` holds it for an instant.
        except filelock.Timeout:
            owner = file.read_text(errors="replace").strip() or "unknown process"
            raise CheckpointError(
                f"Another run ({owner}) is using the checkpoint folder {folder}. "
                "Stop it, or give this run a folder of its own."
            ) from None
        except OSError as error:
            if folder not in _unlockable:
                _unlockable.add(folder)
                logger.warning("Cannot lock %s (%s). Make sure that no other run uses it.", folder, error)
            return lambda: None
        with contextlib.ExitStack() as on_failure:
            on_failure.callback(lock.release)
            if lock.lock_counter == 1:
                on_locked(folder)
            on_failure.pop_all()
        return lock.release


@contextlib.contextmanager
def exclusively(file: Path, seconds: float = 0.0) -> Iterator[bool]:
    """Lock a file inside the block. Yield false if someone else, in any process, holds it for that many seconds."""
    file.touch()
    lock = _lock_for(file)
    try:
        lock.acquire(timeout=seconds, poll_interval=0.01)
        is_ours = True
    except OSError as error:  # Where the file system has no locks, nobody holds one.
        is_ours = not isinstance(error, filelock.Timeout)
    try:
        yield is_ours
    finally:
        lock.release()


def is_held(file: Path) -> bool:
    """Whether someone has the file locked. The file is not created."""
    if not os.access(file, os.W_OK):
        return False
    with exclusively(file, seconds=0.2) as is_ours:
        return not is_ours


def _lock_for(file: Path, on_acquired: Callable[[int], None] | None = None) -> filelock.BaseFileLock:
    if tuple(map(int, filelock.__version__.split(".")[:2])) < (3, 32):
        return filelock.FileLock(file, thread_local=False)  # A clone that is not installed may have torch's old one.
    # A background save releases its lock from another thread. A soft lock would outlive a killed run.
    return filelock.FileLock(
        file, thread_local=False, fallback_to_soft=False, preserve_lock_file=True, on_acquired=on_acquired
    )


def _write_owner(descriptor: int) -> None:
    with contextlib.suppress(OSError):  # A full disk must not prevent deleting checkpoints.
        os.ftruncate(descriptor, 0)
        os.write(descriptor, f"process {os.getpid()} on {socket.gethostname()}\n".encode())
