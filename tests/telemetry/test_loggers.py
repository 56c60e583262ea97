"""Each logger, through its real client, offline, by reading back what the client wrote.

The clients change their process for good (environment, exception hook, a background service), so
they run in processes of their own: this file, run as a script.
"""

import itertools
import json
import math
import os
import random
import re
import struct
import subprocess
import sys
import zipfile
from collections import defaultdict
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import pytest
import torch

from brain_core import Brain, Checkpointer, CometLogger, EpochCounter, Stage, TensorBoardLogger, WandbLogger

CLIENTS = {"tensorboard": TensorBoardLogger, "wandb": WandbLogger, "comet_ml": CometLogger}
TRACKERS = ["tensorboard", "wandb", "comet"]
LONG_NAMES = [f"params/{'encoder.' * 15}{end}" for end in ("weight", "bias")]


def offline_loggers(folder=None):
    def place(name):
        return None if folder is None else Path(folder, name)

    return [
        TensorBoardLogger(place("tensorboard")),
        WandbLogger("tests", name=1234, tags=[7], offline=True, folder=place("wandb")),
        CometLogger("tests", name=1234, tags=[7], offline=True, folder=place("comet")),
    ]


class Interruption(BaseException):
    pass


class Regressor(Brain):
    def compute_forward(self, batch, stage):
        return self.modules.model(batch[0])

    def compute_objectives(self, predictions, batch, stage):
        if stage == Stage.TRAIN:
            if next(self.steps) == self.hparams.crash_at:
                raise Interruption
            self.log("attempt", self.hparams.attempt)
        return torch.nn.functional.mse_loss(predictions, batch[1])


def train(folder, attempt, crash_at=None, resumable=True):
    """Ten steps with a checkpoint after every fourth, then a validation and a test."""
    torch.manual_seed(0)
    data = torch.utils.data.TensorDataset(torch.randn(10, 3), torch.randn(10, 1))
    brain = Regressor(
        {"model": torch.nn.Linear(3, 1)},
        lambda parameters: torch.optim.SGD(parameters, lr=0.01),
        {"loggers": offline_loggers(), "attempt": attempt, "crash_at": crash_at, "note": "*<b>*"},
        {"output_folder": folder, "device": "cpu", "log_interval": 1, "ckpt_interval_steps": 4 * resumable},
        Checkpointer(Path(folder, "checkpoints")) if resumable else None,
    )
    brain.steps = itertools.count(1)
    brain.fit(EpochCounter(1), data, data, train_loader_kwargs={"batch_size": 1})
    brain.evaluate(data)


def first_process():
    sys.argv += ["--hf_token", f"made-up-{8 * 8}", "--dialect", f"northern-{3 * 3}"]
    with pytest.raises(Interruption):
        train("resumed", attempt=1, crash_at=7)
    train("restarted", attempt=1, resumable=False)


def second_process():
    train("resumed", attempt=2)
    train("restarted", attempt=2, resumable=False)
    for logger in offline_loggers("unopened"):
        logger.log_metrics({"odd": math.nan, **dict(zip(LONG_NAMES, (1.0, 2.0), strict=True))}, 1)
        logger.log_metrics({"odd": math.inf}, 2)
        logger.close()
        logger.close()
        logger.log_metrics({"odd": -math.inf}, 3)
        logger.close()
    beside_a_users_experiment()
    with mock.patch("brain_core.telemetry.loggers._resumes_offline", bool):  # As in older releases.
        for step in (0, 1):
            logger = offline_loggers()[1]
            logger.open(step, "older", {})
            logger.log_metrics({"loss": 1.0}, step + 1)
            logger.close()


def beside_a_users_experiment():
    import comet_ml  # The loggers have imported it already, with all that would use the network switched off.

    Path("beside/theirs").mkdir(parents=True)
    settings = {"offline_directory": "beside/theirs/comet", "log_env_details": False, "auto_log_co2": False}
    theirs = comet_ml.start(
        project="tests", online=False, experiment_config=comet_ml.ExperimentConfig(tags=["7"], **settings)
    )
    logger = offline_loggers("beside/ours")[2]
    logger.log_metrics({"ours": 1.0}, 1)
    logger.close()
    comet_ml.get_running_experiment().log_metric("theirs", 2.0, step=1)
    theirs.end()


