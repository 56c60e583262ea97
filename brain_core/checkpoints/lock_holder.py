"""Who holds a lock file, and whether that is another attempt of this SLURM job.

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
import threading
import time
from pathlib import Path

from brain_core.distributed.slurm import job_attempt
from brain_core.exits import say
from brain_core.signals import exit_now

#: The seconds in which an attempt of a SLURM job notices that a later one has replaced its locks.
NOTICE = 2.0


def write_holder(descriptor: int) -> None:
    """Name this process in the open lock file."""
    attempt = job_attempt()
    in_job = "" if attempt is None else f", attempt {attempt.number} of {attempt.job}"
    with contextlib.suppress(OSError):  # A full disk must not prevent deleting checkpoints.
        os.ftruncate(descriptor, 0)
        os.write(descriptor, f"process {os.getpid()} on {socket.gethostname()}{in_job}\n".encode())
        if attempt is not None:  # Other attempts read this on other machines.
            os.fsync(descriptor)


def holder_of(file: Path) -> str:
    """What the lock file says of its holder, if anything."""
    try:
        return file.read_text(errors="replace").strip()
    except OSError:
        return ""


def names_earlier_attempt(file: Path) -> bool:
    """Whether the file names an earlier attempt of this job, from which this one may take it."""
    return _attempts_ahead(file) < 0


def wait_for_earlier_attempt() -> None:
    """Give it the time to notice and end. SLURM also gives up on a node that it merely cannot reach."""
    time.sleep(2 * NOTICE)


def yield_to_later_attempts(file: Path) -> None:
    """From now on, end this process if a later attempt of its job takes the file over."""
    if job_attempt() is not None:
        _watched_files(os.getpid()).add(file.absolute())


@functools.cache
def _watched_files(process_id: int) -> set[Path]:
    files: set[Path] = set()

    def watch() -> None:
        while not (taken := [file for file in files.copy() if _attempts_ahead(file) > 0]):
            time.sleep(NOTICE)
        say(f"SLURM has requeued this job, and {holder_of(taken[0])} has taken over {taken[0]}. This attempt ends.")
        exit_now(1)

    threading.Thread(target=watch, name="lock watch", daemon=True).start()
    return files


def _attempts_ahead(file: Path) -> int:
    """By how many attempts the file's holder is ahead of this process, if both belong to one SLURM job. Else 0."""
    if (own := job_attempt()) is None:
        return 0
    found = re.search(rf", attempt (\d+) of {re.escape(own.job)}$", holder_of(file))
    return int(found[1]) - own.number if found else 0
