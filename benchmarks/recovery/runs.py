"""One training run on a fixed number of batches, and what became of it."""

import dataclasses
import enum
import logging
import logging.handlers
import math
import statistics
from collections.abc import Callable, Iterable
from typing import Any

import torch

from brain_core import Brain, DivergenceGuard, Guard, Rollback, StepRecord, TrainingDiverged, Verdict
from brain_core.callback import Callback


class Setting(enum.Enum):
    """What is switched on."""

    OFF = "only the finite check"
    BARE = "bare defaults"
    NEW_PROJECT = "the new project's guard and Rollback"

    def hparams(self) -> dict[str, Any]:
        if self is Setting.OFF:
            return {"guards": [DivergenceGuard(tolerance=math.inf)], "salvage": False}
        if self is Setting.BARE:
            return {"guards": []}
        return {"guards": [DivergenceGuard(tolerance=0.05)], "recovery": Rollback()}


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
    warnings: list[str]

    @property
    def final_loss(self) -> float:
        """The mean over the last 50 batches."""
        return statistics.fmean(record.loss for record in self.records[-50:])

    @property
    def share_lost(self) -> float | None:
        """How much of its progress the run has lost by its end, by means of 20 losses. None if it never learnt."""
        losses = [record.loss for record in self.records]
        means = [statistics.fmean(losses[end - 20 : end]) for end in range(20, len(losses) + 1)]
        best = min(means, default=math.inf)
        return (means[-1] - best) / (losses[0] - best) if best < 0.8 * losses[0] else None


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


def run(task: Task, setting: Setting = Setting.NEW_PROJECT) -> Result:
    witness = Witness()
    watcher = Watcher()
    hparams = {"device": "cpu", "noprogressbar": True, **setting.hparams(), **task.hparams}
    hparams["guards"] = [*hparams["guards"], witness]
    hparams["callbacks"] = [*hparams.get("callbacks", ()), watcher]
    brain = task.brain_class(task.modules, task.opt_class, hparams)
    log = logging.handlers.BufferingHandler(capacity=10**6)
    log.setLevel(logging.WARNING)
    logging.getLogger("brain_core").addHandler(log)
    stopped = []
    try:
        brain.fit(range(task.epochs), torch.utils.data.DataLoader(task.batches, batch_size=None))
    except TrainingDiverged as alarm:
        stopped.append(str(alarm))
    finally:
        logging.getLogger("brain_core").removeHandler(log)
    weights = torch.cat([tensor.flatten().double() for tensor in brain.modules.state_dict().values()])
    warnings = [record.getMessage() for record in log.buffer] + stopped
    return Result(
        witness.records, brain.skipped_steps, watcher.rollbacks, bool(stopped), watcher.rate, weights, warnings
    )
