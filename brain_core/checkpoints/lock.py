"""The locks that keep two live runs out of each other's files.

The system releases a lock when its process dies, but not always when its machine does: an NFSv3 server keeps it until
that machine has rebooted. So a lock file names its holder, and a job that SLURM has requeued replaces the files that
its earlier attempt still holds. Nothing else ever takes a lock from its holder, however long that is silent.
"""

from __future__ import annotations

import contextlib
import functools
import os
import re
import socket
import sys
import threading
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import filelock

from brain_core.checkpoints.errors import CheckpointError, folder_error
from brain_core.distributed.slurm import job_attempt
from brain_core.exits import say
from brain_core.logs import logger
from brain_core.signals import exit_now

#: The lock file in an output folder. A fit holds it for as long as it runs.
METRICS_LOCK = ".metrics.lock"
#: The seconds in which an attempt of a SLURM job notices that a later one has replaced its locks.
NOTICE = 2.0

_folder_locks: dict[tuple[int, Path], filelock.BaseFileLock] = {}  # By process, since a fork inherits no lock.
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
        lock = _folder_locks.setdefault((os.getpid(), folder), _lock_for(file))
        if lock.is_locked:  # A folder that has vanished under a run is an error, and is not made again.
            if _holders[file] and (holder := _holder_of(file)) not in ("", _holders[file]):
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
                f"Another run ({_holder_of(file) or 'unknown process'}) is using the checkpoint folder {folder}. "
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
            _holders[file] = _holder_of(file)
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
    while _is_locked(file) and _attempts_ahead(file) >= 0:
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


def _lock_for(file: Path) -> filelock.BaseFileLock:
    if tuple(map(int, filelock.__version__.split(".")[:2])) < (3, 32):
        return filelock.FileLock(file, thread_local=False)  # A clone that is not installed may have torch's old one.
    # A background save releases its lock from another thread. A soft lock would outlive a killed run.
    return filelock.FileLock(
        file, thread_local=False, fallback_to_soft=False, preserve_lock_file=True, on_acquired=_write_holder
    )


def _take(lock: filelock.BaseFileLock, seconds: float) -> None:
    """Acquire the lock within that time, or else from an earlier attempt of this job."""
    file = Path(lock.lock_file)
    try:
        lock.acquire(timeout=0.1 if _attempts_ahead(file) < 0 else seconds, poll_interval=0.01)
    except filelock.Timeout:
        if _attempts_ahead(file) >= 0:
            raise
        logger.warning("This job has been requeued, and takes over %s from %s.", file, _holder_of(file))
        file.unlink(missing_ok=True)
        lock.acquire(timeout=seconds, poll_interval=0.01)
        with contextlib.ExitStack() as on_interrupt:
            on_interrupt.callback(lock.release)
            time.sleep(2 * NOTICE)  # SLURM also gives up on a node that it merely cannot reach, where the run goes on.
            on_interrupt.pop_all()
    if job_attempt() is not None:
        _watched_files(os.getpid()).add(file.absolute())


@functools.cache
def _watched_files(process_id: int) -> set[Path]:
    """The lock files that the process has held. A thread ends it once one of them names a later attempt of its job."""
    files: set[Path] = set()

    def watch() -> None:
        while not (taken := [file for file in files.copy() if _attempts_ahead(file) > 0]):
            time.sleep(NOTICE)
        say(f"SLURM has requeued this job, and {_holder_of(taken[0])} has taken over {taken[0]}. This attempt ends.")
        exit_now(1)

    threading.Thread(target=watch, name="lock watch", daemon=True).start()
    return files


def _attempts_ahead(file: Path) -> int:
    """By how many attempts the file's holder is ahead of this process, if both belong to one SLURM job. Else 0."""
    if (own := job_attempt()) is None:
        return 0
    found = re.search(rf", attempt (\d+) of {re.escape(own.job)}$", _holder_of(file))
    return int(found[1]) - own.number if found else 0


def _holder_of(file: Path) -> str:
    try:
        return file.read_text(errors="replace").strip()
    except OSError:
        return ""


def _write_holder(descriptor: int) -> None:
    attempt = job_attempt()
    in_job = "" if attempt is None else f", attempt {attempt.number} of {attempt.job}"
    with contextlib.suppress(OSError):  # A full disk must not prevent deleting checkpoints.
        os.ftruncate(descriptor, 0)
        os.write(descriptor, f"process {os.getpid()} on {socket.gethostname()}{in_job}\n".encode())
        if attempt is not None:  # Other attempts read this on other machines.
            os.fsync(descriptor)
