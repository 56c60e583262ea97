"""A user's training script whose features and faults are drawn from a seed, and ways to interrupt it."""

import copy
import json
import os
import random
import shutil
import signal
from collections import Counter
from functools import partial
from types import SimpleNamespace
from typing import NamedTuple

import numpy as np
import torch
from torch import nn
from torch.optim.lr_scheduler import CosineAnnealingLR, ReduceLROnPlateau, StepLR
from torch.utils.data import Dataset, IterableDataset

from brain_core import (
    EMA,
    Brain,
    Callback,
    Checkpointer,
    DivergenceGuard,
    EarlyStopping,
    EpochCounter,
    Freeze,
    KeepBest,
    MLflowLogger,
    ParameterMonitor,
    Rollback,
    Salvage,
    SpikeGuard,
    Stage,
    TimeLimit,
    TrainingDiverged,
    load_weights,
    seed_everything,
)
from tests.tasks import ADAM, DECAY, NAN, SGD, AlarmAt, BadGradient, loader, make_batches, mlp, state_of

BATCH_SIZE = 4
STEPS = 12  # In the first fit. A second has one more epoch.

# For each choice: its plain value, the chance of another, and the others.
# The docs say that these do not resume exactly, so they are left out:
# - a stream without `state_dict`, whose earlier batches are read again (data.md);
# - the monitors that keep averages or totals, which start afresh with each fit;
# - a checkpoint that a hook saves inside a window, and a stop by an error (resuming.md).
FEATURES = {
    "optimizer": ("sgd", 0.6, ["adam"]),
    "accumulation": (1, 0.5, [2, 3]),
    "precision": ("fp32", 0.4, ["fp16", "fp16", "bf16"]),
    "dropout": (0.0, 0.6, [0.2]),
    "batch_norm": (False, 0.5, [True]),
    "scheduler": (None, 0.7, ["factory", "plateau", "batch hook", "epoch hook"]),
    "ema": (False, 0.4, [True]),
    "keep_best": (0, 0.5, [1, 2]),
    "early_stopping": (0, 0.25, [1, 2]),
    "freeze": (None, 0.3, [{"until_step": 5}, {"until_epoch": 2}, {}]),
    "valid_interval": (None, 0.3, [4, 5, 6]),
    "save_interval": (0, 0.4, [4, 5, 6]),
    "hook_saves": (False, 0.15, [True]),
    "background": (False, 0.25, [True]),
    "salvage": (None, 0.6, [True, False, False]),
    "rollback": (None, 0.25, ["in memory", "on disk"]),
    "guards": (False, 0.2, [True]),
    "monitor": (0, 0.35, [2, 3]),
    "fit_batch": (None, 0.35, ["plain torch", "from parts"]),
    "data": ("in order", 0.85, ["shuffled", "stream"]),
    "augment": (False, 0.5, [True]),
    "epochs": (2, 0.3, [3]),
    "short_batch": (False, 0.5, [True]),
    "short_window": (False, 0.5, [True]),
    "epoch_counter": (False, 0.5, [True]),
    "log_interval": (10, 0.8, [1, 2, 3]),
    "logs": (False, 0.5, [True]),
    "step_limit": (None, 0.25, ["option", "hook"]),
    "second_fit": (False, 0.25, [True]),
    "test": (False, 0.3, [True]),
    "inner_fit": (False, 0.1, [True]),
    "annealing": (None, 0.55, ["batch end", "stage start", "stage end"]),
    "tallies": (False, 0.4, [True]),
    "running_mean": (None, 0.35, ["attribute", "frozen parameter", "unsaved buffer"]),
    "teacher": (False, 0.3, [True]),
}
FAULTS = {
    "nan_examples": ((), 0.4, [(1,), (9,), (14,), (2, 13)]),
    "nan_batch_at": (None, 0.25, range(12)),
    "bad_gradient_at": (None, 0.3, range(12)),
    "burst_at": (None, 0.25, range(3, 9)),
    "alarm_at": (None, 0.1, range(5, 12)),
}
# These are drawn last, so that a seed keeps the rest of its combination.
AROUND_THE_RUN = {
    "second_set": (False, 0.5, [True]),
    "valid_epochs": (1, 0.35, [0, 2]),
    "remote": (False, 0.3, [True]),
    "mlflow": (False, 0.12, [True]),
}
PLAIN = {name: plain for name, (plain, _, _) in (FEATURES | FAULTS | AROUND_THE_RUN).items()}

PLACES = (
    "inside a window",
    "in a step",
    "in an epoch's last step",
    "in a repeated pass",
    "in loading",
    "in validation",
    "in on_stage_start",
    "in on_stage_end",
    "in a callback",
    "outside fit",
    "at once",
)


