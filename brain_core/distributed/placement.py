"""Moving modules to the run's device, less what has been put elsewhere on purpose."""

from __future__ import annotations

import torch
from torch import Tensor, nn

from brain_core.distributed.shards import is_sharded
from brain_core.torch_private import convert_tensors


def place(modules: nn.ModuleDict, device: torch.device) -> None:
    """Shards stay where they are, since they may be offloaded, and the meta device has nothing to move."""
    spanning = nn.ModuleList(filter(_spans_accelerators, modules.values()))
    kept = {*dispatched(modules), *spanning.parameters(), *spanning.buffers()}

    def moved(tensor: Tensor) -> Tensor:
        return tensor if tensor in kept or tensor.is_meta or is_sharded(tensor) else tensor.to(device)

    for module in modules.values():
        if module not in spanning:
            convert_tensors(module, moved)


def dispatched(modules: nn.Module) -> set[Tensor]:
    """The tensors that Accelerate's hooks move, as under a ``device_map``. Offloaded ones are on the meta device."""
    hooked = (module for module in modules.modules() if "_hf_hook" in vars(module))
    return {tensor for module in hooked for tensor in (*module.parameters(), *module.buffers())}


def _spans_accelerators(module: nn.Module) -> bool:
    return len({weight.device for weight in module.parameters() if not (weight.is_cpu or weight.is_meta)}) > 1
