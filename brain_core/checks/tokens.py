"""Mistakes of a model that predicts the next token. Its graph shows both the tokens that it read and its targets."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.graph import GradientEdge

from brain_core.checks.check import Check, Seen
from brain_core.checks.graph import (
    LossGraph,
    Node,
    axis,
    below,
    inputs,
    is_layer,
    kind,
    place,
    recording_lines,
    saved,
    shape,
    signed,
)
from brain_core.checks.sandbox import Sandbox

_FEWEST_TARGETS = 8
_MOST_EMBEDDINGS = 8
# Not all targets are among the inputs: the last one of a row is often an end mark.
_MATCHES = 0.7
_TARGETS = {"NllLoss": "target", "NllLoss2D": "target", "Gather": "index"}
_WRONG_OFFSETS = {
    0: "is the token at that same position",
    2: "is the token two positions later",
    -1: "is the token one position earlier",
}
# The operators through which a value may reach another position.
_MOVES = frozenset({"Slice", "Cat", "Roll", "Flip", "Index", "Gather", "ConstantPadNd", "Convolution", "Bmm", "Expand"})


class Alignment(NamedTuple):
    """A loss's targets beside an embedding's tokens, both on the host, with a row for each example.

    Attributes:
        scorer: The node that picks the targets' scores.
        head: The node that made the logits, before any were cut off.
        embedding: Its node. A frozen one has none, and then the tokens are the batch's ``input_ids``.
        first: The position whose logits meet the first target.
        is_time_first: Whether the model has time in dimension 0.
    """

    scorer: Node
    head: Node
    embedding: Node
    targets: Tensor
    tokens: Tensor
    first: int
    is_time_first: bool

    def matches(self, offset: int) -> Tensor:
        """Where the target is the token so many positions later. 0 and negative targets may be padding."""
        positions = torch.arange(self.targets.shape[1]) + self.first + offset
        later = self.tokens[:, positions.clamp(0, self.tokens.shape[1] - 1)]
        return (later == self.targets) & self._counts(offset)

    def share(self, offset: int) -> float:
        """The share of the targets that match, or 0 if there are too few to tell."""
        counted = self._counts(offset)
        if counted.sum() < _FEWEST_TARGETS or len(self.targets[counted].unique()) < 3:
            return 0.0
        return float(self.matches(offset).sum() / counted.sum())

    def _counts(self, offset: int) -> Tensor:
        positions = torch.arange(self.targets.shape[1]) + self.first + offset
        return (self.targets > 0) & (positions >= 0) & (positions < self.tokens.shape[1])


class LabelShift(Check):
    """An autoencoder's targets are its inputs too, but it has a bottleneck, or reads them in both directions."""

    name = "label_shift"
    cost = "The model does not learn to predict the next token, however low its loss gets."
    fix = (
        "Shift the labels exactly once. Most causal models of transformers do it themselves, and take "
        "labels=input_ids; the decoders of Bart and Whisper do not."
    )

    def on_graph(self, graph: LossGraph) -> Seen:
        found = list(_alignments(graph))
        if any(each.share(1) > 0.5 for each in found):
            return None
        for each in found:
            for offset, meaning in _WRONG_OFFSETS.items():
                is_wrong = each.share(offset) > 0.99 and (_keeps_positions(each) if each.embedding else offset > 1)
                if is_wrong and (offset > 1 or any(_is_causal(node, each.tokens.shape[1]) for node in graph.nodes)):
                    return f"The target of each position {meaning}, not the next one{place(each.scorer)}."
        return None


class FutureLeak(Check):
    name = "future_leak"
    cost = "The model learns to copy its target from the input. The loss looks excellent, and generation fails."
    fix = "Give attention a causal mask, and use no bidirectional layer or centred convolution."

    def probe(self, sandbox: Sandbox) -> Seen:
        with sandbox.running(sandbox.batch, around=recording_lines()) as result:
            found = [
                each for each in _alignments(LossGraph(result.loss)) if each.embedding and each.share(1) > _MATCHES
            ]
            own = [each for each in found if each.scorer is found[0].scorer]
            # An encoder may rightly read the same tokens as the decoder, and a backward model has a loss of its own.
            if own and all(map(_sees_its_target, own)):
                return (
                    f"The prediction for a position depends on the next token, which is its target"
                    f"{place(own[0].scorer)}."
                )
        return None


def _alignments(graph: LossGraph) -> Iterator[Alignment]:
    scorers = [(node, targets) for node in graph.tail if (targets := _targets_of(node)) is not None]
    for embedding, tokens in _tokens_read(graph) if scorers else ():
        for scorer, targets in scorers:
            head, first = _head_of(scorer)
            for is_time_first, rows in ((False, tokens), (True, tokens.T)):
                length, rest = divmod(targets.numel(), len(rows))
                if not rest and 0 <= rows.shape[1] - length <= 2:
                    table = targets.cpu().reshape(length, -1).T if is_time_first else targets.cpu().reshape(-1, length)
                    yield Alignment(scorer, head, embedding, table, rows, first, is_time_first)


