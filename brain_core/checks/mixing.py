"""Examples of one batch that affect each other's predictions."""

from __future__ import annotations

import torch
from torch import Tensor

from brain_core.checkpoints.wrappers import plain_key
from brain_core.checks.check import Check, Seen
from brain_core.checks.graph import LossGraph, Node, axis, inputs, kind, place, recording_lines, shape
from brain_core.checks.losses import is_softmax
from brain_core.checks.sandbox import Inconclusive, Sandbox
from brain_core.distributed.shards import joined
from brain_core.stage import Stage
from brain_core.trees import is_container, is_record, leaves

# A batch of such a size shows which dimension of a prediction is the examples'.
_SIZES = (5, 7, 11, 13, 17)


class MixedExamples(Check):
    """Batch statistics and contrastive scores mix examples on purpose, but treat them all alike, in any order."""

    name = "mixed_examples"
    cost = "A prediction depends on the rest of its batch, and the model cannot learn what it was meant to."
    fix = "Check batch_first, the dim of each softmax, and any view or reshape that stands for a transpose."
    stages = (Stage.VALID, Stage.TRAIN)  # Mixup is for training only.

    def probe(self, sandbox: Sandbox) -> Seen:
        if sandbox.size < 2:
            return None
        with sandbox.running(sandbox.batch) as result:
            taken = {size for each in _outputs(result.predictions) for size in each.shape if size != sandbox.size}
        count, other_count, *_ = (size for size in _SIZES if size not in taken)
        rest = [row % sandbox.size for row in range(count - 2)]
        # Both examples are among the rest too, so that each batch is padded alike.
        usual, again, replaced, swapped = (
            _later_rows(sandbox, [*first, *rest]) for first in ((0, 1), (0, 1), (1, 1), (1, 0))
        )
        if not usual or any(map(_differ, usual, again)):
            raise Inconclusive
        named = self.context.modules.named_modules()
        time_first = next((name for name, module in named if getattr(module, "batch_first", None) is False), None)
        suspect = f" {plain_key(self.context.modules, time_first)} has batch_first=False." if time_first else ""
        mixes = all(map(_differ, usual, replaced))
        if mixes and all(map(_differ, usual, swapped)):
            return f"Swapping two examples changes the predictions for the others.{suspect}"
        # Attention over the examples changes nothing where all have the same token, as at a class token.
        if (mixes or time_first) and _softmax_over_batch(sandbox, other_count) is not None:
            where = _softmax_over_batch(sandbox, count)
            return None if where is None else f"A softmax or an attention runs over the examples{where}.{suspect}"
        return None


def _softmax_over_batch(sandbox: Sandbox, count: int) -> str | None:
    """The place of a softmax over a dimension of that size, in a batch of so many examples."""
    with sandbox.running(
        sandbox.select(row % sandbox.size for row in range(count)), around=recording_lines()
    ) as result:
        nodes = LossGraph(*_outputs(result.predictions)).nodes
        return next((place(node) for node in nodes if _normalises_over(node, count)), None)


def _outputs(predictions: object) -> list[Tensor]:
    found = leaves(predictions, lambda value: is_container(value) or is_record(value), depth=4)
    return [each for _, each in found if isinstance(each, Tensor) and each.requires_grad]


def _later_rows(sandbox: Sandbox, rows: list[int]) -> list[Tensor]:
    """The predictions for all examples but the first two, from each output that has one dimension for them."""
    count = len(rows)
    with sandbox.running(sandbox.select(rows)) as result:
        own = [joined(each).cpu() for each in _outputs(result.predictions) if each.shape.count(count) == 1]
    return [each.movedim(each.shape.index(count), 0)[2:] for each in own]


def _differ(first: Tensor, second: Tensor) -> bool:
    """Whether the values are further apart than rounding explains."""
    if first.shape != second.shape:
        raise Inconclusive
    tolerance = max(1e-5, 4 * torch.finfo(first.dtype).eps)
    first, second = (each.nan_to_num(0, 0, 0) for each in (first, second))
    return bool((first - second).abs().max() > tolerance * first.abs().max())


def _normalises_over(node: Node, count: int) -> bool:
    """Whether the node is a softmax over a dimension of that size, other than of one square table of similarities."""
    if "Attention" in kind(node):
        return shape(node)[-2] == count
    if kind(node) == "Div" and is_softmax(node):
        return shape(node) != (count, count) and shape(node)[axis(inputs(node)[1])] == count
    is_a_softmax = kind(node) in ("Softmax", "SafeSoftmax", "LogSoftmax")
    return is_a_softmax and shape(node) != (count, count) and shape(node)[axis(node)] == count
