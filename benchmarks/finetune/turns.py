"""Measuring by turns: every contender is in mid-run in a new interpreter, and one at a time takes a step.

So a drift in the machine's speed falls on all of them alike.
"""

import contextlib
import random
import re
import time
from multiprocessing.connection import Connection
from pathlib import Path
from typing import NamedTuple

from benchmarks.finetune.contenders import CONTENDERS, Job
from benchmarks.processes import receive, started
from benchmarks.speed.allocator import fix_allocator

UNTIMED_STEPS = 2  # The first includes the start-up.


class Result(NamedTuple):
    losses: list[float]  # Of each step, and then of the validation.
    seconds: list[float]  # Of each timed step.
    processor_seconds: list[float]  # The same, less the waits for a core or the disk.
    peak_mib: float
    checkpoint_mb: float


def measure(job: Job) -> dict[str, Result]:
    shuffler = random.Random(0)
    with contextlib.ExitStack() as stack:
        ranks = {name: stack.enter_context(started(_run, 1, name, job, fresh=True))[0] for name in CONTENDERS}
        results = {}
        while len(results) < len(ranks):
            for name in shuffler.sample(list(ranks), len(ranks)):
                if name not in results:
                    ranks[name].pipe.send(None)
                    if result := receive(ranks[name]):
                        results[name] = result
        return {name: results[name] for name in CONTENDERS}


def _run(pipe: Connection, name: str, job: Job) -> None:
    fix_allocator(keep_freed=False)
    losses, seconds, worked = [], [], []
    pipe.recv()
    start = time.perf_counter(), time.process_time()

    def end_step(loss: float) -> None:
        nonlocal start
        seconds.append(time.perf_counter() - start[0])
        worked.append(time.process_time() - start[1])
        losses.append(loss)
        pipe.send(None)
        pipe.recv()
        start = time.perf_counter(), time.process_time()

    valid_loss, checkpoint = CONTENDERS[name](job, end_step)
    peak = int(re.findall(r"VmHWM:\s*(\d+) kB", Path("/proc/self/status").read_text())[0]) / 1024
    size = sum(path.stat().st_size for path in checkpoint.rglob("*") if path.is_file()) / 1e6
    pipe.send(Result([*losses, valid_loss], seconds[UNTIMED_STEPS:], worked[UNTIMED_STEPS:], peak, size))
