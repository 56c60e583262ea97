"""Results that depend on how the examples are batched: on their neighbours, their padding or their lengths."""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from benchmarks.checks.catalogue import tasks
from benchmarks.checks.catalogue.registry import mistake
from benchmarks.checks.catalogue.tasks import (
    LENGTH,
    PAD,
    WIDTH,
    HuggingFace,
    LanguageModel,
    Network,
    classes,
    fit,
    mlp,
    token_loss,
)
from brain_core import Brain, PaddedBatch, Stage


class PaddedTokens(Brain):
    """Predicts the next tokens of a ``PaddedBatch``."""

    def compute_forward(self, batch: PaddedBatch, stage: Stage) -> Tensor:
        return self.modules.model(batch.tokens.data)

    def compute_objectives(self, predictions: Tensor, batch: PaddedBatch, stage: Stage) -> Tensor:
        return self.hparams.criterion(predictions, batch.targets.data)


class CountedTokens(PaddedTokens):
    def batch_weight(self, batch: PaddedBatch) -> float:
        return int(batch.targets.abs_lengths.sum())


def fit_tokens(task: type[Brain], criterion: Any, settings: dict[str, Any], **hparams: Any) -> Brain:
    examples = [{"tokens": text[:-1], "targets": text[1:]} for text in tasks.texts(ragged=True)]
    return fit(LanguageModel(), examples, settings, task, collate=PaddedBatch, criterion=criterion, **hparams)


@mistake("mixed_examples")
def rnn_without_batch_first(settings: dict[str, Any], fixed: bool) -> Brain:
    """An RNN gets [B, T, F] without ``batch_first``, and so runs along the batch."""

    class Recurrent(Network):
        def __init__(self) -> None:
            super().__init__()
            self.rnn = nn.RNN(WIDTH, WIDTH, batch_first=fixed)

        def hidden(self, features: Tensor) -> Tensor:
            return self.rnn(features)[0][:, -1]

    return fit(Recurrent(), tasks.signals(), settings)


@mistake("mixed_examples")
def view_for_transpose(settings: dict[str, Any], fixed: bool) -> Brain:
    """Frames are brought to [T, B, F] by ``view``."""

    class TimeFirst(Network):
        def hidden(self, features: Tensor) -> Tensor:
            frames = features.transpose(0, 1) if fixed else features.view(LENGTH, -1, WIDTH)
            return frames.mean(0)

    return fit(TimeFirst(), tasks.signals(), settings)


@mistake("mixed_examples")
def attention_softmax_over_batch(settings: dict[str, Any], fixed: bool) -> Brain:
    """Attention pooling normalises its scores over the batch, and not over time."""

    class Attentive(Network):
        def __init__(self) -> None:
            super().__init__()
            self.score = nn.Linear(WIDTH, 1, bias=False)

        def hidden(self, features: Tensor) -> Tensor:
            return (F.softmax(self.score(features), dim=1 if fixed else 0) * features).sum(1)

    return fit(Attentive(), tasks.signals(), settings)


@mistake("missing_log_softmax")
def log_softmax_module_over_batch(settings: dict[str, Any], fixed: bool) -> Brain:
    """The last layer is ``LogSoftmax(dim=0)``."""
    return fit(mlp(nn.LogSoftmax(dim=1 if fixed else 0)), classes(), settings, criterion=nn.NLLLoss())


@mistake("padding_counts")
def padding_among_targets(settings: dict[str, Any], fixed: bool) -> Brain:
    """The cross-entropy of a ``PaddedBatch`` lacks ``ignore_index``."""
    return fit_tokens(CountedTokens, partial(token_loss, ignore_index=PAD) if fixed else token_loss, settings)


@mistake("padding_counts")
def pooling_over_padding(settings: dict[str, Any], fixed: bool) -> Brain:
    """The frames of a ``PaddedBatch`` are averaged with their padding."""

    class Task(Brain):
        def compute_forward(self, batch: PaddedBatch, stage: Stage) -> Tensor:
            scores = self.modules.model(batch.frames.data)
            if not fixed:
                return scores.mean(1)
            lengths = batch.frames.abs_lengths[:, None]
            mask = torch.arange(scores.shape[1], device=scores.device) < lengths
            return (scores * mask[..., None]).sum(1) / lengths

        def compute_objectives(self, predictions: Tensor, batch: PaddedBatch, stage: Stage) -> Tensor:
            return F.cross_entropy(predictions, batch.label)

    examples = [{"frames": x[: torch.randint(3, LENGTH + 1, ())], "label": int(y)} for x, y in tasks.signals()]
    return fit(mlp(), examples, settings, Task, collate=PaddedBatch)


@mistake("padding_counts")
def hf_padding_among_labels(settings: dict[str, Any], fixed: bool) -> Brain:
    """The labels copy ``input_ids`` with their padding, which is not set to -100."""

    def collate(rows: list[Tensor]) -> dict[str, Tensor]:
        batch = tasks.pad_texts(rows)
        return batch if fixed else {**batch, "labels": batch["input_ids"].clone()}

    return fit(tasks.gpt2(), tasks.texts(ragged=True), settings, HuggingFace, collate=collate)


@mistake("wrong_batch_weight")
def token_mean_weighted_by_examples(settings: dict[str, Any], fixed: bool) -> Brain:
    """The cross-entropy is a mean over tokens, and accumulation weighs the batches by their examples."""
    criterion = partial(token_loss, ignore_index=PAD)
    return fit_tokens(CountedTokens if fixed else PaddedTokens, criterion, settings, grad_accumulation_factor=2)


@mistake("wrong_batch_weight")
def masked_mean_weighted_by_examples(settings: dict[str, Any], fixed: bool) -> Brain:
    """A hand-written loss divides by the mask's sum, which ``batch_weight`` does not count."""

    def criterion(logits: Tensor, targets: Tensor) -> Tensor:
        mask = targets != PAD
        return -(logits.log_softmax(-1).gather(-1, targets[..., None]).squeeze(-1) * mask).sum() / mask.sum()

    return fit_tokens(CountedTokens if fixed else PaddedTokens, criterion, settings, grad_accumulation_factor=2)


@mistake("wrong_batch_weight")
def hf_labels_made_in_forward(settings: dict[str, Any], fixed: bool) -> Brain:
    """The labels are made in ``compute_forward``, too late for the default count of tokens."""

    class Task(HuggingFace):
        def batch_weight(self, batch: Any) -> float:
            return int(batch["attention_mask"][:, 1:].sum()) if fixed else super().batch_weight(batch)

        def compute_forward(self, batch: Any, stage: Stage) -> Any:
            labels = batch["input_ids"].masked_fill(batch["attention_mask"] == 0, -100)
            return self.modules.model(**batch, labels=labels)

    def collate(rows: list[Tensor]) -> dict[str, Tensor]:
        return {name: field for name, field in tasks.pad_texts(rows).items() if name != "labels"}

    return fit(tasks.gpt2(), tasks.texts(ragged=True), settings, Task, collate=collate, grad_accumulation_factor=2)
