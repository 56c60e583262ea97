"""A task with a fault of each kind to plant. Run as a script, it trains until the fault stops it."""

import sys
from pathlib import Path

import torch
from torch import nn

from brain_core import Brain, Checkpointer, Guard, Verdict
from tests.tasks import NAN, SGD, loader, make_batches


class Trap(nn.Module):
    """Does nothing until it is set, which is part of its state."""

    def __init__(self, function):
        super().__init__()
        self.function = function
        self.register_buffer("is_set", torch.tensor(False))

    def forward(self, x):
        return self.function(x) if self.is_set else x


TRAPS = {
    "forward": lambda x: x.log(),
    "backward": lambda x: (x * 0).sqrt() + x,
    "fp16": lambda x: x * 1e4 * 1e4 / 1e4 / 1e4,
}
PLACES = {
    "input": "the input batch['x']",
    "weight": "the weight model.4.weight",
    "forward": "the forward pass of model.3 (Trap)",
    "loss": "the loss",
    "backward": "the backward pass of model.3 (Trap)",
    "fp16": "the forward pass of model.3 (Trap)",
}


def network(cause=None):
    torch.manual_seed(0)
    layers = [
        nn.Linear(4, 8),
        nn.BatchNorm1d(8),
        nn.Dropout(0.2, inplace=True),
        Trap(TRAPS.get(cause)),
        nn.Linear(8, 8),
    ]
    return nn.Sequential(*layers, nn.ReLU(), nn.Linear(8, 1))


def examples(count=8, bad_from=None):
    batches = []
    for index, (x, y) in enumerate(make_batches(count)):
        if bad_from is not None and index >= bad_from:
            x[[1, 4], 2] = NAN
        batches.append({"id": [f"b{index}e{row}" for row in range(len(x))], "x": x, "y": y})
    return batches


class Task(Brain):
    """The fault in ``hparams.cause`` strikes from the third step on."""

    def compute_forward(self, batch, stage):
        return self.modules.model(batch["x"])

    def compute_objectives(self, predictions, batch, stage):
        loss = nn.functional.mse_loss(predictions.float(), batch["y"])
        self.log("error", loss)
        return loss / 0 if self.hparams.cause == "loss" and self.global_step > 2 else loss

    def on_fit_batch_end(self, batch, outputs, loss, should_step):
        if self.global_step == 2 and self.should_step:
            if self.hparams.cause in TRAPS:
                self.modules.model[3].is_set.fill_(True)
            elif self.hparams.cause == "weight":
                weight = self.modules.model[4].weight.data
                (weight.to_local() if hasattr(weight, "to_local") else weight)[0, 0] = NAN


class AlarmAt(Guard):
    def __init__(self, step):
        self.step = step

    def check(self, record):
        return Verdict.alarm("the loss is too high") if record.step == self.step else Verdict.apply()


def build(cause, cls=Task, model=None, checkpointer=None, **hparams):
    hparams = {"cause": cause, "device": "cpu", "noprogressbar": True, "nonfinite_patience": 1, **hparams}
    if cause == "input":  # Or its two bad examples would be dropped, and there would be no alarm.
        hparams.setdefault("salvage", False)
    if cause == "fp16":
        hparams |= {"precision": "fp16", "scaler_factory": lambda **given: torch.amp.GradScaler(init_scale=4, **given)}
    return cls({"model": model or network(cause)}, SGD, hparams, checkpointer=checkpointer)


def data_for(cause):
    return loader(examples(bad_from=2 if cause == "input" else None))


def main(cause, folder):
    """A healthy Brain of the same kind comes first, and the handler would spoil the folder."""
    folder = Path(folder)
    first = build(None, output_folder=folder / "first", checkpointer=Checkpointer(folder / "first" / "save"))
    first.evaluate(data_for(None))
    first.fit(range(1), data_for(None))
    brain = build(cause, output_folder=folder, checkpointer=Checkpointer(folder / "save"), ckpt_interval_steps=1)
    try:
        brain.fit(range(1), data_for(cause))
    finally:
        torch.save(brain.modules.state_dict(), folder / "last.pt")


if __name__ == "__main__":
    main(*sys.argv[1:])
