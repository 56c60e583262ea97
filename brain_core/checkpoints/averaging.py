"""The mean of several state dicts, read one at a time."""

from __future__ import annotations

import copy
from collections.abc import Iterable
from typing import Any

import torch

from brain_core.checkpoints.errors import CheckpointError
from brain_core.trees import replaced, spell, tensors


def average(states: Iterable[Any]) -> Any:
    """Average floating-point tensors in fp32 or better. Counters and all else come from the first state."""
    remaining = iter(states)
    first = next(remaining)
    originals = dict(tensors(first))
    sums = {
        address: tensor.detach().to(_wide(tensor), copy=True)
        for address, tensor in originals.items()
        if tensor.is_floating_point() or tensor.is_complex()
    }
    shapes = {(address, tensor.shape) for address, tensor in originals.items()}
    count = 1
    for state in remaining:
        found = dict(tensors(state))
        if differing := shapes ^ {(address, tensor.shape) for address, tensor in found.items()}:
            raise CheckpointError(
                f"Cannot average checkpoints that differ in {min(spell(at) for at, _ in differing)!r}. "
                "Choose those of one model with ckpt_predicate."
            )
        for address, total in sums.items():
            total += found[address].detach().to(total.dtype)
        count += 1
    means = {address: total.div_(count).to(originals[address].dtype) for address, total in sums.items()}
    others = {address: copy.deepcopy(tensor) for address, tensor in originals.items() if address not in sums}
    return replaced(first, means | others)


def _wide(tensor: torch.Tensor) -> torch.dtype:
    return tensor.dtype if tensor.element_size() >= 4 else torch.float32
