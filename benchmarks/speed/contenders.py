"""The same training in each trainer, with bars, loggers and checkpoints off.

Each imports its library when it is called, so that a process holds only the one that it uses.
"""

import contextlib
import functools
import io
import operator
import tempfile
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader, Dataset

from benchmarks.processes import place
from benchmarks.speed.workloads import Batch, Task

FULL = "brain_core_full"
Loading = Callable[[Dataset[Batch]], DataLoader[Any]]
Trainer = Callable[[Task, Dataset[Batch], str], None]


def loader(data: Dataset[Batch], split: bool = True) -> DataLoader[Any]:
    """Hand out ready-made batches, so that collation does not dilute the difference between trainers."""
    sampler = torch.utils.data.DistributedSampler[Batch](data, shuffle=False) if split and place()[1] > 1 else None
    return DataLoader(data, sampler=sampler, collate_fn=operator.itemgetter(0))


def unbatched_loader(data: Dataset[Batch]) -> DataLoader[Any]:
    """For one rank. Salvage will not cut many examples out of what a loader calls a batch of one."""
    return DataLoader(data, batch_size=None)


def plain(task: Task, data: Dataset[Batch], device: str, clips: bool = True, reads: bool = False) -> None:
    """It never waits for an accelerator, unless it ``reads`` the gradients' norm before each update, as guards do."""
    model = task.model.to(device)
    if place()[1] > 1:
        model = nn.parallel.DistributedDataParallel(model)
    optimizer = task.optimizer(model.parameters())
    for inputs, targets in loader(data):
        loss = task.loss(model(inputs.to(device, non_blocking=True)), targets.to(device, non_blocking=True))
        loss.backward()
        if clips:
            norm = nn.utils.clip_grad_norm_(model.parameters(), task.max_grad_norm)
            if reads:
                norm.item()
        optimizer.step()
        optimizer.zero_grad()


def brain_core(task: Task, data: Dataset[Batch], device: str, load: Loading = loader, **extras: Any) -> None:
    from brain_core import Brain

    class Learner(Brain):
        def compute_forward(self, batch: Batch, stage: Any) -> Any:
            return self.modules.model(batch[0])

        def compute_objectives(self, predictions: Tensor, batch: Batch, stage: Any) -> Tensor:
            return task.loss(predictions, batch[1])

    hparams = {"device": device, "max_grad_norm": task.max_grad_norm, "noprogressbar": True, **extras}
    brain = Learner({"model": task.model}, task.optimizer, hparams)
    brain.fit(range(1), load(data))
    if brain.optimizer_step != brain.global_step:
        raise RuntimeError("A guard refused an update, so this run did less work than the others.")


def own_step(task: Task, data: Dataset[Batch], device: str) -> None:
    """The plain loop's body as a ``fit_batch``."""
    from brain_core import Brain

    class Learner(Brain):
        def fit_batch(self, batch: Batch) -> Tensor:
            loss = task.loss(self.modules.model(batch[0]), batch[1])
            loss.backward()
            nn.utils.clip_grad_norm_(self.modules.parameters(), task.max_grad_norm)
            self.optimizer.step()
            self.optimizer.zero_grad()
            return loss.detach()

    brain = Learner({"model": task.model}, task.optimizer, {"device": device, "noprogressbar": True})
    brain.fit(range(1), loader(data))


def without_salvage(task: Task, data: Dataset[Batch], device: str, **extras: Any) -> None:
    brain_core(task, data, device, salvage=False, **extras)


class Terminal(io.StringIO):
    """Has a progress bar redraw itself as it would for a user."""

    def isatty(self) -> bool:
        return True


def brain_core_full(task: Task, data: Dataset[Batch], device: str) -> None:
    from brain_core import DivergenceGuard, Rollback

    extras = {"guards": [DivergenceGuard(tolerance=0.05)], "recovery": Rollback(), "noprogressbar": False}
    with tempfile.TemporaryDirectory(dir=".") as folder, contextlib.redirect_stderr(Terminal()):
        brain_core(task, data, device, output_folder=folder, **extras)


def speechbrain(task: Task, data: Dataset[Batch], device: str) -> None:
    import speechbrain as sb

    class Learner(sb.Brain):
        def compute_forward(self, batch: Batch, stage: Any) -> Any:
            return self.modules.model(batch[0].to(device))

        def compute_objectives(self, predictions: Tensor, batch: Batch, stage: Any) -> Tensor:
            return task.loss(predictions, batch[1].to(device))

    options = {"device": device, "max_grad_norm": task.max_grad_norm, "distributed_backend": "gloo"}
    Learner({"model": task.model}, task.optimizer, {}, options).fit(range(1), loader(data), progressbar=False)


def lightning(task: Task, data: Dataset[Batch], device: str) -> None:
    import lightning.pytorch as pl

    class Learner(pl.LightningModule):
        def __init__(self) -> None:
            super().__init__()
            self.model = task.model

        def training_step(self, batch: Batch) -> Tensor:
            return task.loss(self.model(batch[0]), batch[1])

        def configure_optimizers(self) -> torch.optim.Optimizer:
            return task.optimizer(self.parameters())

    ranks, target = place()[1], torch.device(device)
    trainer = pl.Trainer(
        accelerator=target.type,
        devices=[target.index] if target.index else ranks,
        strategy="ddp" if ranks > 1 else "auto",
        max_epochs=1,
        gradient_clip_val=task.max_grad_norm,
        barebones=True,
    )
    trainer.fit(Learner(), loader(data))


def accelerate(task: Task, data: Dataset[Batch], device: str) -> None:
    from accelerate import Accelerator

    accelerator = Accelerator(cpu=device == "cpu")
    optimizer = task.optimizer(task.model.parameters())
    model, optimizer, batches = accelerator.prepare(task.model, optimizer, loader(data, split=False))
    for inputs, targets in batches:
        accelerator.backward(task.loss(model(inputs), targets))
        accelerator.clip_grad_norm_(model.parameters(), task.max_grad_norm)
        optimizer.step()
        optimizer.zero_grad()


CONTENDERS: dict[str, Trainer] = {
    "plain": plain,
    "control": plain,  # Its ratio to the first is the method's own error.
    "limit": functools.partial(plain, clips=False),  # No trainer that looks at the gradients can be quicker.
    "one_read": functools.partial(plain, reads=True),  # On an accelerator, what the wait for a verdict costs alone.
    "brain_core": brain_core,
    FULL: brain_core_full,
    "speechbrain": speechbrain,
    "lightning": lightning,
    "accelerate": accelerate,
}
