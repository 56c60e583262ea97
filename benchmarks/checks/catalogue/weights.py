"""Weights that no optimizer holds, or that no gradient reaches."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

from benchmarks.checks.catalogue import tasks
from benchmarks.checks.catalogue.registry import mistake
from benchmarks.checks.catalogue.tasks import (
    CLASSES,
    WIDTH,
    LanguageModel,
    Network,
    Supervised,
    classes,
    fit,
    mlp,
    token_loss,
)
from brain_core import Brain, Stage


@mistake("untrained_weight")
def layers_in_plain_list(settings: dict[str, Any], fixed: bool) -> Brain:
    """Layers are kept in a Python list, which ``parameters()`` does not search."""

    class Stack(Network):
        def __init__(self) -> None:
            super().__init__()
            layers = [nn.Linear(WIDTH, WIDTH) for _ in range(2)]
            self.layers = nn.ModuleList(layers) if fixed else layers

        def hidden(self, features: Tensor) -> Tensor:
            for layer in self.layers:
                features = features + layer(features).relu()
            return features

    return fit(Stack(), classes(), settings)


@mistake("untrained_weight")
def head_only_in_hparams(settings: dict[str, Any], fixed: bool) -> Brain:
    """The head is in hparams, and missing from ``modules``."""

    class Task(Supervised):
        def compute_forward(self, batch: Any, stage: Stage) -> Tensor:
            return self.hparams.head(self.modules.model(batch[0]))

    model = mlp(nn.ReLU(), outputs=WIDTH)
    head = nn.Linear(WIDTH, CLASSES)
    return fit({"model": model, "head": head} if fixed else model, classes(), settings, Task, head=head)


@mistake("untrained_weight")
def head_on_the_brain(settings: dict[str, Any], fixed: bool) -> Brain:
    """The head is an attribute of the Brain, as it would be of a ``LightningModule``."""

    class Task(Supervised):
        def __init__(self, *arguments: Any) -> None:
            super().__init__(*arguments)
            self.head = nn.Linear(WIDTH, CLASSES).to(self.device)
            if fixed:
                self.modules["head"] = self.head

        def compute_forward(self, batch: Any, stage: Stage) -> Tensor:
            return self.head(self.modules.model(batch[0]))

    return fit(mlp(nn.ReLU(), outputs=WIDTH), classes(), settings, Task)


@mistake("untrained_weight")
def head_replaced_after_optimizer(settings: dict[str, Any], fixed: bool) -> Brain:
    """A new head replaces the pretrained one after the optimizer was built."""

    class Task(Supervised):
        def on_fit_start(self) -> None:
            super().on_fit_start()
            self.modules.model.head = nn.Linear(WIDTH, CLASSES).to(self.device)
            if fixed:
                self.init_optimizers()

    return fit(Network(), classes(), settings, Task)


@mistake("cut_gradient")
def detached_branch(settings: dict[str, Any], fixed: bool) -> Brain:
    """A ``detach`` left over from plotting cuts the encoder off from the loss."""

    class Detached(Network):
        def hidden(self, features: Tensor) -> Tensor:
            return features if fixed else features.detach()

    return fit(Detached(), classes(), settings)


@mistake("cut_gradient")
def reentrant_checkpoint_on_frozen_input(settings: dict[str, Any], fixed: bool) -> Brain:
    """A reentrant checkpoint after a frozen embedding gives its layer no gradient."""

    class Checkpointed(LanguageModel):
        def context(self, x: Tensor) -> Tensor:
            return checkpoint(super().context, x, use_reentrant=not fixed)

    model = Checkpointed()
    model.embedding.requires_grad_(False)
    return fit(model, tasks.next_tokens(), settings, criterion=token_loss)


@mistake("constant_loss_term")
def penalty_through_item(settings: dict[str, Any], fixed: bool) -> Brain:
    """A penalty on the activations goes through ``item()`` before it is added."""

    def criterion(logits: Tensor, labels: Tensor) -> Tensor:
        penalty = logits.square().mean()
        return F.cross_entropy(logits, labels) + 0.1 * (penalty if fixed else penalty.item())

    return fit(mlp(), classes(), settings, criterion=criterion)


@mistake("constant_loss_term")
def penalty_in_new_tensor(settings: dict[str, Any], fixed: bool) -> Brain:
    """The weights' norms are gathered by ``torch.tensor``, which drops their graph."""

    class Task(Supervised):
        def compute_objectives(self, predictions: Tensor, batch: Any, stage: Stage) -> Tensor:
            norms = [weight.norm() for weight in self.modules.parameters()]
            penalty = (torch.stack(norms) if fixed else torch.tensor(norms)).sum()
            return F.cross_entropy(predictions, batch[1]) + 0.05 * penalty

    return fit(mlp(), classes(), settings, Task)
