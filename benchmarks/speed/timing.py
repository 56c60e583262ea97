"""Timing by turns: every contender is in mid-run in a process of its own, and one at a time takes a few steps.

A machine's speed drifts over seconds. Turns last tens of milliseconds, so the drift falls on all contenders alike.
"""

import contextlib
import random
import statistics
import time
from collections.abc import Mapping, Sequence
from multiprocessing.connection import Connection
from typing import NamedTuple

import numpy
import torch

from benchmarks.processes import Rank, receive, started
from benchmarks.speed.allocator import fix_allocator
from benchmarks.speed.contenders import CONTENDERS, Trainer
from benchmarks.speed.feeding import MarkedBatches
from benchmarks.speed.workloads import Workload

WARM_UP_TURNS = 3
Timings = dict[str, list[float]]  # Seconds per step, for each contender and round.


class Spread(NamedTuple):
    low: float
    median: float
    high: float

    def __str__(self) -> str:
        return f"{self.median:.3f} ({self.low:.2f}-{self.high:.2f})"


def ratio(timings: Timings, contender: str, baseline: str = "plain") -> Spread:
    """The quartiles of the ratios of times taken in the same round."""
    ratios = [ours / theirs for ours, theirs in zip(timings[contender], timings[baseline], strict=True)]
    return Spread(*numpy.quantile(ratios, [0.25, 0.5, 0.75]).tolist())


def time_steps(workload: Workload, contenders: Sequence[str], repeats: int, device: str) -> Timings:
    return time_runs({name: (workload, CONTENDERS[name]) for name in contenders}, repeats, device)


def untimed_steps(workload: Workload) -> int:
    """Those of the turn in which a run starts, and of the warm-up."""
    return (1 + WARM_UP_TURNS) * workload.turn


def time_runs(runs: Mapping[str, tuple[Workload, Trainer]], repeats: int, device: str) -> Timings:
    """Each repeat has new processes, since a process can be lucky in how its memory is laid out.

    The workloads may differ only in their tasks.
    """
    timings: Timings = {name: [] for name in runs}
    workload, _ = next(iter(runs.values()))
    shuffler = random.Random(0)
    for _ in range(repeats):
        with contextlib.ExitStack() as stack:
            teams = {}
            for name in shuffler.sample(list(runs), len(runs)):
                teams[name] = stack.enter_context(started(_train_in_turns, workload.ranks, *runs[name], device))
                _await_turn(teams[name])
            _play(teams, WARM_UP_TURNS, shuffler)
            for _ in range(workload.rounds):
                for name, seconds in _play(teams, workload.turns, shuffler).items():
                    timings[name].append(seconds / (workload.turns * workload.turn))
            for team in teams.values():  # A run may yet fail at its end, which voids its times.
                _take_turn(team)
    return timings


def _play(teams: dict[str, list[Rank]], turns: int, shuffler: random.Random) -> dict[str, float]:
    seconds = dict.fromkeys(teams, 0.0)
    for _ in range(turns):
        for name in shuffler.sample(list(teams), len(teams)):
            seconds[name] += _take_turn(teams[name])
    return seconds


def _take_turn(team: list[Rank]) -> float:
    for rank in team:
        rank.pipe.send(None)
    return _await_turn(team)


def _await_turn(team: list[Rank]) -> float:
    return statistics.fmean(receive(rank) for rank in team)


def _train_in_turns(pipe: Connection, workload: Workload, train: Trainer, device: str) -> None:
    fix_allocator(keep_freed=True)
    start = time.perf_counter()

    def end_turn(fetched: int) -> None:
        nonlocal start
        if device != "cpu":
            torch.accelerator.synchronize(device)
        pipe.send(time.perf_counter() - start)
        pipe.recv()
        start = time.perf_counter()

    task = workload.task(device)
    steps = untimed_steps(workload) + workload.rounds * workload.turns * workload.turn
    train(task, MarkedBatches(task.batches, steps + 1, workload.turn, end_turn), device)
    pipe.send(0.0)
