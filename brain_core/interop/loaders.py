"""SpeechBrain's data sets and loaders: its padding, its order of examples, and its way to a saved position."""

from __future__ import annotations

import os
import types
from collections.abc import Iterator
from typing import Any

import torch
from torch.utils.data import IterableDataset

from brain_core.data import making
from brain_core.data.feed import Feed
from brain_core.data.loader import splits_over_ranks
from brain_core.distributed.mesh import Mesh
from brain_core.extras import imported
from brain_core.interop import is_from_speechbrain
from brain_core.logs import logger
from brain_core.stage import Stage
from brain_core.torch_private import has_started_workers

_DEFAULT_SEED = 563375142


def make_loader(dataset: Any, stage: Stage, arguments: dict[str, Any], hparams: Any, mesh: Mesh) -> Any:
    """Build this rank's loader, for a data set of SpeechBrain's or any other."""
    ddp_training = stage == Stage.TRAIN and mesh.data_ranks > 1
    return making.make_loader(dataset, stage, _arguments(dataset, arguments, hparams, ddp_training=ddp_training), mesh)


def _arguments(dataset: Any, arguments: dict[str, Any], hparams: Any, *, ddp_training: bool) -> dict[str, Any]:
    """Give a ``DynamicItemDataset`` the batches that SpeechBrain's Brain would, so that a run can move in mid-epoch."""
    random_sorting = getattr(hparams, "sorting", "random") == "random"
    batch_sampler = arguments.get("batch_sampler")
    unordered = arguments.get("sampler") is None and batch_sampler is None
    if not is_from_speechbrain(dataset, "DynamicItemDataset"):
        relies_on_ddp = ddp_training and random_sorting and unordered and "shuffle" not in arguments
        if relies_on_ddp and imported("speechbrain.core", "Brain") and not isinstance(dataset, IterableDataset):
            logger.warning(
                "SpeechBrain would shuffle this training set under DDP, and this Brain does not. "
                "Put shuffle in train_loader_kwargs to say which you want."
            )
        return arguments

    arguments = {"collate_fn": imported("speechbrain.dataio.batch", "PaddedBatch"), **arguments}
    if ddp_training and unordered:
        return {**arguments, "shuffle": None, "sampler": _Shuffled(range(len(dataset)), 0) if random_sorting else None}
    if ddp_training and random_sorting and batch_sampler is not None:
        if hasattr(batch_sampler, "__len__") and not splits_over_ranks(types.SimpleNamespace(sampler=batch_sampler)):
            return {**arguments, "batch_sampler": _Shuffled(batch_sampler, 0)}
    elif unordered and arguments.get("shuffle") and arguments.get("generator") is None:
        seed = int(os.environ.get("SB_GLOBAL_SEED", _DEFAULT_SEED))
        return {**arguments, "shuffle": None, "sampler": _Shuffled(range(len(dataset)), seed)}
    return arguments


def is_looped(loader: Any) -> bool:
    """Whether this is SpeechBrain's ``LoopedLoader``, which is no ``DataLoader``."""
    return is_from_speechbrain(loader, "LoopedLoader")


class SeekingFeed(Feed):
    """A feed that also knows how SpeechBrain's loaders go to a saved position.

    It overrules the loader's own load hook, which takes a checkpoint from a validation for one from the end
    of the training stage, and would pass over the whole of the next epoch.
    """

    @property
    def resumes_exactly(self) -> bool:
        return super().resumes_exactly or _is_seekable(self.loader)

    def _seek(self, taken: int) -> bool:
        loader = self.loader
        if _is_seekable(loader):
            loader._speechbrain_recovery_skip_to = taken or None
            return True
        if not is_looped(loader) or (taken and not loader.total_steps):
            return False
        loader.step = taken
        if loader.iterator is None and loader.total_steps and _is_seekable(loader.loader):
            loader.loader._speechbrain_recovery_skip_to = loader.total_steps % len(loader.loader) or None
        return True


def _is_seekable(loader: Any) -> bool:
    """Whether this is a ``SaveableDataLoader`` that can pass over batches without loading them."""
    saveable = is_from_speechbrain(loader, "SaveableDataLoader") and not isinstance(loader.dataset, IterableDataset)
    return saveable and not has_started_workers(loader)  # Theirs is an old iterator, and only a new one skips.


class _Shuffled:
    """A sampler's items, in an order that depends only on the seed and the epoch."""

    def __init__(self, sampler: Any, seed: int) -> None:
        self.sampler = sampler
        self.seed = seed
        self.epoch = 0

    def set_epoch(self, epoch: int) -> None:
        self.epoch = epoch

    def __iter__(self) -> Iterator[Any]:
        items = list(self.sampler)
        order = torch.randperm(len(items), generator=torch.Generator().manual_seed(self.seed + self.epoch))
        return (items[index] for index in order.tolist())

    def __len__(self) -> int:
        return len(self.sampler)
