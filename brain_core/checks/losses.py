"""Mistakes in how the loss function takes the model's output."""

from __future__ import annotations

import torch

from brain_core.checks.check import Check, Seen
from brain_core.checks.graph import (
    LINEAR,
    VIEWS,
    LossGraph,
    Node,
    axis,
    below,
    inputs,
    kind,
    place,
    saved,
    shape,
    source,
)
from brain_core.data.view import BatchView

_DISTANCES = frozenset({"MseLoss", "SmoothL1Loss", "HuberLoss"})
_ELEMENTWISE = (
    _DISTANCES
    | VIEWS
    | {"Add", "Sub", "Rsub", "Mul", "Div", "Neg", "Abs", "Pow", "Sqrt", "Exp", "Log", "Log1P", "Cosh", "Where"}
    | {"Clamp", "ClampMin", "Relu", "Softplus", "Minimum", "Maximum", "Expand"}
)
_SELECTIONS = VIEWS | {"Slice", "Select", "Index"}
_ON_LOGITS = {
    "LogSoftmax": "cross_entropy or log_softmax",
    "Softmax": "softmax",
    "Logsumexp": "logsumexp",
    "BinaryCrossEntropyWithLogits": "binary_cross_entropy_with_logits",
    "LogSigmoid": "logsigmoid",
    "Sigmoid": "sigmoid",
    "Softplus": "softplus",
}
_LOGARITHMS = _ON_LOGITS.keys() - {"Softmax", "Sigmoid"} | {"Log", "BinaryCrossEntropy"}
_BEFORE_A_LOGARITHM = _SELECTIONS | {"Softmax", "Sigmoid", "Gather", "Add", "Rsub", "Clamp", "ClampMin"}
_STEPS_TO_A_LOGARITHM = 5
_ON_LOG_PROBABILITIES = {"NllLoss": "nll_loss", "NllLoss2D": "nll_loss", "CtcLoss": "ctc_loss"}


class BroadcastLoss(Check):
    """A column against a vector gives a square. Pairwise losses make one on purpose, with an axis added for it."""

    name = "broadcast_loss"
    cost = "Each example meets every other one's target, so the model learns to predict the mean."
    fix = "Give both sides one shape, as with squeeze(1) on the side that has a dimension too many."

    def on_graph(self, graph: LossGraph) -> Seen:
        squares = [node for node in graph.tail if kind(node) in ("Sub", "Mul", "Expand") and _is_square(shape(node))]
        if not squares or any(map(_is_pairwise, squares)):
            return None
        for node in squares:
            if (operand := _stretched(node)) and _is_only_averaged(node, graph) and not _is_given(node, graph):
                return f"The loss broadcasts the shape {list(operand)} to {list(shape(node))}{place(node)}."
        return None


class DoubleActivation(Check):
    name = "double_activation"
    cost = "The loss sees logits between 0 and 1, so it cannot get near 0, and the gradients are weak."
    fix = "Give the loss the logits, and apply the activation only where probabilities are needed."

    def on_graph(self, graph: LossGraph) -> Seen:
        for node in graph.tail:
            if kind(node) in _ON_LOGITS and (first := source(node, _SELECTIONS | {"Neg"})) is not None:
                is_sigmoid = kind(first) == "Sigmoid" and kind(node) != "Logsumexp"  # The latter may pool scores.
                if (is_sigmoid or is_softmax(first)) and _is_a_likelihood(node, graph):
                    applied = "sigmoid" if is_sigmoid else "softmax"
                    return f"The result of a {applied}{place(first)} goes into {_ON_LOGITS[kind(node)]}{place(node)}."
        return None


class MissingLogSoftmax(Check):
    """``nll_loss`` also serves to gather values, which then go through more than a mean."""

    name = "missing_log_softmax"
    cost = "This is not a likelihood: the loss can fall without the predictions getting better."
    fix = "Apply log_softmax over the classes first, or give the logits to cross_entropy."

    def on_graph(self, graph: LossGraph) -> Seen:
        for node in below(graph.roots, lambda each: kind(each) in VIEWS | {"Add", "Mul", "Div", "Mean", "Sum"}):
            if kind(node) not in _ON_LOG_PROBABILITIES:
                continue
            path = below(inputs(node), lambda each: kind(each) in _SELECTIONS)
            if any(len(graph.consumers[each]) > 1 for each in path):  # They may be normalised by another term.
                continue
            made = path[-1]
            if kind(made) in LINEAR or (kind(made) == "Add" and _has_linear_operand(made)):
                given = "logits, not log-probabilities"
            elif is_softmax(made) and node in graph.roots:
                given = "probabilities, not log-probabilities"
            elif kind(made) == "LogSoftmax" and _is_over_other_dimension(path, node):
                given = f"a log_softmax over dimension {axis(made)} of {list(shape(made))}, which is not the classes"
            else:
                continue
            return f"{_ON_LOG_PROBABILITIES[kind(node)]} is given {given}{place(node)}."
        return None


