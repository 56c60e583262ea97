"""FLOP/s for each device, and model FLOPs utilization."""

from __future__ import annotations

import contextlib
import math
import numbers
from collections.abc import Callable, Iterator
from time import perf_counter
from typing import Any

import torch

from brain_core.callback import Batches
from brain_core.distributed.collectives import gather_from_ranks
from brain_core.logs import logger
from brain_core.protocols import Run
from brain_core.records import Step
from brain_core.spans import NOTHING, Context
from brain_core.stage import Stage
from brain_core.telemetry.monitors.monitor import Meter, Monitor, Probes
from brain_core.torch_private import custom_operators_visible, is_profiling
from brain_core.update.window import checked_amount

_ATTEMPTS = 10
_USE_FORMULA = "Give FlopsMonitor a formula to count them yourself."


class FlopsMonitor(Monitor):
    """Logs ``train/flops_per_second`` for one device, and ``train/mfu`` if its peak is given.

    The matrix products, convolutions, attention and recurrent layers of one early batch are counted, forward
    and backward. Other batches are taken to cost in proportion to their ``batch_weight``.

    A multiply-add is 2 FLOPs, a fused attention's backward pass counts as two forward passes, and a complex product as
    a real one. Price a custom operator with ``torch.utils.flop_counter.register_flop_formula``. Under tensor
    parallelism, ``formula`` is divided among the ranks.

    Args:
        interval: The steps between rows.
        peak_flops: The most FLOP/s that one device can do in the run's precision.
        formula: Replaces the count. It takes a batch as loaded, and returns the FLOPs of its forward and
            backward passes through the whole model.
    """

    storage_key = "FlopsMonitor"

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

    def build_meter(self, probes: Probes) -> Meter:
        return _FlopsMeter(self, probes)


class _FlopsMeter(Meter):
    """Adds up the work and the time of one fit's training steps."""

    def __init__(self, monitor: FlopsMonitor, probes: Probes) -> None:
        super().__init__(monitor, probes)
        self._formula = monitor.formula
        self._peak = monitor.peak_flops
        self._attempts_left = 0 if monitor.formula else _ATTEMPTS
        self._flops_per_unit: float | None = None
        self._profiled = False
        self._clock = perf_counter()
        self._flops = 0.0
        self._seconds = 0.0

    def during(self, span: str) -> Context:
        """Count a batch's FLOPs, if that is still to do."""
        window = self._driver.window
        # The first step compiles and autotunes, which the profiler would take for work.
        is_due = span == "batch" and self._attempts_left and self._counters.global_step > self._start + 1
        if not is_due or window is None or not window.weights[-1]:
            return NOTHING
        self._attempts_left -= 1
        if not is_profiling():
            return self._counting(window.weights[-1])
        if not self._attempts_left:
            logger.warning(f"FLOPs cannot be counted while another profiler runs. {_USE_FORMULA}")
            self._attempts_left = -1  # Go on trying, in silence.
        return NOTHING

    def around_batches(self, run: Run, stage: Stage, batches: Batches) -> Context:
        self._clock = perf_counter()  # This leaves out the time between training stages.
        return contextlib.nullcontext(batches)

    def on_step_end(self, run: Run, step: Step) -> None:
        """Add a step, and write a row if one is due. The update's host read has kept the clock near the device."""
        began = self._clock
        self._clock = perf_counter()
        flops = self._flops_of(step)
        if flops is not None and not self._profiled:
            self._flops += flops
            self._seconds += self._clock - began
        self._profiled = False
        if not self._serve():
            return
        flops, seconds = map(sum, zip(*gather_from_ranks((self._flops, self._seconds)), strict=True))
        self._flops = 0.0
        self._seconds = 0.0
        if seconds:
            rate = flops / seconds
            peak = self._peak
            self._writer.write({"train/flops_per_second": rate} | ({"train/mfu": rate / peak} if peak else {}))

    def _flops_of(self, step: Step) -> float | None:
        if self._formula is None:
            return self._flops_per_unit and self._flops_per_unit * sum(step.weights)
        # Under tensor parallelism the ranks share the work of one batch.
        flops = sum(checked_amount(self._formula(batch), "FlopsMonitor's formula") for batch in step.batches)
        return self._mesh.counted_once(flops)

    @contextlib.contextmanager
    def _counting(self, weight: float) -> Iterator[None]:
        self._profiled = True
        with custom_operators_visible(), torch.autograd.profiler.profile(record_shapes=True) as profile:
            yield
        self._count(profile.function_events, weight)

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
