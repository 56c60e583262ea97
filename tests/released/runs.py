"""The runs whose first parts are in tests/fixtures/run_format_1.

Release 0.1.0 wrote all but ``with_settings``, whose checkpoint also says what its command built.

The fixtures are never written again, so nothing that these runs compute may change. For the same reason they share
no task code with other tests. To write a new case, give it a name of its own and run::

    python -m tests.released.runs /srv/run NAME...

The first argument is a folder to work in. Incidents and sharded checkpoints record its path, so choose a neutral one.
"""

import argparse
import dataclasses
import json
import math
import os
import random
import shutil
import signal
from functools import partial
from pathlib import Path

import numpy as np
import torch
from torch import nn
from torch.utils.data import Dataset

from brain_core import (
    Brain,
    Checkpointer,
    DivergenceGuard,
    EpochCounter,
    FullyShard,
    Guard,
    Rollback,
    SpikeGuard,
    Stage,
    Verdict,
    seed_everything,
)
from tests.ranks import CONTEXT, run_ranks

FIXTURES = Path(__file__).resolve().parents[1] / "fixtures" / "run_format_1"

# Each is far from any threshold, so that rounding decides no verdict.
FAULTS = {
    "nan": lambda loss: loss * math.nan,
    "overflow": lambda loss: loss * 1e6,
    "rise": lambda loss: loss + 100,
}


@dataclasses.dataclass(frozen=True)
class Case:
    """A run, and where its first part ends.

    Attributes:
        stop: The last step of the first part.
        stop_by: A signal in ``training`` or in ``validation``, or ``optimizer_step_limit``.
        faults: The name of a fault for each step that has one.
        hparams: Builds the case's own hparams, afresh for each run.
    """

    stop: int
    stop_by: str = "training"
    examples: int = 46
    ranks: int = 1
    faults: dict = dataclasses.field(default_factory=dict)
    hparams: object = dict


def fp16():
    return {
        "precision": "fp16",
        "grad_accumulation_factor": 2,
        "scaler_factory": partial(torch.amp.GradScaler, init_scale=64.0, growth_interval=3),
    }


class ReleasedAlarms(Guard):
    """The release took any rise of the loss for damage. This raises its alarms, in its words."""

    def check(self, record):
        if (since := {65: 51, 82: 75}.get(record.step)) is None:
            return Verdict.apply()
        return Verdict.alarm(
            f"the loss has exploded, and has gone from 0.2676 to 100.1 since step {since} (medians of 5). Lower the "
            "learning rate or lengthen its warm-up. If the loss is meant to rise here, as when the data or the "
            "objective changes, raise DivergenceGuard's tolerance or patience.",
            since=since,
        )


def recovery():
    return {
        "guards": [SpikeGuard(), DivergenceGuard(tolerance=float("inf")), ReleasedAlarms()],
        "recovery": Rollback(interval=10, keep=8),
        "nonfinite_patience": 1,
        "log_interval": 6,
        "salvage": False,
    }


# Two alarms come before the stop, and one after it.
TROUBLE = dict.fromkeys([*range(54, 66), *range(75, 85)], "rise") | {66: "nan", 67: "nan"}
CASES = {
    "inside_epoch": Case(stop=9),
    "in_validation": Case(stop=12, stop_by="validation"),
    "fp16": Case(stop=7, examples=70, faults={2: "overflow", 5: "nan", 13: "overflow"}, hparams=fp16),
    "rollback": Case(stop=73, examples=256, faults=TROUBLE, hparams=recovery),
    "step_limit": Case(stop=8, stop_by="optimizer_step_limit", hparams=lambda: {"optimizer_step_limit": 15}),
    "with_settings": Case(stop=73, examples=256, faults=TROUBLE, hparams=recovery),
    "ddp": Case(stop=9, examples=96, ranks=2),
    "fully_shard": Case(stop=9, examples=96, ranks=2, hparams=lambda: {"parallel": FullyShard()}),
}


class Examples(Dataset):
    """Its augmentation draws from all three global generators."""

    def __init__(self, count, seed):
        self.inputs = 2 * torch.rand(count, 4, generator=torch.Generator().manual_seed(seed)) - 1

    def __len__(self):
        return len(self.inputs)

    def __getitem__(self, index):
        noise = torch.rand(4) + random.random() + np.random.rand() - 1.5
        return self.inputs[index] + 0.1 * noise, self.inputs[index].sum(0, keepdim=True).sin()


class Dropout(nn.Module):
    """From the same random state, ``nn.Dropout`` draws one mask in a torch that has MKL, and another elsewhere."""

    def forward(self, x):
        return x * (torch.rand(x.shape) >= 0.2) / 0.8 if self.training else x


