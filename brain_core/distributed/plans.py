"""The values of ``parallel`` in hparams: how modules are spread over ranks."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Iterator, Mapping, Sequence
from fnmatch import fnmatch
from typing import Any

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from brain_core.distributed.group import rank, world_size
from brain_core.distributed.mesh import Mesh
from brain_core.distributed.replica import Replica


class Plan:
    """What a layout needs to know of a plan."""

    shard_evaluation = False
    _places_modules = False

    def _mesh(self, device: torch.device) -> Mesh:
        return Mesh(device, rank(), world_size(), world_size(), self.shard_evaluation, evaluates_together=False)

    def _spread(self, modules: nn.ModuleDict, mesh: Mesh, find_unused_parameters: bool) -> None:
        raise NotImplementedError

    def _settle(self, modules: nn.ModuleDict) -> None:
        """Undo what a forward pass without a backward pass has left."""

    @contextlib.contextmanager
    def _evaluating(self, modules: nn.ModuleDict) -> Iterator[None]:
        yield


class DataParallel(Plan):
    """A whole copy of each module on every rank, with DDP. This is the default.

    Args:
        shard_evaluation: Give each validation and test example to one rank only. Your own metrics then see
            a part of the data: collect them with ``gather_from_ranks``.
    """

    def __init__(self, *, shard_evaluation: bool = False) -> None:
        self.shard_evaluation = shard_evaluation

    def _spread(self, modules: nn.ModuleDict, mesh: Mesh, find_unused_parameters: bool) -> None:
        for name, module in list(modules.items()):
            if mesh.device.type in ("cuda", "xpu"):
                module = modules[name] = nn.SyncBatchNorm.convert_sync_batchnorm(module)
            # A container has no forward for DDP to watch. The update averages its gradients instead.
            wrappable = module in callable_modules(module) and not isinstance(module, DistributedDataParallel | Replica)
            if wrappable and any(parameter.requires_grad for parameter in module.parameters()):
                modules[name] = Replica(module, find_unused_parameters=find_unused_parameters)


class FullyShard(Plan):
    """Parameters, gradients and optimizer state split over the ranks, with FSDP2's ``fully_shard``.

    Args:
        blocks: The classes, or their names, of the submodules that are gathered one at a time. By default,
            the members of each ``ModuleList``.
        mp_policy: A ``torch.distributed.fsdp.MixedPrecisionPolicy``.
        shard_evaluation: As for :class:`DataParallel`. Each rank then holds the whole model while evaluating.
    """

    _places_modules = True

    def __init__(
        self,
        *,
        blocks: Sequence[type | str] | None = None,
        mp_policy: Any = None,
        shard_evaluation: bool = False,
    ) -> None:
        if isinstance(blocks, str | type):
            blocks = [blocks]
        self.blocks = blocks
        self.mp_policy = mp_policy
        self.shard_evaluation = shard_evaluation

    def _mesh(self, device: torch.device) -> Mesh:
        return dataclasses.replace(super()._mesh(device), evaluates_together=not self.shard_evaluation)

    def _spread(self, modules: nn.ModuleDict, mesh: Mesh, find_unused_parameters: bool) -> None:
        from torch.distributed.fsdp import FSDPModule, MixedPrecisionPolicy, fully_shard

        roots = set(callable_modules(modules))
        units = roots | self._blocks_in(modules)
        devices, policy = mesh.device_mesh(), self.mp_policy or MixedPrecisionPolicy()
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
                fully_shard(unit, mesh=devices, mp_policy=policy, reshard_after_forward=unit not in roots)
            elif unit in roots:
                raise ValueError(
                    f"FullyShard would untie a parameter that {type(unit).__name__} shares with another entry "
                    "of modules. Put both inside one module."
                )
        modules.to(mesh.device)  # For what no unit holds, such as a feature extractor with only buffers.

    def _settle(self, modules: nn.ModuleDict) -> None:
        """A root stays gathered, and an optimizer built on those copies would train nothing."""
        for unit in _units(modules):
            unit.reshard()

    @contextlib.contextmanager
    def _evaluating(self, modules: nn.ModuleDict) -> Iterator[None]:
        """With sharded data the ranks run unequal numbers of batches, so no forward pass may communicate."""
        held, roots = _units(modules) if self.shard_evaluation else [], callable_modules(modules)
        for unit in held:
            unit.set_reshard_after_forward(False, recurse=False)
            unit.unshard()
        try:
            yield
        finally:
            for unit in held:
                unit.set_reshard_after_forward(unit not in roots, recurse=False)
            self._settle(modules)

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
    """

    def __init__(self, plan: Mapping[str, Any]) -> None:
        self.plan = dict(plan)

    def _mesh(self, device: torch.device) -> Mesh:
        return dataclasses.replace(super()._mesh(device), data_ranks=1, evaluates_together=True)

    def _spread(self, modules: nn.ModuleDict, mesh: Mesh, find_unused_parameters: bool) -> None:
        from torch.distributed.tensor.parallel import parallelize_module

        names = [name.split(".") for name, _ in modules.named_modules()]
        for pattern in self.plan:
            atoms = pattern.split(".")
            if not any(len(name) == len(atoms) and all(map(fnmatch, name, atoms)) for name in names):
                raise ValueError(
                    f"The tensor-parallel plan names {pattern!r}, which matches no submodule. A name begins "
                    f"with its key in modules ({', '.join(modules)})."
                )
        parallelize_module(modules, mesh.device_mesh(), self.plan)


def callable_modules(module: nn.Module) -> list[nn.Module]:
    """The outermost modules that have a forward pass: the module itself, unless it is a mere container."""
    if type(module).forward is not nn.Module.forward:
        return [module]
    return [found for child in module.children() for found in callable_modules(child)]


def _units(modules: nn.ModuleDict) -> list[Any]:
    from torch.distributed.fsdp import FSDPModule

    return [module for module in modules.modules() if isinstance(module, FSDPModule)]
