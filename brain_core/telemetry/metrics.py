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

from brain_core.callback import Batches, BuiltIn, Callback, Priority
from brain_core.data.gaps import Gap
from brain_core.distributed.collectives import gather_from_ranks
from brain_core.distributed.mesh import Mesh
from brain_core.exits import is_pruning
from brain_core.guards.guard import TrainingDiverged
from brain_core.logs import announce, logger
from brain_core.options import RunOptions
from brain_core.protocols import Run
from brain_core.records import Step, Update
from brain_core.spans import Spans
from brain_core.stage import Stage
from brain_core.state.discovery import is_accumulator
from brain_core.state.loop import Frame, LoopState, whole_number
from brain_core.state.means import RowStats, RunningMetrics
from brain_core.telemetry.writer import MetricsWriter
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
# The key of the training stage's mean loss. Means keyed by a metric's name last for one logging interval only.
_TRAIN_LOSS = Stage.TRAIN.value


class Metrics(BuiltIn):
    """Keeps the stage losses and the rows' statistics, in the loop's top frame and its fit.

    It reads results, and never reaches into a step.

    Args:
        wanted: Whether to keep logged values even if nothing writes them.

    Attributes:
        has_logged: Whether ``log`` has been given a value in training on this rank.
    """

    priority = Priority.METRICS

    def __init__(
        self,
        options: RunOptions,
        loop: LoopState,
        mesh: Mesh,
        optimizers: Optimizers,
        writer: MetricsWriter,
        spans: Spans,
        *,
        wanted: bool,
    ) -> None:
        self._options = options
        self._loop = loop
        self._counters = loop.counters
        self._mesh = mesh
        self._optimizers = optimizers
        self._writer = writer
        self._spans = spans
        self._wants_rows = wanted or writer.has_readers
        self.has_logged = False
        self._any_has_logged = True  # Whether any rank has logged a value since the last row.
        self._renamed: set[str] = set()

    def callbacks(self) -> list[Callback]:
        """This callback and, if rows are wanted, a second that writes each row when it is due."""
        return [self, _RowWriter(self._write_due_row)] if self._wants_rows else [self]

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
            self._running.accumulators.add(self._stage, self._full_name(name), value)
            return
        else:
            raise TypeError(
                f"The value of {name!r} must be a number or a scalar tensor, or else a metric of torchmetrics, but is "
                f"{value!r}."
            )
        amount = self._loop.frame.weight if weight is None else checked_amount(weight, f"The weight of {name!r}", "be")
        if self._wants_rows or not self._writer.is_open or self._stage is Stage.VALID:
            self._loop.frame.logged.append((self._full_name(name), number, amount))
            self.has_logged = self.has_logged or self._stage is Stage.TRAIN

    @contextlib.contextmanager
    def set_aside(self, run: Run) -> Iterator[None]:
        """For a stage in the midst of another, whose metric objects and step time it must not touch."""
        running = self._running
        began = time.perf_counter()
        with running.accumulators.set_aside(run):
            yield
        running.row.began += time.perf_counter() - began

    def note_evaluation(self, loss: float | Tensor, weight: float) -> None:
        """Take in the loss of a validation or test batch. A non-finite one is not hidden."""
        self._running.means.add(self._stage.value, loss, weight)
        self._keep_logged()

    def running_loss(self, stage: Stage) -> float | None:
        """This rank's mean loss in the stage so far, if there is one."""
        total, weight = self._running.means.sums(stage.value)
        return total / weight if weight else None

    def set_training_loss(self, loss: float) -> None:
        """Replace the running mean of the training loss. Zero starts it afresh."""
        weight = self._running.means.sums(_TRAIN_LOSS)[1]
        self._running.means.clear(_TRAIN_LOSS)
        if loss:
            self._running.means.add(_TRAIN_LOSS, float(loss), weight or 1.0)

    def stage_loss(self) -> float:
        """Write and return the mean loss of the set that has run, over all ranks. It is NaN if no batch counted."""
        stage = self._stage
        frame = self._loop.frame
        running = self._running
        if stage is Stage.TRAIN:
            self._write_training_row()
        totals, weights = zip(*gather_from_ranks(running.means.sums(stage.value)), strict=True)
        loss = float(sum(totals) / sum(weights)) if sum(weights) else math.nan
        logged = running.means.take(self._prefix, together=True) | running.accumulators.compute(stage)
        if stage is Stage.TRAIN:
            self._write({**logged, "train/stage_loss": loss})
            frame.figures = {"loss": loss} | self._by_own_names(logged)
            return loss
        if stage is Stage.VALID and not frame.is_on_further_set:
            frame.fit.validations.append({"step": self._counters.global_step, "epoch": whole_number(frame.epoch)})
        self._record({self._prefix + "loss": loss, **logged})
        return loss

    @contextlib.contextmanager
    def further_set(self) -> Iterator[None]:
        """Record the set that the block scores. What ``on_stage_start`` has logged waits for the first set."""
        frame = self._loop.frame
        running = self._running
        values = frame.logged
        metrics = running.accumulators.logged(Stage.VALID)
        frame.logged = []
        try:
            with running.accumulators.undone():
                yield
                self.stage_loss()
                running.means.clear(Stage.VALID.value)
                running.accumulators.reset(Stage.VALID)
        finally:
            frame.logged = values
        for name, metric in metrics.items():
            running.accumulators.add(Stage.VALID, name, metric)

    def flush(self, *, of_hook: bool) -> dict[str, float]:
        """Write what has been logged since the stage's batches ended, and return it. Every rank must call this."""
        stage = self._stage
        running = self._running
        self._keep_logged()
        logged = running.means.take("" if stage is Stage.TRAIN else self._prefix, together=True)
        logged |= running.accumulators.compute(stage)
        running.accumulators.reset(stage)
        further = tuple(f"valid/{name}/" for name in self._loop.frame.fit.valid_names[1:])
        if (
            of_hook
            and stage is Stage.VALID
            and (key := next((each for each in logged if each.startswith(further)), None))
        ):
            raise ValueError(
                f"on_stage_end has logged {key}, but sees the tallies of the first validation set alone. For a value "
                "of each set, call self.log in its batches, with a weight or with a metric object."
            )
        return self._record(logged)

    def sum_up(self) -> dict[str, float]:
        """Return the stage's figures by name, and log them in one line."""
        stage = self._stage
        current = self._loop.frame
        figures = {"loss": current.figures["loss"], **current.figures}
        names = current.fit.valid_names if stage is Stage.VALID else []
        shown = [name for name in figures if not names or name.partition("/")[0] in names]
        line = ", ".join(f"{name} {figures[name]:.4g}" for name in shown)
        if stage is Stage.TRAIN:
            line += f", step {self._counters.global_step}, {self._counters.skipped_steps} skipped so far"
        elif stage is Stage.VALID and current.interrupts_fit:
            line += f", step {self._counters.global_step}"
        lost = max(current.passed_over - current.fillers, 0)
        if passed_over := round(self._mesh.counted_once(sum(gather_from_ranks(lost)))):
            line += f", {passed_over} batch(es) passed over"
        line = f"{current.title(whole_number(current.epoch))}: {line} ({current.seconds:.1f} s)"
        if passed_over or not math.isfinite(figures["loss"]):
            logger.warning(line)
        elif stage is Stage.VALID and "ipykernel" in sys.modules:
            announce(line)
        else:
            logger.info(line)
        return figures

    def describe(self) -> str:
        """The figures beside the progress bar."""
        loss = self.running_loss(self._stage)
        parts = [] if loss is None else [f"loss={loss:.4g}"]
        if self._stage is Stage.TRAIN and self._running.last_norm is not None:
            parts.append(f"grad_norm={self._running.last_norm:.3g}")
        if self._stage is Stage.TRAIN and self._counters.skipped_steps:
            parts.append(f"skipped={self._counters.skipped_steps}")
        return ", ".join(parts)

    # Logged tensors go along with the update's host read, so that a row needs no sync of its own

    def unread(self) -> list[Tensor]:
        """The logged values that are still tensors."""
        frame = self._loop.frame
        unread = frame.fit.metrics.means.unread()
        return unread + [value for _, value, _ in frame.logged if isinstance(value, Tensor)] if frame.logged else unread

    def take_read(self, values: Iterator[float]) -> None:
        """Replace the tensors from :meth:`unread` with their values on the host."""
        self._running.means.take_read(values)
        for index, (name, value, weight) in enumerate(self._loop.frame.logged):
            if isinstance(value, Tensor):
                self._loop.frame.logged[index] = name, next(values), weight

    # The events

    def on_stage_start(self, run: Run, stage: Stage, epoch: Any) -> None:
        """Reset the stage's mean loss, unless training resumes with a partial mean from a checkpoint."""
        if stage is not Stage.TRAIN:
            self._running.means.take(self._prefix)
        if stage is not Stage.TRAIN or not self._loop.frame.resumed:
            self._running.means.clear(stage.value)
        if stage is Stage.TRAIN and not self._loop.frame.resumed:
            self._running.accumulators.load_state_dict({})

    @contextlib.contextmanager
    def around_batches(self, run: Run, stage: Stage, batches: Batches) -> Iterator[Batches]:
        self._running.accumulators.start_batches(run, stage)
        if stage is Stage.TRAIN:
            self._keep_logged()
            self._start_row()
        frame = self._loop.frame
        try:
            yield self._counting_fillers(batches) if self._mesh.ranks > 1 else batches
        except BaseException:
            if stage is not Stage.TRAIN:  # The next evaluation must not count this one's first part.
                frame.logged.clear()
                frame.fit.metrics.accumulators.discard(stage)
            raise
        finally:
            frame.weight = 1.0

    def on_update(self, run: Run, update: Update) -> None:
        running = self._loop.frame.fit.metrics
        norm = running.last_norm = update.record.grad_norm
        if self._wants_rows:
            level = None if update.by_user else self._options.max_grad_norm
            running.means.add("train/grad_norm", norm)
            running.means.add("train/clipped_share", float(level is not None and max(update.norms.values()) > level))
            running.row.largest_norm = max(running.row.largest_norm, norm)

    def on_step_end(self, run: Run, step: Step) -> None:
        """Take in the step. Its row waits for what the user's callbacks log."""
        frame = self._loop.frame
        running = frame.fit.metrics
        if running.accumulators.training:
            running.accumulators.end_step(skipped=step.skipped)
        if step.skipped:
            frame.logged.clear()
        for loss, weight in step.losses:
            running.means.add(_TRAIN_LOSS, loss, weight, finite_only=True)
            if self._wants_rows:
                running.means.add("train/loss", loss, weight, finite_only=True)
        if not self._wants_rows:
            return
        self._keep_logged()
        row = running.row
        row.steps += 1
        stats = step.updates[-1].stats if step.updates else None
        if stats is not None:
            running.loss_scale = stats.scale
            self._any_has_logged |= stats.has_logged
        if stats is not None and len(stats.weights) == len(step.weights):
            row.examples += self._mesh.counted_once(stats.examples)
            row.units += self._mesh.counted_once(sum(stats.weights))
        else:  # No update has told the ranks of all the batches.
            row.examples += step.examples * self._mesh.data_ranks
            row.units += sum(step.weights) * self._mesh.data_ranks

    def before_save(self, run: Run) -> None:
        """Give a checkpoint from ``on_stage_end`` what that hook has logged so far, which spares a second save.

        Rank 0 may be saving alone, so these are this rank's own values, until ``flush`` has the ranks' means.
        """
        frame = self._loop.frame
        # After an error in that hook, the run is saved as it was before the validation.
        is_recorded = any(each["step"] == self._counters.global_step for each in frame.fit.validations[-1:])
        if frame.stage is Stage.VALID and "loss" in frame.figures and is_recorded:
            own = self._by_own_names(
                {name: float(value) for name, value, _ in frame.logged if name.startswith("valid/")}
            )
            frame.fit.validations[-1] |= _by_set(own, frame) if frame.fit.valid_names else own

    def on_fit_end(self, run: Run, error: BaseException | None) -> None:
        if error is None:
            why = f": {stopped}" if (stopped := self._loop.position.stopped) else ""
            self._writer.event("end", f"Training finished at step {self._counters.global_step}{why}.")
        elif is_pruning(error):
            self._writer.event("pruned", f"Stopped at step {self._counters.global_step}: Optuna has pruned the trial.")
        elif not isinstance(error, TrainingDiverged | SystemExit):  # Those have had an event of their own.
            self._writer.event("crash", "".join(traceback.format_exception_only(error)).strip())

    # Details

    @property
    def _stage(self) -> Stage:
        return self._loop.frame.stage

    @property
    def _running(self) -> RunningMetrics:
        return self._loop.frame.fit.metrics

    @property
    def _prefix(self) -> str:
        """A test that a hook asks for is not the run's own."""
        frame = self._loop.frame
        if frame.stage is not Stage.TEST:
            return _PREFIXES[frame.stage]
        return "".join(f"{part}/" for part in ("test", frame.interrupts_fit and "in_fit", frame.data_name) if part)

    def _record(self, values: dict[str, float]) -> dict[str, float]:
        """Write a stage's values and add them to its figures. Return them by their own names."""
        frame = self._loop.frame
        if not values:
            return {}
        own = self._by_own_names(values)
        if frame.stage is Stage.VALID and frame.fit.valid_names:
            own = _by_set(own, frame)
            values = {self._prefix + name: value for name, value in own.items()}
        self._write(values)
        frame.figures |= own
        if frame.stage is Stage.VALID and not frame.is_on_further_set:
            moment = {key: frame.fit.validations[-1][key] for key in ("step", "epoch")}
            frame.fit.validations[-1] = moment | {"loss": frame.figures["loss"]} | frame.figures | moment
        return own

    def _counting_fillers(self, batches: Batches) -> Batches:
        frame = self._loop.frame
        for batch in batches:
            frame.fillers += type(batch) is Gap and batch.is_filler
            yield batch

    def _by_own_names(self, values: Mapping[str, float]) -> dict[str, float]:
        return {name.split("/", self._prefix.count("/"))[-1]: value for name, value in values.items()}

    def _write_due_row(self) -> None:
        frame = self._loop.frame
        if frame.logged:
            self._keep_logged()
        if self._counters.global_step >= frame.fit.metrics.row.due_at:
            self._write_training_row()

    def _keep_logged(self) -> None:
        frame = self._loop.frame
        for name, value, weight in frame.logged:
            frame.fit.metrics.means.add(name, value, weight)
        frame.logged.clear()

    def _start_row(self) -> None:
        """Training that is resumed goes on with the checkpoint's row."""
        running = self._running
        if not self._loop.frame.resumed:
            running.row = RowStats()
        running.row.due_at = self._next_row()

    def _write_training_row(self) -> None:
        with self._spans.span("logging"):
            if self._running.row.steps:
                self._write(self._take_training_row())

    def _take_training_row(self) -> dict[str, float]:
        running = self._running
        stats = self._running.row
        seconds = max(time.perf_counter() - stats.began, 1e-9)
        # The ranks agree on the built-in values already, so after the first row they sync only if a user has logged.
        row = self._running.means.take(together=self._any_has_logged) | self._learning_rates()
        self._any_has_logged = False
        if "train/grad_norm" in row:
            row["train/grad_norm_max"] = stats.largest_norm
        if self._options.max_grad_norm is not None:
            row["train/clip_level"] = self._options.max_grad_norm
        if running.loss_scale is not None:
            row["train/loss_scale"] = running.loss_scale
        row["train/skipped_steps"] = self._counters.skipped_steps
        row["train/nonfinite_steps"] = self._counters.nonfinite_steps
        row["train/step_time"] = seconds / stats.steps
        row["train/examples_per_second"] = stats.examples / seconds
        row["train/units_per_second"] = stats.units / seconds
        if (peak := _peak_memory(self._mesh.device)) is not None:
            row["train/peak_memory_mb"] = peak / 2**20
        running.row = RowStats(self._next_row())
        return row

    def _full_name(self, name: str) -> str:
        prefix = next((known for known in _PREFIXES.values() if name.startswith(known)), None)
        name = name.removeprefix(prefix or "")
        prefix = self._prefix if prefix is None or (self._loop.frame.data_name and prefix == "test/") else prefix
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
        epoch = whole_number(self._loop.frame.epoch)
        if self._loop.is_nested:  # An inner fit writes train/in_fit/loss for train/loss, and no epoch.
            row = {name if "/in_fit/" in name else name.replace("/", "/in_fit/", 1): row[name] for name in row}
        elif epoch is not None:
            row = {"epoch": epoch, **row}
        self._writer.write(row)

    def _next_row(self) -> int:
        interval = self._options.log_interval
        return (self._counters.global_step // interval + 1) * interval


def _by_set(values: Mapping[str, float], frame: Frame) -> dict[str, float]:
    """Each value as ``name/key``, under the running set unless its key names one. The first set's go by the key too."""
    names = frame.fit.valid_names
    named = {
        key if "/" in key and key.partition("/")[0] in names else f"{frame.data_name}/{key}": value
        for key, value in values.items()
    }
    first = f"{names[0]}/"
    return {key.removeprefix(first): value for key, value in named.items() if key.startswith(first)} | named


class _RowWriter(BuiltIn):
    priority = Priority.ROWS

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
