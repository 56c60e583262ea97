"""One training run on a fixed number of batches, and what became of it."""

import dataclasses
import statistics
from collections.abc import Callable, Iterable
from typing import Any

import torch

from brain_core import Brain, DivergenceGuard, Guard, Rollback, SpikeGuard, StepRecord, TrainingDiverged, Verdict
from brain_core.callback import Callback

SMOOTHING = 20


class Objective(Brain):
    """Minimises ``hparams.loss(model, batch)``, and calls ``hparams.fault(brain)`` before each batch."""

    def compute_forward(self, batch, stage):
        return self.hparams.loss(self.modules.model, batch)

    def compute_objectives(self, predictions, batch, stage):
        return predictions

    def on_fit_batch_start(self, batch, should_step):
        if fault := getattr(self.hparams, "fault", None):
            fault(self)


class Witness(Guard):
    """Keeps every record. Its state is empty, so a rollback does not rewind it."""

    def __init__(self):
        self.records: list[StepRecord] = []

    def check(self, record):
        self.records.append(record)
        return Verdict.apply()


@dataclasses.dataclass
class Task:
    """A model, its batches and its settings."""

    modules: dict[str, torch.nn.Module]
    opt_class: Callable[..., torch.optim.Optimizer] | None
    batches: Iterable[Any]
    hparams: dict[str, Any]
    epochs: int = 1
    brain_class: type[Brain] = Objective


@dataclasses.dataclass
class Result:
    records: list[StepRecord]
    skipped: int
    alarms: list[int]
    stopped: bool

    @property
    def final_loss(self) -> float:
        """The mean over the last 50 batches."""
        return statistics.fmean(record.loss for record in self.records[-50:])

    @property
    def best_loss(self) -> float:
        """The lowest mean over ``SMOOTHING`` batches in a row, before the first alarm."""
        losses = [record.loss for record in self.records[: min(self.alarms, default=None)]]
        return min(statistics.fmean(losses[end - SMOOTHING : end]) for end in range(SMOOTHING, len(losses) + 1))


class Alarms(Callback):
    """Notes the step of each alarm."""

    def __init__(self):
        self.steps: list[int] = []

    def on_step_end(self, run, step):
        if step.alarmed:
            self.steps.append(run.global_step)


def run(task: Task, guarded: bool = True) -> Result:
    """Train with both guards and Rollback at their default settings, or else with only the built-in guards."""
    witness, alarms, stopped = Witness(), Alarms(), False
    hparams = {"device": "cpu", "noprogressbar": True, "guards": [witness]}
    if guarded:
        hparams |= {"guards": [SpikeGuard(), DivergenceGuard(), witness], "recovery": Rollback(), "callbacks": [alarms]}
    brain = task.brain_class(task.modules, task.opt_class, {**hparams, **task.hparams})
    try:
        brain.fit(range(task.epochs), torch.utils.data.DataLoader(task.batches, batch_size=None))
    except TrainingDiverged:
        stopped = True
    return Result(witness.records, brain.skipped_steps, alarms.steps, stopped)
