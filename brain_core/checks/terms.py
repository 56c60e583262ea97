"""A term of the loss that has lost its gradient."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from torch import Tensor
from torch.overrides import TorchFunctionMode

from brain_core.checks.check import Check, Seen
from brain_core.checks.graph import VIEWS, LossGraph, Node, below, inputs, kind
from brain_core.checks.sandbox import Inconclusive, Sandbox
from brain_core.checks.source import present_place
from brain_core.optim import model_parameters_of

_ADDITIONS = frozenset({"add", "add_", "__add__", "__radd__", "__iadd__"})
_SUBTRACTIONS = frozenset({"sub", "sub_", "__sub__", "__rsub__", "__isub__"})


class _Sum(NamedTuple):
    """An addition or a subtraction of two scalars. It ``is_a_term`` if only sums and constant factors follow it."""

    is_difference: bool
    values: list[float]
    have_gradients: list[bool]
    node: Node
    is_in_graph: bool
    is_a_term: bool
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
            if old.is_difference and all(moves) and (is_cut or not old.is_in_graph):
                return None
            if is_cut and old.is_a_term and not old.is_difference:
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
        self.found.append(_Sum(name in _SUBTRACTIONS, values, have_gradients, result.grad_fn, False, False, place))
        return result


def _is_scalar(value: object) -> bool:
    return isinstance(value, int | float) or (
        isinstance(value, Tensor) and value.numel() == 1 and not value.is_complex()
    )


def _is_linear(node: Node) -> bool:
    is_scaling = len(inputs(node)) == 1 and (kind(node) == "Mul" or (kind(node) == "Div" and node.next_functions[0][0]))
    return bool(is_scaling) or kind(node) in VIEWS | {"Add", "Sub", "Neg", "Sum", "Mean"}


def _sums_of(sandbox: Sandbox) -> list[_Sum]:
    """Those of one pass."""
    sums = _Sums()
    with sandbox.running(sandbox.batch, training=True, around=sums) as result:
        graph = LossGraph(result.loss)
        nodes = set(graph.nodes)
        terms = set(below(graph.roots, _is_linear))
    return [
        each._replace(node=None, is_in_graph=each.node in nodes, is_a_term=each.node in terms) for each in sums.found
    ]
