"""Starts a job again and again until its model is trained, and keeps the time."""

import dataclasses
import importlib
import math
import statistics
import tempfile
import time
from multiprocessing.connection import Connection
from pathlib import Path

from benchmarks.processes import Rank, receive, started
from benchmarks.race.task import Job, Task
from benchmarks.race.trainers import TRAINERS
from benchmarks.speed.allocator import fix_allocator

MOST_STARTS = 40
LONGEST_SILENCE = 120.0  # Seconds, before the first batch and for a trainer that ends its own hangs.


@dataclasses.dataclass
class Result:
    """A job over all its starts.

    Attributes:
        seconds: Wall time, without start-up and without measuring the held-out loss.
        restarts: For each start but the first, the seconds that the trainer took to be imported and to reach its first
            batch. Importing torch, and building the model and the data, are left out.
        furthest: The number of the last batch that it came to.
        loss: The lowest held-out loss that was seen.
        paces: The seconds that a fixed piece of work took, all through the job.
    """

    seconds: float = 0.0
    restarts: list[float] = dataclasses.field(default_factory=list)
    starts: int = 0
    furthest: int = -1
    loss: float = math.inf
    paces: list[float] = dataclasses.field(default_factory=list, repr=False)

    @property
    def duration(self) -> float:
        """The wall time in units of that work, so that it is the same whether the machine was fast or slow then."""
        return self.seconds / statistics.fmean(self.paces)


def supervise(trainer: str, job: Job, *, fresh: bool = True) -> Result:
    """Go on until the target is reached or the data has run out. ``fresh`` makes each start a new interpreter."""
    result = Result()
    with tempfile.TemporaryDirectory() as folder:
        while True:
            with started(_train, 1, trainer, job, result.furthest, Path(folder), fresh=fresh) as (rank,):
                importing = receive(rank)
                start = time.monotonic()
                rank.pipe.poll(LONGEST_SILENCE)
                preparing = time.monotonic() - start
                result.seconds += preparing
                if result.starts:
                    result.restarts.append(importing + preparing)
                result.starts += 1
                if _follow(rank, job, result, LONGEST_SILENCE if TRAINERS[trainer].ends_hangs else job.timeout):
                    return result
                if result.starts == MOST_STARTS:
                    raise RuntimeError(f"{trainer} keeps failing in {job}:\n{rank.log.read_text()[-4000:]}")


def _follow(rank: Rank, job: Job, result: Result, timeout: float) -> bool:
    """Time one process to its end, and return whether the job is over."""
    start = time.monotonic()
    try:
        while result.loss > job.target and rank.pipe.poll(timeout):
            number, loss, pace, measuring = rank.pipe.recv()
            result.furthest = max(result.furthest, number)
            result.seconds -= measuring
            if pace is not None:
                result.paces.append(pace)
            if loss is not None and loss < result.loss:
                result.loss = loss
    except EOFError:
        rank.process.join()
    result.seconds += time.monotonic() - start
    return result.loss <= job.target or rank.process.exitcode == 0


def _train(pipe: Connection, trainer: str, job: Job, furthest: int, folder: Path) -> None:
    fix_allocator(keep_freed=True)
    importlib.import_module("torch._dynamo")  # Any optimizer imports it.
    task = Task(job, furthest, pipe.send)
    start = time.monotonic()
    for name in TRAINERS[trainer].imports:
        importlib.import_module(name)
    pipe.send(time.monotonic() - start)
    TRAINERS[trainer].train(task, folder)
