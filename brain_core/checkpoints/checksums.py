"""Getting files safely onto the disk, and telling later whether they have changed."""

from __future__ import annotations

import errno
import os
import sys
import threading
import zlib
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import TypedDict

BLOCK = 64 << 20  # Part of the format. A checksum for each block lets threads share one large file.
_CHUNK = 256 << 10


class Digest(TypedDict):
    size: int
    crc32: list[int]


def digest(path: Path) -> Digest:
    """The file's size, and the CRC-32 of each of its blocks."""
    size = path.stat().st_size
    with ThreadPoolExecutor(min(8, os.cpu_count() or 1)) as pool:
        each = pool.map if size > BLOCK and _may_use_threads() else map
        return {"size": size, "crc32": list(each(lambda at: _crc32(path, at), range(0, size, BLOCK)))}


def seal(path: Path) -> Digest:
    """Sync a file, and compute its digest while the disk is busy."""
    if path.stat().st_size <= _CHUNK or not _may_use_threads():  # A thread costs more than a small file's digest.
        sync(path)
        return digest(path)
    with ThreadPoolExecutor(1) as pool:
        result = pool.submit(sync, path)
        found = digest(path)
        result.result()
        return found


def sync(path: Path) -> None:
    """Wait until a file's content, or a folder's list of names, is on the disk."""
    is_folder = path.is_dir()
    if is_folder and sys.platform == "win32":
        return
    descriptor = os.open(path, os.O_RDWR if sys.platform == "win32" else os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError as error:
        # Some network filesystems cannot sync a folder.
        if not (is_folder and error.errno in (errno.EINVAL, errno.ENOTSUP)):
            raise
    finally:
        os.close(descriptor)


def _may_use_threads() -> bool:
    """A save beside training leaves it the other cores, and must go on at exit, when Python gives out no threads."""
    return threading.current_thread() is (main := threading.main_thread()) and main.is_alive()


def _crc32(path: Path, start: int) -> int:
    crc = 0
    left = BLOCK
    buffer = memoryview(bytearray(_CHUNK))
    with path.open("rb", buffering=0) as file:
        file.seek(start)
        while left and (count := file.readinto(buffer[:left])):
            crc = zlib.crc32(buffer[:count], crc)
            left -= count
    return crc
