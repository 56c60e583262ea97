"""Where the time of a fit goes."""

from __future__ import annotations

import contextlib
import functools
import inspect
import operator
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch

from brain_core.distributed.group import rank
from brain_core.logs import logger
from brain_core.telemetry.monitors.monitor import Monitor, Schedule, after, is_step, shadowing
from brain_core.telemetry.monitors.timeline import OTHER, Timeline
from brain_core.torch_private import is_profiling

if TYPE_CHECKING:
    from brain_core.core import Core


def _always(core: Core) -> bool:
    return True


def _hook(name: str) -> tuple[str, str, Callable[[Core], bool]]:
    def is_the_users(core: Core) -> bool:
        # Unwrapping sees through another monitor's shadow, to a function that was assigned to the instance.
        return core.brain._overrides(name) or not inspect.ismethod(inspect.unwrap(getattr(core.brain, name)))

    return name, f"brain.{name}", is_the_users


# Each timer's name, the method that it shadows, as a path from the core, and the runs that it applies to.
TIMED: list[tuple[str, str, Callable[[Core], bool]]] = [
    ("transfer", "brain.transfer_batch_to_device", _always),
    ("forward", "brain.compute_forward", _always),
    ("loss", "brain.compute_objectives", _always),
    ("backward", "brain.backward", _always),
    ("grad_norm", "updater._read", lambda core: core.layout.mesh.ranks == 1),
    ("all_reduce", "updater._read", lambda core: core.layout.mesh.ranks > 1),
    ("clip", "brain.clip_gradients", _always),
    ("optimizer", "optimizers.step", _always),
    ("logging", "metrics.write_training_row", _always),
    ("recovery", "alarms.after_window", lambda core: core.parts.recovery is not None),
    ("recovery", "alarms.respond", _always),
    ("checkpoint", "autosave.checkpointer.save_checkpoint", lambda core: core.autosave is not None),
    ("checkpoint", "autosave.checkpointer.save_and_keep_only", lambda core: core.autosave is not None),
    ("evaluation", "brain._run_evaluation", _always),
    _hook("on_stage_start"),
    _hook("on_stage_end"),
    _hook("on_fit_batch_start"),
    _hook("on_fit_batch_end"),
    _hook("batch_weight"),
    _hook("fit_batch"),
    _hook("evaluate_batch"),
    _hook("optimizers_step"),
    _hook("freeze_optimizers"),
    _hook("zero_grad"),
]
_END = object()


class TimerMonitor(Monitor):
    """Times each phase of a step and each of your hooks, and ends the fit with a table of them.

    A timer leaves out the timers inside it, so the shares add up to 100%. ``all_reduce`` is the update's own
    exchange of losses and norms; the gradient traffic of DDP and FSDP overlaps ``backward`` and is counted there.

    Args:
        interval: The steps between rows of ``time/<name>``, each in seconds a step.
        trace_steps: The first and last step of a ``torch.profiler`` trace, written to ``output_folder/traces``.
    """

    def __init__(self, *, interval: int = 100, trace_steps: Sequence[int] | None = None) -> None:
        super().__init__(interval)
        if trace_steps is not None and not (
            isinstance(trace_steps, list | tuple)
            and len(trace_steps) == 2
            and all(map(is_step, trace_steps))
            and trace_steps[0] <= trace_steps[1]
        ):
            raise ValueError(
                f"TimerMonitor's trace_steps must be a first and a last step, such as [10, 12], but is {trace_steps!r}."
            )
        self.trace_steps = trace_steps

    @contextlib.contextmanager
    def _watch(self, core: Core) -> Iterator[None]:
        trace = None
        if self.trace_steps is not None and core.options.output_folder is None:
            raise ValueError("TimerMonitor has trace_steps, but nowhere to write the trace. Set output_folder.")
        if self.trace_steps is not None and core._folder is not None:  # A replay writes nothing.
            trace = _Trace(core, core._folder, *map(int, self.trace_steps))
        with contextlib.ExitStack() as stack:
            timers = _Timers(core, Schedule(core, self.interval))
            stack.callback(timers.sum_up)
            for name, path, applies in TIMED:
                if applies(core):
                    owner, _, method = path.rpartition(".")
                    around = functools.partial(timers.call, name)
                    stack.enter_context(shadowing(operator.attrgetter(owner)(core), method, around))
            stack.enter_context(shadowing(core, "start_epoch_data", timers.load))
            stack.enter_context(after(core.metrics, "note_window", timers.write_row))
            if trace is not None:
                stack.callback(trace.stop)
                for method in ("close_window", "answer"):
                    stack.enter_context(after(core, method, trace.between_steps))
                trace.between_steps()
            yield
            if trace is not None:
                trace.warn_if_not_reached()


