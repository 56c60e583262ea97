"""Where the time of a fit goes."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import torch

from brain_core.callback import Batches
from brain_core.interception import intercepting
from brain_core.logs import logger
from brain_core.protocols import Run
from brain_core.records import Step
from brain_core.spans import NOTHING, Context, all_of
from brain_core.stage import Stage
from brain_core.telemetry.monitors.monitor import Meter, Monitor, Probes, is_step
from brain_core.telemetry.monitors.timeline import OTHER, Timeline
from brain_core.torch_private import is_profiling

# The package's own work is in spans already. A hook that the user has written gets one under this name.
_HOOKS = {
    "transfer_batch_to_device": "transfer",
    "compute_forward": "forward",
    "compute_objectives": "loss",
    "backward": "backward",
    "clip_gradients": "clip",
    "on_stage_start": "on_stage_start",
    "on_stage_end": "on_stage_end",
    "on_fit_batch_start": "on_fit_batch_start",
    "on_fit_batch_end": "on_fit_batch_end",
    "batch_weight": "batch_weight",
    "fit_batch": "fit_batch",
    "evaluate_batch": "evaluate_batch",
    "optimizers_step": "optimizers_step",
    "freeze_optimizers": "freeze_optimizers",
    "zero_grad": "zero_grad",
}
_END = object()


class TimerMonitor(Monitor):
    """Times each phase of a step and each of your hooks, and ends the fit with a table of them.

    A timer leaves out the timers inside it, so the shares add up to 100%. ``all_reduce`` is the update's own
    exchange of losses and norms; the gradient traffic of DDP and FSDP overlaps ``backward`` and is counted there.

    Timing starts once ``on_fit_start`` has returned, and an ``evaluate`` outside ``fit`` is not timed. A raw
    ``loss.backward()`` counts as ``fit_batch``. Timers inside validation are named ``evaluation/<name>``.

    Args:
        interval: The steps between rows of ``time/<name>``, each in seconds a step.
        trace_steps: The first and last step of a ``torch.profiler`` trace, written to ``output_folder/traces``.
    """

    storage_key = "TimerMonitor"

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

    def build_meter(self, probes: Probes) -> Meter:
        return _Timers(self, probes)


class _Timers(Meter):
    """The timers of one fit: one for each name of a span."""

    def __init__(self, monitor: TimerMonitor, probes: Probes) -> None:
        super().__init__(monitor, probes)
        # No step is in its range.
        self._trace_steps = monitor.trace_steps
        self._trace = _Trace(Path(), 0, 0)
        self._undo = contextlib.ExitStack()
        self._written: dict[str, float] = {}
        self._steps = 0

    def on_fit_start(self, run: Run) -> None:
        if self._trace_steps is not None and run.output_folder is None:
            raise ValueError("TimerMonitor has trace_steps, but nowhere to write the trace. Set output_folder.")
        if self._trace_steps is not None and self._writer.folder is not None:  # A replay writes nothing.
            first, last = map(int, self._trace_steps)
            path = self._writer.folder / "traces" / f"steps_{first}-{last}_rank_{self._mesh.rank}.json"
            self._trace = _Trace(path, first, last)
        super().on_fit_start(run)
        self._timeline = Timeline(self._mesh.device)
        methods = [(run, hook, name) for hook, name in _HOOKS.items()]
        if run.checkpointer is not None:
            methods += [(run.checkpointer, save, "checkpoint") for save in ("save_checkpoint", "save_and_keep_only")]
        for owner, method, name in methods:
            self._undo.enter_context(intercepting(owner, method, functools.partial(self._call, name)))
        self._trace.turn(self._counters.global_step)

    def during(self, span: str) -> Context:
        # A batch is all in other spans. The rerun of a failed step is no training.
        if span == "batch" or "recovery" in self._timeline.open:
            return NOTHING
        name = "recovery" if span == "alarm" else span
        if name not in ("checkpoint", "recovery") and "evaluation" in self._timeline.open:
            name = f"evaluation/{name}"
        section = self._timeline.section(name)
        return all_of([section, torch.profiler.record_function(f"time/{name}")]) if is_profiling() else section

    @contextlib.contextmanager
    def around_batches(self, run: Run, stage: Stage, batches: Batches) -> Iterator[Batches]:
        yield self._timed(batches) if stage is Stage.TRAIN else batches
        self._trace.turn(self._counters.global_step)

    def on_step_end(self, run: Run, step: Step) -> None:
        """Write the mean times since the last row, if one is due."""
        self._steps += 1
        if self._serve():
            seconds = self._timeline.seconds()
            spent = {name: total - self._written.get(name, 0.0) for name, total in seconds.items()}
            self._writer.write({f"time/{name}": value / self._steps for name, value in spent.items()})
            self._written = seconds
            self._steps = 0

    def on_fit_end(self, run: Run, error: BaseException | None) -> None:
        step = self._counters.global_step
        first = self._trace.first
        if error is None and step < first:
            logger.warning(f"The fit ended at step {step}, short of the trace's first step, {first}.")
        self._trace.stop()
        self._undo.close()
        super().on_fit_end(run, error)
        self._sum_up()

    def _explain_silence(self) -> None:
        """There is always the table."""

    def _call(self, name: str, method: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        with NOTHING if torch.compiler.is_compiling() else self.during(name):
            return method(*args, **kwargs)

    def _timed(self, batches: Batches) -> Batches:
        """Time each wait for a batch. Neither the loader's start nor its end counts as a call."""
        self._timeline.calls["data"] -= 1
        while True:
            if self._driver.window is None:  # Here a step has ended, with its snapshot and its checkpoint.
                self._trace.turn(self._counters.global_step)
            if (batch := self._call("data", next, batches, _END)) is _END:
                self._timeline.calls["data"] -= 1
                return
            yield batch

    def _sum_up(self) -> None:
        """Log the table of the whole fit, and record it for the report."""
        seconds = self._timeline.seconds()
        calls = self._timeline.calls
        total = sum(seconds.values())
        names = sorted(seconds, key=seconds.__getitem__, reverse=True)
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
        self._writer.event("timers", message, seconds=total, table=table)


class _Trace:
    """Runs ``torch.profiler`` over a range of steps."""

    def __init__(self, path: Path, first: int, last: int) -> None:
        self._path = path
        self.first = first
        self._last = last
        self._profiler: torch.profiler.profile | None = None

    def turn(self, finished: int) -> None:
        """Start or stop the profiler, so that it is on if the step after the ``finished`` one is in the range."""
        if not self.first <= finished + 1 <= self._last:
            self.stop()
        elif self._profiler is None:
            if is_profiling():
                logger.warning("Another profiler is running, so TimerMonitor writes no trace. Its names are in yours.")
                self._last = 0
                return
            self._profiler = torch.profiler.profile()
            self._profiler.start()

    def stop(self) -> None:
        """Write the trace, if one is being taken."""
        profiler = self._profiler
        self._profiler = None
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
