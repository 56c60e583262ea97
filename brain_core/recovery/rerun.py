"""Running a failed step again through ``fit_batch``, with stepping disarmed and all that it touches put back."""

from __future__ import annotations

import contextlib
import copy
import dataclasses
import functools
import math
import sys
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from brain_core.checkpoints.finiteness import numbers_of
from brain_core.checkpoints.wrappers import plain_key, plain_names, unwrap
from brain_core.distributed.shards import is_sharded
from brain_core.extras import imported
from brain_core.interception import attribute_restorer, intercepting, is_users
from brain_core.optim import model_parameters_of
from brain_core.protocols import Run
from brain_core.records import StepRecord
from brain_core.recovery.rehearsal import Reached, Rehearsal, Scene, disarmed
from brain_core.recovery.tracing import LOSS, Origin, Tracer
from brain_core.recovery.values import copy_of, fields_of
from brain_core.rng import preserved_rng, restore_rng
from brain_core.spans import NOTHING
from brain_core.state.snapshots import restore_snapshot, take_snapshot
from brain_core.torch_private import forget_fsdp_pass, version_of
from brain_core.update.hand_written import is_hand_written
from brain_core.update.updater import Updater
from brain_core.update.window import Window


@dataclasses.dataclass
class FailedStep:
    """One rank's part of a refused update.

    Attributes:
        batches: The window's micro-batches, before their transfer.
        rng: The random state before each, if that is known.
        pristine: Whether the batches were copied before the step could change them.
        weights, size, divisor: Those of its :class:`Window`.
        updates: The refused update's number in the window.
        losses: The losses that the update was judged by.
    """

    record: StepRecord
    batches: list[Any]
    rng: list[dict[str, Any]] | None
    pristine: bool
    weights: list[float]
    size: int
    divisor: float | None
    updates: int
    losses: list[float]


@dataclasses.dataclass
class Outcome:
    """What a rerun found on one rank.

    Attributes:
        origin: Where the values arose that made the loss, or else a gradient, non-finite.
        sent: Likewise for the first that went to another rank, which may have done their harm there.
        changed_batch: Whether the step writes to its batch.
        saw_fp16: Whether anything was computed in fp16.
    """

    losses: list[float]
    origin: Origin | None
    sent: Origin | None
    changed_batch: bool
    saw_fp16: bool


def rerun(scene: Scene, step: FailedStep, *, in_fp32: bool = False) -> Outcome:
    """Trace the step up to the update that was refused. Every rank must call this."""
    run, tracer = scene.run, Tracer()
    driver = Rehearsal(scene.driver, step.updates, None if in_fp32 else step.record.loss_scale)
    window = driver.window = Window(step.size, step.divisor)
    versions: list[tuple[Tensor, int]] = []
    modules = _named_modules(run)
    for held in _held_tensors(scene, modules):
        tracer.note_state(*held)

    with (
        _undone(scene, modules),
        disarmed(scene, driver),
        intercepting(run, "on_fit_batch_end", lambda *args, **kwargs: None),
        intercepting(run, "compute_forward", functools.partial(tracer.call, "compute_forward, outside any module")),
        intercepting(run, "compute_objectives", functools.partial(tracer.call, LOSS)),
    ):
        if in_fp32:
            run.training_ctx = NOTHING
        run.step -= len(step.batches)
        with contextlib.suppress(Reached), tracer.watching(modules):
            for index, batch in enumerate(map(copy_of, step.batches)):
                tracer.batch = index
                window.add(batch, step.weights[index], 0.0)
                tracer.note_batch(batch)
                versions += [(field, version_of(field)) for _, field in fields_of(batch) if isinstance(field, Tensor)]
                run.step += 1
                run.should_step = index == len(step.batches) - 1
                if step.rng is not None:
                    restore_rng(step.rng[index], scene.mesh.device)
                moved = tracer.call("transfer_batch_to_device, outside any module", run.transfer_batch_to_device, batch)
                window.returned.append(run.fit_batch(moved))

        losses = [loss.value for loss in window.judged] or [torch.as_tensor(loss) for loss in window.returned]
        origin = _loss_origin(tracer, [*losses, *driver.checked])
        origin = origin or _gradient_origin(tracer, driver.stepping, run.modules)
        changed = any(version_of(field) != version for field, version in versions)
        return Outcome([loss.item() for loss in losses], origin, tracer.sent, changed, tracer.saw_fp16)


def _named_modules(run: Run) -> dict[nn.Module, str]:
    """The Brain's modules without their wrappers, then those that only hparams or an attribute holds."""
    names = {module: plain_key(run.modules, name) for name, module in run.modules.named_modules()}
    for prefix, value in _attributes(run).items():
        for name, module in value.named_modules() if isinstance(value, nn.Module) else ():
            names.setdefault(module, f"{prefix}.{plain_key(value, name)}".rstrip("."))
    return {module: name for module, name in names.items() if name and unwrap(module) is module}


def _held_tensors(scene: Scene, modules: Mapping[nn.Module, str]) -> Iterator[tuple[str, str, Tensor]]:
    """The kind and name of each tensor that a step finds in place."""
    for module, prefix in modules.items():
        yield from (("weight", *each) for each in module.named_parameters(prefix, recurse=False))
        yield from (("buffer", *each) for each in module.named_buffers(prefix, recurse=False))
    plain = {f"{prefix}.{name}": value for module, prefix in modules.items() for name, value in vars(module).items()}
    for name, value in (plain | _attributes(scene.run)).items():
        for path, tensor in fields_of(value, name) if isinstance(value, Tensor | tuple) else ():
            if isinstance(tensor, Tensor):
                yield "weight" if isinstance(tensor, nn.Parameter) else "attribute", path, tensor
    for name, optimizer in scene.state.optimizers.named.items():
        for index, parameter in enumerate(model_parameters_of(optimizer)):
            yield "weight", f"at index {index} of the optimizer {name!r}", parameter


