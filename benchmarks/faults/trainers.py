"""Each trainer, set up to train, save after every epoch, and resume from its folder when it is started again.

``SETTINGS`` names what a trainer offers beyond its defaults. Bars and loggers are always off.
"""

import abc
import functools
from pathlib import Path
from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.utils.data import DataLoader

from benchmarks.faults.task import Batch, Task
from benchmarks.processes import place

DEFAULTS = "defaults"
SAVE_INTERVAL = 10
NEVER = 10**9


class Trainer(abc.ABC):
    SETTINGS: ClassVar[tuple[str, ...]] = ()

    def __init__(self, task: Task, setting: str, folder: Path) -> None:
        self.task, self.setting, self.folder = task, setting, folder

    @abc.abstractmethod
    def fit(self) -> None:
        """Resume if the folder has a checkpoint, and train to the end."""

    @abc.abstractmethod
    def load_best(self) -> None:
        """After ``fit``, load the checkpoint that the trainer holds best, or the latest if it has no such notion."""


class Plain(Trainer):
    def fit(self) -> None:
        task, path = self.task, self.folder / "latest.pt"
        model = torch.nn.parallel.DistributedDataParallel(task.model) if task.scenario.ranks > 1 else task.model
        optimizer, first = task.make_optimizer(model.parameters()), 0
        if path.exists():
            weights, moments, first = torch.load(path)
            task.model.load_state_dict(weights)
            optimizer.load_state_dict(moments)
        rank, ranks = place()
        for epoch in range(first, task.scenario.epochs):
            for batch in DataLoader(task.train[rank::ranks], **task.loader_arguments(training=True)):
                task.loss(model(batch[0]), batch).backward()
                optimizer.step()
                optimizer.zero_grad()
            if rank == 0:
                torch.save((task.model.state_dict(), optimizer.state_dict(), epoch + 1), path)

    def load_best(self) -> None:
        self.task.model.load_state_dict(torch.load(self.folder / "latest.pt")[0])


class BrainRecipe(Trainer):
    """The recipe that brain_core and SpeechBrain share: after each validation, keep the best and the latest."""

    @abc.abstractmethod
    def classes(self) -> tuple[Any, Any, Any]:
        """The library's Brain, Checkpointer and EpochCounter."""

    def options(self) -> dict[str, Any]:
        return {"ckpt_interval_steps": SAVE_INTERVAL} if self.setting == "more saves" else {}

    def fit(self) -> None:
        task, (brain_class, checkpointer_class, counter_class) = self.task, self.classes()
        keep = 2 if self.setting == "more saves" else 1

        class Learner(brain_class):
            def compute_forward(self, batch: Batch, stage: Any) -> Any:
                return self.modules.model(batch[0])

            def compute_objectives(self, predictions: Tensor, batch: Batch, stage: Any) -> Tensor:
                return task.loss(predictions, batch)

            def on_stage_end(self, stage: Any, stage_loss: float, epoch: Any = None) -> None:
                if stage.name == "VALID":
                    self.checkpointer.save_and_keep_only({"loss": stage_loss}, min_keys=["loss"], num_to_keep=keep)

        counter = counter_class(task.scenario.epochs)
        self.checkpointer = checkpointer_class(self.folder, {"model": task.model, "counter": counter})
        hparams = {"sorting": "random" if task.scenario.random else "none", **self.options()}
        run_opts = {"device": "cpu", "distributed_backend": "gloo", "noprogressbar": True}
        Learner({"model": task.model}, task.make_optimizer, hparams, run_opts, self.checkpointer).fit(
            counter,
            task.train,
            task.valid,
            train_loader_kwargs=task.loader_arguments(training=True),
            valid_loader_kwargs=task.loader_arguments(training=False),
        )

    def load_best(self) -> None:
        self.checkpointer.recover_if_possible(min_key="loss")


class BrainCore(BrainRecipe):
    SETTINGS = ("rollback", "more saves")

    def classes(self) -> tuple[Any, Any, Any]:
        from brain_core import Brain, Checkpointer, EpochCounter

        return Brain, Checkpointer, EpochCounter

    def options(self) -> dict[str, Any]:
        from brain_core import DivergenceGuard, Rollback, SpikeGuard

        if self.setting == "rollback":
            return {"guards": [SpikeGuard(), DivergenceGuard()], "recovery": Rollback()}
        return super().options()


class SpeechBrain(BrainRecipe):
    SETTINGS = ("skip", "skip, no limit", "more saves")

    def classes(self) -> tuple[Any, Any, Any]:
        from speechbrain import Brain
        from speechbrain.utils.checkpoints import Checkpointer
        from speechbrain.utils.epoch_loop import EpochCounter

        return Brain, Checkpointer, EpochCounter

    def options(self) -> dict[str, Any]:
        return {
            "skip": {"skip_nonfinite_grads": True},
            "skip, no limit": {"skip_nonfinite_grads": True, "nonfinite_patience": NEVER},
        }.get(self.setting, super().options())


