"""Mistakes in how the data is split, prepared, ordered and loaded."""

from __future__ import annotations

import collections
import itertools
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from brain_core.checks.check import Check, Seen
from brain_core.checks.sample import Field, Sample, field_name, fingerprints, size_of
from brain_core.data.loader import datasets_of, innermost
from brain_core.interception import methods_naming, users_methods
from brain_core.rng import GENERATORS
from brain_core.trees import Address

_LABELS = frozenset({"y", "label", "labels", "target", "targets", "class", "class_id"})
_RESEEDING = frozenset({"seed", "manual_seed", "default_rng", "RandomState", "Random", "Generator"})
_LEAKED_SHARE = 0.05
_SHORTEST_RUN = 8
_OTHER_SCALE = 3.0
_FEWEST_VALUES = 32
_MEASURED_BATCHES = 8
_MEASURED_ROWS = 32


class _Scale(NamedTuple):
    """A batch's mean and standard deviation, and the range of its examples' means and of their deviations."""

    mean: float
    spread: float
    lowest: float
    highest: float
    narrow: float
    typical: float


class ValidationOverlap(Check):
    """Short texts repeat by chance, but then as often within the two sets as between them."""

    name = "validation_overlap"
    cost = "Validation rewards memorising, so its scores are too good, and early stopping comes too late."
    fix = "Split the data once, after removing duplicates and before any oversampling."

    def on_validation_sample(self, training: Sample, validation: Sample) -> Seen:
        batches = self.context.loop.run.plan.batches or len(training.batches)
        ours, theirs = (
            collections.Counter(each for batch in sample.batches for each in fingerprints(batch))
            for sample in (training, validation)
        )
        shared = ours.keys() & theirs.keys()
        if len(shared) < 3 or batches == 1:  # A graph is one batch, of which masks choose the parts.
            return None
        # The chance that two examples are equal: one from each set, and both from one.
        chance_across = sum(ours[each] * theirs[each] for each in shared) / (ours.total() * theirs.total())
        chance_within = (_pairs(ours.values()) + _pairs(theirs.values()) + 1) / _pairs([ours.total(), theirs.total()])
        is_one_batch_repeated = len(ours) <= max(map(size_of, training.batches))
        is_no_accident = chance_across > 4 * chance_within or (_is_continuous(training) and not is_one_batch_repeated)
        leaked_share = len(shared) / len(theirs) * batches / len(training.batches)
        if not is_no_accident or leaked_share < _LEAKED_SHARE:
            return None
        return (
            f"Of the first {theirs.total()} validation examples, {sum(theirs[each] for each in shared)} are also in a "
            f"sample of {ours.total()} training examples."
        )