class Interruption(NamedTuple):
    """``share`` picks one of the moments in that place which the run has yet to reach."""

    how: str
    place: str
    share: float


class Moment(NamedTuple):
    """A call of the user's code, named in the same way by every process that makes it."""

    hook: str
    fit: int
    epoch: int
    global_step: int
    batch: int
    visit: int


def draw(seed):
    """Returns the choices that are not plain, and the interruptions."""
    rng = random.Random(seed)
    choices = {}
    for name, (_, chance, values) in (FEATURES | FAULTS).items():
        if rng.random() < chance:
            choices[name] = rng.choice(values)
    if choices.keys() & {"burst_at", "alarm_at"}:
        choices.setdefault("rollback", "in memory")
    if "early_stopping" in choices:
        choices["epochs"] = 3
    interruptions = [
        Interruption(rng.choice(["SIGTERM", "time limit", "kill"]), rng.choice(PLACES), round(rng.uniform(0, 0.99), 2))
        for _ in range(rng.randint(1, 3))
    ]
    choices |= {
        name: rng.choice(values) for name, (_, chance, values) in AROUND_THE_RUN.items() if rng.random() < chance
    }
    return choices, interruptions


class Killed(BaseException):
    """Ends a process whose folder has been copied. What it writes while unwinding goes to the abandoned folder."""


class Process:
    """One start of the script, seen from outside: the moments that it passes, and what its hooks are given."""

    def __init__(self, folder, how=None, target=None):
        self.folder = folder
        self.next_folder = folder
        self.tracking_uri = (
            f"sqlite:///{folder.parents[1]}/mlflow.db"  # One for the test, since a new one takes seconds.
        )
        self.how = how
        self.target = target
        self.fired_at = None
        self.moments = []
        self.visits = Counter()
        self.given = []
        self.brain = None
        self.fit = 0
        self.epoch = None
        self.in_inner_fit = False

    def reach(self, hook, batch=0):
        name = (hook, self.fit, self.epoch, self.brain.global_step, batch)
        self.visits[name] += 1
        moment = Moment(*name, self.visits[name])
        self.moments.append(moment)
        if self.how and not self.fired_at and self.target in (moment, "at once"):
            self.fired_at = moment
            # No handler is installed outside `fit`, so there SIGTERM is a kill.
            if self.how == "kill" or hook == "script":
                self.kill()
            if self.how == "SIGTERM":
                os.kill(os.getpid(), signal.SIGTERM)

    def kill(self):
        # A copy takes time, so it would tear a background save in a way that no kill can. This waits for that save.
        self.brain.checkpointer.list_checkpoints()
        if self.brain.checkpointer.mirror is not None:
            self.brain.checkpointer.mirror.uploader.wait()
        self.next_folder = shutil.copytree(self.folder, self.folder.with_name(self.folder.name + "+"))
        raise Killed

    def note(self, hook, value):
        self.given.append(((hook, self.fit, self.epoch, self.brain.global_step), copy.deepcopy(value)))


class Examples(Dataset):
    def __init__(self, choices, seed, on_load):
        batches = STEPS // choices.epochs * choices.accumulation
        if choices.short_window and choices.accumulation > 1:
            batches -= 1
        ((self.inputs, self.targets),) = make_batches([batches * BATCH_SIZE - choices.short_batch], seed)
        self.inputs[list(choices.nan_examples), 0] = NAN
        self.augment = choices.augment
        self.on_load = on_load

    def __len__(self):
        return len(self.inputs)

    def __getitem__(self, index):
        self.on_load(index)
        noise = torch.rand(()).item() + np.random.rand() + random.random() if self.augment else 0.0
        return self.inputs[index] + 0.05 * noise, self.targets[index]


class Stream(IterableDataset):
    """Each pass starts at another example."""

    def __init__(self, examples):
        self.examples = examples
        self.passes = 0
        self.position = 0

    def __iter__(self):
        while self.position < len(self.examples):
            self.position += 1
            yield self.examples[(self.position + 5 * self.passes) % len(self.examples)]
        self.passes += 1
        self.position = 0

    def state_dict(self):
        return {"passes": self.passes, "position": self.position}

    def load_state_dict(self, state):
        self.passes = state["passes"]
        self.position = state["position"]


