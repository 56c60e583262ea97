"""A run with every kind of state, in a process of its own that signals itself at a chosen point."""

import collections
import logging
import os
import random
import signal
from functools import partial
from pathlib import Path

import numpy as np
import torch
from torch.utils.data import Dataset

from brain_core import Checkpointer, EpochCounter, Stage, seed_everything
from tests.ranks import CONTEXT
from tests.tasks import ADAM, DECAY, NAN, Regressor, make_batches, mlp, state_of

# How often each point comes in an uninterrupted run.
POINTS = {"batch": 21, "validation": 6, "epoch start": 3, "epoch end": 3, "save": 30}


class Augmented(Dataset):
    """Draws from all three global generators, and has one example that spoils its batch."""

    def __init__(self, count=34, spoilt=7):
        ((self.inputs, self.targets),) = make_batches([count])
        self.spoilt, self.loaded = spoilt, []

    def __len__(self):
        return len(self.inputs)

    def __getitem__(self, index):
        self.loaded.append(index)
        noise = torch.randn(4) + random.random() + np.random.rand()
        return self.inputs[index] + (NAN if index == self.spoilt else 0.1 * noise), self.targets[index]


class Task(Regressor):
    def on_stage_start(self, stage, epoch=None):
        if stage == Stage.TRAIN:
            self.optimizer.param_groups[0]["lr"] *= 0.5 + random.random() / 2
            self.hparams._reach("epoch start")

    def compute_forward(self, batch, stage):
        self.hparams._reach("batch" if stage == Stage.TRAIN else "validation")
        return super().compute_forward(batch, stage)

    def on_stage_end(self, stage, stage_loss, epoch=None):
        self.hparams.losses.history.append(stage_loss)
        if stage == Stage.VALID:
            self.checkpointer.save_and_keep_only(meta={"loss": stage_loss}, min_keys=["loss"])
            self.hparams._reach("epoch end")


class History:
    def __init__(self):
        self.history = []

    def state_dict(self):
        return {"history": list(self.history)}

    def load_state_dict(self, state):
        self.history = state["history"]


def run(folder, reach=lambda point: None, precision="fp32", workers=0, epochs=None, background=False, **settings):
    """Train to the end, and return everything that must not depend on interruptions."""
    seed_everything(3)
    losses = History()
    hparams = {
        "device": "cpu",
        "precision": precision,
        "scaler_factory": partial(torch.amp.GradScaler, init_scale=2.0**16, growth_interval=2),
        "scheduler_factory": DECAY,
        "grad_accumulation_factor": 2,
        "ckpt_interval_steps": 3,
        "output_folder": folder,
        "log_interval": 2,
        "noprogressbar": True,
        "_reach": reach,
        "losses": losses,
        **settings,
    }
    checkpointer = Checkpointer(Path(folder, "save"), {"losses": losses}, background=background)
    brain = Task({"model": mlp(dropout=0.2)}, ADAM, hparams, checkpointer=checkpointer)
    loading = {"batch_size": 5, "num_workers": workers, "multiprocessing_context": "fork" if workers else None}
    brain.fit(
        EpochCounter(3) if epochs is None else epochs,
        Augmented(),
        Augmented(10, spoilt=None),
        train_loader_kwargs={**loading, "shuffle": True, "persistent_workers": bool(workers) and precision == "fp16"},
        valid_loader_kwargs=loading,
    )
    return {
        "model": state_of(brain.modules),
        "optimizer": state_of(brain.optimizer),
        "scale": brain.scaler.get_scale(),
        "counters": (brain.global_step, brain.optimizer_step, brain.skipped_steps),
        "losses": losses.history,
    }


def run_in_process(folder, point=None, occurrence=0, number=signal.SIGKILL, **settings):
    """Return the exit status, and the result if the run reached its end. The signal goes to the workers too."""
    process = CONTEXT.Process(target=_child, args=(folder, point, occurrence, number, settings))
    process.start()
    process.join(120)
    status = process.exitcode
    process.kill()
    return status, torch.load(Path(folder, "result.pt")) if status == 0 else None


def _child(folder, point, occurrence, number, settings):
    os.setsid()
    logging.disable()
    torch.set_num_threads(1)
    seen, fsync = collections.Counter(), os.fsync

    def reach(name):
        seen[name] += 1
        if (name, seen[name]) == (point, occurrence):
            os.killpg(os.getpid(), number)

    def watched_fsync(descriptor):
        reach("save")
        fsync(descriptor)

    os.fsync = watched_fsync
    torch.save(run(folder, reach, **settings), Path(folder, "result.pt"))
