"""Each trainer, set up to train, save after every epoch, and resume from its folder when it is started again.

``SETTINGS`` names what a trainer offers beyond its defaults, each with the faults that it could bear on.
Bars are always off.
"""

import abc
import copy
import functools
from collections.abc import Mapping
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
CLIP = 5.0  # The default of both Brains.
WATCHDOG_TIMEOUT = 2
CHECKPOINTS = "checkpoints"  # Every trainer saves in this part of its folder.

NANS = ("batch", "gradient", "batchnorm", "forever", "dirty", "large", "rank")
RATES = ("start", "divergence")
STOPS = ("save", "truncated", "sigterm", "hang", "resume", "changed")


class Trainer(abc.ABC):
    SETTINGS: ClassVar[Mapping[str, tuple[str, ...]]] = {}

    def __init__(self, task: Task, setting: str, folder: Path) -> None:
        self.task, self.setting, self.folder, self.saves = task, setting, folder, folder / CHECKPOINTS

    @abc.abstractmethod
    def fit(self) -> None:
        """Resume if the folder has a checkpoint, and train to the end."""

    def checkpoints(self) -> list[Any]:
        """Those that are on disk, oldest first."""
        return sorted(self.saves.glob("*"), key=lambda path: path.stat().st_mtime_ns)

    def best(self) -> Any:
        """After ``fit``, the checkpoint that the trainer holds best, or the latest if it has no such notion."""
        return self.checkpoints()[-1]

    @abc.abstractmethod
    def load(self, checkpoint: Any) -> None:
        """Put its weights in the task's model."""


class Plain(Trainer):
    def fit(self) -> None:
        task, path = self.task, self.saves / "latest.pt"
        self.saves.mkdir(exist_ok=True)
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

    def load(self, checkpoint: Path) -> None:
        self.task.model.load_state_dict(torch.load(checkpoint)[0])


class BrainTrainer(Trainer):
    """A subclass of either library's ``Brain``, with the task's model, optimizer, data and loss."""

    def train(self, recipe: Any, hparams: dict[str, Any], checkpointer: Any, counter: Any) -> None:
        task, self.checkpointer = self.task, checkpointer

        class Learner(recipe):
            def compute_forward(self, batch: Batch, stage: Any) -> Any:
                return self.modules.model(batch[0])

            def compute_objectives(self, predictions: Tensor, batch: Batch, stage: Any) -> Tensor:
                return task.loss(predictions, batch)

        run_opts = {"device": "cpu", "distributed_backend": "gloo", "noprogressbar": True}
        Learner({"model": task.model}, task.make_optimizer, hparams, run_opts, checkpointer).fit(
            counter,
            task.train,
            task.valid,
            train_loader_kwargs=task.loader_arguments(training=True),
            valid_loader_kwargs=task.loader_arguments(training=False),
        )

    def checkpoints(self) -> list[Any]:
        return self.checkpointer.find_checkpoints()[::-1]

    def best(self) -> Any:
        return self.checkpointer.find_checkpoint(min_key="loss")

    def load(self, checkpoint: Any) -> None:
        self.checkpointer.load_checkpoint(checkpoint)


class NewProject(BrainTrainer):
    """The hparams file and the Brain that ``brain-core new`` copies, with the task in place of their own."""

    def fit(self) -> None:
        from brain_core import start_experiment
        from brain_core.config.template import train

        scenario = self.task.scenario
        flags = ["--output_folder", str(self.folder), "--epochs", str(scenario.epochs), "--device", "cpu"]
        if scenario.hang_at:
            flags += ["--callbacks.0.timeout", str(WATCHDOG_TIMEOUT)]
        hparams = start_experiment([str(Path(train.__file__).with_name("hparams.yaml")), *flags])
        del hparams["model"], hparams["modules"], hparams["opt_class"]
        self.train(train.Regressor, hparams, hparams["checkpointer"], hparams["epoch_counter"])


class BrainCore(BrainTrainer):
    """A Brain with a Checkpointer, and nothing else."""

    def fit(self) -> None:
        from brain_core import Brain, Checkpointer

        self.train(Brain, {}, Checkpointer(self.saves), range(self.task.scenario.epochs))

    def best(self) -> Any:
        return self.checkpoints()[-1]


class SpeechBrain(BrainTrainer):
    """Its usual recipe, without which it saves nothing: after each validation, keep the best and the latest."""

    SETTINGS: ClassVar = {"skip": NANS, "skip, no limit": NANS, "more saves": (*STOPS, "validation")}

    def fit(self) -> None:
        from speechbrain import Brain
        from speechbrain.utils.checkpoints import Checkpointer
        from speechbrain.utils.epoch_loop import EpochCounter

        task = self.task
        keep = 2 if self.setting == "more saves" else 1

        class Recipe(Brain):
            def on_stage_end(self, stage: Any, stage_loss: float, epoch: Any = None) -> None:
                if stage.name == "VALID":
                    self.checkpointer.save_and_keep_only({"loss": stage_loss}, min_keys=["loss"], num_to_keep=keep)

        counter = EpochCounter(task.scenario.epochs)
        checkpointer = Checkpointer(self.saves, {"model": task.model, "counter": counter})
        options = {
            "skip": {"skip_nonfinite_grads": True},
            "skip, no limit": {"skip_nonfinite_grads": True, "nonfinite_patience": NEVER},
            "more saves": {"ckpt_interval_steps": SAVE_INTERVAL},
        }.get(self.setting, {})
        self.train(Recipe, {"sorting": "random" if task.scenario.random else "none", **options}, checkpointer, counter)