def _attributes(run: Run) -> dict[str, Any]:
    owners = {"hparams": run.hparams, "self": run}
    return {f"{prefix}.{name}": value for prefix, owner in owners.items() for name, value in vars(owner).items()}


def _loss_origin(tracer: Tracer, losses: list[Tensor]) -> Origin | None:
    origin = next(filter(None, map(tracer.origin_of, losses)), None)
    if origin is not None and origin.intended and origin.place != LOSS:
        detail = f"it takes in an infinity from {origin.place}, as when a target is masked out"
        return dataclasses.replace(origin, source="forward", place=LOSS, detail=detail, intended=False)
    return origin


def _gradient_origin(tracer: Tracer, parameters: list[Tensor], modules: nn.Module) -> Origin | None:
    gradients = {parameter: values for parameter in parameters if (values := numbers_of(parameter.grad)) is not None}
    if origins := list(filter(None, map(tracer.origin_of, gradients.values()))):
        return min(origins, key=lambda origin: (origin.source == "remote", origin.tick))
    widened = (each.float() if each.element_size() < 4 else each for each in gradients.values())
    if all(math.isfinite(torch.linalg.vector_norm(each).item()) for each in widened):
        return None
    sizes = {parameter: values.abs().max().item() for parameter, values in gradients.items()}
    largest = max(sizes, key=sizes.__getitem__)
    name = plain_names(modules).get(largest, "a parameter outside the modules")
    detail = f"every gradient is finite, but that of {name} reaches {sizes[largest]:.3g}, which is too large to square"
    return Origin("backward", "the gradient norm", detail, sys.maxsize)


@contextlib.contextmanager
def _undone(scene: Scene, modules: Mapping[nn.Module, str]) -> Iterator[None]:
    """Put back what the block does to the run. Each part is restored even if another cannot be."""
    run, state = scene.run, scene.state
    with contextlib.ExitStack() as stack:
        stack.enter_context(preserved_rng(scene.mesh.device))
        for owner in (run, run.hparams, *{*run.modules.modules(), *modules}):
            stack.callback(attribute_restorer(owner))
        stack.callback(state.restore, state.capture(["counters"]))
        state.updater.buffers.save()
        stack.callback(state.updater.buffers.restore)

        optimizers = state.optimizers.named.values()
        for parameter in {*run.modules.parameters(), *(p for each in optimizers for p in model_parameters_of(each))}:
            stack.callback(setattr, parameter, "grad", parameter.grad)
            stack.callback(parameter.requires_grad_, parameter.requires_grad)
            parameter.grad = None
        # A forward pass may write to these, as to a codebook. The keeper sees only the buffers of run.modules.
        kept = set(run.modules.buffers())
        for module in modules:
            own = (*module.parameters(recurse=False), *module.buffers(recurse=False), *vars(module).values())
            for tensor in own:
                if isinstance(tensor, Tensor) and not tensor.requires_grad and tensor not in kept:
                    stack.enter_context(_values_kept(tensor))
        # User code may do anything: clamp weights, step a schedule, move an average.
        if is_hand_written(run) or is_users(run, "on_fit_batch_start"):
            reached = [name for name, part in state.learnt().items() if not isinstance(part, Optimizer | Updater)]
            stack.callback(state.restore, state.capture(reached))
            held = _held_objects(run)
            stack.callback(restore_snapshot, held, take_snapshot(held))
            for group in (group for each in optimizers for group in each.param_groups):
                stack.callback(group.update, copy.deepcopy({key: group[key] for key in group if key != "params"}))
        stack.callback(_reset_shards, run.modules)
        yield


def _held_objects(run: Run) -> dict[str, Any]:
    """The schedules and modules that only an attribute holds, and so are no part of the run's state."""
    inside = set(run.modules.modules())
    return {
        name: value
        for name, value in _attributes(run).items()
        if isinstance(value, LRScheduler) or (isinstance(value, nn.Module) and inside.isdisjoint(value.modules()))
    }


@contextlib.contextmanager
def _values_kept(tensor: Tensor) -> Iterator[None]:
    """Undo a write to the tensor, or to its ``data``."""
    if nn.parameter.is_lazy(tensor) or is_sharded(tensor) or not _is_writable(tensor):
        yield
        return
    data = tensor.data
    values = data.to("cpu", copy=True)
    try:
        yield
    finally:
        tensor.data = data.copy_(values)


def _is_writable(tensor: Tensor) -> bool:
    dense = type(tensor) in (Tensor, nn.Parameter) and tensor.layout == torch.strided and not tensor.is_nested
    return dense and not (tensor.is_meta or tensor.is_inference() or 0 in tensor.stride())


def _reset_shards(modules: nn.Module) -> None:
    """A pass that was cut short leaves FSDP's parameters gathered, and its state in mid-iteration."""
    for module in modules.modules():
        if isinstance(module, imported("torch.distributed.fsdp", "FSDPModule") or ()):
            forget_fsdp_pass(module)
            module.reshard()
