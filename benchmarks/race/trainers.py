"""Each trainer, set up as well as its own docs allow for the job's faults. Bars and loggers are off.

All save every ``SAVE_INTERVAL`` steps, and resume from their folder at the batch that they had come to. The peers
cannot split a batch that is too big, so where memory is short they accumulate two halves in every step.
"""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils.data import DataLoader

from benchmarks.race.task import BATCH_SIZE, MAX_GRAD_NORM, Batch, Task

SAVE_INTERVAL = 20


def parts_of(task: Task) -> int:
    return 2 if "memory" in task.job.faults else 1


def plain(task: Task, folder: Path) -> None:
    """It has no saves, and no answer to any fault."""
    optimizer = task.make_optimizer(task.model.parameters())
    for batch in DataLoader(task.train, BATCH_SIZE):
        task.loss(batch).backward()
        torch.nn.utils.clip_grad_norm_(task.model.parameters(), MAX_GRAD_NORM)
        optimizer.step()
        optimizer.zero_grad()


def learner(base: Any, task: Task) -> Any:
    class Learner(base):
        def compute_forward(self, batch: Batch, stage: Any) -> Tensor:
            return task.loss(batch)

        def compute_objectives(self, loss: Tensor, batch: Batch, stage: Any) -> Tensor:
            return loss

    return Learner


def brain_core(task: Task, folder: Path) -> None:
    """One configuration, whatever the faults. A peer has only what the job's faults call for."""
    from brain_core import Brain, Checkpointer, DivergenceGuard, Rollback, Watchdog

    hparams = {
        "device": "cpu",
        "noprogressbar": True,
        "output_folder": folder,
        "max_grad_norm": MAX_GRAD_NORM,
        "ckpt_interval_steps": SAVE_INTERVAL,
        "callbacks": [Watchdog(timeout=task.job.timeout)],
        "guards": [DivergenceGuard(tolerance=0.05)],
        "recovery": Rollback(),
    }
    checkpointer = Checkpointer(folder / "checkpoints", background=True)
    brain = learner(Brain, task)({"model": task.model}, task.make_optimizer, hparams, checkpointer=checkpointer)
    brain.fit(range(1), task.train, train_loader_kwargs={"batch_size": BATCH_SIZE})


def speechbrain(task: Task, folder: Path) -> None:
    import speechbrain as sb

    parts, counter = parts_of(task), sb.utils.epoch_loop.EpochCounter(1)
    options = {
        "device": "cpu",
        "max_grad_norm": MAX_GRAD_NORM,
        "grad_accumulation_factor": parts,
        "ckpt_interval_steps": SAVE_INTERVAL * parts,
        "skip_nonfinite_grads": "dirty" in task.job.faults,
        "nonfinite_patience": len(task.train),
    }
    checkpointer = sb.utils.checkpoints.Checkpointer(folder, {"model": task.model, "counter": counter})
    brain = learner(sb.Brain, task)({"model": task.model}, task.make_optimizer, {}, options, checkpointer)
    brain.fit(counter, task.train, progressbar=False, train_loader_kwargs={"batch_size": BATCH_SIZE // parts})


def lightning(task: Task, folder: Path) -> None:
    import lightning.pytorch as pl
    from lightning.pytorch.plugins.io import AsyncCheckpointIO
    from torchdata.stateful_dataloader import StatefulDataLoader

    parts, listing = parts_of(task), folder / "skip_batches.json"
    bad_batches = json.loads(listing.read_text()) if listing.exists() else []
    skipped = {index // parts for index in bad_batches}

    class Spikes(pl.callbacks.SpikeDetection):
        """It ends the run and lists two batches, which the user must skip. Its ``load_state_dict`` is at fault."""

        def load_state_dict(self, state_dict: dict[str, Any]) -> None:
            self.bad_batches = bad_batches

        def on_train_batch_end(self, trainer: Any, module: Any, outputs: Any, batch: Batch, batch_idx: int) -> None:
            if outputs and self.last_val:
                super().on_train_batch_end(trainer, module, outputs, batch, batch_idx)
            elif outputs:  # After a resume it has no mean to compare with.
                self._update_stats(outputs["loss"].detach())

    class Learner(pl.LightningModule):
        def __init__(self) -> None:
            super().__init__()
            self.model = task.model

        def training_step(self, batch: Batch, batch_idx: int) -> Tensor | None:
            if batch_idx // parts in skipped:
                return None
            loss = task.loss(batch)
            return loss if loss.isfinite() else None

        def configure_optimizers(self) -> torch.optim.Optimizer:
            return task.make_optimizer(self.parameters())

    callbacks: list[Any] = [pl.callbacks.ModelCheckpoint(folder, every_n_train_steps=SAVE_INTERVAL, save_top_k=-1)]
    if "burst" in task.job.faults:
        callbacks.append(Spikes(atol=1.0 / parts, rtol=None, exclude_batches_path=str(listing)))
    trainer = pl.Trainer(
        accelerator="cpu",
        max_epochs=1,
        gradient_clip_val=MAX_GRAD_NORM,
        accumulate_grad_batches=parts,
        callbacks=callbacks,
        plugins=[AsyncCheckpointIO()],
        logger=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    latest = max(folder.glob("*.ckpt"), key=lambda path: path.stat().st_mtime_ns, default=None)
    trainer.fit(Learner(), StatefulDataLoader(task.train, BATCH_SIZE // parts), ckpt_path=latest)


def accelerate(task: Task, folder: Path) -> None:
    from accelerate import Accelerator

    parts = parts_of(task)
    accelerator = Accelerator(cpu=True, gradient_accumulation_steps=parts)
    optimizer, loader = task.make_optimizer(task.model.parameters()), DataLoader(task.train, BATCH_SIZE // parts)
    model, optimizer, loader = accelerator.prepare(task.model, optimizer, loader)
    if done := max((int(path.name) for path in folder.iterdir()), default=0):
        accelerator.load_state(folder / str(done))
    for count, batch in enumerate(accelerator.skip_first_batches(loader, done), done + 1):
        with accelerator.accumulate(model):
            if (loss := task.loss(batch)).isfinite():
                accelerator.backward(loss)
            if accelerator.sync_gradients:
                accelerator.clip_grad_norm_(model.parameters(), MAX_GRAD_NORM)
            optimizer.step()
            optimizer.zero_grad()
        if count % (SAVE_INTERVAL * parts) == 0:
            accelerator.save_state(folder / str(count))


class Trainer(NamedTuple):
    """``imports`` are part of its start-up. If it cannot end a run that hangs, the supervisor does so as promptly."""

    train: Callable[[Task, Path], None]
    imports: tuple[str, ...] = ()
    ends_hangs: bool = False


TRAINERS = {
    "plain": Trainer(plain),
    "brain_core": Trainer(brain_core, ("brain_core.brain",), ends_hangs=True),
    "speechbrain": Trainer(speechbrain, ("speechbrain",)),
    "lightning": Trainer(lightning, ("lightning.pytorch", "torchdata.stateful_dataloader")),
    "accelerate": Trainer(accelerate, ("accelerate",)),
}