class ValidationScale(Check):
    """Batches differ among themselves, so every validation batch must be far from every training one."""

    name = "validation_scale"
    cost = "The validation scores say little about the model."
    fix = "Normalise both sets in the same way, with the statistics of the training set."

    def on_validation_sample(self, training: Sample, validation: Sample) -> Seen:
        for address in training.addresses():
            columns = [sample.column(address) for sample in (training, validation)]
            if not _are_apart(*(_scales(column[:1]) for column in columns)):  # One pair settles it for most runs.
                continue
            ours, theirs = (
                _scales(column[:: len(column) // _MEASURED_BATCHES + 1] + column[-1:]) for column in columns
            )
            if len(columns[0]) > 1 and _are_apart(ours, theirs):
                return (
                    f"{field_name(address)} has a mean of {ours[0].mean:.3g} and a spread of {ours[0].spread:.3g} in "
                    f"training, but {theirs[0].mean:.3g} and {theirs[0].spread:.3g} in validation."
                )
        return None


class UnshuffledClasses(Check):
    """Batches of one class each may be on purpose, but then a class comes back after others."""

    name = "unshuffled_classes"
    cost = "The model forgets each class while it learns the next, and ends each epoch biased to the last."
    fix = 'Pass train_loader_kwargs={"shuffle": True}, or shuffle the stream.'

    def on_training_sample(self, training: Sample) -> Seen:
        for address in _label_addresses(training):
            column = training.column(address)
            labels = np.concatenate([field.rows for field in column]).ravel()
            if np.count_nonzero(np.diff(labels)) * _SHORTEST_RUN > len(labels):
                continue
            classes, counts = np.unique(labels, return_counts=True)
            is_in_runs = np.count_nonzero(np.diff(labels)) == len(classes) - 1
            if (
                is_in_runs
                and len(classes) > 1
                and np.sort(counts)[len(counts) // 2 - 1] >= max(_SHORTEST_RUN, len(column[0].rows))
            ):
                return f"The training examples come class by class, by {field_name(address)}."
        return None


class DuplicateWorkers(Check):
    """Overfitting one batch repeats it too, but then no other follows."""

    name = "duplicate_workers"
    cost = "The workers repeat each other, so an epoch holds far less variety than it seems to."
    fix = (
        "Have a stream yield only the part for its torch.utils.data.get_worker_info(). Draw from the global "
        "generators, which are seeded for each worker."
    )

    def on_start(self) -> Seen:
        loader = self._loader()
        if getattr(loader, "num_workers", 0) < 2 or getattr(loader, "worker_init_fn", None):
            return None
        for dataset in datasets_of(loader):
            if methods_naming(dataset, ("get_worker_info", "__getstate__")):
                continue
            readers = [each for each in users_methods(dataset) if each.__name__ in ("__getitem__", "__iter__")]
            names = {name for each in readers for name in each.__code__.co_names}
            for name, value in getattr(dataset, "__dict__", {}).items():
                if isinstance(value, GENERATORS) and name in names and names.isdisjoint(_RESEEDING):
                    return f"Each worker draws the same numbers from its copy of {type(dataset).__name__}.{name}."
        return None

    def on_training_sample(self, training: Sample) -> Seen:
        workers = getattr(self._loader(), "num_workers", 0)
        if workers < 2 or len(training.batches) < 2:
            return None
        first, second, *rest = (fingerprints(batch) for batch in training.batches[: workers + 1])
        moves_on = rest[-1] != first if len(rest) + 1 == workers else self.context.options.debug
        if first == second and moves_on and (len(set(first)) > 1 or len(first) == 1):
            return f"The {workers} loader workers each yield the same batches."
        return None

    def _loader(self) -> object:
        feed = self.context.loop.run.feed
        return feed and innermost(feed.loader)


def _is_continuous(sample: Sample) -> bool:
    """Whether the first batch has real-valued inputs, which are never the same by chance."""
    tables = (field.rows for field in sample.batches[0].values() if field.ndim > 1 and field.rows.dtype.kind == "f")
    return any(len(np.unique(rows)) > max(rows.size / 2, 2 * len(rows)) for rows in tables)


def _pairs(counts: Iterable[int]) -> int:
    return sum(count * (count - 1) // 2 for count in counts)


def _scales(column: list[Field]) -> list[_Scale]:
    """Those of the batches that have enough real values. Zeros may be padding, and are left out."""
    scales = []
    for whole, ndim in column:
        rows = whole[:_MEASURED_ROWS]
        if ndim < 2 or rows.size < _FEWEST_VALUES or rows.dtype.kind not in "fu":
            continue
        counts = (rows != 0) & np.isfinite(rows)
        values = rows[counts].astype(float)
        if len(values) >= _FEWEST_VALUES and (spread := values.std()):
            means = rows.sum(1, dtype=float, where=counts) / np.maximum(counts.sum(1), 1)
            deviations = np.sort(np.abs(rows - values.mean()).sum(1, where=counts) / np.maximum(counts.sum(1), 1))
            narrow, typical = deviations[[len(rows) // 8, len(rows) // 2]]
            scales.append(_Scale(values.mean(), spread, means.min(), means.max(), narrow, typical))
    return scales


def _are_apart(ours: list[_Scale], theirs: list[_Scale]) -> bool:
    """Whether the second batches are all much wider than the first, all much narrower, or all far to one side."""
    for low, high in itertools.permutations([ours, theirs]) if ours and theirs else ():
        is_wider = min(each.spread for each in high) > _OTHER_SCALE * max(each.spread for each in low)
        # Augmentation may draw each example's scale from a range that covers the other set's.
        is_wider &= min(each.narrow for each in high) > 2 * min(each.typical for each in low)
        gap = min(each.lowest for each in high) - max(each.highest for each in low)
        if is_wider or gap > _OTHER_SCALE * max(each.spread for each in ours):
            return True
    return False


def _label_addresses(sample: Sample) -> list[Address]:
    """The fields with one number for each example that are named like labels, or that end a pair."""
    addresses = sample.addresses()
    named = [each for each in addresses if each and (each[-1] in _LABELS or addresses == [(0,), each])]
    return [each for each in named if sample.batches[0][each].rows.shape[1] == 1]
