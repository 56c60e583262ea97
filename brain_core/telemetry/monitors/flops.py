"""FLOP/s for each device, and model FLOPs utilization."""

from __future__ import annotations

import contextlib
import math
import numbers
from collections.abc import Callable, Iterator
from time import perf_counter
from typing import TYPE_CHECKING, Any

import torch

from brain_core.distributed.collectives import gather_from_ranks
from brain_core.logs import logger
from brain_core.telemetry.monitors.monitor import Monitor, Schedule, after, shadowing
from brain_core.torch_private import custom_operators_visible, is_profiling
from brain_core.update.window import Window, checked_amount

if TYPE_CHECKING:
    from brain_core.core import Core

_ATTEMPTS = 10
_USE_FORMULA = "Give FlopsMonitor a formula to count them yourself."


class FlopsMonitor(Monitor):
    """Logs ``train/flops_per_second`` for one device, and ``train/mfu`` if its peak is given.

    The matrix products, convolutions, attention and recurrent layers of one early batch are counted, forward
    and backward. Other batches are taken to cost in proportion to their ``batch_weight``.

    Args:
        interval: The steps between rows.
        peak_flops: The most FLOP/s that one device can do in the run's precision.
        formula: Replaces the count. It takes a batch as loaded, and returns the FLOPs of its forward and
            backward passes through the whole model.
    """

    def __init__(
        self, *, interval: int = 100, peak_flops: float | None = None, formula: Callable[[Any], float] | None = None
    ) -> None:
        super().__init__(interval)
        if peak_flops is not None and not (isinstance(peak_flops, numbers.Real) and 1e6 <= peak_flops < math.inf):
            raise ValueError(
                f"FlopsMonitor's peak_flops must be a number of FLOP/s, such as 312e12 for 312 TFLOP/s, but is "
                f"{peak_flops!r}."
            )
        if formula is not None and not callable(formula):
            raise TypeError(f"FlopsMonitor's formula must be a function from a batch to its FLOPs, but is {formula!r}.")
        self.peak_flops = peak_flops
        self.formula = formula

    @contextlib.contextmanager
    def _watch(self, core: Core) -> Iterator[None]:
        with self._scheduled(core) as schedule:
            meter = _Meter(self, core, schedule)
            with (
                contextlib.nullcontext() if self.formula else shadowing(core.brain, "fit_batch", meter.fit_batch),
                after(core.metrics, "start_training_clock", meter.start_clock),
                after(core.metrics, "note_window", meter.note_window),
            ):
                yield


class _Meter:
    """Adds up the work and the time of one fit's training steps."""

    def __init__(self, monitor: FlopsMonitor, core: Core, schedule: Schedule) -> None:
        self._monitor, self._core, self._schedule = monitor, core, schedule
        self._updater = core.updater  # The rerun of a failed step has another, and is not counted.
        # The first step compiles and autotunes, which the profiler would take for work.
        self._first_step = core.counters.global_step + 1
        self._attempts_left = _ATTEMPTS
        self._flops_per_unit: float | None = None
        self._profiled = False
        self._clock, self._flops, self._seconds = perf_counter(), 0.0, 0.0

    def fit_batch(self, fit_batch: Callable[[Any], Any], batch: Any) -> Any:
        """Train on the batch, and count its FLOPs if that is still to do."""
        window = self._updater.window if self._core.updater is self._updater else None
        is_due = self._attempts_left and self._core.counters.global_step > self._first_step
        if not is_due or window is None or not window.weights[-1]:
            return fit_batch(batch)
        self._attempts_left -= 1
        if is_profiling():
            if not self._attempts_left:
                logger.warning(f"FLOPs cannot be counted while another profiler runs. {_USE_FORMULA}")
                self._attempts_left = -1  # Go on trying, in silence.
            return fit_batch(batch)
        self._profiled = True
        with custom_operators_visible(), torch.autograd.profiler.profile(record_shapes=True) as profile:
            loss = fit_batch(batch)
        self._count(profile.function_events, window.weights[-1])
        return loss

    def start_clock(self) -> None:
        """Leave out the time between training stages."""
        self._clock = perf_counter()

    def note_window(self, window: Window) -> None:
        """Add a step, and write a row if one is due. The update's host read has kept the clock near the device."""
        began, self._clock = self._clock, perf_counter()
        flops = self._flops_of(window)
        if flops is not None and not self._profiled:
            self._flops += flops
            self._seconds += self._clock - began
        self._profiled = False
        if not self._schedule.is_due():
            return
        self._schedule.serve()
        flops, seconds = map(sum, zip(*gather_from_ranks((self._flops, self._seconds)), strict=True))
        self._flops, self._seconds = 0.0, 0.0
        if seconds:
            rate, peak = flops / seconds, self._monitor.peak_flops
            self._core.metrics.put({"train/flops_per_second": rate} | ({"train/mfu": rate / peak} if peak else {}))

    def _flops_of(self, window: Window) -> float | None:
        formula, layout = self._monitor.formula, self._core.layout
        if formula is None:
            return self._flops_per_unit and self._flops_per_unit * sum(window.weights)
        # Under tensor parallelism the ranks share the work of one batch.
        flops = sum(checked_amount(formula(batch), "FlopsMonitor's formula") for batch in window.batches)
        return flops * layout.mesh.data_ranks / layout.mesh.ranks

    def _count(self, events: Any, weight: float) -> None:
        from brain_core.telemetry.monitors.flop_count import count_flops

        if any(event.name.endswith("(dynamo_timed)") for event in events):
            if not self._attempts_left:
                logger.warning(f"FLOPs cannot be counted, because every batch tried was compiled anew. {_USE_FORMULA}")
            return
        self._attempts_left = 0
        flops, unseen = count_flops(events)
        if unseen:
            names = ", ".join(sorted(unseen))
            logger.warning(f"The FLOPs of {names} cannot be counted, so FLOP/s will read low. {_USE_FORMULA}")
        if not flops:
            logger.warning(f"No FLOPs were found in a training batch, so none are logged. {_USE_FORMULA}")
            return
        self._flops_per_unit = flops / weight
        logger.info(f"Counted {flops:,} FLOPs on this device for a batch of weight {weight:g}.")
