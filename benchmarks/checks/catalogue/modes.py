"""Mistakes with training and eval mode, running statistics and seeds."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from benchmarks.checks.catalogue.registry import mistake
from benchmarks.checks.catalogue.tasks import WIDTH, Network, Supervised, classes, fit, mlp
from brain_core import Brain, Stage, seed_everything


@mistake("validation_dropout")
def functional_dropout_always_on(settings: dict[str, Any], fixed: bool) -> Brain:
    """``F.dropout`` is called without ``training``, which defaults to true."""

    class Dropping(Network):
        def hidden(self, features: Tensor) -> Tensor:
            return F.dropout(features, 0.3, training=self.training) if fixed else F.dropout(features, 0.3)

    return fit(Dropping(), classes(), settings)


@mistake("validation_dropout")
def dropout_module_built_in_forward(settings: dict[str, Any], fixed: bool) -> Brain:
    """A new ``Dropout`` is built in each forward pass, so ``eval()`` never reaches it."""

    class Dropping(Network):
        def hidden(self, features: Tensor) -> Tensor:
            return (self.dropout if fixed else nn.Dropout(0.3))(features)

    model = Dropping()
    if fixed:
        model.dropout = nn.Dropout(0.3)
    return fit(model, classes(), settings)


@mistake("batch_norm_momentum")
def keras_momentum(settings: dict[str, Any], fixed: bool) -> Brain:
    """``BatchNorm1d`` gets Keras's momentum of 0.99, which here keeps only the last batch."""
    return fit(mlp().insert(2, nn.BatchNorm1d(WIDTH, momentum=0.01 if fixed else 0.99)), classes(), settings)


@mistake("batch_norm_momentum")
def keras_momentum_in_function(settings: dict[str, Any], fixed: bool) -> Brain:
    """``F.batch_norm`` gets a decay of 0.9 as its momentum."""

    class Normalised(Network):
        def __init__(self) -> None:
            super().__init__()
            self.register_buffer("mean", torch.zeros(WIDTH))
            self.register_buffer("variance", torch.ones(WIDTH))

        def hidden(self, features: Tensor) -> Tensor:
            momentum = 0.1 if fixed else 0.9
            return F.batch_norm(features, self.mean, self.variance, training=self.training, momentum=momentum)

    return fit(Normalised(), classes(), settings)


@mistake("seed_in_loop")
def seed_before_each_batch(settings: dict[str, Any], fixed: bool) -> Brain:
    """The seed is set before each batch, so dropout always draws the same mask."""

    class Task(Supervised):
        def on_fit_batch_start(self, batch: Any, should_step: bool) -> None:
            if not fixed:
                torch.manual_seed(42)

    return fit(mlp().insert(2, nn.Dropout(0.3)), classes(), settings, Task)


@mistake("seed_in_loop")
def seed_before_each_epoch(settings: dict[str, Any], fixed: bool) -> Brain:
    """Each epoch starts from the same seed, and so repeats the last one's draws."""

    class Task(Supervised):
        def on_stage_start(self, stage: Stage, epoch: Any = None) -> None:
            if stage == Stage.TRAIN:
                seed_everything(42 + epoch if fixed else 42)

    return fit(mlp().insert(2, nn.Dropout(0.3)), classes(), settings, Task, epochs=3)
