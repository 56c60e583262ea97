"""The locks that keep two live runs out of each other's files. The system releases one when its process dies."""

from __future__ import annotations

import contextlib
import dataclasses
import os
import socket
import sys
import threading
import time
from collections.abc import Callable, Iterator
from pathlib import Path

from brain_core.checkpoints.errors import CheckpointError, folder_error
from brain_core.logs import logger

#: In an output folder. A fit holds it for as long as it runs.
METRICS_LOCK = ".metrics.lock"


@dataclasses.dataclass
class _Hold:
    descriptor: int
    depth: int = 0


_holds: dict[Path, _Hold] = {}
_unlockable: set[Path] = set()
_mutex = threading.RLock()


def acquire(folder: Path, on_locked: Callable[[Path], None]) -> None:
    """Lock a folder, given by its resolved path. Calls nest; ``on_locked`` runs on the outermost one."""
    with _mutex:
        if folder not in _holds:
            try:
                folder.mkdir(parents=True, exist_ok=True)
                descriptor = os.open(folder / ".lock", os.O_RDWR | os.O_CREAT, 0o666)
            except OSError as error:
                raise folder_error(folder, error) from error
            try:
                if _lock(descriptor, folder):
                    on_locked(folder)
            except BaseException:
                os.close(descriptor)
                raise
            _holds[folder] = _Hold(descriptor)
        _holds[folder].depth += 1


def release(folder: Path) -> None:
    """Undo one ``acquire``."""
    with _mutex:
        if folder in _holds:
            _holds[folder].depth -= 1
            if _holds[folder].depth == 0:
                descriptor = _holds.pop(folder).descriptor
                # A child that was forked a moment ago may not have closed its copy yet.
                with contextlib.suppress(OSError):
                    _flock(descriptor, "LOCK_UN")
                os.close(descriptor)


@contextlib.contextmanager
def exclusively(file: Path, seconds: float = 0.0) -> Iterator[bool]:
    """Lock a file inside the block, and yield false if someone else, in any process, has it for that long."""
    descriptor, deadline = os.open(file, os.O_RDWR | os.O_CREAT, 0o666), time.monotonic() + seconds
    while not (is_ours := _try_flock(descriptor)) and time.monotonic() < deadline:
        time.sleep(0.01)
    key = file / str(descriptor)  # Of no folder.
    with _mutex:
        _holds[key] = _Hold(descriptor, 1)
    try:
        yield is_ours
    finally:
        release(key)


def is_held(file: Path) -> bool:
    """Whether someone has the file locked. It is not created."""
    if not os.access(file, os.W_OK):
        return False
    with exclusively(file, seconds=0.2) as is_ours:
        return not is_ours


def _try_flock(descriptor: int) -> bool:
    try:
        _flock(descriptor, "LOCK_EX")
    except OSError as error:  # Where there are no locks, nobody has one.
        return not isinstance(error, BlockingIOError)
    return True


def _lock(descriptor: int, folder: Path) -> bool:
    try:
        _flock(descriptor, "LOCK_EX")
    except BlockingIOError:
        owner = os.read(descriptor, 1000).decode(errors="replace").strip() or "unknown process"
        raise CheckpointError(
            f"Another run ({owner}) is using the checkpoint folder {folder}. "
            "Stop it, or give this run a folder of its own."
        ) from None
    except OSError as error:
        if folder not in _unlockable:
            _unlockable.add(folder)
            logger.warning("Cannot lock %s (%s). Make sure that no other run uses it.", folder, error)
        return False
    with contextlib.suppress(OSError):  # A full disk must not prevent deleting checkpoints.
        os.ftruncate(descriptor, 0)
        os.write(descriptor, f"process {os.getpid()} on {socket.gethostname()}\n".encode())
    return True


def _flock(descriptor: int, operation: str) -> None:
    if sys.platform == "win32":
        raise OSError("this system has no flock")
    import fcntl

    fcntl.flock(descriptor, getattr(fcntl, operation) | fcntl.LOCK_NB)


def _drop_inherited() -> None:
    """A lock lasts as long as any copy of its descriptor, and loader workers can outlive a killed parent."""
    global _mutex
    _mutex = threading.RLock()
    while _holds:
        os.close(_holds.popitem()[1].descriptor)


if sys.platform != "win32":
    os.register_at_fork(after_in_child=_drop_inherited)