def _tokens_read(graph: LossGraph) -> list[tuple[Node, Tensor]]:
    """The node and the tokens of each embedding."""
    found = [(node, saved(node, "indices")) for node in graph.of_kind("Embedding")]
    for node in graph.of_kind("Index"):
        if kind(inputs(node)[0]) == "AccumulateGrad" and (indices := saved(node, "indices")):
            found.append((node, indices[0]))
    if not found and isinstance(graph.batch, Mapping):
        found = [(None, graph.batch.get("input_ids"))]
    return [(node, tokens.cpu()) for node, tokens in found[-_MOST_EMBEDDINGS:] if getattr(tokens, "ndim", 0) == 2]


def _targets_of(node: Node) -> Any:
    """The classes whose scores the node picks, if it does that."""
    if kind(node) == "Index":
        indices = saved(node, "indices")
        return indices[1] if indices and len(indices) == 2 else None
    return saved(node, _TARGETS[kind(node)]) if kind(node) in _TARGETS else None


def _head_of(scorer: Node) -> tuple[Node, int]:
    """The last layer, and how many of its first positions the loss leaves out."""
    node = scorer
    first = 0
    while not is_layer(node) and inputs(node):
        if kind(node) == "Slice":
            first += signed(saved(node, "start") or 0)
        node = inputs(node)[0]
    return node, first


def _keeps_positions(alignment: Alignment) -> bool:
    """Whether each token reaches the logits of its own position, as through a residual stream or an RNN's output."""
    rows, length = alignment.tokens.shape

    def has_positions(node: Node) -> bool:
        size = shape(node)
        return size[:2] in ((rows, length), (length, rows)) or size[:1] == (rows * length,)

    pending = [alignment.head]
    seen = set(pending)
    while pending:
        node = pending.pop()
        if node is alignment.embedding:
            return True
        if not has_positions(node) or kind(node) in _MOVES or "Attention" in kind(node):
            continue
        following = inputs(node)
        if _is_unrolled_rnn(node, length):  # Go on from the sequence that its first step reads.
            following = list(filter(has_positions, below(following[:1], lambda each: not has_positions(each))))[:1]
        pending += [each for each in following if each not in seen]
        seen.update(following)
    return False


def _is_unrolled_rnn(node: Node, length: int) -> bool:
    return kind(node) == "Stack" and len(node.next_functions) == length


def _is_causal(node: Node, length: int) -> bool:
    """Whether the node is causal attention, a running sum or an RNN. A bidirectional RNN keeps no position."""
    if "Attention" in kind(node):
        masks = (saved(node, name) for name in ("attn_mask", "attn_bias"))
        squares = (mask for mask in masks if mask is not None and mask.shape[-2:] == (length, length))
        return bool(saved(node, "is_causal")) or any((mask[..., 0, 1:] < -1e3).all() for mask in squares)
    if kind(node) in ("Softmax", "SafeSoftmax") and shape(node)[-2:] == (length, length):
        weights = saved(node, "result")
        return weights is not None and not weights[..., 0, 1:].any()
    if kind(node) == "Cumsum":
        return shape(node)[axis(node)] == length
    return ("Rnn" in kind(node) and not saved(node, "bidirectional")) or _is_unrolled_rnn(node, length)


def _sees_its_target(alignment: Alignment) -> bool:
    """Send a gradient back from one prediction, and see whether it reaches the token that is to be predicted."""
    matches = alignment.matches(1).nonzero()
    row, column = matches[len(matches) // 2].tolist()
    chosen = torch.zeros(alignment.targets.shape)
    chosen[row, column] = 1.0
    targets = _targets_of(alignment.scorer)
    chosen = (chosen.T if alignment.is_time_first else chosen).reshape(targets.shape)

    edge = alignment.scorer.next_functions[0]
    size = shape(*edge)
    direction = torch.randn(size) * (chosen if chosen.ndim == len(size) else chosen.unsqueeze(1))
    (gradient,) = torch.autograd.grad(
        [GradientEdge(*edge)],
        [GradientEdge(alignment.embedding, 0)],
        [direction.to(targets.device)],
        retain_graph=True,
    )
    reach = (gradient.transpose(0, 1) if alignment.is_time_first else gradient)[row].float().norm(dim=-1)
    position = alignment.first + column
    # A convolution through the FFT leaves rounding errors at later positions.
    return bool(reach[position + 1] > 1e-4 * reach[: position + 1].max())
