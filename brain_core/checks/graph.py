"""Reading the autograd graph of a loss, which shows how it was computed at no cost to the forward pass."""

from __future__ import annotations

import collections
import contextlib
import functools
import re
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch import Tensor

from brain_core.checks.source import place_in
from brain_core.torch_private import output_shape, saved_for_backward

Node = Any

#: The operators that keep every value, and only arrange or convert them.
VIEWS = frozenset(
    {"View", "UnsafeView", "Reshape", "ReshapeAlias", "Squeeze", "Unsqueeze", "T", "Transpose", "Permute"}
    | {"Clone", "Alias", "ToCopy"}
)
LINEAR = frozenset({"Addmm", "Mm", "Convolution", "Linear"})
# Freeing a chain of 100,000 nodes that Python has touched overflows the C stack, so no walk goes further than this.
_MOST_NODES = 10_000
_LAYERS = re.compile("mm$|Mm|Linear|Convolution|Embedding|Attention|Rnn|Compiled|Checkpoint")


class LossGraph:
    """The graph behind some tensors. It must not outlive the backward pass.

    Attributes:
        batch: The batch that they came from, as it was loaded, if that is known.
        roots: The nodes of those tensors.
        nodes: All the nodes, or of a huge graph those nearest to the roots.
    """

    def __init__(self, *tensors: Tensor, batch: Any = None) -> None:
        self.batch = batch
        self.roots = [each.grad_fn for each in tensors if each.grad_fn is not None]
        self.nodes = below(self.roots)

    @functools.cached_property
    def tail(self) -> list[Node]:
        """The nodes after the last layers: the loss function, and any activation before it."""
        return below(self.roots, lambda node: not is_layer(node))

    @functools.cached_property
    def consumers(self) -> dict[Node, list[Node]]:
        """For each node, those that take its output."""
        consumers: dict[Node, list[Node]] = collections.defaultdict(list)
        for node in self.nodes:
            for each in inputs(node):
                consumers[each].append(node)
        return consumers

    def of_kind(self, *kinds: str) -> list[Node]:
        return [node for node in self.nodes if kind(node) in kinds]

    def weights(self) -> list[Tensor]:
        """The tensors that the backward pass gives a gradient to."""
        return [node.variable for node in self.of_kind("AccumulateGrad")]


def kind(node: Node) -> str:
    """The node's operator: ``Softmax`` for ``SoftmaxBackward0``."""
    return _kind_of(type(node).__name__)


@functools.lru_cache(maxsize=1024)
def _kind_of(class_name: str) -> str:
    return re.sub(r"Backward\d*$", "", class_name)


def is_layer(node: Node) -> bool:
    """Whether the node multiplies by a matrix, or stands for code that cannot be seen into."""
    return bool(_LAYERS.search(kind(node)))


def inputs(node: Node) -> list[Node]:
    """The nodes of those of its operands that have a gradient."""
    return [each for each, _ in node.next_functions if each is not None]


def shape(node: Node, output: int = 0) -> tuple[int, ...]:
    """That of the operator's result."""
    return output_shape(node, output)


def saved(node: Node, name: str) -> Any:
    """An argument that the operator has kept for its backward pass, or ``None``."""
    return saved_for_backward(node, name)


def axis(node: Node) -> int:
    """The ``dim`` that the operator was given, or the first of several, counted from the front."""
    dims = saved(node, "dim")
    return signed(dims if isinstance(dims, int) else dims[0]) % len(shape(*node.next_functions[0]))


def signed(number: int) -> int:
    """A node gives a negative argument as its unsigned 64 bits."""
    return number - 2**64 if number >= 2**63 else number


def source(node: Node, passing: Iterable[str] = VIEWS) -> Node:
    """The operator that made the node's first operand, before any of the ``passing`` kinds. ``None`` for a constant."""
    node = node.next_functions[0][0]
    while node is not None and kind(node) in passing:
        node = node.next_functions[0][0]
    return node


def below(roots: Iterable[Node], enters: Callable[[Node], bool] | None = None) -> list[Node]:
    """The roots and all that they depend on, nearest first. What ``enters`` refuses is listed, but not its inputs."""
    found = list(dict.fromkeys(roots))
    seen = {None, *found}
    for node in found:
        if len(found) < _MOST_NODES and (enters is None or enters(node)):
            for each, _ in node.next_functions:
                if each not in seen:
                    seen.add(each)
                    found.append(each)
    return found


@contextlib.contextmanager
def recording_lines() -> Iterator[None]:
    """Have torch record the stack behind each node that is made in the block, which is slow."""
    checks_nan = torch.is_anomaly_enabled() and torch.is_anomaly_check_nan_enabled()
    with torch.autograd.set_detect_anomaly(True, check_nan=checks_nan):
        yield


def place(node: Node) -> str:
    """The user's line that made the node. It is known only after :func:`recording_lines`."""
    return place_in(node.metadata.get("traceback_", ()))