class Centre(nn.Module):
    """Subtracts a running mean that is not an ordinary buffer."""

    def __init__(self, kind):
        super().__init__()
        if kind == "unsaved buffer":
            self.register_buffer("mean", torch.zeros(4), persistent=False)
        elif kind == "frozen parameter":
            self.mean = nn.Parameter(torch.zeros(4), requires_grad=False)
        else:
            self.mean = torch.zeros(4)

    def forward(self, inputs):
        if self.training:
            self.mean.lerp_(inputs.mean(0), 0.1)
        return inputs - self.mean


class Task(Brain):
    """The choices and the process are under keys of hparams that begin with ``_``, so they are not the run's state."""

    def __init__(self, *args, **kwargs):
        super().__init__(*args, **kwargs)
        self.beta = 1.0
        self.seen = Counter()
        self.history = []

    def init_optimizers(self):
        super().init_optimizers()
        if self.hparams._choices.scheduler == "batch hook":
            self.schedule = CosineAnnealingLR(self.optimizer, 30)
        elif self.hparams._choices.scheduler == "epoch hook":
            self.schedule = StepLR(self.optimizer, 1, 0.7)

    def compute_forward(self, batch, stage):
        choices = self.hparams._choices
        self.hparams._process.reach(f"forward {stage.name}", self.step)
        inputs = batch[0]
        if stage == Stage.TRAIN and (self.is_faulty(choices.nan_batch_at) or self.is_faulty(choices.burst_at, steps=3)):
            inputs = inputs * NAN
        return self.modules.model(inputs)

    def is_faulty(self, first, steps=1):
        return first is not None and first <= self.global_step < first + steps

    def compute_objectives(self, predictions, batch, stage):
        choices = self.hparams._choices
        predictions = predictions.float()
        loss = nn.functional.mse_loss(predictions, batch[1])
        loss = loss + self.beta * self.hparams.penalty * predictions.square().mean()
        if choices.teacher:
            loss = loss + 0.1 * nn.functional.mse_loss(predictions, self.hparams.teacher(batch[0]).float())
        if choices.tallies:
            self.seen[stage.name] += len(predictions)
        if choices.logs:
            self.log("error", (predictions - batch[1]).abs().mean())
        if stage == Stage.TRAIN and self.is_faulty(choices.bad_gradient_at):
            return BadGradient.apply(loss, NAN)
        return loss

    def anneal(self, when):
        if self.hparams._choices.annealing == when:
            self.beta *= 0.9
            self.hparams.penalty += 0.01

    def on_fit_batch_end(self, batch, outputs, loss, should_step):
        choices = self.hparams._choices
        self.hparams._process.reach("on_fit_batch_end", self.step)
        if not should_step:
            return
        self.anneal("batch end")
        if choices.scheduler == "batch hook":
            self.schedule.step()
        if choices.step_limit == "hook" and self.optimizer_step == 2:
            self.optimizer_step_limit = 10
        if choices.teacher:
            for mean, weight in zip(self.hparams.teacher.parameters(), self.modules.model.parameters(), strict=True):
                mean.lerp_(weight.detach(), 0.2)

    def on_stage_start(self, stage, epoch=None):
        process = self.hparams._process
        if process.in_inner_fit:
            return
        process.epoch = epoch
        process.reach(f"on_stage_start {stage.name}")
        if stage != Stage.TRAIN:
            return
        self.anneal("stage start")
        if self.hparams._choices.inner_fit and epoch == 2:
            process.in_inner_fit = True
            self.fit(range(1), loader(make_batches(2, seed=5)))
            process.in_inner_fit = False

    def on_stage_end(self, stage, stage_loss, epoch=None):
        choices = self.hparams._choices
        process = self.hparams._process
        if process.in_inner_fit:
            return
        process.epoch = epoch
        process.reach(f"on_stage_end {stage.name}")
        # Outside training the modules hold the averages of EMA.
        process.note(f"on_stage_end {stage.name}", {"loss": stage_loss, "weights": state_of(self.modules)})
        self.anneal("stage end")
        if choices.tallies:
            self.history.append(stage_loss)
        if choices.logs:
            self.log("beta", self.beta)
        if stage == Stage.TRAIN and choices.scheduler == "epoch hook":
            self.schedule.step()
        if stage == Stage.VALID and choices.hook_saves:
            self.checkpointer.save_and_keep_only(meta={"score": stage_loss}, min_keys=["score"])


class PlainTorchStep(Task):
    def fit_batch(self, batch):
        with self.training_ctx:
            outputs = self.compute_forward(batch, Stage.TRAIN)
            loss = self.compute_objectives(outputs, batch, Stage.TRAIN)
        self.scaler.scale(loss / self.grad_accumulation_factor).backward()
        should_step = self.should_step
        if should_step:
            self.scaler.step(self.optimizer)
            self.scaler.update()
            self.optimizer.zero_grad()
        self.on_fit_batch_end(batch, outputs, loss, should_step)
        return loss.detach()


