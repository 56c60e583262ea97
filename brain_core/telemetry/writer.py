"""Where rows go: the metrics file and the loggers. None of them can end the run or touch its random state."""

from __future__ import annotations

import collections
import contextlib
import functools
import time
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch

from brain_core.checkpoints.lock import METRICS_LOCK, exclusively
from brain_core.checkpoints.preflight import try_output_folder
from brain_core.counters import Counters
from brain_core.distributed.collectives import gather_from_ranks
from brain_core.distributed.group import is_main
from brain_core.diversion import diverting, new_numbered_folder
from brain_core.exits import is_pruning
from brain_core.logs import logger
from brain_core.options import RunOptions
from brain_core.redaction import is_secret, redact, remember, remember_environment
from brain_core.rng import preserved_rng
from brain_core.telemetry.evaluations import Evaluations
from brain_core.telemetry.metrics_file import MetricsFile, SharedMetricsFile, claim_file
from brain_core.telemetry.tracker import TrackerLogger
from brain_core.trees import is_container, leaves


def run_folder(options: RunOptions) -> Path | None:
    """Where a run with these options writes."""
    if options.output_folder is None:
        return None
    folder = Path(options.output_folder)
    # A debug run starts from step 0, and would set a real run's metrics aside.
    return folder / "debug" if options.is_throwaway and (folder / "metrics.jsonl").exists() else folder


class MetricsWriter:
    """Hands each row to the metrics file and to every logger, on rank 0, at the run's step.

    Attributes:
        folder: Where the run's files go, if anywhere. A fit that finds another one live there moves to a subfolder.
        is_open: Whether a fit or an evaluation is being recorded.
        has_readers: Whether there is anywhere to write.
    """

    def __init__(
        self,
        folder: Path | None,
        loggers: Sequence[Any],
        hparams: Mapping[str, Any],
        counters: Counters,
        device: torch.device,
    ) -> None:
        self.folder = folder
        self.is_open = False
        self.has_readers = folder is not None or bool(loggers)
        self._loggers = list(loggers) if is_main() else []
        self._counters = counters
        self._output_folder = folder
        _remember_secrets(hparams)
        self._settings = {
            name: value
            for name, value in hparams.items()
            if isinstance(value, int | float | str | None) and not is_secret(name, value)
        }
        self._device = device
        self._file: MetricsFile | SharedMetricsFile | None = None
        self._failures: collections.Counter[tuple[int, str]] = collections.Counter()
        self._last_step = -1
        self._evaluations = Evaluations({"step": -1})

    @contextlib.contextmanager
    def recording(self, checkpoints_dir: Path | None, *, training: bool) -> Iterator[None]:
        """Accept rows inside the block. Training voids what an earlier process wrote beyond this step."""
        if self.is_open:
            yield
            return
        step = self._counters.global_step
        # An evaluation at step 0 begins a run as well, and the training that follows it is the same run.
        fresh = step == 0 and (self._last_step < 0 or (training and self._last_step > 0))
        self._last_step = step if training else max(step, self._last_step)
        if fresh:
            self._evaluations = Evaluations({"step": -1})
        with contextlib.ExitStack() as stack:
            if self.folder is not None and self._output_folder is not None:
                may_write = not is_main() or self._open_file(self.folder, checkpoints_dir, stack, training, fresh)
                if training:  # Every rank writes snapshots and incidents.
                    self.folder = gather_from_ranks(self.folder)[0]
                    try_output_folder(self.folder)
                stack.enter_context(diverting(self._output_folder, self.folder if may_write else None))
                if not may_write:
                    yield
                    return
            self._tell_loggers("open", self._last_step, self.folder and str(self.folder), self._settings)
            stack.callback(self._tell_loggers, "close")
            self.is_open = True
            for sink in self._loggers:
                if isinstance(sink, TrackerLogger) and sink.new_run is not None:
                    self.event(**sink.new_run)
            try:
                yield
            except BaseException as error:
                if not is_pruning(error):
                    self._tell_loggers("note_error", error)
                raise
            finally:
                self.is_open = False

    def write(self, values: dict[str, float], events: Sequence[dict[str, Any]] = ()) -> None:
        """Send a row. Its step never decreases, even when an earlier checkpoint is tested."""
        if not self.is_open:
            return
        step = self._last_step = max(self._counters.global_step, self._last_step)
        if step != self._evaluations.step:
            self._evaluations = Evaluations({"step": step})
        values = values | self._evaluations.numbered(values)
        if self._file is not None:
            with self._tolerating(self._file, "write"):
                extra = {"events": list(events)} if events else {}
                self._file.write({"step": step, "time": time.time(), **values, **extra})
        if values:
            self._tell_loggers("log_metrics", values, step)

    def event(self, kind: str, message: str, **details: Any) -> None:
        """Record something that has happened at this step."""
        self.write({}, [{"kind": kind, "message": redact(message), **details}])

    def _open_file(
        self, folder: Path, checkpoints_dir: Path | None, stack: contextlib.ExitStack, training: bool, fresh: bool
    ) -> bool:
        """Training holds the file until it ends. An evaluation takes it for each row, and only if nobody holds it."""
        file: MetricsFile | SharedMetricsFile
        try:
            folder.mkdir(parents=True, exist_ok=True)
            if training:
                if not stack.enter_context(exclusively(folder / METRICS_LOCK, seconds=2.0)):
                    folder = self.folder = new_numbered_folder(folder / "concurrent")
                    stack.enter_context(exclusively(folder / METRICS_LOCK))
                    logger.warning(
                        f"Another run is training in this output folder, so this one's files go to {folder}. "
                        "Give each its own output_folder."
                    )
                file = self._file = MetricsFile(claim_file(folder, checkpoints_dir, fresh=fresh), self._last_step)
            else:
                claim = functools.partial(claim_file, folder, checkpoints_dir)
                file = self._file = SharedMetricsFile(claim, folder / METRICS_LOCK, fresh=fresh)
        except OSError as error:
            if training:
                raise OSError(f"Cannot write to the output_folder {folder}: {error}. Choose another.") from error
            logger.warning(f"The results are not recorded in {folder}: {error}.")
            return False
        self._last_step = max(self._last_step, file.last_row["step"])
        self._evaluations = Evaluations(file.last_row)
        stack.callback(self._close_file, file)
        return True

    def _close_file(self, file: MetricsFile | SharedMetricsFile) -> None:
        self._file = None
        with self._tolerating(file, "close"):
            file.close()

    def _tell_loggers(self, method: str, *arguments: Any) -> None:
        if not self._loggers:
            return
        with preserved_rng(self._device):
            for sink in self._loggers:
                if hasattr(sink, method):
                    with self._tolerating(sink, method):
                        copies = (dict(item) if isinstance(item, dict) else item for item in arguments)
                        getattr(sink, method)(*copies)

    @contextlib.contextmanager
    def _tolerating(self, sink: object, method: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            key = (id(sink), method)
            self._failures[key] += 1
            if str(count := self._failures[key]).rstrip("0") == "1":  # The 1st, 10th, 100th...
                name = f"{type(sink).__name__}.{method}"
                logger.warning("%s failed (%d time(s) so far); the run goes on: %r", name, count, error)


def _remember_secrets(hparams: Mapping[str, Any]) -> None:
    """Register secrets for redaction: an error's message may quote one, and hparams may not have come from a file."""
    remember_environment()
    for address, value in leaves(hparams, lambda each: each is hparams or (is_container(each) and len(each) < 100), 4):
        remember(next((key for key in reversed(address) if isinstance(key, str)), ""), value)
