"""The runs whose first parts are in tests/fixtures/run_format_1_optional_keys, which commit 7bee26a wrote.

Between them they hold each optional key of format 1. As in ``runs.py``, nothing that they compute may change, and
``python -m tests.released.feature_runs /srv/run NAME...`` writes a new case.
"""

import dataclasses
import math
import signal
from functools import partial
from pathlib import Path

import torch
from torch import nn

from brain_core import EMA, Checkpointer, EarlyStopping, KeepBest, Rollback, Salvage, Stage, seed_everything
from tests.released import runs
from tests.released.runs import Dropout, Examples, Task, whole

FIXTURES = runs.FIXTURES.with_name("run_format_1_optional_keys")
BAD_EXAMPLES = (3, 29)


@dataclasses.dataclass(frozen=True)
class Case(runs.Case):
    """Adds the checkpointer's arguments, the epochs of each fit, and a Brain's class."""

    checkpointer: dict = dataclasses.field(default_factory=dict)
    fits: tuple = (range(3),)
    cls: type = Task


class WithPlainValidation(Task):
    """A checkpoint's score can be had again, since evaluation draws nothing."""

    def on_stage_start(self, stage, epoch=None):
        super().on_stage_start(stage, epoch)
        if stage != Stage.TRAIN:
            self.gain = 1.0


class WithInnerFit(Task):
    def on_stage_start(self, stage, epoch=None):
        super().on_stage_start(stage, epoch)
        if stage == Stage.TRAIN and not getattr(self, "is_inside", False):
            self.is_inside = True
            self.fit(range(1), Examples(16, seed=3), train_loader_kwargs={"batch_size": 8})
            self.is_inside = False


def averaged():
    return {"callbacks": [EMA(decay=0.7), KeepBest(), EarlyStopping(patience=5)]}


def rollback():
    return {"recovery": Rollback(interval=5, keep=4), "nonfinite_patience": 1}


CASES = {
    "ema_keep_best": Case(stop=15, hparams=averaged, cls=WithPlainValidation),
    "ema_best_is_latest": Case(stop=12, stop_by="validation", hparams=averaged, cls=WithPlainValidation),
    "skip_frozen": Case(stop=9, checkpointer={"skip_frozen": True}),
    "background": Case(stop=9, checkpointer={"background": True}, hparams=lambda: {"ckpt_interval_steps": 4}),
    "salvage": Case(stop=9, hparams=lambda: {"salvage": Salvage()}),
    "rollback": Case(stop=27, examples=128, faults=dict.fromkeys([22, 23, 29, 30], "nan"), hparams=rollback),
    "validation_by_steps": Case(stop=8, stop_by="validation", hparams=lambda: {"valid_interval_steps": 4}),
    "inner_fit": Case(stop=13, cls=WithInnerFit),
    "counted_on": Case(stop=15, fits=(range(2), range(2, 4))),
    "finished": Case(stop=18, stop_by="its end"),
}


def build(name, folder, *, first_part=False, **overrides):
    case = CASES[name]
    seed_everything(5)
    model = nn.Sequential(nn.Linear(4, 6, bias=False), nn.BatchNorm1d(6), nn.Tanh(), Dropout(), nn.Linear(6, 1))
    if name == "skip_frozen":  # A seed gives other bits on another machine, and the checkpoint has their checksum.
        model[0].weight = nn.Parameter((torch.arange(24.0) % 7 - 3).view(6, 4) / 8, requires_grad=False)
    hparams = {
        "device": "cpu",
        "noprogressbar": True,
        "output_folder": str(folder),
        "log_interval": 4,
        "case": case,
        "first_part": first_part,
        "_steps": [],
        "stage_losses": {},
        "weights_by_step": {},
        **case.hparams(),
        **overrides,
    }
    checkpointer = Checkpointer(Path(folder, "save"), **case.checkpointer)
    brain = case.cls({"model": model}, partial(torch.optim.Adam, lr=0.01), hparams, checkpointer=checkpointer)
    brain.train_loss = 0.0  # A validation by steps comes before the first epoch's end.
    return brain


def valid_set():
    """Without augmentation, so that a checkpoint's score can be had again."""
    return [(x, x.sum(0, keepdim=True).sin()) for x in Examples(22, seed=2).inputs]


def run(name, folder, **settings):
    """Start or resume a case in ``folder``, and return what it has come to."""
    brain, data = build(name, folder, **settings), Examples(CASES[name].examples, seed=1)
    if name == "salvage":
        data.inputs[list(BAD_EXAMPLES)] = math.nan
    for epochs in CASES[name].fits:
        brain.fit(epochs, data, valid_set(), None, {"batch_size": 8, "shuffle": True}, {"batch_size": 8})
    return {
        "weights": whole(brain.modules.state_dict()),
        "optimizer": whole(brain.optimizer.state_dict()["state"]),
        "counters": (brain.global_step, brain.optimizer_step, brain.skipped_steps),
        "steps": brain.hparams._steps,
    }


def run_first_part(rank, name):
    torch.set_num_threads(1)
    try:
        run(name, name, first_part=True)
    except SystemExit as stop:
        assert stop.code == 128 + signal.SIGTERM
    else:
        assert CASES[name].stop_by == "its end"


if __name__ == "__main__":
    runs.main(CASES, FIXTURES, run_first_part)