class StepFromParts(Task):
    def fit_batch(self, batch):
        with self.training_ctx:
            outputs = self.compute_forward(batch, Stage.TRAIN)
            loss = self.compute_objectives(outputs, batch, Stage.TRAIN)
        self.backward(loss)
        applied = self.should_step and self.optimizers_step()
        self.on_fit_batch_end(batch, outputs, loss, applied)
        return loss.detach()


class Witness(Callback):
    def on_step_end(self, brain, step):
        brain.hparams._process.reach("callback on_step_end")
        brain.hparams._process.note("callback on_step_end", {"applied": step.applied, "skipped": step.skipped})

    def on_stage_end(self, brain, stage, metrics, epoch):
        # A kill between a hook's save and the callbacks' turn loses that turn (callbacks.md), so none is placed here.
        if not (stage == Stage.VALID and brain.hparams._choices.hook_saves):
            brain.hparams._process.reach(f"callback on_stage_end {stage.name}")
        brain.hparams._process.note(f"callback on_stage_end {stage.name}", dict(metrics))


class UpWhenFired(TimeLimit):
    def on_fit_start(self, brain):
        super().on_fit_start(brain)
        self._process = brain.hparams._process

    def is_near(self):
        return self._process.fired_at is not None


def make_model(choices):
    model = mlp(norm=choices.batch_norm, dropout=choices.dropout)
    return nn.Sequential(Centre(choices.running_mean) if choices.running_mean else nn.Identity(), model)


def make_callbacks(choices):
    callbacks = [Witness()]
    if choices.freeze is not None:
        callbacks.append(Freeze("model.1.[01]", **choices.freeze))
    if choices.ema:
        callbacks.append(EMA(decay=0.8))
    if choices.keep_best:
        callbacks.append(KeepBest(num_to_keep=choices.keep_best))
    if choices.early_stopping:
        callbacks.append(EarlyStopping(patience=choices.early_stopping, min_delta=0.03))
    return callbacks


def make_hparams(choices):
    hparams = {
        "device": "cpu",
        "noprogressbar": True,
        "penalty": 0.1,
        "precision": choices.precision,
        "grad_accumulation_factor": choices.accumulation,
        "log_interval": choices.log_interval,
        "valid_interval_epochs": choices.valid_epochs,
        "max_grad_norm": 1.0,
        # A burst must outlast the patience, and without Rollback nothing should.
        "nonfinite_patience": 2 if choices.rollback else 20,
        "callbacks": make_callbacks(choices),
        "guards": [SpikeGuard(), DivergenceGuard()] if choices.guards else [],
    }
    if choices.precision == "fp16":  # This scale overflows at first, and again whenever it has grown.
        hparams["scaler_factory"] = partial(torch.amp.GradScaler, init_scale=2.0**16, growth_interval=3)
    if choices.scheduler == "factory":
        hparams["scheduler_factory"] = DECAY
    if choices.scheduler == "plateau":
        hparams["scheduler_factory"] = partial(ReduceLROnPlateau, factor=0.5, patience=0, threshold=0.2)
    if choices.valid_interval:
        hparams["valid_interval_steps"] = choices.valid_interval
    if choices.save_interval:
        hparams["ckpt_interval_steps"] = choices.save_interval
    if choices.step_limit == "option":
        hparams["optimizer_step_limit"] = 10
    if choices.salvage is not None:
        hparams["salvage"] = Salvage() if choices.salvage else False
    if choices.rollback:
        hparams["recovery"] = Rollback(interval=3, keep=3, on_disk=choices.rollback == "on disk")
    if choices.alarm_at:
        hparams["guards"].append(AlarmAt(choices.alarm_at, since=choices.alarm_at - 1))
    if choices.monitor:
        hparams["monitors"] = [ParameterMonitor(interval=choices.monitor)]
    if choices.teacher:
        hparams["teacher"] = make_model(choices).requires_grad_(False).eval()
    return hparams


