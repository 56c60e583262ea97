"""Moving modules to the run's device, less what has been put elsewhere on purpose."""

from __future__ import annotations

import torch
from torch import Tensor, nn

from brain_core.distributed.shards import is_sharded
from brain_core.torch_private import convert_tensors


def place(modules: nn.ModuleDict, device: torch.device) -> None:
    """Shards stay where they are, since they may be offloaded, and the meta device has nothing to move."""
    kept = dispatched(modules)
    for module in modules.values():
        if len({weight.device for weight in module.parameters() if not (weight.is_cpu or weight.is_meta)}) > 1:
            kept.update(module.parameters(), module.buffers())
    convert_tensors(modules, lambda each: each if each in kept or each.is_meta or is_sharded(each) else each.to(device))


def dispatched(modules: nn.Module) -> set[Tensor]:
    """The tensors that Accelerate's hooks move, as under a ``device_map``. Offloaded ones are on the meta device."""
    hooked = (module for module in modules.modules() if "_hf_hook" in vars(module))
    return {tensor for module in hooked for tensor in (*module.parameters(), *module.buffers())}
