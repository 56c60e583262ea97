"""Running a window again through ``fit_batch``, with stepping disarmed and all that it touches put back.

Salvage's searches, the trials of weights, the diagnosis and the replay of an incident all go through :func:`rerun`.
"""

from __future__ import annotations

import contextlib
import dataclasses
import math
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from brain_core.checkpoints.modes import set_modes
from brain_core.context import RunContext
from brain_core.distributed.shards import is_fsdp_unit, local_part
from brain_core.host import HostCopier, to_host
from brain_core.interception import attribute_restorer, intercept, intercepting, is_users
from brain_core.recovery.step_tracer import StepTracer
from brain_core.rng import preserved_rng, restore_rng
from brain_core.spans import NOTHING, Context
from brain_core.state.loop import Frame
from brain_core.torch_private import forget_fsdp_pass
from brain_core.update.dry_run import DryRun, Reached
from brain_core.update.gradients import gradient_norms
from brain_core.update.hand_written import is_hand_written
from brain_core.update.window import Window

_SAVING = ("save_checkpoint", "save_and_keep_only", "delete_checkpoints")


@dataclasses.dataclass
class SavedWindow:
    """What it takes to run one rank's part of a window again.

    Attributes:
        batches: The micro-batches, before their transfer. The pass may write to them.
        last_batch: The Brain's ``step`` for the last of them.
        rng: The random state before each, if that is known.
        weights, size, divisor: As in :class:`Window`.
        updates: The number of the update at which the pass ends.
    """

    batches: list[Any]
    weights: list[float]
    last_batch: int
    rng: list[dict[str, Any]] | None
    size: int = 1
    divisor: float | None = 1.0
    updates: int = 1


class PassResult(NamedTuple):
    """What a rerun has shown on one rank.

    Attributes:
        losses: The losses that the update would be judged by. Under other weights, those of every update.
        is_loss_finite: Whether the losses, and any values given to ``check_loss_isfinite``, are finite.
        grad_norm: The norm of this rank's part of the update's gradients, still scaled.
        growth: The most that the statistics of a normalisation layer have grown by, or 1.
    """

    losses: list[float]
    is_loss_finite: bool
    grad_norm: float
    growth: float


def rerun(
    context: RunContext,
    saved: SavedWindow,
    *,
    loss_scale: float | None,
    to_update: bool = True,
    in_fp32: bool = False,
    eager: bool = True,
    tracer: StepTracer | None = None,
    weights: Mapping[Tensor, Tensor] | None = None,
    around: Context = NOTHING,
) -> PassResult:
    """Run the window up to its update, and leave no trace. No loss of another window may be pending.

    The user's own ``fit_batch``, ``optimizers_step`` or ``on_fit_batch_start`` may change weights, so with any of those
    the weights are first copied to main memory.

    Args:
        loss_scale: The loss scale for the pass, or ``None`` for no scaling.
        to_update: If false, the batches run as early ones of a window, with all their hooks.
        eager: If false, compiled code runs as it does in training, and may have to compile for new shapes.
        tracer: Follows non-finite values through the pass. Every rank must then make the call.
        weights: This rank's values for some of the weights, to use in place of theirs.
        around: A context for the user's code to run in.
    """
    brain = context.brain
    driver = context.driver
    runs_whole = tracer is not None or weights is not None
    dry_run = DryRun(driver, saved.updates, loss_scale, ends_at_bad_loss=to_update and not runs_whole)
    window = Window(saved.size, saved.divisor, dry_run)
    with (
        holding(weights or {}),
        sparing_weights(context) if tracer else NOTHING,
        traceless(context, eager=eager) as frame,
        driver.running_dry(window),
        _disarmed(context, dry_run, ends_hooks=to_update),
    ):
        if in_fp32:
            brain.training_ctx = NOTHING
        with contextlib.suppress(Reached), tracer.watching_step() if tracer else around:
            for index, batch in enumerate(saved.batches):
                frame.step = saved.last_batch - len(saved.batches) + index + 1
                brain.should_step = to_update and index == len(saved.batches) - 1
                window.add(batch, saved.weights[index], 0.0)
                if saved.rng is not None:
                    restore_rng(saved.rng[index], context.mesh.device)
                moved = tracer.transfer(index, batch) if tracer else brain.transfer_batch_to_device(batch)
                window.returned.append(brain.fit_batch(moved))

        losses = [loss.value for loss in window.judged] if weights is None else dry_run.losses
        if runs_whole:
            losses = losses or [torch.as_tensor(loss) for loss in window.returned]
        checked = [*window.checked] if dry_run.stepping else driver.checked
        if tracer is not None:
            tracer.conclude([*losses, *checked], dry_run.stepping)
        return _measure(context, losses, checked, [] if tracer else dry_run.stepping)


