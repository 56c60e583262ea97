"""A run's modules as they lie on its mesh. With one process, all of this is nearly a no-op."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from brain_core.distributed.meta_init import MetaInit
from brain_core.distributed.placement import place
from brain_core.distributed.plans import DataParallel, Plan, callable_modules
from brain_core.distributed.replica import Averager, Replica, averager_of
from brain_core.distributed.shards import is_sharded
from brain_core.interception import intercepting
from brain_core.optim import model_weight
from brain_core.spans import NOTHING, Context, all_of
from brain_core.torch_private import buffer_slots, share_buffers

# What a rank has of a gradient. If the ranks differ, the larger holds for all.
_SPARSE = 1
_DENSE = 2


class Layout:
    """Applies the ``parallel`` plan, and keeps the ranks' copies the same.

    Attributes:
        meta_init: What was built on the meta device.
        averages_late: Whether the training passes go past DDP, and leave all traffic to the start of a window and to
            its update. Then a rank whose pass fails halfway can run it again, with no other rank waiting inside it.
    """

    def __init__(self, modules: nn.ModuleDict, device: torch.device, plan: Plan | None) -> None:
        self.modules = modules
        self._plan = plan or DataParallel()
        self.mesh = self._plan.build_mesh(device)
        self.averages_late = False
        self._spread = False
        self._compiled = False
        self._replicas: list[Averager] = []
        self._averagers: dict[Tensor, list[Averager]] = {}
        self._mixes_tensor_types = False
        self.meta_init = MetaInit(modules)
        if self.mesh.ranks == 1 or not self._plan.shards_modules:
            self._place()

    def compile(self) -> None:
        """Compile each module in place, so that its class, attributes and state dict stay as they are."""
        if not self._compiled:
            self._compiled = True
            for module in callable_modules(self.modules):
                (module.module if isinstance(module, Replica) else module).compile()

    def spread(self, find_unused_parameters: bool, initialise: Callable[[], None]) -> None:
        """Shard the modules, ``initialise`` any that are on the meta device, and wrap them. That is done only once."""
        has_peers = self.mesh.ranks > 1
        if self._spread:
            if has_peers:
                self._plan.settle(self.modules)
            return
        self._spread = True
        self.meta_init.note()
        if has_peers:
            self._shard()
        if has_peers and self._plan.shards_modules:
            self._place()
        if self.meta_init:
            self.meta_init.fill(initialise, self.mesh, offloaded=self._plan.offloads)
            self._place()  # A buffer may have been assigned anew.
        if has_peers:
            self._plan.wrap(self.modules, self.mesh, find_unused_parameters)
            self._replicas = [averager_of(each) for each in self.modules.values() if isinstance(each, Replica)]
            self._note_averagers()

    def _shard(self) -> None:
        """Give every rank the weights of rank 0, or its part of them."""
        before = list(self.modules.parameters())
        self.mesh.align_([*before, *persistent_buffers(self.modules).values()])
        self._plan.spread(self.modules, self.mesh)
        after = set(self.modules.parameters())
        for parameter in before:
            if parameter not in after:
                vars(parameter)["_replaced_by_shards"] = True
        self._mixes_tensor_types = len({is_sharded(parameter) for parameter in after}) > 1

    def _place(self) -> None:
        if not self._plan.keep_devices:
            place(self.modules, self.mesh.device)

    def follow_freezing(self) -> None:
        """Between windows, let DDP know of weights that were frozen or thawed. Every rank must call this."""
        if sum(replica.follow_freezing() for replica in self._replicas):
            self._note_averagers()

    def _note_averagers(self) -> None:
        self._averagers = {}
        for replica in self._replicas:
            for parameter in replica.weights:
                self._averagers.setdefault(parameter, []).append(replica)

    def adopt(self, parameters: Sequence[Tensor]) -> None:
        """Check a new optimizer's parameters, and align those that live outside the modules."""
        if self.mesh.ranks == 1:
            return
        if any("_replaced_by_shards" in vars(parameter) for parameter in parameters):
            raise ValueError(
                "An optimizer holds parameters from before the model was sharded, so it would train nothing. "
                "Build it in init_optimizers, or through opt_class."
            )
        inside = set(self.modules.parameters())
        self.mesh.align_(parameter for parameter in parameters if parameter not in inside)

    def no_sync(self, use: bool) -> Context:
        """Hold back DDP's gradient traffic inside the block."""
        if self.averages_late:
            return all_of(replica.bypassed() for replica in self._replicas)
        if not (use and self._replicas):
            return NOTHING
        return all_of(replica.ddp.no_sync() for replica in self._replicas)

    def has_communication_hooks(self) -> bool:
        """Whether the user has changed how DDP averages."""
        return any(replica.has_communication_hook for replica in self._replicas)

    def share_buffers(self) -> None:
        """Do what DDP would before a window's first forward pass."""
        for replica in self._replicas:
            share_buffers(replica.ddp)

    def average_late(self, stepped: Sequence[Tensor]) -> None:
        """Do what DDP would in a window's last backward pass. A hook may step more than these parameters."""
        # Weights that can have no gradient are left out: frozen ones, and those whose masters have taken theirs.
        covered = set(map(model_weight, stepped))
        parameters = [each for each in stepped if each.requires_grad or each in self._averagers]
        parameters += [each for each in self._averagers if each not in covered]
        self.average_gradients(parameters, [True] * len(parameters))

    @contextlib.contextmanager
    def apart(self) -> Iterator[None]:
        """Run the modules past DDP inside the block, so that each rank sees its own gradients."""
        with contextlib.ExitStack() as stack:
            for module in self.modules.modules():
                if isinstance(module, Replica):
                    stack.enter_context(averager_of(module).bypassed())
                elif isinstance(module, nn.parallel.DistributedDataParallel):
                    stack.enter_context(intercepting(module, "forward", functools.partial(_instead, module.module)))
            yield

    def stepping(self) -> Context:
        """Let foreach optimizers take plain parameters and DTensors in one list."""
        if not self._mixes_tensor_types:
            return NOTHING
        from torch.distributed.tensor.experimental import implicit_replication

        return implicit_replication()

    @contextlib.contextmanager
    def evaluating(self) -> Iterator[None]:
        """Evaluate rank 0's model on every rank, and with no collective if the data is sharded."""
        self.meta_init.check()
        if self.mesh.ranks > 1:
            self.mesh.align_(persistent_buffers(self.modules).values())
        with self._plan.evaluating(self.modules):
            yield

    def take_unsynced(self, parameters: Sequence[Tensor], in_model: Sequence[Tensor]) -> list[bool]:
        """For each parameter about to be stepped, whether it has a gradient that nothing has averaged."""
        if self.mesh.data_ranks == 1:
            return [False] * len(parameters)
        unsynced = []
        used: set[Averager] = set()
        for parameter, own in zip(parameters, in_model, strict=True):
            replicas = self._averagers.get(own, ())
            used.update(replicas)
            synced = any(replica.is_synced for replica in replicas) or is_sharded(parameter)
            unsynced.append(parameter.grad is not None and not synced)
        for replica in used:
            replica.is_synced = False
        return unsynced

    @torch.no_grad()
    def average_gradients(self, parameters: Sequence[Tensor], wanted: Sequence[bool]) -> None:
        """Average over ranks each whole gradient that any rank wants averaged. Doing so twice is harmless."""
        marks = [
            0 if not want or p.grad is None or is_sharded(p) else _SPARSE if p.grad.is_sparse else _DENSE
            for p, want in zip(parameters, wanted, strict=True)
        ]
        agreed = self.mesh.largest(*marks, ceiling=_DENSE)
        groups: dict[torch.dtype, list[Tensor]] = {}
        for parameter, mark in dict(zip(parameters, agreed, strict=True)).items():
            if mark == _SPARSE:
                parameter.grad = self._sparse_mean(parameter)
            elif mark:
                parameter.grad = torch.zeros_like(parameter) if parameter.grad is None else parameter.grad.to_dense()
                groups.setdefault(parameter.grad.dtype, []).append(parameter.grad)
        for grads in groups.values():
            flat = torch.cat([grad.flatten().to(self.mesh.device) for grad in grads])
            self.mesh.sum_(flat.div_(self.mesh.ranks))
            for grad, part in zip(grads, flat.split([grad.numel() for grad in grads]), strict=True):
                grad.copy_(part.view(grad.shape))

    def _sparse_mean(self, parameter: Tensor) -> Tensor:
        """The mean of the ranks' gradients. Only the rows that they have touched are sent, as dense tensors."""
        grad = parameter[:0] if parameter.grad is None else parameter.grad
        own = (grad if grad.is_sparse and grad.sparse_dim() == 1 else grad.to_dense().to_sparse(1)).coalesce()
        rows, values = self.mesh.concatenate(own.indices()[0], own.values())
        mean = torch.sparse_coo_tensor(rows[None], values / self.mesh.ranks, parameter.shape, check_invariants=False)
        return mean.coalesce()

    def own_buffers(self) -> dict[str, Tensor]:
        """The buffers that DDP does not keep equal to those of rank 0, whose values a checkpoint holds."""
        if not self.mesh.rank:
            return {}
        shared = {buffer for replica in self._replicas for buffer in replica.ddp.buffers()}
        buffers = persistent_buffers(self.modules).items()
        return {name: buffer for name, buffer in buffers if buffer not in shared and not is_sharded(buffer)}

    def load_own_buffers(self, saved: Mapping[str, Tensor]) -> None:
        """Put back what :meth:`own_buffers` returned."""
        for name, buffer in self.own_buffers().items():
            if name in saved:
                buffer.data = saved[name].to(buffer.device, copy=True)


def persistent_buffers(modules: nn.Module) -> dict[str, Tensor]:
    """The buffers that are state, by name. The others are caches, whose shapes may differ between ranks."""
    return {slot.key: slot.tensor for slot in buffer_slots(modules) if slot.tensor is not None and slot.is_persistent}


def _instead(module: nn.Module, forward: object, /, *args: Any, **kwargs: Any) -> Any:
    return module(*args, **kwargs)
