"""Tells state that has turned non-finite from state, such as an attention mask, that always was."""

from __future__ import annotations

import math
from typing import Any

import torch

from brain_core.checkpoints.errors import NonFiniteState
from brain_core.checkpoints.sharded import local_part
from brain_core.checkpoints.trees import Address, spell, tensors
from brain_core.checkpoints.wrappers import plain_key

_CHUNK = 1 << 22


class Baseline:
    """Which of NaN, inf and -inf each tensor of one recoverable held when it was added or loaded."""

    def __init__(self, owner: object) -> None:
        self.owner = owner
        self._kinds: dict[Address, set[str]] = {}

    def accept(self, state: Any) -> None:
        """Take the state's non-finite values to be intended."""
        for address, tensor in tensors(state):
            if (kinds := _nonfinite_kinds(tensor)) is not None:
                self._kinds.setdefault(address, set()).update(kinds)

    def check(self, name: str, state: Any) -> None:
        """Raise ``NonFiniteState`` if a tensor holds a kind of non-finite value that it did not before."""
        for address, tensor in tensors(state):
            if (kinds := _nonfinite_kinds(tensor)) and (new := kinds - self._allowed(address)):
                raise NonFiniteState(
                    f"Not saving a checkpoint: {spell(address)!r} of {name!r} has come to hold "
                    f"{' and '.join(sorted(new))}. Earlier checkpoints are untouched; resume from one of "
                    "them. If a buffer holds such values on purpose, add the recoverable after setting them."
                )

    def _allowed(self, address: Address) -> set[str]:
        module = self.owner
        if not isinstance(module, torch.nn.Module):
            return self._kinds.get(address, set())
        parameters = {plain_key(module, key) for key, _ in module.named_parameters(remove_duplicate=False)}
        if address[0] in parameters:
            return self._kinds.get(address, set()) - {"NaN"}
        # A buffer that had no values yet may be a mask that is built on first use.
        return self._kinds.get(address, {"-inf"})


def _nonfinite_kinds(tensor: torch.Tensor) -> set[str] | None:
    """None for a tensor that has no floating-point values to look at."""
    if torch.nn.parameter.is_lazy(tensor) or tensor.is_meta or tensor.numel() == 0:
        return None
    values = local_part(tensor.detach())
    if values.layout != torch.strided:
        values = (values.coalesce() if values.is_sparse else values).values()
    if values.is_complex():
        values = torch.view_as_real(values.resolve_conj())
    if not values.is_floating_point():
        return None
    # A finite sum proves every term finite, in one pass and with no temporary. Float8 has no sum.
    if values.element_size() > 1 and math.isfinite(values.sum().item()):
        return set()
    kinds = set()
    for chunk in values.reshape(-1).split(_CHUNK):
        wide = chunk if chunk.element_size() > 1 else chunk.float()
        found = {"NaN": wide.isnan(), "inf": wide.isposinf(), "-inf": wide.isneginf()}
        kinds |= {kind for kind, mask in found.items() if mask.any()}
    return kinds
