"""A run's modules as they lie on its device and ranks. With one process, all of this is nearly a no-op."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from brain_core.distributed.collectives import broadcast, largest_over_ranks
from brain_core.distributed.group import rank, world_size
from brain_core.distributed.plans import DataParallel, Plan, callable_modules
from brain_core.distributed.replica import Replica
from brain_core.distributed.shards import is_sharded
from brain_core.rng import capture_rng, derive_seed, restore_rng, seed_everything
from brain_core.stage import Stage

_NOTHING = contextlib.nullcontext()


class Layout:
    """Applies the ``parallel`` plan, and keeps the ranks' copies the same.

    Attributes:
        ranks: The number of processes.
        data_ranks: The number of different batches in one step: 1 under tensor parallelism.
        data_rank: Which of those this process gets.
    """

    def __init__(self, modules: nn.ModuleDict, device: torch.device, plan: Plan | None) -> None:
        self.modules = modules
        self.device = device
        self.plan = plan or DataParallel()
        self.ranks = world_size()
        self.data_ranks = self.ranks if self.plan._splits_data else 1
        self.data_rank = rank() if self.data_ranks > 1 else 0
        self._spread = False
        self._compiled = False
        self._replicas: list[Replica] = []
        self._averagers: dict[Tensor, list[Replica]] = {}
        self._mixes_tensor_types = False
        # A model that must be sharded may not fit on one device before that.
        if self.ranks == 1 or not self.plan._places_modules:
            modules.to(device)

    def needs_every_rank(self, stage: Stage) -> bool:
        """Whether each of the stage's batches communicates, so that all ranks must have equally many."""
        return self.ranks > 1 and (stage is Stage.TRAIN or self.plan._evaluates_together)

    def compile(self) -> None:
        """Compile each module in place, so that its class, attributes and state dict stay as they are."""
        if not self._compiled:
            self._compiled = True
            for module in callable_modules(self.modules):
                (module.module if isinstance(module, Replica) else module).compile()

    def spread(self, find_unused_parameters: bool) -> None:
        """Give every rank the weights of rank 0, and wrap or shard the modules. That is done only once."""
        if self.ranks == 1:
            return
        if self._spread:
            self.plan._settle(self.modules)
            return
        self._spread = True
        before = list(self.modules.parameters())
        self._broadcast([*before, *persistent_buffers(self.modules).values()])
        self.plan._spread(self.modules, self.device, find_unused_parameters)

        after = set(self.modules.parameters())
        for parameter in before:
            if parameter not in after:
                vars(parameter)["_replaced_by_shards"] = True
        self._mixes_tensor_types = len({is_sharded(parameter) for parameter in after}) > 1
        self._replicas = [module for module in self.modules.values() if isinstance(module, Replica)]
        for replica in self._replicas:
            for parameter in replica.parameters():
                if parameter.requires_grad:
                    self._averagers.setdefault(parameter, []).append(replica)

    def adopt(self, parameters: Sequence[Tensor]) -> None:
        """Check a new optimizer's parameters, and align those that live outside the modules."""
        if self.ranks == 1:
            return
        if any("_replaced_by_shards" in vars(parameter) for parameter in parameters):
            raise ValueError(
                "An optimizer holds parameters from before the model was sharded, so it would train nothing. "
                "Build it in init_optimizers, or through opt_class."
            )
        inside = set(self.modules.parameters())
        self._broadcast(parameter for parameter in parameters if parameter not in inside)

    def reseed(self) -> None:
        """Make dropout and augmentation differ between ranks that see different data, and agree otherwise."""
        if self.ranks > 1:
            restore_rng(broadcast(capture_rng(self.device)), self.device)
            if self.data_rank:
                seed_everything(derive_seed(int(torch.randint(2**31, ())), self.data_rank))

    def no_sync(self, use: bool) -> contextlib.AbstractContextManager[Any]:
        """Hold back DDP's gradient traffic inside the block."""
        if not (use and self._replicas):
            return _NOTHING
        return _all_of(replica._ddp.no_sync() for replica in self._replicas)

    def stepping(self) -> contextlib.AbstractContextManager[Any]:
        """Let foreach optimizers take plain parameters and DTensors in one list."""
        if not self._mixes_tensor_types:
            return _NOTHING
        from torch.distributed.tensor.experimental import implicit_replication

        return implicit_replication()

    @contextlib.contextmanager
    def evaluating(self) -> Iterator[None]:
        """Evaluate rank 0's model on every rank, and with no collective if the data is sharded."""
        if world_size() > 1:
            self._broadcast(persistent_buffers(self.modules).values())
        with self.plan._evaluating(self.modules):
            yield

    def take_unsynced(self, parameters: Sequence[Tensor], in_model: Sequence[Tensor]) -> list[bool]:
        """For each parameter about to be stepped, whether it has a gradient that nothing has averaged."""
        if self.data_ranks == 1:
            return [False] * len(parameters)
        unsynced = []
        used: set[Replica] = set()
        for parameter, own in zip(parameters, in_model, strict=True):
            replicas = self._averagers.get(own, ())
            used.update(replicas)
            synced = any(replica._synced for replica in replicas) or is_sharded(parameter)
            unsynced.append(parameter.grad is not None and not synced)
        for replica in used:
            replica._synced = False
        return unsynced

    @torch.no_grad()
    def average_gradients(self, parameters: Sequence[Tensor], wanted: Sequence[bool]) -> None:
        """Average over ranks each whole gradient that any rank wants averaged. Doing so twice is harmless."""
        marks = [
            0 if not want or p.grad is None or is_sharded(p) else 2 if p.grad.is_sparse else 1
            for p, want in zip(parameters, wanted, strict=True)
        ]
        agreed = largest_over_ranks(marks, self.device)
        groups: dict[torch.dtype, list[Tensor]] = {}
        for parameter, mark in dict(zip(parameters, agreed, strict=True)).items():
            if mark:
                grad = torch.zeros_like(parameter) if parameter.grad is None else parameter.grad
                if mark == 2:
                    total = grad.to_dense() / self.ranks
                    dist.all_reduce(total)
                    parameter.grad = total.to_sparse(1)
                else:
                    parameter.grad = grad
                    groups.setdefault(grad.dtype, []).append(grad)
        for grads in groups.values():
            flat = torch.cat([grad.flatten() for grad in grads]).div_(self.ranks)
            dist.all_reduce(flat)
            for grad, part in zip(grads, flat.split([grad.numel() for grad in grads]), strict=True):
                grad.copy_(part.view(grad.shape))

    def own_buffers(self) -> dict[str, Tensor]:
        """The buffers that DDP does not keep equal to those of rank 0, whose values a checkpoint holds."""
        if not rank():
            return {}
        shared = {buffer for replica in self._replicas for buffer in replica.buffers()}
        buffers = persistent_buffers(self.modules).items()
        return {name: buffer for name, buffer in buffers if buffer not in shared and not is_sharded(buffer)}

    def _broadcast(self, tensors: Iterable[Tensor]) -> None:
        for tensor in tensors:
            if not is_sharded(tensor) and not nn.parameter.is_lazy(tensor):
                carrier = tensor.detach().to(self.device).contiguous()
                dist.broadcast(carrier, 0)
                if carrier.data_ptr() != tensor.data_ptr():
                    tensor.data.copy_(carrier)


def persistent_buffers(modules: nn.Module) -> dict[str, Tensor]:
    """The buffers that are state, by name. The others are caches, whose shapes may differ between ranks."""
    return {
        f"{prefix}.{name}": buffer
        for prefix, module in modules.named_modules()
        for name, buffer in module.named_buffers(recurse=False)
        if name not in module._non_persistent_buffers_set
    }


@contextlib.contextmanager
def _all_of(contexts: Iterable[contextlib.AbstractContextManager[Any]]) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        for context in contexts:
            stack.enter_context(context)
        yield
