"""Tells state that has turned non-finite from state, such as an attention mask, that always was."""

from __future__ import annotations

import cmath
import itertools
import math
from typing import Any

import torch
from torch import Tensor, nn

from brain_core.checkpoints.errors import NonFiniteState
from brain_core.checkpoints.wrappers import parameter_keys
from brain_core.distributed.shards import local_part
from brain_core.trees import Address, spell, tensors

_CHUNK = 1 << 22


class Baseline:
    """Which of NaN, inf and -inf each tensor of one recoverable held when it was added or loaded."""

    def __init__(self, owner: object) -> None:
        self.owner = owner
        self._kinds: dict[Address, set[str]] = {}

    def accept(self, state: Any) -> None:
        """Take the state's non-finite values to be intended."""
        for address, kinds in _kinds_by_address(state).items():
            self._kinds.setdefault(address, set()).update(kinds)

    def fault(self, state: Any) -> tuple[str, str] | None:
        """The first tensor that holds kinds of non-finite value that it did not before, and those kinds."""
        for address, kinds in _kinds_by_address(state).items():
            if kinds and (new := set(kinds) - self._allowed(address)):
                return spell(address), " and ".join(sorted(new))
        return None

    def check(self, name: str, state: Any) -> None:
        """Raise ``NonFiniteState`` if there is such a tensor."""
        if (fault := self.fault(state)) is not None:
            raise NonFiniteState(
                f"Not saving a checkpoint: {fault[0]!r} of {name!r} has come to hold {fault[1]}. Earlier checkpoints "
                "are untouched; resume from one of them. If a buffer holds such values on purpose, add the "
                "recoverable after setting them."
            )

    def _allowed(self, address: Address) -> set[str]:
        if not isinstance(self.owner, nn.Module):
            return self._kinds.get(address, set())
        if address[0] in parameter_keys(self.owner):
            return self._kinds.get(address, set()) - {"NaN"}
        # A buffer that had no values yet may be a mask that is built on first use.
        return self._kinds.get(address, {"-inf"})


def _kinds_by_address(state: Any) -> dict[Address, list[str]]:
    """:func:`kinds_in` for each tensor that has numbers. A healthy state costs one read from each device."""
    found = {address: values for address, tensor in tensors(state) if (values := numbers_of(tensor)) is not None}
    sums: dict[torch.device, dict[Address, Tensor]] = {}
    for address, values in found.items():
        if values.element_size() > 1:
            total = values.sum()
            is_half = values.element_size() == 2  # Autocast refuses to stack the kind that is not its own.
            sums.setdefault(values.device, {})[address] = total.float() if is_half else total
    finite: set[Address] = set()
    for own in sums.values():
        finite.update(itertools.compress(own, map(cmath.isfinite, torch.stack([*own.values()]).tolist())))
    return {address: [] if address in finite else kinds_in(values) for address, values in found.items()}


def numbers_of(tensor: Any) -> Tensor | None:
    """This rank's floating-point values of a tensor, as a plain dense one; ``None`` if it has none."""
    if not isinstance(tensor, Tensor) or nn.parameter.is_lazy(tensor) or tensor.is_meta:
        return None
    values = tensor if type(tensor) is Tensor and not tensor.requires_grad else local_part(tensor)
    if values.is_nested or values.layout != torch.strided:
        values = (values.coalesce() if values.is_sparse else values).values()
    has_numbers = (values.is_floating_point() or values.is_complex()) and values.numel()
    return values if has_numbers and values.untyped_storage().nbytes() else None


def kinds_in(tensor: Any) -> list[str]:
    """Which of NaN, inf and -inf the tensor holds, in that order."""
    if (values := numbers_of(tensor)) is None:
        return []
    if values.is_complex():
        values = torch.view_as_real(values.resolve_conj())
    # A finite sum proves every term finite, in one pass and with no temporary. Float8 has no sum.
    if values.element_size() > 1 and math.isfinite(values.sum().item()):
        return []
    chunks = values.reshape(-1).split(_CHUNK)
    tests = {"NaN": torch.isnan, "inf": torch.isposinf, "-inf": torch.isneginf}
    return [kind for kind, test in tests.items() if any(test(widened(chunk)).any() for chunk in chunks)]


def is_mask(tensor: Any) -> bool:
    """Whether the tensor is an additive mask: zeros and -inf, and nothing else."""
    values = numbers_of(tensor)
    return values is not None and kinds_in(values) == ["-inf"] and bool(((values == 0) | values.isinf()).all())


def widened(values: Tensor) -> Tensor:
    """Float8 has few kernels, so it becomes fp32."""
    return values.float() if values.element_size() == 1 else values