def refuse_the_network(event, arguments):
    """An audit hook. It leaves a file as well as raising, since the clients swallow errors."""
    if event in ("socket.connect", "socket.sendto"):
        host = arguments[1][0] if isinstance(arguments[1], tuple) else None
    elif event in ("socket.getaddrinfo", "socket.gethostbyname"):
        host = arguments[0]
    else:
        return
    if host not in (None, "localhost", "127.0.0.1", "::1"):
        Path("network").write_text(f"{event} {host}")
        raise OSError(f"The tests contact no host, and not {host}.")


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    """The working directory of both processes. Their environment does nothing to keep a client offline."""
    root = tmp_path_factory.mktemp("loggers")
    env = {name: value for name, value in os.environ.items() if not name.startswith(("WANDB_", "COMET_"))}
    env.update({f"WANDB_{name}_DIR": str(root / "client") for name in ("CACHE", "CONFIG", "DATA")})
    for process in ("first_process", "second_process"):
        command = [sys.executable, __file__, process]
        result = subprocess.run(command, cwd=root, env=env, capture_output=True, text=True, timeout=140)
        assert result.returncode == 0, result.stderr
    return root


class Tracked(NamedTuple):
    curves: dict  # name -> [(step, value)], in the order written
    hparams: dict


def read_tensorboard(folder):
    from tensorboard.backend.event_processing.plugin_event_multiplexer import EventMultiplexer
    from tensorboard.util.tensor_util import make_ndarray

    events = EventMultiplexer(size_guidance={"tensors": 0}).AddRunsFromDirectory(str(folder)).Reload()
    for run, tags in events.Runs().items():
        curves = {
            tag: [(point.step, make_ndarray(point.tensor_proto).item()) for point in events.Tensors(run, tag)]
            for tag in tags["tensors"]
        }
        yield run, Tracked(curves, json.loads(curves.pop("hparams/text_summary", [(0, "{}")])[0][1]))


def wandb_records(file):
    """A .wandb file is a LevelDB log after a 7-byte header: protobuf records, split over 32 KiB blocks."""
    from wandb.proto.wandb_internal_pb2 import Record

    data, at, pending = file.read_bytes(), 7, b""
    while at + 7 <= len(data):
        if (left := -at % 32768) < 7:
            at += left
        _, size, kind = struct.unpack_from("<IHB", data, at)
        pending += data[at + 7 : at + 7 + size]
        at += 7 + size
        if kind in (1, 4):  # A whole record, or the last part of one.
            yield Record.FromString(pending)
            pending = b""


def read_wandb(folder):
    def unpack(items):
        return {item.key or item.nested_key[0]: json.loads(item.value_json) for item in items}

    runs = defaultdict(lambda: Tracked(defaultdict(list), {}))
    for file in sorted(folder.glob("offline-run-*/*.wandb"), key=os.path.getmtime):
        records = list(wandb_records(file))
        run = next(record.run for record in records if record.HasField("run"))
        assert (run.project, run.display_name, run.tags) == ("tests", "1234", ["7"])
        runs[run.run_id].hparams.update(unpack(run.config.update))
        (axis,) = {record.metric.step_metric for record in records if record.metric.glob_name == "*"}
        for row in (unpack(record.history.item) for record in records if record.HasField("history")):
            for name, value in row.items():
                runs[run.run_id].curves[name].append((row[axis], float(value)))
    return runs.items()