class Lightning(Trainer):
    SETTINGS: ClassVar = {
        "scaler": NANS,
        "anomaly": NANS,
        "rate finder": ("start",),
        "spikes": NANS + RATES,
        "early stop": NANS + RATES,
        "clip": RATES,
        "keep best": ("good",),
        "size finder": ("memory",),
        "more saves": STOPS,
    }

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
            case "clip":
                return {"callbacks": callbacks, "gradient_clip_val": CLIP}
        return {"callbacks": callbacks, "detect_anomaly": self.setting == "anomaly"}

    def fit(self) -> None:
        import lightning.pytorch as pl
        from lightning.pytorch.tuner import Tuner
        from torchdata.stateful_dataloader import StatefulDataLoader

        task, ranks = self.task, self.task.scenario.ranks
        loader_class = StatefulDataLoader if self.setting == "more saves" else DataLoader

        class Learner(pl.LightningModule):
            def __init__(self) -> None:
                super().__init__()
                self.model, self.lr, self.batch_size = task.model, task.scenario.rate, task.scenario.batch_size

            def train_dataloader(self) -> DataLoader[Any]:
                return loader_class(task.train, self.batch_size, shuffle=task.scenario.random)

            def val_dataloader(self) -> DataLoader[Any]:
                return DataLoader(task.valid, **task.loader_arguments(training=False))

            def training_step(self, batch: Batch) -> Tensor:
                return task.loss(self.model(batch[0]), batch)

            def validation_step(self, batch: Batch) -> None:
                self.log("loss", task.loss(self.model(batch[0]), batch), sync_dist=True)

            def configure_optimizers(self) -> torch.optim.Optimizer:
                return task.make_optimizer(self.parameters(), self.lr)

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
        if self.setting == "rate finder":  # Over the range that Rollback searches.
            Tuner(self.trainer).lr_find(self.learner, min_lr=task.scenario.rate / 1000, max_lr=task.scenario.rate)
        if self.setting == "size finder":  # Each trial is long enough to meet every example.
            Tuner(self.trainer).scale_batch_size(self.learner, init_val=4, steps_per_trial=len(task.train) // 4)
        self.trainer.fit(self.learner, ckpt_path=(self.checkpoints() or [None])[-1])

    def best(self) -> str:
        return self.trainer.checkpoint_callback.best_model_path

    def load(self, checkpoint: Path | str) -> None:
        self.learner.load_state_dict(torch.load(checkpoint)["state_dict"])


class Position:
    """Accelerate leaves it to the user to count steps."""

    steps = 0

    def state_dict(self) -> dict[str, int]:
        return {"steps": self.steps}

    def load_state_dict(self, state: dict[str, int]) -> None:
        self.steps = state["steps"]


class Accelerate(Trainer):
    SETTINGS: ClassVar = {"scaler": NANS, "clip": RATES, "size finder": ("memory",), "more saves": STOPS}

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
        from accelerate.utils import find_executable_batch_size

        model, size, position = self.task.model, self.task.scenario.batch_size, Position()
        self.accelerator.register_for_checkpointing(position)
        if self.setting != "size finder":
            self.loop(size, position)
            return
        first = copy.deepcopy(model.state_dict())

        @find_executable_batch_size(starting_batch_size=size)
        def afresh(batch_size: int) -> None:
            self.accelerator.free_memory()
            model.load_state_dict(first)
            position.steps = 0
            self.loop(batch_size, position)

        afresh()

    def loop(self, batch_size: int, position: Position) -> None:
        task, accelerator = self.task, self.accelerator
        loader = DataLoader(task.train, batch_size, shuffle=task.scenario.random)
        model, optimizer, loader = accelerator.prepare(task.model, task.make_optimizer(task.model.parameters()), loader)
        if saved := self.checkpoints():
            accelerator.load_state()
            accelerator.project_configuration.iteration = len(saved)
        interval = SAVE_INTERVAL if self.setting == "more saves" else len(loader)
        for epoch in range(position.steps // len(loader), task.scenario.epochs):
            loader.set_epoch(epoch)
            done = position.steps % len(loader)
            for batch in accelerator.skip_first_batches(loader, done) if done else loader:
                accelerator.backward(task.loss(model(batch[0]), batch))
                if self.setting == "clip":
                    accelerator.clip_grad_norm_(model.parameters(), CLIP)
                optimizer.step()
                optimizer.zero_grad()
                position.steps += 1
                if position.steps % interval == 0:
                    accelerator.save_state()

    def load(self, checkpoint: Path) -> None:
        self.accelerator.load_state(str(checkpoint))


TRAINERS: dict[str, type[Trainer]] = {
    "plain": Plain,
    "brain_core": BrainCore,
    "new_project": NewProject,
    "speechbrain": SpeechBrain,
    "lightning": Lightning,
    "accelerate": Accelerate,
}
