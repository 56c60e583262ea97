"""Memory and import time, each measured in a new interpreter. Main memory is read from Linux's /proc."""

import re
import statistics
import subprocess
import sys
from multiprocessing.connection import Connection
from pathlib import Path

import torch

from benchmarks.processes import receive, started
from benchmarks.speed.allocator import fix_allocator
from benchmarks.speed.contenders import CONTENDERS
from benchmarks.speed.feeding import MarkedBatches
from benchmarks.speed.workloads import Workload

# Naming Brain keeps a lazy package from looking cheaper than it is to use.
IMPORT = "import time, torch; t = time.perf_counter(); from brain_core import Brain; print(time.perf_counter() - t)"


def import_seconds(repeats: int) -> float:
    """The median time beyond torch's own. A first, uncounted run leaves the bytecode on disk."""
    times = [float(subprocess.check_output([sys.executable, "-c", IMPORT], timeout=120)) for _ in range(repeats + 1)]
    return statistics.median(times[1:])


def peak_memory(workload: Workload, contender: str, device: str, steps: int = 12) -> float:
    """The peak in MiB: of the whole process on the CPU, and of the allocated tensors on an accelerator."""
    with started(_train, 1, workload, contender, device, steps, steps, fresh=True) as (rank,):
        return float(receive(rank)[1])


def resident_memory(workload: Workload, contender: str, device: str, steps: int, interval: int) -> dict[int, float]:
    """The process's resident MiB after every ``interval`` steps."""
    with started(_train, 1, workload, contender, device, steps, interval, fresh=True) as (rank,):
        return dict(receive(rank)[0])


def _train(pipe: Connection, workload: Workload, contender: str, device: str, steps: int, interval: int) -> None:
    fix_allocator(keep_freed=False)
    resident: dict[int, float] = {}
    task = workload.task()
    data = MarkedBatches(task.batches, steps + 1, interval, lambda step: resident.update({step: _status("VmRSS")}))
    CONTENDERS[contender](task, data, device)
    peak = _status("VmHWM") if device == "cpu" else torch.accelerator.max_memory_allocated(device) / 2**20
    pipe.send((resident, peak))


def _status(field: str) -> float:
    return int(re.findall(rf"{field}:\s*(\d+) kB", Path("/proc/self/status").read_text())[0]) / 1024