@contextlib.contextmanager
def traceless(context: RunContext, *, eager: bool = True) -> Iterator[Frame]:
    """Let the block make passes on this rank's own gradients that log nothing, save nothing, and are undone."""
    brain = context.brain
    with contextlib.ExitStack() as stack:
        enter = stack.enter_context
        enter(_undone(context))
        frame = enter(context.loop.push(dataclasses.replace(context.loop.frame, is_rerun=True, logged=[])))
        enter(_silencing(brain, "log"))
        for name in _SAVING:  # Our own Checkpointer asks whether the pass is a rerun. This is for another library's.
            enter(_silencing(brain.checkpointer, name) if hasattr(brain.checkpointer, name) else NOTHING)
        enter(context.layout.apart())
        enter(frame.ignoring_logs())
        enter(torch.enable_grad())
        enter(torch.compiler.set_stance("force_eager") if eager else NOTHING)
        yield frame


def sparing_weights(context: RunContext) -> Context:
    """Undo what the block's reruns write to the weights, if the user's step could, as by clamping. It takes a copy."""
    if not (is_hand_written(context.brain) or is_users(context.brain, "on_fit_batch_start")):
        return NOTHING
    weights = (each for each in context.modules.parameters() if each.requires_grad and not nn.parameter.is_lazy(each))
    return holding({weight: local_part(weight) for weight in weights})


def _measure(context: RunContext, losses: list[Tensor], checked: list[Tensor], parameters: list[Tensor]) -> PassResult:
    growth = context.state.transaction.norm_growth(is_first=context.guards.statistics.is_first)
    whole, shards = gradient_norms(parameters, context.mesh)
    values = to_host([*losses, *checked, *whole, *shards, torch.ones(()) if growth is None else growth])
    judged = len(losses) + len(checked)
    is_finite = math.isfinite(sum(values[:judged]))
    return PassResult(values[: len(losses)], is_finite, math.hypot(*values[judged:-1]), values[-1])


@contextlib.contextmanager
def holding(weights: Mapping[Tensor, Tensor]) -> Iterator[None]:
    """Give the weights these values inside the block. Their own wait in main memory."""
    with HostCopier() as copier:
        own = {weight: copier.copy(local_part(weight)) for weight in weights}
    with contextlib.ExitStack() as stack:
        for weight, values in weights.items():
            stack.callback(_fill, weight, own[weight])
            _fill(weight, values)
        yield


def _fill(weight: Tensor, values: Tensor) -> None:
    local_part(weight).data.copy_(values)  # Through ``data`` the write is not counted, so it looks like no change.


@contextlib.contextmanager
def _undone(context: RunContext) -> Iterator[None]:
    """Put back what the block does to the run. Each part is restored even if another cannot be."""
    brain = context.brain
    modules = context.modules
    with contextlib.ExitStack() as stack:
        stack.enter_context(preserved_rng(context.mesh.device))
        stack.callback(context.counters.load_state_dict, context.counters.state_dict())
        stack.enter_context(context.state.undoing())
        stack.callback(set_modes, [(module, module.training) for module in modules.modules()])
        for name in ("should_step", "training_ctx"):
            stack.callback(setattr, brain, name, getattr(brain, name))
        for parameter in {*modules.parameters(), *context.state.transaction.stepped_parameters()}:
            stack.callback(setattr, parameter, "grad", parameter.grad)
            stack.callback(setattr, parameter, "requires_grad", parameter.requires_grad)
            parameter.grad = None
        stack.callback(_reset_shards, modules)
        yield


@contextlib.contextmanager
def _disarmed(context: RunContext, dry_run: DryRun, *, ends_hooks: bool) -> Iterator[None]:
    """Cut off the optimizers' steps."""
    with contextlib.ExitStack() as stack:
        stack.enter_context(_silencing(context.brain, "on_fit_batch_end") if ends_hooks else NOTHING)
        for optimizer in context.optimizers.named.values():
            stack.callback(attribute_restorer(optimizer))
            intercept(optimizer, "step", lambda step, closure=None, **_: closure and closure())
        stack.callback(dry_run.calls.release_scalers)
        stack.enter_context(dry_run.calls.following())
        yield


def _silencing(owner: object, name: str) -> Context:
    return intercepting(owner, name, lambda *args, **kwargs: None)


def _reset_shards(modules: nn.Module) -> None:
    """A pass that was cut short leaves FSDP's parameters gathered, and its state in mid-iteration."""
    for module in modules.modules():
        if is_fsdp_unit(module):
            forget_fsdp_pass(module)
            module.reshard()