class Task(Brain):
    """Notes what this process has seen in attributes of ``hparams``, which no checkpoint holds."""

    def on_fit_start(self):
        super().on_fit_start()
        self.hparams.first_weights = whole(self.modules.state_dict())

    def on_stage_start(self, stage, epoch=None):
        self.gain = 1 + (random.random() + np.random.rand() + torch.rand(()).item()) / 10

    def compute_forward(self, batch, stage):
        if stage == Stage.TRAIN and self.should_step:
            self.reach("training")
        elif stage == Stage.VALID and self.step == 2:
            self.reach("validation")
        return self.modules.model(self.gain * batch[0])

    def compute_objectives(self, predictions, batch, stage):
        loss = nn.functional.mse_loss(predictions.float(), batch[1])
        self.log("error", (predictions.float() - batch[1]).abs().mean())
        fault = self.hparams.case.faults.get(self.global_step) if stage == Stage.TRAIN else None
        return FAULTS[fault](loss) if fault else loss

    def on_fit_batch_end(self, batch, outputs, loss, should_step):
        if self.should_step:
            self.hparams._steps.append(self.global_step)
            if self.global_step - self.hparams.case.stop in (0, 1):
                self.hparams.weights_by_step[self.global_step] = whole(self.modules.state_dict())

    def on_stage_end(self, stage, stage_loss, epoch=None):
        self.hparams.stage_losses[f"{stage.name} {epoch}"] = stage_loss
        if stage == Stage.TRAIN:
            self.train_loss = stage_loss
        else:
            self.log("gap", stage_loss - self.train_loss)

    def reach(self, point):
        case = self.hparams.case
        if self.hparams.first_part and (point, self.global_step) == (case.stop_by, case.stop):
            signal.raise_signal(signal.SIGTERM)


def whole(state):
    """A copy, with the shards of all ranks joined."""
    if isinstance(state, dict):
        return {key: whole(value) for key, value in state.items()}
    return (state.full_tensor() if hasattr(state, "full_tensor") else state).clone()


def run(name, folder, *, first_part=False, **overrides):
    """Start or resume a case in ``folder``, and return what it has come to."""
    case = CASES[name]
    seed_everything(5)
    # A bias before BatchNorm has only rounding errors for a gradient, and Adam would magnify them.
    model = nn.Sequential(nn.Linear(4, 6, bias=False), nn.BatchNorm1d(6), nn.Tanh(), Dropout(), nn.Linear(6, 1))
    hparams = {
        "device": "cpu",
        "noprogressbar": True,
        "output_folder": str(folder),
        "log_interval": 4,
        "scheduler_factory": partial(torch.optim.lr_scheduler.StepLR, step_size=5, gamma=0.97),
        "case": case,
        "first_part": first_part,
        "_steps": [],
        "stage_losses": {},
        "weights_by_step": {},
        **case.hparams(),
        **overrides,
    }
    if first_part and case.stop_by == "optimizer_step_limit":
        hparams["optimizer_step_limit"] = case.stop
    checkpointer = Checkpointer(Path(folder, "save"))
    brain = Task({"model": model}, partial(torch.optim.Adam, lr=0.01), hparams, checkpointer=checkpointer)
    brain.fit(
        EpochCounter(3),
        Examples(case.examples, seed=1),
        Examples(22, seed=2),
        train_loader_kwargs={"batch_size": 8, "shuffle": True},
        valid_loader_kwargs={"batch_size": 8},
    )
    return {
        "weights": whole(brain.modules.state_dict()),
        "optimizer": whole(brain.optimizer.state_dict()["state"]),
        "lr": brain.optimizer.param_groups[0]["lr"],
        "scale": brain.scaler.get_scale(),
        "counters": (brain.global_step, brain.optimizer_step, brain.skipped_steps, brain.nonfinite_count),
        "steps": brain.hparams._steps,
        **{key: getattr(brain.hparams, key) for key in ("stage_losses", "first_weights", "weights_by_step")},
    }


def rows_of(folder):
    return [json.loads(line) for line in Path(folder, "metrics.jsonl").read_text().splitlines()]


def run_first_part(rank, name):
    torch.set_num_threads(1)
    try:
        run(name, name, first_part=True)
    except SystemExit as stop:
        assert stop.code == 128 + signal.SIGTERM
    else:
        assert CASES[name].stop_by == "optimizer_step_limit"


def write_fixture(name, ranks, fixtures, first_part):
    """The run is a child process, since the incident of a script would record the interpreter's path."""
    if ranks > 1:
        run_ranks(first_part, ranks, name)
    else:
        process = CONTEXT.Process(target=first_part, args=(0, name), daemon=True)
        process.start()
        process.join(120)
        assert process.exitcode == 0
    Path(name, "save", ".lock").write_bytes(b"")  # It names the host.
    shutil.copytree(name, fixtures / name)


def main(cases, fixtures, first_part):
    parser = argparse.ArgumentParser(description="Write the first part of each named case as a fixture.")
    parser.add_argument("workplace", type=Path, help="a folder with a neutral path, such as /srv/run")
    parser.add_argument("names", nargs="+", choices=cases)
    arguments = parser.parse_args()
    for name in arguments.names:
        if (fixtures / name).exists():
            parser.error(f"{fixtures / name} exists, and a fixture is never written again. Add a case instead.")
        if (arguments.workplace / name).exists():
            parser.error(f"{arguments.workplace / name} exists, and the run would resume from it. Move it away.")
    arguments.workplace.mkdir(parents=True, exist_ok=True)
    os.chdir(arguments.workplace)
    for name in arguments.names:
        write_fixture(name, cases[name].ranks, fixtures, first_part)


if __name__ == "__main__":
    main(CASES, FIXTURES, run_first_part)
