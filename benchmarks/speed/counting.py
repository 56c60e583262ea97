"""What a step does, counted at torch's dispatcher: how often it reads the gradients, and how often the host waits."""

from collections.abc import Sequence
from typing import Any, NamedTuple
from unittest import mock

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from benchmarks.speed.contenders import Trainer
from benchmarks.speed.feeding import MarkedBatches
from benchmarks.speed.workloads import Workload

_STEPS = 5


class Counts(NamedTuple):
    passes: float  # The gradient elements that operators were given, over the number of all gradient elements.
    reads: float  # The times that a tensor's values were handed to Python.


class _Counter(TorchDispatchMode):
    def __init__(self, model: nn.Module) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._weights = list(model.parameters())
        self._size = sum(weight.numel() for weight in self._weights)
        self._elements = self._reads = 0

    def counts(self) -> Counts:
        return Counts(self._elements / self._size, self._reads)

    def note_read(self) -> None:
        self._reads += 1

    def __torch_dispatch__(self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        self._reads += func is torch.ops.aten._local_scalar_dense.default
        if not func.is_view:
            places = {weight.grad.data_ptr() for weight in self._weights if weight.grad is not None}
            given = (each for each in tree_leaves((args, kwargs)) if isinstance(each, Tensor))
            self._elements += sum(each.numel() for each in given if each.data_ptr() in places)
        return func(*args, **(kwargs or {}))


def count_step(workload: Workload, train: Trainer, device: str) -> Counts:
    """The mean of a few steps in mid-run, after those that the checks watch."""
    task, marks, tolist = workload.task(), [], Tensor.tolist
    counter = _Counter(task.model.to(device))

    def counted_tolist(tensor: Tensor) -> Any:  # On the CPU it goes past the dispatcher.
        counter.note_read()
        return tolist(tensor)

    batches = MarkedBatches(task.batches, 3 * _STEPS + 1, _STEPS, lambda _: marks.append(counter.counts()))
    with mock.patch.object(Tensor, "tolist", counted_tolist), counter:
        train(task, batches, device)
    return Counts(*((late - early) / _STEPS for early, late in zip(marks[-2], marks[-1], strict=True)))
