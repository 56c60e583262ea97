"""Turning the records of many steps into rows of metrics."""

from __future__ import annotations

import contextlib
import math
import numbers
import sys
import time
import traceback
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from brain_core.callback import Batches, Callback
from brain_core.data.gaps import Gap
from brain_core.distributed.collectives import gather_from_ranks
from brain_core.distributed.mesh import Mesh
from brain_core.guards.guard import TrainingDiverged
from brain_core.logs import logger
from brain_core.options import RunOptions
from brain_core.protocols import Run
from brain_core.records import Step, Update
from brain_core.spans import Spans
from brain_core.stage import Stage
from brain_core.state.progress import Progress, whole_number
from brain_core.telemetry.accumulators import Accumulators, is_accumulator
from brain_core.telemetry.means import Means
from brain_core.telemetry.outlets import Outlets
from brain_core.update.optimizers import Optimizers
from brain_core.update.window import as_scalar, checked_amount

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
# A stage's loss is a mean under the stage's number. Means under a name of the row last for an interval.
_TRAIN_LOSS = Stage.TRAIN.value


class Metrics(Callback):
    """Keeps the stage losses and the interval's statistics. It reads results, and never reaches into a step.

    Args:
        wanted: Whether to keep logged values even if the outlets have no readers.

    Attributes:
        logged: The user's values that do not count yet.
        weight: What such a value counts for, unless it is given a weight.
        has_logged: Whether this rank has had one in training.
    """

    def __init__(
        self,
        options: RunOptions,
        progress: Progress,
        mesh: Mesh,
        optimizers: Optimizers,
        outlets: Outlets,
        spans: Spans,
        *,
        wanted: bool,
    ) -> None:
        self._options, self._progress, self._counters, self._mesh = options, progress, progress.counters, mesh
        self._optimizers, self._outlets, self._spans = optimizers, outlets, spans
        self._wants_rows = wanted or outlets.has_readers
        self._means = Means()
        self.logged: list[tuple[str, float | Tensor, float]] = []
        self.weight, self.has_logged, self._any_has_logged = 1.0, False, True
        self._accumulators = Accumulators(mesh)
        self._fillers: dict[Stage, int] = {}  # The batches that only kept this rank in step, which are no loss.
        self._renamed: set[str] = set()
        self._summary: dict[str, float] = {}
        self._last_norm: float | None = None
        self._largest_norm = -math.inf
        self._scale: float | None = None
        self._restart_clock()

    # What the Brain asks for

    def log(self, name: str, value: object, weight: object = None) -> None:
        """Take a user's value. It counts once its batch has turned out not to be skipped."""
        if not isinstance(name, str):
            raise TypeError(f"log takes a name and then a value, but the name is {name!r}.")
        if isinstance(value, Tensor):
            # The copy keeps a later in-place change from reaching back into the log.
            number: float | Tensor = as_scalar(value, f"The value of {name!r}").clone()
        elif isinstance(value, numbers.Real | np.bool_) or (isinstance(value, np.ndarray) and not value.ndim):
            number = float(value)
        elif is_accumulator(value):
            self._accumulators.add(self._stage, self._full_name(name), value)
            return
        else:
            raise TypeError(
                f"The value of {name!r} must be a number or a scalar tensor, or else a metric of torchmetrics, but is "
                f"{value!r}."
            )
        amount = self.weight if weight is None else checked_amount(weight, f"The weight of {name!r}", "be")
        if self._wants_rows or not self._outlets.is_open:
            self.logged.append((self._full_name(name), number, amount))
            self.has_logged = self.has_logged or self._stage is Stage.TRAIN

    @contextlib.contextmanager
    def set_aside(self) -> Iterator[None]:
        """For an evaluation in the midst of a stage, whose values and step time it must not touch."""
        logged, weight, began = list(self.logged), self.weight, time.perf_counter()
        summary, self.logged[:], self.weight = self._summary, [], 1.0
        with self._accumulators.set_aside():
            yield
        self._summary, self.logged[:], self.weight = summary, logged, weight
        self._clock += time.perf_counter() - began

    @contextlib.contextmanager
    def ignoring_logs(self) -> Iterator[None]:
        """Drop what is logged inside the block, and what is added to metric objects."""
        count = len(self.logged)
        try:
            with self._accumulators.undone():
                yield
        finally:
            del self.logged[count:]

    def note_evaluation(self, loss: float | Tensor, weight: float) -> None:
        """Take in the loss of a validation or test batch. A non-finite one is not hidden."""
        self._means.add(self._stage.value, loss, weight)
        self._keep_logged()

    def running_loss(self, stage: Stage) -> float | None:
        """This rank's mean loss in the stage so far, if there is one."""
        total, weight = self._means.sums(stage.value)
        return total / weight if weight else None

    def set_training_loss(self, loss: float) -> None:
        """Replace the running mean of the training loss. Zero starts it afresh."""
        weight = self._means.sums(_TRAIN_LOSS)[1]
        self._means.clear(_TRAIN_LOSS)
        if loss:
            self._means.add(_TRAIN_LOSS, float(loss), weight or 1.0)

    def stage_loss(self) -> float:
        """Write and return the stage's mean loss over all ranks, which is NaN if no batch counted."""
        stage = self._stage
        if stage is Stage.TRAIN:
            self._write_training_row()
        totals, weights = zip(*gather_from_ranks(self._means.sums(stage.value)), strict=True)
        loss = float(sum(totals) / sum(weights)) if sum(weights) else math.nan
        self._summary = self._means.take(self._prefix, together=True) | self._accumulators.compute(stage)
        self._write({**self._summary, "train/stage_loss" if stage is Stage.TRAIN else self._prefix + "loss": loss})
        return loss

    def flush(self) -> dict[str, float]:
        """Write what has been logged since the stage's batches ended, and return it. Every rank must call this."""
        stage = self._stage
        self._keep_logged()
        logged = self._means.take("" if stage is Stage.TRAIN else self._prefix, together=True)
        if logged := logged | self._accumulators.compute(stage):
            self._write(logged)
        self._accumulators.reset(stage)
        return self._by_own_names(logged)

    def sum_up(self, loss: float) -> dict[str, float]:
        """Write what ``on_stage_end`` has logged. Return the stage's figures by name, and log them in one line."""
        stage, current = self._stage, self._progress.current
        figures = {"loss": loss} | self._by_own_names(self._summary) | self.flush()
        line = ", ".join(f"{name} {value:.4g}" for name, value in figures.items())
        if stage is Stage.TRAIN:
            line += f", step {self._counters.global_step}, {self._counters.skipped_steps} skipped so far"
        elif stage is Stage.VALID and current.inside_fit:
            line += f", step {self._counters.global_step}"
        lost = max(current.passed_over - self._fillers.get(stage, 0), 0)
        if passed_over := round(self._mesh.counted_once(sum(gather_from_ranks(lost)))):
            line += f", {passed_over} batch(es) passed over"
        say = logger.info if math.isfinite(loss) and not passed_over else logger.warning
        say("%s: %s (%.1f s)", current.title(whole_number(current.epoch)), line, current.seconds)
        return figures

    def describe(self) -> str:
        """The figures beside the progress bar."""
        loss = self.running_loss(self._stage)
        parts = [] if loss is None else [f"loss={loss:.4g}"]
        if self._stage is Stage.TRAIN and self._last_norm is not None:
            parts.append(f"grad_norm={self._last_norm:.3g}")
        if self._stage is Stage.TRAIN and self._counters.skipped_steps:
            parts.append(f"skipped={self._counters.skipped_steps}")
        return ", ".join(parts)

    # What the update's host read takes along, so that a row needs none of its own

    def unread(self) -> list[Tensor]:
        """The logged values that are still tensors."""
        unread = self._means.unread()
        return unread + [value for _, value, _ in self.logged if isinstance(value, Tensor)] if self.logged else unread

    def take_read(self, values: Iterator[float]) -> None:
        """Put their values in their places."""
        self._means.take_read(values)
        for index, (name, value, weight) in enumerate(self.logged):
            if isinstance(value, Tensor):
                self.logged[index] = name, next(values), weight

    # The events

    def on_stage_start(self, run: Run, stage: Stage, epoch: Any) -> None:
        """Begin the stage's mean, unless a checkpoint has brought the first part of the training one."""
        if stage is not Stage.TRAIN:
            self._means.take(self._prefix)
        if stage is not Stage.TRAIN or not self._progress.current.resumed:
            self._means.clear(stage.value)
        if stage is Stage.TRAIN and not self._progress.current.resumed:
            self._accumulators.load_state_dict({})

    @contextlib.contextmanager
    def _around_batches(self, run: Run, stage: Stage, batches: Batches) -> Iterator[Batches]:
        self._accumulators.start_batches(run, stage)
        if stage is Stage.TRAIN:
            self._keep_logged()
            self._restart_clock()
        try:
            self._fillers[stage] = 0
            yield self._counting_fillers(batches, stage) if self._mesh.ranks > 1 else batches
        except BaseException:
            if stage is not Stage.TRAIN:  # The next evaluation must not count this one's first part.
                self.logged.clear()
                self._accumulators.discard(stage)
            raise
        finally:
            self.weight = 1.0

    def _on_update(self, run: Run, update: Update) -> None:
        norm = self._last_norm = update.record.grad_norm
        if self._wants_rows:
            level = None if update.by_user else self._options.max_grad_norm
            self._means.add("train/grad_norm", norm)
            self._means.add("train/clipped_share", float(level is not None and max(update.norms.values()) > level))
            self._largest_norm = max(self._largest_norm, norm)

    def on_step_end(self, run: Run, step: Step) -> None:
        """Take in the step. Its row waits for what the user's callbacks log."""
        if self._accumulators.training:
            self._accumulators.end_step(skipped=step.skipped)
        if step.skipped:
            self.logged.clear()
        for loss, weight in step.losses:
            self._means.add(_TRAIN_LOSS, loss, weight, finite_only=True)
            if self._wants_rows:
                self._means.add("train/loss", loss, weight, finite_only=True)
        if not self._wants_rows:
            return
        self._keep_logged()
        self._steps += 1
        reading = step.updates[-1].reading if step.updates else None
        if reading is not None:
            self._scale, self._any_has_logged = reading.scale, self._any_has_logged or reading.has_logged
        if reading is not None and len(reading.weights) == len(step.weights):
            self._examples += self._mesh.counted_once(reading.examples)
            self._units += self._mesh.counted_once(sum(reading.weights))
        else:  # No update has told the ranks of all the batches.
            self._examples += step.examples * self._mesh.data_ranks
            self._units += sum(step.weights) * self._mesh.data_ranks

    def row_writers(self) -> list[Callback]:
        """A callback that writes each row when it is due, if anything wants them."""
        return [_RowWriter(self._write_due_row)] if self._wants_rows else []

    def on_fit_end(self, run: Run, error: BaseException | None) -> None:
        if error is None:
            why = f": {stopped}" if (stopped := self._progress.position.stopped) else ""
            self._outlets.event("end", f"Training finished at step {self._counters.global_step}{why}.")
        elif not isinstance(error, TrainingDiverged | SystemExit):  # Those have had an event of their own.
            self._outlets.event("crash", "".join(traceback.format_exception_only(error)).strip())

    # Details

    @property
    def _stage(self) -> Stage:
        return self._progress.current.stage

    @property
    def _prefix(self) -> str:
        """A test that a hook asks for is not the run's own."""
        is_inside = self._stage is Stage.TEST and self._progress.current.inside_fit
        return "test/in_fit/" if is_inside else _PREFIXES[self._stage]

    def _counting_fillers(self, batches: Batches, stage: Stage) -> Batches:
        for batch in batches:
            self._fillers[stage] += type(batch) is Gap and batch.is_filler
            yield batch

    def _by_own_names(self, values: Mapping[str, float]) -> dict[str, float]:
        return {name.split("/", self._prefix.count("/"))[-1]: value for name, value in values.items()}

    def _write_due_row(self) -> None:
        if self.logged:
            self._keep_logged()
        if self._counters.global_step >= self._next_row:
            self._write_training_row()

    def _keep_logged(self) -> None:
        for name, value, weight in self.logged:
            self._means.add(name, value, weight)
        self.logged.clear()

    def _write_training_row(self) -> None:
        with self._spans.span("logging"):
            if self._steps:
                self._write(self._take_training_row())

    def _take_training_row(self) -> dict[str, float]:
        steps, seconds = self._steps, max(time.perf_counter() - self._clock, 1e-9)
        # The ranks agree on the built-in values already, so after the first row they meet only if a user has logged.
        row = self._means.take(together=self._any_has_logged) | self._learning_rates()
        self._any_has_logged = False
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
        if (peak := _peak_memory(self._mesh.device)) is not None:
            row["train/peak_memory_mb"] = peak / 2**20
        self._largest_norm = -math.inf
        self._restart_clock()
        return row

    def _full_name(self, name: str) -> str:
        prefix = next((known for known in _PREFIXES.values() if name.startswith(known)), None)
        prefix, name = prefix or self._prefix, name.removeprefix(prefix or "")
        if name == "loss" or (prefix == "train/" and name in _BUILT_IN):
            if prefix + name not in self._renamed:
                self._renamed.add(prefix + name)
                logger.warning(f"{prefix}{name} is a built-in metric, so yours is logged as {prefix}user/{name}.")
            return f"{prefix}user/{name}"
        return prefix + name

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
        epoch = whole_number(self._progress.current.epoch)
        self._outlets.write(row if epoch is None else {"epoch": epoch, **row})

    def _restart_clock(self) -> None:
        interval = self._options.log_interval
        self._next_row = (self._counters.global_step // interval + 1) * interval
        self._clock = time.perf_counter()
        self._steps, self._examples, self._units = 0, 0.0, 0.0

    def state_dict(self) -> dict[str, Any]:
        return {
            "means": self._means.state_dict(),
            "largest_norm": self._largest_norm,
            "accumulators": self._accumulators.state_dict(),
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._means.load_state_dict(state["means"])
        self._largest_norm = state["largest_norm"]
        self._accumulators.load_state_dict(state.get("accumulators", {}))


class _RowWriter(Callback):
    def __init__(self, write: Callable[[], None]) -> None:
        self._write = write

    def on_step_end(self, run: Run, step: Step) -> None:
        self._write()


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
