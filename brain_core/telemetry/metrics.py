"""Turning the records of many steps into rows of metrics."""

from __future__ import annotations

import contextlib
import math
import numbers
import sys
import time
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from brain_core.distributed.collectives import gather_from_ranks
from brain_core.distributed.layout import Layout
from brain_core.guards.guard import StepRecord
from brain_core.logs import logger
from brain_core.options import RunOptions
from brain_core.progress import Counters
from brain_core.stage import Stage
from brain_core.telemetry.means import Means
from brain_core.telemetry.outlets import Outlets
from brain_core.update.optimizers import Optimizers
from brain_core.update.window import Window, as_scalar

_PREFIXES = {Stage.TRAIN: "train/", Stage.VALID: "valid/", Stage.TEST: "test/"}
_BUILT_IN = frozenset(
    [
        "loss",
        "stage_loss",
        "grad_norm",
        "grad_norm_max",
        "clip_level",
        "clipped_share",
        "lr",
        "loss_scale",
        "skipped_steps",
        "nonfinite_steps",
        "step_time",
        "examples_per_second",
        "units_per_second",
        "peak_memory_mb",
        "flops_per_second",
        "mfu",
        "noise_scale",
    ]
)
# Means under these keys last for a stage. Those with a name of the row last for an interval.
_STAGE_LOSS = {stage: stage.value for stage in Stage}
_TRAIN_LOSS = _STAGE_LOSS[Stage.TRAIN]


