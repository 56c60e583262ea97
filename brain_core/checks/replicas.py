"""Stopping a run whose ranks no longer have the same weights."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Mapping

import torch
from torch import Tensor, nn

from brain_core.callback import Batches, BuiltIn, Priority
from brain_core.checkpoints.wrappers import plain_key
from brain_core.context import RunContext
from brain_core.distributed.collectives import gather_from_ranks
from brain_core.distributed.group import world_size
from brain_core.distributed.shards import is_sharded
from brain_core.guards.guard import TrainingDiverged
from brain_core.host import to_host
from brain_core.protocols import Run
from brain_core.recovery.diagnosis import Failure, attempt
from brain_core.stage import Stage

# Devices of different kinds may round the same update differently.
_ROUNDING = 1e-4
_EMBEDDINGS = nn.Embedding | nn.EmbeddingBag
_INTEGERS = {1: torch.int8, 2: torch.int16}


class ReplicaDrift(BuiltIn):
    """Compares the ranks' checksums of each trainable weight, after each epoch's training and before each save.

    The alarm ends the run. A rollback could not help, since each rank would go back to its own weights.
    """

    name = "replica_drift"
    priority = Priority.CHECKS

    def __init__(self, context: RunContext) -> None:
        self._context = context

    @contextlib.contextmanager
    def around_batches(self, run: Run, stage: Stage, batches: Batches) -> Iterator[Batches]:
        yield batches
        if stage is Stage.TRAIN:
            self._compare()

    def before_save(self, run: Run) -> None:
        self._compare()

    def _compare(self) -> None:
        context = self._context
        # After a crash one rank saves alone. With a communication hook ranks may part for a while, as in local SGD.
        if world_size() == 1 or context.layout.has_communication_hooks():
            return
        modules = context.modules
        # An embedding with max_norm rescales just the rows that each rank looks up.
        rescaled = {each.weight for each in modules.modules() if isinstance(each, _EMBEDDINGS) and each.max_norm}
        weights = {
            key: each for key, each in modules.named_parameters() if _is_replicated(each) and each not in rescaled
        }
        found = gather_from_ranks(attempt(lambda: _checksums(weights)))
        sums = [each for each in found if not isinstance(each, Failure)]
        for key in sums[0] if len(sums) == len(found) else ():
            if all(key in each for each in sums) and len({each[key] for each in sums}) > 1:
                self._measure(plain_key(modules, key), weights[key].detach())

    def _measure(self, name: str, weight: Tensor) -> None:
        context = self._context
        first = weight.clone()
        context.mesh.align_([first])
        shares = gather_from_ranks(float((weight - first).abs().float().norm() / first.abs().float().norm()))
        if apart := [rank for rank, share in enumerate(shares) if share > _ROUNDING]:
            message = (
                f"The ranks have drifted apart by step {context.counters.global_step}: on rank {apart[0]}, {name} "
                f"differs from rank 0's by {shares[apart[0]]:.2g} of its norm. They train different models, and a "
                "checkpoint would hold rank 0's alone. Look for code that changes the weights, the learning rate or "
                "the optimizer on one rank only, or by that rank's own data, as ActNorm's initialisation does. Have "
                f'every rank do the same. If it is intended, put Checks(ignore=["{self.name}"]) under checks in '
                "hparams."
            )
            context.event("alarm", message)
            raise TrainingDiverged(message)


def _is_replicated(weight: Tensor) -> bool:
    return weight.requires_grad and not (is_sharded(weight) or nn.parameter.is_lazy(weight))


def _checksums(weights: Mapping[str, Tensor]) -> dict[str, float]:
    return dict(zip(weights, to_host([*map(_checksum, weights.values())]), strict=True))


def _checksum(weight: Tensor) -> Tensor:
    """The sum of the values' bits as whole numbers, which no order of adding changes."""
    integer = _INTEGERS.get(weight.element_size(), torch.int32)
    return weight.detach().flatten().view(integer).sum(dtype=integer).int()
