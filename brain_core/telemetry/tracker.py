"""What the loggers for experiment trackers share.

A logger is built on every rank, with the rest of the hparams, but opened on rank 0 only. So a
constructor checks and keeps its arguments, and the client is not even imported before ``open``.
"""

from __future__ import annotations

import abc
import contextlib
import json
import os
import signal
import sys
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, ClassVar

from brain_core.extras import check_extra
from brain_core.paths import URL_ADVICE, is_url
from brain_core.redaction import redact_arguments


class TrackerLogger(abc.ABC):
    """A logger with a folder, and a run id that outlives the process.

    Attributes:
        new_run: The event to record if ``open`` has begun a run in the tracker. It keeps the id in the run's metrics,
            which are restored on an empty disk, whereas the logger's folder is not.
    """

    _package: ClassVar[str]
    _extra: ClassVar[str]

    def __init__(self, folder: str | os.PathLike[str] | None = None) -> None:
        if folder is not None and is_url(folder):
            raise ValueError(f"The folder of a {type(self).__name__} must be {URL_ADVICE}.")
        check_extra(self._package, self._extra)
        self._folder = None if folder is None else Path(folder).expanduser()
        self._output_folder: str | None = None
        self._client: Any = None
        self._opened = False
        self._run_id: str | None = None
        self._step = 0
        self._exit_code = 0
        self.new_run: dict[str, str] | None = None

    def open(self, step: int, output_folder: str | None, hparams: Mapping[str, Any]) -> None:
        """Start a new curve if `step` is 0; otherwise continue the run's curve after `step`."""
        self.close()
        # Set first: a client that fails to start, perhaps after a long timeout, is not retried at each row.
        self._opened = True
        self._exit_code = 0
        self.new_run = None
        # At step 0 the curve goes on only if it has not left step 0: an evaluation before training.
        if output_folder != self._output_folder or (step == 0 and self._step > 0):
            self._run_id = None
        self._output_folder = output_folder
        self._step = step

        own = None if output_folder is None else Path(output_folder, self._extra)
        folder = self._folder or own or Path(self._extra)
        folder.mkdir(parents=True, exist_ok=True)
        # Never in the working directory, where unrelated runs would pick up each other's id.
        home = own or self._folder
        id_file = None if home is None else home / "run_id"
        if step > 0 and id_file is not None and id_file.exists():
            self._run_id = id_file.read_text().strip() or None
        elif step > 0 and output_folder is not None:
            self._run_id = _recorded_run_id(Path(output_folder, "metrics.jsonl"), self._extra)
        elif step == 0 and id_file is not None:
            id_file.unlink(missing_ok=True)  # Even if the client fails now, the old run is over.
        with _command_line_without_secrets():
            run_id = self._start(folder.resolve(), self._run_id, step, dict(hparams))
        if run_id != self._run_id:
            message = f"{type(self).__name__} has begun the run {run_id}."
            self.new_run = {"kind": "tracker", "message": message, "tracker": self._extra, "run_id": run_id}
        self._run_id = run_id
        if id_file is not None:
            id_file.parent.mkdir(parents=True, exist_ok=True)
            id_file.write_text(self._run_id)

    def log_metrics(self, metrics: Mapping[str, float], step: int) -> None:
        """Record `metrics` at `step`. One step may be given several times, with different names."""
        if not self._opened:
            self.open(self._step, self._output_folder, {})
        self._step = step
        if self._client is not None:
            self._write(metrics, step)

    def close(self) -> None:
        """Write out all that is pending. The logger can be opened again."""
        client = self._client
        self._client = None
        self._opened = False
        if client is not None:
            self._finish(client)

    def note_error(self, error: BaseException) -> None:
        """The run ends with this error, which the client would never see: it is closed before the process exits."""
        if isinstance(error, KeyboardInterrupt):
            error = SystemExit(128 + signal.SIGINT)
        code = error.code if isinstance(error, SystemExit) else 1
        self._exit_code = code if isinstance(code, int) else int(code is not None)

    @abc.abstractmethod
    def _start(self, folder: Path, run_id: str | None, step: int, hparams: dict[str, Any]) -> str:
        """Set ``_client`` to the run `run_id`, or to a new one, and return its id."""

    @abc.abstractmethod
    def _write(self, metrics: Mapping[str, float], step: int) -> None: ...

    @abc.abstractmethod
    def _finish(self, client: Any) -> None: ...


@contextlib.contextmanager
def _command_line_without_secrets() -> Iterator[None]:
    """The clients of Weights & Biases and Comet read ``sys.argv`` as they start, and send it with the run."""
    arguments = sys.argv
    sys.argv = redact_arguments(arguments)
    try:
        yield
    finally:
        sys.argv = arguments


def _recorded_run_id(metrics_file: Path, tracker: str) -> str | None:
    """The id in the file's last :attr:`TrackerLogger.new_run` event for that tracker."""
    run_id = None
    with contextlib.suppress(OSError, ValueError), metrics_file.open("rb") as lines:
        for row in (json.loads(line) for line in lines if b'"run_id"' in line):
            for event in row.get("events", ()):
                if event.get("tracker") == tracker:
                    run_id = event["run_id"]
    return run_id
