"""Mistakes in splitting, scaling, ordering and loading the data."""

import random
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import Dataset, IterableDataset, get_worker_info

from benchmarks.checks.catalogue import tasks
from benchmarks.checks.catalogue.registry import mistake
from benchmarks.checks.catalogue.tasks import CLASSES, FEATURES, HuggingFace, classes, fit, mlp
from brain_core import Brain


class Stream(IterableDataset):
    """Yields the examples in order: with ``sharded``, only the worker's share."""

    def __init__(self, examples: tasks.Pairs, sharded: bool) -> None:
        self.examples = examples
        self.sharded = sharded

    def __iter__(self) -> Iterator[tuple[Tensor, Tensor]]:
        worker = get_worker_info()
        return iter(self.examples[worker.id :: worker.num_workers] if worker and self.sharded else self.examples)


class Simulated(Dataset):
    """Draws a new example for each index, from the generator that it holds or else from NumPy's global one."""

    def __init__(self, generator: np.random.Generator | None) -> None:
        self.generator = generator

    def __len__(self) -> int:
        return tasks.TRAIN_SIZE

    def __getitem__(self, index: int) -> tuple[Tensor, Tensor]:
        x = torch.from_numpy((self.generator or np.random).standard_normal(FEATURES)).float()
        return x, x[:CLASSES].argmax()


@mistake("validation_overlap")
def validation_left_in_training(settings: dict[str, Any], fixed: bool) -> Brain:
    """The validation set is cut from the data, and all the data is trained on."""
    examples = classes()
    return fit(mlp(), examples[24:] if fixed else examples, settings, valid_set=examples[:24])


@mistake("validation_overlap")
def oversampled_before_split(settings: dict[str, Any], fixed: bool) -> Brain:
    """A class is oversampled before the split, so its copies land on both sides."""

    def oversample(examples: tasks.Pairs) -> tasks.Pairs:
        examples = examples + 2 * [example for example in examples if example[1] == 0]
        return random.sample(examples, len(examples))

    examples = classes(96) if fixed else oversample(classes(96))
    train_set = oversample(examples[24:]) if fixed else examples[24:]
    return fit(mlp(), train_set, settings, valid_set=examples[:24])


@mistake("validation_overlap")
def hf_texts_in_both_sets(settings: dict[str, Any], fixed: bool) -> Brain:
    """Half of the validation texts are training texts too, padded to other lengths."""
    texts = tasks.texts(ragged=True)
    train_set = texts[24:] if fixed else texts[12:-12]
    return fit(tasks.gpt2(), train_set, settings, HuggingFace, valid_set=texts[:24], collate=tasks.pad_texts)


@mistake("validation_scale")
def validation_pixels_not_divided(settings: dict[str, Any], fixed: bool) -> Brain:
    """Training pixels are divided by 255, and validation pixels are not."""
    images = [(255 * x.sigmoid(), label) for x, label in classes()]
    scaled = [(x / 255, label) for x, label in images]
    return fit(mlp(), scaled[24:], settings, valid_set=(scaled if fixed else images)[:24])


@mistake("validation_scale")
def validation_not_standardised(settings: dict[str, Any], fixed: bool) -> Brain:
    """Only the training transform standardises the inputs."""
    raw = [(0.45 + 0.22 * x, label) for x, label in classes()]
    standardised = [((x - 0.45) / 0.22, label) for x, label in raw]
    return fit(mlp(), standardised[24:], settings, valid_set=(standardised if fixed else raw)[:24])


@mistake("unshuffled_classes")
def sorted_classes_not_shuffled(settings: dict[str, Any], fixed: bool) -> Brain:
    """The examples come class by class, as from folders, and the loader does not shuffle."""
    examples = sorted(classes(tasks.TRAIN_SIZE), key=lambda example: int(example[1]))
    return fit(mlp(), examples, settings, valid_set=classes(24), loader={"shuffle": fixed})


@mistake("duplicate_workers")
def stream_not_sharded(settings: dict[str, Any], fixed: bool) -> Brain:
    """Each worker yields the whole of an ``IterableDataset``."""
    stream = Stream(classes(tasks.TRAIN_SIZE), sharded=fixed)
    return fit(mlp(), stream, settings, valid_set=classes(24), loader={"shuffle": False, "num_workers": 2})


@mistake("duplicate_workers")
def generator_copied_to_workers(settings: dict[str, Any], fixed: bool) -> Brain:
    """The data set holds a generator, so each worker's copy makes the same draws."""
    train_set = Simulated(None if fixed else np.random.default_rng(0))
    return fit(mlp(), train_set, settings, valid_set=classes(24), loader={"num_workers": 2})
