"""Telling a loss with fixed targets from one whose targets the model makes itself."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from brain_core.distributed.shards import local_part
from brain_core.host import to_host
from brain_core.tensors import is_dense
from brain_core.trees import leaves

# Kernels that are not deterministic may give a frozen encoder's outputs other last bits.
_CLOSE = 1e-3


class Constants(TorchFunctionMode):
    """Notes each value that enters the autograd graph without a gradient of its own: inputs, targets and weightings.

    With the same batch and random draws, a true objective has the same constants under any weights. Sampled actions,
    their rewards, bootstrapped targets and pseudo-labels depend on the weights, and then a lower loss proves nothing.

    Args:
        buffers: Tensors to leave out, since a pass moves them as it goes.
    """

    def __init__(self, buffers: Iterable[Tensor]) -> None:
        super().__init__()
        self._left_out = set(map(id, buffers))
        self._numbers: list[float] = []
        self._norms: list[Tensor] = []

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: tuple[Any, ...] = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        result = func(*args, **(kwargs or {}))
        outputs = result if isinstance(result, tuple | list) else [result]
        if torch.is_grad_enabled() and any(isinstance(each, Tensor) and each.requires_grad for each in outputs):
            for _, value in leaves((args, kwargs)):
                self._note(value)
        return result

    def fingerprint(self) -> list[float]:
        """One number for each constant."""
        return [*self._numbers, *to_host(self._norms)]

    def _note(self, value: object) -> None:
        if isinstance(value, int | float):
            self._numbers.append(value)
        elif isinstance(value, Tensor) and not (value.requires_grad or id(value) in self._left_out):
            values = local_part(value)
            # A mask that follows the activations only says which piece of a function applies.
            if is_dense(values) and values.dtype is not torch.bool:
                self._norms.append((values.abs() if values.is_complex() else values).float().nan_to_num(0, 0, 0).norm())


def are_the_same(first: list[float], second: list[float]) -> bool:
    """Whether two fingerprints are of the same constants."""
    pairs = zip(first, second, strict=False)
    return len(first) == len(second) and all(
        math.isclose(a, b, rel_tol=_CLOSE) or (a != a and b != b) for a, b in pairs
    )