def script(choices, process):
    """What the user starts, and starts again after each interruption. Returns the state that it ends with."""
    choices = SimpleNamespace(**PLAIN | choices)
    hparams = make_hparams(choices) | {"output_folder": process.folder, "_choices": choices, "_process": process}
    if process.how == "time limit":
        hparams["callbacks"].append(UpWhenFired(minutes=60))
    cls = {None: Task, "plain torch": PlainTorchStep, "from parts": StepFromParts}[choices.fit_batch]
    remote = (process.folder / "bucket").as_uri() if choices.remote else None
    checkpointer = Checkpointer(process.folder / "checkpoints", background=choices.background, remote=remote)
    if choices.mlflow:
        hparams["loggers"] = [MLflowLogger(tracking_uri=process.tracking_uri)]
    opt_class = ADAM if choices.optimizer == "adam" else SGD
    brain = cls({"model": make_model(choices)}, opt_class, hparams, checkpointer=checkpointer)
    process.brain = brain
    seed_everything(3)

    def on_load(index):
        if process.epoch is not None:
            process.reach("loading", int(index))

    valid_set = loader(make_batches(2, seed=2))
    if choices.second_set:
        valid_set = {"clean": valid_set, "other": loader(make_batches(1, seed=4))}
    histories = []
    loader_kwargs = {"batch_size": BATCH_SIZE} | ({"shuffle": True} if choices.data == "shuffled" else {})
    try:
        for number, epochs in enumerate([choices.epochs, 1] if choices.second_fit else [choices.epochs]):
            process.fit = number
            examples = Examples(choices, 10 + number, on_load)
            train_set = Stream(examples) if choices.data == "stream" else examples
            counter = EpochCounter(epochs) if choices.epoch_counter else range(1, epochs + 1)
            histories.append(brain.fit(counter, train_set, valid_set, train_loader_kwargs=loader_kwargs).validations)
            process.epoch = None
            process.reach("script")
    except TrainingDiverged:
        return {"diverged": True, **trained_state(brain)}
    state = trained_state(brain)
    if choices.test:
        test_set = loader(make_batches(1, seed=3))
        exported = make_model(choices)
        load_weights(exported, checkpointer.checkpoints_dir, "model", min_key="loss" if choices.keep_best else None)
        state["exported"] = state_of(exported)
        state["test loss"] = brain.evaluate(test_set, min_key="loss" if choices.keep_best else None)
    return {"diverged": False, "histories": histories, **state}


def trained_state(brain):
    centre = brain.modules.model[0]
    state = {
        "weights": state_of(brain.modules),
        "optimizer": state_of(brain.optimizer),
        "steps": [brain.global_step, brain.optimizer_step, brain.skipped_steps],
        "annealed": [brain.beta, brain.hparams.penalty],
        "tallies": [dict(brain.seen), list(brain.history)],
        "running mean": getattr(centre, "mean", None),
        "teacher": state_of(getattr(brain.hparams, "teacher", None)),
        "random state": [torch.rand(()).item(), np.random.rand(), random.random()],
    }
    for key, keep in (("loss", brain.hparams._choices.keep_best), ("score", int(brain.hparams._choices.hook_saves))):
        best = brain.checkpointer.find_checkpoints(min_key=key)[:keep]
        state[f"best by {key}"] = [(each.meta[key], dict(torch.load(each.paramfiles["model"]))) for each in best]
    return copy.deepcopy(state)


def is_in(place, moment, moments):
    """Whether a moment of the uninterrupted run, which had all these ``moments``, is in that place."""
    trains = moment.hook in ("forward TRAIN", "on_fit_batch_end")
    if place == "inside a window":
        same_step = (each for each in moments if each[:4] == moment[:4])
        return moment.hook == "forward TRAIN" and any(each.batch > moment.batch for each in same_step)
    if place == "in an epoch's last step":
        same_epoch = (each for each in moments if each[:3] == moment[:3])
        return trains and all(each.batch <= moment.batch for each in same_epoch)
    return {
        "in a step": trains,
        "in a repeated pass": trains and moment.visit > 1,
        "in loading": moment.hook == "loading",
        "in validation": moment.hook == "forward VALID",
        "in on_stage_start": moment.hook.startswith("on_stage_start"),
        "in on_stage_end": moment.hook.startswith("on_stage_end"),
        "in a callback": moment.hook.startswith("callback"),
        "outside fit": moment.hook == "script",
    }[place]


def aim(interruption, moments, passed):
    """The moment to interrupt at, after all that were ``passed``, or ``None`` if the run has none left."""
    if interruption.place == "at once":
        return "at once"
    moments = [each for each in moments if not each.hook.endswith("TEST")]
    reached = max((index for index, each in enumerate(moments) if each in passed), default=-1)
    ahead = moments[reached + 1 :]
    fitting = [each for each in ahead if is_in(interruption.place, each, moments)]
    candidates = fitting or [each for each in ahead if each.hook != "loading"]
    return candidates[int(interruption.share * len(candidates))] if candidates else None


def read_lines(path):
    return [json.loads(line) for line in path.read_text().splitlines()] if path.exists() else []
