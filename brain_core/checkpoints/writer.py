"""Where the slow part of a save runs: on the calling thread, or on one beside it."""

from __future__ import annotations

import atexit
import contextlib
import functools
import os
import sys
import threading
from collections.abc import Callable, Iterator
from concurrent import futures
from concurrent.futures import Future
from pathlib import Path
from typing import Any, NamedTuple, TextIO, TypeVar

import torch.distributed as dist

from brain_core.checkpoints.crew import Crew
from brain_core.checkpoints.manifest import Checkpoint
from brain_core.checkpoints.staging import Staging
from brain_core.distributed.group import world_size
from brain_core.logs import logger
from brain_core.signals import uninterrupted

T = TypeVar("T")


class Errand(NamedTuple):
    """Work on files outside a checkpoint: to write those that it needs, and to tidy once it is whole."""

    write: Callable[[Crew], None]
    tidy: Callable[[], None]


class Pending(Checkpoint):
    """A checkpoint that is being written. To ask where its files are is to wait for them."""

    written: Future[Checkpoint]
    writer: Writer

    @property
    def path(self) -> Path:
        return self.writer.outcome(self.written).path

    @property
    def paramfiles(self) -> dict[str, Path]:
        return self.writer.outcome(self.written).paramfiles

    def __hash__(self) -> int:
        return hash(self[0])

    def __reduce__(self) -> tuple[Any, ...]:
        return Checkpoint, tuple(self.writer.outcome(self.written))


class Writer:
    """One checkpointer's jobs on the writing thread, and what they need."""

    def __init__(self, background: bool = False) -> None:
        self.background = background
        self.staging = Staging()
        self._jobs: list[tuple[int, Future[Any]]] = []
        self._errands: list[Errand] | None = None

    @property
    def defers(self) -> bool:
        """Whether a save may return early. Not from ``run_on_main``, after which the others count on its files."""
        is_alone = world_size() == 1 and dist.is_available() and dist.is_initialized() and dist.get_world_size() > 1
        return self.background and not is_alone and threading.main_thread().is_alive()  # Else no thread can start.

    @property
    def is_busy(self) -> bool:
        return not all(job.done() for job in self._own_jobs())

    @property
    def has_failed(self) -> bool:
        """Whether ``wait`` has an error to raise."""
        return bool(self._jobs) and any(job.done() and job.exception() for job in self._own_jobs())

    def start(self, job: Callable[[Crew], T]) -> Future[T]:
        """Run the job after those before it. Every rank must call this."""
        crew = Crew.beside()

        def run() -> T:
            try:
                with uninterrupted():
                    return job(crew)
            except BaseException as error:  # The program may end without another call that would raise it.
                logger.error("A save in the background has failed. %s", error)
                atexit.register(self._fail_program)
                raise

        self._jobs.append((os.getpid(), future := _thread(os.getpid()).submit(run)))
        return future

    def wait(self) -> None:
        """Wait until nothing is being written, and raise the first error that has not been raised yet."""
        wait_for_thread()
        atexit.unregister(self._fail_program)
        jobs = self._own_jobs()
        self._jobs = []
        for job in jobs:
            job.result()

    def outcome(self, job: Future[T]) -> T:
        """Wait for one job. An error that the caller gets here is not raised again by ``wait``."""
        if job.exception() is not None and threading.current_thread() is threading.main_thread():
            self._jobs = [each for each in self._jobs if each[1] is not job]
        return job.result()

    @contextlib.contextmanager
    def collecting(self) -> Iterator[list[Errand]]:
        """Yield the errands that the recoverables hand in while they give their state."""
        outer = self._errands
        self._errands = []
        try:
            yield self._errands
        finally:
            self._errands = outer

    def hand_in(self, errand: Errand) -> None:
        """Have the save that is beginning run it. If there is none, run it now. Every rank must call this."""
        if self._errands is not None:
            self._errands.append(errand)
        else:
            errand.write(Crew.here())
            errand.tidy()

    def _fail_program(self) -> None:
        """An error that no call has raised must not end as a success, just as a foreground save's would not."""
        try:
            self.wait()
        except Exception as error:
            fail_at_exit(error)

    def _own_jobs(self) -> list[Future[Any]]:
        """Those of a forked process's parent would never end."""
        return [job for process_id, job in self._jobs if process_id == os.getpid()]


def wait_for_thread() -> None:
    """Wait until no checkpointer of this process is writing."""
    futures.wait(_thread(os.getpid()).latest)


def in_background(job: Callable[[], T]) -> Future[T]:
    """Run a job that needs no other rank on the writing thread, after those before it."""
    return _thread(os.getpid()).submit(job)


def when_idle(action: Callable[[], None]) -> None:
    """Run it once no checkpointer of this process is writing, which may be now."""
    thread = _thread(os.getpid())
    if all(job.done() for job in thread.latest):
        action()
    else:
        thread.submit(action)


def fail_at_exit(error: BaseException) -> None:
    """From an exit handler, have Python show the error and end with status 120."""
    sys.stdout = _FailingOutput(sys.stdout, error)


class _FailingOutput:
    """Stands in for ``sys.stdout``, and raises in Python's last flush, which makes the exit status 120.

    An exit handler's own errors are ignored, and ``os._exit`` would lose what the user's open files still buffer.
    """

    def __init__(self, stream: TextIO, error: BaseException) -> None:
        self._stream = stream
        self._error = error

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    def flush(self) -> None:
        self._stream.flush()
        if sys.is_finalizing():
            raise self._error


class _Thread:
    """A process has one, so that a checkpointer can wait for another's save. Python waits for it at exit."""

    def __init__(self) -> None:
        self._pool = futures.ThreadPoolExecutor(1, "checkpoint")
        self.latest: list[Future[Any]] = []

    def submit(self, job: Callable[[], T]) -> Future[T]:
        self.latest = [self._pool.submit(job)]
        return self.latest[0]


@functools.cache
def _thread(process_id: int) -> _Thread:
    return _Thread()
