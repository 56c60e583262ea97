"""What a run's plan and step let Salvage do, which is said at the start."""

from __future__ import annotations

from typing import NamedTuple

from torch import nn

from brain_core.context import RunContext
from brain_core.distributed.shards import is_sharded
from brain_core.interception import is_users
from brain_core.logs import logger
from brain_core.update.hand_written import is_hand_written


class Limits(NamedTuple):
    """Whether training batches may be searched for bad examples, and whether they may be split."""

    searches: bool = False
    splits: bool = False
    is_hand_written: bool = False


def find_limits(context: RunContext, *, split: bool, is_quiet: bool) -> Limits:
    """A rank can run passes of its own only if no other rank waits for it inside one."""
    warn = logger.debug if is_quiet else logger.warning
    run = context.brain
    mesh = context.mesh
    by_hand = is_hand_written(run)
    together = mesh.ranks > 1
    if together and (mesh.data_ranks < mesh.ranks or any(map(is_sharded, run.modules.parameters()))):
        warn(
            "Salvage does nothing in training, since the model is sharded and each pass needs every rank. A bad batch "
            "is skipped whole, and running out of memory ends the run."
        )
        return Limits()

    communicating = (nn.SyncBatchNorm, nn.parallel.DistributedDataParallel) if together else ()
    obstacle = next((type(each).__name__ for each in run.modules.modules() if isinstance(each, communicating)), "")
    obstacle = obstacle and f"{obstacle} has the other ranks wait inside each pass"
    if together and (is_users(run, "backward") or context.layout.has_communication_hooks()):
        obstacle = "your backward or your communication hook expects DDP to average during the backward pass"
    if is_users(run, "fit_batch") or (by_hand and together):
        obstacle = "the step is hand-written, and may not add up the gradients of parts"
    if split and obstacle:
        warn(f"Salvage cannot split a training batch that runs out of memory, since {obstacle}.")
    if by_hand and not is_quiet:
        logger.info("Salvage drops bad examples only if a window's first update fails.")
    return Limits(searches=True, splits=split and not obstacle, is_hand_written=by_hand)
