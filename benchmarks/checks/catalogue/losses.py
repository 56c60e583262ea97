"""Losses that get the wrong shape or the wrong input, or that reduce in the wrong way."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from benchmarks.checks.catalogue import tasks
from benchmarks.checks.catalogue.registry import mistake
from benchmarks.checks.catalogue.tasks import CLASSES, VOCABULARY, LanguageModel, classes, fit, mlp
from brain_core import Brain


@mistake("broadcast_loss")
def mse_module_broadcasts(settings: dict[str, Any], fixed: bool) -> Brain:
    """``MSELoss`` compares predictions of [B, 1] with targets of [B]."""
    model = mlp(nn.Flatten(0), outputs=1) if fixed else mlp(outputs=1)
    return fit(model, tasks.values(), settings, criterion=nn.MSELoss())


@mistake("broadcast_loss")
def l1_function_broadcasts(settings: dict[str, Any], fixed: bool) -> Brain:
    """``l1_loss`` compares squeezed predictions of [B] with a column of targets."""

    def criterion(predictions: Tensor, targets: Tensor) -> Tensor:
        return F.l1_loss(predictions if fixed else predictions.squeeze(1), targets)

    return fit(mlp(outputs=1), [(x, y[None]) for x, y in tasks.values()], settings, criterion=criterion)


@mistake("broadcast_loss")
def hand_written_error_broadcasts(settings: dict[str, Any], fixed: bool) -> Brain:
    """A hand-written squared error subtracts targets of [B] from predictions of [B, 1]."""

    def criterion(predictions: Tensor, targets: Tensor) -> Tensor:
        return (((predictions.squeeze(1) if fixed else predictions) - targets) ** 2).mean()

    return fit(mlp(outputs=1), tasks.values(), settings, criterion=criterion)


@mistake("double_activation")
def softmax_module_before_cross_entropy(settings: dict[str, Any], fixed: bool) -> Brain:
    """The model ends in ``Softmax``, which ``CrossEntropyLoss`` applies again."""
    return fit(mlp() if fixed else mlp(nn.Softmax(dim=1)), classes(), settings, criterion=nn.CrossEntropyLoss())


@mistake("double_activation")
def softmax_over_tokens_before_cross_entropy(settings: dict[str, Any], fixed: bool) -> Brain:
    """A language model's probabilities are reshaped and given to ``cross_entropy``."""

    def criterion(logits: Tensor, targets: Tensor) -> Tensor:
        scores = logits if fixed else F.softmax(logits, dim=-1)
        return F.cross_entropy(scores.view(-1, VOCABULARY), targets.view(-1))

    return fit(LanguageModel(), tasks.next_tokens(), settings, criterion=criterion)


@mistake("double_activation")
def softmax_before_hand_written_loss(settings: dict[str, Any], fixed: bool) -> Brain:
    """The model ends in ``Softmax``, and a hand-written loss takes ``log_softmax`` of that."""

    def criterion(logits: Tensor, labels: Tensor) -> Tensor:
        return -(F.one_hot(labels, CLASSES) * logits.log_softmax(1)).sum(1).mean()

    return fit(mlp() if fixed else mlp(nn.Softmax(dim=1)), classes(), settings, criterion=criterion)


@mistake("double_activation")
def sigmoid_module_before_bce_with_logits(settings: dict[str, Any], fixed: bool) -> Brain:
    """The model ends in ``Sigmoid``, which ``BCEWithLogitsLoss`` applies again."""
    return fit(mlp() if fixed else mlp(nn.Sigmoid()), tasks.flags(), settings, criterion=nn.BCEWithLogitsLoss())


@mistake("double_activation")
def sigmoid_function_before_bce_with_logits(settings: dict[str, Any], fixed: bool) -> Brain:
    """Probabilities are squeezed and given to ``binary_cross_entropy_with_logits``."""

    def criterion(logits: Tensor, targets: Tensor) -> Tensor:
        scores = logits if fixed else torch.sigmoid(logits)
        return F.binary_cross_entropy_with_logits(scores.squeeze(1), targets[:, 0])

    return fit(mlp(outputs=1), tasks.flags(), settings, criterion=criterion)


@mistake("missing_log_softmax")
def nll_module_on_logits(settings: dict[str, Any], fixed: bool) -> Brain:
    """``NLLLoss`` gets logits."""
    return fit(mlp(nn.LogSoftmax(dim=1)) if fixed else mlp(), classes(), settings, criterion=nn.NLLLoss())


@mistake("missing_log_softmax")
def nll_function_on_token_logits(settings: dict[str, Any], fixed: bool) -> Brain:
    """``nll_loss`` gets a language model's transposed logits."""

    def criterion(logits: Tensor, targets: Tensor) -> Tensor:
        return F.nll_loss((logits.log_softmax(-1) if fixed else logits).transpose(1, 2), targets)

    return fit(LanguageModel(), tasks.next_tokens(), settings, criterion=criterion)


@mistake("summed_loss")
def sum_reduction(settings: dict[str, Any], fixed: bool) -> Brain:
    """The loss is a sum over the batch, and the Brain takes it for a mean."""
    return fit(mlp(), classes(), settings, criterion=nn.CrossEntropyLoss(reduction="mean" if fixed else "sum"))


@mistake("summed_loss")
def hand_written_sum(settings: dict[str, Any], fixed: bool) -> Brain:
    """A hand-written squared error is summed over the batch."""

    def criterion(predictions: Tensor, targets: Tensor) -> Tensor:
        errors = (predictions.squeeze(1) - targets).square()
        return errors.mean() if fixed else errors.sum()

    return fit(mlp(outputs=1), tasks.values(), settings, criterion=criterion)
