"""The FLOPs in a profile of the operators that really ran, by the formulas of ``torch.utils.flop_counter``.

``FlopCounterMode`` itself cannot watch a real step without changing it: under a dispatch mode compiled modules
run eagerly, and some operators take other kernels. A second pass would repeat the side effects of the user's
hooks. The profiler only looks on.
"""

from __future__ import annotations

import math
import re
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import torch
from torch.utils.flop_counter import flop_registry

from brain_core.torch_private import PROFILED_NAME

_NOT_THE_MODEL = ("Optimizer.step#", "time/optimizer")
_FUSED_ATTENTION = re.compile(r"aten::_scaled_dot_product_(flash|efficient|cudnn|fused)_attention")
_HEAVY = re.compile(r"triton_tem|aten::(?!.*flatten_weight).*(rnn|attention|conv(?!ert)|mm(_|$)|matmul|linear$|fft_)")
_CUSTOM = re.compile(r"(?!(aten|prims?|profiler|inductor|fsdp|FSDP|_dtensor|\w*c10d\w*)::)\w+::\w+$")
_GATES = (1, 1, 4, 3)  # By cuDNN's mode: ReLU, tanh, LSTM, GRU.


class Count(NamedTuple):
    """The FLOPs that were found, and the names of operators that may hide more."""

    flops: int
    unseen: frozenset[str]


def count_flops(events: Iterable[Any]) -> Count:
    """Count the events of a profile that was taken with ``record_shapes``."""
    return _sum(_count(event) for event in events if event.cpu_parent is None)


def _sum(counts: Iterable[Count]) -> Count:
    listed = list(counts)
    return Count(sum(count.flops for count in listed), frozenset().union(*(count.unseen for count in listed)))


def _count(event: Any) -> Count:
    if event.name.startswith(_NOT_THE_MODEL):
        return _sum([])
    try:
        flops = _flops(event)
    except Exception:  # A formula may need more than shapes, and must not end the run.
        return Count(0, frozenset([event.name]))
    if flops is not None:
        # Autocast and DTensor call the operator again. The last call is the real one, on this device's part.
        again = [inner for inner in _descendants(event) if inner.name == event.name]
        return _count(again[-1]) if again else Count(flops, frozenset())
    inside = _sum(map(_count, event.cpu_children))
    if not any(inside) and (_HEAVY.match(event.name) or _CUSTOM.match(event.name)):
        return Count(0, frozenset([event.name]))
    return inside


def _descendants(event: Any) -> Iterator[Any]:
    for child in event.cpu_children:
        yield child
        yield from _descendants(child)


def _flops(event: Any) -> int | None:
    """One operator's FLOPs, or ``None`` if there is no formula for it."""
    name = event.name
    shapes = event.input_shapes
    values = event.concrete_inputs
    # A fused backward kernel counts as two forward passes, whatever it recomputes.
    passes = 2 if "backward" in name else 1
    if _FUSED_ATTENTION.match(name):
        query, key, value = shapes[passes - 1 : passes + 2]
        return passes * 2 * int(math.prod(query[:-1]) * key[-2] * (query[-1] + value[-1]))
    if name in ("aten::mkldnn_rnn_layer", "aten::mkldnn_rnn_layer_backward"):
        return passes * 2 * int(math.prod(shapes[0][:-1]) * (math.prod(shapes[1]) + math.prod(shapes[2])))
    if name in ("aten::_cudnn_rnn", "aten::_cudnn_rnn_backward"):
        mode, hidden, projected, layers, _, _, _, both_ways = values[6 if passes == 1 else 10 :][:8]
        return passes * _recurrent(shapes[0], _GATES[mode], hidden, projected, layers, 1 + both_ways)
    if name == "aten::convolution_backward":
        # Each gradient costs one forward pass. torch's formula multiplies the weight's by the number of groups.
        transposed = values[7]
        for_input, for_weight, _ = values[10]
        batch, _, *positions = shapes[1 if transposed else 0]
        return int((for_input + for_weight) * 2 * batch * math.prod(positions) * math.prod(shapes[2]))
    if name in ("aten::mv", "aten::dot", "aten::addmv"):
        return 2 * int(math.prod(shapes[name == "aten::addmv"]))
    return _by_torch(name, shapes, values)


def _recurrent(inputs: list[int], gates: int, hidden: int, projected: int, layers: int, directions: int) -> int:
    """Every position of the input meets every weight matrix once."""
    output = projected or hidden
    widths = [inputs[-1]] + [directions * output] * (layers - 1)
    weights = directions * sum(gates * hidden * (width + output) + hidden * projected for width in widths)
    return 2 * math.prod(inputs[:-1]) * weights


def _by_torch(name: str, shapes: list[list[int]], values: list[Any]) -> int | None:
    formulas = {getattr(operator, PROFILED_NAME, None): formula for operator, formula in flop_registry.items()}
    if name not in formulas:
        return None
    arguments: list[Any] = [
        torch.empty(shape, device="meta") if shape else value for shape, value in zip(shapes, values, strict=True)
    ]
    result: Any = None
    if name in ("aten::convolution", "aten::_convolution"):
        result = torch.convolution(*arguments[:9])
    elif name in ("aten::mm", "aten::bmm", "aten::addmm", "aten::baddbmm"):
        arguments = arguments[: 3 if "add" in name else 2]  # Without the scalars, and an out= tensor.
    return int(formulas[name](*arguments, out_val=result))
