"""The time of a whole short fit, in which building the Brain and its first looks at the model still count."""

import time
from multiprocessing.connection import Connection

import torch

from benchmarks.processes import receive, started
from benchmarks.speed.allocator import fix_allocator
from benchmarks.speed.contenders import CONTENDERS
from benchmarks.speed.feeding import MarkedBatches
from benchmarks.speed.timing import Timings
from benchmarks.speed.workloads import batchnorm_blocks, fused

STEPS = 50


def time_fits(rounds: int, device: str) -> Timings:
    """The seconds of each fit. The plain loop and brain_core take turns in one process, each with a new model."""
    with started(_fit_in_turns, 1, rounds, device) as (rank,):
        timings: Timings = receive(rank)
    return timings


def _fit_in_turns(pipe: Connection, rounds: int, device: str) -> None:
    fix_allocator(keep_freed=True)
    timings: Timings = {"plain": [], "brain_core": []}
    for number in range(rounds + 1):
        for name in sorted(timings, reverse=number % 2 == 1):
            torch.manual_seed(0)
            task = fused(batchnorm_blocks)
            start = time.perf_counter()
            CONTENDERS[name](task, MarkedBatches(task.batches, STEPS, STEPS, lambda _: None), device)
            if device != "cpu":
                torch.accelerator.synchronize(device)
            timings[name].append(time.perf_counter() - start)
    pipe.send({name: seconds[1:] for name, seconds in timings.items()})  # The first round imports and warms up.