def read_comet(folder):
    runs = defaultdict(lambda: Tracked(defaultdict(list), {}))
    for file in sorted(folder.glob("*.zip"), key=os.path.getmtime):
        with zipfile.ZipFile(file) as archive:
            experiment = json.loads(archive.read("experiment.json"))
            messages = [json.loads(line) for line in archive.read("messages.json").splitlines()]
        assert (experiment["project_name"], experiment["tags"]) == ("tests", ["7"])
        run = runs[experiment["offline_id"]]
        for payload in (message["payload"] for message in messages):
            if metric := payload.get("metric"):
                run.curves[metric["metricName"]].append((metric["step"], float(metric["metricValue"])))
            if parameter := payload.get("param"):
                run.hparams[parameter["paramName"]] = parameter["paramValue"]
    return runs.items()


def read(folder, tracker):
    """The runs that the tracker would show, by id."""
    reader = {"tensorboard": read_tensorboard, "wandb": read_wandb, "comet": read_comet}[tracker]
    return dict(reader(folder / tracker))


@pytest.mark.parametrize("tracker", TRACKERS)
def test_a_resumed_run_continues_the_same_curve(root, tracker):
    (run,) = read(root / "resumed", tracker).values()
    # The checkpoint was at step 4. Only TensorBoard can take back the steps logged after it.
    first = range(1, 5 if tracker == "tensorboard" else 7)
    assert run.curves["train/attempt"] == [(step, 1) for step in first] + [(step, 2) for step in range(5, 11)]


@pytest.mark.parametrize("tracker", TRACKERS)
def test_the_tracker_gets_the_hparams_and_what_metrics_jsonl_holds(root, tracker):
    (run,) = read(root / "resumed", tracker).values()
    rows = [json.loads(line) for line in (root / "resumed" / "metrics.jsonl").read_text().splitlines()]
    for name in ("train/loss", "train/grad_norm", "valid/loss", "test/loss"):
        expected = {row["step"]: row[name] for row in rows if name in row}
        assert expected
        assert dict(run.curves[name]) == pytest.approx(expected)
    assert run.hparams["note"] == "*<b>*"


@pytest.mark.parametrize("tracker", TRACKERS)
def test_a_fresh_run_in_a_used_folder_starts_a_new_curve(root, tracker):
    runs = read(root / "restarted", tracker)
    curves = sorted(run.curves["train/attempt"] for run in runs.values())
    assert curves == [[(step, attempt) for step in range(1, 11)] for attempt in (1, 2)]
    assert runs[(root / "restarted" / tracker / "run_id").read_text()].curves["train/attempt"] == curves[1]


@pytest.mark.parametrize("tracker", TRACKERS)
def test_a_logger_that_was_never_opened_records_even_nonfinite_values(root, tracker):
    (run,) = read(root / "unopened", tracker).values()
    assert str(run.curves["odd"]) == "[(1, nan), (2, inf), (3, -inf)]"


@pytest.mark.parametrize("tracker", TRACKERS)
def test_long_names_stay_apart(root, tracker):
    (run,) = read(root / "unopened", tracker).values()
    ends = {name.rpartition(".")[2]: curve for name, curve in run.curves.items() if name.startswith("params/")}
    assert ends == {"weight": [(1, 1)], "bias": [(1, 2)]}


def test_a_crash_is_no_success(root):
    """The run has crashed, been resumed, and been tested."""
    files = sorted(root.glob("resumed/wandb/offline-run-*/*.wandb"), key=os.path.getmtime)
    assert [each.exit.exit_code for file in files for each in wandb_records(file) if each.HasField("exit")] == [1, 0, 0]
    archives = sorted(root.glob("resumed/comet/*.zip"), key=os.path.getmtime)
    messages = [
        json.loads(line) for file in archives for line in zipfile.Path(file, "messages.json").read_text().splitlines()
    ]
    others = [message["payload"] for message in messages if message["type"] == "log_other"]
    assert [each["value"] for each in others if each["key"] == "exit_code"] == [1, 0, 0]


def test_a_users_own_comet_experiment_goes_on(root):
    for owner, value in (("ours", 1), ("theirs", 2)):
        (run,) = read(root / "beside" / owner, "comet").values()
        assert run.curves == {owner: [(1, value)]}


