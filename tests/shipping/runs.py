"""Small runs to read."""

import json
from functools import partial

import torch
from torch.utils.data import TensorDataset

from brain_core import Checkpointer
from brain_core.cli import main
from tests.shipping.plain import INPUTS, TARGETS, VALID, network
from tests.tasks import Regressor, make_brain

ADAM = partial(torch.optim.Adam, lr=0.03)
EPOCHS, STEPS = 6, 3


def train(folder, *callbacks, model=None, cls=Regressor, ranks=1, saving=(), **hparams):
    checkpointer = Checkpointer(folder / "save", **dict(saving))
    model = network() if model is None else model
    brain = make_brain(model, ADAM, cls, checkpointer, output_folder=folder, callbacks=list(callbacks), **hparams)
    batches = {"batch_size": len(INPUTS) // STEPS // ranks}
    brain.fit(range(EPOCHS), TensorDataset(INPUTS, TARGETS), TensorDataset(*VALID), None, batches, batches)
    return brain


def losses(folder):
    """The validation losses that the run has recorded, by step."""
    rows = map(json.loads, (folder / "metrics.jsonl").read_text().splitlines())
    return {row["step"]: row["valid/loss"] for row in rows if "valid/loss" in row}


def best_of(folder):
    return Checkpointer(folder / "save").find_checkpoint(min_key="loss")


def damage(file):
    """Only a checksum shows it."""
    content = bytearray(file.read_bytes())
    content[len(content) // 2] ^= 1
    file.write_bytes(content)


def command(capsys, *words, status=0):
    """What ``brain-core`` prints: to stdout if it succeeds, and else to stderr."""
    capsys.readouterr()
    actual = main(list(map(str, words)))
    printed = capsys.readouterr()
    assert actual == status, printed
    return printed.err if status else printed.out
