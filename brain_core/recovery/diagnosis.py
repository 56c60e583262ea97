"""Saying where a failed step's non-finite values first appear. All ranks take part, and get the same text."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

from torch import Tensor, nn

from brain_core.checkpoints.finiteness import kinds_in
from brain_core.checkpoints.wrappers import plain_key, plain_names
from brain_core.context import RunContext
from brain_core.data.view import BatchView
from brain_core.distributed.collectives import gather_from_ranks
from brain_core.logs import some_of
from brain_core.optim import model_parameters_of, parameters_of
from brain_core.records import StepRecord
from brain_core.recovery.lockstep import Abandoned, in_lockstep
from brain_core.recovery.rerun import SavedWindow, rerun
from brain_core.recovery.step_tracer import StepTracer, Trace
from brain_core.recovery.tracing import Origin
from brain_core.trees import spell, tensors

T = TypeVar("T")


@dataclasses.dataclass
class FailedStep:
    """One rank's part of a refused update.

    Attributes:
        pristine: Whether the batches were copied before the step could change them.
        losses: The losses that the update was judged by.
    """

    record: StepRecord
    window: SavedWindow
    pristine: bool
    losses: list[float]


@dataclasses.dataclass(frozen=True)
class Diagnosis:
    """The text for the user, the place that it blames if it found one, and the rank whose batch shows it."""

    text: str
    place: str | None = None
    rank: int = 0
    failed: bool = False


@dataclasses.dataclass(frozen=True)
class Failure:
    """An error in the work that follows an alarm, which must not take the alarm's place."""

    text: str
    abandoned: bool


def attempt(work: Callable[[], T]) -> T | Failure:
    """Return what the work returns, or else what went wrong."""
    try:
        return work()
    except Exception as error:
        first_line = next(iter(str(error).splitlines()), "")
        return Failure(f"{type(error).__name__}: {first_line}", isinstance(error, Abandoned))


def first_failure(results: Sequence[object]) -> str | None:
    """What went wrong and on which rank, if any rank's result is a :class:`Failure`."""
    failures = [(each.abandoned, rank, each.text) for rank, each in enumerate(results) if isinstance(each, Failure)]
    if not failures:
        return None
    _, rank, text = min(failures)
    return f"{text}, on rank {rank}" if len(results) > 1 else text


def diagnose_step(context: RunContext, step: FailedStep, bad_ranks: Sequence[int] = ()) -> Diagnosis:
    """Rerun a refused update, unless all its numbers were finite."""
    suspect = bad_ranks[0] if bad_ranks else 0
    if step.record.is_finite:
        return Diagnosis("Diagnosis: the loss and the gradients are finite, so there is no NaN or infinity to trace.")
    traces = rerun_everywhere(context, step, in_fp32=False)
    if failure := first_failure(traces):
        return Diagnosis(f"There is no diagnosis, since the rerun of the step failed ({failure}).", None, suspect, True)

    suspects = _suspects(traces)
    caveats = _caveats(step, traces, found=bool(suspects))
    if not suspects:
        return Diagnosis(f"Diagnosis: the step was finite when it was run again.{caveats}", rank=suspect)
    # Prefer a rank whose own loss is bad: a bad gradient may have come from another rank.
    rank = min(suspects, key=lambda rank: (suspects[rank].source == "backward", suspects[rank].tick))
    origin = suspects[rank]
    where = []
    if len(traces) > 1:
        others = [str(other) for other in suspects if other != rank and suspects[other].place == origin.place]
        where.append(f"on rank {rank}" + (f" (and {', '.join(others)})" if others else ""))
    if len(step.window.batches) > 1 and origin.batch is not None:
        where.append(f"in micro-batch {origin.batch + 1} of {len(step.window.batches)}")
    text = ", ".join([f"Diagnosis: non-finite values first appear in {origin.place}", *where])
    text += f": {origin.detail}." if origin.detail else "."
    if context.brain.precision == "fp16":
        text += f" {_verdict_in_fp32(context, step)}"
    return Diagnosis(text + caveats, origin.place, rank)


