"""The values of ``parallel`` in hparams: how modules are spread over ranks."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Iterator, Mapping, Sequence
from fnmatch import fnmatch
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from brain_core.distributed.batch_norm import synchronise
from brain_core.distributed.group import rank, world_size
from brain_core.distributed.mesh import Mesh
from brain_core.distributed.replica import Replica, sparse_weights
from brain_core.distributed.shards import is_sharded

# The devices that SyncBatchNorm has kernels for.
_SYNCING = ("cuda", "xpu")


class Plan:
    """What a layout needs to know of a plan."""

    shard_evaluation = keep_devices = False
    # A model that is to be sharded may not fit on one device before that.
    shards_modules = offloads = False

    def build_mesh(self, device: torch.device) -> Mesh:
        return Mesh(device, rank(), world_size(), world_size(), self.shard_evaluation, evaluates_together=False)

    def spread(self, modules: nn.ModuleDict, mesh: Mesh) -> None:
        """Shard the modules, which may still be on the meta device."""

    def wrap(self, modules: nn.ModuleDict, mesh: Mesh, find_unused_parameters: bool) -> None:
        """Wrap the modules, which have their memory by now."""

    def settle(self, modules: nn.ModuleDict) -> None:
        """Undo what a forward pass without a backward pass has left."""

    @contextlib.contextmanager
    def evaluating(self, modules: nn.ModuleDict) -> Iterator[None]:
        yield


class DataParallel(Plan):
    """A whole copy of each module on every rank, with DDP. This is the default.

    Gradients that DDP misses, such as those from a module's other methods, are averaged at the update.

    Args:
        shard_evaluation: Give each validation and test example to one rank only. Your own metrics then see
            a part of the data: collect them with ``gather_from_ranks``.
        sync_batchnorm: Have BatchNorm take its statistics over all ranks, on the devices that can.
        keep_devices: Leave every parameter and buffer on the device where it is, with one process too.
    """

    def __init__(
        self, *, shard_evaluation: bool = False, sync_batchnorm: bool = True, keep_devices: bool = False
    ) -> None:
        self.shard_evaluation = shard_evaluation
        self.sync_batchnorm = sync_batchnorm
        self.keep_devices = keep_devices

    def wrap(self, modules: nn.ModuleDict, mesh: Mesh, find_unused_parameters: bool) -> None:
        for name, module in list(modules.items()):
            weights = list(module.parameters())
            kinds = {weight.device.type for weight in weights}
            if self.sync_batchnorm and mesh.device.type in _SYNCING and kinds <= {mesh.device.type}:
                synchronise(module)
            if isinstance(module, DistributedDataParallel | Replica) or not any(each.requires_grad for each in weights):
                continue
            # DDP needs a forward to watch, one kind of device, and gradients that the backend can reduce. The update
            # averages the gradients of any other module.
            if module in callable_modules(module) and kinds == {mesh.device.type} and _is_reducible(module):
                if any(map(is_sharded, weights)):
                    raise ValueError(
                        f"The module {name!r} is sharded already, which DDP cannot take. Set parallel to "
                        "FullyShard(), or to TensorParallel({}) if the ranks share a batch: both keep its shards."
                    )
                modules[name] = Replica(module, find_unused_parameters=find_unused_parameters)


class FullyShard(Plan):
    """Parameters, gradients and optimizer state split over the ranks, with FSDP2's ``fully_shard``.

    Args:
        blocks: The classes, or their names, of the submodules that are gathered one at a time. By default,
            the members of each ``ModuleList``.
        mp_policy: A ``torch.distributed.fsdp.MixedPrecisionPolicy``.
        shard_evaluation: As for :class:`DataParallel`. Each rank then holds the whole model while evaluating.
        shards: Into how many parts the model is split. The remaining ranks hold replicas of those. By default,
            there are none.
        tensor_parallel: A :class:`TensorParallel` with its ``ranks``, whose slices of layers are then sharded.
        offload_policy: A ``torch.distributed.fsdp.CPUOffloadPolicy``, to keep the shards in main memory.
    """

    shards_modules = True

    def __init__(
        self,
        *,
        blocks: Sequence[type | str] | None = None,
        mp_policy: Any = None,
        shard_evaluation: bool = False,
        shards: int | None = None,
        tensor_parallel: TensorParallel | None = None,
        offload_policy: Any = None,
    ) -> None:
        if tensor_parallel is not None and not (isinstance(tensor_parallel, TensorParallel) and tensor_parallel.ranks):
            raise ValueError(
                "FullyShard's tensor_parallel must be a TensorParallel that says over how many ranks a layer is "
                "split, as in TensorParallel(plan, ranks=2)."
            )
        if tensor_parallel is not None and shard_evaluation:
            raise ValueError("With tensor_parallel every forward pass needs other ranks, so drop shard_evaluation.")
        if isinstance(blocks, str | type):
            blocks = [blocks]
        self.blocks = blocks
        self.mp_policy = mp_policy
        self.shard_evaluation = shard_evaluation
        self.shards = _count("FullyShard's shards", shards)
        self.tensor_parallel = tensor_parallel
        self.offload_policy = offload_policy

    def build_mesh(self, device: torch.device) -> Mesh:
        mesh = dataclasses.replace(super().build_mesh(device), evaluates_together=not self.shard_evaluation)
        if mesh.ranks == 1:
            return mesh
        slices = (self.tensor_parallel and self.tensor_parallel.ranks) or 1
        if mesh.ranks % (group := slices * (self.shards or 1)):
            raise ValueError(
                f"FullyShard spreads one copy of the model over a multiple of {group} ranks (shards={self.shards}, and "
                f"{slices} for each layer), but there are {mesh.ranks}. Start a multiple of {group}, or change those."
            )
        return dataclasses.replace(mesh, data_ranks=mesh.ranks // slices)

    def spread(self, modules: nn.ModuleDict, mesh: Mesh) -> None:
        from torch.distributed.fsdp import CPUOffloadPolicy, FSDPModule, fully_shard

        roots = set(callable_modules(modules))
        units = roots | self._blocks_in(modules)
        devices, slices = mesh.device_meshes(self.shards)
        if self.tensor_parallel is not None and slices is not None:
            self.tensor_parallel.slice(modules, slices)
        self.offloads = isinstance(self.offload_policy, CPUOffloadPolicy)
        policies = {name: policy for name in ("mp_policy", "offload_policy") if (policy := getattr(self, name))}
        holders: dict[nn.Parameter, set[nn.Module]] = {}
        for module in modules.modules():
            for parameter in module.parameters(recurse=False):
                holders.setdefault(parameter, set()).add(module)
        # Children come before their parents, which take the parameters that are left.
        for unit in reversed(list(modules.modules())):
            if unit not in units or isinstance(unit, FSDPModule) or next(unit.parameters(), None) is None:
                continue
            inside = set(unit.modules())
            if all(holders.get(parameter, inside) <= inside for parameter in unit.parameters()):
                fully_shard(unit, mesh=devices, reshard_after_forward=unit not in roots, **policies)
            elif unit in roots:
                raise ValueError(
                    f"FullyShard would untie a parameter that {type(unit).__name__} shares with another entry "
                    "of modules. Put both inside one module."
                )

    def settle(self, modules: nn.ModuleDict) -> None:
        """A root stays gathered, and an optimizer built on those copies would train nothing."""
        for unit in _units(modules):
            unit.reshard()

    @contextlib.contextmanager
    def evaluating(self, modules: nn.ModuleDict) -> Iterator[None]:
        """With sharded data the ranks run unequal numbers of batches, so no forward pass may communicate."""
        held = _units(modules) if self.shard_evaluation else []
        roots = callable_modules(modules)
        for unit in held:
            unit.set_reshard_after_forward(False, recurse=False)
            unit.unshard()
        try:
            yield
        finally:
            for unit in held:
                unit.set_reshard_after_forward(unit not in roots, recurse=False)
            self.settle(modules)

    def _blocks_in(self, modules: nn.ModuleDict) -> set[nn.Module]:
        if self.blocks is None:
            lists = [module for module in modules.modules() if isinstance(module, nn.ModuleList)]
            return {block for members in lists for block in callable_modules(members)}
        found: set[nn.Module] = set()
        for block in self.blocks:
            matches = {
                module
                for module in modules.modules()
                if (type(module).__name__ == block if isinstance(block, str) else isinstance(module, block))
            }
            if not matches:
                present = ", ".join(sorted({type(module).__name__ for module in modules.modules()}))
                raise ValueError(f"FullyShard found no block of class {block}. The classes are {present}.")
            found |= matches
        return found


class TensorParallel(Plan):
    """Single layers split over the ranks, which all see the same batch.

    Args:
        plan: Maps a submodule's name, beginning with its key in ``modules`` (``model.layers.*.up``), to a
            style from ``torch.distributed.tensor.parallel``. Other parameters stay whole on every rank.
        ranks: Over how many ranks a layer is split, inside :class:`FullyShard`. Alone, the plan takes all.
    """

    shards_modules = True

    def __init__(self, plan: Mapping[str, Any], *, ranks: int | None = None) -> None:
        self.plan = dict(plan)
        self.ranks = _count("TensorParallel's ranks", ranks)

    def build_mesh(self, device: torch.device) -> Mesh:
        if self.ranks and world_size() not in (1, self.ranks):
            raise ValueError(
                f"TensorParallel is for {self.ranks} ranks, but there are {world_size()}. To give the others batches "
                "of their own, put it in FullyShard(tensor_parallel=...)."
            )
        return dataclasses.replace(super().build_mesh(device), data_ranks=1, evaluates_together=True)

    def spread(self, modules: nn.ModuleDict, mesh: Mesh) -> None:
        self.slice(modules, mesh.device_mesh())

    def slice(self, modules: nn.ModuleDict, devices: Any) -> None:
        from torch.distributed.tensor.parallel import parallelize_module

        names = [name.split(".") for name, _ in modules.named_modules()]
        for pattern in self.plan:
            atoms = pattern.split(".")
            if not any(len(name) == len(atoms) and all(map(fnmatch, name, atoms)) for name in names):
                raise ValueError(
                    f"The tensor-parallel plan names {pattern!r}, which matches no submodule. A name begins "
                    f"with its key in modules ({', '.join(modules)})."
                )
        tied: dict[nn.Parameter, list[str]] = {}
        for key, weight in modules.named_parameters(remove_duplicate=False):
            tied.setdefault(weight, []).append(key)
        if self.plan:
            parallelize_module(modules, devices, self.plan)
        for first, *others in tied.values():
            for other in others:
                _tie_again(modules, first, other)


def callable_modules(module: nn.Module) -> list[nn.Module]:
    """The outermost modules that have a forward pass: the module itself, unless it is a mere container."""
    if type(module).forward is not nn.Module.forward:
        return [module]
    return [found for child in module.children() for found in callable_modules(child)]


def _is_reducible(module: nn.Module) -> bool:
    """NCCL has no all-reduce for sparse tensors. A frozen embedding counts too, since it may be thawed."""
    return not sparse_weights(module) or dist.get_backend() == "gloo"


def _tie_again(modules: nn.Module, first: str, other: str) -> None:
    """A style gives each layer a new parameter."""
    weights = [modules.get_parameter(key) for key in (first, other)]
    if len({getattr(weight, "placements", None) for weight in weights}) > 1:
        raise ValueError(
            f"The tensor-parallel plan would untie {first} and {other}. Split both along the same dimension, as "
            "RowwiseParallel does an embedding and ColwiseParallel a linear layer, or leave both out."
        )
    owner, _, name = other.rpartition(".")
    setattr(modules.get_submodule(owner), name, weights[0])


def _count(what: str, value: int | None) -> int | None:
    if value is not None and (type(value) is not int or value < 1):
        raise ValueError(f"{what} must be a whole number of at least 1, but is {value!r}.")
    return value


def _units(modules: nn.ModuleDict) -> list[Any]:
    from torch.distributed.fsdp import FSDPModule

    return [module for module in modules.modules() if isinstance(module, FSDPModule)]
