"""A term of the loss that has lost its gradient."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from torch import Tensor
from torch.overrides import TorchFunctionMode

from brain_core.checks.check import Check, Seen
from brain_core.checks.graph import LossGraph, Node
from brain_core.checks.sandbox import Inconclusive, Sandbox
from brain_core.checks.source import present_place
from brain_core.optim import model_parameters_of

_ADDITIONS = frozenset({"add", "add_", "__add__", "__radd__", "__iadd__"})
_SUBTRACTIONS = frozenset({"sub", "sub_", "__sub__", "__rsub__", "__isub__"})


class _Sum(NamedTuple):
    """An addition or a subtraction of two scalars."""

    is_difference: bool
    values: list[float]
    have_gradients: list[bool]
    node: Node
    place: str


class ConstantLossTerm(Check):
    """``a + (b - a).detach()`` reports one value and trains on another, on purpose."""

    name = "constant_loss_term"
    cost = "The term shows in the reported loss, but has no effect on training."
    fix = "Compute it without .item(), .detach(), .data, argmax, NumPy or torch.tensor(...)."

    def probe(self, sandbox: Sandbox) -> Seen:
        before = _sums_of(sandbox)
        if all(all(each.have_gradients) for each in before):
            return None
        if [each.values for each in _sums_of(sandbox)] != [each.values for each in before]:
            raise Inconclusive
        optimizers = self.context.optimizers.named.values()
        with sandbox.nudging(
            {weight for each in optimizers for weight in model_parameters_of(each) if weight.requires_grad}
        ):
            after = _sums_of(sandbox)
        seen = None
        for old, new in zip(before, after, strict=True):
            moves = [not math.isclose(a, b, rel_tol=1e-4) for a, b in zip(old.values, new.values, strict=True)]
            is_cut = any(moved and not kept for moved, kept in zip(moves, old.have_gradients, strict=True))
            if old.is_difference and all(moves) and (is_cut or old.node is None):
                return None
            if is_cut and old.node is not None and not old.is_difference:
                seen = seen or f"A term that depends on the weights is added to the loss without a gradient{old.place}."
        return seen


class _Sums(TorchFunctionMode):
    def __init__(self) -> None:
        super().__init__()
        self.found: list[_Sum] = []

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: tuple[Any, ...] = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        name = getattr(func, "__name__", "")
        if name not in _ADDITIONS | _SUBTRACTIONS or len(args) != 2 or not all(map(_is_scalar, args)):
            return func(*args, **(kwargs or {}))
        values = [float(each.detach() if isinstance(each, Tensor) else each) for each in args]
        have_gradients = [isinstance(each, Tensor) and each.requires_grad for each in args]
        result = func(*args, **(kwargs or {}))
        place = present_place() if any(have_gradients) and not all(have_gradients) else ""
        self.found.append(_Sum(name in _SUBTRACTIONS, values, have_gradients, result.grad_fn, place))
        return result


def _is_scalar(value: object) -> bool:
    return isinstance(value, int | float) or (
        isinstance(value, Tensor) and value.numel() == 1 and not value.is_complex()
    )


def _sums_of(sandbox: Sandbox) -> list[_Sum]:
    """Those of one pass. One that does not lead to the loss has no node."""
    sums = _Sums()
    with sandbox.running(sandbox.batch, training=True, around=sums) as result:
        nodes = set(LossGraph(result.loss).nodes)
    return [each._replace(node=each.node in nodes or None) for each in sums.found]