def diagnose_state(modules: nn.Module, optimizer_state: Callable[[], Mapping[str, Tensor]]) -> Diagnosis:
    """Name the weights, buffers and optimizer state that are not finite."""
    results = gather_from_ranks(attempt(lambda: _scan(modules, optimizer_state())))
    if failure := first_failure(results):
        return Diagnosis(f"There is no diagnosis, since the scan of the state failed ({failure}).", failed=True)
    rank, found = next(((rank, each) for rank, each in enumerate(results) if each), (0, None))
    if not isinstance(found, dict):
        return Diagnosis("Diagnosis: the weights, buffers and optimizer state are finite, apart from any masks.")
    listed = some_of([f"{name} ({kinds})" for name, kinds in found.items()])
    where = f", on rank {rank}" if len(results) > 1 else ""
    text = f"Diagnosis: there are non-finite values in {listed}{where}. No step is known to have put them there."
    return Diagnosis(text, next(iter(found)), rank)


def nonfinite_optimizer_state(modules: nn.Module, optimizers: Mapping[str, Any]) -> dict[str, Tensor]:
    """The optimizers' tensors that are not finite on this rank, each under its description."""
    names = plain_names(modules)
    return {
        f"the optimizer's {spell(address)} for {names.get(weight, 'a parameter outside the modules')}": tensor
        for optimizer in optimizers.values()
        for key, weight in zip(parameters_of(optimizer), model_parameters_of(optimizer), strict=True)
        for address, tensor in tensors(optimizer.state.get(key, {}))
        if kinds_in(tensor)
    }


def _scan(modules: nn.Module, optimizer_state: Mapping[str, Tensor]) -> dict[str, str]:
    found = {f"the weight {name}": kinds_in(each) for each, name in plain_names(modules).items()}
    for name, buffer in modules.named_buffers():
        if (kinds := kinds_in(buffer)) != ["-inf"]:
            found[f"the buffer {plain_key(modules, name)}"] = kinds
    found |= {name: kinds_in(tensor) for name, tensor in optimizer_state.items()}
    return {name: " and ".join(kinds) for name, kinds in found.items() if kinds}


def trace_step(context: RunContext, step: FailedStep, *, in_fp32: bool = False) -> Trace:
    """Follow the step up to the update that was refused. Every rank must call this."""
    tracer = StepTracer(context)
    window = dataclasses.replace(step.window, batches=[BatchView(batch).copy() for batch in step.window.batches])
    loss_scale = None if in_fp32 else step.record.loss_scale
    result = rerun(context, window, loss_scale=loss_scale, in_fp32=in_fp32, tracer=tracer)
    return dataclasses.replace(tracer.trace, losses=result.losses)


def rerun_everywhere(context: RunContext, step: FailedStep, *, in_fp32: bool) -> list[Any]:
    """Each rank's trace of the step, or its :class:`Failure`. Every rank must call this."""

    def work() -> Trace:
        with in_lockstep(context.mesh):
            return trace_step(context, step, in_fp32=in_fp32)

    return gather_from_ranks(attempt(work))


def _suspects(traces: list[Trace]) -> dict[int, Origin]:
    """For each rank that has made non-finite values of its own, their origin."""
    if not any(trace.origin for trace in traces):
        return {}
    origins = [each.origin if each.origin and each.origin.source != "remote" else each.sent for each in traces]
    own = {rank: origin for rank, origin in enumerate(origins) if origin}
    return own or {0: Origin("remote", "a sum over the ranks", "each rank's own part is finite")}


def _verdict_in_fp32(context: RunContext, step: FailedStep) -> str:
    traces = rerun_everywhere(context, step, in_fp32=True)
    if failure := first_failure(traces):
        return f"Whether fp32 would have been finite is unknown, since that rerun failed ({failure})."
    if not any(trace.origin for trace in traces):
        return "In fp32 the step is finite, so the range of fp16 is at fault: use bf16, or keep that part in fp32."
    if any(trace.saw_fp16 for trace in traces):
        return "Whether fp32 would have been finite is unknown, since the step uses fp16 even without autocast."
    return "In fp32 the step is not finite either."


def _caveats(step: FailedStep, traces: list[Trace], *, found: bool) -> str:
    text = ""
    if not step.pristine and any(trace.changed_batch for trace in traces):
        text += " The step changes its batch in place, so the rerun began with values that it had changed already."
    loss_was_finite = all(math.isfinite(loss) for trace in traces for loss in trace.losses)
    if found and loss_was_finite and not step.record.loss_is_finite:
        text += " The rerun's loss was finite, unlike the step's, so this may be a second fault."
    if step.window.rng is None:
        text += " The step's random state was not kept, so dropout and the like drew other numbers."
    elif not found:
        text += (
            " It had the same batch, weights and random state. Look for other state that the step changes or reads,"
            " for kernels that are compiled or not deterministic, and for faulty hardware."
        )
    return text