class Lightning(Trainer):
    SETTINGS = ("scaler", "anomaly", "spikes", "early stop", "more saves")

    def options(self) -> dict[str, Any]:
        from lightning.pytorch.callbacks import EarlyStopping, ModelCheckpoint
        from lightning.pytorch.callbacks.spike import SpikeDetection
        from lightning.pytorch.plugins import MixedPrecision

        if self.setting == DEFAULTS:
            return {}
        callbacks: list[Any] = [ModelCheckpoint(monitor="loss", save_last=True)]
        match self.setting:
            case "scaler":  # precision="16-mixed" makes this plugin on a GPU, but turns into bf16 on a CPU.
                return {"callbacks": callbacks, "plugins": MixedPrecision("16-mixed", "cpu", torch.GradScaler("cpu"))}
            case "spikes":  # atol keeps the noise of small, healthy losses from counting as a spike.
                callbacks.append(SpikeDetection(atol=5.0))
            case "early stop":
                callbacks.append(EarlyStopping("loss", patience=NEVER, divergence_threshold=1.0))
            case "more saves":
                often = ModelCheckpoint(every_n_train_steps=SAVE_INTERVAL, save_top_k=-1, save_on_exception=True)
                callbacks.append(often)
        return {"callbacks": callbacks, "detect_anomaly": self.setting == "anomaly"}

    def fit(self) -> None:
        import lightning.pytorch as pl
        from torchdata.stateful_dataloader import StatefulDataLoader

        task, ranks = self.task, self.task.scenario.ranks

        class Learner(pl.LightningModule):
            def __init__(self) -> None:
                super().__init__()
                self.model = task.model

            def training_step(self, batch: Batch) -> Tensor:
                return task.loss(self.model(batch[0]), batch)

            def validation_step(self, batch: Batch) -> None:
                self.log("loss", task.loss(self.model(batch[0]), batch), sync_dist=True)

            def configure_optimizers(self) -> torch.optim.Optimizer:
                return task.make_optimizer(self.parameters())

        self.learner = Learner()
        self.trainer = pl.Trainer(
            accelerator="cpu",
            devices=ranks,
            strategy="ddp" if ranks > 1 else "auto",
            max_epochs=task.scenario.epochs,
            default_root_dir=self.folder,
            logger=False,
            enable_progress_bar=False,
            enable_model_summary=False,
            **self.options(),
        )
        loader_class = StatefulDataLoader if self.setting == "more saves" else DataLoader
        self.trainer.fit(
            self.learner,
            loader_class(task.train, **task.loader_arguments(training=True)),
            DataLoader(task.valid, **task.loader_arguments(training=False)),
            ckpt_path=max(self.folder.rglob("*.ckpt"), key=lambda path: path.stat().st_mtime_ns, default=None),
        )

    def load_best(self) -> None:
        self.learner.load_state_dict(torch.load(self.trainer.checkpoint_callback.best_model_path)["state_dict"])


class Position:
    """Accelerate leaves it to the user to count steps."""

    steps = 0

    def state_dict(self) -> dict[str, int]:
        return {"steps": self.steps}

    def load_state_dict(self, state: dict[str, int]) -> None:
        self.steps = state["steps"]


class Accelerate(Trainer):
    SETTINGS = ("scaler", "more saves")

    @functools.cached_property
    def accelerator(self) -> Any:
        from accelerate import Accelerator
        from accelerate.utils import DataLoaderConfiguration, ProjectConfiguration

        accelerator = Accelerator(
            cpu=True,
            project_config=ProjectConfiguration(str(self.folder), automatic_checkpoint_naming=True),
            dataloader_config=DataLoaderConfiguration(use_seedable_sampler=self.setting == "more saves"),
        )
        if self.setting == "scaler":  # mixed_precision="fp16" makes one on a GPU, but does nothing on a CPU.
            accelerator.scaler = torch.GradScaler("cpu")
        return accelerator

    def fit(self) -> None:
        task, accelerator, position = self.task, self.accelerator, Position()
        loader = DataLoader(task.train, **task.loader_arguments(training=True))
        model, optimizer, loader = accelerator.prepare(task.model, task.make_optimizer(task.model.parameters()), loader)
        accelerator.register_for_checkpointing(position)
        if saved := list(self.folder.glob("checkpoints/*")):
            accelerator.load_state()
            accelerator.project_configuration.iteration = len(saved)
        interval = SAVE_INTERVAL if self.setting == "more saves" else len(loader)
        for epoch in range(position.steps // len(loader), task.scenario.epochs):
            loader.set_epoch(epoch)
            done = position.steps % len(loader)
            for batch in accelerator.skip_first_batches(loader, done) if done else loader:
                accelerator.backward(task.loss(model(batch[0]), batch))
                optimizer.step()
                optimizer.zero_grad()
                position.steps += 1
                if position.steps % interval == 0:
                    accelerator.save_state()

    def load_best(self) -> None:
        self.accelerator.load_state()


TRAINERS: dict[str, type[Trainer]] = {
    "plain": Plain,
    "brain_core": BrainCore,
    "speechbrain": SpeechBrain,
    "lightning": Lightning,
    "accelerate": Accelerate,
}
