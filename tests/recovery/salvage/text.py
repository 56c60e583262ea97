"""A task on real text with some bad examples, and the plain PyTorch loop over its batches without them."""

import json
import random
from functools import cache, partial
from pathlib import Path

import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from brain_core import Brain, Salvage
from tests.tasks import INF, BadGradient, make_brain

CONTEXT = 12
SGD = partial(torch.optim.SGD, lr=0.05, momentum=0.9)
#: The last two are finite examples. Their third field is what the loss is multiplied by on its way back.
KINDS = ("nan", "inf", "loss", "gradient")


@cache
def _text():
    return torch.frombuffer(bytearray(Path(json.decoder.__file__).read_bytes()), dtype=torch.uint8).long()


def examples(count, share=0.0, kinds=KINDS, seed=0):
    """The bytes before each letter of one of Python's own files, and the letter. Also the kind of each bad one."""
    windows = _text().unfold(0, CONTEXT + 1, 1)[:count] % 128
    inputs, targets, quirks = windows[:, :-1] / 64 - 1, windows[:, -1].clone(), torch.ones(count, 2)
    chosen = random.Random(seed).sample(range(count), round(share * count)) if isinstance(share, float) else share
    bad = {index: kinds[number % len(kinds)] for number, index in enumerate(chosen)}
    for index, kind in bad.items():
        if kind in ("nan", "inf"):
            inputs[index, 3] = float(kind)
        else:
            quirks[index, int(kind == "gradient")] = 0
    return TensorDataset(inputs, targets, quirks), bad


def network(norm=True, dropout=0.1):
    torch.manual_seed(0)
    middle = nn.BatchNorm1d(32) if norm else nn.Identity()
    return nn.Sequential(nn.Linear(CONTEXT, 32), middle, nn.Tanh(), nn.Dropout(dropout), nn.Linear(32, 128))


def loss_of(logits, batch):
    losses = nn.functional.cross_entropy(logits.float(), batch[1], reduction="none") / batch[2][:, 0]
    return BadGradient.apply(losses, torch.where(batch[2][:, 1] == 0, INF, 1.0)).mean()


class Speller(Brain):
    def compute_forward(self, batch, stage):
        return self.modules.model(batch[0])

    def compute_objectives(self, predictions, batch, stage):
        return loss_of(predictions, batch)


def speller(model=None, cls=Speller, checkpointer=None, **hparams):
    model = network() if model is None else model
    torch.manual_seed(1)
    return make_brain(model, SGD, cls, checkpointer, **{"salvage": Salvage(), "max_grad_norm": None, **hparams})


def fit(brain, data, size, epochs=1, **arguments):
    brain.fit(range(epochs), data, train_loader_kwargs={"batch_size": size, **arguments})
    return brain


def filtered(data, bad, size):
    """The batches of a loader that does not shuffle, without the bad examples."""
    starts = range(0, len(data), size)
    return [[index for index in range(start, min(start + size, len(data))) if index not in bad] for start in starts]


def plain_loop(data, batches, model=None, *, accumulation=1, epochs=1, fp16=False, scale=1024.0):
    model = network() if model is None else model
    torch.manual_seed(1)
    optimizer, scaler = SGD(model.parameters()), torch.amp.GradScaler("cpu", init_scale=scale, enabled=fp16)
    for _ in range(epochs):
        iter(DataLoader(data))  # A loader draws its workers' seed.
        for start in range(0, len(batches), accumulation):
            window = [rows for rows in batches[start : start + accumulation] if rows]
            for rows in window:
                with torch.autocast("cpu", torch.float16, enabled=fp16):
                    loss = loss_of(model(data[rows][0]), data[rows])
                scaler.scale(loss * (len(rows) / sum(map(len, window)))).backward()
            if window:
                scaler.step(optimizer)
                scaler.update()
                optimizer.zero_grad()
    return model


def listed(folder):
    return [json.loads(line) for line in (folder / "bad_examples.jsonl").read_text("utf-8").splitlines()]
