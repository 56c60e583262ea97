"""From what ``fit`` and ``evaluate`` are given to a loader."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from torch.utils.data import DataLoader

from brain_core.data.coverage import check_coverage, unpadded, without_padding
from brain_core.data.fingerprint import differing_parts, fingerprint
from brain_core.data.lengths import checked_length
from brain_core.data.loader import ResumableLoader, build_loader, parts_of, samplers_of
from brain_core.data.looped import LoopedLoader
from brain_core.data.overlap import refuse_shared_data_set
from brain_core.distributed.collectives import gather_from_ranks
from brain_core.distributed.mesh import Mesh
from brain_core.logs import logger
from brain_core.stage import Stage


def is_loader(data: Any) -> bool:
    """Whether the data needs no loader to be made for it."""
    return isinstance(data, DataLoader | LoopedLoader)


def ready_loader(data: Any, stage: Stage, arguments: Mapping[str, Any] | None, mesh: Mesh) -> Any:
    """The loader to use for data that is one already."""
    if arguments:
        logger.warning(f"The {stage.name} data is a loader already, so {', '.join(arguments)} is not applied to it.")
    return data if stage is Stage.TRAIN else without_padding(data)


def check_loader(loader: Any, stage: Stage, mesh: Mesh) -> None:
    """Refuse a loader that is empty, would hang the ranks, or would not count each example once."""
    checked_length(loader, stage, mesh)
    if mesh.ranks_per_batch > 1:
        _check_neighbours(loader, stage, mesh)
    if mesh.splits(stage):
        refuse_shared_data_set(loader, stage, mesh)
    if stage is not Stage.TRAIN:
        check_coverage(loader, stage, mesh)


def _check_neighbours(loader: Any, stage: Stage, mesh: Mesh) -> None:
    places = {getattr(sampler, "rank", mesh.data_rank) for sampler in samplers_of(loader)}
    parts = set(parts_of(loader))
    fits = parts <= {1, None} or (parts, places) == ({mesh.data_ranks}, {mesh.data_rank})
    if not all(gather_from_ranks(fits)):
        raise ValueError(
            f"The {stage.name} loader splits its data over the ranks, but among {mesh.ranks_per_batch} tensor-parallel "
            "neighbours all must see the same batch. Pass the data set instead, or give its DistributedSampler "
            f"num_replicas={mesh.data_ranks} and rank=rank // {mesh.ranks_per_batch}."
        )


def make_loader(dataset: Any, stage: Stage, arguments: Mapping[str, Any], mesh: Mesh) -> Any:
    """Build this rank's loader. ``arguments`` are DataLoader's, and ``looped_nominal_epoch``."""
    settings = dict(arguments)
    nominal_epoch = settings.pop("looped_nominal_epoch", None)
    if stage != Stage.TRAIN:
        if settings.pop("drop_last", False):
            logger.info(f"drop_last is not applied to the {stage.name} data, so that no example is left out.")
        if "sampler" in settings:
            settings["sampler"] = unpadded(settings["sampler"])
    loader = build_loader(dataset, settings, mesh.shard(stage), even=stage == Stage.TRAIN)
    if mesh.splits(stage) and isinstance(loader, ResumableLoader):
        _doubt_own_data(loader, stage)
    return loader if nominal_epoch is None else LoopedLoader(loader, nominal_epoch)


def _doubt_own_data(loader: Any, stage: Stage) -> None:
    """Made-up data that each rank draws for itself looks the same, and is sound."""
    first, *others = gather_from_ranks(fingerprint(loader.dataset))
    if paths := next(filter(None, (differing_parts(first, each) for each in others)), None):
        logger.warning(
            f"The ranks' {stage.name} data sets differ in {paths[0]}, and each reads only its share of its own. Pass "
            "every rank the same data set. If each is to read all of its own, pass a DataLoader."
        )
