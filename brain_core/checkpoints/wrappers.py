"""A module's state under the keys that it would have without ``torch.compile``, DDP and ``checkpoint_wrapper``."""

from __future__ import annotations

import re
from collections import OrderedDict
from collections.abc import Mapping
from typing import Any

import torch
from torch import nn

from brain_core.distributed.replica import Replica
from brain_core.torch_private import CHECKPOINTED, COMPILED, VERSIONS, BufferSlot, buffer_slots, child_of, wrapped_child

_REPLICATED = "module"
_INNER_NAMES = frozenset({_REPLICATED, COMPILED, CHECKPOINTED})


def unwrap(obj: Any) -> Any:
    """The object inside any outer wrappers."""
    while (inner := _inner_name(obj)) is not None:
        obj = getattr(obj, inner)
    return obj


def plain_key(module: nn.Module, key: str) -> str:
    """The key without its wrappers' parts. A submodule that is merely called ``module`` stays."""
    if _INNER_NAMES.isdisjoint(key.split(".")):
        return key
    parts = []
    owner: nn.Module | None = module
    for part in key.split("."):
        # That wrapper's name is in the keys of parameters, but not in those of the state dict.
        while owner is not None and _inner_name(owner) == CHECKPOINTED != part:
            owner = child_of(owner, CHECKPOINTED)
        if part != _inner_name(owner):
            parts.append(part)
        owner = None if owner is None else child_of(owner, part)
    return ".".join(parts)


def plain_names(module: nn.Module) -> dict[torch.Tensor, str]:
    """The first plain key of each of the module's parameters."""
    return {parameter: plain_key(module, key) for key, parameter in module.named_parameters()}


def parameter_keys(module: nn.Module) -> set[str]:
    """The plain keys that are parameters, and not buffers or extra state."""
    return {plain_key(module, key) for key, _ in module.named_parameters(remove_duplicate=False)}


def plain_state(module: nn.Module) -> Any:
    """The module's state dict, with plain keys."""
    state = module.state_dict()
    plain: Any = OrderedDict((plain_key(module, key), value) for key, value in state.items())
    # A wrapper comes before the module that it wraps, whose version number therefore wins.
    versions = getattr(state, VERSIONS, {})
    setattr(plain, VERSIONS, OrderedDict((plain_key(module, key), value) for key, value in versions.items()))
    return plain


def with_plain_keys(saved: Any, current: Mapping[str, Any]) -> Any:
    """A saved state, less any wrapper's name that its writer has left in a key."""
    keys = {key: key if key in current else re.sub(rf"(^|(?<=\.)){COMPILED}\.", "", key) for key in saved}
    if all(key == plain for key, plain in keys.items()):
        return saved
    return OrderedDict((keys[key], value) for key, value in saved.items())


def load_plain_state(module: nn.Module, plain: Mapping[str, Any]) -> None:
    """Load a state dict with plain keys."""
    for key, (_, owner, name, *_) in vacant_buffers(module).items():
        if isinstance(value := plain.get(key), torch.Tensor):
            neighbours = [*owner.parameters(), *owner.buffers(), *module.parameters()]
            setattr(owner, name, torch.empty_like(value, device=neighbours[0].device if neighbours else None))
    prefixes = {key: plain_key(module, key) for key, _ in module.named_modules(remove_duplicate=False)}
    keys = {plain_key(module, key): key for key in module.state_dict()}
    state: Any = OrderedDict((keys.get(key, key), value) for key, value in plain.items())
    versions = getattr(plain, VERSIONS, {})
    setattr(state, VERSIONS, {key: versions[short] for key, short in prefixes.items() if short in versions})
    module.load_state_dict(state)


def vacant_buffers(module: nn.Module) -> dict[str, BufferSlot]:
    """The persistent buffers that are ``None`` until a forward pass fills them, by plain key."""
    vacant = (slot for slot in buffer_slots(module) if slot.tensor is None and slot.is_persistent)
    return {plain_key(module, slot.key): slot for slot in vacant}


def _inner_name(obj: object) -> str | None:
    replicates = isinstance(obj, Replica | nn.parallel.DistributedDataParallel | nn.DataParallel)
    return _REPLICATED if replicates else wrapped_child(obj)