def test_an_offline_resume_of_wandb_never_overwrites_the_earlier_part(root):
    files = sorted(root.glob("resumed/wandb/offline-run-*/*.wandb"), key=os.path.getmtime)
    starts = [next(each.run for each in wandb_records(file) if each.HasField("run")) for file in files]
    assert [start.resume for start in starts] == [False, True, True]
    first, second = sorted(runs := read(root / "older", "wandb"))
    assert first == (root / "older/wandb/run_id").read_text()
    assert second.startswith(first)
    assert [runs[first].curves["loss"], runs[second].curves["loss"]] == [[(1, 1)], [(2, 1)]]


def test_offline_loggers_contact_no_host_and_keep_to_their_folders(root):
    assert {path.name for path in root.iterdir()} - {"client"} == {
        "resumed",
        "restarted",
        "unopened",
        "beside",
        "older",
    }


@pytest.mark.parametrize("package", CLIENTS)
def test_a_missing_extra_is_named_when_the_logger_is_built(monkeypatch, package):
    monkeypatch.setitem(sys.modules, package, None)
    with pytest.raises(ImportError, match=re.escape(f'pip install ".[{package.removesuffix("_ml")}]"')):
        CLIENTS[package]()


def test_building_a_logger_imports_no_client_and_leaves_no_trace(tmp_path, monkeypatch):
    for package in CLIENTS:
        monkeypatch.delitem(sys.modules, package, raising=False)
    monkeypatch.chdir(tmp_path)
    before = random.getstate(), dict(os.environ)
    offline_loggers("somewhere")
    assert (random.getstate(), dict(os.environ)) == before
    assert not CLIENTS.keys() & sys.modules.keys()
    assert not list(tmp_path.iterdir())


def test_an_evaluation_before_training_is_on_the_same_curve(tmp_path):
    logger = TensorBoardLogger()
    for step in (0, 1):
        logger.open(0, str(tmp_path), {})
        logger.log_metrics({"loss": 2.0}, step)
        logger.close()
    (run,) = read(tmp_path, "tensorboard").values()
    assert run.curves["loss"] == [(0, 2), (1, 2)]


def test_runs_that_share_a_folder_each_resume_their_own_curve(tmp_path):
    for step in (0, 1):
        for value, name in enumerate("ab"):
            logger = TensorBoardLogger(tmp_path / "tensorboard")
            logger.open(step, str(tmp_path / name), {})
            logger.log_metrics({"loss": value}, step + 1)
            logger.close()
    curves = sorted(run.curves["loss"] for run in read(tmp_path, "tensorboard").values())
    assert curves == [[(1, 0), (2, 0)], [(1, 1), (2, 1)]]


def test_a_logger_that_could_not_start_is_tried_again_only_when_opened_again(tmp_path):
    (tmp_path / "tensorboard").write_text("A file is in the way.")
    logger = TensorBoardLogger()
    with pytest.raises(FileExistsError):
        logger.open(0, str(tmp_path), {})
    (tmp_path / "tensorboard").unlink()
    logger.log_metrics({"loss": 1.0}, 1)
    logger.open(1, str(tmp_path), {})
    logger.log_metrics({"loss": 2.0}, 2)
    logger.close()
    (run,) = read(tmp_path, "tensorboard").values()
    assert run.curves["loss"] == [(2, 2)]


def test_no_client_takes_a_secret_from_the_command_line(root):
    files = [path for path in root.rglob("*") if path.is_file()]
    written = b"".join(path.read_bytes() for path in files)
    for path in root.rglob("*.zip"):
        with zipfile.ZipFile(path) as archive:
            written += b"".join(map(archive.read, archive.namelist()))
    # Comet also keeps this file's source, so neither text may stand in it as it is.
    found = set(re.findall(rb"made-up-\d+|northern-\d+", written))
    assert found == {b"northern-%d" % 9}


if __name__ == "__main__":
    sys.addaudithook(refuse_the_network)
    globals()[sys.argv[1]]()
