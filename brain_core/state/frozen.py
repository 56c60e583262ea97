"""The frozen weights that a snapshot leaves out, and how a restore gets their values."""

from __future__ import annotations

import copy
from collections.abc import Mapping
from typing import Any

from torch import Tensor, nn

from brain_core.checkpoints.errors import CheckpointError
from brain_core.checkpoints.finiteness import kinds_in
from brain_core.checkpoints.hooks import find_save_hook
from brain_core.checkpoints.origins import Origins, weights_in, without_idle_masters
from brain_core.distributed.shards import local_part
from brain_core.optim import in_model, is_optimizer

_FROZEN = "__brain_core_frozen__"
_EXTRA_ROOM = 16 * 2**20  # For what a teacher has beyond its student's trainable weights.


def note_frozen(parts: Mapping[str, Any], origins: Origins) -> None:
    """Have snapshots leave out each weight of the parts that is frozen, and is not known to have changed."""
    modules = [part for part in parts.values() if isinstance(part, nn.Module) and find_save_hook(part) is None]
    if not any(origins.is_frozen(weight) for module in modules for weight in module.parameters()):
        return
    weights = dict.fromkeys(each for module in modules for each in weights_in(module, module.state_dict()).values())
    optimizers = filter(is_optimizer, parts.values())
    stepped = {each for part in optimizers for each in in_model(part, list(getattr(part, "state", ())))}
    for weight in weights:
        if origins.is_frozen(weight) and not (weight in origins or weight in stepped or kinds_in(weight)):
            origins.of(weight)

    # A write to a frozen weight, such as an averaged teacher's, comes unannounced and would lose the values that
    # earlier snapshots need. So copy the smallest frozen weights once, up to about the trainable weights' size.
    room = _EXTRA_ROOM + sum(_size(weight) for weight in weights if not origins.is_frozen(weight))
    for weight in sorted(filter(origins.is_untouched, weights), key=_size):
        origins[weight].rely_on(weight)
        if (room := room - _size(weight)) >= 0:
            origins[weight].keep(weight)


def without_frozen(parts: Mapping[str, Any], states: Mapping[str, Any], origins: Origins) -> dict[str, Any]:
    """The parts' states, with a digest for each untouched weight that was noted, or that a checkpoint left out."""
    reduced = dict(states)
    left_out = set()
    for name, part in parts.items():
        if isinstance(part, nn.Module) and isinstance(states[name], dict):
            reduced[name] = copy.copy(states[name])
            for key, weight in weights_in(part, states[name]).items():
                if origins.is_untouched(weight) and origins[weight].is_relied_on:
                    reduced[name][key] = {_FROZEN: origins[weight].digest}
                    left_out.add(weight)
    for name, part in parts.items():
        if is_optimizer(part) and isinstance(states[name], dict):
            reduced[name] = without_idle_masters(part, states[name], left_out.__contains__)
    return reduced


def frozen_values(part: Any, state: Any, origins: Origins) -> dict[str, tuple[Tensor, Tensor]]:
    """By key, each weight that the part's snapshot leaves out, and the values that it had then.

    Raises:
        CheckpointError: If a weight's values have been overwritten.
    """
    entries = state.items() if isinstance(part, nn.Module) and isinstance(state, dict) else ()
    digests = {key: value[_FROZEN] for key, value in entries if isinstance(value, dict) and _FROZEN in value}
    weights = weights_in(part, part.state_dict()) if digests else {}
    found = {}
    for key, digest in digests.items():
        weight = weights.get(key)
        values = None if weight is None or origins.of(weight).digest != digest else origins[weight].values(weight)
        if weight is None or values is None:
            raise CheckpointError(
                f"The snapshot leaves out {key!r}, which was frozen then and has been overwritten since. To have "
                "every snapshot hold such a weight, let it require gradients or make it a buffer."
            )
        found[key] = weight, values
    return found


def _size(weight: Tensor) -> int:
    return local_part(weight).nbytes
