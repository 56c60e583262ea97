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
from torch.amp.grad_scaler import GradScaler
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from brain_core.checkpoints.finiteness import numbers_of
from brain_core.checkpoints.wrappers import plain_key, unwrap
from brain_core.distributed.replica import Replica
from brain_core.distributed.shards import is_sharded
from brain_core.guards.guard import StepRecord
from brain_core.recovery.tracing import LOSS, Origin, Tracer
from brain_core.recovery.values import copy_of, fields_of
from brain_core.rng import preserved_rng, restore_rng
from brain_core.snapshots import restore_snapshot, take_snapshot
from brain_core.torch_private import is_fsdp_root, version_of
from brain_core.update.masters import model_parameters_of
from brain_core.update.precision import LossScaling
from brain_core.update.updater import Clip, Updater
from brain_core.update.window import Window


@dataclasses.dataclass
class FailedStep:
    """One rank's part of a refused update.

    Attributes:
        batches: The window's micro-batches, before their transfer.
        rng: The random state before each, if that is known.
        pristine: Whether the batches were copied before the step could change them.
        weights, size, divisor, updates: Those of its :class:`Window`.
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


def rerun(brain: Any, step: FailedStep, *, in_fp32: bool = False) -> Outcome:
    """Trace the step up to the update that was refused. Every rank must call this."""
    core, tracer = brain._core, Tracer()
    updater = _Disarmed(core.updater, step, None if in_fp32 else step.record.loss_scale)
    window = updater.window = Window(step.size)
    window.divisor = step.divisor
    versions: list[tuple[Tensor, int]] = []
    modules = _named_modules(brain)
    for held in _held_tensors(brain, modules):
        tracer.note_state(*held)

    with _undone(brain, modules), _disarmed(brain, updater):
        if in_fp32:
            brain.training_ctx = contextlib.nullcontext()
        for method in ("transfer_batch_to_device", "compute_forward", "compute_objectives"):
            place = LOSS if method == "compute_objectives" else f"{method}, outside any module"
            setattr(brain, method, tracer.labelled(place, getattr(brain, method)))
        brain.step -= len(step.batches)
        with contextlib.suppress(_Reached), tracer.watching(modules):
            for index, batch in enumerate(map(copy_of, step.batches)):
                tracer.batch, window.turns = index, 0
                window.batches.append(batch)
                window.weights.append(step.weights[index])
                tracer.note_batch(batch)
                versions += [(field, version_of(field)) for _, field in fields_of(batch) if isinstance(field, Tensor)]
                brain.step += 1
                brain.should_step = index == len(step.batches) - 1
                if step.rng is not None:
                    restore_rng(step.rng[index], core.device)
                window.returned.append(brain.fit_batch(brain.transfer_batch_to_device(batch)))

        losses = [loss.value for loss in window.judged] or [torch.as_tensor(loss) for loss in window.returned]
        origin = _loss_origin(tracer, [*losses, *updater._checked])
        origin = origin or _gradient_origin(tracer, updater.stepping, brain.modules)
        changed = any(version_of(field) != version for field, version in versions)
        return Outcome([loss.item() for loss in losses], origin, tracer.sent, changed, tracer.saw_fp16)


def _named_modules(brain: Any) -> dict[nn.Module, str]:
    """The Brain's modules without their wrappers, then those that only hparams or an attribute holds."""
    names = {module: plain_key(brain.modules, name) for name, module in brain.modules.named_modules()}
    for prefix, value in _attributes(brain).items():
        for name, module in value.named_modules() if isinstance(value, nn.Module) else ():
            names.setdefault(module, f"{prefix}.{plain_key(value, name)}".rstrip("."))
    return {module: name for module, name in names.items() if name and unwrap(module) is module}


def _held_tensors(brain: Any, modules: Mapping[nn.Module, str]) -> Iterator[tuple[str, str, Tensor]]:
    """The kind and name of each tensor that a step finds in place."""
    for module, prefix in modules.items():
        yield from (("weight", *each) for each in module.named_parameters(prefix, recurse=False))
        yield from (("buffer", *each) for each in module.named_buffers(prefix, recurse=False))
    plain = {f"{prefix}.{name}": value for module, prefix in modules.items() for name, value in vars(module).items()}
    for name, value in (plain | _attributes(brain)).items():
        for path, tensor in fields_of(value, name) if isinstance(value, Tensor | tuple) else ():
            if isinstance(tensor, Tensor):
                yield "weight" if isinstance(tensor, nn.Parameter) else "attribute", path, tensor
    for name, optimizer in brain._core.optimizers.named.items():
        for index, parameter in enumerate(model_parameters_of(optimizer)):
            yield "weight", f"at index {index} of the optimizer {name!r}", parameter


def _attributes(brain: Any) -> dict[str, Any]:
    owners = {"hparams": brain.hparams, "self": brain}
    return {f"{prefix}.{name}": value for prefix, owner in owners.items() for name, value in vars(owner).items()}


class _Reached(BaseException):
    """Ends the rerun where the alarm ended the step. No ``except Exception`` in a ``fit_batch`` catches it."""


