"""Runs that start badly, and healthy ones whose start might be taken for a bad one. Each is a function of a seed."""

import dataclasses
import itertools
from functools import partial

import torch
from torch import nn
from torch.optim import Adam, AdamW
from torch.optim.lr_scheduler import LambdaLR

from benchmarks.recovery.kinds import KINDS, OPTIMIZERS, TUNED
from benchmarks.recovery.runs import Task
from benchmarks.recovery.tasks import classification, cross_entropy, mlp, regression, squared_error, warm_up

TARGET = 1.15
# Enough for a healthy run to leave its start well behind.
SHORT = 160


def training(kind, optimizer, seed, times=1.0, steps=600, **hparams):
    """One epoch of fresh batches, at so many times the tuned rate."""
    torch.manual_seed(seed)
    model, inputs, targets, loss = KINDS[kind](steps)
    opt_class = partial(OPTIMIZERS[optimizer], lr=times * TUNED[kind][optimizer])
    return Task({"model": model}, opt_class, list(zip(inputs, targets, strict=True)), {"loss": loss, **hparams})


def new_project(seed, times=1.0, noise=0.1, epochs=5):
    """The task that ``brain-core new`` writes."""
    torch.manual_seed(seed)
    model = nn.Sequential(nn.Linear(1, 64), nn.GELU(), nn.Linear(64, 1))
    inputs = torch.rand(2048, 1) * 6 - 3
    targets = inputs.sin() + noise * torch.randn(2048, 1)
    batches = [(inputs[chosen], targets[chosen]) for _ in range(epochs) for chosen in torch.randperm(2048).split(32)]
    return Task({"model": model}, partial(AdamW, lr=0.01 * times), batches, {"loss": squared_error})


def pretrained(task, seed, times=1.0):
    """A plain loop anneals the model on all but the last batches. A new optimizer then starts at the full rate."""
    task = task(seed)
    model, earlier = task.modules["model"], task.batches[:-SHORT]
    optimizer = task.opt_class(model.parameters())
    schedule = LambdaLR(optimizer, lambda step: min(1.0, 2 - 2 * step / len(earlier)))
    for batch in earlier:
        task.hparams["loss"](model, batch).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 5.0)
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()
    opt_class = partial(task.opt_class, lr=times * optimizer.defaults["lr"])
    return dataclasses.replace(task, opt_class=opt_class, batches=task.batches[-SHORT:])


def new_head(seed):
    task = pretrained(partial(training, "MLP classifier", "Adam"), seed)
    task.modules["model"][-1].reset_parameters()
    return task


def one_by_one(seed):
    """The first loss is then mostly luck."""
    task = pretrained(partial(training, "MLP classifier", "Adam"), seed, times=0.1)
    return dataclasses.replace(task, batches=[(inputs[:1], labels[:1]) for inputs, labels in task.batches])


def parity(seed):
    """The parity of 4 bits among 16, which a network guesses at for a long time before it finds them."""
    torch.manual_seed(seed)
    bits = torch.randint(2, (600, 32, 16))
    batches = [(2.0 * each - 1, each[:, :4].sum(1) % 2) for each in bits]
    return Task({"model": mlp(16, 2)}, partial(Adam, lr=3e-3), batches, {"loss": cross_entropy})


def small_weights(seed):
    task = classification(seed, opt_class=partial(Adam, lr=0.01))
    for weight in task.modules["model"].parameters():
        weight.data /= 30
    return dataclasses.replace(task, epochs=4)


def large_targets(seed):
    """The weights have to grow severalfold."""

    def loss(model, batch):
        return squared_error(model, (batch[0], 100 * batch[1]))

    return regression(seed, opt_class=partial(Adam, lr=0.03), epochs=3, loss=loss)


slowly = partial(LambdaLR, lr_lambda=lambda step: min(1000 ** (step / 120 - 1), 1.0))

HEALTHY = {
    "new project": new_project,
    "plateau, parity": parity,
    "plateau, rate far too low": partial(training, "MLP classifier", "SGD", times=0.01, steps=SHORT),
    "small initial weights": small_weights,
    "large targets": large_targets,
    "pretrained, new head": new_head,
    "pretrained, batches of 1": one_by_one,
    "pretrained, bump": partial(pretrained, partial(training, "MLP regression", "Adam"), times=3),
    "pretrained, bump, new project": partial(pretrained, partial(new_project, epochs=10)),
    "pretrained, bump from near zero": partial(pretrained, partial(new_project, noise=0.0, epochs=10)),
}
FAILING = {f"new project, {times}x": (partial(new_project, times=times), "new project", TARGET) for times in (30, 300)}

for kind, optimizer in itertools.product(KINDS, OPTIMIZERS):
    name, task = f"{kind}, {optimizer}", partial(training, kind, optimizer)
    HEALTHY[f"{name}, tuned"] = task
    HEALTHY[f"{name}, slow start"] = partial(task, steps=SHORT, scheduler_factory=slowly)
    HEALTHY[f"{name}, pretrained"] = partial(pretrained, partial(task, steps=300 + SHORT))
    for trouble, settings in {
        "30x": {"times": 30},
        "300x": {"times": 300},
        "warm-up to 300x": {"times": 300, "scheduler_factory": warm_up(300)},
    }.items():
        FAILING[f"{name}, {trouble}"] = partial(task, **settings), f"{name}, tuned", TARGET