class _Timers:
    """The timers of one fit."""

    def __init__(self, core: Core, schedule: Schedule) -> None:
        self._core, self._schedule = core, schedule
        self._timeline = Timeline(core.device)
        self._written: dict[str, float] = {}
        self._steps = 0

    def call(self, name: str, method: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Call the method under the named timer."""
        # A timer would split the graph of a compiled fit_batch, and the rerun of a failed step is no training.
        if torch.compiler.is_compiling() or "recovery" in self._timeline.open:
            return method(*args, **kwargs)
        if name not in ("checkpoint", "recovery") and "evaluation" in self._timeline.open:
            name = f"evaluation/{name}"
        with self._timeline.section(name):
            if not is_profiling():
                return method(*args, **kwargs)
            with torch.profiler.record_function(f"time/{name}"):
                return method(*args, **kwargs)

    def load(self, start: Callable[..., Iterator[Any]], *args: Any) -> Iterator[Any]:
        """Start an epoch's batches, and time that and each wait for one. Only a batch counts as a call."""
        batches = self.call("data", start, *args)
        self._timeline.calls["data"] -= 1

        def timed() -> Iterator[Any]:
            while (batch := self.call("data", next, batches, _END)) is not _END:
                yield batch
            self._timeline.calls["data"] -= 1

        return timed()

    def write_row(self, window: object) -> None:
        """Count a step, and write the mean times since the last row if one is due."""
        self._steps += 1
        if self._schedule.is_due():
            self._schedule.serve()
            seconds = self._timeline.seconds()
            spent = {name: total - self._written.get(name, 0.0) for name, total in seconds.items()}
            self._core.metrics.put({f"time/{name}": value / self._steps for name, value in spent.items()})
            self._written, self._steps = seconds, 0

    def sum_up(self) -> None:
        """Log the table of the whole fit, and record it for the report."""
        seconds, calls = self._timeline.seconds(), self._timeline.calls
        total, names = sum(seconds.values()), sorted(seconds, key=seconds.__getitem__, reverse=True)
        width = max(map(len, names))
        lines = [f"{'timer':<{width}} {'calls':>9} {'seconds':>10} {'ms a call':>10} {'share':>7}"]
        for name in names:
            count = "" if name == OTHER else calls[name]
            each = f"{1000 * seconds[name] / calls[name]:.3f}" if calls[name] else ""
            share = seconds[name] / total if total else 0.0
            lines.append(f"{name:<{width}} {count:>9} {seconds[name]:>10.3f} {each:>10} {share:>7.1%}")
        message = f"Where the fit's {total:.2f} s went."
        logger.info("\n".join([message, *lines]))
        table = {name: {"calls": calls[name], "seconds": seconds[name]} for name in names}
        self._core.metrics.event("timers", message, seconds=total, table=table)


class _Trace:
    """Runs ``torch.profiler`` over a range of steps."""

    def __init__(self, core: Core, folder: Path, first: int, last: int) -> None:
        self._counters, self._first, self._last = core.counters, first, last
        self._path = folder / "traces" / f"steps_{first}-{last}_rank_{rank()}.json"
        self._profiler: torch.profiler.profile | None = None

    def between_steps(self, *_: object) -> None:
        """Start or stop the profiler, so that it is on if the next step is in the range."""
        if not self._first <= self._counters.global_step + 1 <= self._last:
            self.stop()
        elif self._profiler is None:
            if is_profiling():
                logger.warning("Another profiler is running, so TimerMonitor writes no trace. Its names are in yours.")
                self._last = 0
                return
            self._profiler = torch.profiler.profile()
            self._profiler.start()

    def warn_if_not_reached(self) -> None:
        """Called when the fit has finished."""
        if (step := self._counters.global_step) < self._first:
            logger.warning(f"The fit ended at step {step}, short of the trace's first step, {self._first}.")

    def stop(self) -> None:
        """Write the trace, if one is being taken."""
        profiler, self._profiler = self._profiler, None
        if profiler is None:
            return
        profiler.stop()
        try:
            self._path.parent.mkdir(parents=True, exist_ok=True)
            profiler.export_chrome_trace(str(self._path))
        except (OSError, RuntimeError) as error:
            logger.warning(f"The trace could not be written to {self._path}; the run goes on: {error!r}")
        else:
            logger.info(f"The trace is in {self._path}.")
