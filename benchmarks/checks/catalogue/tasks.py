"""Tiny tasks without a mistake. Each program takes one and changes a few lines."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.nn.utils.rnn import pad_sequence

from brain_core import Brain, Stage

FEATURES = 8
WIDTH = 16
CLASSES = 4
VOCABULARY = 32
LENGTH = 12
PAD = 0
BATCH_SIZE = 8
EPOCH_BATCHES = 12
TRAIN_SIZE = EPOCH_BATCHES * BATCH_SIZE
SIZE = TRAIN_SIZE + 3 * BATCH_SIZE
ADAM = partial(torch.optim.Adam, lr=3e-3)

Pairs = list[tuple[Tensor, Tensor]]


class Supervised(Brain):
    """Trains ``modules.model`` on pairs of inputs and targets, with ``hparams.criterion``."""

    def compute_forward(self, batch: Any, stage: Stage) -> Any:
        return self.modules.model(batch[0])

    def compute_objectives(self, predictions: Any, batch: Any, stage: Stage) -> Tensor:
        return self.hparams.criterion(predictions, batch[1])


class HuggingFace(Brain):
    """Trains a model of ``transformers`` on the loss that the model computes."""

    def compute_forward(self, batch: Any, stage: Stage) -> Any:
        return self.modules.model(**batch)

    def compute_objectives(self, predictions: Any, batch: Any, stage: Stage) -> Tensor:
        return predictions.loss


def fit(
    model: nn.Module | dict[str, nn.Module],
    examples: Any,
    settings: dict[str, Any],
    task: type[Brain] = Supervised,
    *,
    optimizer: Any = ADAM,
    epochs: int = 2,
    valid_set: Any = None,
    collate: Callable[..., Any] | None = None,
    loader: dict[str, Any] | None = None,
    **hparams: Any,
) -> Brain:
    """Fit a Brain of the class ``task``. Without a ``valid_set``, the last examples are held out as one.

    ``loader`` overrides the training loader's arguments, and any other keyword goes into the Brain's hparams.
    """
    if valid_set is None:
        valid_set = examples[TRAIN_SIZE:]
        examples = examples[:TRAIN_SIZE]
    if issubclass(task, Supervised):
        hparams.setdefault("criterion", F.cross_entropy)
    modules = model if isinstance(model, dict) else {"model": model}
    brain = task(modules, optimizer, {"noprogressbar": True, **hparams, **settings})
    valid_loader = {"batch_size": BATCH_SIZE, "collate_fn": collate}
    train_loader = {**valid_loader, "shuffle": True, **(loader or {})}
    brain.fit(range(epochs), examples, valid_set, train_loader_kwargs=train_loader, valid_loader_kwargs=valid_loader)
    return brain


# Data


def classes(size: int = SIZE) -> Pairs:
    return [(x, x[:CLASSES].argmax()) for x in torch.randn(size, FEATURES)]


def values() -> Pairs:
    return [(x, x[:3].sum()) for x in torch.randn(SIZE, FEATURES)]


def flags() -> Pairs:
    """Several independent binary labels for each example."""
    return [(x, (x[:CLASSES] > 0).float()) for x in torch.randn(SIZE, FEATURES)]


def signals() -> Pairs:
    """Sequences of frames, all of one length, with a class each."""
    return [(x + torch.randn(LENGTH, FEATURES), label) for x, label in classes()]


def texts(ragged: bool = False) -> list[Tensor]:
    """Random walks through the vocabulary. A token hints at the next, and never equals it or ``PAD``."""
    walks = torch.randint(VOCABULARY, (SIZE, 1)) + torch.randint(1, 7, (SIZE, LENGTH)).cumsum(1)
    tokens = walks % (VOCABULARY - 1) + 1
    return [text[: torch.randint(5, LENGTH + 1, ())] if ragged else text for text in tokens]


def next_tokens() -> Pairs:
    return [(text[:-1], text[1:]) for text in texts()]


def pad_texts(rows: list[Tensor]) -> dict[str, Tensor]:
    """Collate as Hugging Face's collator for causal models does: the labels copy the inputs, less the padding."""
    tokens = pad_sequence(rows, batch_first=True, padding_value=PAD)
    labels = tokens.masked_fill(tokens == PAD, -100)
    return {"input_ids": tokens, "attention_mask": (tokens != PAD).long(), "labels": labels}


# Models and losses


def mlp(*after: nn.Module, outputs: int = CLASSES) -> nn.Sequential:
    return nn.Sequential(nn.Linear(FEATURES, WIDTH), nn.ReLU(), nn.Linear(WIDTH, outputs), *after)


class Network(nn.Module):
    """A hidden layer and a head. Programs override ``hidden``."""

    def __init__(self) -> None:
        super().__init__()
        self.encoder = nn.Linear(FEATURES, WIDTH)
        self.head = nn.Linear(WIDTH, CLASSES)

    def hidden(self, features: Tensor) -> Tensor:
        return features

    def forward(self, x: Tensor) -> Tensor:
        return self.head(self.hidden(self.encoder(x).relu()))


class LanguageModel(nn.Module):
    """Embeds tokens, passes them through ``context``, and scores the vocabulary. By default it is causal."""

    def __init__(self, layer: nn.Module | None = None, width: int = WIDTH) -> None:
        super().__init__()
        self.embedding = nn.Embedding(VOCABULARY, WIDTH)
        self.layer = nn.Linear(WIDTH, WIDTH) if layer is None else layer
        self.head = nn.Linear(width, VOCABULARY)

    def context(self, x: Tensor) -> Tensor:
        return x + self.layer(x).tanh().cumsum(1) / LENGTH

    def forward(self, tokens: Tensor) -> Tensor:
        return self.head(self.context(self.embedding(tokens)))


def token_loss(logits: Tensor, targets: Tensor, ignore_index: int = -100) -> Tensor:
    return F.cross_entropy(logits.flatten(0, 1), targets.flatten(), ignore_index=ignore_index)


SPECIAL_TOKENS = {"vocab_size": VOCABULARY, "pad_token_id": PAD, "bos_token_id": 1, "eos_token_id": 2}
ONE_LAYER = {"hidden_size": WIDTH, "intermediate_size": WIDTH, "num_hidden_layers": 1, "num_attention_heads": 2}


def gpt2() -> nn.Module:
    from transformers import GPT2Config, GPT2LMHeadModel

    return GPT2LMHeadModel(GPT2Config(n_embd=WIDTH, n_layer=1, n_head=2, use_cache=False, **SPECIAL_TOKENS))