class Metrics:
    """Keeps the stage losses and the interval's statistics. It reads records, and never reaches into a step.

    Attributes:
        stage: The stage that ``log`` files a name under.
        epoch: The epoch that rows are marked with.
    """

    def __init__(
        self,
        options: RunOptions,
        counters: Counters,
        layout: Layout,
        optimizers: Optimizers,
        outlets: Outlets,
    ) -> None:
        self._options, self._counters, self._layout = options, counters, layout
        self._optimizers, self._outlets = optimizers, outlets
        self.stage = Stage.TRAIN
        self.epoch: int | None = None
        self._means = Means()
        self._logged: list[tuple[str, float | Tensor]] = []
        self._renamed: set[str] = set()
        self._summary: dict[str, float] = {}
        self._is_open = False
        self._wants_rows = False
        self._last_norm: float | None = None
        self._largest_norm = -math.inf
        self._scale: float | None = None
        self._next_row = 0
        self._restart_clock()

    @contextlib.contextmanager
    def recording(self, folder: Path | None, has_loggers: bool, *, training: bool) -> Iterator[None]:
        """Write rows inside the block, if there is anywhere to write them."""
        if self._is_open:
            yield
            return
        self._outlets.open(folder, self._counters.global_step, training=training)
        self._is_open, self._wants_rows = True, folder is not None or has_loggers
        try:
            yield
        finally:
            self._is_open = False
            self._outlets.close()

    def log(self, name: str, value: object) -> None:
        """Take a user's value. It counts once its batch has turned out not to be skipped."""
        if not isinstance(name, str):
            raise TypeError(f"log takes a name and then a value, but the name is {name!r}.")
        if isinstance(value, Tensor):
            # The copy keeps a later in-place change from reaching back into the log.
            number: float | Tensor = as_scalar(value, f"The value of {name!r}").clone()
        elif isinstance(value, numbers.Real | np.bool_) or (isinstance(value, np.ndarray) and not value.ndim):
            number = float(value)
        else:
            raise TypeError(f"The value of {name!r} must be a number or a scalar tensor, but is {value!r}.")
        if self._wants_rows or not self._is_open:
            self._logged.append((self._full_name(name), number))

    def event(self, kind: str, message: str, **details: Any) -> None:
        """Record something that happened at this step."""
        if self._is_open:
            self._outlets.write(self._counters.global_step, {}, [{"kind": kind, "message": message, **details}])

    def put(self, values: dict[str, float]) -> None:
        """Write a monitor's values at this step, under the names given."""
        if self._is_open:
            self._outlets.write(self._counters.global_step, values)

    def start_stage(self, stage: Stage, epoch: int | None, *, resumed: bool = False) -> None:
        """Begin a stage's mean, unless a checkpoint has brought the first part of the training one."""
        self.stage, self.epoch = stage, epoch
        if stage is not Stage.TRAIN:
            self._take_means(_PREFIXES[stage])
        if stage is not Stage.TRAIN or not resumed:
            self._means.clear([_STAGE_LOSS[stage]])

    def start_training_clock(self) -> None:
        """Begin timing, once the stage's hook has run."""
        self.keep_logged()
        self._restart_clock()

    def keep_logged(self) -> None:
        """Count in what has been logged since the last call."""
        for name, value in self._logged:
            self._means.add(name, value)
        self._logged.clear()

    def note_update(self, record: StepRecord, parameters: object, norms: list[float]) -> None:
        """Take in an applied update."""
        norm = self._last_norm = record.grad_norm
        if self._wants_rows:
            level = self._options.max_grad_norm
            self._means.add("train/grad_norm", norm)
            self._means.add("train/clipped_share", float(level is not None and max(norms) > level))
            self._largest_norm = max(self._largest_norm, norm)

    def note_window(self, window: Window) -> None:
        """Take in a finished window, and write a row if one is due."""
        reading, ranks = window.reading, self._layout.mesh.ranks
        if window.skipped:
            self._logged.clear()
        elif reading is not None and window.returned_what_was_judged():
            self._add_training_loss(reading.loss, sum(reading.weights) / ranks)
        else:
            for value, weight in zip(window.returned, window.weights, strict=True):
                self._add_training_loss(value, weight)
        if not self._wants_rows:
            return

        if self._logged:
            self.keep_logged()
        self._steps += 1
        if reading is None:
            self._examples += window.examples * self._layout.mesh.data_ranks
            self._units += sum(window.weights) * self._layout.mesh.data_ranks
        else:
            self._examples += reading.examples * self._layout.mesh.data_ranks / ranks
            self._units += sum(reading.weights) * self._layout.mesh.data_ranks / ranks
            self._scale = reading.scale
        if self._counters.global_step >= self._next_row:
            self.write_training_row()

    def note_evaluation(self, loss: float | Tensor, weight: float) -> None:
        """Take in the loss of a validation or test batch. A non-finite one is not hidden."""
        self._means.add(_STAGE_LOSS[self.stage], loss, weight)
        self.keep_logged()

    def running_loss(self, stage: Stage) -> float | None:
        """This rank's mean loss in the stage so far, if there is one."""
        total, weight = self._means.sums(_STAGE_LOSS[stage])
        return total / weight if weight else None

    def set_training_loss(self, loss: float) -> None:
        """Replace the running mean of the training loss. Zero starts it afresh."""
        weight = self._means.sums(_TRAIN_LOSS)[1]
        self._means.clear([_TRAIN_LOSS])
        if loss:
            self._means.add(_TRAIN_LOSS, float(loss), weight or 1.0)

    def stage_loss(self) -> float:
        """The stage's mean loss over all ranks. It is NaN if no batch counted."""
        totals, weights = zip(*gather_from_ranks(self._means.sums(_STAGE_LOSS[self.stage])), strict=True)
        return float(sum(totals) / sum(weights)) if sum(weights) else math.nan

    def describe(self) -> str:
        """The figures beside the progress bar."""
        loss = self.running_loss(self.stage)
        parts = [] if loss is None else [f"loss={loss:.4g}"]
        if self.stage is Stage.TRAIN and self._last_norm is not None:
            parts.append(f"grad_norm={self._last_norm:.3g}")
        if self.stage is Stage.TRAIN and self._counters.skipped_steps:
            parts.append(f"skipped={self._counters.skipped_steps}")
        return ", ".join(parts)

    def write_training_row(self) -> None:
        """Write the row of the steps since the last one, if there are any."""
        if not (self._wants_rows and self._steps):
            return
        steps, seconds = self._steps, max(time.perf_counter() - self._clock, 1e-9)
        row = self._take_means() | self._learning_rates()
        if "train/grad_norm" in row:
            row["train/grad_norm_max"] = self._largest_norm
        if self._options.max_grad_norm is not None:
            row["train/clip_level"] = self._options.max_grad_norm
        if self._scale is not None:
            row["train/loss_scale"] = self._scale
        row["train/skipped_steps"] = self._counters.skipped_steps
        row["train/nonfinite_steps"] = self._counters.nonfinite_steps
        row["train/step_time"] = seconds / steps
        row["train/examples_per_second"] = self._examples / seconds
        row["train/units_per_second"] = self._units / seconds
        if (peak := _peak_memory(self._layout.mesh.device)) is not None:
            row["train/peak_memory_mb"] = peak / 2**20
        self._largest_norm = -math.inf
        self._restart_clock()
        self._write(row)

    def write_stage_loss(self, loss: float) -> None:
        """Write the stage's loss, with what its batches have logged."""
        name = "train/stage_loss" if self.stage is Stage.TRAIN else _PREFIXES[self.stage] + "loss"
        self._summary = self._take_means(_PREFIXES[self.stage])
        self._write({**self._summary, name: loss})

    def end_stage(self, loss: float, seconds: float) -> None:
        """Write what ``on_stage_end`` has logged, and sum the stage up in one line of the log."""
        self.keep_logged()
        if logged := self._take_means(None if self.stage is Stage.TRAIN else _PREFIXES[self.stage]):
            self._write(logged)
        figures = {"loss": loss} | {name.partition("/")[2]: v for name, v in (self._summary | logged).items()}
        title = self.stage.name.lower() if self.epoch is None else f"epoch {self.epoch} {self.stage.name.lower()}"
        line = f"{title}: " + ", ".join(f"{name} {value:.4g}" for name, value in figures.items())
        if self.stage is Stage.TRAIN:
            line += f", step {self._counters.global_step}, {self._counters.skipped_steps} skipped so far"
        (logger.info if math.isfinite(loss) else logger.warning)("%s (%.1f s)", line, seconds)

    def _add_training_loss(self, loss: float | Tensor, weight: float) -> None:
        self._means.add(_TRAIN_LOSS, loss, weight, True)
        if self._wants_rows:
            self._means.add("train/loss", loss, weight, True)

    def _full_name(self, name: str) -> str:
        prefix = next((known for known in _PREFIXES.values() if name.startswith(known)), None)
        prefix, name = prefix or _PREFIXES[self.stage], name.removeprefix(prefix or "")
        if name == "loss" or (prefix == "train/" and name in _BUILT_IN):
            if prefix + name not in self._renamed:
                self._renamed.add(prefix + name)
                logger.warning(f"{prefix}{name} is a built-in metric, so yours is logged as {prefix}user/{name}.")
            return f"{prefix}user/{name}"
        return prefix + name

    def _take_means(self, prefix: str | None = None) -> dict[str, float]:
        names = [name for name in self._means.names() if isinstance(name, str) and name.startswith(prefix or "")]
        means = {name: self._means.mean(name) for name in names}
        self._means.clear(names)
        return means

    def _learning_rates(self) -> dict[str, float]:
        rates = {
            f"train/lr/{name}/{index}": float(rate)
            for name, optimizer in self._optimizers.named.items()
            for index, rate in enumerate(
                self._optimizers.last_lrs.get(name) or [group.get("lr") for group in optimizer.param_groups]
            )
            if rate is not None
        }
        return {"train/lr": rates.popitem()[1]} if len(rates) == 1 else rates

    def _write(self, row: dict[str, float]) -> None:
        if self._wants_rows:
            self._outlets.write(self._counters.global_step, row if self.epoch is None else {"epoch": self.epoch, **row})

    def _restart_clock(self) -> None:
        interval = self._options.log_interval
        self._next_row = (self._counters.global_step // interval + 1) * interval
        self._clock = time.perf_counter()
        self._steps, self._examples, self._units = 0, 0.0, 0.0

    def state_dict(self) -> dict[str, Any]:
        rates = {name: [rate and float(rate) for rate in rates] for name, rates in self._optimizers.last_lrs.items()}
        return {"means": self._means.state_dict(), "largest_norm": self._largest_norm, "rates": rates}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._means.load_state_dict(state["means"])
        self._largest_norm = state["largest_norm"]
        self._optimizers.last_lrs = dict(state["rates"])


def _peak_memory(device: torch.device) -> float | None:
    """The most bytes that this process has held, on its accelerator or else in main memory."""
    if device.type == "mps":
        return torch.mps.driver_allocated_memory()
    if device.type != "cpu":
        return torch.accelerator.max_memory_allocated(device)
    if sys.platform == "win32":
        return None
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
