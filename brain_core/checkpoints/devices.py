"""Giving a state's tensors back on their devices. Saved state lies on the CPU, and an object may keep what it gets."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import nn

from brain_core.checkpoints.optimizers import is_standard
from brain_core.distributed.shards import is_sharded
from brain_core.optim import is_optimizer
from brain_core.trees import Address, replaced, spell, tensors


def devices_in(part: Any, state: Any, *, with_shards: bool = False) -> dict[str, str]:
    """By its address, the accelerator of each tensor in the part's state that a load would not put there itself.

    A checkpoint may give a sharded tensor back whole, and so too large for the device. Only a snapshot lists shards.
    """
    return {
        spell(address): str(tensor.device)
        for address, tensor in tensors(state)
        if _is_on_accelerator(tensor)
        and (with_shards or not is_sharded(tensor))
        and not _is_placed_by_torch(part, state, address)
    }


def placed(state: Any, devices: Mapping[str, str]) -> Any:
    """The state with the tensors at those addresses on those devices."""
    found = ((at, tensor) for at, tensor in tensors(state) if spell(at) in devices)
    return replaced(state, {at: tensor.to(devices[spell(at)]) for at, tensor in found}) if devices else state


def device_of_weights(parts: Iterable[Any]) -> str:
    """Where a tensor goes that another process had on its accelerator."""
    weights = (weight for part in parts if isinstance(part, nn.Module) for weight in part.parameters())
    return next((str(weight.device) for weight in weights if _is_on_accelerator(weight)), "cpu")


def _is_on_accelerator(tensor: torch.Tensor) -> bool:
    return tensor.device.type not in ("cpu", "meta")


def _is_placed_by_torch(part: Any, state: Any, address: Address) -> bool:
    """A module copies into its parameters and buffers, and an optimizer casts each parameter's state."""
    if isinstance(part, nn.Module):
        return not str(address[0]).endswith("_extra_state")
    if is_optimizer(part) and is_standard(state):
        return address[0] in ("state", "master_weights") and isinstance(address[1], int)
    return False
