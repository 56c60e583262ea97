"""Losses that are not the mean over the batch which the Brain takes them for."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from brain_core.checks.check import Check, Seen
from brain_core.checks.graph import LossGraph, below, kind, shape
from brain_core.checks.sandbox import Sandbox, distance
from brain_core.data.view import BatchView
from brain_core.stage import Stage
from brain_core.trees import children, rebuilt

_MATTERS = 0.05


class PaddingCounts(Check):
    """Half of the padding stays, since a convolution may reach into it, and a model may learn its end from it."""

    name = "padding_counts"
    cost = "The model trains on padding, and an example's result depends on the others in its batch."
    fix = "Mask the padding in the loss (labels of -100), in attention and in pooling, and pack it away from an RNN."
    stages = (Stage.TRAIN, Stage.VALID)

    def probe(self, sandbox: Sandbox) -> Seen:
        shares = _filled_shares(sandbox.batch)
        if shares is None or (share := float(shares.min())) > 0.8:
            return None
        row = int(shares.argmin())
        padded, trimmed = (_padded_to(sandbox, row, kept) for kept in (1.0, (1 + share) / 2))
        change = distance(*sandbox.gradients(padded, trimmed))
        if not change > _MATTERS:
            return None
        return f"With half as much padding, the gradient of one example changes by {change:.0%}."


class SummedLoss(Check):
    """A sum that is divided by a constant is taken to be meant."""

    name = "summed_loss"
    cost = "The gradient grows with the batch and is mostly clipped, and the reported losses follow the batch size."
    fix = "Return a mean over the examples, or over what batch_weight counts."

    def probe(self, sandbox: Sandbox) -> Seen:
        rows = [[0], [1], [0, 0], [1, 1], [0, 1]] if sandbox.size > 1 else [[0], [0], *[[0, 0]] * 3]
        batches = [sandbox.select(each) for each in rows]
        with sandbox.running(batches[0]) as result:
            scalars = below(LossGraph(result.loss).roots, lambda node: not shape(node))
            is_divided = any(kind(node) == "Div" and not shape(node) for node in scalars)
        first, second, first_twice, second_twice, both = map(sandbox.loss, batches)
        # Each example adds its own amount, whatever it is beside. A penalty on the weights comes once.
        is_additive = math.isclose(first_twice - first, both - second, rel_tol=1e-4) and math.isclose(
            second_twice - second, both - first, rel_tol=1e-4
        )
        weigh = self.context.brain.batch_weight
        if is_divided or not is_additive or abs(first_twice - first) <= abs(first) / 2:
            return None
        if weigh(batches[0]) == weigh(batches[2]):
            return None
        return f"compute_objectives gives {first:.4g} for one example, and {first_twice:.4g} for two copies of it."


class WrongBatchWeight(Check):
    """With one batch to an update, the weight has no effect on training."""

    name = "wrong_batch_weight"
    cost = "Accumulated batches and ranks do not add up to the gradient of one big batch."
    fix = "Override batch_weight to return what the loss is a mean over, such as the number of target tokens."
    stages = (Stage.TRAIN, Stage.VALID)

    def probe(self, sandbox: Sandbox) -> Seen:
        context = self.context
        if context.options.grad_accumulation_factor * context.mesh.data_ranks == 1:
            return None
        paddings = _trailing_repeats(sandbox.batch, sandbox.size)
        rows = [int(paddings.argmax()), int(paddings.argmin())]
        if rows[0] == rows[1]:
            return None
        parts = [sandbox.select([row]) for row in rows]
        whole, *gradients = sandbox.gradients(sandbox.select(rows), *parts)
        basis = torch.stack(gradients, 1)
        shares = torch.linalg.lstsq(basis, whole[:, None]).solution[:, 0]
        is_a_mean = distance(basis @ shares, whole) < 0.01 and abs(shares.sum() - 1) < 0.01
        weights = [float(context.brain.batch_weight(part)) for part in parts]
        counted = weights[0] / sum(weights)
        if not is_a_mean or abs(shares[0] - counted) < _MATTERS:
            return None
        return (
            f"Of a short and a long example, the short one makes {shares[0]:.0%} of the loss, but batch_weight "
            f"counts it as {counted:.0%}."
        )


def _is_padded_field(value: object) -> bool:
    return getattr(value, "_fields", None) == ("data", "lengths")


def _filled_shares(batch: Any) -> Tensor | None:
    """How much of each row is not padding, in a ``PaddedBatch`` or a batch with an ``attention_mask``."""
    fields = [value for _, value in children(batch) if _is_padded_field(value) and value.lengths.min() < 1]
    if fields:
        return torch.stack([field.lengths for field in fields]).amax(0)
    mask = batch.get("attention_mask") if isinstance(batch, Mapping) else None
    if not isinstance(mask, Tensor) or mask.ndim != 2 or (mask[:, 1:] > mask[:, :-1]).any():
        return None
    return mask.bool().float().mean(1)


def _padded_to(sandbox: Sandbox, row: int, share: float) -> Any:
    """A batch of that one example, with this share of the length that it has in the whole batch."""
    alone = sandbox.select([row])
    fields = dict(children(alone))
    mask = fields.get("attention_mask")
    for key, value in children(sandbox.batch):
        if _is_padded_field(value):
            length = value.data.shape[1]
            kept = length if value.lengths.min() == 1 else math.ceil(share * length)
            fields[key] = type(value)(value.data[[row], :kept], value.lengths[[row]] * length / kept)
        elif isinstance(mask, Tensor) and isinstance(value, Tensor) and value.shape[1:2] == mask.shape[1:]:
            padding = value[row, int(mask.count_nonzero()) :]
            if (padding == padding[0]).all():  # A decoder's labels may have the same width, and another length.
                fields[key] = value[[row], : math.ceil(share * mask.shape[1])]
    return rebuilt(alone, fields)


def _trailing_repeats(batch: Any, size: int) -> Tensor:
    """For each example, how many of its values equal its last: a measure of its padding, whatever the batch's form."""
    fields = (each for _, each in BatchView(batch).arrays() if isinstance(each, Tensor) and each.ndim > 1)
    tables = [each.flatten(1) for each in fields if len(each) == size]
    # A mask's row without padding is all one value, so a row counts only if it ends as some padded row does.
    return sum(((each == each[:, -1].mode().values).sum(1).cpu() for each in tables), torch.zeros(size))
