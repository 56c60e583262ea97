"""One training run on a fixed number of batches, and what became of it."""

import dataclasses
import statistics
from collections.abc import Callable, Iterable
from typing import Any

import torch

from brain_core import Brain, DivergenceGuard, Guard, Rollback, SpikeGuard, StepRecord, TrainingDiverged, Verdict
from brain_core.callback import Callback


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
    rollbacks: list[int]
    stopped: bool
    rate: float | None
    weights: torch.Tensor

    @property
    def final_loss(self) -> float:
        """The mean over the last 50 batches."""
        return statistics.fmean(record.loss for record in self.records[-50:])


class Watcher(Callback):
    """Notes the step of each rollback, which is what loads its state, and the last learning rate that was used."""

    def __init__(self):
        self.rollbacks: list[int] = []
        self.step, self.rate = 0, None

    def on_fit_start(self, run):
        if run.optimizer is not None:
            run.optimizer.register_step_pre_hook(self.note_rate)

    def note_rate(self, optimizer, *_):
        self.rate = optimizer.param_groups[0]["lr"]

    def on_step_end(self, run, step):
        self.step = run.global_step

    def state_dict(self):
        return {}

    def load_state_dict(self, state):
        if self.step not in self.rollbacks:  # The diagnosis of the same alarm may load it too.
            self.rollbacks.append(self.step)


def run(task: Task, guarded: bool = True) -> Result:
    """Train with both guards and Rollback at their default settings, or else with only the built-in guards."""
    witness, watcher, stopped = Witness(), Watcher(), False
    hparams = {"device": "cpu", "noprogressbar": True, "guards": [witness], "callbacks": [watcher]}
    if guarded:
        hparams |= {"guards": [SpikeGuard(), DivergenceGuard(), witness], "recovery": Rollback()}
    brain = task.brain_class(task.modules, task.opt_class, {**hparams, **task.hparams})
    try:
        brain.fit(range(task.epochs), torch.utils.data.DataLoader(task.batches, batch_size=None))
    except TrainingDiverged:
        stopped = True
    weights = torch.cat([tensor.flatten().double() for tensor in brain.modules.state_dict().values()])
    return Result(witness.records, brain.skipped_steps, watcher.rollbacks, stopped, watcher.rate, weights)
