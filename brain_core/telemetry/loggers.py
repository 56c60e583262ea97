"""Loggers that pass a run's metrics on to TensorBoard, Weights & Biases and Comet."""

from __future__ import annotations

import contextlib
import json
import os
import secrets
import sys
import textwrap
import time
import zlib
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from brain_core.extras import import_extra
from brain_core.logs import logger
from brain_core.telemetry.tracker import TrackerLogger


class TensorBoardLogger(TrackerLogger):
    """Write event files to a subfolder of `folder`, by default of ``output_folder/tensorboard``."""

    _package = _extra = "tensorboard"

    def _start(self, folder: Path, run_id: str | None, step: int, hparams: dict[str, Any]) -> str:
        from torch.utils.tensorboard import SummaryWriter

        # TensorBoard takes the first purge that it reads for the run's start, so a new run needs one too.
        purge_step = 0 if run_id is None else step + 1
        run_id = run_id or f"{time.strftime('%Y%m%d-%H%M%S')}-{secrets.token_hex(2)}"
        self._client = SummaryWriter(folder / run_id, purge_step=purge_step, max_queue=1000, flush_secs=10)
        if hparams:
            # Indented, so that TensorBoard shows it as it is and not as Markdown.
            text = textwrap.indent(json.dumps(hparams, indent=2, ensure_ascii=False), "    ")
            self._client.add_text("hparams", text, step)
        return run_id

    def _write(self, metrics: Mapping[str, float], step: int) -> None:
        for name, value in metrics.items():
            self._client.add_scalar(name, value, step)

    def _finish(self, client: Any) -> None:
        client.close()


class WandbLogger(TrackerLogger):
    """Log to Weights & Biases. What is left unset here comes from the client's own settings."""

    _package = _extra = "wandb"

    def __init__(
        self,
        project: str | None = None,
        *,
        entity: str | None = None,
        name: str | None = None,
        tags: Sequence[str] | None = None,
        offline: bool = False,
        folder: str | os.PathLike[str] | None = None,
    ) -> None:
        super().__init__(folder)
        self._identity = {"project": project, "entity": entity, "name": _text(name), "tags": _texts(tags)}
        self._offline = offline

    def _start(self, folder: Path, run_id: str | None, step: int, hparams: dict[str, Any]) -> str:
        options: dict[str, Any] = {}
        if self._offline or os.environ.get("WANDB_MODE") == "offline":
            os.environ["WANDB_ERROR_REPORTING"] = "false"
            settings = dict.fromkeys(("x_disable_stats", "x_disable_meta", "x_disable_machine_info"), True)
            options.update(mode="offline", settings=settings)
        wandb = import_extra(self._package, self._extra)
        is_apart = run_id is not None and "mode" in options and not _resumes_offline()
        if is_apart:  # Under the same id, its upload would erase the earlier parts.
            options.update(id=f"{run_id}-{step}-{secrets.token_hex(2)}")
        elif run_id is not None:
            options.update(id=run_id, resume="allow")
        if wandb.run is not None:
            options.update(reinit="create_new")  # That run is the user's: not ours to write to or finish.
        # The client adds a level called "wandb" by itself.
        root = folder.parent if folder.name == "wandb" else folder
        self._client = wandb.init(dir=root, config=hparams, **self._identity, **options)
        # The client drops a row whose own `step=` goes back, as ours does on a resume. A metric may.
        self._client.define_metric("step", hidden=True)
        self._client.define_metric("*", step_metric="step")
        return str(run_id if is_apart else self._client.id)

    def _write(self, metrics: Mapping[str, float], step: int) -> None:
        self._client.log({**metrics, "step": step})

    def _finish(self, client: Any) -> None:
        client.finish(exit_code=self._exit_code)


class CometLogger(TrackerLogger):
    """Log to Comet. What is left unset here comes from the client's own settings."""

    _package = "comet_ml"
    _extra = "comet"
    _NAME_LIMIT = 100

    def __init__(
        self,
        project: str | None = None,
        *,
        workspace: str | None = None,
        name: str | None = None,
        tags: Sequence[str] | None = None,
        offline: bool = False,
        folder: str | os.PathLike[str] | None = None,
    ) -> None:
        super().__init__(folder)
        self._project = project
        self._workspace = workspace
        self._offline = offline
        self._identity = {"name": _text(name), "tags": _texts(tags)}

    def _start(self, folder: Path, run_id: str | None, step: int, hparams: dict[str, Any]) -> str:
        offline = self._offline or os.environ.get("COMET_START_ONLINE", "").lower() in ("0", "false")
        if offline:
            self._keep_off_the_network()
        # Its import would otherwise patch torch and TensorBoard, and log their numbers a second time.
        os.environ.setdefault("COMET_DISABLE_AUTO_LOGGING", "1")
        comet = import_extra(self._package, self._extra)
        with _sparing_running_experiment(comet):
            self._client = comet.start(
                project=self._project,
                workspace=self._workspace,
                experiment_key=run_id,
                mode="create" if run_id is None else "get_or_create",
                online=False if offline else None,
                experiment_config=comet.ExperimentConfig(
                    offline_directory=str(folder),
                    log_env_details=False if offline else None,
                    auto_log_co2=not offline,  # Its tracker asks a web service where the machine is.
                    display_summary_level=0,
                    **self._identity,
                ),
            )
        if hparams:
            self._client.log_parameters(hparams)
        return str(self._client.get_key())

    def _keep_off_the_network(self) -> None:
        """Even offline, the client queries cloud metadata and, from its import on, reports errors."""
        if self._package in sys.modules and os.environ.get("COMET_ERROR_TRACKING_ENABLE") != "false":
            logger.warning(
                "comet_ml was imported before CometLogger could switch off its error reports, so it may use "
                "the network although it is offline. Set COMET_ERROR_TRACKING_ENABLE=false before the import."
            )
        os.environ.update(
            COMET_AUTO_LOG_ENV_DETAILS="false",
            COMET_ERROR_TRACKING_ENABLE="false",
            COMET_DISABLE_AUTO_LOGGING="1",
        )

    def _write(self, metrics: Mapping[str, float], step: int) -> None:
        self._client.log_metrics({self._shorten(name): value for name, value in metrics.items()}, step=step)

    def _shorten(self, name: str) -> str:
        """Comet cuts off a long name's end, which would merge the curves of neighbouring parameters."""
        if len(name) <= self._NAME_LIMIT:
            return name
        return f"{name[:45]}~{zlib.crc32(name.encode()):08x}~{name[-45:]}"

    def _finish(self, client: Any) -> None:
        client.log_other("exit_code", self._exit_code)
        client.end()


def _resumes_offline() -> bool:
    """Whether this release of wandb notes in an offline run's file that it continues another."""
    from wandb.proto.wandb_internal_pb2 import RunRecord

    return "resume" in RunRecord.DESCRIPTOR.fields_by_name


@contextlib.contextmanager
def _sparing_running_experiment(comet: Any) -> Iterator[None]:
    """Comet ends the running experiment when another starts. That one is the user's: not ours to write to or end."""
    theirs = comet.get_running_experiment()
    comet.config.set_global_experiment(None)
    try:
        yield
    finally:
        if theirs is not None and not theirs.ended:
            comet.config.set_global_experiment(theirs)


def _text(value: object) -> str | None:
    """In YAML, a name or a tag such as the seed arrives as a number, which the clients refuse."""
    return None if value is None else str(value)


def _texts(values: Sequence[object] | None) -> list[str] | None:
    if isinstance(values, str):
        return [values]
    return None if values is None else [str(value) for value in values]
