"""The frozen weights that a snapshot leaves out, and how a restore comes by them."""

from __future__ import annotations

import copy
from collections.abc import Mapping
from typing import Any

from torch import Tensor, nn

from brain_core.checkpoints.errors import CheckpointError
from brain_core.checkpoints.finiteness import kinds_in
from brain_core.checkpoints.origins import Origins, weights_in, without_idle_masters
from brain_core.distributed.shards import local_part
from brain_core.optim import in_model, is_optimizer

_FROZEN = "__brain_core_frozen__"


def without_frozen(parts: Mapping[str, Any], states: Mapping[str, Any], origins: Origins) -> dict[str, Any]:
    """The parts' states, with a digest in the place of each weight that is frozen and has never changed."""
    modules = {name: part for name, part in parts.items() if isinstance(part, nn.Module)}
    if all(weight.requires_grad for module in modules.values() for weight in module.parameters()):
        return dict(states)
    held = {name: weights_in(part, states[name]) for name, part in modules.items() if isinstance(states[name], dict)}
    weights = dict.fromkeys(weight for own in held.values() for weight in own.values())
    optimizers = {name: part for name, part in parts.items() if is_optimizer(part)}
    stepped = {each for part in optimizers.values() for each in in_model(part, list(getattr(part, "state", ())))}
    for weight in weights:
        if not (weight.requires_grad or weight in origins or weight in stepped or kinds_in(weight)):
            origins.of(weight)
    untouched = dict.fromkeys(filter(origins.is_untouched, weights))

    # Nothing announces a write to a frozen weight, as to an averaged teacher, so its first values would be lost to
    # the earliest snapshots. The smallest are kept once, as far as that takes no more room than those that train.
    room = sum(_size(weight) for weight in weights if weight.requires_grad)
    for weight in sorted(untouched, key=_size):
        origins[weight].rely_on(weight)
        if (room := room - _size(weight)) >= 0:
            origins[weight].keep(weight)

    reduced = dict(states)
    for name, own in held.items():
        reduced[name] = copy.copy(states[name])
        reduced[name].update({key: {_FROZEN: origins[own[key]].digest} for key in own if own[key] in untouched})
    for name, optimizer in optimizers.items():
        if isinstance(states[name], dict):
            reduced[name] = without_idle_masters(optimizer, states[name], untouched.__contains__)
    return reduced


def frozen_values(part: Any, state: Any, origins: Origins) -> dict[str, tuple[Tensor, Tensor]]:
    """By key, each weight that the part's snapshot leaves out, and the values that it had then.

    Raises:
        CheckpointError: If those are lost.
    """
    entries = state.items() if isinstance(part, nn.Module) and isinstance(state, dict) else ()
    digests = {key: value[_FROZEN] for key, value in entries if isinstance(value, dict) and _FROZEN in value}
    weights, found = weights_in(part, part.state_dict()) if digests else {}, {}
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
