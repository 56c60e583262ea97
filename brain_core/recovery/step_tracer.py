"""Following non-finite values through the rerun of a step, with names for all that the Brain holds."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import math
import sys
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from brain_core.checkpoints.finiteness import numbers_of
from brain_core.checkpoints.wrappers import plain_names
from brain_core.context import RunContext
from brain_core.data.view import BatchView
from brain_core.interception import intercepting
from brain_core.optim import model_parameters_of
from brain_core.recovery.tracing import LOSS, Origin, Tracer
from brain_core.torch_private import version_of


@dataclasses.dataclass
class Trace:
    """What a traced rerun has found on one rank.

    Attributes:
        origin: Where the values arose that made the loss, or else a gradient, non-finite.
        sent: The origin of the first non-finite values sent to another rank, which may have done harm there.
        changed_batch: Whether the step writes to its batch.
        saw_fp16: Whether anything was computed in fp16.
    """

    losses: list[float] = dataclasses.field(default_factory=list)
    origin: Origin | None = None
    sent: Origin | None = None
    changed_batch: bool = False
    saw_fp16: bool = False


class StepTracer:
    """Traces one rerun, and leaves the result in ``trace``."""

    def __init__(self, context: RunContext) -> None:
        self._context = context
        self._tracer = Tracer()
        self._versions: list[tuple[Tensor, int]] = []
        self._modules: dict[nn.Module, str] = {}
        self.trace = Trace()
        for holder in context.state.discovery.search().holders:
            address = holder.address.removeprefix("modules.")
            if isinstance(holder.owner, nn.Module) and address != "modules":
                self._note_module(address, holder.owner)
            for name, value in holder.attributes().items():
                self._note_attribute(f"{address}.{name}", value)
        for name, optimizer in context.optimizers.named.items():
            for index, parameter in enumerate(model_parameters_of(optimizer)):
                self._tracer.note_state("weight", f"at index {index} of the optimizer {name!r}", parameter)

    @contextlib.contextmanager
    def watching_step(self) -> Iterator[None]:
        """For the block that runs the batches."""
        brain = self._context.brain
        call = self._tracer.call
        with (
            intercepting(brain, "compute_forward", functools.partial(call, "compute_forward, outside any module")),
            intercepting(brain, "compute_objectives", functools.partial(call, LOSS)),
            self._tracer.watching(self._modules),
        ):
            yield

    def transfer(self, index: int, batch: Any) -> Any:
        """Begin the micro-batch at that place in the window, and return it on the device."""
        self._tracer.batch = index
        self._tracer.note_batch(batch)
        self._versions += [
            (each, version_of(each)) for _, each in BatchView(batch).arrays() if isinstance(each, Tensor)
        ]
        move = self._context.brain.transfer_batch_to_device
        return self._tracer.call("transfer_batch_to_device, outside any module", move, batch)

    def conclude(self, losses: list[Tensor], parameters: list[Tensor]) -> None:
        """Called before the pass is undone, with the values and the parameters that its update would be judged by."""
        self.trace.origin = self._loss_origin(losses) or self._gradient_origin(parameters)
        self.trace.sent = self._tracer.sent
        self.trace.saw_fp16 = self._tracer.saw_fp16
        self.trace.changed_batch = any(version_of(field) != version for field, version in self._versions)

    def _note_module(self, address: str, module: nn.Module) -> None:
        self._modules[module] = address
        for name, weight in module.named_parameters(address, recurse=False):
            self._tracer.note_state("weight", name, weight)
        for name, buffer in module.named_buffers(address, recurse=False):
            self._tracer.note_state("buffer", name, buffer)

    def _note_attribute(self, address: str, value: Any) -> None:
        for path, tensor in BatchView(value).fields(address) if isinstance(value, Tensor | tuple) else ():
            if isinstance(tensor, Tensor):
                self._tracer.note_state("weight" if isinstance(tensor, nn.Parameter) else "attribute", path, tensor)

    def _loss_origin(self, losses: list[Tensor]) -> Origin | None:
        origin = next(filter(None, map(self._tracer.origin_of, losses)), None)
        if origin is not None and origin.intended and origin.place != LOSS:
            detail = f"it takes in an infinity from {origin.place}, as when a target is masked out"
            return dataclasses.replace(origin, source="forward", place=LOSS, detail=detail, intended=False)
        return origin

    def _gradient_origin(self, parameters: list[Tensor]) -> Origin | None:
        gradients = {each: values for each in parameters if (values := numbers_of(each.grad)) is not None}
        if origins := list(filter(None, map(self._tracer.origin_of, gradients.values()))):
            return min(origins, key=lambda origin: (origin.source == "remote", origin.tick))
        widened = (each.float() if each.element_size() < 4 else each for each in gradients.values())
        if all(math.isfinite(torch.linalg.vector_norm(each).item()) for each in widened):
            return None
        sizes = {parameter: values.abs().max().item() for parameter, values in gradients.items()}
        largest = max(sizes, key=sizes.__getitem__)
        name = plain_names(self._context.modules).get(largest, "a parameter outside the modules")
        detail = f"every gradient is finite, but that of {name} reaches {sizes[largest]:.3g}"
        return Origin("backward", "the gradient norm", f"{detail}, which is too large to square", sys.maxsize)
