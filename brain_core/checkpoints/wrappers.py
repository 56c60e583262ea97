"""A module's state under the keys that it would have without ``torch.compile`` and DDP, at any depth."""

from __future__ import annotations

import sys
from collections import OrderedDict
from collections.abc import Mapping
from typing import Any

import torch
from torch import nn

from brain_core.distributed.replica import Replica


def unwrap(obj: Any) -> Any:
    """The object inside any outer wrappers."""
    while (inner := _inner_name(obj)) is not None:
        obj = getattr(obj, inner)
    return obj


def plain_key(module: nn.Module, key: str) -> str:
    """The key without its wrappers' parts. A submodule that is merely called ``module`` stays."""
    parts = []
    owner: nn.Module | None = module
    for part in key.split("."):
        if part != _inner_name(owner):
            parts.append(part)
        children: Any = () if owner is None else owner._modules
        owner = children[part] if part in children else None  # noqa: SIM401 (scripted modules lack .get)
    return ".".join(parts)


def plain_state(module: nn.Module) -> Any:
    """The module's state dict, with plain keys."""
    state = module.state_dict()
    plain: Any = OrderedDict((plain_key(module, key), value) for key, value in state.items())
    # A wrapper comes before the module that it wraps, whose version number therefore wins.
    versions = getattr(state, "_metadata", {})
    plain._metadata = OrderedDict((plain_key(module, key), value) for key, value in versions.items())
    return plain


def load_plain_state(module: nn.Module, plain: Mapping[str, Any]) -> None:
    """Load a state dict with plain keys."""
    for key, (owner, name) in vacant_buffers(module).items():
        if isinstance(value := plain.get(key), torch.Tensor):
            neighbours = [*owner.parameters(), *owner.buffers(), *module.parameters()]
            setattr(owner, name, torch.empty_like(value, device=neighbours[0].device if neighbours else None))
    prefixes = {key: plain_key(module, key) for key, _ in module.named_modules(remove_duplicate=False)}
    keys = {plain_key(module, key): key for key in module.state_dict()}
    state: Any = OrderedDict((keys.get(key, key), value) for key, value in plain.items())
    versions = getattr(plain, "_metadata", {})
    state._metadata = {key: versions[short] for key, short in prefixes.items() if short in versions}
    module.load_state_dict(state)


def vacant_buffers(module: nn.Module) -> dict[str, tuple[nn.Module, str]]:
    """The persistent buffers that are ``None`` until a forward pass fills them, by plain key."""
    return {
        plain_key(module, f"{prefix}.{name}".lstrip(".")): (owner, name)
        for prefix, owner in module.named_modules()
        for name, buffer in owner._buffers.items()
        if buffer is None and name not in owner._non_persistent_buffers_set
    }


def _inner_name(obj: object) -> str | None:
    if isinstance(obj, Replica | nn.parallel.DistributedDataParallel | nn.DataParallel):
        return "module"
    # Importing dynamo takes a second, and nothing can have been compiled without it.
    compiled = getattr(sys.modules.get("torch._dynamo.eval_frame"), "OptimizedModule", ())
    return "_orig_mod" if isinstance(obj, compiled) else None
