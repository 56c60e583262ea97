"""Modules that were built on the meta device: giving them memory once they are sharded, and then values."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from brain_core.distributed.collectives import gather_from_ranks
from brain_core.distributed.gathering import Gathering
from brain_core.distributed.mesh import Mesh
from brain_core.distributed.placement import dispatched
from brain_core.distributed.shards import is_sharded, local_part, with_local_part
from brain_core.logs import logger, some_of
from brain_core.torch_private import RESETS, convert_tensors, forget_weak_references, version_of


class MetaInit:
    """The parameters and buffers that begin on the meta device. None is ever used with a value that nothing gave it."""

    def __init__(self, modules: nn.Module) -> None:
        self._modules = modules
        self._writes: dict[str, int] = {}
        self._guards = contextlib.ExitStack()
        self._owners: dict[str, tuple[nn.Module, str]] = {}
        self.note()

    def __bool__(self) -> bool:
        return bool(self._owners)

    def note(self) -> None:
        """Find them, before a plan replaces them by shards."""
        self._guards.close()
        managed = dispatched(self._modules)
        self._owners = {
            f"{prefix}.{name}": (owner, name)
            for prefix, owner in self._modules.named_modules()
            for name, tensor in _own_tensors(owner).items()
            if tensor.is_meta and tensor not in managed
        }
        if lazy := [key for key, tensor in self._tensors().items() if nn.parameter.is_lazy(tensor)]:
            raise ValueError(f"{some_of(lazy)} cannot be both lazy and on the meta device. Give that layer its sizes.")
        self._writes = _versions(self._tensors())
        for owner in {owner for owner, _ in self._owners.values()}:
            self._guards.enter_context(owner.register_load_state_dict_pre_hook(_refuse_load))

    def fill(self, initialise: Callable[[], None], mesh: Mesh, *, offloaded: bool) -> None:
        """Give each memory for this rank's part, and have ``initialise`` write to them. Every rank must call this."""
        forget_weak_references(self._modules)
        for tensor in set(self._tensors().values()):
            _allocate(tensor, torch.device("cpu") if offloaded and is_sharded(tensor) else mesh.device)
        convert_tensors(self._modules, lambda tensor: tensor)  # FSDP and RNNs take note of the new memory.
        shards = {key: tensor for key, tensor in self._tensors().items() if is_sharded(tensor)}
        mesh.share_rng()
        with self._guards, torch.no_grad(), Gathering() if shards else contextlib.nullcontext():
            initialise()
        now = self._tensors()
        _refuse_replacing([key for key, shard in shards.items() if now.get(key) is not shard])
        mesh.align_(now.values())

    def reset(self) -> None:
        """Call ``reset_parameters``, children first, on each module that has some of them and no other parameter."""
        named = self._tensors()
        blank = set(named.values())
        before = _versions(named)
        for module in dict.fromkeys(_children_first(self._modules)):
            reset = next((getattr(module, name) for name in RESETS if hasattr(type(module), name)), None)
            if reset and blank.issuperset(module.parameters()) and blank & {*module.parameters(), *module.buffers()}:
                reset()
        logger.info("What was built on the meta device has its layers' default initialisation, not a constructor's.")
        if lost := [key for key, now in _versions(named).items() if 0 < now - before[key] < self._writes[key]]:
            logger.warning(
                f"A constructor has written to {some_of(lost)} beyond what reset_parameters does, which is lost on the "
                "meta device. Unless they are loaded, move that code to reset_parameters or the Brain's init_weights."
            )

    def check(self) -> None:
        """Raise if any still lacks a value. Every rank must call this."""
        if not self._owners:
            return
        unset = [key for key, tensor in self._tensors().items() if _is_unset(local_part(tensor))]
        unset += [
            f"{prefix}.{name}"
            for prefix, owner in self._modules.named_modules()
            for name, value in vars(owner).items()
            if isinstance(value, Tensor) and value.is_meta
        ]
        if unset := list(dict.fromkeys(key for own in gather_from_ranks(unset) for key in own)):
            raise ValueError(
                f"Nothing has given a value to all of {some_of(unset)}, which began on the meta device. Set each in "
                "its module's reset_parameters, or initialise or load it in the Brain's init_weights. The default "
                "on_fit_start and on_evaluate_start call those."
            )
        self._owners = {}

    def _tensors(self) -> dict[str, Tensor]:
        found = {key: getattr(owner, name, None) for key, (owner, name) in self._owners.items()}
        return {key: tensor for key, tensor in found.items() if tensor is not None}


def _own_tensors(module: nn.Module) -> dict[str, Tensor]:
    own: dict[str, Any] = {"recurse": False, "remove_duplicate": False}
    return dict([*module.named_parameters(**own), *module.named_buffers(**own)])


def _versions(named: Mapping[str, Tensor]) -> dict[str, int]:
    return {key: version_of(tensor) for key, tensor in named.items()}


def _children_first(module: nn.Module) -> list[nn.Module]:
    return [*(each for child in module.children() for each in _children_first(child)), module]


def _allocate(tensor: Tensor, device: torch.device) -> None:
    """The object stays the same. ``to_empty`` would untie shared weights, and wipe those that have values."""
    values = torch.empty_like(local_part(tensor), device=device)
    marked, mark = _marked(values)
    marked.fill_(mark)
    values = with_local_part(tensor, values) if is_sharded(tensor) else values
    if isinstance(tensor, nn.Parameter):
        values = nn.Parameter(values, tensor.requires_grad)
    vars(values).update(vars(tensor))
    torch.utils.swap_tensors(tensor, values)


def _is_unset(values: Tensor) -> bool:
    if values.is_meta or not values.numel():
        return values.is_meta
    marked, mark = _marked(values)
    unset = marked.isnan() if math.isnan(mark) else marked == mark
    may_be_chance = values.dtype in (torch.uint8, torch.int8, torch.int16)
    return bool(unset.all() if may_be_chance else unset.any())


def _marked(values: Tensor) -> tuple[Tensor, float]:
    """A view of the values, and what stands in it for one that has not been set: NaN, or an unlikely number."""
    if values.is_floating_point() or values.is_complex():
        return values, math.nan
    values = values.view(torch.uint8) if values.dtype is torch.bool else values
    return values, torch.iinfo(values.dtype).max // 7 * 5 + 3


def _refuse_load(owner: nn.Module, state: Mapping[str, Any], prefix: str, settings: Mapping[str, Any], *_: Any) -> None:
    loaded = {prefix + name: tensor for name, tensor in _own_tensors(owner).items() if prefix + name in state}
    if settings.get("assign_to_params_buffers"):
        _refuse_replacing([key for key, tensor in loaded.items() if is_sharded(tensor) and not tensor.is_meta])
    elif lost := [key for key, tensor in loaded.items() if tensor.is_meta]:
        raise ValueError(
            f"The values for {some_of(lost)} would be lost, since the module is still on the meta device. Load them in "
            "the Brain's init_weights."
        )


def _refuse_replacing(shards: list[str]) -> None:
    if shards:
        raise ValueError(
            f"init_weights puts other tensors in the place of the shards of {some_of(shards)}. Write into those "
            "instead, as with copy_, or with load_state_dict without assign."
        )