class _Disarmed(Updater):
    """Weights and scales losses as the run's updater does, but applies nothing and has a scaler of its own."""

    def __init__(self, real: Updater, step: FailedStep, scale: float | None) -> None:
        vars(self).update(vars(real))
        device = real.layout.mesh.device
        scaler = GradScaler(device.type, init_scale=1.0 if scale is None else scale, enabled=scale is not None)
        self.scaling = LossScaling(scaler, device)
        self._losses, self._checked = [], []
        self._updates_left = step.updates
        self.stepping: list[Tensor] = []

    def step(self, optimizers: Mapping[str, Optimizer], clip: Clip, *, partial: bool) -> bool:
        assert self.window is not None
        self._claim_losses(self.window, partial)
        parameters = [parameter for each in optimizers.values() for parameter in model_parameters_of(each)]
        self._updates_left -= bool(optimizers)
        if optimizers and not self._updates_left:
            self.stepping = parameters
            raise _Reached
        # An earlier update of the window, such as a discriminator's, is in the weights already.
        self._checked.clear()
        for parameter in parameters:
            parameter.grad = None
        return bool(optimizers)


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
    names = (plain_key(modules, name) for name, parameter in modules.named_parameters() if parameter is largest)
    detail = (
        f"every gradient is finite, but that of {next(names, 'a parameter outside the modules')} reaches "
        f"{sizes[largest]:.3g}, which is too large to square"
    )
    return Origin("backward", "the gradient norm", detail, sys.maxsize)


@contextlib.contextmanager
def _disarmed(brain: Any, updater: _Disarmed) -> Iterator[None]:
    """Cut off all that would step, log, or average gradients. :func:`_undone` restores the Brain and modules."""
    core = brain._core
    brain.log = brain.on_fit_batch_end = lambda *args, **kwargs: None
    for module in brain.modules.modules():
        if isinstance(module, Replica | DistributedDataParallel):  # Each rank is to see its own gradients.
            vars(module)["forward"] = module.module
    with contextlib.ExitStack() as stack:
        stack.callback(setattr, core, "updater", core.updater)
        core.updater = updater
        for optimizer in core.optimizers.named.values():
            stack.callback(_restore_attributes, optimizer, dict(vars(optimizer)))
            vars(optimizer)["step"] = functools.wraps(optimizer.step)(lambda closure=None, **_: closure and closure())
        stack.enter_context(updater.scaling.watching(updater.note))
        stack.enter_context(torch.enable_grad())
        stack.enter_context(torch.compiler.set_stance("force_eager"))
        yield


@contextlib.contextmanager
def _undone(brain: Any, modules: Mapping[nn.Module, str]) -> Iterator[None]:
    """Put back what the block does to the run. Each part is restored even if another cannot be."""
    core = brain._core
    with contextlib.ExitStack() as stack:
        stack.enter_context(preserved_rng(core.device))
        for owner in (brain, brain.hparams, *{*brain.modules.modules(), *modules}):
            stack.callback(_restore_attributes, owner, dict(vars(owner)))
        for name, count in dataclasses.asdict(core.counters).items():
            stack.callback(setattr, core.counters, name, count)
        core.updater.buffers.save()
        stack.callback(core.updater.buffers.restore)

        optimizers = core.optimizers.named.values()
        for parameter in {*brain.modules.parameters(), *(p for each in optimizers for p in model_parameters_of(each))}:
            stack.callback(setattr, parameter, "grad", parameter.grad)
            stack.callback(parameter.requires_grad_, parameter.requires_grad)
            parameter.grad = None
        # A forward pass may write to these, as to a codebook. The keeper sees only the buffers of brain.modules.
        kept = set(brain.modules.buffers())
        for module in modules:
            own = (*module.parameters(recurse=False), *module.buffers(recurse=False), *vars(module).values())
            for tensor in own:
                if isinstance(tensor, Tensor) and not tensor.requires_grad and tensor not in kept:
                    stack.enter_context(_values_kept(tensor))
        # User code may do anything: clamp weights, step a schedule, move an average.
        if core.hand_written or brain._overrides("on_fit_batch_start"):
            parts = _within_reach(brain)
            stack.callback(restore_snapshot, parts, take_snapshot(parts))
            for group in (group for each in optimizers for group in each.param_groups):
                stack.callback(group.update, copy.deepcopy({key: group[key] for key in group if key != "params"}))
        stack.callback(_reset_shards, brain.modules)
        yield


def _within_reach(brain: Any) -> dict[str, Any]:
    """What was learnt, less the parts that are disarmed, with the modules and schedules that the Brain holds."""
    parts = {
        name: part for name, part in brain._core.state.learnt().items() if not isinstance(part, Optimizer | Updater)
    }
    inside = set(brain.modules.modules())
    for name, value in (vars(brain.hparams) | vars(brain)).items():
        if isinstance(value, LRScheduler) or (isinstance(value, nn.Module) and inside.isdisjoint(value.modules())):
            parts[f"attribute {name}"] = value
    return parts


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


def _restore_attributes(owner: object, saved: dict[str, Any]) -> None:
    vars(owner).clear()
    vars(owner).update(saved)


def _reset_shards(modules: nn.Module) -> None:
    """A pass that was cut short leaves FSDP's parameters gathered, and its state in mid-iteration."""
    if (fsdp := sys.modules.get("torch.distributed.fsdp")) is None:
        return
    for module in modules.modules():
        if isinstance(module, fsdp.FSDPModule):
            if is_fsdp_root(module) and hasattr(module, "reset_iter_state"):
                module.reset_iter_state()
            module.reshard()