class BlankInTargets(Check):
    name = "blank_in_targets"
    cost = "CTC cannot tell that symbol from silence, so the model never learns to emit it."
    fix = "Give the blank an index of its own, and pass that as blank=."

    def on_graph(self, graph: LossGraph) -> Seen:
        for node in graph.tail:
            if kind(node) == "CtcLoss" and (targets := saved(node, "targets")) is not None:
                targets = targets.cpu()
                if targets.ndim == 2:
                    lengths = torch.as_tensor(saved(node, "target_lengths")).cpu()
                    targets = targets[torch.arange(targets.shape[1]) < lengths[:, None]]
                if (targets == (blank := saved(node, "blank"))).any():
                    return f"The targets of ctc_loss hold {blank}, which is its blank{place(node)}."
        return None


def _is_over_other_dimension(path: list[Node], loss: Node) -> bool:
    """Whether the softmax at the end of the path is over something else than the loss's classes, by their number."""
    classes = shape(path[0])[2 if kind(loss) == "CtcLoss" else 1]
    return classes in shape(path[-1]) and shape(path[-1])[axis(path[-1])] != classes


def is_softmax(node: Node) -> bool:
    """Whether the node is a softmax: torch's, or one that is written out."""
    kinds = [kind(each) for each in inputs(node)]
    written_out = (kind(node), kinds) in (("Exp", ["LogSoftmax"]), ("Div", ["Exp", "Sum"]))
    return kind(node) == "Softmax" or written_out


def _is_a_likelihood(node: Node, graph: LossGraph) -> bool:
    """Whether the node takes a logarithm, or one soon follows. A plain softmax may only weight the parts of a model."""
    following = [node]
    for _ in range(_STEPS_TO_A_LOGARITHM):
        if any(kind(each) in _LOGARITHMS for each in following):
            return True
        following = [each for step in following if kind(step) in _BEFORE_A_LOGARITHM for each in graph.consumers[step]]
    return False


def _has_linear_operand(node: Node) -> bool:
    """Whether the sum is a matrix product and its bias."""
    operands = [below([each], lambda step: kind(step) in VIEWS)[-1] for each in inputs(node)]
    return sorted(map(kind, operands)) == ["AccumulateGrad", "Mm"]


def _is_square(size: tuple[int, ...]) -> bool:
    """In a cube, the number of examples is only by chance that of something else."""
    return len(size) > 1 and size[0] == size[1] > 1 and size[2:] != size[:1]


def _is_given(node: Node, graph: LossGraph) -> bool:
    """Whether the batch has a field of the square's own shape, and no target that could have been stretched to it."""
    count, _, *rest = size = shape(node)
    shapes = {tuple(array.shape) for _, array in BatchView(graph.batch).arrays()}
    return size in shapes and shapes.isdisjoint([(count, *rest), (count, 1, *rest)])


def _is_pairwise(node: Node) -> bool:
    """Whether the model's outputs meet each other, as in a ranking loss or an energy score."""
    sizes = {shape(*edge) for edge in node.next_functions if edge[0] is not None}
    return any(size[:2] == (1, shape(node)[1]) for size in sizes)


def _stretched(node: Node) -> tuple[int, ...] | None:
    """The shape of an operand that has one row for each example, and that the operator has made a square of."""
    count, _, *rest = size = shape(node)
    if kind(node) == "Mul":  # A mask or a matrix of weights is square already.
        factors = (saved(node, name) for name in ("self", "other"))
        if any(factor is not None and tuple(factor.shape) == size for factor in factors):
            return None
    operands = [edge for edge in node.next_functions if edge[0] is not None]
    if any(shape(*edge) == size for edge in operands):
        return None
    for edge in operands:
        if shape(*edge) in ((count, 1, *rest), (count, *rest)) and kind(edge[0]) not in ("Unsqueeze", "AccumulateGrad"):
            return shape(*edge)
    return None


def _is_only_averaged(node: Node, graph: LossGraph) -> bool:
    """Whether all that follows works element by element, up to a mean or a sum of the whole."""
    pending = [node]
    seen = set()
    while pending:
        for consumer in graph.consumers[pending.pop()]:
            if consumer not in seen and shape(consumer):
                if kind(consumer) not in _ELEMENTWISE | {"Mean", "Sum"}:
                    return False
                seen.add(consumer)
                pending.append(consumer)
    return True
