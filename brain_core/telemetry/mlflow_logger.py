"""The logger for MLflow."""

from __future__ import annotations

import os
import posixpath
import re
import sys
import time
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from brain_core.extras import check_extra, import_extra
from brain_core.logs import logger
from brain_core.telemetry.tracker import TrackerLogger

if TYPE_CHECKING:
    import mlflow

_NAME_LIMIT = 250
_VALUE_LIMIT = 6000
# After a request, rows are held back for this many times its duration, so that a slow or absent server costs little.
# The client's own background thread is no way out: its retries would draw from training's random generator.
_PAUSE = 20


class MLflowLogger(TrackerLogger):
    """Log to MLflow: to `tracking_uri`, or else the client's own setting, or else a database in `folder`.

    The client's active run is the user's, and is left alone. After a slow request, rows are held back for a while, and
    a kill loses them. An SQL store keeps an infinity as the largest float.
    """

    _package = _extra = "mlflow"

    def __init__(
        self,
        experiment: str | None = None,
        *,
        tracking_uri: str | None = None,
        name: str | None = None,
        tags: Mapping[str, Any] | None = None,
        folder: str | os.PathLike[str] | None = None,
    ) -> None:
        super().__init__(folder)
        if not isinstance(tags, Mapping | None):
            raise TypeError(f"MLflow's tags have names and values, as in {{'model': 'conformer'}}, but are {tags!r}.")
        self._experiment = experiment
        self._tracking_uri = tracking_uri
        self._name = None if name is None else str(name)
        self._tags = {_accepted(str(key)): str(value) for key, value in (tags or {}).items()}
        self._unsent: list[Any] = []
        self._next_request = 0.0
        self._stages: set[str] = set()
        self._earlier_status = "FINISHED"

    def _start(self, folder: Path, run_id: str | None, step: int, hparams: dict[str, Any]) -> str:
        client = self._connect(folder)
        self._unsent = []
        self._stages = set()
        run = None if run_id is None else _find_run(client, run_id)
        if run is None:
            run = client.create_run(self._experiment_id(client), tags=self._tags, run_name=self._name)
            self._earlier_status = "FINISHED"
        else:
            self._earlier_status = run.info.status
            client.update_run(run_id, status="RUNNING")
        _send_hparams(client, run, hparams)
        self._client = client
        return str(run.info.run_id)

    def _connect(self, folder: Path) -> Any:
        uri = self._tracking_uri or os.environ.get("MLFLOW_TRACKING_URI")
        if not uri and not (self._package in sys.modules and sys.modules[self._package].is_tracking_uri_set()):
            check_extra("sqlalchemy", self._extra)
            uri = f"sqlite:///{folder / 'mlflow.db'}"
        if uri and uri.startswith("sqlite:"):  # A run that logs to a file contacts no host.
            os.environ.setdefault("MLFLOW_DISABLE_TELEMETRY", "true")
        return import_extra(self._package, self._extra).MlflowClient(uri)

    def _experiment_id(self, client: Any) -> str:
        from mlflow.exceptions import MlflowException

        name = self._experiment or os.environ.get("MLFLOW_EXPERIMENT_NAME")
        if not name:
            return os.environ.get("MLFLOW_EXPERIMENT_ID", "0")
        if client.get_experiment_by_name(str(name)) is None:
            try:
                return str(client.create_experiment(str(name)))
            except MlflowException as error:
                if error.error_code != "RESOURCE_ALREADY_EXISTS":  # Another trial of a sweep was quicker.
                    raise
        return str(client.get_experiment_by_name(str(name)).experiment_id)

    def _write(self, metrics: Mapping[str, float], step: int) -> None:
        from mlflow.entities import Metric

        now = int(1000 * time.time())
        self._unsent += [Metric(_accepted(name), float(value), now, step) for name, value in metrics.items()]
        self._stages.update(name.partition("/")[0] for name in metrics)
        if time.monotonic() >= self._next_request:
            self._send(self._client)

    def _send(self, client: Any) -> None:
        """Send the rows that are held back. If that fails, they go with the next request."""
        start = time.monotonic()
        try:
            client.log_batch(self._run_id, metrics=self._unsent, synchronous=True)
            self._unsent = []
        finally:
            self._next_request = start + (1 + _PAUSE) * (time.monotonic() - start)

    def _finish(self, client: Any) -> None:
        try:
            self._send(client)
        finally:
            client.set_terminated(self._run_id, self._status())

    def _status(self) -> str:
        if self._exit_code:
            return "KILLED" if self._exit_code > 128 else "FAILED"
        # A test of a run that has crashed or been stopped does not finish it.
        return self._earlier_status if self._stages == {"test"} else "FINISHED"


def _find_run(client: mlflow.MlflowClient, run_id: str) -> mlflow.entities.Run | None:
    """The run, or ``None`` if it has been deleted, or was lost with its store."""
    from mlflow.exceptions import MlflowException

    try:
        if (run := client.get_run(run_id)).info.lifecycle_stage == "active":
            return run
    except MlflowException as error:
        if error.error_code != "RESOURCE_DOES_NOT_EXIST":
            raise
    logger.warning(f"MLflow no longer has the run {run_id}, so the curves go on in a new one.")
    return None


def _send_hparams(client: mlflow.MlflowClient, run: mlflow.entities.Run, hparams: Mapping[str, Any]) -> None:
    """MLflow refuses to change a parameter, so the value that a resumed run gives one becomes a tag."""
    from mlflow.entities import Param, RunTag

    params = []
    tags = []
    for name, value in hparams.items():
        key = _accepted(name)
        tag = _accepted(f"hparams.{name}")
        text = str(value)[:_VALUE_LIMIT]
        if key not in run.data.params:
            params.append(Param(key, text))
        elif text != run.data.tags.get(tag, run.data.params[key]):
            tags.append(RunTag(tag, text))
    client.log_batch(run.info.run_id, params=params, tags=tags, synchronous=True)


def _accepted(name: str) -> str:
    """The name, or if MLflow would refuse it, a likeness with a checksum that keeps it apart from others."""
    plain = re.sub(r"[^\w./ -]", "_", name)
    if posixpath.normpath(plain) != plain or plain == "." or plain.startswith(("/", "..")):  # It must do as a path.
        plain = re.sub(r"[./]", "_", plain)
    if plain == name and 0 < len(name) <= _NAME_LIMIT:
        return name
    return f"{plain[: _NAME_LIMIT - 9]}-{zlib.crc32(name.encode()):08x}"
