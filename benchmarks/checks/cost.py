"""The time that watching adds to a run, in steps of that run."""

from __future__ import annotations

import contextlib
import itertools
import statistics
import time
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

from torch import Tensor
from torch.utils.data import DataLoader

from benchmarks.speed.workloads import IMAGES, WORKLOADS, Task, Workload
from brain_core import Brain, Callback, Stage
from brain_core.checks import watcher

TIMED = [WORKLOADS[name] for name in ("tiny", "batchnorm", "wide", "language")] + [IMAGES]
_BATCHES = 40  # In each stage: more than are sampled.


class _Learner(Brain):
    def compute_forward(self, batch: Any, stage: Stage) -> Tensor:
        return self.modules.model(batch[0])

    def compute_objectives(self, predictions: Tensor, batch: Any, stage: Stage) -> Tensor:
        return self.hparams.loss(predictions, batch[1])


class _StepTimes(Callback):
    def __init__(self) -> None:
        self.ends: list[float] = []

    def on_step_end(self, brain: Brain, step: Any) -> None:
        self.ends.append(time.perf_counter())

    def last_epochs_median(self) -> float:
        ends = self.ends[-_BATCHES:]
        return statistics.median(later - earlier for earlier, later in itertools.pairwise(ends))


class _Clock:
    """Adds up the time in each of the watcher's entry points. Fetching the watched batches counts too."""

    def __init__(self) -> None:
        self.seconds = 0.0

    def timed(self, function: Callable[..., Any]) -> Callable[..., Any]:
        def call(*args: Any) -> Any:
            began = time.perf_counter()
            try:
                return function(*args)
            finally:
                self.seconds += time.perf_counter() - began

        return call

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        stretches = watcher._WatchedFit.stretches

        def timed_stretches(*args: Any) -> Any:
            own = stretches(*args)
            return own and (each for each in iter(self.timed(lambda: next(own, None)), None))

        entries = {
            watcher.Watcher: ("on_fit_start", "on_fit_end"),
            watcher._WatchedFit: ("end_stage",),
            watcher._FirstSteps: ("on_loss", "on_update"),
        }
        with contextlib.ExitStack() as stack:
            stack.enter_context(mock.patch.object(watcher._WatchedFit, "stretches", timed_stretches))
            for owner, names in entries.items():
                for name in names:
                    stack.enter_context(mock.patch.object(owner, name, self.timed(getattr(owner, name))))
            yield


def measure(workload: Workload, repeats: int = 5) -> tuple[float, float]:
    """The seconds of watching in a fit of three epochs, and those of one step: medians over several fits."""
    watching, steps = zip(*(_one_fit(workload.task()) for _ in range(repeats)), strict=True)
    return statistics.median(watching), statistics.median(steps)


def _one_fit(task: Task) -> tuple[float, float]:
    times = _StepTimes()
    clock = _Clock()
    hparams = {"loss": task.loss, "callbacks": [times], "noprogressbar": True, "max_grad_norm": task.max_grad_norm}
    brain = _Learner({"model": task.model}, task.optimizer, hparams)
    train, valid = (DataLoader(task.batches[start : start + _BATCHES], None) for start in (0, _BATCHES))
    with clock.running():
        brain.fit(range(3), train, valid)
    return clock.seconds, times.last_epochs_median()
