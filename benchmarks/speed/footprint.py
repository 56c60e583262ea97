"""Memory and import time, each measured in a new interpreter. Main memory is read from Linux's /proc."""

import functools
import re
import statistics
import subprocess
import sys
import tempfile
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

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


def weights_size(model: nn.Module) -> float:
    """In MiB."""
    return sum(weight.nbytes for weight in model.parameters()) / 2**20


def peak_with_safety(megabytes: int) -> float:
    """What a run with everything switched on adds to the process's peak on the CPU, as a multiple of its weights."""
    with started(_train_safely, 1, megabytes, fresh=True) as (rank,):
        return float(receive(rank))


def _train_safely(pipe: Connection, megabytes: int) -> None:
    from brain_core import EMA, Brain, Checkpointer, KeepBest, Rollback

    class Learner(Brain):
        def compute_forward(self, batch: Tensor, stage: Any) -> Any:
            if self.global_step == 7 and self.modules.training:
                self.modules.model[0].bias.data.fill_(torch.nan)
            return self.modules.model(batch)

        def compute_objectives(self, predictions: Tensor, batch: Tensor, stage: Any) -> Tensor:
            return (predictions - batch).square().mean()

    def fit(model: nn.Module, width: int, folder: str) -> None:
        hparams = {"recovery": Rollback(interval=2), "callbacks": [EMA(), KeepBest()], "nonfinite_patience": 0}
        hparams |= {"device": "cpu", "noprogressbar": True, "output_folder": folder, "ckpt_interval_steps": 3}
        checkpointer = Checkpointer(f"{folder}/checkpoints", background=True)
        brain = Learner({"model": model}, functools.partial(torch.optim.Adam, lr=1e-5), hparams, None, checkpointer)
        brain.fit(range(2), torch.randn(4, width), torch.randn(1, width))

    with tempfile.TemporaryDirectory(dir=".") as folder:
        fit(nn.Sequential(nn.Linear(4, 4)), 4, f"{folder}/imports")
        before = _status("VmRSS")
        model = nn.Sequential(*(nn.Linear(1000, 1000) for _ in range(megabytes // 4)))
        fit(model, 1000, f"{folder}/run")
    pipe.send((_status("VmHWM") - before) / weights_size(model))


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
