"""Settings and hooks under names that the Brain never looks for."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from benchmarks.checks.catalogue.registry import mistake
from benchmarks.checks.catalogue.tasks import Supervised, classes, fit, mlp
from brain_core import Brain, Stage


def fit_with(key: str, value: Any, settings: dict[str, Any]) -> Brain:
    return fit(mlp(), classes(), {key: value, **settings})


@mistake("misspelt_key")
def key_with_typo(settings: dict[str, Any], fixed: bool) -> Brain:
    """A letter is missing from ``grad_accumulation_factor``."""
    return fit_with("grad_accumulation_factor" if fixed else "grad_acumulation_factor", 2, settings)


@mistake("misspelt_key")
def lightning_key(settings: dict[str, Any], fixed: bool) -> Brain:
    """The steps between validations are under Lightning's name for them."""
    return fit_with("valid_interval_steps" if fixed else "val_check_interval", 5, settings)


@mistake("misspelt_key")
def trainer_key(settings: dict[str, Any], fixed: bool) -> Brain:
    """Accumulation is under the Hugging Face Trainer's name for it."""
    return fit_with("grad_accumulation_factor" if fixed else "gradient_accumulation_steps", 2, settings)


@mistake("misspelt_hook")
def hook_with_typo(settings: dict[str, Any], fixed: bool) -> Brain:
    """``init_optimizers`` is written in the singular, so the default optimizer is used."""

    class Task(Supervised):
        if fixed:

            def init_optimizers(self) -> None:
                self.optimizer = torch.optim.SGD(self.modules.parameters(), lr=0.1)
        else:

            def init_optimizer(self) -> None:
                self.optimizer = torch.optim.SGD(self.modules.parameters(), lr=0.1)

    return fit(mlp(), classes(), settings, Task)


@mistake("misspelt_hook")
def lightning_hook(settings: dict[str, Any], fixed: bool) -> Brain:
    """The rate is lowered in Lightning's ``on_train_epoch_end``, which nothing calls."""

    class Task(Supervised):
        if fixed:

            def on_stage_end(self, stage: Stage, stage_loss: float, epoch: Any = None) -> None:
                if stage == Stage.TRAIN:
                    self.optimizer.param_groups[0]["lr"] *= 0.8
        else:

            def on_train_epoch_end(self) -> None:
                self.optimizer.param_groups[0]["lr"] *= 0.8

    return fit(mlp(), classes(), settings, Task)


@mistake("misspelt_hook")
def trainer_hook(settings: dict[str, Any], fixed: bool) -> Brain:
    """Label smoothing is added in the Trainer's ``compute_loss``, which nothing calls."""

    class Task(Supervised):
        if fixed:

            def compute_objectives(self, predictions: Tensor, batch: Any, stage: Stage) -> Tensor:
                return F.cross_entropy(predictions, batch[1], label_smoothing=0.1)
        else:

            def compute_loss(self, model: nn.Module, inputs: Any) -> Tensor:
                return F.cross_entropy(model(inputs[0]), inputs[1], label_smoothing=0.1)

    return fit(mlp(), classes(), settings, Task)
